"""Prefix sums over sorted rows. Position `p` is the boundary between rows `p - 1` and `p`."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.backend import CAPACITY_UNIT, Backend
from scorequant_jax._kernels.blocks import take
from scorequant_jax._kernels.linalg import get_epsilon

_STRIDE = CAPACITY_UNIT  # rows per stored prefix sum; it divides every capacity

# Sums of `w` and `w x` as `[high w, high w x, low w, low w x]`. The high parts are multiples of
# `grid`, a power of two, and add exactly, so the difference of two nearby prefix sums is accurate.
type SplitSums = Float[Array, "*positions 4"]


def split_terms(weights: Float[Array, " n"], totals: Float[Array, " n"], grid: Array) -> SplitSums:
    """Split each term into a multiple of `grid` and a remainder."""
    terms = jnp.stack([weights, totals])
    high = jnp.round(terms / grid) * grid
    return jnp.vstack([high, terms - high]).T


def accumulate_terms(terms: SplitSums) -> SplitSums:
    """Return the `len(terms) + 1` prefix sums of `terms`, starting with zero."""
    return jnp.cumsum(jnp.pad(terms, ((1, 0), (0, 0))), 0)


def sum_intervals(starts: SplitSums, ends: SplitSums) -> tuple[Array, Array]:
    """Return the sums of `w` and `w x` over intervals, from the prefix sums at both endpoints."""
    weights, totals, low_weights, low_totals = jnp.unstack(ends - starts, axis=-1)
    return weights + low_weights, totals + low_totals


class SortedRows(NamedTuple):
    """Rows in ascending order, with one prefix sum per block to save memory.

    Attributes:
        weights: None if all weights are 1.
        n_rows: Number of rows with nonzero weight, which precede all other rows.
        grid: The power of two at which `SplitSums` are split.
        block_prefixes: The prefix sum at the start of each `_STRIDE` rows.
    """

    values: Float[Array, " capacity"]
    weights: Float[Array, " capacity"] | None
    n_rows: Int[Array, ""]
    grid: Float[Array, ""]
    block_prefixes: SplitSums
    backend: Backend

    @classmethod
    def from_values(
        cls,
        backend: Backend,
        values: Array,
        weights: Array | None,
        n_rows: Int[Array, ""],
        total_weight: Array,
    ) -> SortedRows:
        """Build from sorted whitened `values`, for which `sum(w |x|) <= total_weight`."""
        resolution = jnp.array(4 * get_epsilon(values.dtype), values.dtype)
        grid = jnp.ldexp(resolution, jnp.frexp(total_weight)[1])
        rows = cls(values, weights, n_rows, grid, grid, backend)
        counts = blocks.count_blocks(n_rows, _STRIDE), len(values) // _STRIDE
        totals = backend.map_indices(
            lambda block: rows._sum_block(block, n_rows), *counts, 4 * _STRIDE
        )
        return rows._replace(block_prefixes=accumulate_terms(totals))

    @property
    def block_size(self) -> int:
        """The number of rows that one iteration of a pass reads."""
        return math.gcd(len(self.values), self.backend.block_size)

    @property
    def n_used_blocks(self) -> Any:
        """The number of iterations of a pass."""
        count = blocks.count_blocks(self.n_rows, self.block_size)
        return self.backend.get_trip_count(count, len(self.values) // self.block_size)

    def get_indices(self, block: Array) -> Int[Array, " block"]:
        """Return the positions of the rows of one iteration of a pass."""
        return block * self.block_size + lax.iota(jnp.int32, self.block_size)

    def take_weights(self, indices: Int[Array, " n"]) -> Float[Array, " n"]:
        """Return the weights of the rows at `indices`, or 0 where `indices >= n_rows`."""
        weights = 1 if self.weights is None else self.weights.at[indices].get(mode="clip")
        return jnp.where(indices < self.n_rows, weights, 0).astype(self.values.dtype)

    def is_valid_start(self, positions: Int[Array, " n"]) -> Bool[Array, " n"]:
        """Return whether a bin can start at each position: below `n_rows`, and not within a tie."""
        before, after = (self.values.at[i].get(mode="clip") for i in (positions - 1, positions))
        return ((positions == 0) | (after > before)) & (positions < self.n_rows)

    def count_distinct(self) -> Int[Array, ""]:
        """Count the distinct values among the rows with nonzero weight."""

        def add_block(block: Array, counts: Array) -> Array:
            return counts + self.is_valid_start(self.get_indices(block)).astype(jnp.int32)

        counts = blocks.fori_loop(
            self.n_used_blocks, add_block, jnp.zeros(self.block_size, jnp.int32)
        )
        return counts.sum(dtype=jnp.int32)

    def sum_prefixes(self, positions: Int[Array, " n"]) -> SplitSums:
        """Return the prefix sums at `positions`, reading one block for each."""
        block = positions >> _STRIDE.bit_length() - 1
        partial_sums = self.backend.map_indices(
            lambda i: self._sum_block(take(block, i), take(positions, i)),
            len(block),
            len(block),
            4 * _STRIDE,
        )
        return take(self.block_prefixes, block) + partial_sums

    def sum_prefix_range(self, first: Int[Array, ""], size: int) -> SplitSums:
        """Return the prefix sums at `size` consecutive positions, starting at `first`."""
        terms = self._take_terms(first + lax.iota(jnp.int32, size - 1), self.n_rows)
        return self.sum_prefixes(first[None]) + accumulate_terms(terms)

    def _take_terms(self, indices: Int[Array, " n"], end: Int[Array, ""]) -> SplitSums:
        """Return the terms of the rows at `indices`, or 0 where `indices >= end`."""
        weights = jnp.where(indices < end, self.take_weights(indices), 0)
        values = jnp.where(weights > 0, self.values.at[indices].get(mode="clip"), 0)
        return split_terms(weights, weights * values, self.grid)

    def _sum_block(self, block: Int[Array, ""], end: Int[Array, ""]) -> SplitSums:
        return self._take_terms(block * _STRIDE + lax.iota(jnp.int32, _STRIDE), end).sum(0)
