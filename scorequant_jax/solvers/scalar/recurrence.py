"""One step of divide-and-conquer dynamic programming: the optimal start of a bin for each end.

The optimal start is nondecreasing in the end. Ends are therefore processed in tiles, and each tile
searches only between the optimal starts of its first and last end. Working memory does not grow
with the width of the windows.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.blocks import NO_INDEX, count_blocks, fori_loop, put, select, take
from scorequant_jax.solvers.scalar.backpointers import Backpointers, PackedBackpointers
from scorequant_jax.solvers.scalar.prefix_sums import SortedRows, SplitSums, sum_intervals

_MAX_TILES = 512  # bounds `_search_edge_starts`, which evaluates every start once per tile

# For each end, the maximum objective and the start that attains it.
type _Optima = tuple[Float[Array, " ends"], Int[Array, " ends"]]
type _TileLoader = Callable[[Array], _StartTile]


class _StartTile(NamedTuple):
    """A tile of candidate start positions.

    Attributes:
        sums: The prefix sum at each position.
        best: The maximum information that earlier bins retain from the rows before each position,
            or `-inf` where no bin can start.
    """

    positions: Int[Array, " tile"]
    sums: SplitSums
    best: Float[Array, " tile"]

    def take_starts(self, index: Int[Array, " n"]) -> _StartTile:
        """Return the starts at the offsets `index` within this tile."""
        return _StartTile(self.positions[0] + index, take(self.sums, index), take(self.best, index))

    def evaluate_ends(self, ends: Int[Array, "..."], end_sums: SplitSums) -> Float[Array, " tile"]:
        """Return `best` plus the information of one more bin, from each start to its end."""
        weight, total = sum_intervals(self.sums, end_sums)
        is_valid = (self.positions < ends) & (weight > 0)
        return jnp.where(is_valid, self.best + total * (total / weight), -jnp.inf)


def get_padded_length(rows: SortedRows) -> int:
    """Return the length of an array indexed by position, padded so a tile can start at any row."""
    return len(rows.values) + _get_tile_size(rows)


def _get_tile_size(rows: SortedRows) -> int:
    length = 1 << len(rows.values).bit_length()
    return max(min(rows.backend.tile_size, length), length // _MAX_TILES)


def add_bin(
    rows: SortedRows, best: Float[Array, " positions"], backpointers: Backpointers
) -> tuple[Float[Array, " positions"], PackedBackpointers]:
    """Return `best` and `backpointers.records`, updated for one more bin.

    Tiles of ends overlap by one position. They are processed in descending order, so each tile
    overwrites only entries of `best` that no remaining tile reads as a start.
    """
    size, bin_index = _get_tile_size(rows), backpointers.bin_index
    windows = lax.dynamic_slice_in_dim(backpointers.windows, bin_index, 2)
    (low_bound, last), (first_end, last_end) = windows
    n_tiles = lax.div(last_end - first_end + size - 2, jnp.int32(size - 1))

    def load_tile(best: Array, first: Array, last: Array) -> _StartTile:
        positions = first + lax.iota(jnp.int32, size)
        is_first_bin = bin_index == backpointers.first
        values = jnp.where(is_first_bin, 0, lax.dynamic_slice_in_dim(best, first, size))
        values = jnp.where(rows.is_valid_start(positions) & (positions <= last), values, -jnp.inf)
        return _StartTile(positions, rows.sum_prefix_range(first, size), values)

    edges = first_end + (size - 1) * lax.iota(jnp.int32, len(rows.values) // (size - 1) + 1)
    edge_starts = _search_edge_starts(
        rows, lambda start: load_tile(best, start, last), low_bound + 1, last, edges, n_tiles
    )

    def solve_tile(iteration: Array, carry: tuple) -> tuple[Array, PackedBackpointers, Array]:
        (best, records, high), tile = carry, n_tiles - 1 - iteration
        edge, low = take(edges, tile), jnp.minimum(take(edge_starts, tile), high)
        index, end_sums = lax.iota(jnp.int32, size), rows.sum_prefix_range(edge, size)

        def search_tile(start_tile: Array, optima: _Optima) -> _Optima:
            candidates = load_tile(best, low + start_tile * size, high)
            values, starts = _divide_and_conquer(candidates, edge, end_sums)
            # Use the later starts from their first improvement on, so that rounding errors cannot
            # break the monotonicity of the result.
            improved = index > blocks.find_first_index((values > optima[0])[1:])
            return select(improved | (start_tile == 0), (values, starts), optima)

        optima = jnp.zeros(size, best.dtype), index
        values, starts = fori_loop(count_blocks(high - low + 1, size), search_tile, optima)
        best = lax.dynamic_update_slice(best, values, (edge,))
        return best, backpointers.store_starts(records, edge, starts), low

    return fori_loop(n_tiles, solve_tile, (best, backpointers.clear_record(), last))[:2]


def _search_edge_starts(
    rows: SortedRows, load_tile: _TileLoader, first: Array, last: Array, ends: Array, n_ends: Array
) -> Int[Array, " tiles"]:
    """Search `[first, last]` exhaustively for the optimal start of each of `ends[1:n_ends]`.

    The other entries of the result equal `first`.
    """

    def store_prefix(index: Array, sums: SplitSums) -> SplitSums:
        return put(sums, (index + 1,), rows.sum_prefixes(take(ends, index + 1)[None])[0])

    size = _get_tile_size(rows)
    sums = fori_loop(n_ends - 1, store_prefix, jnp.zeros((len(ends), 4), rows.values.dtype))

    def search_tile(tile_index: Array, optima: _Optima) -> _Optima:
        tile = load_tile(first + tile_index * size)

        def update_end(iteration: Array, optima: _Optima) -> _Optima:
            end = iteration + 1
            values = tile.evaluate_ends(take(ends, end), take(sums, end)[None])
            value, start = blocks.max_with_index(values, tile.positions)
            improved = (lax.iota(jnp.int32, len(ends)) == end) & (value > optima[0])
            return select(improved, (value, start), optima)

        return fori_loop(n_ends - 1, update_end, optima)

    optima = jnp.full(len(ends), -jnp.inf, sums.dtype), jnp.full_like(ends, first)
    n_tiles = jnp.where(n_ends > 1, count_blocks(last - first + 1, size), 0)
    return fori_loop(n_tiles, search_tile, optima)[1]


def _divide_and_conquer(tile: _StartTile, first_end: Array, end_sums: SplitSums) -> _Optima:
    """Return the optima over `tile` for the ends `first_end + i`. Entry `i = 0` is not valid.

    Each level solves the middle end of all ranges in parallel, and evaluates each start only for
    the range that `range_ids` assigns to it.
    """
    size = len(end_sums)
    depth, index, n_ranges = size.bit_length() - 1, lax.iota(jnp.int32, size), size // 2

    def evaluate_starts(starts: _StartTile, ends: Array) -> Array:
        return starts.evaluate_ends(first_end + ends, take(end_sums, ends))

    def bisect_ranges(level: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        range_ids, lower = carry[0], carry[1][:n_ranges]

        def get_midpoints(ranges: Array) -> Array:
            return (2 * jnp.minimum(ranges, (1 << level) - 1) + 1) << (depth - 1 - level)

        lower_values = evaluate_starts(tile.take_starts(lower), get_midpoints(index[:n_ranges]))
        values = evaluate_starts(tile, get_midpoints(range_ids))
        maxima = lower_values.at[range_ids].max(values, mode="promise_in_bounds")
        maximizers = jnp.where(values == take(maxima, range_ids), index, NO_INDEX)
        argmax = jnp.where(lower_values == maxima, lower, NO_INDEX)
        argmax = jnp.maximum(argmax.at[range_ids].min(maximizers, mode="promise_in_bounds"), lower)
        range_ids = 2 * range_ids + (index > take(argmax, range_ids)).astype(jnp.int32)
        return range_ids, jnp.stack([lower, argmax], 1).ravel()

    optimal = tile.take_starts(fori_loop(depth, bisect_ranges, (0 * index, 0 * index))[1])
    return evaluate_starts(optimal, index), optimal.positions
