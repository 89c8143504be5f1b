"""Calls of a kernel inside a caller's `shard_map`, where each device has its own arguments.

`shard_map` types each value by the mesh axes along which it varies, and rejects a loop whose carry
starts as a constant and then varies. A kernel that does not communicate along those axes computes
the same whatever its types say, so it runs on arguments that are retyped as invariant.
"""

from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
from jax import lax
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def call_per_device[Result](kernel: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Return `kernel(*args, **kwargs)`, varying along every axis along which an argument varies.

    A kernel that receives an `axis_name` communicates, so it keeps the types of its arguments.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes or kwargs.get("axis_name") is not None:
        return kernel(*args, **kwargs)
    tracers, others = eqx.partition((args, kwargs), lambda leaf: isinstance(leaf, Tracer))
    axes = frozenset().union(*map(_get_varying_axes, jax.tree.leaves(tracers)))
    if not axes:
        return kernel(*args, **kwargs)

    def localize(leaf: Any) -> Any:
        # The transpose of `pcast` sums the devices' gradients by a replicated argument.
        leaf = lax.pcast(leaf, tuple(axes - _get_varying_axes(leaf)), to="varying")
        return _retype.bind(leaf, varying=frozenset())

    args, kwargs = eqx.combine(jax.tree.map(localize, tracers), others)
    return jax.tree.map(lambda leaf: _retype.bind(leaf, varying=axes), kernel(*args, **kwargs))


def _get_varying_axes(array: Any) -> frozenset[Hashable]:
    return jax.typeof(array).manual_axis_type.varying


def _get_retyped_aval(aval: Any, *, varying: frozenset[Hashable]) -> Any:
    mesh = jax.sharding.get_abstract_mesh()
    manual_axis_type = aval.manual_axis_type.update(varying=varying)
    return aval.update(sharding=aval.sharding.update(mesh=mesh), manual_axis_type=manual_axis_type)


def _transpose(cotangent: Any, operand: Any, *, varying: frozenset[Hashable]) -> list[Any]:
    return [_retype.bind(cotangent, varying=operand.aval.manual_axis_type.varying)]


# The identity, with a result that varies along `varying`.
_retype = Primitive("retype_varying")
_retype.def_impl(lambda array, *, varying: array)
_retype.def_abstract_eval(_get_retyped_aval)
mlir.register_lowering(_retype, lambda context, array, *, varying: [array])
ad.deflinear2(_retype, _transpose)
batching.defvectorized(_retype)
