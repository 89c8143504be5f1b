"""How well the clusterings of subsamples agree with a table's neighbors, and with final labels."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from scorequant_jax.selection.clustering import geometry
from scorequant_jax.selection.clustering.copies import Copies, snap_points
from scorequant_jax.selection.clustering.embedding import Embedding, SubsampleLabels
from scorequant_jax.selection.clustering.geometry import Points
from scorequant_jax.selection.clustering.metrics import MISSING, Labels, compute_ari

RowPairs = Int[np.ndarray, "2 pairs"]

_NEIGHBOR_COUNT = 5
_MIN_AGREEMENT_RATIO = 0.5  # Of the mean ARI with the subsamples, to that of a typical subsample.
_MAX_COMPARED_SUBSAMPLES = 10  # Every pair of them is compared.
_MAX_QUERY_ROWS = 4096  # Estimates a modularity to about 0.01, and differences more precisely.


def link_neighbors(table: Points, copies: Copies) -> RowPairs:
    """Pair a sample of the distinct rows of `table` with their nearest other distinct rows."""
    points = geometry.scale_to_unit(snap_points(table[copies.first_rows]))
    queries = np.random.default_rng(0).permutation(len(points))[:_MAX_QUERY_ROWS]
    count = min(_NEIGHBOR_COUNT + 1, len(points))
    neighbors = geometry.find_neighbors(points, points[queries], count)[0][:, 1:]
    return copies.first_rows[np.stack([np.repeat(queries, count - 1), neighbors.ravel()])]


def compute_modularity(pairs: RowPairs, labels: Labels) -> float:
    """Return the share of `pairs` inside a cluster, minus its expectation for independent ends.

    Each noise row is a cluster of its own, and pairs with a `MISSING` end are skipped.
    """
    ends = labels[pairs]
    ends = ends[:, (ends != MISSING).all(0)]
    n_pairs, length = max(ends.shape[1], 1), max(labels.max(), 0) + 1
    first, second = (np.bincount(end[end >= 0], minlength=length) / n_pairs for end in ends)
    return float(np.sum((ends[0] == ends[1]) & (ends[0] >= 0)) / n_pairs - first @ second)


def replace_collapsed(labels: Labels, subsamples: SubsampleLabels, embedding: Embedding) -> Labels:
    """Return `labels`, or a subsample's if `labels` merges the clusters that were scored.

    HDBSCAN's choice between a cluster and its parts can flip with a few rows, at every size. The
    replacement is the most typical subsample, whose other rows follow their nearest neighbor.
    """
    scored = [other for other in subsamples[:_MAX_COMPARED_SUBSAMPLES] if other.max() >= 0]

    def compute_agreement(labels: Labels) -> float:
        pairs = ((other, (other >= 0) & (labels != MISSING)) for other in scored)
        return float(np.mean([compute_ari(other[mask], labels[mask]) for other, mask in pairs]))

    if not scored or (agreement := compute_agreement(labels)) >= _MIN_AGREEMENT_RATIO:
        return labels
    typical = max(scored, key=compute_agreement)
    is_finer = typical.max() > labels.max()
    if not is_finer or agreement >= _MIN_AGREEMENT_RATIO * compute_agreement(typical):
        return labels
    distinct, points = (
        typical[embedding.copies.first_rows],
        geometry.scale_to_unit(embedding.points),
    )
    is_known = distinct != MISSING
    nearest = geometry.find_neighbors(points[is_known], points, 1)[0][:, 0]
    return np.where(is_known, distinct, distinct[is_known][nearest])[embedding.copies.inverse]


def summarize_clusters(labels: Labels, subsamples: SubsampleLabels) -> pd.DataFrame:
    """Return each cluster's `size`, and its `stability`: the mean of its best Jaccard index."""
    sizes = np.bincount(labels[labels >= 0])
    matches = pd.DataFrame([_match_clusters(labels, other, len(sizes)) for other in subsamples])
    columns = {"cluster": np.arange(len(sizes)), "size": sizes}
    return pd.DataFrame(columns | {"stability": matches.mean().to_numpy(float)})


def _match_clusters(labels: Labels, other: Labels, count: int) -> Float[np.ndarray, " clusters"]:
    """Return each cluster's best Jaccard index with a cluster of `other`, on the rows of `other`.

    It is NaN for a cluster with no such row.
    """
    labels, other = labels[other != MISSING], other[other != MISSING]
    sizes = np.bincount(labels[labels >= 0], minlength=count)
    other_sizes, is_shared = np.bincount(other[other >= 0]), (labels >= 0) & (other >= 0)
    codes, overlaps = np.unique_counts(other[is_shared] * count + labels[is_shared])
    others, clusters = np.divmod(codes, max(count, 1))
    best = np.where(sizes > 0, 0.0, np.nan)
    np.maximum.at(best, clusters, overlaps / (sizes[clusters] + other_sizes[others] - overlaps))
    return best
