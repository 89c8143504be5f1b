"""The soft solver: train a softmax quantizer by gradient descent with annealing, then harden it."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._kernels.blocks import fori_loop, select, take
from scorequant_jax._kernels.linalg import dot
from scorequant_jax._kernels.padding import truncate_rows
from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax._kernels.prng import Seed, fold_in
from scorequant_jax._stats.information import sum_table
from scorequant_jax.criteria.base import Criterion, Family
from scorequant_jax.criteria.trace import NormalizedTrace
from scorequant_jax.solvers import base
from scorequant_jax.solvers.base import Problem, Solution, Solver
from scorequant_jax.solvers.common.geometry import Geometry
from scorequant_jax.solvers.exchange.config import DExchangeConfig
from scorequant_jax.solvers.lloyd.config import KMeansConfig
from scorequant_jax.solvers.soft import candidates
from scorequant_jax.solvers.soft.candidates import Candidate, SoftState, evaluate_trajectory
from scorequant_jax.solvers.soft.initialization import (
    NUISANCE_METRIC_WEIGHTS,
    convert_quantizer,
    draw_init,
)
from scorequant_jax.solvers.soft.intervals import (
    build_interval_starts,
    has_interval_starts,
    uses_intervals,
)
from scorequant_jax.solvers.soft.objective import Objective
from scorequant_jax.solvers.soft.sample import TrainingSample
from scorequant_jax.solvers.soft.training import (
    MAX_SNAPSHOTS,
    TrainingOptions,
    TrainingRun,
    train_init,
)
from scorequant_jax.solvers.trace import Trace

_STORED_RESPONSIBILITIES = 8  # the arrays over bins and leaves in one training step


class SoftSolver(Solver[SoftState]):
    """The solver of `SoftVoronoiConfig`.

    Attributes:
        n_inits: The number of initializations, or 0 for the default.
    """

    options: TrainingOptions
    n_inits: Any

    def _check_problem(self, problem: Problem) -> StatusRecord:
        """Check `n_bins`. Only determinant criteria require a minimum number of bins."""
        is_general = problem.criterion._family is Family.GENERAL
        return problem.status_record if is_general else base.check_enough_bins(problem)

    def _get_warm_start(self, problem: Problem) -> tuple[base.Config, Criterion] | None:
        """Use exchange for `DOptimality`, else k-means. Routed and interval fits use neither."""
        if problem.routing is not None or uses_intervals(problem):
            return None
        if problem.criterion._family is Family.D:
            return DExchangeConfig(), problem.criterion
        return KMeansConfig(), NormalizedTrace()

    def _init_state(self, problem: Problem, seed: Seed, restart: Int[Array, ""]) -> SoftState:
        """Compress the table, and build the quantizers that need no training."""
        criterion, routing = problem.criterion, problem.effective_routing
        shape, dtype = (problem.bin_capacity, len(routing.interest_mask)), problem.table.dtype
        sample = TrainingSample.from_problem(problem, seed)
        objective = Objective.from_problem(problem, sample.leaves.terms)
        starts = _build_starts(problem, objective, seed)
        has_options = problem.routing is not None or problem.constraints is not None
        is_plain_d = criterion._family is Family.D and not (has_options or criterion.mc_uncertainty)
        needs_restarts = problem.whitening.signed | (not is_plain_d)
        n_inits = jnp.where(needs_restarts, jnp.int32(len(NUISANCE_METRIC_WEIGHTS)), 1)
        n_inits *= jnp.where(
            sample.has_outliers & (problem.whitening.signed | has_options), 2, jnp.int32(1)
        )
        n_inits = jnp.where(
            self.n_inits > 0, jnp.int32(self.n_inits), 1 if _is_refinement(problem) else n_inits
        )
        first_start = jax.tree.map(lambda leaf: leaf[0], starts)
        is_valid = problem.status_record.is_ok & ~objective.information.is_indefinite
        negative_inf = jnp.array(-jnp.inf, dtype)
        return SoftState(
            seed=seed,
            sample=sample,
            objective=objective,
            starts=starts,
            best=Candidate(first_start, negative_inf, negative_inf, problem.n_bins),
            best_run=TrainingRun.allocate(*shape, self.options.step_capacity, dtype),
            has_interval_slopes=jnp.bool_(False),
            min_value=negative_inf,
            n_inits=jnp.where(is_valid, n_inits, 0),
            n_trained=jnp.int32(0),
            is_finite=jnp.bool_(True),
        )

    def _step(self, problem: Problem, state: SoftState) -> SoftState:
        """Draw, train and evaluate the next batch of initializations."""
        backend, first, sample = problem.table.backend, state.n_trained, state.sample
        n_entries = _STORED_RESPONSIBILITIES * problem.bin_capacity * len(sample.leaf_weights)
        size = min(backend.get_batch_size(n_entries), len(NUISANCE_METRIC_WEIGHTS))

        def train(offset: Array) -> TrainingRun:
            seed = fold_in(state.seed, first + offset)
            init = draw_init(problem, sample, seed, first + offset)
            if problem.warm_start is not None and _is_refinement(problem):
                given = convert_quantizer(problem, sample, problem.warm_start.boundaries)
                init = select(first + offset == 0, given, init)
            return train_init(self.options, problem, sample, state.objective, init, seed)

        def evaluate(offset: Array, state: SoftState) -> SoftState:
            run = jax.tree.map(lambda stack: take(stack, offset), runs)
            state = candidates.evaluate_candidates(problem, state, run, _is_refinement(problem))
            is_finite = jnp.isfinite(jnp.append(run.values, run.trajectory[-1])).all()
            return state._replace(
                n_trained=state.n_trained + 1, is_finite=state.is_finite & is_finite
            )

        runs = backend.map_indices(train, size, size, n_entries)
        return fori_loop(
            1 if size == 1 else jnp.minimum(state.n_inits - first, size), evaluate, state
        )

    def _is_done(self, state: SoftState) -> Bool[Array, ""]:
        """Return whether every initialization has been trained."""
        return state.n_trained >= state.n_inits

    def _finalize(self, problem: Problem, state: SoftState) -> Solution:
        """Return the best quantizer, with the retention of its softmax form on the full table."""
        best, boundaries, criterion = state.best, state.best.boundaries, problem.criterion
        (init, trajectory, values, temperatures), leaves = state.best_run, state.sample.leaves
        max_iter = jnp.int32(self.options.max_iter)
        trajectory = jax.vmap(init.compute_affine)(trajectory)
        logit_scale = 1 / init.mean_gap
        # Adjacent slopes differ by 1 for intervals, but by twice the distance for centers.
        logit_scale *= jnp.where(state.has_interval_slopes, 2 * jnp.sqrt(init.mean_gap), 1)
        # Express the logits in the units of `temperatures`. A power of 2 changes no label.
        logit_scale = jnp.ldexp(jnp.ones_like(logit_scale), jnp.frexp(logit_scale / 2**0.5)[1])
        slopes, offsets = logit_scale * boundaries.slopes, logit_scale * boundaries.offsets
        boundaries = boundaries._replace(slopes=slopes, offsets=offsets)

        def assign_soft(block: Array) -> Array:
            rows, _ = problem.effective_routing.table.read_block(block)
            centered = rows - boundaries.origin[None]
            logits = dot(centered, boundaries.slopes.T) + boundaries.offsets[None]
            return jax.nn.softmax(logits / temperatures[max_iter - 1])

        totals = sum_table(problem.table, problem.whitening, assign_soft, problem.bin_capacity)
        information = totals.compute_information(problem.whitening, criterion.mc_uncertainty)
        status_record = problem.status_record.fail_if(information.is_indefinite, Status.INDEFINITE)
        is_constrained = problem.constraints is not None
        failure = Status.UNMET_CONSTRAINTS if is_constrained else Status.NO_FINITE_OBJECTIVE
        n_nuisance = criterion._count_nuisance(problem.table.n_columns)
        return Solution(
            value=best.value,
            labels=None,
            geometry=Geometry(boundaries),
            stable=jnp.bool_(False),
            n_steps=state.n_trained * max_iter,
            trace=Trace(
                objective=values,
                temperatures=temperatures,
                hard_steps=self.options.get_snapshot_steps(),
                hard_objective=evaluate_trajectory(problem, state.objective, leaves, trajectory),
            ),
            status_record=status_record.fail_if(~jnp.isfinite(best.value), failure, problem.n_bins),
            soft_retention=information.compute_geometric_retention(n_nuisance),
            termination=base.Termination.NOT_FINITE.select_if(~state.is_finite),
        )

    def _truncate_trace(self, trace: Trace) -> Trace:
        max_iter = self.options.max_iter
        return Trace(
            *truncate_rows(trace[:2], max_iter),
            *truncate_rows(trace[2:], min(max_iter, MAX_SNAPSHOTS)),
        )


def _is_refinement(problem: Problem) -> bool:
    """Return whether the warm start is the user's quantizer, for which no centers are given."""
    return problem.warm_start is not None and problem.warm_start.centers is None


def _build_starts(problem: Problem, objective: Objective, seed: Seed) -> Boundaries:
    """Return `SoftState.starts`. A problem that has none gets an infeasible placeholder."""
    routing, stacks = problem.effective_routing, []
    if problem.warm_start is not None:
        boundaries = problem.warm_start.boundaries
        if _is_refinement(problem):
            boundaries = candidates.attach_cuts(
                problem, candidates.sort_bins(problem, boundaries)[0]
            )
        stacks.append(jax.tree.map(lambda leaf: leaf[None], boundaries))
    if has_interval_starts(problem):
        stacks.append(build_interval_starts(problem, objective, seed))
    if not stacks:
        slopes = jnp.zeros((1, problem.bin_capacity, routing.table.n_columns), problem.table.dtype)
        return Boundaries(slopes[:, 0], slopes, slopes[:, :, 0])
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *stacks)
