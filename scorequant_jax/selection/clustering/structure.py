"""A test of whether a table has more than one mode."""

import math

import numpy as np

from scorequant_jax.selection.clustering.hierarchy import Hierarchy
from scorequant_jax.selection.clustering.spanning_tree import NeighborGraph

MIN_SAMPLES = 5
"""The `min_samples` of the hierarchy for which the threshold is calibrated."""

_MIN_MODE_SIZE, _SIZE_EXPONENT = 3, 0.1


def has_separate_modes(graph: NeighborGraph, hierarchy: Hierarchy, dbcv: float) -> bool:
    """Return whether two branches of a split are both denser than sampling noise would make them.

    A branch's contrast is the mean log ratio of its points' density to the density at the split.
    It understates branches of about `MIN_SAMPLES` points, so a high `dbcv` of the selected
    clustering counts too. Both thresholds are empirical: `benchmarks/clustering_quality.py`
    measures their error rates. They are higher in few dimensions, where a random gap can cut a
    whole table in two.
    """
    dimension = _estimate_dimension(graph)
    if dbcv > 0.3 + 0.4 / max(dimension, 1):
        return True
    splits, sizes, log_ratios = hierarchy.measure_branches(_MIN_MODE_SIZE)
    contrasts = dimension * log_ratios * sizes**_SIZE_EXPONENT
    threshold = 1.05 + 0.3 * math.log(len(graph.distances)) / max(dimension, 1) ** 1.5
    return bool(np.bincount(splits[contrasts > threshold], minlength=1).max() > 1)


def _estimate_dimension(graph: NeighborGraph) -> float:
    """Return the maximum-likelihood intrinsic dimension of Levina and Bickel."""
    distances = np.log(graph.distances[:, 1:].clip(np.finfo(float).tiny)) / 2
    log_ratio = float(np.mean(distances[:, -1:] - distances[:, :-1]))
    return 1 / log_ratio if log_ratio > 0 else 1.0
