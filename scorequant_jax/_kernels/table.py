"""The padded table that kernels take, and the validation of its values."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.backend import Backend, Columns, Rows, Vector
from scorequant_jax._kernels.blocks import NO_INDEX, find_first_index, take
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.layout import Layout, Sharded, ShardedModule
from scorequant_jax._kernels.padding import pad_rows, truncate_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Table(ShardedModule):
    """Scores and weights, padded with weight 0 to a capacity that nearby row counts share.

    Up to three quarters of an eager table are padding, so a pass reads the used blocks only.
    Each device pads its shard. Inside a kernel, the arrays and `n_rows` are the local shard's.
    """

    scores: Float[Array, "capacity d"]
    weights: Float[Array, " capacity"] | None
    n_rows: Int[Array, ""]
    layout: Layout

    @classmethod
    def from_arrays(cls, scores: Any, weights: Any, extra_width: int = 0) -> Self:
        """Pad arrays that `inputs` has validated. Call it under `use_precision(scores.dtype)`."""
        layout = Layout.from_array(scores, extra_width)
        n_rows: Any = np.int32(len(scores) // layout.n_devices)
        weights = None if weights is None else pad_array(weights, layout).value
        return cls(pad_array(scores, layout).value, weights, n_rows, layout)

    @property
    def backend(self) -> Backend:
        """The operations for this table's platform."""
        return self.layout.backend

    @property
    def block_size(self) -> int:
        """The number of rows in a block."""
        return min(self.backend.block_size, len(self.scores))

    @property
    def capacity(self) -> int:
        """Inside a kernel, the padded row count of all devices together."""
        return len(self.scores) * self.layout.n_devices

    @property
    def n_blocks(self) -> int:
        """The local capacity, in blocks."""
        return len(self.scores) // self.block_size

    @property
    def n_used_blocks(self) -> Any:
        """The number of local blocks that a pass reads: at least those that hold rows."""
        count = blocks.count_blocks(self.n_rows, self.block_size)
        if self.layout.max_shared_rows and self.n_blocks > 1:  # most of them may be padding
            return count
        return self.backend.get_trip_count(count, self.n_blocks)

    @property
    def n_columns(self) -> int:
        """The number of parameters."""
        return self.scores.shape[1]

    @property
    def dtype(self) -> np.dtype:
        """The precision of every computation on this table."""
        return self.scores.dtype

    def read(self, array: Array, block: Array) -> Array:
        """Return one block of an array that has an entry for each row."""
        return blocks.read_slice(array, block * self.block_size, self.block_size)

    def read_columns(self, block: Array) -> Columns:
        """Return one block of scores, transposed."""
        return self.backend.force_contiguous(self.read(self.scores, block).T)

    def row_indices(self, block: Array) -> Int[Array, " block"]:
        """Return the local indices of a block's rows."""
        return block * self.block_size + lax.iota(jnp.int32, self.block_size)

    def read_weights(self, block: Array) -> Vector:
        """Return one block of weights: 0 on padding, and otherwise 1 if `weights` is None."""
        if self.weights is None:
            return (self.row_indices(block) < self.n_rows).astype(self.dtype)
        return self.read(self.weights, block)

    def read_block(self, block: Array) -> tuple[Rows, Vector]:
        """Return one block of scores and weights, with 0 for non-finite scores of weight 0."""
        scores, weights = self.read(self.scores, block), self.read_weights(block)
        return jnp.where((weights[:, None] != 0) | jnp.isfinite(scores), scores, 0), weights

    def take_rows(self, indices: Int[Array, " n"]) -> tuple[Rows, Vector]:
        """Return the scores and weights at local `indices`."""
        if self.weights is None:
            return take(self.scores, indices), jnp.ones(len(indices), self.dtype)
        return take(self.scores, indices), take(self.weights, indices)

    @property
    def _n_mapped_blocks(self) -> Any:
        """The blocks that a pass reads. Their number is static if a caller can differentiate it."""
        return self.n_used_blocks if self.layout.max_shared_rows else self.n_blocks

    def count_blocks_if(self, is_needed: Any) -> Any:
        """Return the length of a pass that has no effect unless `is_needed` is true."""
        if isinstance(self.n_used_blocks, int):
            return self.n_used_blocks
        return jnp.where(is_needed, self.n_used_blocks, 0)

    def sum_blocks[Tree](self, compute_term: Callable[[Array], Tree]) -> Tree:
        """Return the sum of `compute_term(block)` over all devices' blocks."""
        return self.layout.sum(blocks.sum_blocks(compute_term, self._n_mapped_blocks))

    def map_blocks(self, compute_block: Callable[[Array], Array], fill_value: Any = 0) -> Array:
        """Concatenate `compute_block(block)` over the local blocks. Unused ones may be filled."""
        stack = blocks.map_blocks(compute_block, self._n_mapped_blocks, self.n_blocks, fill_value)
        return stack.reshape(-1, *stack.shape[2:])

    def find_first_row(self, flag_block: Callable[[Array], Array], when: Any = True) -> Array:
        """Return the global index of the first flagged row, or `NO_INDEX`.

        `when` may be false if no row is flagged.
        """

        def scan_block(block: Array, rows: Array) -> Array:
            return jnp.minimum(
                rows, jnp.where(flag_block(block), self.row_indices(block), NO_INDEX)
            )

        initial = jnp.full(self.block_size, NO_INDEX, jnp.int32)
        rows = blocks.fori_loop(self.count_blocks_if(when), scan_block, initial)
        return self.find_first_global(rows.min())

    def find_negative_weight(self, when: Any = True) -> Int[Array, ""]:
        """Return `find_first_row` for the negative weights."""
        if self.weights is None:
            return jnp.int32(NO_INDEX)
        return self.find_first_row(lambda block: self.read_weights(block) < 0, when)

    def find_first_global(self, indices: Int[Array, "..."]) -> Int[Array, "..."]:
        """Convert each device's local `indices` to global ones and return their minimum."""
        if not self.layout.axes:
            return indices
        offset = self.layout.device * self.n_rows
        return self.layout.min(jnp.where(indices == NO_INDEX, NO_INDEX, offset + indices))


def pad_array(array: Any, layout: Layout) -> Sharded[Array]:
    """Pad and shard an array with one entry per row like a `Table` with this `layout`."""
    length = layout.get_capacity(len(array) // layout.n_devices)
    if layout.axes:
        return _resize_shards(layout.shard(array), layout, length)
    padded = pad_rows(array, length)
    return Sharded(
        jax.device_put(padded, may_alias=True) if isinstance(padded, np.ndarray) else padded
    )


def unpad_array(array: Sharded[Any], layout: Layout, n_rows: int) -> Any:
    """Invert `pad_array`."""
    if layout.axes:
        return _resize_shards(array, layout, n_rows // layout.n_devices).value
    return truncate_rows(array.value, n_rows)


@jit_kernel(static_argnames="length")
def _resize_shards(array: Sharded[Array], layout: Layout, length: int) -> Sharded[Array]:
    return Sharded(pad_rows(array.value[:length], length))


class TableRange(NamedTuple):
    """The range of a table's weighted rows, by which later sums are scaled not to overflow."""

    min_scores: Float[Array, " d"]
    max_scores: Float[Array, " d"]
    max_weight: Float[Array, ""]
    n_weighted: Int[Array, ""]
    signed: Bool[Array, ""]


def validate_table(table: Table) -> tuple[TableRange, StatusRecord]:
    """Return the range, and whether the weights and the weighted scores are finite."""
    table, layout = lax.stop_gradient(table), table.layout

    # The carry has the shape of a block, so that the loop holds no reduction.
    def scan_block(block: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        minima, maxima, bad_rows, min_weights, max_weights, bad_weights, counts = carry
        scores, weights = table.read_columns(block), table.read_weights(block)
        is_weighted, rows = weights[None] != 0, table.row_indices(block)
        is_bad = is_weighted & ~jnp.isfinite(scores)
        return (
            jnp.where(is_weighted & (scores < minima), scores, minima),
            jnp.where(is_weighted & (scores > maxima), scores, maxima),
            jnp.minimum(bad_rows, jnp.where(is_bad, rows[None], NO_INDEX)),
            jnp.minimum(min_weights, weights),
            jnp.maximum(max_weights, weights),
            jnp.minimum(bad_weights, jnp.where(jnp.isfinite(weights), NO_INDEX, rows)),
            counts + (weights != 0).astype(jnp.int32),
        )

    inf = jnp.full((table.n_columns, table.block_size), jnp.inf, table.dtype)
    no_rows, zeros = jnp.full(inf.shape, NO_INDEX, jnp.int32), jnp.zeros_like(inf[0])
    initial = inf, -inf, no_rows, zeros, zeros, no_rows[0], zeros.astype(jnp.int32)
    results = blocks.fori_loop(table.n_used_blocks, scan_block, initial)
    minima, maxima, bad_rows = table.backend.reduce_rows(results[:3], ("min", "max", "min"))
    status, one = StatusRecord.create_ok(), jnp.ones((), table.dtype)
    low, high, n_weighted = one, one, jnp.asarray(table.n_rows)
    if table.weights is not None:
        low, high, bad_weight, n_weighted = table.backend.reduce_rows(
            results[3:], ("min", "max", "min", "sum")
        )
        low, high, row = layout.min(low), layout.max(high), table.find_first_global(bad_weight)
        status = status.fail_if(row != NO_INDEX, Status.BAD_WEIGHT, row)
        status = status.fail_if(low == high, Status.NO_WEIGHT)  # the range includes 0
    bad_rows = table.find_first_global(bad_rows)
    row = bad_rows.min()
    is_bad, column = row != NO_INDEX, find_first_index(bad_rows == row)
    status = status.fail_if(is_bad, Status.BAD_SCORE, row, column)
    extrema = layout.min(minima), layout.max(maxima), jnp.maximum(high, -low)
    return TableRange(*extrema, layout.sum(n_weighted), low < 0), status
