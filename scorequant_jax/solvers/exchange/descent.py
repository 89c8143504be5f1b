"""Hartigan's method on a working set, in batches, with momentum and backtracking."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.backend import Backend
from scorequant_jax._kernels.blocks import NO_INDEX, max_with_index, put, reduce_any, take
from scorequant_jax._kernels.layout import Layout
from scorequant_jax.solvers.common.bins import Bins, get_min_remainder
from scorequant_jax.solvers.exchange.gain import DeterminantGain, InformationFactor
from scorequant_jax.solvers.exchange.working_set import WorkingSet

_MOMENTUM = 0.9  # centers drift in one direction for many steps, so extrapolation saves steps
_INITIAL_RIDGE = 0.02  # initial centers have no weight, so this gives them the whitened metric
_MIN_STEPS = 4  # the gain is small until momentum builds up, so `min_gain` applies after these
# Backtracking of the gain threshold. A rejected batch multiplies it by the first factor, and an
# accepted batch divides it by the second, so that full batches resume quickly.
_THRESHOLD_GROWTH, _THRESHOLD_DECAY = 2.5, 4
# It starts at the max gain divided by the first value, and resets to 0 below that by the second.
_THRESHOLD_START_DIVISOR, _THRESHOLD_RESET_DIVISOR = 10, 30


class DescentOptions(NamedTuple):
    """The settings of one descent.

    Attributes:
        initialize_labels: Whether the first step ignores the labels and assigns each row to its
            nearest center. If true, the rows are tree leaves, replicated on every device.
        nuisance_metric_weight: The weight of the nuisance coordinates in that step's metric.
        use_lloyd: Whether to take Lloyd steps, and stop at the first rejected one.
        ridge: Added to the diagonal of the binned information.
        min_gain: Stop when a full batch increases the objective by less than this.
        max_steps: Stop after this many steps.
    """

    initialize_labels: Bool[Array, ""]
    nuisance_metric_weight: Float[Array, ""]
    use_lloyd: Bool[Array, ""]
    ridge: Float[Array, " d"]
    min_gain: Float[Array, ""]
    max_steps: Int[Array, ""]


class DescentState(NamedTuple):
    """The loop state of one descent.

    Attributes:
        velocity: The centers' displacement in the last step if it was an accepted batch, else 0.
        label_buffers: The accepted and the proposed labels. An accepted step swaps their roles.
        threshold: The min gain for a row to move. If negative, only `best_row` moves.
        best_row: The index of the row with the max gain in the last step, or `NO_INDEX` if it
            is on another device.
        converged: Whether a stopping criterion other than `max_steps` was met.
    """

    bins: Bins
    velocity: Float[Array, "k d"]
    label_buffers: Int[Array, "2 blocks block"]
    threshold: Float[Array, ""]
    best_row: Int[Array, ""]
    n_accepted: Int[Array, ""]
    n_steps: Int[Array, ""]
    converged: Bool[Array, ""]

    @property
    def buffer_index(self) -> Int[Array, ""]:
        """The index of the accepted labels in `label_buffers`."""
        return self.n_accepted & 1


def run_descent(
    gain: DeterminantGain,
    working_set: WorkingSet,
    bins: Bins,
    extrapolation: Float[Array, "k d"],
    options: DescentOptions,
    layout: Layout,
) -> DescentState:
    """Move rows in batches, and accept a batch only if the exact objective increases.

    Gains are evaluated at centers shifted by `extrapolation` in the first step, and by momentum
    afterwards. A rejected batch first resets the momentum, then raises the gain threshold until
    only the best move remains, which always increases the objective.
    """

    def take_step(state: DescentState) -> DescentState:
        is_initial = options.initialize_labels & (state.n_steps == 0)
        ridge = jnp.where(is_initial, options.ridge + _INITIAL_RIDGE, options.ridge)
        factor = gain.factorize(state.bins, ridge)
        buffers, *proposal = _propose_moves(
            layout.backend, gain, working_set, factor, state, options, is_initial
        )
        inflow, max_gain, best_row = _reduce_proposal(layout, options.initialize_labels, *proposal)
        before = blocks.select(is_initial, state.bins.clear_weights(), state.bins)
        after = before.add_inflow(inflow)
        change = gain.compute_batch_gain(factor, before, after, inflow)

        threshold, is_single_move = jnp.abs(state.threshold), state.threshold < 0
        min_weights = get_min_remainder(change.dtype) * before.weights
        is_valid = ~reduce_any(~(after.weights >= min_weights))
        moved = (max_gain > 0) & (max_gain >= threshold)
        accepted = is_initial | (moved & (is_single_move | (is_valid & (change > 0))))
        has_momentum = reduce_any(state.velocity != 0)
        keep_momentum = accepted & ~is_initial & ~is_single_move
        no_progress = ~has_momentum & ((max_gain == 0) | (options.use_lloyd & ~accepted))
        small_gain = keep_momentum & (threshold == 0) & (change < options.min_gain)
        raised = jnp.where(has_momentum, threshold, _raise_threshold(threshold, max_gain))
        lowered = _lower_threshold(state.threshold, max_gain)
        return DescentState(
            bins=blocks.select(accepted, after, state.bins),
            velocity=jnp.where(keep_momentum, after.centers - before.centers, 0),
            label_buffers=buffers,
            threshold=jnp.where(accepted | ~moved, lowered, raised),
            best_row=best_row,
            n_accepted=state.n_accepted + accepted.astype(jnp.int32),
            n_steps=state.n_steps + 1,
            converged=no_progress | (small_gain & (state.n_steps >= _MIN_STEPS)),
        )

    initial = DescentState(
        bins=bins,
        velocity=extrapolation / _MOMENTUM,
        label_buffers=working_set.label_buffers,
        threshold=jnp.zeros((), bins.weights.dtype),
        best_row=jnp.int32(NO_INDEX),
        n_accepted=jnp.int32(0),
        n_steps=jnp.int32(0),
        converged=jnp.bool_(False),
    )
    return layout.backend.while_loop(
        lambda state: ~state.converged & (state.n_steps < options.max_steps), take_step, initial
    )


def _reduce_proposal(
    layout: Layout, is_replicated: Array, inflow: Array, max_gain: Array, best_row: Array
) -> tuple[Array, Array, Array]:
    """Reduce a proposal across devices. If `is_replicated`, only device 0's `inflow` counts."""
    if not layout.axes:
        return inflow, max_gain, best_row
    global_max = layout.max(max_gain)
    best_device = layout.min(jnp.where(max_gain == global_max, layout.device, NO_INDEX))
    inflow = layout.sum(jnp.where(is_replicated & (layout.device > 0), 0, inflow))
    has_best_row = is_replicated | (layout.device == best_device)
    return inflow, global_max, jnp.where(has_best_row, best_row, NO_INDEX)


def _raise_threshold(threshold: Array, max_gain: Array) -> Array:
    raised = jnp.maximum(_THRESHOLD_GROWTH * threshold, max_gain / _THRESHOLD_START_DIVISOR)
    return jnp.where(raised < max_gain, raised, -max_gain)


def _lower_threshold(threshold: Array, max_gain: Array) -> Array:
    decayed = jnp.minimum(threshold, max_gain) / _THRESHOLD_DECAY
    lowered = jnp.where(threshold < 0, max_gain / 2, decayed)
    return jnp.where(lowered < max_gain / _THRESHOLD_RESET_DIVISOR, 0, lowered)


def _propose_moves(
    backend: Backend,
    gain: DeterminantGain,
    working_set: WorkingSet,
    factor: InformationFactor,
    state: DescentState,
    options: DescentOptions,
    is_initial: Bool[Array, ""],
) -> tuple[Int[Array, "2 blocks block"], Float[Array, "k d+1"], Float[Array, ""], Int[Array, ""]]:
    """Return the updated label buffers, each bin's net inflow, the max gain and its row index."""
    bins, current, size = state.bins, state.buffer_index, working_set.weights.shape[1]
    (capacity, n_columns), dtype = bins.centers.shape, bins.centers.dtype
    shifted = Bins(bins.weights, bins.centers + _MOMENTUM * state.velocity)
    threshold = jnp.abs(state.threshold)
    metric_weight = jnp.where(is_initial, options.nuisance_metric_weight, 0)

    def process_block(block: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        buffers, inflow, outflow, max_gains, best_rows = carry
        weights = take(working_set.weights, block)
        labels = jnp.where(is_initial, capacity, take(buffers, (current, block)))
        move_weights = jnp.where(is_initial | options.use_lloyd, 0, weights)
        columns = take(working_set.columns, block)
        moves, targets = gain.find_best_moves(
            backend, factor, shifted, columns, move_weights, labels, metric_weight
        )
        gains = jnp.where(is_initial, 1, moves) * weights
        rows = block * size + lax.iota(jnp.int32, size)
        gains = jnp.where(gains > np.finfo(dtype).tiny, gains, 0)
        selected = jnp.where(state.threshold < 0, rows == state.best_row, gains >= threshold)
        moving = (gains > 0) & selected
        terms = take(working_set.terms, block).reshape(size, -1)
        return (
            put(buffers, (1 - current, block), jnp.where(moving | is_initial, targets, labels)),
            backend.segment_add(inflow, terms, jnp.where(moving, targets, capacity)),
            backend.segment_add(outflow, terms, jnp.where(moving, labels, capacity)),
            jnp.where(gains > max_gains, gains, max_gains),
            jnp.where(gains > max_gains, rows, best_rows),
        )

    n_blocks = backend.get_trip_count(working_set.n_blocks, len(working_set.weights))
    zeros = jnp.zeros((capacity, n_columns + 1), dtype)
    initial = state.label_buffers, zeros, zeros, jnp.zeros(size, dtype), jnp.zeros(size, jnp.int32)
    buffers, inflow, outflow, *best = blocks.fori_loop(n_blocks, process_block, initial)
    net_inflow = inflow - outflow
    net_inflow -= net_inflow[:, -1:] * jnp.pad(bins.centers, ((0, 0), (0, 1)))
    return buffers, net_inflow, *max_with_index(*best)
