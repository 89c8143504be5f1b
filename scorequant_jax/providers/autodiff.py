"""Scores by automatic differentiation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from scorequant_jax._base import inputs, records
from scorequant_jax._base.columns import validate_integer
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.provenance import ScoreProvenance
from scorequant_jax._base.typing import TableLike
from scorequant_jax._base.user_code import UserCodeModule
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax.providers.base import ScoreProvider, as_pytree


class AutodiffScore(ScoreProvider):
    """Scores as the gradient of `log_likelihood(parameters, x)` for each observation `x`.

    Each provider traces `log_likelihood` separately, so a new provider reads the current values
    of any globals and attributes.

    Args:
        log_likelihood: Returns a scalar for one observation. For an extended likelihood, return
            the log of the intensity.
        parameters: Any pytree, including an Equinox model. Each element of a floating-point leaf
            is one score column, named after its path. Integers outside Equinox modules are
            converted to floats. Columns follow JAX's leaf order, which sorts dictionaries by key.
        batch_size: The number of observations that are differentiated at once. It bounds memory.

    Raises:
        ContractError: If `log_likelihood` is not callable, `parameters` has fewer than 1 or more
            than 512 floats, or `batch_size` is not a positive integer.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> provider = sq.AutodiffScore(lambda p, x: -((x - p["mean"]) ** 2) / 2, {"mean": 1.0})
        >>> provider.parameter_names
        ('mean',)
        >>> provider.score(np.array([2.0, 3.0])).tolist()
        [[1.0], [2.0]]
    """

    log_likelihood: Callable[[PyTree, Array], Array]
    parameters: PyTree
    batch_size: int = eqx.field(static=True)
    _cache_key: object = eqx.field(static=True, repr=False)

    def __init__(
        self,
        log_likelihood: Callable[[PyTree, Array], Array],
        parameters: PyTree,
        *,
        batch_size: int = 4096,
    ):
        self.log_likelihood = as_pytree(log_likelihood)
        self.parameters = jax.tree.map(
            _as_parameter, parameters, is_leaf=lambda node: isinstance(node, eqx.Module)
        )
        self.batch_size = validate_integer("batch_size", batch_size, 1)
        self._cache_key = object()  # so that `jit` traces a new provider again
        self.parameter_names = _get_leaf_names(eqx.filter(self.parameters, _is_free))
        self.provenance = ScoreProvenance("exact", "automatic differentiation")

    def evaluate(self, observations: TableLike) -> Float[Array, "n d"]:
        """Differentiate `log_likelihood` in batches of `batch_size` observations.

        Args:
            observations: A numeric array with `N` rows.

        Returns:
            `[N, d]` scores.

        Raises:
            ContractError: If `log_likelihood` does not return a scalar.
        """
        rows = _convert_observations(observations)
        dtype = jax.dtypes.canonicalize_dtype(inputs.get_observation_dtype(rows))
        free, fixed = eqx.partition(self.parameters, _is_free)
        free = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), free)
        arrays, static = eqx.partition((self.log_likelihood, free, fixed), eqx.is_array)
        leaves, structure = jax.tree.flatten(static)
        static = _StaticArguments(tuple(leaves), structure, self.batch_size)
        row = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype)),
            rows,
        )
        trace = jax.make_jaxpr(partial(_compute_score, static))
        static = static._with_code_digest(lambda _: trace(arrays, row))
        return _compute_gradients(static, arrays, rows)


def _convert_observations(observations: Any) -> PyTree:
    """Return an array of rows or, for a table of named arrays, a dict of its columns."""
    if not records.is_records(observations):
        return inputs.as_array(observations, "observations")
    return {
        name: inputs.as_array(records.read_column(observations, key), f"column {name!r}")
        for name, key in records.list_keys(observations).items()
    }


def _is_free(leaf: Any) -> bool:
    return isinstance(leaf, float) or eqx.is_inexact_array(leaf)


def _as_parameter(leaf: Any) -> Any:
    """Convert an integer leaf, such as a yield of 50, to float so that it is differentiated."""
    if eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer):
        return leaf.astype(float)
    return float(leaf) if type(leaf) is int else leaf


def _get_leaf_names(free: PyTree) -> tuple[str, ...]:
    leaves = jax.tree.leaves_with_path(free)
    if not 0 < (size := sum(np.size(leaf) for _, leaf in leaves)) <= inputs.MAX_COLUMNS:
        raise ContractError(f"parameters must have 1 to {inputs.MAX_COLUMNS} floats; got {size}.")
    return tuple(
        (jax.tree_util.keystr(path, simple=True, separator=".") or "theta")
        + (str(list(index)) if index else "")
        for path, leaf in leaves
        for index in np.ndindex(np.shape(leaf))
    )


class _StaticArguments(UserCodeModule):
    """The non-array arguments of `_compute_gradients`, which select its compiled program."""

    leaves: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)


@jit_kernel()
def _compute_gradients(
    static: _StaticArguments, arrays: PyTree, observations: PyTree
) -> Float[Array, "n d"]:
    batch_size = min(static.batch_size, len(jax.tree.leaves(observations)[0]))
    return lax.map(partial(_compute_score, static, arrays), observations, batch_size=batch_size)


def _compute_score(static: _StaticArguments, arrays: PyTree, observation: PyTree) -> Array:
    log_likelihood, free, fixed = eqx.combine(arrays, static.structure.unflatten(static.leaves))

    def evaluate_scalar(free: PyTree, observation: PyTree) -> Array:
        result = jnp.asarray(log_likelihood(eqx.combine(free, fixed), observation))
        if result.size != 1:
            raise ContractError(f"log_likelihood must return a scalar; got shape {result.shape}.")
        return result.reshape(())

    gradient = jax.grad(evaluate_scalar)(free, observation)
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)])
