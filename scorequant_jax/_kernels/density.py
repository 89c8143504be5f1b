"""The kernels of DBCV: core distances and a minimum spanning tree within each cluster.

Points are sorted by cluster, and by their first coordinate within one. All distances are squared.
Memory is linear, and each call does a bounded slice of the work, so that Ctrl-C can interrupt it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from scorequant_jax._kernels import blocks, distances
from scorequant_jax._kernels.blocks import NO_INDEX, fori_loop, put, read_slice, take, write_slice
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.distances import (
    TILE_SIZE,
    compute_maximum,
    compute_minimum,
    pad_points,
    read_points,
)
from scorequant_jax._kernels.linalg import compute_distances, sum_unrolled
from scorequant_jax._kernels.threads import raise_if_cancelled

_UNROLLED_POINTS = 16  # the terms that one pass adds to the core distances of a tile
_TIE_TOLERANCE = 2e-5  # the relative difference in squared length of tied edges, as in hdbscan
_MIN_ROUND_STEPS = 512  # the steps of Prim's algorithm that amortize a compaction
_ROUND_DIVISOR = 4  # a round adds a quarter of the remaining points, for 0.57 n² distances in all

Distances = Float[np.ndarray, " n"]
Indices = Int[np.ndarray, " n"]


class Clusters(NamedTuple):
    """Consecutive clusters of `points`. `max_rows` sets the padded shape of the kernels."""

    points: Float[np.ndarray, "n d"]
    sizes: Int[np.ndarray, " clusters"]
    max_rows: int

    @property
    def starts(self) -> Int[np.ndarray, " clusters"]:
        """The index of each cluster's first point."""
        return np.cumsum(self.sizes) - self.sizes

    def run_kernel(
        self,
        kernel: Callable[..., Any],
        arrays: tuple[np.ndarray, ...],
        state: Any,
        n_steps: int,
        step_rows: int = 1,
    ) -> Any:
        """Advance `state` by `n_steps`, each of which compares `step_rows` points with a cluster.

        The kernel takes the points, the padded `arrays`, the state, and a range of steps.
        """
        bounds = (np.repeat(x, self.sizes) for x in (self.starts, self.starts + self.sizes))
        columns, starts, ends, *padded = map(self.pad, (self.points, *bounds, *arrays))
        n_pairs = step_rows * (int(self.sizes.max()) + TILE_SIZE)
        length = distances.get_steps_per_call(n_pairs, len(columns))
        with distances.use_cpu():
            for first in range(0, n_steps, length):
                raise_if_cancelled()
                steps = np.int32(first), np.int32(min(length, n_steps - first))
                state = kernel(_PaddedClusters(columns, starts, ends), padded, state, *steps)
                jax.block_until_ready(state)
        return jax.tree.map(np.asarray, state)

    def pad(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, which have one row for each point, in the layout of the kernels."""
        return pad_points(values, self.max_rows)


class _PaddedClusters(NamedTuple):
    """The cluster of point `i` has the indices `range(starts[i], ends[i])`."""

    columns: Any
    starts: Any
    ends: Any

    def create_reachability(self, cores: Array, index: Array) -> Callable[[Array], Array]:
        """Return a function from a tile's start to its mutual reachability from point `index`."""
        point, core = read_points(self.columns, index, 1), take(cores, index)
        return lambda start: compute_maximum(
            compute_distances(point, self.columns, start, TILE_SIZE)[0],
            read_slice(cores, start, TILE_SIZE),
            core,
        )


def compute_core_distances(clusters: Clusters) -> Distances:
    """Return each point's all-points core distance within its cluster."""
    n_rows = len(clusters.points)
    cores, n_tiles = clusters.pad(np.zeros(n_rows)), blocks.count_blocks(n_rows, TILE_SIZE)
    return clusters.run_kernel(_add_core_distances, (), cores, n_tiles, TILE_SIZE)[:n_rows]


def build_spanning_trees(clusters: Clusters, cores: Distances) -> tuple[Indices, Distances]:
    """Return each point's parent and edge length in its cluster's mutual-reachability MST.

    Prim's algorithm starts at each cluster's first point, and gives ties to the lowest index.
    """
    ranks, edges = _run_prim(clusters, cores)
    limits = edges * (1 + _TIE_TOLERANCE)
    # No earlier point is near enough in its first coordinate.
    coordinates, firsts = clusters.points[:, 0], np.empty_like(ranks)
    lowest = coordinates - np.sqrt(limits) * (1 + _TIE_TOLERANCE)
    for start, end in zip(clusters.starts, clusters.starts + clusters.sizes, strict=True):
        firsts[start:end] = start + np.searchsorted(coordinates[start:end], lowest[start:end])
    firsts[clusters.starts] += clusters.sizes  # A root has no parent.
    arrays = cores, ranks, limits, firsts
    parents = clusters.run_kernel(_find_parents, arrays, clusters.pad(ranks), len(ranks))
    return parents[: len(ranks)], edges


def _run_prim(clusters: Clusters, cores: Distances) -> tuple[Indices, Distances]:
    """Return the step at which each point joins its tree, and the length of that edge.

    After each round, the points that it added are removed from the arrays.
    """
    rows = np.arange(len(cores))
    labels = np.repeat(np.arange(len(clusters.sizes)), clusters.sizes)
    ranks, edges = np.zeros_like(rows), np.zeros(len(rows))
    keys = np.full(len(rows), np.inf)  # the distance to the tree
    keys[clusters.starts] = 0
    while len(rows):
        sizes = np.unique_counts(labels[rows]).counts
        remaining = clusters._replace(points=clusters.points[rows], sizes=sizes)
        counts = np.minimum(sizes, np.maximum(sizes // _ROUND_DIVISOR, _MIN_ROUND_STEPS))
        n_steps, first_steps = int(counts.sum()), np.cumsum(counts) - counts
        minima = np.minimum.reduceat(keys, remaining.starts)
        nearest = np.flatnonzero(keys == np.repeat(minima, sizes))
        seeds = np.full(n_steps, -1)
        seeds[first_steps] = nearest[np.searchsorted(nearest, remaining.starts)]
        records = clusters.pad(seeds), clusters.pad(keys)
        state = _PrimState(clusters.pad(keys), *records, np.int32(0), np.float64(0))
        state = remaining.run_kernel(_add_tree_points, (cores[rows], seeds), state, n_steps)
        added, keys = rows[state.points[:n_steps]], state.keys[: len(rows)]
        ranks[added] = len(cores) - len(rows) + np.arange(n_steps)
        edges[added] = state.edges[:n_steps]
        edges[added[first_steps]] = minima
        rows, keys = rows[keys >= 0], keys[keys >= 0]
    return ranks, edges


@jit_kernel()
def _add_core_distances(
    clusters: _PaddedClusters, _arrays: Any, cores: Array, offset: Any, count: Any
) -> Array:
    """Write the core distances of `count` tiles, from tile `offset`.

    Powers are taken of ratios to the minimum distance, so that no dimension or unit overflows.
    """
    n_columns = len(clusters.columns)

    def raise_to_dimension(ratio: Array) -> Array:
        return ratio ** (n_columns // 2) * (jnp.sqrt(ratio) if n_columns % 2 else 1)

    def add_tile(index: Array, cores: Array) -> Array:
        first = (offset + index) * TILE_SIZE
        tile = read_points(clusters.columns, first, TILE_SIZE)
        starts, ends = (read_slice(x, first, TILE_SIZE) for x in clusters[1:])

        def add_terms(group: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (old_minima, totals), start = carry, starts[0] + group * _UNROLLED_POINTS
            others = start + lax.iota(jnp.int32, _UNROLLED_POINTS)[:, None]
            values = compute_distances(read_points(clusters.columns, start, len(others)), tile)
            is_neighbor = (others >= starts[None]) & (others < ends[None]) & (values > 0)
            rows = jnp.unstack(lax.optimization_barrier(jnp.where(is_neighbor, values, jnp.inf)))
            minima = lax.optimization_barrier(compute_minimum(old_minima, *rows))
            terms = sum_unrolled([raise_to_dimension(minima / row) for row in rows])
            return minima, totals * raise_to_dimension(minima / old_minima) + terms

        n_groups = blocks.count_blocks(ends[-1] - starts[0], _UNROLLED_POINTS)
        initial = jnp.full(TILE_SIZE, 1e300), jnp.zeros(TILE_SIZE)
        minima, totals = fori_loop(n_groups, add_terms, initial)
        means = totals / (ends - starts - 1).astype(totals.dtype)
        values = jnp.where(totals > 0, minima * means ** (-2 / n_columns), 0)
        return write_slice(cores, first, values)

    return fori_loop(count, add_tile, cores)


class _PrimState(NamedTuple):
    keys: Any  # each point's distance to the tree, or -1 for a point in the tree
    points: Any  # by step
    edges: Any
    next_point: Any
    next_edge: Any


@jit_kernel()
def _add_tree_points(
    clusters: _PaddedClusters, arrays: Any, state: _PrimState, offset: Any, count: Any
) -> _PrimState:
    """Run `count` steps of Prim's algorithm. A step with a seed moves on to the seed's cluster."""
    cores, seeds = arrays

    def add_point(index: Array, state: _PrimState) -> _PrimState:
        step = offset + index
        point = jnp.where(take(seeds, step) < 0, state.next_point, take(seeds, step))
        first, end = take(clusters.starts, point), take(clusters.ends, point)
        compute_reachability = clusters.create_reachability(cores, point)

        def update_tile(tile: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            (keys, minima, nearest), start = carry, first + tile * TILE_SIZE
            others, old = start + lax.iota(jnp.int32, TILE_SIZE), read_slice(keys, start, TILE_SIZE)
            new = compute_minimum(compute_reachability(start), old)
            new = lax.optimization_barrier(jnp.where(others < end, new, old))
            is_nearer = (others < end) & (new >= 0) & (new < minima)
            nearest = lax.optimization_barrier(jnp.where(is_nearer, others, nearest))
            return write_slice(keys, start, new), jnp.where(nearest == others, new, minima), nearest

        keys = put(state.keys, (point,), jnp.float64(-1))
        initial = keys, jnp.full(TILE_SIZE, jnp.inf), jnp.full(TILE_SIZE, NO_INDEX, jnp.int32)
        n_tiles = blocks.count_blocks(end - first, TILE_SIZE)
        keys, minima, nearest = fori_loop(n_tiles, update_tile, initial)
        negated_edge, next_point = blocks.max_with_index(-minima, nearest)
        records = put(state.points, (step,), point), put(state.edges, (step,), state.next_edge)
        return _PrimState(keys, *records, next_point, -negated_edge)

    return fori_loop(count, add_point, state)


@jit_kernel()
def _find_parents(
    clusters: _PaddedClusters, arrays: Any, parents: Array, offset: Any, count: Any
) -> Array:
    """Write the first point from `firsts[i]` that precedes `i` in rank and is within its limit."""
    cores, ranks, limits, firsts = arrays

    def add_parent(index: Array, parents: Array) -> Array:
        point = offset + index
        end, rank, limit = (take(x, point) for x in (clusters.ends, ranks, limits))
        compute_reachability = clusters.create_reachability(cores, point)

        def search_tile(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            start = carry[0]
            is_earlier = read_slice(ranks, start, TILE_SIZE) < rank
            is_parent = is_earlier & (compute_reachability(start) <= limit)
            indices = jnp.where(is_parent, start + lax.iota(jnp.int32, TILE_SIZE), NO_INDEX)
            return start + TILE_SIZE, distances.reduce_minimum(indices)

        initial = take(firsts, point), jnp.int32(NO_INDEX)
        _, parent = lax.while_loop(
            lambda x: (x[0] < end) & (x[1] == NO_INDEX), search_tile, initial
        )
        return put(parents, (point,), parent)

    return fori_loop(count, add_parent, parents)
