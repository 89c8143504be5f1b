"""Detection of JAX tracing, and the precision and array type of a call's results."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.core import Tracer, eval_context
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

from scorequant_jax._base.conversion_cache import CacheBypass
from scorequant_jax._base.errors import ScoreQuantError

with eval_context():
    _EAGER_TRACE_STATE = get_opaque_trace_state()

# Whether x64 is enabled only by `use_precision`, and disabled for the user.
_is_x64_forced = ContextVar("is_x64_forced", default=False)


def is_traced() -> bool:
    """Return whether the call is inside `jit`, `grad` or `vmap`, even with concrete arguments."""
    return get_opaque_trace_state() != _EAGER_TRACE_STATE


bypass_conversion_cache = CacheBypass(is_traced)


def is_concrete_scalar(value: Any) -> bool:
    """Return whether `value` is a concrete scalar, as opposed to a tracer or a batch."""
    return not isinstance(value, Tracer) and np.ndim(value) == 0


@contextlib.contextmanager
def use_precision(dtype: DTypeLike) -> Iterator[None]:
    """Let an eager call compute in `dtype`, even if x64 is disabled.

    The setting does not affect how the user's own JAX code sees a NumPy array, or the reverse.
    """
    with bypass_conversion_cache:
        if _must_enable_x64(dtype):
            with jax.enable_x64(True), _is_x64_forced.set(True):
                yield
        else:
            yield


def call_in_precision[Result](function: Callable[[], Result], dtype: DTypeLike) -> Result:
    """Run a user's code under `use_precision(dtype)` or, if that fails, under the user's setting.

    A float32 convolution or recurrent network accepts NumPy float64 only while x64 is disabled.
    """
    try:
        with use_precision(dtype):
            return function()
    except (TypeError, ValueError) as error:
        if isinstance(error, ScoreQuantError) or not _must_enable_x64(dtype):
            raise
    with bypass_conversion_cache:
        return function()


def compute_without_overflow[Result](function: Callable[[Any], Result], tree: Any) -> Result:
    """Return `function(tree)`. If an eager call overflows float32, repeat it in float64."""

    def is_float32(leaf: Any) -> bool:
        return leaf.dtype == np.float32

    def is_finite(tree: Any) -> bool:
        leaves = filter(is_float32, jax.tree.leaves(tree))
        return all(np.isfinite(np.asarray(leaf)).all() for leaf in leaves)

    result = function(tree)
    if is_traced() or is_finite(result):
        return result
    with use_precision(np.float64):
        tree = jax.tree.map(
            lambda leaf: leaf.astype(np.float64) if is_float32(leaf) else leaf, tree
        )
    return function(tree)


def _must_enable_x64(dtype: DTypeLike) -> bool:
    return np.dtype(dtype) == np.float64 and not (jax.enable_x64.value or is_traced())


def convert_like_input[Tree](tree: Tree, *, like: Any) -> Tree:
    """Convert the leaves of `tree` to NumPy if `like` is a NumPy array and the call is eager.

    The leaves also become NumPy if `like` is float64 and x64 is disabled, because the next JAX
    operation would truncate them. If `like` is sharded, per-row leaves stay sharded, and replicated
    leaves become NumPy, which any device or host can use.
    """
    if is_traced() or (
        isinstance(like, jax.Array)
        and like.is_fully_replicated
        and like.dtype == jax.dtypes.canonicalize_dtype(like.dtype)
        and not (like.dtype == np.float64 and _is_x64_forced.get())
    ):
        return tree
    return jax.tree.map(
        lambda leaf: np.asarray(leaf)[()] if getattr(leaf, "is_fully_replicated", True) else leaf,
        tree,
    )
