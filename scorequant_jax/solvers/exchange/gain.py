"""The change in a log determinant, or a profiled one, when rows move between bins."""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._kernels import linalg
from scorequant_jax._kernels.backend import ArrayFunction, Backend
from scorequant_jax._kernels.blocks import take, take_columns
from scorequant_jax._kernels.linalg import dot, get_diagonal, get_epsilon, sum_columns
from scorequant_jax._stats.whitening import Whitening
from scorequant_jax.solvers.base import get_singular_threshold
from scorequant_jax.solvers.common.bins import Bins, get_min_remainder, get_rounding_error

# The min `pivot_ratios` after a batch and after one move: a margin against rounding to singular.
_BATCH_PIVOT_RATIO, _MOVE_PIVOT_RATIO = 2, 4


class InformationFactor(NamedTuple):
    """A triangular factorization of the binned information.

    Attributes:
        axes: A triangular matrix such that `axes @ axes.T` is the inverse information, which is
            the Mahalanobis metric between rows and centers.
        pivots: The retention of each coordinate, conditional on the preceding coordinates.
        pivot_ratios: Each pivot divided by its singularity threshold. At 1 it is singular.
    """

    axes: Float[Array, "d d"]
    pivots: Float[Array, " d"]
    pivot_ratios: Float[Array, " d"]

    @property
    def is_singular(self) -> Bool[Array, " d"]:
        """Whether each pivot is at its singularity threshold."""
        return self.pivot_ratios < 1.001


class DeterminantGain(eqx.Module):
    """Exact updates of `log det I_q`, minus the log determinant of its nuisance block.

    Attributes:
        whitening: Has dropped directions masked, and the nuisance columns first.
        n_bins: The number of bins that are not padding.
        tolerance: Gains up to this value are ignored for a row that is in its nearest bin.
        n_nuisance: The number of nuisance columns.
    """

    whitening: Whitening
    n_bins: Int[Array, ""]
    tolerance: Float[Array, ""] | float
    n_nuisance: int = eqx.field(static=True)

    @property
    def interest_mask(self) -> np.ndarray:
        """Whether each coordinate is a parameter of interest."""
        return np.arange(len(self.whitening.order)) >= self.n_nuisance

    def factorize(self, bins: Bins, ridge: Float[Array, " d"] | float) -> InformationFactor:
        """Factorize the binned information, with `ridge` added to its diagonal."""
        kept, dtype = self.whitening.kept, bins.centers.dtype
        binned = self.whitening.add_prior(bins.compute_information(self.whitening))
        binned += jnp.where(np.eye(len(kept), dtype=bool), jnp.where(kept, ridge, 1)[None], 0)
        relative_floors = get_singular_threshold(dtype) * get_diagonal(binned)
        basis = linalg.orthogonalize_gram(binned, relative_floors + (64 * get_epsilon(dtype)) ** 2)
        pivots = jnp.maximum(basis.pivots, basis.floors)
        axes = basis.vectors * lax.rsqrt(pivots)[None]
        return InformationFactor(axes, pivots, pivots / basis.floors)

    def compute_log_retention(self, factor: InformationFactor) -> Float[Array, ""]:
        """Return the objective in whitened units, or `-inf` if any pivot is singular."""
        logs = jnp.where(self.interest_mask, jnp.log(factor.pivots), 0)
        return jnp.where(factor.is_singular, -jnp.inf, logs).sum()

    def compute_batch_gain(
        self, factor: InformationFactor, before: Bins, after: Bins, inflow: Float[Array, "k d+1"]
    ) -> Float[Array, ""]:
        """Return the change in the objective, computed from `inflow` to avoid cancellation.

        The result is `-inf` if a pivot would become nearly singular, or a nuisance pivot is.
        """
        midpoints = (before.centers + after.centers) / 2
        half = dot(midpoints.T, inflow[:, :-1])
        half += dot(before.centers.T, inflow[:, -1:] * before.centers / 2)
        change = (half + half.T) / self.whitening.total_weight
        growth = linalg.compute_pivot_changes(linalg.change_basis(change, factor.axes))
        nearly_singular = (growth < 0) & (factor.pivot_ratios * (1 + growth) < _BATCH_PIVOT_RATIO)
        invalid = jnp.where(factor.is_singular, ~self.interest_mask, nearly_singular)
        logs = jnp.where(self.interest_mask, jnp.log1p(growth), 0)
        return jnp.where(invalid, -jnp.inf, logs).sum()

    def convert_to_objective(self, log_retention: Float[Array, "..."]) -> Float[Array, "..."]:
        """Convert `log_retention` to the criterion's value in the units of the input scores."""
        mask = self.whitening.kept & self.interest_mask
        return log_retention + jnp.where(mask, self.whitening.log_norms, 0).sum()

    def find_best_moves(
        self,
        backend: Backend,
        factor: InformationFactor,
        bins: Bins,
        columns: Float[Array, "d n"],
        weights: Float[Array, " n"],
        labels: Int[Array, " n"],
        nuisance_metric_weight: Float[Array, ""] | float = 0.0,
    ) -> tuple[Float[Array, " n"], Int[Array, " n"]]:
        """Return each row's max gain per weight fraction, and the bin that attains it.

        The gain is the exact ratio of determinants minus 1, reduced by a rounding error bound.
        `weights == 0` gives Lloyd's step. A row whose label is the bin capacity is unassigned, so
        its target is the nearest bin. `nuisance_metric_weight` scales a penalty on the squared
        distance along the nuisance coordinates.
        """
        make_gain = partial(self._make_gain, backend, factor, bins, nuisance_metric_weight)
        return backend.find_best_moves(
            make_gain, (columns, weights, labels), self.n_bins, len(bins.weights)
        )

    def _make_gain(
        self,
        backend: Backend,
        factor: InformationFactor,
        bins: Bins,
        nuisance_metric_weight: Array | float,
        *points: Array,
    ) -> ArrayFunction:
        """Return the map from a bin index to each row's gain for a move to that bin."""
        (columns, weights, labels), n_bins = points, self.n_bins
        dtype, split = columns.dtype, self.n_nuisance
        min_gain, tiny = -np.finfo(dtype).max, np.finfo(dtype).tiny
        centers, sources = dot(bins.centers, factor.axes), jnp.minimum(labels, n_bins - 1)
        rows = dot(factor.axes.T, columns)
        offsets = rows - take_columns(centers, sources)
        # `source` and `target` are squared distances to the two centers, and `cross` is the inner
        # product of the two offsets. Each `_nuisance` variant covers the nuisance coordinates.
        source_nuisance, source = (sum_columns(x * x) for x in (offsets[:split], offsets[split:]))

        source_weights = take(bins.weights, sources)
        remainders = source_weights - weights
        movable = (labels < n_bins) & (remainders > get_min_remainder(dtype) * source_weights)
        removal_factor = jnp.where(movable, source_weights / remainders, 0)
        magnitude = jnp.abs(factor.axes[:, split:]).max() * sum_columns(jnp.abs(columns))
        error = get_rounding_error(dtype) * (magnitude + jnp.sqrt(source))
        min_source = source - 4 * error * (jnp.sqrt(source) + error)
        removal_gain = removal_factor * min_source - tiny**0.75
        per_weight = 1 / self.whitening.total_weight
        coupling = weights * per_weight * removal_factor
        min_ratio = jnp.minimum(_MOVE_PIVOT_RATIO / factor.pivot_ratios[:split], 1).max(initial=0)

        # The objective is undefined while the nuisance block is singular, so maximize that first.
        singular = factor.is_singular[:split].any()
        tolerance = jnp.where((weights > 0) & ~singular, self.tolerance / per_weight / weights, 0)

        measure_nuisance, measure_interest = (
            backend.make_distance_function(rows[part], offsets[part], centers[:, part])
            for part in (slice(split), slice(split, None))
        )

        def compute_gain(bin_index: Array) -> Array:
            target_nuisance, cross_nuisance = measure_nuisance(bin_index)
            target, cross = measure_interest(bin_index)
            target_weight = take(bins.weights, bin_index)
            insertion_factor = (target_weight + tiny) / (target_weight + tiny + weights)
            quadratic = cross * cross - source * target
            if split:
                # The difference of the two determinants' gains, expanded to avoid cancellation.
                mixed = 2 * cross_nuisance * cross - source_nuisance * target
                quadratic += mixed - source * target_nuisance
            gain = removal_gain + insertion_factor * (coupling * quadratic - target)
            if split:
                quadratic = cross_nuisance * cross_nuisance - source_nuisance * target_nuisance
                ratio = 1 + coupling * source_nuisance
                scale = weights * per_weight * insertion_factor
                ratio += scale * (coupling * quadratic - target_nuisance)
                gain = gain / ratio - nuisance_metric_weight * target_nuisance
                gain = jnp.where(ratio < min_ratio, min_gain, gain)
                gain = jnp.where(singular, ratio - 1.0001, gain)
            return gain - jnp.where(target >= source, tolerance, 0)

        return compute_gain
