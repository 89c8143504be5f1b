"""Scores of a model that is a linear combination of components."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from scorequant_jax._base import inputs
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.provenance import ScoreProvenance
from scorequant_jax._base.records import count_rows
from scorequant_jax._base.typing import TableLike, VectorLike
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.linalg import sum_unrolled
from scorequant_jax.providers.base import (
    BatchFunction,
    ScoreProvider,
    as_pytree,
    validate_optional_names,
)


def compute_component_scores(values: Any, coefficients: Any) -> Float[Array, "n c"]:
    """Return `values / (values @ coefficients)`, with NaN where the denominator is not positive."""
    values = inputs.as_floats(values, "component values")
    if values.ndim != 2 or values.shape[1:] != coefficients.shape:
        raise ContractError(
            f"component values must have shape (N, {coefficients.size}), one column per "
            f"coefficient; got {values.shape}."
        )
    return _divide_by_total(values, coefficients)


@jit_kernel()
def _divide_by_total(values: Float[Array, "n c"], coefficients: Float[Array, " c"]) -> Array:
    terms = values * coefficients.astype(values.dtype)[None]
    total = sum_unrolled(jnp.unstack(terms, axis=1))[:, None]
    return jnp.where(total > 0, values / jnp.where(total > 0, total, 1), jnp.nan)


class LinearComponentScore(ScoreProvider):
    """Exact scores of the coefficients `θ_k` of the intensity `Σ θ_k f_k(x)`.

    Args:
        components: The functions `f_k`, each from a batch of `N` observations to `[N]` values: a
            sequence, or a mapping whose keys are the parameter names.
        coefficients: The nominal `θ`: a sequence, or a mapping with the keys of `components`.
        provenance: Whether the scores are exact or estimated. Defaults to exact.

    Raises:
        ContractError: If `components` is not a collection of callables, or its keys differ from
            those of `coefficients`.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> components = {"signal": lambda x: 2 * x, "background": np.ones_like}
        >>> provider = sq.LinearComponentScore(components, {"signal": 1.0, "background": 1.0})
        >>> provider.score(np.array([0.0, 0.5])).tolist()
        [[0.0, 1.0], [0.5, 0.5]]
    """

    components: tuple[BatchFunction, ...]
    coefficients: Float[Array, " c"]

    def __init__(
        self,
        components: Sequence[BatchFunction] | Mapping[str, BatchFunction],
        coefficients: VectorLike | Mapping[str, float],
        *,
        provenance: ScoreProvenance | None = None,
    ):
        if callable(components):
            raise ContractError("components must be a list of functions; got a single callable.")
        names = list(components) if isinstance(components, Mapping) else None
        if isinstance(coefficients, Mapping):
            if set(coefficients) != set(names or ()):
                raise ContractError(
                    f"coefficients has the keys {list(coefficients)}, but components has {names}."
                )
            coefficients = [coefficients[name] for name in names or ()]
        functions = components.values() if isinstance(components, Mapping) else components
        self.components = tuple(map(as_pytree, functions))
        self.coefficients = inputs.as_floats(coefficients, "coefficients")
        self.parameter_names = validate_optional_names(names)
        self.provenance = provenance or ScoreProvenance("exact", "linear components")

    def evaluate(self, observations: TableLike) -> Float[Array, "n c"]:
        """Divide each component by the total intensity.

        Args:
            observations: An array or a DataFrame with `N` rows.

        Returns:
            `[N, n_components]` scores. A row is NaN if its intensity is not positive.

        Raises:
            ContractError: If a component does not return `N` values, or the numbers of components
                and coefficients differ.
        """
        values = [
            inputs.as_floats(f(observations), "component values").ravel() for f in self.components
        ]
        n_rows = count_rows(observations)
        if any(len(column) != n_rows for column in values):
            raise ContractError(f"each component must return {n_rows} values.")
        return compute_component_scores(jnp.stack(values, axis=1), self.coefficients)
