"""The exact pass of every row against every bin. Only this pass can prove a partition stable."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.blocks import put, take, take_columns
from scorequant_jax._kernels.table import Table
from scorequant_jax._stats.moments import build_moment_terms
from scorequant_jax._stats.whitening import Whitening
from scorequant_jax.solvers.common.bins import Bins
from scorequant_jax.solvers.common.tree import BlockLabels, WeightedColumns
from scorequant_jax.solvers.exchange.gain import DeterminantGain, InformationFactor


class ScanResult(NamedTuple):
    """One device's labels and active rows. A row is active if its best gain exceeds `-margin`.

    Attributes:
        active_rows: The indices of the first active rows, up to the buffer's capacity.
        n_active: The number of active rows, including those that do not fit in `active_rows`.
        inflow: Each bin's sums about its previous center, over all devices. Recomputing the bins
            from these removes accumulated rounding error.
        has_gain: For each offset within a block, whether any row at it has a positive gain.
    """

    labels: BlockLabels
    active_rows: Int[Array, " max_active"]
    n_active: Int[Array, ""]
    inflow: Float[Array, "k d+1"]
    has_gain: Bool[Array, " block"]

    @classmethod
    def from_buffers(cls, labels: BlockLabels, active_rows: Array, bins: Bins) -> ScanResult:
        """Return an empty result that reuses the buffers `labels` and `active_rows`."""
        n_bins, n_columns = bins.centers.shape
        inflow = jnp.zeros((n_bins, n_columns + 1), bins.centers.dtype)
        return cls(labels, active_rows, jnp.int32(0), inflow, jnp.zeros(labels.shape[1], bool))

    @property
    def n_blocks(self) -> Int[Array, ""]:
        """The number of blocks of `active_rows` in use."""
        n_stored = jnp.minimum(self.n_active, len(self.active_rows))
        return blocks.count_blocks(n_stored, len(self.has_gain))

    def read_active_block(
        self, table: Table, whitening: Whitening, block: Int[Array, ""]
    ) -> tuple[WeightedColumns, Int[Array, " block"]]:
        """Return one block of the active rows, whitened, and their labels."""
        rows, in_use = table.read(self.active_rows, block), table.row_indices(block) < self.n_active
        scores, weights = table.take_rows(rows)
        whitened = whitening.transform(table.backend, scores, jnp.where(in_use, weights, 0))
        return whitened, take(self.labels.ravel(), rows)

    def update_labels(
        self, table: Table, label_buffers: Int[Array, "2 blocks block"], index: Int[Array, ""]
    ) -> tuple[BlockLabels, Int[Array, ""]]:
        """Scatter `label_buffers[index]` to the active rows. Also return how many labels change."""

        def store_block(block: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            labels, n_moved = carry
            rows, new = table.read(self.active_rows, block), take(label_buffers, (index, block))
            moved = (table.row_indices(block) < self.n_active) & (new != take(labels, rows))
            labels = blocks.scatter(labels, jnp.where(moved, rows, len(labels)), new)
            return labels, n_moved + moved.astype(jnp.int32)

        initial = self.labels.ravel(), jnp.zeros(table.block_size, jnp.int32)
        n_blocks = table.backend.get_trip_count(self.n_blocks, label_buffers.shape[1])
        labels, n_moved = blocks.fori_loop(n_blocks, store_block, initial)
        return labels.reshape(self.labels.shape), table.layout.sum(n_moved.sum(dtype=jnp.int32))


def scan_table(
    table: Table,
    gain: DeterminantGain,
    factor: InformationFactor,
    bins: Bins,
    initial: ScanResult,
    *,
    extrapolation: Float[Array, "k d"],
    label_map: Int[Array, " n"],
    margin: Float[Array, ""],
    n_blocks: Int[Array, ""],
) -> ScanResult:
    """Apply `label_map` to the labels, recompute the bin sums, and collect the active rows.

    Gains are evaluated at `bins.centers + extrapolation`, so they are exact only if it is 0.
    """
    shifted = Bins(bins.weights, bins.centers + extrapolation)

    def scan_block(block: Array, result: ScanResult) -> ScanResult:
        columns, weights = gain.whitening.read_block(table, block)
        labels = take(label_map, take(result.labels, block))
        gains, _ = gain.find_best_moves(table.backend, factor, shifted, columns, weights, labels)
        is_active = (weights > 0) & (gains > -margin)
        counts = result.n_active + blocks.cumsum(is_active.astype(jnp.int32))
        indices = jnp.where(is_active, counts - 1, len(result.active_rows))
        terms = build_moment_terms(columns - take_columns(bins.centers, labels), weights)
        return ScanResult(
            labels=put(result.labels, (block,), labels),
            active_rows=blocks.scatter(result.active_rows, indices, table.row_indices(block)),
            n_active=counts[-1],
            inflow=result.inflow + table.backend.segment_sum(terms, labels, len(result.inflow)),
            has_gain=result.has_gain | (is_active & (gains > 0)),
        )

    result = blocks.fori_loop(n_blocks, scan_block, initial)
    return result._replace(inflow=table.layout.sum(result.inflow))
