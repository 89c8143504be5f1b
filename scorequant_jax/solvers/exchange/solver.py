"""The solver of both exchange configs, which therefore share their programs."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._kernels.blocks import take
from scorequant_jax._kernels.layout import Sharded
from scorequant_jax._kernels.prng import Seed
from scorequant_jax.solvers import base
from scorequant_jax.solvers.base import Problem, Solution, Solver, Termination
from scorequant_jax.solvers.common.geometry import Geometry
from scorequant_jax.solvers.exchange.gain import DeterminantGain
from scorequant_jax.solvers.exchange.search import ExchangeSearch, ExchangeState, Stage
from scorequant_jax.solvers.trace import Trace


class ExchangeSolver(Solver[ExchangeState]):
    """Runs `ExchangeSearch`, which describes the settings, with `DeterminantGain.tolerance`."""

    max_steps: Any
    max_lloyd_steps: Any
    n_candidates: Any
    max_candidates: int = eqx.field(static=True)
    tolerance: Any

    def _build_search(self, problem: Problem) -> ExchangeSearch:
        tolerance = jnp.asarray(self.tolerance, problem.table.dtype)
        n_nuisance = problem.criterion._count_nuisance(problem.table.n_columns)
        gain = DeterminantGain(
            problem.whitening.mask_dropped(), problem.n_bins, tolerance, n_nuisance
        )
        counts = self.max_steps, self.max_lloyd_steps, self.n_candidates
        max_steps, max_lloyd_steps, n_candidates = (jnp.asarray(n, jnp.int32) for n in counts)
        return ExchangeSearch(
            problem, gain, max_steps, max_lloyd_steps, n_candidates, self.max_candidates
        )

    def _init_state(self, problem: Problem, seed: Seed, restart: Int[Array, ""]) -> ExchangeState:
        return self._build_search(problem).init_state(seed, restart)

    def _step(self, problem: Problem, state: ExchangeState) -> ExchangeState:
        return self._build_search(problem).run_round(state)

    def _is_done(self, state: ExchangeState) -> Bool[Array, ""]:
        return state.progress.stage >= Stage.STABLE

    def _finalize(self, problem: Problem, state: ExchangeState) -> Solution:
        """Build the solution. Bins are sorted by center, unless `initial_labels` numbers them."""
        search = self._build_search(problem)
        gain, bins, labels = search.gain, state.bins, state.labels.ravel()
        if problem.initial_labels is None:
            bins, new_indices = bins.sort_by_key(
                bins.centers[:, gain.n_nuisance :].sum(1), problem.n_bins
            )
            labels = take(new_indices, labels)
        value = gain.compute_log_retention(state.factor)
        stable = state.progress.stage == Stage.STABLE
        status = base.check_filled_bins(
            problem.status_record, bins.weights, problem.n_bins, when=stable
        )
        axes = state.factor.axes[:, gain.n_nuisance :]
        at_limit = ~stable & (state.progress.n_steps >= search.max_steps)
        return Solution(
            value=value,
            labels=Sharded(labels),
            geometry=Geometry.from_centers(gain.whitening, bins.centers, axes),
            stable=stable,
            n_steps=state.progress.n_steps,
            trace=Trace(gain.convert_to_objective(state.progress.history)),
            status_record=status.fail_if(value == -jnp.inf, Status.SINGULAR),
            termination=Termination.MAX_ITER.select_if(
                at_limit, Termination.MAX_ROUNDS.select_if(~stable)
            ),
        )

    def _check_problem(self, problem: Problem) -> StatusRecord:
        """Require nonnegative weights, and enough bins for a nonzero determinant."""
        return base.check_enough_bins(problem.reject_negative_weights())
