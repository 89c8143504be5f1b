"""k-means on whitened scores: Lloyd's method with momentum, initialized on a coreset."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._base.status import StatusRecord
from scorequant_jax._kernels.blocks import put, select, take
from scorequant_jax._kernels.prng import Seed, fold_in
from scorequant_jax._kernels.schedule import repeat_step
from scorequant_jax._kernels.table import Table
from scorequant_jax._stats.coreset import draw_coreset
from scorequant_jax.solvers import base
from scorequant_jax.solvers.base import Problem, Solution, Solver
from scorequant_jax.solvers.common.bins import compute_bins
from scorequant_jax.solvers.common.geometry import Geometry
from scorequant_jax.solvers.common.seeding import draw_initial_centers
from scorequant_jax.solvers.lloyd.iteration import LloydState
from scorequant_jax.solvers.trace import Trace

_CORESET_STEPS = 25  # enough to rank an initialization; the best one converges on the table
_MIN_CORESET_ROWS, _CORESET_ROWS_PER_BIN = 4096, 64  # keep the sampling error of a center small
_INIT_ROW_BUDGET, MAX_DEFAULT_INITS = 2**16, 32  # small tables are cheap and have more local optima
_SINGLE_INIT_BINS = 512  # with this many bins the objective varies little between initializations


class KMeansState(NamedTuple):
    """The loop state of k-means.

    Attributes:
        starts: The centers of each initialization, optimized on a coreset.
        tolerance: The gain per step below which the search stops.
        best: The state of Lloyd's method with the best objective on the full table.
        n_inits_left: The number of initializations still to evaluate.
        n_steps: The number of steps on the full table after the last initialization.
    """

    starts: Float[Array, "inits k d"]
    tolerance: Float[Array, ""]
    best: LloydState
    n_inits_left: Int[Array, ""]
    n_steps: Int[Array, ""]
    history: Float[Array, " history"]


class KMeansSolver(Solver[KMeansState]):
    """The solver of `KMeansConfig`.

    Attributes:
        n_inits: The number of initializations, or 0 for the default.
        max_inits: A static upper bound on that number.
    """

    gain_tolerance: Any
    max_iter: Any
    n_inits: Any
    max_inits: int = eqx.field(static=True)

    def _check_problem(self, problem: Problem) -> StatusRecord:
        """Require nonnegative weights: Lloyd's step can decrease the objective of signed ones."""
        return problem.reject_negative_weights().status_record

    def _init_state(self, problem: Problem, seed: Seed, restart: Int[Array, ""]) -> KMeansState:
        """Draw the initializations from a small coreset, and optimize them on a larger one."""
        table, whitening, n_bins = problem.table, problem.whitening.mask_dropped(), problem.n_bins
        n_rows, n_min = (
            whitening.n_weighted,
            jnp.maximum(_MIN_CORESET_ROWS, _CORESET_ROWS_PER_BIN * n_bins),
        )
        max_min = max(_MIN_CORESET_ROWS, _CORESET_ROWS_PER_BIN * problem.bin_capacity)
        size = jnp.clip(n_rows >> 3, n_min, 4 * n_min)
        capacity = min(4 * max_min, max(max_min, table.capacity >> 3))
        coreset = draw_coreset(table, whitening, seed, size, capacity)
        subset = draw_coreset(coreset, whitening, fold_in(seed, 1), n_min >> 2, max_min // 4)
        min_inits = jnp.where(n_bins < _SINGLE_INIT_BINS, jnp.int32(3), 1)
        n_inits = jnp.clip(
            lax.div(jnp.int32(_INIT_ROW_BUDGET), n_rows), min_inits, MAX_DEFAULT_INITS
        )
        requested = jnp.int32(self.n_inits)
        n_inits = jnp.where(requested > 0, requested, n_inits)
        centers = jnp.zeros((problem.bin_capacity, table.n_columns), table.dtype)
        if problem.initial_labels is not None:  # the first restart refines these instead
            centers = compute_bins(
                table, whitening, problem.initial_labels.value, len(centers)
            ).centers
            n_inits = jnp.where(restart == 0, 0, n_inits)
        best = LloydState.from_centers(centers, problem.bin_mask)
        rows = table.layout.all_gather(subset.take_rows(lax.iota(jnp.int32, len(subset.scores))))
        rows = whitening.transform(table.backend, *rows)
        # The gain per step decays more slowly as `n_bins * rank` grows.
        tolerance = jnp.asarray(self.gain_tolerance, table.dtype) * (
            16 / (n_bins * whitening.rank).astype(table.dtype)
        )
        tolerance = jnp.where(table.layout.sum(coreset.n_rows) < n_rows, tolerance, 0)
        n_inits = jnp.where(problem.status_record.is_ok, n_inits, 0)

        def initialize(index: Array) -> Array:
            return _initialize_centers(
                problem, coreset, rows, fold_in(seed, index + 1), 4 * tolerance
            )

        n_entries = len(coreset.scores) * (table.n_columns + problem.bin_capacity)
        return KMeansState(
            starts=table.backend.map_indices(initialize, n_inits, self.max_inits, n_entries),
            tolerance=tolerance,
            best=best._replace(converged=~problem.status_record.is_ok),
            n_inits_left=n_inits,
            n_steps=jnp.int32(0),
            history=jnp.full(base.HISTORY_LENGTH, jnp.nan, table.dtype),
        )

    def _step(self, problem: Problem, state: KMeansState) -> KMeansState:
        """Take the backend's `steps_per_test` steps. Only the first can relocate a bin."""
        state, n_more = (
            self._take_step(problem, True, state),
            problem.table.backend.steps_per_test - 1,
        )
        return repeat_step(
            n_more,
            lambda state: ~self._is_done(state),
            partial(self._take_step, problem, False),
            state,
        )

    def _take_step(self, problem: Problem, can_relocate: bool, state: KMeansState) -> KMeansState:
        """Take one step on the table: from a new initialization if any is left, else the best."""
        table, whitening, is_init = (
            problem.table,
            problem.whitening.mask_dropped(),
            state.n_inits_left > 0,
        )
        start = LloydState.from_centers(
            take(state.starts, jnp.maximum(state.n_inits_left - 1, 0)), problem.bin_mask
        )
        current = select(is_init, start, state.best).step(
            table, whitening, state.tolerance, can_relocate
        )
        best = select(is_init & (current.value <= state.best.value), state.best, current)
        n_steps = state.n_steps + (~is_init).astype(jnp.int32)
        return state._replace(
            best=best,
            n_inits_left=jnp.maximum(state.n_inits_left - 1, 0),
            n_steps=n_steps,
            history=put(state.history, (n_steps,), best.value),
        )

    def _is_done(self, state: KMeansState) -> Bool[Array, ""]:
        """Return whether `state.best` has converged, or reached `max_iter` with no empty bin."""
        is_filled = ((state.best.bins.weights > 0) == state.best.bin_mask).all()
        at_limit = (state.n_steps >= jnp.int32(self.max_iter)) & is_filled
        return (state.best.converged | at_limit) & (state.n_inits_left == 0)

    def _finalize(self, problem: Problem, state: KMeansState) -> Solution:
        """Build the nearest-center quantizer, with the bins sorted by center."""
        whitening, bins = problem.whitening.mask_dropped(), state.best.bins
        bins, _ = bins.sort_by_key(bins.centers.sum(1), problem.n_bins)
        axes = jnp.eye(problem.table.n_columns, dtype=problem.table.dtype)
        offset = whitening.add_prior(jnp.diag(whitening.shift**2)).trace()  # of the mean and prior
        return Solution(
            value=state.best.value,
            labels=None,
            geometry=Geometry.from_centers(whitening, bins.centers, axes),
            stable=jnp.bool_(True),
            n_steps=state.n_steps,
            trace=Trace(state.history + offset / whitening.rank.astype(axes.dtype)),
            status_record=base.check_filled_bins(
                problem.status_record, bins.weights, problem.n_bins
            ),
            termination=base.Termination.MAX_ITER.select_if(~state.best.converged),
        )


def _initialize_centers(
    problem: Problem, coreset: Table, rows: tuple[Array, Array], seed: Seed, tolerance: Array
) -> Float[Array, "k d"]:
    """Draw centers from the whitened `rows` by greedy k-means++, and optimize them on `coreset`."""
    whitening, backend = problem.whitening.mask_dropped(), coreset.backend
    centers = jnp.zeros((problem.bin_capacity, coreset.n_columns), coreset.dtype)
    metric = jnp.ones_like(centers[0])
    counts = {
        "n_trials": 2 + jnp.log(problem.n_bins.astype(jnp.float32)).astype(jnp.int32),
        "max_trials": 2 + int(np.log(problem.bin_capacity)),
    }
    centers = draw_initial_centers(backend, *rows, metric, seed, centers, problem.n_bins, **counts)
    result, _ = backend.while_loop(
        lambda carry: ~carry[0].converged & (carry[1] < _CORESET_STEPS),
        lambda carry: (
            carry[0].step(coreset, whitening, tolerance, backend.has_cheap_control_flow),
            carry[1] + 1,
        ),
        (LloydState.from_centers(centers, problem.bin_mask), jnp.int32(0)),
    )
    return result.bins.centers
