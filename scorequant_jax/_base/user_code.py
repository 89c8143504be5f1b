"""Digests of what users' functions compute, by which programs and checkpoints are keyed.

JAX keys a program by the identity of a function, although it reads the function's globals and
attributes only once. A digest of the function's jaxpr and constants changes when those do.
"""

import copy
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_context
from jax.extend.core import Jaxpr, Literal

from scorequant_jax._base.fingerprint import NOT_IN_FINGERPRINT, compute_fingerprint
from scorequant_jax._base.tracing import call_in_precision

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class UserCodeModule(eqx.Module):
    """A module that can hold a user's code. Its digest is static, so it selects the program."""

    _code_digest: str = eqx.field(
        default="", static=True, init=False, repr=False, metadata=NOT_IN_FINGERPRINT
    )

    def _with_code_digest(self, trace: Callable[[np.dtype], Jaxpr]) -> Self:
        """Return a copy with the digest of `trace(dtype)`, at the highest precision it accepts."""
        try:
            jaxpr = call_in_precision(
                lambda: trace(jax.dtypes.canonicalize_dtype(np.float64)), np.float64
            )
            digest = compute_fingerprint(list(_iterate_tokens(jaxpr)))
        except Exception:
            # Reuse nothing. If the code is faulty, the call that needs it reports the error.
            digest = uuid.uuid4().hex
        module = copy.copy(self)
        object.__setattr__(module, "_code_digest", digest)
        return module


def _iterate_tokens(value: Any) -> Iterator[Any]:
    """Yield the strings and arrays that identify a jaxpr or a parameter of one, in any process."""
    if isinstance(value, Jaxpr):
        yield from _iterate_jaxpr_tokens(value)
    elif isinstance(value, tuple | list):
        yield len(value)
        for item in value:
            yield from _iterate_tokens(item)
    elif isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with eval_context():
            key_data = jax.random.key_data(value)
        yield np.asarray(key_data)
    elif isinstance(value, jax.Array | np.ndarray | Tracer):
        yield np.asarray(value)  # raises for a tracer, whose value is unknown
    else:
        yield _ADDRESS.sub("", repr(value))


def _iterate_jaxpr_tokens(jaxpr: Jaxpr) -> Iterator[Any]:
    indices = {var: index for index, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def get_operands(atoms: list[Any]) -> list[Any]:
        return [(a.val, a.aval) if isinstance(a, Literal) else indices[a] for a in atoms]

    yield from _iterate_tokens([jaxpr.consts, [var.aval for var in indices]])
    for equation in jaxpr.eqns:
        parameters = sorted(equation.params.items())
        yield from _iterate_tokens([equation.primitive, get_operands(equation.invars), parameters])
        for var in equation.outvars:
            indices[var] = len(indices)
    yield from _iterate_tokens(get_operands(jaxpr.outvars))
