"""Starts for the soft solver whose bins are intervals of one column or of a discriminant.

The criterion's linearization at a binned information matrix is a sum over bins, so dynamic
programming maximizes it over intervals, subject to any constraints. The Frank-Wolfe method then
moves the linearization point toward the optimum. Gradient descent alone performs poorly on a
classifier's output, whose density is so nonuniform that no single temperature suits every cut.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from scorequant_jax._kernels.backend import Rows, Vector
from scorequant_jax._kernels.linalg import dot, safe_divide
from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax._kernels.prng import Seed
from scorequant_jax._stats.coreset import draw_coreset
from scorequant_jax.solvers.base import Problem
from scorequant_jax.solvers.common.intervals import backtrack_intervals, maximize_intervals
from scorequant_jax.solvers.soft.objective import Objective
from scorequant_jax.solvers.soft.sums import BinSums, Terms, scatter_terms

_MAX_BINS = 256  # each bin needs at least one group
_MAX_GROUPS = 512  # the sums of all `n_groups**2` intervals are in memory at once
_COARSE_GROUPS = 32  # enough to rank the columns by their information
_WIDE_TABLE_COLUMNS = 16  # above this, `n_groups` is halved to bound that memory
_CORESET_ROWS = 8192  # 16 rows per group to estimate the quantiles
_FRANK_WOLFE_STEPS = 12  # each solves one dynamic program; training refines the result
_NOISE_PAIRS = 16  # only ranks the Frank-Wolfe iterates, of which the best is evaluated again

type _Coreset = tuple[Rows, Vector]


def uses_intervals(problem: Problem) -> bool:
    """Return whether the quantizer has one input column and an option that hard solvers reject."""
    options = problem.routing, problem.constraints, problem.criterion.mc_uncertainty or None
    is_scalar = (problem.routing or problem).table.n_columns == 1
    return is_scalar and problem.bin_capacity <= _MAX_BINS and any(x is not None for x in options)


def has_interval_starts(problem: Problem) -> bool:
    """Return whether the solver evaluates the quantizers of `build_interval_starts`."""
    has_options = problem.routing is not None or problem.constraints is not None
    return uses_intervals(problem) or (has_options and problem.bin_capacity <= _MAX_BINS)


def build_interval_starts(problem: Problem, objective: Objective, seed: Seed) -> Boundaries:
    """Return stacked quantizers whose bins are the optimal intervals along one direction.

    For several columns, the directions are the most informative column and a linear discriminant.
    The cuts are quantiles, so no outlier can make these quantizers infeasible.
    """
    routing, whitening = problem.effective_routing, problem.effective_routing.whitening
    coreset = draw_coreset(routing.table, whitening, seed, _CORESET_ROWS, _CORESET_ROWS)
    rows = coreset.layout.all_gather(coreset.take_rows(lax.iota(jnp.int32, len(coreset.scores))))
    identity = jnp.eye(routing.table.n_columns, dtype=problem.table.dtype)
    if uses_intervals(problem):
        cuts = _optimize_cuts(problem, objective, seed, rows, identity[0])
        boundaries = _build_boundaries(identity[0], whitening.scale[0], cuts)._replace(cuts=cuts)
        return jax.tree.map(lambda leaf: leaf[None], boundaries)

    def evaluate_column(direction: Array) -> Array:
        sums = BinSums.from_terms(problem, _sum_groups(problem, rows, direction, _COARSE_GROUPS)[1])
        factor = objective.compute_shrunk_factor(problem, sums)
        return objective.evaluate_regularized(problem.criterion.measure, dot(factor.T, factor))

    def build_start(item: tuple[Array, Array]) -> Boundaries:
        return _build_boundaries(*item, _optimize_cuts(problem, objective, seed, rows, item[0]))

    column = jnp.nan_to_num(lax.map(evaluate_column, identity), nan=-jnp.inf).argmax()
    discriminant = whitening.scale * whitening.matrix[:, problem.table.n_columns - 1]
    scales = jnp.stack([whitening.scale[column], jnp.ones_like(discriminant[0])])
    return lax.map(build_start, (jnp.stack([identity[column], discriminant]), scales))


def _build_boundaries(direction: Float[Array, " m"], scale: Array, cuts: Vector) -> Boundaries:
    """Return the intervals of `rows @ direction`. Adjacent slopes differ by `scale * direction`.

    The origin is at the cut nearest to 0, so that neither an offset nor a tail costs precision.
    """
    padded = jnp.pad(cuts, (1, 0), constant_values=jnp.inf)
    nearest = jnp.abs(padded).argmin()
    shift = jnp.where(nearest > 0, padded[nearest], 0)
    index = lax.iota(nearest.dtype, len(padded))
    steps = jnp.where(index > 0, padded - shift, 0)
    above = jnp.cumsum(jnp.where(index > nearest, steps, 0))
    below = lax.cumsum(jnp.where(index < nearest, jnp.roll(steps, -1), 0), reverse=True)
    slopes = (index - nearest).astype(cuts.dtype)[:, None] * scale * direction[None]
    origin = shift * safe_divide(direction, (direction**2).sum())
    return Boundaries(origin, slopes, scale * (below - above))


def _optimize_cuts(
    problem: Problem, objective: Objective, seed: Seed, coreset: _Coreset, direction: Array
) -> Float[Array, " k-1"]:
    """Run Frank-Wolfe over cuts between groups of adjacent rows, and return the best vertex."""
    criterion, backend, dtype = problem.criterion, problem.table.backend, problem.table.dtype
    n_groups = _MAX_GROUPS if problem.table.n_columns <= _WIDE_TABLE_COLUMNS else _MAX_GROUPS // 2
    edges, group_sums = _sum_groups(problem, coreset, direction, n_groups)
    sums = BinSums.from_terms(problem, _sum_all_intervals(group_sums))
    factors = objective.compute_shrunk_factor(problem, sums)
    infeasible = objective.find_infeasible_bins(problem, sums)
    uncertain = objective.find_uncertain_bins(problem, sums)
    grad_fn = jax.grad(partial(objective.evaluate_regularized, criterion.training_measure))

    def run_frank_wolfe_step(binned: Array, step: Array) -> tuple[Array, tuple[Array, Array]]:
        gains = jnp.where(infeasible, -jnp.inf, (dot(factors, grad_fn(binned)) * factors).sum(1))
        gains -= jnp.where(uncertain, problem.n_bins.astype(dtype) * gains.max(initial=0), 0)
        # From `[last group, first group]` to `[start, end]` positions between groups.
        gains = jnp.pad(gains.reshape(n_groups, -1).T, ((0, 1), (1, 0)), constant_values=-jnp.inf)
        best = maximize_intervals(backend, gains, problem.n_bins, problem.bin_capacity)
        starts, ends = backtrack_intervals(gains, best, problem.n_bins)
        factor = jnp.where(problem.bin_mask[:, None], factors[(ends - 1) * n_groups + starts], 0)
        value = objective.average_noise(problem, criterion.measure, factor, seed, _NOISE_PAIRS)
        return binned + 2 / (step + 2) * (dot(factor.T, factor) - binned), (value, ends[:-1] - 1)

    binned = jnp.eye(problem.table.n_columns, dtype=dtype) / 2
    _, (values, lasts) = lax.scan(run_frank_wolfe_step, binned, lax.iota(dtype, _FRANK_WOLFE_STEPS))
    cuts = edges[lasts[jnp.nan_to_num(values, nan=-jnp.inf).argmax()]]
    return jnp.where(problem.bin_mask[1:], cuts, jnp.inf)


def _sum_groups(
    problem: Problem, coreset: _Coreset, direction: Float[Array, " m"], n_groups: int
) -> tuple[Float[Array, " groups-1"], Terms]:
    """Split the rows at quantiles along `direction`. Return the edges and each group's sums."""
    table, dtype = problem.effective_routing.table, problem.effective_routing.dtype

    def project(rows: Array) -> Array:
        return (rows * direction[None]).sum(1)

    def assign_groups(block: Array) -> Array:
        return jnp.searchsorted(edges, project(table.read(table.scores, block)))

    edges = _find_group_edges(project(coreset[0]), coreset[1], n_groups)
    edges = edges.astype(dtype).astype(table.dtype)
    return edges, scatter_terms(problem, assign_groups, n_groups)


def _find_group_edges(values: Vector, weights: Vector, n_groups: int) -> Float[Array, " groups-1"]:
    """Return quantiles of `values`, each midway between two adjacent values."""
    is_sampled = weights != 0
    max_value = jnp.where(is_sampled, values, -jnp.inf).max()
    masses = jnp.abs(weights) / jnp.abs(weights).sum()
    masses += is_sampled.astype(masses.dtype) / is_sampled.sum(dtype=masses.dtype)
    values, masses = lax.sort((jnp.where(is_sampled, values, max_value), masses))
    levels = 2 * lax.iota(masses.dtype, n_groups)[1:] / n_groups
    below = values.at[jnp.searchsorted(jnp.cumsum(masses), levels)].get(mode="clip")
    above = values.at[jnp.searchsorted(values, below, side="right")].get(mode="clip")
    return below / 2 + above / 2


def _sum_all_intervals(groups: Terms) -> Float[Array, "groups*groups terms"]:
    """Sum `groups` over every `(last, first)` pair. Subtracting prefix sums would be inaccurate."""
    firsts = lax.iota(jnp.int32, len(groups))

    def add_group(sums: Array, last: Array) -> tuple[Array, Array]:
        sums += jnp.where(firsts[:, None] <= last, groups[last][None], 0)
        return sums, sums

    return lax.scan(add_group, jnp.zeros_like(groups), firsts)[1].reshape(-1, groups.shape[1])
