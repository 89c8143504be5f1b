"""Exact minimum spanning trees under mutual reachability, for many subsets of one table.

All distances are squared.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from scorequant_jax._kernels.threads import raise_if_cancelled
from scorequant_jax.selection.clustering import geometry
from scorequant_jax.selection.clustering.geometry import Distances, Indices, Points
from scorequant_jax.selection.clustering.separation import SeparationSearch

_NEIGHBOR_COUNT = 20  # Enough to certify most edges, and to hold the default core distances.
_MIN_CERTIFIED_SHARE = 0.05  # A round in which fewer components can merge searches all points.


class Edges(NamedTuple):
    """Undirected edges, as parallel arrays."""

    sources: Indices
    targets: Indices
    lengths: Distances

    def select(self, selection: np.ndarray) -> Edges:
        """Return the edges at an index array or mask."""
        return Edges(*(field[selection] for field in self))


class NeighborGraph:
    """The nearest neighbors of all `points`, which the trees of their subsets share."""

    def __init__(self, points: Points):
        self._points = geometry.scale_to_unit(points)
        count = min(_NEIGHBOR_COUNT + 1, len(points))  # A point is its own nearest neighbor.
        self.neighbors, self.distances = geometry.find_own_neighbors(self._points, count)

    def build_spanning_tree(self, mask: Bool[np.ndarray, " n"], min_samples: int) -> Edges:
        """Return edges that contain a minimum spanning tree of `points[mask]`.

        A core distance is that to the `min_samples`-th other point, as in `hdbscan`.
        """
        return _run_boruvka(self._points[mask], *self._select_edges(mask, min_samples))

    def _select_edges(
        self, mask: Bool[np.ndarray, " n"], min_samples: int
    ) -> tuple[Edges, Distances]:
        """Return the edges between neighbors in `mask`, and each point's bound on its others."""
        points, distances = self._points[mask], self.distances[mask]
        neighbors = np.where(mask, np.cumsum(mask) - 1, -1).astype(np.int32)[self.neighbors[mask]]
        is_kept, count = neighbors >= 0, min(min_samples + 1, len(points))
        is_core = np.cumsum(is_kept, axis=1, dtype=np.int32) >= count
        cores = distances[np.arange(len(points)), is_core.argmax(1)]
        if len(rows := np.flatnonzero(~is_core[:, -1])):
            chunks = geometry.iterate_neighbors(points, points[rows], count)
            cores[rows] = np.concatenate([chunk[:, -1].copy() for _, chunk in chunks])
        # An edge that both of its ends list is kept once.
        indices = np.arange(len(points), dtype=np.int32)
        is_kept &= (indices[:, None] < neighbors) | (distances >= distances[neighbors, -1])
        sources, targets = np.repeat(indices, is_kept.sum(1)), neighbors[is_kept]
        lengths = np.maximum(distances[is_kept], np.maximum(cores[sources], cores[targets]))
        return Edges(sources, targets, lengths), np.maximum(cores, distances[:, -1])


def _run_boruvka(points: Points, edges: Edges, bounds: Distances) -> Edges:
    """Join each component by its shortest outgoing edge, until one component remains.

    An edge that is not in `edges` has the length `max(distance, bounds[i], bounds[j])`. A
    component's shortest known edge is therefore certified if none of its points' bounds is lower.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    n_components, components, tree = len(points), np.arange(len(points)), []
    while n_components > 1:
        raise_if_cancelled()
        edges = edges.select(components[edges.sources] != components[edges.targets])
        limits, shortest = np.full(n_components, np.inf), np.full(n_components, -1)
        ends = components[edges.sources], components[edges.targets]
        for end in ends:
            np.minimum.at(limits, end, edges.lengths)
        for end in ends:
            indices = np.flatnonzero(edges.lengths == limits[end])
            shortest[end[indices]] = indices
        is_query = bounds < limits[components]
        is_certified = np.bincount(components, is_query) == 0
        added = []
        if is_certified.mean() < _MIN_CERTIFIED_SHARE:
            is_skipped = np.arange(n_components) == np.bincount(components, is_query).argmax()
            is_query &= ~is_skipped[components]  # The other components will reach this one.
            search = SeparationSearch(points, bounds, components, len(points))
            added.append(Edges(*search.find_edges(is_query, limits)))
            is_certified = ~is_skipped
            is_certified[components[added[0].sources]] = False
        added.append(edges.select(shortest[is_certified]))
        tree.append(joined := _concatenate(added))
        pairs = components[joined.sources], components[joined.targets]
        graph = coo_array((np.ones(len(joined.lengths)), pairs), (n_components, n_components))
        n_components, merged = connected_components(graph, directed=False)
        components = merged[components]
    return _concatenate(tree)


def _concatenate(parts: list[Edges]) -> Edges:
    return Edges(*map(np.concatenate, zip(*parts, strict=True)))
