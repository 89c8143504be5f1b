"""The minimum mutual reachability from each group of points to any other group.

DBCV's separations and Borůvka's algorithm both need it. All distances are squared.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from scorequant_jax._kernels import distances
from scorequant_jax._kernels.distances import QUERY_TILE_SIZE, TILE_SIZE
from scorequant_jax._kernels.threads import raise_if_cancelled
from scorequant_jax.selection.clustering.geometry import Distances, Indices, Points, sort_spatially

_MAX_BATCH_PAIRS = 256  # The upper bounds are tightened after each batch of tile pairs.
_WINDOW_BATCHES = 8  # A batch is filled from this many batches of unpruned pairs.
_BOUND_SLACK = 1e-12  # Keeps the lower bounds valid under rounding.


class SeparationSearch:
    """A branch-and-bound search over pairs of tiles, in the order of their lower bounds.

    `groups` are numbered from 0. `max_rows` sets the padded shape, which lets searches over
    subsets of one table share a compiled program.
    """

    def __init__(self, points: Points, cores: Distances, groups: Indices, max_rows: int):
        self._n_rows, self._max_rows = len(points), max_rows
        order = _sort_points(points, cores, groups)
        self._order = np.pad(order, (0, -len(order) % TILE_SIZE), "edge")
        self._points, self._cores = points[self._order], cores[self._order]
        self._groups = groups[self._order]

    def find_separations(self) -> Distances:
        """Return the separation of every group."""
        limits = np.full(self._groups.max() + 1, np.inf)
        return self._search(np.arange(self._n_rows), limits)[0]

    def find_edges(
        self, is_query: Bool[np.ndarray, " n"], limits: Distances
    ) -> tuple[Indices, Indices, Distances]:
        """Return the shortest outgoing edge of each group that has one below `limits[group]`.

        Only edges from the rows of `is_query` count. An edge is a source, a target and a length.
        """
        queries = np.flatnonzero(is_query[self._order[: self._n_rows]])
        lengths, sources, tiles = self._search(queries, limits)
        is_found = lengths < limits
        targets = list(map(self._find_target, sources[is_found], tiles[is_found], strict=True))
        return self._order[sources[is_found]], self._order[targets], lengths[is_found]

    def _find_target(self, source: int, tile: int) -> int:
        rows = slice(tile * TILE_SIZE, (tile + 1) * TILE_SIZE)
        lengths = np.square(self._points[rows] - self._points[source]).sum(1)
        lengths[self._groups[rows] == self._groups[source]] = np.inf
        return rows.start + int(np.maximum(lengths, self._cores[rows]).argmin())

    def _search(self, queries: Indices, limits: Distances) -> tuple[Distances, Indices, Indices]:
        """Return each group's minimum, capped by `limits`, and the row and tile that attain it."""
        rows = np.pad(queries, (0, -len(queries) % QUERY_TILE_SIZE), "edge").reshape(
            -1, QUERY_TILE_SIZE
        )
        groups, minima = self._groups[rows], limits.copy()
        sources, tiles = np.zeros((2, len(limits)), int)
        bounds = self._compute_lower_bounds(rows)
        row_limits = limits[groups].max(1)
        pairs = np.argwhere(bounds < row_limits[:, None])
        pairs = pairs[np.argsort(bounds[*pairs.T])]
        length = distances.get_steps_per_call(QUERY_TILE_SIZE * TILE_SIZE, self._points.shape[1])
        length = min(length, _MAX_BATCH_PAIRS)
        arrays = (x[: self._n_rows] for x in (self._points, self._cores, self._groups))
        points = distances.GroupedPoints(*(distances.pad_points(x, self._max_rows) for x in arrays))
        with distances.use_cpu():
            while len(pairs):
                raise_if_cancelled()
                window = pairs[: length * _WINDOW_BATCHES]
                indices = np.flatnonzero(bounds[*window.T] < row_limits[window[:, 0]])[:length]
                batch = window[indices]
                pairs = pairs[indices[-1] + 1 if len(indices) == length else len(window) :]
                if not (count := len(batch)):
                    continue
                row_tiles, column_tiles = np.pad(batch, [(0, length - count), (0, 0)]).T
                values = distances.compute_tile_separations(
                    points, np.int32(rows[row_tiles]), np.int32(column_tiles), np.int32(count)
                )
                values, batch_groups = np.asarray(values)[:count], groups[row_tiles[:count]]
                np.minimum.at(minima, batch_groups.ravel(), values.ravel())
                row_limits = minima[groups].max(1)
                pair, lane = np.nonzero(values == minima[batch_groups])
                sources[batch_groups[pair, lane]] = rows[row_tiles[pair], lane]
                tiles[batch_groups[pair, lane]] = column_tiles[pair]
        return minima, sources, tiles

    def _compute_lower_bounds(self, rows: np.ndarray) -> Float[np.ndarray, "row_tiles tiles"]:
        """Bound the reachability between other groups in each pair of a row tile and a tile."""
        from scipy.spatial.distance import cdist

        tiles = np.arange(len(self._order)).reshape(-1, TILE_SIZE)
        first, second = self._describe(rows), self._describe(tiles)
        bounds = cdist(first.centers, second.centers)
        bounds -= first.radii[:, None]
        bounds -= second.radii
        np.square(bounds.clip(0, out=bounds), out=bounds)
        for cores in (first.min_cores[:, None], second.min_cores):
            np.maximum(bounds, cores, out=bounds)
        bounds[(first.groups[:, None] == second.groups) & (second.groups >= 0)] = np.inf
        return bounds

    def _describe(self, rows: np.ndarray) -> _Tiles:
        points, groups = self._points[rows], self._groups[rows]
        offsets = points - (centers := points.mean(1))[:, None]
        radii = np.sqrt(np.einsum("trd,trd->tr", offsets, offsets).max(1)) * (1 + _BOUND_SLACK)
        tile_groups = np.where(groups[:, 0] == groups[:, -1], groups[:, 0], -1)
        return _Tiles(centers, radii, self._cores[rows].min(1), tile_groups)


class _Tiles(NamedTuple):
    """The bounding ball of each tile, its minimum core distance, and its only group or -1."""

    centers: Points
    radii: Float[np.ndarray, " tiles"]
    min_cores: Distances
    groups: Indices


def _sort_points(points: Points, cores: Distances, groups: Indices) -> Indices:
    """Order the points so that tiles are compact and groups are contiguous.

    Within a group, outliers come last and get tiles of their own.
    """
    ranks = np.argsort(sort_spatially(points))
    group_ranks = np.bincount(groups, ranks) / np.bincount(groups)
    levels = np.frexp(cores)[1] // 2  # A level spans a factor of 2 in distance.
    return np.lexsort((ranks, levels, groups, group_ranks[groups]))
