"""The loss of one batch, and the sums over batches from which it is computed."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from scorequant_jax._kernels.blocks import select
from scorequant_jax._kernels.linalg import compute_gram, dot, get_epsilon, safe_divide
from scorequant_jax._stats.assignments import is_valid_responsibility
from scorequant_jax._stats.information import Information
from scorequant_jax._stats.moments import compute_binned_information
from scorequant_jax._stats.priors import factor_prior
from scorequant_jax._stats.whitening import whiten_factor
from scorequant_jax.criteria.base import Criterion

_RIDGE_EPSILONS = 64  # ridge in units of machine epsilon; keeps the loss finite at deficient rank
_MIN_NET_RATIO = (
    0.25  # a bin's `sum(w) / sum(|w|)`, relative to all rows', below which it is damped
)

type Measure = Callable[[Criterion, Information], Float[Array, ""]]


class Moments(NamedTuple):
    """The sums over a batch, or their averages over batches.

    Attributes:
        sums: Each bin's sums of `[w s, w, w², max(-w, 0)]`.
        factor: A square root of `Σ |w| s sᵀ`, without a gradient.
        negative_factor: The same for the rows of negative weight.
    """

    sums: Float[Array, "k d+3"]
    factor: Float[Array, "d d"]
    negative_factor: Float[Array, "d d"]

    def blend(self, other: Moments, rate: Float[Array, ""]) -> Moments:
        """Return the average that gives `other` the weight `rate`."""

        def stack(old: Array, new: Array) -> Array:
            return jnp.concatenate([jnp.sqrt(1 - rate) * old, jnp.sqrt(rate) * new])

        return Moments(
            self.sums + rate * (other.sums - self.sums),
            _compute_qr_factor(stack(self.factor, other.factor)),
            _compute_rare_factor(stack(self.negative_factor, other.negative_factor)),
        )


class Batch(NamedTuple):
    """The rows on one shard of `axis_name`. A row of weight 0 is finite."""

    scores: Float[Array, "n d"]
    weights: Float[Array, " n"]
    axis_name: Hashable | None

    @classmethod
    def from_rows(cls, scores: Array, weights: Array | None, axis_name: Hashable | None) -> Batch:
        """Replace the non-finite scores of weight 0."""
        weights = jnp.ones(len(scores), scores.dtype) if weights is None else weights
        return cls(_clear_padding(scores, weights), weights, axis_name)

    @property
    def has_weight(self) -> Bool[Array, ""]:
        """Whether any shard has a nonzero weight."""
        return self.psum((self.weights != 0).any().astype(jnp.int32)) > 0

    def psum(self, part: Array) -> Array:
        """Return the sum over the shards."""
        return part if self.axis_name is None else lax.psum(part, self.axis_name)

    def compute_moments(self, assignments: Float[Array, "n k"]) -> Moments:
        """Sum the rows of all shards. Invalid `assignments` give NaN."""
        scores, weights = self.scores, self.weights[:, None]
        assignments = _clear_padding(assignments, self.weights)
        is_valid = is_valid_responsibility(assignments, normalized=True) | (self.weights == 0)
        negatives = jnp.where(weights < 0, -weights, 0)
        # `w²` can overflow where nothing else does, and matters only for `mc_uncertainty`.
        squares = jnp.minimum(jnp.abs(weights), jnp.finfo(scores.dtype).max ** 0.375) ** 2
        terms = jnp.hstack([weights * scores, weights, squares, negatives])
        sums = jnp.where(is_valid.all(), dot(assignments.astype(scores.dtype).T, terms), jnp.nan)
        rows = lax.stop_gradient(jnp.sqrt(jnp.abs(weights)) * scores)
        return Moments(
            self.psum(sums),
            self._factor_shards(_compute_qr_factor, rows),
            self._factor_shards(_compute_rare_factor, jnp.where(weights < 0, rows, 0)),
        )

    def _factor_shards(self, compute_factor: Callable[[Array], Array], rows: Array) -> Array:
        factor = compute_factor(rows)
        if self.axis_name is None:
            return factor
        shard_ids = jnp.arange(lax.axis_size(self.axis_name), dtype=jnp.int32)[:, None, None]
        factors = jnp.where(shard_ids == lax.axis_index(self.axis_name), factor[None], 0)
        return compute_factor(self.psum(factors).reshape(-1, len(factor)))


def measure_objective(criterion: Criterion, information: Information) -> Float[Array, ""]:
    """Return the criterion's training objective."""
    return criterion.training_measure(information)


def measure_log_retention(criterion: Criterion, information: Information) -> Float[Array, ""]:
    """Return the logarithm of the geometric mean retention, profiled if `criterion` is."""
    start = criterion._count_nuisance(len(information.full))
    logs = information.binned_basis.log_pivots - information.full_basis.log_pivots
    mean = logs[start:].sum() / information.kept[start:].sum(dtype=logs.dtype)
    return jnp.where(information.lost[start:].any(), -jnp.inf, mean)


def compute_loss(
    measure: Measure,
    criterion: Criterion,
    moments: Moments,
    batch: Batch,
    total_weight: Float[Array, ""] | None,
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """Return the negated `measure` of `moments`, and whether the arguments are valid.

    The gradient of the unbinned information is that of `batch`.
    """
    (sums, factor, negative_factor), dtype = moments, batch.scores.dtype
    score_sums, (weights, squares, negatives) = sums[:, :-3], jnp.unstack(sums[:, -3:], axis=1)
    is_valid = jnp.isfinite(sums).all() & jnp.isfinite(factor).all()
    is_empty, is_positive = ~(sums[:, -3:] != 0).any(), weights.sum() > 0
    net_weight = jnp.where(is_positive, weights.sum(), 1)
    multiplicity = jnp.ones(
        (), dtype
    )  # the number of rows of the data set that each row stands for
    if total_weight is not None:
        is_valid &= (total_weight > 0) & (total_weight < jnp.inf)
        multiplicity = total_weight / net_weight
    root = jnp.sqrt(multiplicity)

    rows = lax.stop_gradient(root) * factor
    prior = None if criterion.prior is None else criterion.prior.astype(dtype)
    if prior is not None:
        prior_factor, is_valid_prior = factor_prior(lax.stop_gradient(prior))
        rows = jnp.concatenate([rows, prior_factor])
        is_valid &= is_valid_prior
    whitening = whiten_factor(rows, criterion._get_column_order(len(factor)))[0].with_prior(prior)
    whitening = dataclasses.replace(whitening, signed=(negatives > 0).any())
    transform = lax.stop_gradient(root) * whitening.scale[:, None] * whitening.mask_dropped().matrix
    full = jnp.diag(whitening.kept.astype(dtype))
    full = full if whitening.prior is None else full - lax.stop_gradient(whitening.prior)
    negative_rows = dot(negative_factor, transform)
    full -= 2 * dot(negative_rows.T, negative_rows)
    gram = batch.psum(compute_gram(dot(batch.scores, transform), batch.weights))
    full = attach_gradient(gram, full)

    unit = lax.stop_gradient(net_weight)
    bin_rows = dot(score_sums / unit, transform * jnp.sqrt(unit))
    variances = _damp_cancellation(weights / unit, negatives / unit)
    variances += squares / unit if criterion.mc_uncertainty else 0
    # The epsilon floor prevents overflow in the gradient of a nearly empty bin.
    binned = compute_binned_information(bin_rows, variances + get_epsilon(dtype) ** 2)
    binned += _RIDGE_EPSILONS * get_epsilon(dtype) * full
    growth = multiplicity / lax.stop_gradient(multiplicity)  # 1, with the gradient of the rescaling
    # At zero information a criterion's derivative can be NaN, which masking the loss would keep.
    parts = growth * binned, growth * full, whitening
    is_defined = is_positive & whitening.kept.any()
    parts = select(batch.has_weight & is_defined, parts, lax.stop_gradient(parts))
    information = Information.from_whitened(*parts)
    is_defined &= ~information.is_indefinite
    loss = jnp.where(is_empty, 0, jnp.where(is_defined, -measure(criterion, information), jnp.nan))
    return jnp.where(is_valid, loss, jnp.nan), is_valid


def attach_gradient(source: Array, value: Array) -> Array:
    """Return `value`, with the gradient of `source` added to its gradient."""
    return value + (source - lax.stop_gradient(source))


def _damp_cancellation(weights: Float[Array, " k"], negatives: Float[Array, " k"]) -> Array:
    """Return each bin's `weights`, reflected at a floor so that cancellation gains nothing."""
    magnitudes = weights + 2 * negatives
    floors = _MIN_NET_RATIO * safe_divide(weights.sum(), magnitudes.sum()) * magnitudes
    return jnp.where(weights < floors, 2 * floors - weights, weights)


def _clear_padding(rows: Float[Array, "n c"], weights: Float[Array, " n"]) -> Array:
    return jnp.where((weights[:, None] != 0) | jnp.isfinite(rows), rows, 0)


def _compute_qr_factor(rows: Float[Array, "n d"]) -> Float[Array, "d d"]:
    """Return `R` with `Rᵀ R = rowsᵀ rows`. QR avoids squaring the condition number."""
    n_rows, n_columns = rows.shape
    return jnp.linalg.qr(jnp.pad(rows, ((0, max(n_columns - n_rows, 0)), (0, 0))), mode="r")


def _compute_rare_factor(rows: Float[Array, "n d"]) -> Float[Array, "d d"]:
    """Return `_compute_qr_factor(rows)`, at little cost if `rows` is all 0."""
    zeros = jnp.zeros_like(rows, shape=(rows.shape[1],) * 2)
    return lax.cond((rows != 0).any(), _compute_qr_factor, lambda _: zeros, rows)
