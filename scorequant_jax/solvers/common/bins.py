"""The bin statistics that solvers update, and their rounding tolerances."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from scorequant_jax._kernels.blocks import find_first_index, fori_loop, scatter, take_columns
from scorequant_jax._kernels.linalg import get_epsilon
from scorequant_jax._kernels.table import Table
from scorequant_jax._stats.moments import build_moment_terms, compute_binned_information
from scorequant_jax._stats.whitening import Whitening

_BATCH_SIZE = 512  # bins per batch of pairwise comparisons, to avoid an n_bins² array


def get_rounding_error(dtype: np.dtype) -> float:
    """Return the bound on the relative rounding error of a coordinate."""
    return 4 * get_epsilon(dtype)


def get_min_remainder(dtype: np.dtype) -> float:
    """Return the min fraction of its weight that a bin must keep, to avoid cancellation."""
    return 512 * get_epsilon(dtype)


class Bins(NamedTuple):
    """Each bin's total weight, and its mean in whitened coordinates."""

    weights: Float[Array, " k"]
    centers: Float[Array, "k d"]

    @classmethod
    def from_sums(cls, sums: Float[Array, "k d+1"]) -> Bins:
        """Build bins from `sums` of `[w x, w]`. An empty bin has the center 0."""
        return cls(sums[:, -1], sums[:, :-1] / jnp.where(sums[:, -1:] > 0, sums[:, -1:], 1))

    def clear_weights(self) -> Bins:
        """Return the same centers with weight 0."""
        return Bins(jnp.zeros_like(self.weights), self.centers)

    def add_inflow(self, inflow: Float[Array, "k d+1"]) -> Bins:
        """Add `inflow`, the sums of `[w (x - center), w]`. An empty bin keeps its center."""
        weights = self.weights + inflow[:, -1]
        shifts = inflow[:, :-1] / jnp.where(weights > 0, weights, 1)[:, None]
        return Bins(weights, self.centers + shifts)

    def compute_information(self, whitening: Whitening) -> Float[Array, "d d"]:
        """Return the binned information, in units where the unbinned one is the identity."""
        score_sums = self.weights[:, None] * (self.centers + whitening.shift[None])
        return compute_binned_information(score_sums, self.weights) / whitening.total_weight

    def sort_by_key(
        self, keys: Float[Array, " k"], n_bins: Int[Array, ""]
    ) -> tuple[Bins, Int[Array, " k"]]:
        """Return the first `n_bins` bins by ascending `keys`, and each bin's new index."""
        index = lax.iota(jnp.int32, len(keys))
        keys = jnp.where(index < n_bins, keys, jnp.inf)

        def compute_rank(item: tuple[Array, Array]) -> Array:  # compiles faster than a sort
            return ((keys < item[0]) | ((keys == item[0]) & (index < item[1]))).sum(dtype=jnp.int32)

        ranks = lax.map(compute_rank, (keys, index), batch_size=_BATCH_SIZE)
        return Bins(*(scatter(jnp.zeros_like(array), ranks, array) for array in self)), ranks

    def find_duplicate_centers(self) -> Int[Array, " k"]:
        """Return for each bin the first bin with an equal center. Merging them is lossless."""
        index = lax.iota(jnp.int32, len(self.weights))
        columns, nonempty = self.centers.T, self.weights > 0

        def find_match(center: Array) -> Array:
            tolerance = get_rounding_error(center.dtype) * jnp.abs(center).max()
            is_equal = (jnp.abs(columns - center[:, None]) <= tolerance).all(0)
            return find_first_index(nonempty & is_equal)

        matches = lax.map(find_match, self.centers, batch_size=_BATCH_SIZE // len(columns) or 1)
        return jnp.where(nonempty, jnp.minimum(matches, index), index)


def compute_bins(table: Table, whitening: Whitening, labels: Array, n_bins: int) -> Bins:
    """Compute the bin means in two passes: sums about the first means have less rounding error."""
    zeros = jnp.zeros((n_bins, table.n_columns + 1), table.dtype)

    def refine_bins(_: Array, bins: Bins) -> Bins:
        def sum_block(block: Array) -> Array:
            columns, weights = whitening.read_block(table, block)
            block_labels = table.read(labels, block).clip(0, n_bins - 1)
            terms = build_moment_terms(columns - take_columns(bins.centers, block_labels), weights)
            return table.backend.segment_sum(terms, block_labels, n_bins)

        return bins.clear_weights().add_inflow(table.sum_blocks(sum_block))

    return fori_loop(2, refine_bins, Bins(zeros[:, 0], zeros[:, 1:]))
