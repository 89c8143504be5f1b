"""The soft solver's objective: the criterion, regularized against finite-sample noise.

A criterion that ignores some directions lets the bins retain almost no information about them.
Sampling noise then determines the cost of profiling them out, and a quantizer with a retention of
0.95 on the training rows can have 0.2 on new events. Averaging over that noise prevents this.

With routing scores or signed weights, a bin can overfit by excluding the few simulated background
events or by including negative weights. Each bin's information is therefore shrunk toward zero as
its relative statistical uncertainty grows.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from scorequant_jax._kernels.linalg import compute_gram, dot, safe_divide
from scorequant_jax._kernels.prng import Seed, draw_uniform
from scorequant_jax._stats.information import Information, compute_count_variance
from scorequant_jax._stats.moments import MIN_SIGNED_COUNT
from scorequant_jax.solvers.base import Problem
from scorequant_jax.solvers.soft.sums import BinSums, Terms

_RIDGE = 1e-6  # keeps the objective finite when the binned information is nearly singular
_VARIANCE_INFLATION = 1.5  # training fits part of the noise, so the error on new events is larger
_MAX_NOISE = 0.1  # caps the information that noise adds per direction when rows are few
_MAX_SCORE = 7.0  # a larger whitened score tends to form a singleton bin, which shrinkage handles
_SHRINKAGE_ROWS = 6.0  # effective row count at which a bin's information is halved
_SHRINKAGE_NULL_ROWS = 3.0  # effective background row count at which it is halved
_SHRINKAGE_NET_RATIO = 0.25  # `sum(w) / sum(|w|)`, relative to the table's, at which it is halved
_MIN_CANCELLATION = 1.01  # `sum(|w|) / sum(w)` above which a bin's negative weights matter
_MAX_CANCELLATION, _MAX_SHRINKAGE = 30, 1e6  # prevent float32 overflow in powers of these terms
_EPSILON = 1e-12  # prevents division by zero in empty bins
_CONSTRAINT_MARGIN = 1.01  # training exceeds each minimum by 1%, since hardening moves some rows

type _Measure = Callable[[Information], Array]


class Objective(NamedTuple):
    """The statistics of the full table that are needed to evaluate a quantizer.

    Attributes:
        information: The unbinned information, to which binned information is compared.
        errors: The standard error of each coordinate's covariance with the coordinates of interest.
        totals: The sums over all rows, as a single bin.
    """

    information: Information
    errors: Float[Array, " d"]
    totals: BinSums

    @classmethod
    def from_problem(cls, problem: Problem, terms: Terms) -> Objective:
        """Compute the statistics of `problem.table`. `terms` holds its sums by leaf."""
        table, whitening = problem.table, problem.whitening
        of_interest = problem.criterion._get_interest_mask(table.n_columns) & whitening.kept

        def sum_block(block: Array) -> tuple[Array, Array]:
            rows, weights = whitening.read_uncentered(table, block)
            weights /= whitening.total_weight
            squares = jnp.minimum(rows.T**2, _MAX_SCORE**2) * weights[None]
            noise = dot(squares, jnp.where(of_interest[:, None], squares, 0).sum(0))
            return compute_gram(rows, weights), noise

        full, noise = table.sum_blocks(sum_block)
        variances = jnp.where(whitening.kept, noise, 0) / of_interest.sum(dtype=table.dtype)
        information = Information.from_whitened(full, full, whitening)
        max_variance = _MAX_NOISE / problem.n_bins.astype(table.dtype)
        errors = jnp.sqrt(jnp.minimum(_VARIANCE_INFLATION * variances, max_variance))
        return cls(information, errors, BinSums.from_terms(problem, terms.sum(0, keepdims=True)))

    @property
    def _has_background(self) -> Bool[Array, "1 interest"]:
        return 2 * self.totals.null_weights > self.totals.weights[:, None]

    def find_infeasible_bins(self, problem: Problem, sums: BinSums) -> Bool[Array, " k"]:
        """Extend `BinSums.find_infeasible_bins` to bins that contain no background weight."""
        infeasible = sums.find_infeasible_bins(problem)
        return infeasible | (self._has_background & (sums.null_weights <= 0)).any(1)

    def find_uncertain_bins(self, problem: Problem, sums: BinSums) -> Bool[Array, " k"]:
        """Mask the bins whose signed weights cancel to a yield that is consistent with 0."""
        total = self.totals.effective_counts
        min_count = jnp.minimum(MIN_SIGNED_COUNT, total / (2 * problem.n_bins.astype(total.dtype)))
        has_negative = problem.whitening.signed & (
            sums.magnitudes > _MIN_CANCELLATION * sums.weights
        )
        return has_negative & (sums.effective_counts < min_count)

    def evaluate_sums(self, problem: Problem, sums: BinSums) -> Float[Array, ""]:
        """Return the criterion as reports compute it, with no shrinkage, noise or ridge."""
        factor = jnp.where(sums.weights[:, None] > 0, _compute_factor(problem, sums, 0), 0)
        return problem.criterion.measure(self.information.with_binned(dot(factor.T, factor)))

    def compute_shrunk_factor(self, problem: Problem, sums: BinSums) -> Float[Array, "k d"]:
        """Return one row per bin, whose outer product is the bin's information after shrinkage."""
        signed, floor = problem.whitening.signed, _EPSILON * problem.whitening.total_weight
        weights = jnp.maximum(sums.weights, 0) + floor
        can_overfit = problem.routing is not None or not problem.criterion._penalizes_singularity
        is_shrunk = signed | can_overfit
        shrinkage = jnp.where(is_shrunk, _SHRINKAGE_ROWS * sums.squares / weights / weights, 0)
        net_ratio = _SHRINKAGE_NET_RATIO * self.totals.weights / self.totals.magnitudes
        cancellation = jnp.minimum(net_ratio * sums.magnitudes / weights, _MAX_CANCELLATION)
        shrinkage += jnp.where(signed, cancellation**4, 0)
        null_weights = jnp.maximum(sums.null_weights, 0)
        inverse_counts = (sums.null_squares + _EPSILON) / (null_weights**2 + _EPSILON)
        inverse_counts = jnp.where(self._has_background, inverse_counts, 0)
        shrinkage += _SHRINKAGE_NULL_ROWS * inverse_counts.max(1, initial=0)
        factor = _compute_factor(problem, sums, floor)
        return factor * lax.rsqrt(1 + jnp.minimum(shrinkage, _MAX_SHRINKAGE) ** 2)[:, None]

    def evaluate_regularized(self, measure: _Measure, binned: Float[Array, "d d"]) -> Array:
        """Return `measure` of `binned + _RIDGE * I`."""
        ridge = _RIDGE * jnp.eye(len(binned), dtype=binned.dtype)
        return measure(self.information.with_binned(binned + ridge))

    def average_noise(
        self, problem: Problem, measure: _Measure, factor: Array, seed: Seed, n_pairs: int
    ) -> Float[Array, ""]:
        """Average `measure` over `n_pairs` antithetic pairs of random errors in `factor`."""
        if problem.criterion._penalizes_singularity:
            return self.evaluate_regularized(measure, dot(factor.T, factor))
        pairs = lax.iota(jnp.int32, n_pairs)[:, None, None] * problem.n_bins * factor.shape[1]
        streams = pairs + lax.iota(jnp.int32, factor.size).reshape(1, *factor.shape)
        draws = 2 * draw_uniform(seed, streams, factor.dtype) - 1
        noise = jnp.where(
            problem.bin_mask[None, :, None], 3**0.5 * self.errors[None, None] * draws, 0
        )
        factors = factor[None] + jnp.concatenate([noise, -noise])
        return jax.vmap(lambda x: self.evaluate_regularized(measure, dot(x.T, x)))(factors).mean()

    def compute_violations(self, problem: Problem, sums: BinSums) -> Float[Array, "k constraints"]:
        """Return each bin's relative violation of each constraint, negative where satisfied."""
        if problem.constraints is None:
            return sums.yields
        minima = problem.constraints.values[None]
        means = self.totals.compute_constrained(problem) / problem.n_bins.astype(minima.dtype)
        scale = jnp.where(minima > 0, minima, jnp.abs(means))
        shortfalls = _CONSTRAINT_MARGIN * minima - sums.compute_constrained(problem)
        return jnp.where(problem.bin_mask[:, None], safe_divide(shortfalls, scale), 0)


def _compute_factor(problem: Problem, sums: BinSums, floor: Array | float) -> Float[Array, "k d"]:
    """Return `F`, one row per bin, with binned information `F.T @ F`. Adds `floor` to weights."""
    whitening, mc_uncertainty = problem.whitening.mask_dropped(), problem.criterion.mc_uncertainty
    weights = jnp.maximum(sums.weights, 0) + floor
    variances = compute_count_variance(weights, sums.squares, whitening, mc_uncertainty)
    score_sums = sums.moments[:, :-1] + sums.moments[:, -1:] * whitening.shift[None]
    return score_sums * (lax.rsqrt(variances) * lax.rsqrt(whitening.total_weight))[:, None]
