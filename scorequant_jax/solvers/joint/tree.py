"""A partition of positions into leaves: slabs of the discriminant, which are halved repeatedly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from scorequant_jax.solvers.joint.frame import Vector, find_quantile_edges

type Positions = Float[np.ndarray, "n q"]


class Tree(NamedTuple):
    """Leaf `i` lies in slab `i >> len(splits)`.

    Attributes:
        edges: The boundaries of the slabs, in coordinate 1.
        splits: For each level, the coordinate that it splits, and each node's threshold.
        positions: The mean position of each leaf.
        masses: The mass of each leaf.
    """

    edges: Float[np.ndarray, " slabs-1"]
    splits: list[tuple[int, Vector]]
    positions: Float[np.ndarray, "leaves q"]
    masses: Float[np.ndarray, " leaves"]

    @classmethod
    def fit(cls, positions: Positions, masses: Vector, n_slabs: int, axes: Sequence[int]) -> Tree:
        """Cut slabs of equal mass. Then split every node at its mean, along each of `axes`."""
        edges, splits = find_quantile_edges(positions[:, 1], masses, n_slabs), []
        nodes, terms = np.searchsorted(edges, positions[:, 1]), masses[:, None] * positions
        means = np.zeros((len(edges) + 1, positions.shape[1]))

        def update_means() -> Vector:
            sums = sum_by_label(nodes, terms, len(means))
            np.divide(sums, sums[:, :1], out=means, where=sums[:, :1] > 0)
            return sums[:, 0]

        node_masses = update_means()
        for axis in axes:
            splits.append((axis, means[:, axis]))
            nodes = 2 * nodes + (positions[:, axis] > means[nodes, axis])
            means = means.repeat(2, axis=0)  # an empty node keeps the position of its parent
            node_masses = update_means()
        return cls(edges, splits, means, node_masses)

    def assign_leaves(self, positions: Positions) -> Int[np.ndarray, " n"]:
        """Return the leaf of each position."""
        nodes = np.searchsorted(self.edges, positions[:, 1])
        for axis, thresholds in self.splits:
            nodes = 2 * nodes + (positions[:, axis] > thresholds[nodes])
        return nodes


def sum_by_label(
    labels: Int[np.ndarray, " n"], terms: Float[np.ndarray, "n t"], n_labels: int
) -> Float[np.ndarray, "labels t"]:
    """Return the sum of the rows of `terms` that have each label."""
    n_rows = len(labels)
    indicators = np.ones(n_rows), labels, np.arange(n_rows + 1)
    return sparse.csc_array(indicators, (n_labels, n_rows)) @ terms
