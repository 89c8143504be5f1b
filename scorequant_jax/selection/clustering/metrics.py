"""Clustering metrics: density-based validity (DBCV) and the adjusted Rand index (ARI)."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from scorequant_jax._base import inputs
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.typing import TableLike, VectorLike
from scorequant_jax._kernels import density
from scorequant_jax.selection.clustering.geometry import (
    Indices,
    Points,
    round_distances,
    scale_to_unit,
)
from scorequant_jax.selection.clustering.separation import SeparationSearch

NOISE, MISSING = -1, -2
MAX_POINTS, MAX_DIMENSIONS = 250_000, 16_384  # DBCV takes O(n_points**2 * n_dimensions) time.
_CORE_BITS = 40  # Core distances that differ only by the order of summation are tied.

Labels = Int[np.ndarray, " rows"]

type LabelsLike = VectorLike | Sequence[Hashable]
"""One label per row, of any hashable type. -1 is noise. None and NaN are missing."""


def validate_points(points: TableLike) -> Points:
    """Return `points` as a finite float64 matrix. A vector becomes one column."""
    array = np.asarray(inputs.as_named_scores(points, what="points")[0])
    array = array[:, None] if array.ndim == 1 else array
    n_rows, n_columns = array.shape if array.ndim == 2 else (0, 0)
    if not (0 < n_rows <= MAX_POINTS and 0 < n_columns <= MAX_DIMENSIONS):
        raise ContractError(
            f"points must have 1 to {MAX_POINTS:,} rows and 1 to {MAX_DIMENSIONS:,} columns; "
            f"got points.shape={array.shape}."
        )
    if not np.isfinite(array).all():
        row, column = np.argwhere(~np.isfinite(array))[0]
        raise ContractError(f"points[{row}, {column}] is not finite. Replace it or remove the row.")
    return np.require(array, np.float64, ["C", "W"])  # hdbscan rejects read-only arrays.


def encode_labels(labels: Any, n_rows: int) -> Labels:
    """Encode `labels` as integers from 0, with `NOISE` for -1 and `MISSING` for None and NaN."""
    if (shape := np.shape(labels)) != (n_rows,):
        raise ContractError(f"labels must have shape ({n_rows},), one label per row; got {shape}.")
    codes, values = pd.factorize(np.asarray(labels, None if hasattr(labels, "dtype") else object))
    is_noise = np.array([str(value) in ("-1", "-1.0") for value in values] + [False])
    return np.where(is_noise[codes], NOISE, np.where(codes < 0, MISSING, codes))


def encode_classes(truth: LabelsLike, n_rows: int) -> Labels:
    """Apply `encode_labels` to ground truth. If the classes are {-1, 1}, -1 is not noise."""
    codes = encode_labels(truth, n_rows)
    classes = pd.unique(np.asarray(truth, object)[codes >= 0])
    is_signed_binary = len(classes) == 1 and str(classes[0]) in ("1", "1.0", "+1")
    return np.where(codes == NOISE, n_rows, codes) if is_signed_binary else codes


def adjusted_rand_index(truth: LabelsLike, labels: LabelsLike) -> float:
    """Compute scikit-learn's adjusted Rand index, with each noise row as a singleton cluster.

    A clustering therefore cannot increase its score by labeling difficult rows as noise.

    Args:
        truth: The ground-truth class of each row. Rows with None or NaN are skipped. -1 is noise,
            unless the classes are exactly -1 and 1.
        labels: The cluster of each row, with -1 for noise.

    Returns:
        The index: 1 for identical partitions, about 0 for independent ones, and NaN if every value
        of `truth` is missing.

    Raises:
        ContractError: If `truth` and `labels` are not vectors of the same length.

    Examples:
        >>> import scorequant_jax as sq
        >>> sq.selection.adjusted_rand_index(["a", "a", "b", "b", None], [1, 1, 0, 0, 0])
        1.0
    """
    return compute_ari(encode_classes(truth, len(truth)), encode_labels(labels, len(truth)))


def compute_ari(truth: Labels, labels: Labels) -> float:
    """Compute `adjusted_rand_index` on encoded `truth` and `labels`."""
    has_truth = truth != MISSING
    if not has_truth.any():
        return np.nan
    truth, labels = truth[has_truth], labels[has_truth]
    joint = np.where((truth < 0) | (labels < 0), NOISE, truth * (labels.max() + 1) + labels)
    n_true, n_predicted, n_shared = map(_count_pairs, (truth, labels, joint))
    if n_true == n_predicted == n_shared:
        return 1.0
    n_pairs, product = math.comb(len(truth), 2), n_true * n_predicted
    return 2 * (n_shared * n_pairs - product) / ((n_true + n_predicted) * n_pairs - 2 * product)


def _count_pairs(codes: Labels) -> int:
    """Return the number of pairs of rows that share a non-negative code."""
    counts = np.unique_counts(codes[codes >= 0]).counts
    return int(counts @ (counts - 1)) // 2


def dbcv(points: TableLike, labels: LabelsLike) -> float:
    """Compute the density-based clustering validation index of Moulavi et al. (2014).

    The value is exact, uses Euclidean distance, and does not depend on row order. Duplicates of a
    point are excluded from its core distance.

    Args:
        points: Finite coordinates of shape `[n_rows, n_columns]`, with at most 250,000 rows and
            16,384 columns. A vector is one column.
        labels: The cluster of each row, with -1 for noise. Noise rows and singleton clusters have
            validity 0 and count toward `n_rows`.

    Returns:
        The index, from -1 to 1; higher is better. It is 0 with fewer than two clusters.

    Raises:
        ContractError: If `points` is not finite or has an invalid shape, or if `labels` does not
            have one value per row.

    Examples:
        >>> import scorequant_jax as sq
        >>> round(sq.selection.dbcv([0, 1, 10, 11], ["a", "a", "b", "b"]), 1)
        0.9
    """
    points = validate_points(points)
    return DBCVScorer(points)(encode_labels(labels, len(points)))


class _ClusterTree(NamedTuple):
    """A summary of one cluster's minimum spanning tree. All distances are squared."""

    internal_nodes: Indices
    core_distances: Float[np.ndarray, " rows"]  # One per internal node.
    sparseness: float  # The length of the longest internal edge.


class DBCVScorer:
    """`dbcv` for many labelings of the same `points`, with a cache of each cluster's tree."""

    def __init__(self, points: Points):
        self._order = np.argsort(points[:, 0])
        if not np.diff(points[self._order, 0]).all():  # Only ties in column 0 require a lexsort.
            self._order = np.lexsort(points.T[::-1])
        self._points = scale_to_unit(points[self._order])
        self._trees: dict[bytes, _ClusterTree] = {}
        self._scores: dict[tuple[bytes, ...], float] = {}

    def __call__(self, labels: Labels) -> float:
        """Return the DBCV of encoded `labels`. Negative labels are noise."""
        labels = labels[self._order]
        rows = np.flatnonzero(labels >= 0)
        rows = rows[np.argsort(labels[rows], kind="stable")]
        groups = np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1)
        groups = sorted((group for group in groups if len(group) > 1), key=lambda group: group[0])
        clusters = {group.tobytes(): group for group in groups}
        if (key := tuple(clusters)) not in self._scores:
            self._scores[key] = self._compute_score(clusters) if len(clusters) > 1 else 0.0
        return self._scores[key]

    def _compute_score(self, clusters: dict[bytes, Indices]) -> float:
        if uncached := [rows for key, rows in clusters.items() if key not in self._trees]:
            self._cache_trees(uncached)
        nodes, cores, sparseness = zip(*(self._trees[key] for key in clusters), strict=True)
        groups = np.repeat(np.arange(len(nodes)), list(map(len, nodes)))
        search = SeparationSearch(
            self._points[np.concatenate(nodes)], np.concatenate(cores), groups, len(self._points)
        )
        separation, sparseness = np.sqrt(search.find_separations()), np.sqrt(sparseness)
        denominator = np.maximum(separation, sparseness)
        validity = (separation - sparseness) / np.where(denominator > 0, denominator, 1)
        return float(validity @ list(map(len, clusters.values())) / len(self._points))

    def _cache_trees(self, clusters: list[Indices]) -> None:
        sizes = np.array(list(map(len, clusters)))
        packed = density.Clusters(self._points[np.concatenate(clusters)], sizes, len(self._points))
        cores = round_distances(density.compute_core_distances(packed), _CORE_BITS)
        parents, edges = density.build_spanning_trees(packed, cores)
        for rows, start in zip(clusters, packed.starts, strict=True):
            size, end = len(rows), start + len(rows)
            parent_indices, lengths = parents[start + 1 : end] - start, edges[start + 1 : end]
            is_internal = np.bincount(parent_indices, minlength=size) + (np.arange(size) > 0) > 1
            is_internal[0] |= not is_internal.any()
            is_internal_edge = is_internal[1:] & is_internal[parent_indices]
            max_length = (lengths[is_internal_edge] if is_internal_edge.any() else lengths).max()
            tree = _ClusterTree(rows[is_internal], cores[start:end][is_internal], max_length)
            self._trees[rows.tobytes()] = tree
