"""The backend operations, in plain whole-array `jax.numpy`.

Accelerators run these forms. They are also the reference for `cpu.CpuBackend`, which overrides
them: tests/kernels/test_backends.py holds the two together.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.blocks import take
from scorequant_jax._kernels.linalg import MAX_UNROLLED_TERMS, dot, get_epsilon, sum_unrolled
from scorequant_jax._kernels.padding import round_up_to_step
from scorequant_jax._kernels.schedule import Schedule

if TYPE_CHECKING:
    from scorequant_jax._kernels.table import Table

CAPACITY_UNIT = 512  # every block size and capacity, on every backend, is a multiple of this
MAX_STORED_BINS = 128  # bounds the memory of a `[bins, rows]` array that does not fuse
_MIN_CAPACITY = 2048  # all smaller tables share one program
N_SHARED_CAPACITIES = 6  # each is 4 times the previous one, and the last is above 10⁷
_MIN_SHARED_CAPACITY = 2**14
_SCAN_BITS = 4  # each kernel of a prefix sum adds 16 terms
_MAX_MASKED_SEGMENTS = 256  # above this, sorting costs less than one masked sum per segment

type ArrayFunction = Callable[[Array], Array]
type Rows = Float[Array, "n d"]
type Columns = Float[Array, "d n"]
type Vector = Float[Array, " n"]
type Labels = Int[Array, " n"]
type Centers = Float[Array, "k d"]
type Affine = tuple[Centers, Float[Array, " k"]]  # each bin's slopes and offset
type GainFactory = Callable[[Columns, Vector, Labels], ArrayFunction]


class Scaling(NamedTuple):
    """The maps `(row - origin) * scale` and `abs(weight) / weight_unit`."""

    origin: Float[Array, " d"]
    scale: Float[Array, " d"]
    weight_unit: Float[Array, ""]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Backend(Schedule):
    """The operations on a block of at most `block_size` rows that depend on the hardware."""

    block_size: int

    def get_capacity(self, n_rows: int) -> int:
        """Return the padded row count, which nearby row counts share."""
        if n_rows <= self.block_size:
            return max(_MIN_CAPACITY, 1 << (n_rows - 1).bit_length())
        return round_up_to_step(n_rows, self.block_size, steps_per_doubling=8)

    def list_shared_capacities(self) -> list[int]:
        """Return the few capacities that eager calls prefer, so that they seldom compile."""
        return [_MIN_SHARED_CAPACITY << 2 * step for step in range(N_SHARED_CAPACITIES)]

    def get_chunk_size(self, n_columns: int) -> int:
        """Return how many rows of a host array one call of a prediction kernel takes."""
        return self.block_size

    def force_contiguous(self, array: Array) -> Array:
        """Return `array`, stored in row-major order if this backend gains from that."""
        return array

    def argmax(self, values: Vector) -> Int[Array, ""]:
        """Return the index of a maximum of positive `values`, up to `len(values)` ulps."""
        return lax.argmax(values, 0, jnp.int32)

    def reduce_rows(self, arrays: Sequence[Array], names: Sequence[str]) -> Sequence[Array]:
        """Reduce the last axis of arrays of one shape, each by its name: "min", "max" or "sum"."""
        return [
            getattr(array, name)(-1).astype(array.dtype)
            for array, name in zip(arrays, names, strict=True)
        ]

    def sort(self, keys: Vector, *values: Vector) -> tuple[Vector, ...]:
        """Return `keys` in ascending order, and `values` permuted alike."""
        return tuple(lax.sort((keys, *values), is_stable=False))

    def max_plus_product(self, vector: Vector, matrix: Float[Array, "n m"]) -> Float[Array, " m"]:
        """Return `max_i(vector[i] + matrix[i, j])` for each `j`."""
        return (vector[:, None] + matrix).max(0)

    def project_rows(self, rows: Rows, weights: Vector, scaling: Scaling, matrix: Array) -> Columns:
        """Return `((rows - origin) * scale @ matrix).T`, finite for rows of weight 0."""
        scaled = (rows - scaling.origin[None]) * scaling.scale[None]
        return dot(clear_unweighted_outliers(scaled, weights[:, None]), matrix).T

    def sum_with_squares(self, columns: Columns) -> Float[Array, "d 2"]:
        """Return the sum and the sum of squares of each of `columns`."""
        return jnp.stack([columns.sum(1), (columns**2).sum(1)], 1)

    def allocate_sums(self, n_segments: int, width: int, dtype: np.dtype) -> Float[Array, "k c"]:
        """Return a zero accumulator for `segment_add`. It may have more than `width` columns."""
        return jnp.zeros((n_segments, width), dtype)

    def segment_add(self, sums: Float[Array, "k c"], rows: Rows, labels: Labels) -> Array:
        """Add each row to `sums[label]`, skipping labels outside `range(len(sums))`.

        Float atomics are not reproducible, so no two rows are scattered to one index.
        """
        if len(sums) <= _MAX_MASKED_SEGMENTS:
            is_member = labels[None] == lax.iota(labels.dtype, len(sums))[:, None]
            return sums + jnp.where(is_member[:, None], rows.T[None], 0).sum(2)
        return blocks.scatter_add(sums, *_sum_equal_labels(labels, rows))

    def segment_sum(self, rows: Rows, labels: Labels, n_segments: int) -> Float[Array, "k d"]:
        """Return the sum of the rows of each label in `range(n_segments)`."""
        sums = self.allocate_sums(n_segments, rows.shape[1], rows.dtype)
        return self.segment_add(sums, rows, labels)[:, : rows.shape[1]]

    def sum_moments(self, rows: Rows, weights: Vector, labels: Labels, n_bins: int) -> Array:
        """Return each bin's sum of `split_moment_terms`, with shape `[n_bins, d + 3]`."""
        return self.segment_sum(jnp.vstack(split_moment_terms(rows, weights)).T, labels, n_bins)

    def argmax_affine(self, rows: Rows, slopes: Centers, offsets: Float[Array, " k"]) -> Labels:
        """Return the first bin that maximizes `slopes @ row + offsets`; -1 for a non-finite row.

        A padding bin has the offset `-inf`.
        """

        def compute_values(bins: Array) -> Array:
            weights, biases = take(slopes, bins), take(offsets, bins)[:, None]
            if rows.shape[1] > MAX_UNROLLED_TERMS:
                return jnp.fmax(biases + jnp.matmul(weights, rows.T, precision="highest"), -jnp.inf)
            pairs = zip(jnp.unstack(weights.T), jnp.unstack(rows.T), strict=True)
            return jnp.fmax(
                sum_unrolled([biases, *(a[:, None] * x[None] for a, x in pairs)]), -jnp.inf
            )

        _, labels = _maximize_over_bins(compute_values, *slopes.shape)
        return jnp.where(jnp.isfinite(rows).all(1), labels, -1)

    def sum_by_argmax(
        self, table: Table, scaling: Scaling, affine: Affine, transform: ArrayFunction
    ) -> Float[Array, "k d+1"]:
        """Label this device's scaled rows `x` by `argmax_affine`, and sum `w * transform([x, 1])`.

        `transform` acts on the first `d` columns of its argument, and keeps any others.
        """

        def sum_block(block: Array) -> Array:
            rows = (table.read(table.scores, block) - scaling.origin[None]) * scaling.scale[None]
            weights = jnp.abs(table.read_weights(block)) / scaling.weight_unit
            labels = jnp.where(weights > 0, self.argmax_affine(rows, *affine), -1)
            terms = transform(jnp.pad(rows, ((0, 0), (0, 1)), constant_values=1))
            return self.segment_sum(terms * weights[:, None], labels, len(affine[0]))

        return blocks.sum_blocks(sum_block, table.n_used_blocks)

    def find_best_moves(
        self,
        make_gain: GainFactory,
        points: tuple[Columns, Vector, Labels],
        n_bins: Int[Array, ""],
        bin_capacity: int,
    ) -> tuple[Vector, Labels]:
        """Return each point's highest gain over the bins other than its label, and that bin.

        `points` holds columns, weights and labels. `make_gain(*points)(bin_index)` gives every
        point's nonzero gain for one bin. A gain is accurate to `bin_capacity` ulps. A point with no
        gain above `get_gain_floor` gets that value and keeps its label, clipped to `n_bins - 1`.
        """
        (columns, _, labels), compute_gain = points, make_gain(*points)
        floor = get_gain_floor(columns.dtype)

        def compute_gains(bins: Array) -> Array:
            gains = jax.vmap(compute_gain)(bins)
            is_allowed = (bins[:, None] != labels[None]) & (bins[:, None] < n_bins)
            return jnp.where(is_allowed & (gains > floor), gains, floor)

        best, targets = _maximize_over_bins(compute_gains, bin_capacity, len(columns))
        return best, jnp.where(best > floor, targets, jnp.minimum(labels, n_bins - 1))

    def make_distance_function(
        self, columns: Columns, directions: Columns, centers: Centers
    ) -> Callable[[Array], tuple[Any, Any]]:
        """Return the map from a bin to `sum_differences(columns, directions, centers[bin])`."""
        return lambda bin_index: sum_differences(columns, directions, take(centers, bin_index))


def clear_unweighted_outliers(scaled: Array, weights: Array) -> Array:
    """Set to 0 the entries of weight 0 that are not finite, or could overflow a product."""
    is_safe = (weights != 0) | (jnp.abs(scaled) < 1 / get_epsilon(scaled.dtype))
    return jnp.where(is_safe, scaled, 0)


def split_moment_terms(rows: Rows, weights: Vector) -> tuple[Columns, Vector, Vector, Vector]:
    """Return `w x` by column, `w`, `w²` and the indicator of `w != 0`."""
    return weights[None] * rows.T, weights, weights**2, (weights != 0).astype(weights.dtype)


def get_gain_floor(dtype: np.dtype) -> Any:
    """Return the finite gain that marks a point with no allowed move."""
    return np.finfo(dtype).min / 2


def sum_differences(columns: Columns, directions: Columns, center: Array) -> tuple[Any, Any]:
    """Return `|x - center|²` and `(x - center) · direction` for each point `x`."""
    if len(columns) > MAX_UNROLLED_TERMS:
        differences = columns - center[:, None]
        return (differences**2).sum(0), (differences * directions).sum(0)
    differences = [x - c for x, c in zip(jnp.unstack(columns), jnp.unstack(center), strict=True)]
    products = [a * b for a, b in zip(differences, jnp.unstack(directions), strict=True)]
    return sum_unrolled([a * a for a in differences]), sum_unrolled(products)


def group_bins(n_bins: int, max_size: int) -> Any:
    """Split the bin indices into equal groups, repeating the last index to fill its group."""
    n_groups = -(-n_bins // max_size)
    size = -(-n_bins // n_groups)
    return np.arange(n_groups * size, dtype=np.int32).clip(max=n_bins - 1).reshape(n_groups, size)


def _maximize_over_bins(
    compute_values: ArrayFunction, n_bins: int, width: int
) -> tuple[Array, Array]:
    """Return each point's maximum of `compute_values(bins)`, and the first bin that attains it.

    Unrolled values fuse into the reduction. For a greater `width` they are stored, in groups.
    """

    def reduce_group(bins: Array) -> tuple[Array, Array]:
        values = compute_values(bins)
        return blocks.max_with_index(values, jnp.broadcast_to(bins[:, None], values.shape))

    if width <= MAX_UNROLLED_TERMS or n_bins <= MAX_STORED_BINS:
        return reduce_group(lax.iota(jnp.int32, n_bins))
    return blocks.max_with_index(*lax.map(reduce_group, group_bins(n_bins, MAX_STORED_BINS)))


def _sum_equal_labels(labels: Labels, rows: Rows) -> tuple[Labels, Rows]:
    """Sort by label and sum each run into its last row. The other rows get the label -1."""
    indices = lax.iota(jnp.int32, len(labels))
    labels, order = lax.sort_key_val(labels, indices)

    totals = take(rows, order)
    for shift in range(0, (len(labels) - 1).bit_length(), _SCAN_BITS):  # a segmented prefix sum
        sources = indices[None] - (lax.iota(jnp.int32, 2**_SCAN_BITS) << shift)[:, None]
        is_same_run = (sources >= 0) & (take(labels, sources.clip(0)) == labels[None])
        totals = jnp.where(is_same_run[:, :, None], take(totals, sources.clip(0)), 0).sum(0)
    return jnp.where(labels != jnp.pad(labels[1:], (0, 1), constant_values=-1), labels, -1), totals
