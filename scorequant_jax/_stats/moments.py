"""The moments of bins: the sufficient statistics of every criterion."""

import functools
from collections.abc import Callable
from types import NotImplementedType
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Num

from scorequant_jax._base.tracing import compute_without_overflow, convert_like_input, use_precision
from scorequant_jax._kernels.backend import Backend, Columns, Rows, Vector, split_moment_terms
from scorequant_jax._kernels.linalg import dot, get_epsilon, safe_divide
from scorequant_jax._stats.assignments import Assignments

MIN_SIGNED_COUNT = 9.0  # the effective count of a yield that is 3 standard errors above 0
_CANCELLATION_ULPS = 16  # the rounding error of a sum of weights, relative to their magnitudes


def _keep_precision(method: Callable[[CellMoments], Array]) -> Callable[[CellMoments], Array]:
    """Make `method` compute in float64 and return NumPy if the moments are NumPy float64.

    It also does if an eager call overflows float32.
    """

    def call(moments: CellMoments) -> Array:
        with use_precision(moments.weights.dtype):
            value = method(jax.tree.map(jnp.asarray, moments))
        return convert_like_input(value, like=moments.weights)

    return functools.wraps(method)(lambda moments: compute_without_overflow(call, moments))


class CellMoments(eqx.Module):
    """Sums over the rows of each bin, as `cell_moments` returns them.

    The moments of separate tables add with `+` or `sum`.

    Attributes:
        weights: The sum of the weights `w`.
        score_sums: The sum of `w * score`.
        squared_weights: The sum of `w²`.
        counts: The number of rows with nonzero weight. It is fractional for responsibilities.

    Examples:
        >>> import scorequant_jax as sq
        >>> moments = sq.cell_moments([-1.0, -3.0, 2.0], [0, 0, 1])
        >>> (moments + moments).counts.tolist()
        [4, 2]
        >>> moments.means.tolist(), moments.information.tolist()
        ([[-2.0], [2.0]], [[12.0]])
    """

    weights: Float[Array, " k"]
    score_sums: Float[Array, "k d"]
    squared_weights: Float[Array, " k"]
    counts: Num[Array, " k"]

    def __add__(self, other: Self) -> Self:
        """Merge the moments of two tables.

        Args:
            other: Moments of the same bins and columns.

        Returns:
            The moments of both tables together.
        """
        return jax.tree.map(lambda left, right: left + right, self, other)

    def __radd__(self, other: int) -> Self | NotImplementedType:
        return self if other == 0 else NotImplemented  # `sum` starts from 0

    @property
    @_keep_precision
    def means(self) -> Float[Array, "k d"]:
        """The mean score of each bin, and 0 for an empty bin."""
        return safe_divide(self.score_sums, self.weights[..., None])

    @property
    @_keep_precision
    def information(self) -> Float[Array, "d d"]:
        """The binned Fisher information, or NaN if a bin is `cancelled`."""
        information = compute_binned_information(self.score_sums, self.weights)
        return jnp.where(self.cancelled.any(-1)[..., None, None], jnp.nan, information)

    @property
    @_keep_precision
    def cancelled(self) -> Bool[Array, " k"]:
        """The mask of bins whose signed weights sum to 0 or less, within rounding error."""
        squares, counts = jax.lax.stop_gradient((self.squared_weights, self.counts))
        max_magnitudes = jnp.sqrt(squares) * jnp.sqrt(counts.astype(squares.dtype))
        is_bounded = (squares > 0) & (squares < jnp.inf)
        return jnp.where(is_bounded, is_cancelled(self.weights, max_magnitudes), self.weights < 0)

    @property
    @_keep_precision
    def effective_counts(self) -> Float[Array, " k"]:
        """Each bin's effective sample size, `(Σw)² / Σw²`."""
        return self.weights * safe_divide(self.weights, self.squared_weights)


def is_cancelled(weights: Vector, magnitudes: Vector) -> Bool[Array, " k"]:
    """Return which sums `Σw` are not positive beyond rounding error, given a bound on `Σ|w|`."""
    return weights <= _CANCELLATION_ULPS * get_epsilon(weights.dtype) * magnitudes


def compute_binned_information(score_sums: Rows, variances: Vector) -> Float[Array, "d d"]:
    """Return `Σ S Sᵀ / V` over the bins' score sums `S` and nonzero count variances `V`."""
    return dot(safe_divide(score_sums, variances[..., None]).mT, score_sums)


def build_moment_terms(columns: Columns, weights: Vector) -> Float[Array, "n d+1"]:
    """Return the rows `[w x, w]`, whose sums by label give each bin's mean and weight."""
    return (jnp.pad(columns, ((0, 1), (0, 0)), constant_values=1) * weights[None]).T


def compute_moments(
    backend: Backend, rows: Rows, weights: Vector, assignments: Assignments, n_bins: int
) -> CellMoments:
    """Return the moments of one block of finite rows."""
    if assignments.ndim == 1:
        sums = backend.sum_moments(rows, weights, assignments, n_bins)
    else:
        terms = jnp.vstack(split_moment_terms(rows, weights)).T
        sums = dot(jnp.where(jnp.isfinite(assignments), assignments, 0).T, terms)
    counts = sums[:, -1].astype(jnp.int32) if assignments.ndim == 1 else sums[:, -1]
    return CellMoments(sums[:, -3], sums[:, :-3], sums[:, -2], counts)
