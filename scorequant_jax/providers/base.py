"""The `ScoreProvider` interface, and the provider that wraps a function."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import Names, validate_names
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.provenance import ScoreProvenance
from scorequant_jax._base.records import count_rows
from scorequant_jax._base.tracing import call_in_precision, convert_like_input
from scorequant_jax._base.typing import TableLike

type BatchFunction = Callable[[Any], Any]
"""A function from an array or table of `N` observations to an array with `N` rows."""


def validate_optional_names(names: Sequence[str] | None) -> Names:
    """Convert one name or a sequence of names to a tuple. None is returned unchanged."""
    return None if names is None else validate_names([names] if isinstance(names, str) else names)


class ScoreProvider(eqx.Module):
    """Base class of maps from a batch of observations to scores. Subclasses define `evaluate`.

    Attributes:
        parameter_names: The names of the score columns, if known.
        provenance: Whether the scores are exact or estimated.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> class NormalMeanScore(sq.ScoreProvider):
        ...     mean: float
        ...
        ...     def evaluate(self, observations):
        ...         return observations - self.mean
        >>> NormalMeanScore(1.0).score(np.array([1.0, 3.0])).tolist()
        [[0.0], [2.0]]
    """

    parameter_names: Names = eqx.field(
        default=None, static=True, kw_only=True, converter=validate_optional_names
    )
    provenance: ScoreProvenance = eqx.field(default=ScoreProvenance(), static=True, kw_only=True)

    @abc.abstractmethod
    def evaluate(self, observations: TableLike) -> TableLike:
        """Compute the raw scores. Call `score`, which adds validation and precision handling.

        Args:
            observations: An array or a table with `N` rows.

        Returns:
            `[N, d]` or `[N]` scores, as an array or a DataFrame.
        """

    def score(self, observations: TableLike) -> Float[Array, "n d"]:
        """Compute the scores of a batch of observations.

        Args:
            observations: An array or a table with `N` rows. NumPy float64 input is computed in
                float64. If a function rejects that dtype, as a float32 convolution does, it is
                called again under the current `jax_enable_x64` setting.

        Returns:
            `[N, d]` scores.

        Raises:
            ContractError: If `observations` is empty, or `evaluate` returns the wrong shape.
        """
        return self._score_with_names(observations)[0]

    def _score_with_names(self, observations: Any) -> tuple[Any, Names]:
        """Return the validated scores and their column names."""
        observations = inputs.as_observations(observations)
        scores, names = call_in_precision(
            lambda: inputs.as_score_matrix(self.evaluate(observations), self.parameter_names),
            inputs.get_observation_dtype(observations),
        )
        n_rows = count_rows(observations)
        if len(scores) != n_rows or (names and len(names) != scores.shape[1]):
            raise ContractError(
                f"{type(self).__name__} returned scores of shape {scores.shape} for "
                f"{n_rows} observations and parameter_names={names}."
            )
        return convert_like_input(scores, like=jax.tree.leaves(observations)[0]), names


def as_pytree(function: Callable[..., Any]) -> Any:
    """Wrap a callable as a static pytree for `jax.jit`. An Equinox module keeps its leaves."""
    if not callable(function):
        raise ContractError(f"expected a callable; got {type(function).__name__}.")
    return function if isinstance(function, eqx.Module) else _StaticCallable(function)


class _StaticCallable(eqx.Module):
    function: Callable[..., Any] = eqx.field(static=True)
    # Unique, so that `jit` traces a new wrapper again: the function's globals may have changed.
    cache_key: object = eqx.field(static=True, repr=False, default_factory=object)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class ScoreFunction(ScoreProvider):
    """A provider that wraps a batched function.

    Attributes:
        function: Maps a batch of `N` observations to `[N, d]` scores.
        parameter_names: The names of the score columns, if known.
        provenance: Whether the scores are exact or estimated. Defaults to unknown.

    Raises:
        ContractError: If `function` is not callable.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> provider = sq.ScoreFunction(lambda x: np.column_stack([x, x**2 - 1]))
        >>> provider.score(np.array([0.0, 2.0])).tolist()
        [[0.0, -1.0], [2.0, 3.0]]
    """

    function: BatchFunction = eqx.field(converter=as_pytree)

    def evaluate(self, observations: TableLike) -> TableLike:
        """Call `function`.

        Args:
            observations: An array or a table with `N` rows.

        Returns:
            The output of `function`, unvalidated.
        """
        return self.function(observations)
