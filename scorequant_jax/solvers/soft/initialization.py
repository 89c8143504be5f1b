"""The quantizers that initialize soft training."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.backend import Affine
from scorequant_jax._kernels.linalg import dot, safe_divide
from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax._kernels.prng import Seed
from scorequant_jax._stats.moments import build_moment_terms
from scorequant_jax.solvers.base import Problem
from scorequant_jax.solvers.common.bins import Bins
from scorequant_jax.solvers.common.geometry import compute_voronoi_affine
from scorequant_jax.solvers.common.seeding import draw_initial_centers
from scorequant_jax.solvers.soft.sample import Points, TrainingSample

_LLOYD_STEPS = 30  # convergence is not required, because training refines the centers
_MAX_GAP_RATIO = 16  # of `gaps` to variance; bounds the slope updates of a bin with no spread
# The metric weight of the nuisance coordinates, cycled over the initializations. The first matches
# the warm start. Weight 0 bins the efficient score alone, which is usually but not always best.
NUISANCE_METRIC_WEIGHTS = np.array([1.0, 0.0, 0.003, 0.01, 0.03, 0.1])


class InitialCenters(NamedTuple):
    """An untrained quantizer, and the per-bin scales that precondition its training.

    Attributes:
        slopes: The bins' slopes before training.
        values: Each bin's affine function at its center, before training.
        stds: Each bin's standard deviation along each coordinate.
        gaps: The squared distance from each center to its nearest neighbor.
        mean_gap: The geometric mean of `gaps`, weighted by bin weight.
    """

    centers: Float[Array, "k d"]
    slopes: Float[Array, "k d"]
    values: Float[Array, " k"]
    stds: Float[Array, "k d"]
    gaps: Float[Array, " k"]
    mean_gap: Float[Array, ""]

    def compute_affine(self, params: Float[Array, "k d+1"]) -> tuple[Array, Array]:
        """Return slopes and offsets. A parameter of 1 moves a boundary by about one bin width."""
        slopes = self.slopes + self.gaps[:, None] * params[:, :-1] / self.stds
        return slopes, self.values + self.gaps * params[:, -1] - (slopes * self.centers).sum(1)


def draw_init(problem: Problem, sample: TrainingSample, seed: Seed, index: Array) -> InitialCenters:
    """Use the warm start's centers, if any, at `index == 0`; else run k-means from k-means++.

    If the table has far outliers, every other cycle of initializations runs on its core alone. The
    outliers then share the bins of the core, instead of taking bins that hold too few rows.
    """
    is_trimmed = sample.has_outliers & (index // len(NUISANCE_METRIC_WEIGHTS) % 2 == 1)
    columns = sample.leaves.columns
    weights = jnp.where(is_trimmed, sample.core_weights, sample.leaf_weights)
    routing = problem.effective_routing
    backend, n_bins, dtype = problem.table.backend, problem.bin_capacity, weights.dtype
    metric_weights = jnp.asarray(NUISANCE_METRIC_WEIGHTS, dtype)
    nuisance_weight = metric_weights[index % len(metric_weights)]
    metric = jnp.where(np.array(routing.interest_mask), 1, nuisance_weight)
    if problem.routing is None:  # outliers dominate the whitening, so the core is anisotropic
        moments = dot(jnp.vstack([columns, columns**2]), weights) / weights.sum()
        variances = moments[len(columns) :] - moments[: len(columns)] ** 2
        isotropic = jnp.maximum(safe_divide(variances.max(), variances), 1)
        metric = jnp.where(is_trimmed, metric * isotropic, metric)
    centers, is_random = jnp.zeros((len(columns), n_bins), dtype), jnp.bool_(True)
    if problem.warm_start is not None and problem.warm_start.centers is not None:
        ones = jnp.ones(n_bins, dtype)
        centers, _ = routing.whitening.transform(backend, problem.warm_start.centers, ones)
        is_random = index > 0
    n_draws = jnp.where(is_random, problem.n_bins, 0)
    centers = draw_initial_centers(
        problem.table.backend, columns, weights, metric, seed, centers.T, n_draws, max_trials=4
    )

    def update_centers(_: Array, centers: Array) -> Array:
        bins = _average_by_bin(problem, columns, weights, compute_voronoi_affine(centers, metric))
        return jnp.where(bins.weights[:, None] > 0, bins.centers[:, : len(columns)], centers)

    n_steps = jnp.where(is_random, jnp.int32(_LLOYD_STEPS), 0)
    centers = blocks.fori_loop(n_steps, update_centers, centers)
    affine = compute_voronoi_affine(centers, metric)
    return _add_scales(
        problem, centers, metric, affine, _average_by_bin(problem, columns, weights, affine)
    )


def convert_quantizer(
    problem: Problem, sample: TrainingSample, boundaries: Boundaries
) -> InitialCenters:
    """Return the initialization that has the bins of `boundaries`, which need have no centers."""
    whitening, columns = problem.effective_routing.whitening, sample.leaves.columns
    # The last coordinates span the routing scores.
    slopes = dot(boundaries.slopes / whitening.scale[None], whitening.inverse.T)
    slopes = jnp.pad(slopes, ((0, 0), (len(columns) - slopes.shape[1], 0)))
    offsets = boundaries.offsets + dot(boundaries.slopes, whitening.origin - boundaries.origin)
    offsets = jnp.where(problem.bin_mask, offsets, 0)
    bins = _average_by_bin(problem, columns, sample.leaf_weights, (slopes, offsets))
    centers, shares = bins.centers[:, : len(columns)], bins.weights[:, None] / bins.weights.sum()
    # Scale the logits to the margins of a nearest-center quantizer, for which temperatures are set.
    deviations = centers - (shares * centers).sum(0, keepdims=True)
    spreads = [(shares * x * deviations).sum() for x in (2 * deviations, slopes)]
    scale = jnp.where(spreads[1] > 0, spreads[0] / spreads[1], 1)
    affine = scale * slopes, scale * offsets
    return _add_scales(problem, centers, jnp.ones_like(centers[0]), affine, bins)


def _average_by_bin(problem: Problem, columns: Array, weights: Array, affine: Affine) -> Bins:
    """Return each bin's weight, and its mean of the coordinates and then of their squares."""
    points = Points(columns, build_moment_terms(jnp.vstack([columns, columns**2]), weights))
    return Bins.from_sums(points.sum_hard(affine, problem))


def _add_scales(
    problem: Problem, centers: Array, metric: Array, affine: Affine, bins: Bins
) -> InitialCenters:
    distances = (metric[None, None] * (centers[:, None] - centers[None]) ** 2).sum(2)
    gaps = jnp.where((distances > 0) & problem.bin_mask[None], distances, jnp.inf).min(1)
    gaps = jnp.where(gaps < jnp.inf, gaps, 1)
    mean_gap = jnp.exp(safe_divide((bins.weights * jnp.log(gaps)).sum(), bins.weights.sum()))
    min_variances = gaps[:, None] / (_MAX_GAP_RATIO * jnp.maximum(metric, 1)[None])
    stds = lax.sqrt(jnp.maximum(bins.centers[:, len(metric) :] - centers**2, min_variances))
    values = affine[1] + (affine[0] * centers).sum(1)
    return InitialCenters(centers, affine[0], values, stds, gaps, mean_gap)
