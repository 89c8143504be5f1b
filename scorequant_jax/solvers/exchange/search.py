"""The search of the exchange solvers, as rounds of one shape, so that each kernel compiles once.

A round loads the working set and runs a descent on it. During successive halving, the set holds
tree leaves and the bins are a candidate's. Afterwards, the set holds the active rows of an exact
scan of the table, and the bins are the best candidate's. An accelerator instead runs the
candidates of each level together, before the first round.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.blocks import count_blocks, put, reduce_any, select, take
from scorequant_jax._kernels.prng import Seed, draw_uniform, fold_in
from scorequant_jax.solvers.base import HISTORY_LENGTH, Problem
from scorequant_jax.solvers.common.bins import Bins
from scorequant_jax.solvers.common.seeding import draw_initial_centers
from scorequant_jax.solvers.common.tree import BlockLabels, PackedTree, Tree, grow_tree
from scorequant_jax.solvers.exchange.descent import DescentOptions, DescentState, run_descent
from scorequant_jax.solvers.exchange.gain import DeterminantGain, InformationFactor
from scorequant_jax.solvers.exchange.halving import (
    HalvingSchedule,
    LevelResult,
    SuccessiveHalving,
    get_depth_bounds,
    halve_in_batches,
)
from scorequant_jax.solvers.exchange.scan import ScanResult, scan_table
from scorequant_jax.solvers.exchange.working_set import WorkingSet

_MAX_ROUNDS = 20_000  # far more than convergence needs; ends a cycle caused by rounding error
# To bound memory, the working set holds at most max(_WORKING_ROWS, n_rows / _WORKING_DIVISOR) rows.
_WORKING_ROWS, _WORKING_DIVISOR = 2**18, 6
_LEAF_COPIES = 8  # the temporary arrays of a descent, relative to its leaves
_NUISANCE_RESOLUTION = 0.03  # profiled bins vary little along the nuisance coordinates
_MIN_ROUND_STEPS, _MAX_ROUND_STEPS = 12, 256  # amortize the scan, before the active set is stale
_CANDIDATE_STEPS, _EXHAUSTIVE_STEPS = 16, 64  # enough to rank a candidate, and for it to converge
_CANDIDATE_TOLERANCE = 0.1  # per column and leaf count: smaller gains are below the leaves' error
_ACTIVE_PER_MOVED = 8  # the active set must include the rows that the next boundary shift reaches
_MIN_MARGIN_SCALE, _MAX_MARGIN_SCALE = 0.02, 4  # limit one round's change, to damp oscillation


class Stage:
    """The kind of work in the next round."""

    HALVING = 0  # evaluate one candidate on the leaves
    LOAD_BEST = 1  # load the best candidate's bins
    SLABS = 2  # align profiled boundaries with the efficient score; exact moves do so very slowly
    LLOYD = 3  # take Lloyd steps on the table
    EXCHANGE = 4  # take exact exchange steps on the table
    VERIFY = 5  # as EXCHANGE, with bin sums recomputed since the last move
    STABLE = 6  # terminal: no move has a positive gain
    ABORTED = 7  # terminal: a step or round limit was reached, or the problem is invalid


class Progress(NamedTuple):
    """The part of `ExchangeState` that depends on the outcome of a round.

    Attributes:
        label_map: During successive halving, the best candidate's bin for each leaf. Afterwards
            the identity, except that it maps each duplicate bin to the bin that it merges with.
        margin: A row joins the working set if its best gain exceeds `-margin`.
        history: The log retention after each round on the table.
    """

    stage: Int[Array, ""]
    halving: SuccessiveHalving
    label_map: Int[Array, " leaves"]
    margin: Float[Array, ""]
    n_rounds: Int[Array, ""]
    n_steps: Int[Array, ""]
    history: Float[Array, " history"]


class ExchangeState(NamedTuple):
    """The loop state of the search.

    Attributes:
        use_slabs: Whether profiled candidates partition the efficient score only, which is nearly
            always best. If false, they also partition the nuisance coordinates.
        labels: Row `i` is in bin `progress.label_map[labels[i]]`.
        active_rows: The buffer for `ScanResult.active_rows`.
        extrapolation: The centers' displacement in the last round if it hit its step limit, else 0.
            The next round first tries to repeat it, since one descent moves only its active rows.
    """

    seed: Seed
    use_slabs: Bool[Array, ""]
    schedule: HalvingSchedule
    packed: PackedTree
    labels: BlockLabels
    active_rows: Int[Array, " max_active"]
    working_set: WorkingSet
    bins: Bins
    extrapolation: Float[Array, "k d"]
    factor: InformationFactor
    progress: Progress


class ExchangeSearch(eqx.Module):
    """A problem, with the settings of the search for its best partition.

    Attributes:
        max_steps: The max number of steps on the table, and for each candidate.
        max_lloyd_steps: The max number of Lloyd steps among the steps on the table.
        n_candidates: The number of initializations, or 0 to derive it from the row count.
        max_candidates: A static upper bound on that number.
    """

    problem: Problem
    gain: DeterminantGain
    max_steps: Int[Array, ""]
    max_lloyd_steps: Int[Array, ""]
    n_candidates: Int[Array, ""]
    max_candidates: int = eqx.field(static=True)

    def init_state(self, seed: Seed, restart: Int[Array, ""]) -> ExchangeState:
        """Build the tree and draw the candidates. Restart 0 uses `initial_labels`, if any."""
        problem, table, n_bins = self.problem, self.problem.table, self.problem.n_bins
        n_columns, dtype, size = table.n_columns, table.dtype, table.block_size
        capacity, n_interest = problem.bin_capacity, n_columns - self.gain.n_nuisance
        n_rows, profiled = problem.whitening.n_weighted, self.gain.n_nuisance > 0
        schedule = HalvingSchedule.from_size(n_rows, capacity, self.n_candidates, profiled=profiled)
        _, max_depth = get_depth_bounds(table.capacity, capacity)
        has_labels = (restart == 0) & (problem.initial_labels is not None)
        skip_halving = has_labels | ~problem.status_record.is_ok
        depth = jnp.where(skip_halving, 0, schedule.depths[-1])
        resolution = jnp.where(self.gain.interest_mask, 1, _NUISANCE_RESOLUTION).astype(dtype)
        tree, labels = grow_tree(table, self.gain.whitening, resolution, seed, depth, max_depth)
        packed, packed_indices, node_ids = PackedTree.from_tree(tree)
        labels = take(packed_indices, (1 << depth) + labels)
        if problem.initial_labels is not None:
            initial = problem.initial_labels.value.clip(0, n_bins - 1).reshape(labels.shape)
            labels = jnp.where(has_labels, initial, labels)

        use_slabs = ~schedule.is_exhaustive & (restart & 3 != 3) & profiled  # 3 restarts in 4
        count = jnp.where(skip_halving, 0, schedule.candidate_counts[0])
        if self._is_batched:  # a full batch takes no longer
            count = jnp.where(self.n_candidates > 0, self.n_candidates, self.max_candidates)
        first_depth = schedule.depths[0]
        centers = self._draw_candidates(packed.tree, node_ids, first_depth, seed, use_slabs, count)
        stage = jnp.where(has_labels, self._first_table_stage, Stage.HALVING)
        progress = Progress(
            stage=jnp.where(problem.status_record.is_ok, stage, Stage.ABORTED),
            halving=SuccessiveHalving.from_centers(centers),
            label_map=jnp.minimum(lax.iota(jnp.int32, max(2**max_depth, capacity)), n_bins - 1),
            margin=0.5 / n_bins.astype(dtype) ** (2 / n_interest),
            n_rounds=jnp.int32(0),
            n_steps=jnp.int32(0),
            history=jnp.full(HISTORY_LENGTH, jnp.nan, dtype),
        )
        n_blocks = max(count_blocks(_WORKING_ROWS, size), table.n_blocks // _WORKING_DIVISOR)
        n_blocks = max(min(table.n_blocks, n_blocks), count_blocks(len(progress.label_map), size))
        ones = jnp.ones(n_columns, dtype)
        state = ExchangeState(
            seed=seed,
            use_slabs=use_slabs,
            schedule=schedule,
            packed=packed,
            labels=labels,
            active_rows=jnp.zeros(n_blocks * size, jnp.int32),
            working_set=WorkingSet.allocate(n_blocks, size, n_columns, dtype),
            bins=Bins(jnp.zeros(capacity, dtype), jnp.zeros((capacity, n_columns), dtype)),
            extrapolation=jnp.zeros((capacity, n_columns), dtype),
            factor=InformationFactor(jnp.eye(n_columns, dtype=dtype), ones, ones),
            progress=progress,
        )
        if not self._is_batched:
            return state
        return select(skip_halving, state, self._halve_in_batches(state, count))

    def run_round(self, state: ExchangeState) -> ExchangeState:
        """Load the working set, run a descent on it, and select the next stage."""
        table, gain, progress = self.problem.table, self.gain, state.progress
        on_table = self._is_batched or progress.stage > Stage.LOAD_BEST
        is_halving = not self._is_batched and progress.stage == Stage.HALVING
        scan = scan_table(
            table,
            gain,
            state.factor,
            state.bins,
            ScanResult.from_buffers(state.labels, state.active_rows, state.bins),
            extrapolation=state.extrapolation,
            label_map=progress.label_map,
            # A step on one block takes the same time however few of its rows are active.
            margin=progress.margin
            if table.n_blocks > 1
            else jnp.full_like(progress.margin, jnp.inf),
            n_blocks=table.count_blocks_if(on_table),
        )
        working_set = self._load_working_set(state, scan, is_halving)
        options = self._build_descent_options(state, working_set, is_halving)
        recomputed = state.bins.clear_weights().add_inflow(scan.inflow)
        bins = select(on_table, recomputed, progress.halving.next_candidate)

        descent = run_descent(gain, working_set, bins, state.extrapolation, options, table.layout)
        labels, n_moved = scan.update_labels(table, descent.label_buffers, descent.buffer_index)
        factor = gain.factorize(descent.bins, options.ridge)
        objective = gain.compute_log_retention(factor)
        progress = lax.cond(
            on_table,
            lambda: self._record_scan(progress, scan, descent, objective, n_moved),
            lambda: self._record_candidate(state, descent, objective),
        )
        extrapolate = on_table & (descent.n_accepted > 0) & ~descent.converged
        return state._replace(
            labels=labels,
            active_rows=scan.active_rows,
            working_set=working_set._replace(label_buffers=descent.label_buffers),
            bins=descent.bins,
            extrapolation=jnp.where(extrapolate, descent.bins.centers - bins.centers, 0),
            factor=factor,
            progress=progress,
        )

    @property
    def _is_batched(self) -> bool:
        return not self.problem.table.backend.has_cheap_control_flow

    def _halve_in_batches(self, state: ExchangeState, n_candidates: Array) -> ExchangeState:
        """Return the state after successive halving."""
        table, gain, progress = self.problem.table, self.gain, state.progress

        def run_level(level: int, max_depth: int, candidates: Bins) -> LevelResult:
            indices = lax.iota(jnp.int32, 2**max_depth)
            leaves = state.packed.tree.get_leaves(state.schedule.depths[level], indices)
            rows = WorkingSet.allocate(1, len(indices), table.n_columns, table.dtype)
            rows = rows.load_blocks(1, lambda _: (leaves, indices))

            def run_candidate(index: Array) -> LevelResult:
                halving = progress.halving._replace(level=jnp.int32(level), iteration=index)
                current = state._replace(progress=progress._replace(halving=halving))
                options = self._build_descent_options(current, rows, True)
                bins = Bins(*(take(array, index) for array in candidates))
                descent = run_descent(gain, rows, bins, state.extrapolation, options, table.layout)
                objective = gain.compute_log_retention(gain.factorize(descent.bins, options.ridge))
                return descent.bins, objective, take(descent.label_buffers, descent.buffer_index)[0]

            count = len(candidates.weights)
            return table.backend.map_indices(
                run_candidate, count, count, _LEAF_COPIES * leaves[0].size
            )

        bounds = get_depth_bounds(table.capacity, self.problem.bin_capacity)
        bins, _, labels = halve_in_batches(run_level, progress.halving.bins, n_candidates, bounds)
        stage = jnp.where(state.use_slabs, Stage.SLABS, self._first_table_stage)
        progress = progress._replace(
            stage=stage, label_map=blocks.write_slice(progress.label_map, 0, labels)
        )
        ridge = (state.use_slabs & ~gain.interest_mask).astype(table.dtype)
        return state._replace(bins=bins, factor=gain.factorize(bins, ridge), progress=progress)

    @property
    def _first_table_stage(self) -> Int[Array, ""]:
        return jnp.where(self.max_lloyd_steps > 0, Stage.LLOYD, Stage.EXCHANGE).astype(jnp.int32)

    def _load_working_set(
        self, state: ExchangeState, scan: ScanResult, is_halving: Any
    ) -> WorkingSet:
        """Load the active rows or, at the first iteration of a halving level, its leaves."""
        halving = state.progress.halving
        table, depth = self.problem.table, take(state.schedule.depths, halving.level)
        n_leaf_blocks = count_blocks(take(state.packed.sizes, depth), table.block_size)
        n_leaf_blocks = jnp.where(halving.iteration == 0, n_leaf_blocks, -1)

        def read_block(block: Array) -> tuple[tuple[Array, Array], Array]:
            rows, labels = scan.read_active_block(table, self.gain.whitening, block)
            leaves = state.packed.tree.get_leaves(depth, table.row_indices(block))
            return select(is_halving, leaves, rows), labels

        n_blocks = jnp.where(is_halving, n_leaf_blocks, scan.n_blocks)
        n_blocks = table.backend.get_trip_count(n_blocks, len(state.working_set.weights))
        return state.working_set.load_blocks(n_blocks, read_block)

    def _build_descent_options(
        self, state: ExchangeState, rows: WorkingSet, is_halving: Any
    ) -> DescentOptions:
        progress, table, dtype = state.progress, self.problem.table, rows.weights.dtype
        is_halving, use_lloyd = jnp.asarray(is_halving), progress.stage == Stage.LLOYD
        # Allow `1.5 * n_blocks / n_active_blocks` descent steps, to amortize the full pass.
        n_blocks = count_blocks(self.problem.whitening.n_weighted, table.block_size)
        n_active_blocks = jnp.maximum(table.layout.sum(rows.n_blocks), 1)
        steps = lax.div(3 * n_blocks, 2 * n_active_blocks)
        steps = jnp.clip(
            steps, max(_MIN_ROUND_STEPS, 8 * table.backend.steps_per_test), _MAX_ROUND_STEPS
        )
        remaining = jnp.where(use_lloyd, self.max_lloyd_steps, self.max_steps) - progress.n_steps
        table_steps = jnp.where(progress.stage == Stage.LOAD_BEST, 0, jnp.minimum(steps, remaining))
        is_exhaustive, interest_mask = state.schedule.is_exhaustive, self.gain.interest_mask
        leaf_steps = jnp.where(is_exhaustive, _EXHAUSTIVE_STEPS, jnp.int32(_CANDIDATE_STEPS))

        n_leaves = 1 << take(state.schedule.depths, progress.halving.level)
        min_gain = _CANDIDATE_TOLERANCE * int(interest_mask.sum()) / n_leaves.astype(dtype)
        seed = fold_in(state.seed, progress.halving.iteration)
        # A ridge of 1 on the nuisance block reduces the problem to k-means on efficient scores.
        ridge = (progress.stage <= Stage.SLABS) & state.use_slabs & ~interest_mask
        return DescentOptions(
            initialize_labels=is_halving,
            nuisance_metric_weight=self._draw_nuisance_weight(seed, state.use_slabs),
            use_lloyd=use_lloyd,
            ridge=ridge.astype(dtype),
            min_gain=jnp.where(is_halving & ~is_exhaustive, min_gain, 0),
            max_steps=jnp.where(is_halving, jnp.clip(self.max_steps, 1, leaf_steps), table_steps),
        )

    def _draw_nuisance_weight(self, seed: Seed, use_slabs: Bool[Array, ""]) -> Float[Array, ""]:
        """Draw the weight of the nuisance coordinates in a candidate's initial metric."""
        return jnp.where(use_slabs, 0, draw_uniform(seed, 2**30, self.problem.table.dtype) ** 2)

    def _draw_candidates(
        self, tree: Tree, node_ids: Array, depth: Array, seed: Seed, use_slabs: Array, count: Array
    ) -> Float[Array, "candidates k d"]:
        """Draw k-means++ centers for the first `count` candidates from the leaves at `depth`."""
        table, capacity = self.problem.table, self.problem.bin_capacity
        n_leaves = 2 ** get_depth_bounds(table.capacity, capacity)[0]
        leaves = tree.get_leaves(depth, lax.iota(jnp.int32, n_leaves))
        ids = lax.dynamic_slice_in_dim(node_ids, 1 << depth, n_leaves)

        def draw_candidate(index: Array) -> Array:
            subseed = fold_in(seed, index)
            metric = jnp.where(
                self.gain.interest_mask, 1, self._draw_nuisance_weight(subseed, use_slabs)
            )
            centers, options = (
                jnp.zeros((capacity, table.n_columns), table.dtype),
                {"max_trials": 1, "stream_ids": ids},
            )
            return draw_initial_centers(
                table.backend, *leaves, metric, subseed, centers, self.problem.n_bins, **options
            )

        return table.backend.map_indices(draw_candidate, count, self.max_candidates, leaves[0].size)

    def _record_candidate(
        self, state: ExchangeState, descent: DescentState, objective: Float[Array, ""]
    ) -> Progress:
        """Return the progress after a round on the leaves."""
        progress, schedule = state.progress, state.schedule
        halving, is_best = progress.halving.record_result(schedule, descent.bins, objective)
        is_loading = progress.stage == Stage.LOAD_BEST
        stage = _select_first(
            (is_loading & state.use_slabs, Stage.SLABS),
            (is_loading, self._first_table_stage),
            (take(schedule.candidate_counts, halving.level) == 0, Stage.LOAD_BEST),
            default=Stage.HALVING,
        )
        buffers = descent.label_buffers.reshape(2, -1)[:, : len(progress.label_map)]
        labels = take(buffers, descent.buffer_index)
        label_map = jnp.where(is_best & ~is_loading, labels, progress.label_map)
        return progress._replace(stage=stage, halving=halving, label_map=label_map)

    def _record_scan(
        self,
        progress: Progress,
        scan: ScanResult,
        descent: DescentState,
        objective: Float[Array, ""],
        n_moved: Int[Array, ""],
    ) -> Progress:
        """Return the progress after a round on the table."""
        table, layout, dtype = self.problem.table, self.problem.table.layout, objective.dtype
        merge_map = descent.bins.find_duplicate_centers()
        identity = lax.iota(jnp.int32, len(progress.label_map))
        moved, merging = descent.n_accepted > 0, reduce_any(merge_map != identity[: len(merge_map)])
        # Count the rejected steps of an unconverged descent, or a small `max_steps` repeats them.
        n_steps = progress.n_steps + jnp.where(moved | ~descent.converged, descent.n_steps, 0)
        verifying, at_limit = progress.stage == Stage.VERIFY, n_steps >= self.max_steps
        is_slabs, is_lloyd = progress.stage == Stage.SLABS, progress.stage == Stage.LLOYD
        occupancy = layout.max(scan.n_active).astype(dtype) / len(scan.active_rows)
        no_gain = (descent.converged & (occupancy <= 1)) | ~layout.any(reduce_any(scan.has_gain))
        stage = _select_first(
            (verifying & ~moved & ~merging & no_gain, Stage.STABLE),
            ((verifying & at_limit & ~moved) | (progress.n_rounds > _MAX_ROUNDS), Stage.ABORTED),
            (is_slabs & moved & ~at_limit, Stage.SLABS),
            (is_slabs, self._first_table_stage),
            (is_lloyd & moved & (n_steps < self.max_lloyd_steps), Stage.LLOYD),
            (~moved & (at_limit | ~merging), Stage.VERIFY),
            default=Stage.EXCHANGE,
        )

        # Scale `margin` so that the next scan selects about `n_target` rows: at least 1/128 of the
        # table or 80% of a block, and at most 1/8 of the table or 80% of `_WORKING_ROWS`.
        n_rows, n_active = self.problem.whitening.n_weighted, layout.sum(scan.n_active)
        min_target = jnp.maximum(n_rows >> 7, table.block_size * 4 // 5)
        n_target = jnp.maximum(_ACTIVE_PER_MOVED * n_moved, min_target)
        n_target = jnp.minimum(n_target, jnp.maximum(n_rows >> 3, _WORKING_ROWS * 4 // 5))
        scale = n_target.astype(dtype) / n_active.astype(dtype)
        scale = jnp.where(occupancy > 1, jnp.minimum(scale, 0.8 / occupancy), scale)
        scale = jnp.clip(scale, _MIN_MARGIN_SCALE, _MAX_MARGIN_SCALE)
        objective = jnp.where(is_slabs, jnp.nan, objective)
        return progress._replace(
            stage=stage,
            label_map=jnp.concatenate([merge_map, identity[len(merge_map) :]]),
            margin=jnp.clip(progress.margin * scale, 1e-30, 1e6),
            n_rounds=jnp.where(is_slabs & (stage != Stage.SLABS), 0, progress.n_rounds + 1),
            n_steps=n_steps,
            history=put(progress.history, (progress.n_rounds,), objective),
        )


def _select_first(*cases: tuple[Bool[Array, ""], Array | int], default: int) -> Int[Array, ""]:
    """Return the value of the first true case, like `jnp.select` but as one fused expression."""
    result = jnp.int32(default)
    for condition, value in reversed(cases):
        result = jnp.where(condition, value, result)
    return result
