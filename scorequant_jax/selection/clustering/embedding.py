"""One candidate in one dimension, and its clusterings on subsamples and on all rows."""

import dataclasses
import functools
import threading

import numpy as np
from jaxtyping import Bool, Int

from scorequant_jax._base.errors import RefusalError
from scorequant_jax._base.fingerprint import compute_fingerprint
from scorequant_jax.selection.checkpoint import TrialRecords
from scorequant_jax.selection.clustering import metrics, structure
from scorequant_jax.selection.clustering.copies import Copies, find_copies, snap_points
from scorequant_jax.selection.clustering.geometry import Points, scale_to_unit
from scorequant_jax.selection.clustering.hierarchy import Hierarchy
from scorequant_jax.selection.clustering.metrics import MISSING, NOISE, Labels
from scorequant_jax.selection.clustering.spanning_tree import NeighborGraph

SubsampleLabels = Int[np.ndarray, "subsamples rows"]
"""The cluster of each row in each subsample, with `MISSING` for rows outside it."""

_MIN_DISTINCT_ROWS = 4  # Two clusters of two rows.
_MAX_HDBSCAN_OPERATIONS = 5 * 10**8  # Of n_rows**2 * n_columns: about 2 s of hdbscan, at worst.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The settings of every trial. The field order is part of the checkpoint's fingerprint."""

    truth: Labels | None
    sizes: list[int]
    min_samples: int | None
    fraction: float
    seed: int


class Embedding:
    """The distinct rows of a reduced table. Every method returns labels for all rows.

    `points` holds one row for each of `copies.first_rows`. Reduction can make more rows equal.
    """

    def __init__(self, points: Points, copies: Copies, plan: Plan):
        merged = find_copies(points)
        self.points, self._plan = points[merged.first_rows], plan
        self.copies = Copies(copies.first_rows[merged.first_rows], merged.inverse[copies.inverse])
        if (count := len(self.points)) < _MIN_DISTINCT_ROWS:
            raise RefusalError(f"no size gives clusters: the number of distinct rows is {count}.")
        self._snapped = snap_points(self.points)
        self._hierarchies: dict[tuple[int | None, int], Hierarchy] = {}
        self._graph: NeighborGraph | None = None
        self._graph_lock = threading.Lock()  # Subsamples are evaluated in parallel.

    @functools.cached_property
    def digest(self) -> str:
        """A digest of what the trials depend on besides the search's arguments."""
        return compute_fingerprint((self._snapped, self.copies.inverse, self._plan.sizes))

    def evaluate_subsample(self, index: int) -> TrialRecords:
        """Cluster subsample `index`, and return one record of metrics per size."""
        mask, truth = self._draw_subsample(index), self._plan.truth
        scorer, rows = metrics.DBCVScorer(self._snapped[mask]), mask[self.copies.inverse]
        first_rows, records = self.copies.first_rows[mask], []
        for size in self._plan.sizes:
            labels = self.cluster_subsample(index, size)
            records.append(
                {
                    "min_cluster_size": size,
                    "dbcv": scorer(labels[first_rows]),
                    "ari": np.nan
                    if truth is None
                    else metrics.compute_ari(truth[rows], labels[rows]),
                    "n_clusters": int(labels.max()) + 1,
                    "noise_share": float(np.mean(labels[rows] == NOISE)),
                }
            )
        return records

    def cluster_subsample(self, index: int, size: int) -> Labels:
        """Cluster subsample `index`, with `size` scaled by its fraction of the rows."""
        size, labels = max(2, round(self._plan.fraction * size)), np.full(len(self.points), MISSING)
        hierarchy = self._get_hierarchy(index, self._plan.min_samples or size)
        labels[self._draw_subsample(index)] = hierarchy.extract_labels(size)
        return labels[self.copies.inverse]

    def cluster_all_rows(self, size: int) -> Labels:
        """Cluster all rows.

        A small table is clustered by `hdbscan` itself, so that it reproduces the labels exactly.
        On a large one its fit would take longer than the search, and could not be interrupted.
        """
        min_samples = self._plan.min_samples
        if len(self.points) * self.points.size > _MAX_HDBSCAN_OPERATIONS:
            labels = self._get_hierarchy(None, min_samples or size).extract_labels(size)
        else:
            from hdbscan import HDBSCAN

            model = HDBSCAN(size, min_samples, core_dist_n_jobs=1)
            labels = model.fit_predict(scale_to_unit(self.points))
        return labels[self.copies.inverse]

    def has_separate_modes(self, dbcv: float = 0.0) -> bool:
        """Return whether the density has more than one mode, given a clustering's `dbcv`."""
        hierarchy = self._get_hierarchy(None, structure.MIN_SAMPLES)
        return structure.has_separate_modes(self._get_graph(), hierarchy, dbcv)

    def release_memory(self) -> None:
        """Drop the neighbor graph and the subsamples' trees, which are rebuilt on demand."""
        self._graph = None
        self._hierarchies = {key: x for key, x in self._hierarchies.items() if key[0] is None}

    def _get_graph(self) -> NeighborGraph:
        with self._graph_lock:
            self._graph = self._graph or NeighborGraph(self._snapped)
            return self._graph

    def _get_hierarchy(self, index: int | None, min_samples: int) -> Hierarchy:
        """Return the tree of subsample `index`, or of all rows for None."""
        if (key := (index, min_samples)) not in self._hierarchies:
            mask = np.ones(len(self.points), bool) if index is None else self._draw_subsample(index)
            edges = self._get_graph().build_spanning_tree(mask, min_samples)
            self._hierarchies[key] = Hierarchy(edges, int(mask.sum()))
        return self._hierarchies[key]

    def _draw_subsample(self, index: int) -> Bool[np.ndarray, " distinct"]:
        """Select the distinct rows that come first in a permutation that all candidates share."""
        first_rows, inverse = self.copies
        order = np.random.default_rng([self._plan.seed, index]).permutation(len(inverse))
        order = inverse[order[first_rows[inverse[order]] == order]]
        mask = np.zeros(len(first_rows), bool)
        mask[order[: max(2, round(self._plan.fraction * len(order)))]] = True
        return mask
