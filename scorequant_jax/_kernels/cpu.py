"""The backend operations, tuned for XLA on a CPU. `backend.Backend` documents each one.

Facts about XLA's CPU compiler (JAX 0.12) that explain these forms:

- Each fused kernel takes 7 to 15 ms to compile, whatever its size. A reduction over more than 32
  entries becomes three kernels, unless it has two results.
- Up to about 24 columns, a loop over bins with elementwise arithmetic on whole columns is several
  times faster than a matrix product and an `argmax`.
- A kernel has one output, so two outputs repeat their shared work. A value and its index therefore
  travel as one complex number, or packed into one float.
- These do not vectorize: a sum over a short axis, a short last axis, and a kernel that is fused
  with a gather or, sometimes, a transposition. An optimization barrier prevents the fusion.
- Strided reads from a table beat a transposition, except in a loop that also holds a matrix product
  or a branch.
- A scatter vectorizes for rows of 2, 4, 8 or at least 16 numbers, and is then three times as fast.
- Independent loops in one program never run concurrently, and a kernel that XLA splits among cores
  stops vectorizing. Only large matrix products gain from several cores.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, ClassVar, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from scorequant_jax._kernels import backend, blocks
from scorequant_jax._kernels.backend import ArrayFunction, Columns, Labels, Rows, Scaling, Vector
from scorequant_jax._kernels.blocks import read_slice, select, take
from scorequant_jax._kernels.linalg import MAX_UNROLLED_TERMS, compute_distances, dot, sum_unrolled
from scorequant_jax._kernels.padding import pad_rows, round_up_bins, round_up_to_step

if TYPE_CHECKING:
    from scorequant_jax._kernels.table import Table

CPU_BLOCK_ROWS = 512  # a block of this many rows stays in the cache
_MIN_CAPACITY = 3 * CPU_BLOCK_ROWS  # all smaller tables share one program
_CAPACITY_UNIT = 7 * CPU_BLOCK_ROWS  # keeps the steps of capacity away from round row counts
_MAX_DOUBLING_ROWS = 128 * _CAPACITY_UNIT  # above this, doubling would waste too much memory
_CHUNK_ENTRIES = 2**19  # enough work to amortize one call from a thread
_MAX_NARROW_COLUMNS = 8  # up to here, unrolled arithmetic beats any matrix product
_MAX_STRIDED_COLUMNS = 12  # up to here, strided reads beat a transposition
_MIN_WIDE_COLUMNS = 24  # from here, a matrix product beats arithmetic on columns
_MAX_SCATTER_PADDING = 16  # rows of this width or more vectorize without padding
_MAX_SINGLE_PASS_BINS = 16  # the bins that one unrolled pass keeps in registers
_BLOCKS_PER_GROUP = 8  # blocks per Kahan addition, and per multithreaded matrix product


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class CpuBackend(backend.Backend):
    """Operations on cache-sized blocks, in forms that XLA vectorizes."""

    block_size: int = CPU_BLOCK_ROWS
    steps_per_test: ClassVar[int] = 1
    batch_entries: ClassVar[int] = 1  # members of a batch would wait for the slowest one
    tile_size: ClassVar[int] = 1024

    @override
    def get_capacity(self, n_rows: int) -> int:
        if n_rows <= _MIN_CAPACITY:
            return _MIN_CAPACITY
        n_steps = 8 if n_rows > _MAX_DOUBLING_ROWS else 1
        return round_up_to_step(n_rows, _CAPACITY_UNIT, steps_per_doubling=n_steps)

    @override
    def list_shared_capacities(self) -> list[int]:
        return [3 * _CAPACITY_UNIT << 2 * step for step in range(backend.N_SHARED_CAPACITIES)]

    @override
    def get_chunk_size(self, n_columns: int) -> int:
        return _CHUNK_ENTRIES // n_columns

    @override
    def force_contiguous(self, array: Array) -> Array:
        # Without the ravel, XLA would choose the order of the axes.
        return lax.optimization_barrier(array.ravel()).reshape(array.shape)

    @override
    def argmax(self, values: Vector) -> Int[Array, ""]:
        size = len(values)
        return _unpack_index(_pack_index(values, lax.iota(jnp.int32, size), size).max(), size)

    @override
    def reduce_rows(self, arrays: Sequence[Array], names: Sequence[str]) -> Sequence[Array]:
        def get_identity(array: Array, name: str) -> np.ndarray:
            largest = np.inf if array.dtype.kind == "f" else blocks.NO_INDEX
            return np.array({"min": largest, "max": -largest, "sum": 0}[name], array.dtype)

        def combine(left: Sequence[Array], right: Sequence[Array]) -> Sequence[Array]:
            operations = {"min": lax.min, "max": lax.max, "sum": lax.add}
            return [operations[name](*pair) for name, *pair in zip(names, left, right, strict=True)]

        identities = list(map(get_identity, arrays, names, strict=True))
        return lax.reduce(list(arrays), identities, combine, (arrays[0].ndim - 1,))

    @override
    def sort(self, keys: Vector, *values: Vector) -> tuple[Vector, ...]:
        def flip_negatives(bits: Array) -> Array:  # integers sort several times as fast as floats
            return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)

        bits, *sorted_values = super().sort(flip_negatives(_as_bits(keys)), *values)
        return lax.bitcast_convert_type(flip_negatives(bits), keys.dtype), *sorted_values

    @override
    def max_plus_product(self, vector: Vector, matrix: Array) -> Array:
        def add_row(maxima: Array, index: Array) -> tuple[Array, None]:
            values = take(vector, index) + take(matrix, index)
            return jnp.where(values > maxima, values, maxima), None

        initial = jnp.full_like(matrix[0], -jnp.inf)
        return lax.scan(add_row, initial, lax.iota(jnp.int32, len(vector)), unroll=8)[0]

    @override
    def project_rows(self, rows: Rows, weights: Vector, scaling: Scaling, matrix: Array) -> Columns:
        if rows.shape[1] > _MAX_NARROW_COLUMNS:
            return super().project_rows(rows, weights, scaling, matrix)
        scaled = (self.force_contiguous(rows.T) - scaling.origin[:, None]) * scaling.scale[:, None]
        scaled = lax.optimization_barrier(backend.clear_unweighted_outliers(scaled, weights[None]))
        pairs = zip(jnp.unstack(matrix), jnp.unstack(scaled), strict=True)
        return lax.optimization_barrier(sum_unrolled([a[:, None] * x[None] for a, x in pairs]))

    @override
    def sum_with_squares(self, columns: Columns) -> Array:
        return super().sum_with_squares(self.force_contiguous(columns))  # computes them only once

    @override
    def allocate_sums(self, n_segments: int, width: int, dtype: np.dtype) -> Float[Array, "k c"]:
        return jnp.zeros((n_segments, _get_scatter_width(width)), dtype)

    @override
    def segment_add(self, sums: Float[Array, "k c"], rows: Rows, labels: Labels) -> Array:
        return blocks.scatter_add(sums, labels, _pad_columns(rows, sums.shape[1]))

    @override
    def sum_moments(self, rows: Rows, weights: Vector, labels: Labels, n_bins: int) -> Array:
        if rows.shape[1] < _MAX_SCATTER_PADDING:
            return super().sum_moments(rows, weights, labels, n_bins)
        # Wide rows are summed as they are stored, without a transposition.
        terms = weights[:, None] * rows, jnp.stack(backend.split_moment_terms(rows, weights)[1:], 1)
        return jnp.hstack([self.segment_sum(part, labels, n_bins) for part in terms])

    @override
    def argmax_affine(self, rows: Rows, slopes: Array, offsets: Array) -> Labels:
        n_bins, n_columns = slopes.shape
        if n_columns >= _MIN_WIDE_COLUMNS:
            return self._argmax_by_products(rows, slopes, offsets)
        # The registers hold about 256 slopes, and fewer bins if the pass is inside a loop.
        unroll = min(n_bins if n_bins <= _MAX_SINGLE_PASS_BINS else 8, 256 // n_columns)
        if n_bins <= unroll and n_columns <= _MAX_STRIDED_COLUMNS:
            columns = [lax.slice_in_dim(rows.ravel(), j, None, n_columns) for j in range(n_columns)]
        else:
            columns = jnp.unstack(self.force_contiguous(rows.T))

        def compare(best: Array, bin_index: Array) -> Array:  # best = value + 1j * bin_index
            pairs = zip(jnp.unstack(take(slopes, bin_index)), columns, strict=True)
            value = sum_unrolled([take(offsets, bin_index), *(a * x for a, x in pairs)])
            candidate = value, bin_index.astype(rows.dtype)
            return lax.complex(*select(value > best.real, candidate, (best.real, best.imag)))

        is_finite = reduce(jnp.logical_and, map(jnp.isfinite, columns))
        zeros = jnp.zeros_like(columns[0])
        initial = lax.complex(*select(is_finite, (zeros - jnp.inf, zeros), (jnp.nan, -1)))
        n_used = n_bins
        if n_bins > unroll:
            n_used = jnp.where(offsets == -jnp.inf, 1, 1 + lax.iota(jnp.int32, n_bins)).max()
        best = _reduce_bins(compare, initial, n_used, n_bins, unroll)  # no value exceeds a NaN
        return self.force_contiguous(best.imag.astype(jnp.int32))

    def _argmax_by_products(self, rows: Rows, slopes: Array, offsets: Array) -> Labels:
        matmul = partial(jnp.matmul, precision="highest")  # `dot` rounds by the number of rows
        # A product also rounds by the number of bins, so that must not depend on earlier padding.
        capacity = round_up_bins(len(slopes))
        slopes, offsets = pad_rows(slopes, capacity), pad_rows(offsets, capacity, -np.inf)

        def compare(best: tuple[Array, Array], bins: Array) -> tuple[tuple[Array, Array], None]:
            values = matmul(take(slopes, bins), rows.T) + take(offsets, bins)[:, None]
            maxima = values.max(0)
            labels = jnp.where(values == maxima[None], bins[:, None], blocks.NO_INDEX).min(0)
            return select(maxima > best[0], (maxima, labels), best), None

        if len(slopes) <= _MAX_SINGLE_PASS_BINS:
            values = matmul(rows, self.force_contiguous(slopes.T)) + offsets[None]
            values, labels = values[:, 0], lax.argmax(values, 1, jnp.int32)
        else:
            initial = jnp.full_like(rows[:, 0], -jnp.inf), jnp.zeros_like(rows[:, 0], jnp.int32)
            groups = backend.group_bins(len(slopes), backend.MAX_STORED_BINS)
            values, labels = lax.scan(compare, initial, groups)[0]
        # Only a finite row has a finite value, so the rows themselves seldom need a test.
        return lax.cond(
            jnp.isfinite(values).all(),
            lambda: labels,
            lambda: jnp.where(jnp.isfinite(rows).all(1), labels, -1),
        )

    @override
    def sum_by_argmax(
        self, table: Table, scaling: Scaling, affine: tuple[Array, Array], transform: ArrayFunction
    ) -> Array:
        is_wide = table.n_columns >= _MIN_WIDE_COLUMNS and table.n_blocks >= _BLOCKS_PER_GROUP
        sum_group = self._sum_wide_group if is_wide else self._sum_narrow_group
        return blocks.sum_blocks(
            lambda group: sum_group(table, scaling, affine, transform, group * _BLOCKS_PER_GROUP),
            blocks.count_blocks(table.n_used_blocks, _BLOCKS_PER_GROUP),
        )

    def _sum_narrow_group(
        self, table: Table, scaling: Scaling, affine: Any, transform: ArrayFunction, first: Array
    ) -> Array:
        n_columns, slopes = table.n_columns, affine[0] * scaling.scale[None]
        # Rows are padded with ones as they are read, which also sums the weights. Rows that have a
        # scatter width already are faster without padding, with the weights summed separately.
        is_unpadded = 4 <= n_columns == _get_scatter_width(n_columns)
        width = n_columns if is_unpadded else _get_scatter_width(n_columns + 1)
        origin = _pad_columns(scaling.origin[None], width)
        scale = _pad_columns(scaling.scale[None], width, 1)

        def add_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (sums, totals), rows = carry, table.read(table.scores, first + index)
            weights = jnp.abs(table.read_weights(first + index))[:, None] / scaling.weight_unit
            labels = self.argmax_affine(rows - scaling.origin[None], slopes, affine[1])
            labels = jnp.where(weights[:, 0] > 0, labels, -1)
            terms = transform((_pad_columns(rows, width, 1) - origin) * scale) * weights
            totals = self.segment_add(totals, weights, labels) if is_unpadded else totals
            return self.segment_add(sums, terms, labels), totals

        zeros = jnp.zeros((len(slopes), width), table.dtype)
        n_blocks = jnp.minimum(table.n_used_blocks - first, _BLOCKS_PER_GROUP)
        sums = blocks.fori_loop(n_blocks, add_block, (zeros, zeros[:, :1]))
        return jnp.hstack(sums)[:, : n_columns + 1]

    def _sum_wide_group(
        self, table: Table, scaling: Scaling, affine: Any, transform: ArrayFunction, first: Array
    ) -> Array:
        start = jnp.minimum(first, table.n_blocks - _BLOCKS_PER_GROUP)  # the last group overlaps
        indices = start + lax.iota(jnp.int32, _BLOCKS_PER_GROUP)
        weights = jnp.abs(jax.vmap(table.read_weights)(indices)) / scaling.weight_unit
        weights = jnp.where(indices[:, None] >= first, weights, 0).reshape(-1, 1)
        rows = read_slice(table.scores, start * self.block_size, len(weights))
        rows = lax.optimization_barrier((rows - scaling.origin[None]) * scaling.scale[None])
        labels = jnp.where(weights[:, 0] > 0, self.argmax_affine(rows, *affine), -1)
        terms = transform(rows) if table.weights is None else transform(rows) * weights
        return jnp.hstack([self.segment_sum(x, labels, len(affine[0])) for x in (terms, weights)])

    @override
    def find_best_moves(
        self, make_gain: Callable[..., ArrayFunction], points: Any, n_bins: Array, bin_capacity: int
    ) -> tuple[Vector, Labels]:
        columns, weights, labels = lax.optimization_barrier(points)
        compute_gain, index_bound = make_gain(columns, weights, labels), round_up_bins(bin_capacity)

        def compare(best: Array, bin_index: Array) -> Array:
            gain = jnp.where(labels == bin_index, np.finfo(best.dtype).min, compute_gain(bin_index))
            gain = _pack_index(gain, bin_index, index_bound)
            return jnp.where(gain > best, gain, best)

        floor = jnp.full_like(weights, backend.get_gain_floor(weights.dtype))
        initial = _pack_index(floor, jnp.minimum(labels, n_bins - 1), index_bound)
        unroll = max(1, min(4, 64 // len(columns)))  # the registers hold about 64 coordinates
        best = lax.optimization_barrier(
            _reduce_bins(compare, initial, n_bins, bin_capacity, unroll)
        )
        return best, _unpack_index(best, index_bound)

    @override
    def make_distance_function(
        self, columns: Columns, directions: Columns, centers: Array
    ) -> Callable[[Array], tuple[Any, Any]]:
        if len(columns) <= MAX_UNROLLED_TERMS:
            return super().make_distance_function(columns, directions, centers)
        # A pass for each bin would read all coordinates from a slow cache, so passes share bins.
        columns, n_bins = self.force_contiguous(columns), len(centers)
        groups = pad_rows(centers, n_bins + -n_bins % _MAX_SINGLE_PASS_BINS)
        groups = groups.reshape(-1, _MAX_SINGLE_PASS_BINS, len(columns)).mT
        distances = lax.map(
            lambda group: compute_distances(self.force_contiguous(group), columns), groups
        )
        distances = distances.reshape(-1, columns.shape[1])
        # The rounding error of this expansion is second order in a gain.
        projections = self.force_contiguous((columns * directions).sum(0))
        products = dot(centers, directions)
        return lambda index: (take(distances, index), projections - take(products, index))


def _get_scatter_width(width: int) -> int:
    return max(min(1 << (width - 1).bit_length(), _MAX_SCATTER_PADDING), width)


def _pad_columns(rows: Rows, width: int, value: int = 0) -> Array:
    return jnp.pad(rows, ((0, 0), (0, width - rows.shape[1])), constant_values=value)


def _reduce_bins(
    compare: Callable[..., Array], initial: Array, n_bins: Any, capacity: int, unroll: int
) -> Array:
    """Reduce over `n_bins` bins by `compare(best, bin_index)`, with up to `unroll` in one pass."""
    n_groups, size = backend.group_bins(capacity, unroll).shape

    def compare_group(group: Any, best: Array) -> Array:
        indices = (jnp.minimum(group * size + offset, n_bins - 1) for offset in range(size))
        return reduce(compare, indices, best)

    if n_groups == 1:
        return compare_group(np.int32(0), initial)
    return blocks.fori_loop(lax.div(n_bins + size - 1, np.int32(size)), compare_group, initial)


def _as_bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}")


def _pack_index(values: Vector, index: Int[Array, "..."], size: int) -> Vector:
    """Write `index < size` into the low mantissa bits of `values`, so that one `max` finds both.

    No value may be 0: it would become subnormal, and the processor would flush it.
    """
    n_bits, bits = (size - 1).bit_length(), _as_bits(values)
    packed = bits >> n_bits << n_bits | index.astype(bits.dtype)
    return lax.bitcast_convert_type(packed, values.dtype)


def _unpack_index(values: Array, size: int) -> Int[Array, "..."]:
    return (_as_bits(values) & ((1 << (size - 1).bit_length()) - 1)).astype(jnp.int32)
