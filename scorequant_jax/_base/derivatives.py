"""Derivatives that are attached to a value after it is computed, and cost nothing until taken."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from scorequant_jax._base.errors import RefusalError

_SECOND_ORDER_MESSAGE = (
    "a derivative through a quantizer's boundaries or through a fit has only first order. For "
    "second derivatives, call information_report on fixed labels or on soft responsibilities."
)


def add_derivative[Tree](
    value: Tree, compute_term: Callable[[Any, Any], Any], variables: Any, constants: Any = None
) -> Tree:
    """Return `value`, and add the derivative of `compute_term` by `variables` to its derivative.

    `compute_term(variables, constants)` returns the structure of `value`, and must not close over
    a tracer. It is traced only if `variables` is differentiated, and reverse mode runs it only if
    the result depends on `value`. The sum has no second derivative by `variables`.
    """
    traced_variables, other_variables = eqx.partition(variables, _is_float_tracer)
    inputs, input_structure = jax.tree.flatten(traced_variables)
    floats, others = eqx.partition(value, eqx.is_inexact_array)
    outputs, output_structure = jax.tree.flatten(floats)
    if not inputs or not outputs:
        return value
    is_output = [eqx.is_inexact_array(leaf) for leaf in jax.tree.leaves(value)]
    traced_constants, other_constants = eqx.partition(constants, lambda x: isinstance(x, Tracer))

    @jax.checkpoint
    def push_forward(inputs: list[Array], tangents: dict[int, Array], traced: Any) -> list[Array]:
        def compute_outputs(perturbed: dict[int, Array]) -> list[Array]:
            leaves = [perturbed.get(index, leaf) for index, leaf in enumerate(inputs)]
            variables = eqx.combine(input_structure.unflatten(leaves), other_variables)
            terms = jax.tree.leaves(compute_term(variables, eqx.combine(traced, other_constants)))
            return [term for term, is_used in zip(terms, is_output, strict=True) if is_used]

        return jax.jvp(compute_outputs, ({i: inputs[i] for i in tangents},), (tangents,))[1]

    @jax.custom_jvp
    def attach(outputs: list[Array], inputs: list[Array], traced: Any) -> list[Array]:
        return outputs

    def attach_jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        outputs, inputs, traced = primals
        totals = [
            jnp.zeros_like(output) if isinstance(tangent, SymbolicZero) else tangent
            for output, tangent in zip(outputs, tangents[0], strict=True)
        ]
        perturbed = {i: t for i, t in enumerate(tangents[1]) if not isinstance(t, SymbolicZero)}
        if perturbed:
            terms = push_forward(lax.stop_gradient(inputs), perturbed, traced)
            totals = [x + term.astype(x.dtype) for x, term in zip(totals, terms, strict=True)]
        ones = refuse_derivative(list(map(jnp.ones_like, outputs)), inputs, _SECOND_ORDER_MESSAGE)
        return attach(*primals), jax.tree.map(jnp.multiply, totals, ones)

    attach.defjvp(attach_jvp, symbolic_zeros=True)
    attached = attach(outputs, inputs, traced_constants)
    return eqx.combine(output_structure.unflatten(attached), others)


def refuse_derivative[Tree](value: Tree, variables: Any, message: str) -> Tree:
    """Return `value`, whose derivative by `variables` raises `RefusalError(message)`.

    It raises only if reverse mode needs that derivative, so `value` can be an auxiliary output.
    Forward mode computes every tangent before it is known which are needed, and gives NaN.
    """

    def compute_term(variables: Any, value: Any) -> Any:
        leaves = filter(_is_float_tracer, jax.tree.leaves(variables))
        total = sum(leaf.sum().astype(jnp.float32) for leaf in leaves)
        term = _unavailable.bind(total, message=message)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(term, jnp.shape(leaf)), value)

    return add_derivative(value, compute_term, variables, value)


def _is_float_tracer(leaf: Any) -> bool:
    return isinstance(leaf, Tracer) and eqx.is_inexact_array(leaf)


def _fill_nan(tangent: Array, *, message: str) -> Array:
    with jax.debug_nans(False):
        return tangent * jnp.nan


def _raise_refusal(*_: Any, message: str) -> Any:
    raise RefusalError(message)


# A linear operation with no transpose. JAX skips the rule if the cotangent is a symbolic zero.
_unavailable = Primitive("unavailable_derivative")
_unavailable.def_impl(_fill_nan)
_unavailable.def_abstract_eval(lambda aval, *, message: aval)
mlir.register_lowering(_unavailable, mlir.lower_fun(_fill_nan, multiple_results=False))
ad.deflinear2(_unavailable, _raise_refusal)
batching.defvectorized(_unavailable)
