"""Exact nearest neighbors. All distances are squared."""

import os
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from scorequant_jax._kernels.threads import raise_if_cancelled

Points = Float[np.ndarray, "n d"]
Indices = Int[np.ndarray, " rows"]
Distances = Float[np.ndarray, " rows"]
Neighbors = tuple[Int[np.ndarray, "queries k"], Float[np.ndarray, "queries k"]]

_LEAF_SIZE = 64
_MAX_TREE_COLUMNS = 16  # With more columns, a k-d tree is slower than matrix products.
_CHUNK_OPERATIONS = 2**32  # Bounds the duration of a call that cannot be interrupted.
_CHUNK_ENTRIES = 2**22  # Bounds the memory of a chunk's coordinate differences.


def scale_to_unit(points: Points) -> Points:
    """Scale `points` by a power of 2 into (-1, 1), so that squared distances cannot overflow."""
    return np.ldexp(points, -np.frexp(np.abs(points).max())[1])


def round_distances(distances: Distances, n_bits: int) -> Distances:
    """Keep `n_bits` significant bits, so that values that differ by rounding error are equal."""
    mantissas, exponents = np.frexp(distances)
    return np.ldexp(np.rint(mantissas * 2**n_bits), exponents - n_bits)


def sort_spatially(points: Points) -> Indices:
    """Return an order in which consecutive points are close: that of a k-d tree's leaves."""
    from scipy.spatial import KDTree

    return KDTree(points[:, :_MAX_TREE_COLUMNS], _LEAF_SIZE, balanced_tree=False).indices


def find_neighbors(points: Points, queries: Points, count: int) -> Neighbors:
    """Return the indices and distances of each query's `count` nearest `points`, nearest first."""
    indices, distances = zip(*iterate_neighbors(points, queries, count), strict=True)
    return np.concatenate(indices), np.concatenate(distances)


def find_own_neighbors(points: Points, count: int) -> Neighbors:
    """Return `find_neighbors(points, points, count)`, computed in a cache-friendly row order."""
    order = sort_spatially(points)
    indices, distances = find_neighbors(ordered := points[order], ordered, count)
    inverse = np.argsort(order)
    return order[indices[inverse]], distances[inverse]


def iterate_neighbors(points: Points, queries: Points, count: int) -> Iterator[Neighbors]:
    """Yield `find_neighbors` for consecutive chunks of `queries`."""
    from scipy.spatial import KDTree
    from sklearn.neighbors import NearestNeighbors

    n_rows, n_columns = points.shape
    if n_columns <= _MAX_TREE_COLUMNS:
        tree = KDTree(points, _LEAF_SIZE)

        def query(chunk: Points) -> np.ndarray:
            return np.reshape(
                tree.query(chunk, count, workers=os.process_cpu_count() or 1)[1], (-1, count)
            )
    else:
        # Matrix products lose the precision of points that are far from the origin.
        center = np.median(points[:: n_rows // _LEAF_SIZE + 1], axis=0)
        model = NearestNeighbors(n_neighbors=count, algorithm="brute").fit(points - center)

        def query(chunk: Points) -> np.ndarray:
            return np.asarray(model.kneighbors(chunk - center, return_distance=False))

    length = min(_CHUNK_OPERATIONS // n_rows, _CHUNK_ENTRIES // count) // n_columns + 1
    for start in range(0, len(queries), length):
        raise_if_cancelled()
        chunk = queries[start : start + length]
        distances = compute_distances(points, chunk, indices := query(chunk))
        order = np.argsort(distances, axis=1, kind="stable")
        yield np.take_along_axis(indices, order, 1), np.take_along_axis(distances, order, 1)


def compute_distances(
    points: Points, queries: Points, indices: Int[np.ndarray, "queries k"]
) -> Float[np.ndarray, "queries k"]:
    """Return the distances from `queries[i]` to `points[indices[i]]`."""
    differences = (points[column] - queries for column in indices.T)
    return np.stack([np.einsum("qd,qd->q", x, x) for x in differences], axis=1)
