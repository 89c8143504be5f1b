"""The one loop that runs every solver."""

import dataclasses
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, UInt32

from scorequant_jax._base.progress import show_progress
from scorequant_jax._base.tracing import is_traced
from scorequant_jax._kernels.batching import limit_vmap
from scorequant_jax._kernels.blocks import fori_loop, make_zeros_like_result, select, take
from scorequant_jax._kernels.compilation import is_dry_run, jit_kernel
from scorequant_jax._kernels.layout import Sharded
from scorequant_jax._kernels.prng import fold_in
from scorequant_jax.solvers.base import NO_LIMIT, Problem, Solution, Solver
from scorequant_jax.solvers.checkpoint import SolverCheckpoint

_SLICE_SECONDS = 0.2  # the latency of the progress bar and of Ctrl-C
_FIRST_SLICE_WORK = 2**30  # rows x columns x bins that a CPU core processes in about that time
_ROW_OVERHEAD_BINS = 16  # reading and whitening a row costs about as much as this many bins
# A solver's memory in array entries: copies of its table, or else its candidates' arrays.
_TABLE_COPIES, _ENTRIES_PER_BIN = 8, 2**17
_MAX_EAGER_BATCH = 16  # of restarts. It does not follow their count, which would recompile.

type KeyData = UInt32[Array, " words"]


def solve(
    solver: Solver, problem: Problem, key: KeyData, n_restarts: int, checkpoint: SolverCheckpoint
) -> Solution:
    """Run `solver` `n_restarts` times, and return the best solution.

    A traced restart is one `while_loop`. An eager one runs that loop in short slices, between which
    Python shows progress, writes `checkpoint` and handles Ctrl-C. Slices do not change the result.
    On an accelerator, a slice is a whole batch of restarts, unless there is a checkpoint.
    """
    if problem.warm_start is None and (warm_start := solver._get_warm_start(problem)):
        relaxed = dataclasses.replace(problem, criterion=warm_start[1], constraints=None)
        hard_solver = warm_start[0]._resolve(problem.bin_capacity, problem.table.n_columns)
        first = solve(hard_solver, relaxed, key, 1, checkpoint)
        problem = dataclasses.replace(
            problem, warm_start=first.geometry, status_record=first.status_record
        )
    batch_size = _get_batch_size(problem)
    if is_traced():
        restarts = None if n_restarts == 1 else np.int32([0, n_restarts])
        return _solve_in_batches(
            solver, lax.stop_gradient(problem), key, restarts, min(batch_size, n_restarts)
        )
    if min(n_restarts, batch_size) > 1 and not checkpoint.is_enabled:
        return _solve_batch_by_batch(
            solver, problem, key, n_restarts, min(batch_size, _MAX_EAGER_BATCH)
        )

    def start(restart: int) -> Sharded[Any]:
        return _start(solver, problem, key, np.int32(restart))

    if is_dry_run():
        return _finish(solver, problem, _advance(solver, problem, start(0), np.int32(0))[0])
    name = type(solver).__name__
    n_done, best = checkpoint.load_state(name, "best", lambda: _finish(solver, problem, start(0)))
    with show_progress("binning", "rounds") as advance:
        for restart in range(n_done, n_restarts):
            _, stored = checkpoint.load_state(name, "state", partial(start, restart))
            state = start(restart) if stored is None else stored
            slices = _run_slices(solver, problem, state)
            for state, n_steps in slices:
                has_next = restart + 1 < n_restarts  # so that many short restarts show progress
                advance(n_steps or int(has_next), f"restart {restart + 1} of {n_restarts}")
                checkpoint.save_state_if_due(name, state)
            solution = _finish(solver, problem, state)
            best = solution if best is None else _select_best(best, solution)
            checkpoint.record_best(name, restart + 1, best)
    return best


def _solve_batch_by_batch(
    solver: Solver, problem: Problem, key: KeyData, n_restarts: int, batch_size: int
) -> Solution:
    best: Any = None
    with show_progress("binning", "restarts", n_restarts) as advance:
        for first in range(0, n_restarts, batch_size):
            stop = min(first + batch_size, n_restarts)
            solution = _solve_in_batches(solver, problem, key, np.int32([first, stop]), batch_size)
            best = solution if best is None or is_dry_run() else _select_best(best, solution)
            advance(stop - first, "")
    return best


def _get_batch_size(problem: Problem) -> int:
    """Return how many restarts or members of a `vmap` fit in the backend's memory budget."""
    table = problem.table
    return table.backend.get_batch_size(
        max(table.scores.size * _TABLE_COPIES, problem.bin_capacity * _ENTRIES_PER_BIN)
    )


@jit_kernel(static_argnames="batch_size")
def _solve_in_batches(
    solver: Solver, problem: Problem, key: KeyData, bounds: Any, batch_size: int
) -> Solution:
    """Run the restarts in `range(*bounds)`, `batch_size` of them together. None means one."""

    def solve_member(solver: Solver, problem: Problem, key: KeyData, bounds: Any) -> Solution:
        def run_restart(restart: Array) -> Solution:
            initial = _start(solver, problem, key, restart)
            state, _ = _advance(solver, problem, initial, np.int32(NO_LIMIT))
            return _finish(solver, problem, state)

        def add_batch(batch: Array, best: Solution) -> Solution:
            first = bounds[0] + batch * batch_size
            restarts = jnp.minimum(first + lax.iota(jnp.int32, batch_size), bounds[1] - 1)
            run_batch = jax.vmap(run_restart) if batch_size > 1 else partial(lax.map, run_restart)
            solutions = run_batch(restarts)

            def add_restart(index: Array, best: Solution) -> Solution:
                solution = jax.tree.map(partial(take, index=index), solutions)
                return select(batch + index == 0, solution, _select_best(best, solution))

            return fori_loop(batch_size, add_restart, best)

        if bounds is None:
            return run_restart(jnp.int32(0))
        zeros = make_zeros_like_result(run_restart, np.int32(0))
        return fori_loop((bounds[1] - bounds[0] + batch_size - 1) // batch_size, add_batch, zeros)

    max_members = max(_get_batch_size(problem) // batch_size, 1)
    return limit_vmap(solve_member, max_members)(solver, problem, key, bounds)


def _run_slices(solver: Solver, problem: Problem, state: Any) -> Iterator[tuple[Any, int]]:
    """Yield the state after each slice, and its step count, which is 0 for the last slice."""
    table = problem.table
    step_work = int(table.n_rows) * table.n_columns * table.layout.n_devices
    step_work *= problem.bin_capacity + _ROW_OVERHEAD_BINS
    n_steps, is_running = max(1, _FIRST_SLICE_WORK // step_work), True
    while is_running:
        start_time = time.perf_counter()
        state, flag = _advance(solver, problem, state, np.int32(n_steps))
        is_running = bool(flag)  # waits for the device
        elapsed = time.perf_counter() - start_time
        yield state, n_steps * is_running
        n_steps = int(n_steps * min(2, _SLICE_SECONDS / elapsed)) + 1


@jit_kernel()
def _start(solver: Solver, problem: Problem, key: KeyData, restart: ArrayLike) -> Sharded[Any]:
    restart = jnp.asarray(restart)
    seed = restart.astype(jnp.uint32)
    for word in jnp.unstack(key):
        seed = fold_in(fold_in(seed, 0), word)
    return problem.table.layout.stack_local(solver._init_state(problem, seed, restart))


@jit_kernel(donate_argnames="state")
def _advance(
    solver: Solver, problem: Problem, state: Sharded[Any], max_steps: ArrayLike
) -> tuple[Sharded[Any], Array]:
    layout = problem.table.layout
    local_state, _ = lax.while_loop(
        lambda carry: ~solver._is_done(carry[0]) & (carry[1] > 0),
        lambda carry: (solver._step(problem, carry[0]), carry[1] - 1),
        (layout.unstack_local(state), layout.min(jnp.asarray(max_steps))),  # hosts' clocks differ
    )
    return layout.stack_local(local_state), ~solver._is_done(local_state)


@jit_kernel()
def _finish(solver: Solver, problem: Problem, state: Sharded[Any]) -> Solution:
    return solver._finalize(problem, problem.table.layout.unstack_local(state))


def _select_best(best: Solution, other: Solution) -> Solution:
    """Return the better solution. An eager call compares on the host, so it compiles nothing."""
    ranks: Any = [(solution.status_record, solution.value) for solution in (best, other)]
    (status, value), (other_status, other_value) = ranks if is_traced() else jax.device_get(ranks)
    is_better = other_status.is_ok & (~status.is_ok | (other_value > value))
    if is_traced():
        return select(is_better, other, best)
    return other if is_better else best
