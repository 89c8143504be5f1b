"""The state of the soft solver, and the hardening, repair and selection of its candidates."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._kernels.backend import Affine, Vector
from scorequant_jax._kernels.blocks import make_zeros_like_result, select, take
from scorequant_jax._kernels.prediction import Boundaries, predict_table_block
from scorequant_jax._kernels.prng import Seed
from scorequant_jax.solvers.base import Problem
from scorequant_jax.solvers.soft.intervals import uses_intervals
from scorequant_jax.solvers.soft.objective import Objective
from scorequant_jax.solvers.soft.sample import Points, TrainingSample
from scorequant_jax.solvers.soft.sums import BinSums, sum_terms
from scorequant_jax.solvers.soft.training import TrainingRun

_MAX_REPAIR_STEPS = 60  # each step is one pass over the table
_INITIAL_REPAIR_STEP = 1e-3  # times a bin's `gaps`; small, since training leaves small violations
_REPAIR_STEP_GROWTH = 1.5  # reaches a step of one gap in 17 iterations
_NOISE_PAIRS = 64  # more than in training, because one estimate ranks the candidates

type _RepairState = tuple[Boundaries, BinSums, Array, Array]


class Candidate(NamedTuple):
    """A hard quantizer and its objective on the full table.

    Attributes:
        value: The criterion, or `-inf` if any bin is infeasible.
        expected: `value` with shrinkage applied, averaged over sampling noise.
        n_uncertain: The number of bins whose yield is consistent with 0, or `n_bins` if any bin is
            infeasible.
    """

    boundaries: Boundaries
    value: Float[Array, ""]
    expected: Float[Array, ""]
    n_uncertain: Int[Array, ""]

    def is_better_than(self, other: Candidate) -> Bool[Array, ""]:
        """Compare by `n_uncertain`, and then by `expected`."""
        is_tied = self.n_uncertain == other.n_uncertain
        return jnp.where(
            is_tied, self.expected > other.expected, self.n_uncertain < other.n_uncertain
        )


class SoftState(NamedTuple):
    """The training data, and the best candidate so far.

    Attributes:
        starts: Stacked quantizers that are candidates without training: the warm start, if any,
            then those of `build_interval_starts`.
        best_run: The run that gave `best`. For one of `starts` it is run 0.
        has_interval_slopes: Whether `best` is from `build_interval_starts`.
        min_value: The warm start's objective. Candidates below it are rejected.
        is_finite: Whether the objective and the parameters were finite throughout every run.
    """

    seed: Seed
    sample: TrainingSample
    objective: Objective
    starts: Boundaries
    best: Candidate
    best_run: TrainingRun
    has_interval_slopes: Bool[Array, ""]
    min_value: Float[Array, ""]
    n_inits: Int[Array, ""]
    n_trained: Int[Array, ""]
    is_finite: Bool[Array, ""]


def evaluate_candidates(
    problem: Problem, state: SoftState, run: TrainingRun, is_refinement: bool
) -> SoftState:
    """Harden `run` before and after training and, with the first run, `state.starts`.

    `is_refinement` says that the warm start is the user's, which no result may fall below.
    """
    n_starts, has_warm_start = len(state.starts.slopes), problem.warm_start is not None

    def evaluate_candidate(index: Array, state: SoftState) -> SoftState:
        is_start, is_warm_start = index < n_starts, (index == 0) & has_warm_start
        affine = run.init.compute_affine(jnp.where(index > n_starts, run.trajectory[-1], 0))
        boundaries = problem.effective_routing.whitening.unwhiten_boundaries(*affine)
        start = jax.tree.map(lambda x: take(x, jnp.minimum(index, n_starts - 1)), state.starts)
        boundaries = select(is_start, start, attach_cuts(problem, boundaries))
        candidate = harden_boundaries(problem, state, boundaries, run.init.gaps, ~is_start)
        improved = candidate.is_better_than(state.best) & (candidate.value >= state.min_value)
        sets_minimum = is_warm_start & (~problem.whitening.signed | is_refinement)
        min_value = jnp.where(sets_minimum, candidate.value, state.min_value)
        old = state.best, state.best_run, state.has_interval_slopes
        new = candidate, run, is_start & ~is_warm_start
        best, best_run, is_interval = lax.cond((index == 0) | improved, lambda: new, lambda: old)
        return state._replace(
            best=best, best_run=best_run, has_interval_slopes=is_interval, min_value=min_value
        )

    first = jnp.where(state.n_trained == 0, 0, jnp.int32(n_starts))
    return lax.fori_loop(first, jnp.int32(n_starts + 2), evaluate_candidate, state)


def harden_boundaries(
    problem: Problem, state: SoftState, boundaries: Boundaries, gaps: Vector, repair: Array
) -> Candidate:
    """Sort the bins by slope, repair infeasible bins if `repair` is true, and evaluate them."""
    objective, seed = state.objective, state.seed
    boundaries, order = sort_bins(problem, boundaries)
    if problem.constraints is None and problem.routing is None:
        sums = _sum_bins(problem, boundaries)
    else:
        max_steps = jnp.where(repair, jnp.int32(_MAX_REPAIR_STEPS), 0)
        step_sizes = _INITIAL_REPAIR_STEP * gaps[order]
        boundaries, sums = repair_constraints(problem, objective, boundaries, step_sizes, max_steps)
    value = objective.evaluate_sums(problem, sums)
    factor = objective.compute_shrunk_factor(problem, sums)
    mean = objective.average_noise(problem, problem.criterion.measure, factor, seed, _NOISE_PAIRS)
    is_feasible = ~_find_infeasible_bins(problem, objective, sums).any()
    is_valid = is_feasible & (value > -jnp.inf) & ~jnp.isnan(mean)
    n_uncertain = objective.find_uncertain_bins(problem, sums).sum(dtype=jnp.int32)
    metrics = select(is_valid, (value, mean, n_uncertain), (-jnp.inf, -jnp.inf, problem.n_bins))
    return Candidate(attach_cuts(problem, boundaries), *metrics)


def evaluate_trajectory(
    problem: Problem, objective: Objective, leaves: Points, trajectory: Affine
) -> Float[Array, " snapshots"]:
    """Return the criterion of each stacked whitened `(slopes, offsets)`, with one bin per leaf."""

    def evaluate_snapshot(affine: Affine) -> Array:
        sums = BinSums.from_terms(problem, leaves.sum_hard(affine, problem))
        return objective.evaluate_sums(problem, sums)

    return lax.map(evaluate_snapshot, trajectory)


def sort_bins(problem: Problem, boundaries: Boundaries) -> tuple[Boundaries, Int[Array, " k"]]:
    """Return the bins by ascending slope, with the padding masked, and their former indices."""
    keys = boundaries.slopes[:, problem.effective_routing.whitening.order[-1]]
    order = jnp.argsort(jnp.where(problem.bin_mask, keys, jnp.inf))
    offsets = problem.mask_offsets(boundaries.offsets[order])
    return boundaries._replace(slopes=boundaries.slopes[order], offsets=offsets), order


def attach_cuts(problem: Problem, boundaries: Boundaries) -> Boundaries:
    """Set `boundaries.cuts` to its sorted cut points if `uses_intervals(problem)`."""
    if not uses_intervals(problem):
        return boundaries._replace(cuts=None)
    cuts = jnp.where(problem.bin_mask[1:], boundaries.compute_cut_points(), jnp.inf)
    cuts = jnp.sort(cuts).astype(problem.effective_routing.dtype)
    return boundaries._replace(cuts=cuts.astype(boundaries.origin.dtype))


def _find_infeasible_bins(problem: Problem, objective: Objective, sums: BinSums) -> Array:
    return objective.find_infeasible_bins(problem, sums) & problem.bin_mask


def _sum_bins(problem: Problem, boundaries: Boundaries) -> BinSums:
    routing, boundaries = problem.effective_routing, attach_cuts(problem, boundaries)
    get_labels = partial(predict_table_block, boundaries, routing.table, routing.dtype)
    return BinSums.from_terms(problem, sum_terms(problem, get_labels, problem.bin_capacity))


def repair_constraints(
    problem: Problem,
    objective: Objective,
    boundaries: Boundaries,
    step_sizes: Float[Array, " k"],
    max_steps: Int[Array, ""],
) -> tuple[Boundaries, BinSums]:
    """Raise the offsets of infeasible bins, as in the auction algorithm, for up to `max_steps`.

    A bin's step size grows while the bin stays infeasible, and halves when it becomes feasible.
    """
    find_infeasible = partial(_find_infeasible_bins, problem, objective)

    def should_continue(carry: _RepairState) -> Array:
        return find_infeasible(carry[1]).any() & (carry[3] <= max_steps)

    def raise_offsets(carry: _RepairState) -> _RepairState:
        boundaries, sums, sizes, iteration = carry
        infeasible = find_infeasible(sums) & (iteration > 0)
        offsets = boundaries.offsets + jnp.where(infeasible, sizes, 0)
        boundaries = boundaries._replace(offsets=offsets)
        sums = _sum_bins(problem, boundaries)
        next_sizes = jnp.where(find_infeasible(sums), _REPAIR_STEP_GROWTH * sizes, sizes / 2)
        return boundaries, sums, jnp.where(infeasible, next_sizes, sizes), iteration + 1

    empty = make_zeros_like_result(partial(_sum_bins, problem), boundaries)
    carry = boundaries, empty, step_sizes, jnp.int32(0)
    return lax.while_loop(should_continue, raise_offsets, carry)[:2]
