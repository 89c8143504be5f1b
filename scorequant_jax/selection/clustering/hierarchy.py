"""HDBSCAN's clusters at any `min_cluster_size`, from one minimum spanning tree.

Edges of equal length are cut together, as Campello, Moulavi and Sander (2013) define it. The
clusters therefore depend neither on the row order nor on which of the tied trees is given.
"""

import numpy as np
from jaxtyping import Float

from scorequant_jax.selection.clustering.geometry import Indices, round_distances
from scorequant_jax.selection.clustering.metrics import NOISE, Labels
from scorequant_jax.selection.clustering.spanning_tree import Edges

_LENGTH_BITS = 30  # Edge lengths that agree in these bits are tied.
_MIN_LENGTH = 1e-200  # Keeps the density levels finite where a squared distance underflows.


class Hierarchy:
    """The single-linkage tree of `n_rows` points, with its internal nodes in preorder.

    Each node holds a contiguous range of the points in dendrogram order.
    """

    def __init__(self, edges: Edges, n_rows: int):
        parents, sizes, lengths, starts = _link_points(edges, n_rows)
        self._positions = starts[:n_rows]
        # A node at its parent's level is an artifact of merging tied edges one at a time.
        nodes = np.arange(len(parents))
        is_tied = (lengths == lengths[parents]) & (nodes >= n_rows) & (nodes != parents)
        owners = np.where(is_tied, parents, nodes)
        while (owners != owners[owners]).any():
            owners = owners[owners]
        kept = np.flatnonzero(~is_tied & (nodes >= n_rows))
        kept = kept[np.lexsort((-sizes[kept], starts[kept]))]
        nodes[kept] = np.arange(len(kept))
        self._parents, self._sizes = nodes[owners[parents[kept]]], sizes[kept]
        self._starts, self._levels = starts[kept], lengths[kept].clip(_MIN_LENGTH) ** -0.5

    def extract_labels(self, min_cluster_size: int) -> Labels:
        """Return the clusters of maximum total excess of mass, with `NOISE` elsewhere."""
        labels = np.full(len(self._positions), NOISE)
        nodes, heads, parents = self._condense(min_cluster_size)
        masses = self._integrate_sizes(nodes, heads, self._levels)
        child_masses, is_selected = np.zeros(len(heads)), np.zeros(len(heads), bool)
        for index in range(len(heads) - 1, 0, -1):
            is_selected[index] = masses[index] >= child_masses[index]
            child_masses[parents[index]] += max(masses[index], child_masses[index])
        label, end = 0, 0
        for node in nodes[heads[is_selected]]:
            if (start := self._starts[node]) >= end:  # Skip descendants of a selected cluster.
                end = start + self._sizes[node]
                labels[start:end], label = label, label + 1
        return labels[self._positions]

    def measure_branches(self, min_size: int) -> tuple[Indices, Indices, Float[np.ndarray, " k"]]:
        """Describe each branch of the splits into parts of at least `min_size` points.

        Returns the branch's split, its size, and the mean over its points of the log ratio of the
        distance at the split to the distance at which the point becomes noise.
        """
        nodes, heads, parents = self._condense(min_size)
        totals = self._integrate_sizes(nodes, heads, np.log(self._levels))
        for index in range(len(heads) - 1, 0, -1):
            totals[parents[index]] += totals[index]
        sizes = self._sizes[nodes[heads]]
        return parents[1:], sizes[1:], (totals / sizes)[1:]

    def _condense(self, min_size: int) -> tuple[Indices, Indices, Indices]:
        """Return the nodes of at least `min_size` points, and each cluster's head and parent.

        A cluster is a chain of these nodes between splits, which is contiguous in preorder. Its
        head is the index of its first node. Cluster 0 is the root.
        """
        nodes = np.flatnonzero(self._sizes >= min(min_size, self._sizes[0]))
        parents = np.searchsorted(nodes, self._parents[nodes])
        is_head = np.r_[True, np.bincount(parents[1:])[parents[1:]] > 1]
        return nodes, np.flatnonzero(is_head), (np.cumsum(is_head) - 1)[parents[is_head]]

    def _integrate_sizes(
        self, nodes: Indices, heads: Indices, levels: Float[np.ndarray, " nodes"]
    ) -> Float[np.ndarray, " clusters"]:
        """Return the integral of each cluster's size over the range of `levels` that it spans."""
        spans = levels[nodes] - levels[self._parents[nodes]]
        return np.add.reduceat(self._sizes[nodes] * spans, heads)


def _link_points(edges: Edges, n_rows: int) -> tuple[np.ndarray, ...]:
    """Return each node's parent, size, edge length and start, by Kruskal's algorithm.

    The first `n_rows` nodes are the points. The last is the root, which is its own parent.
    """
    edges = edges._replace(lengths=round_distances(edges.lengths, _LENGTH_BITS))
    edges = edges.select(np.argsort(edges.lengths))
    n_nodes = 2 * n_rows - 1
    roots, parents, starts = list(range(n_nodes)), list(range(n_nodes)), [0] * n_nodes
    sizes, lengths = [1] * n_rows, [0.0] * n_rows
    for left, right, length in zip(*(field.tolist() for field in edges), strict=True):
        while left != roots[left]:
            roots[left] = left = roots[roots[left]]
        while right != roots[right]:
            roots[right] = right = roots[roots[right]]
        if left != right:
            roots[left] = roots[right] = parents[left] = parents[right] = len(sizes)
            starts[right] = sizes[left]  # Relative to the parent's start, until the next loop.
            sizes.append(sizes[left] + sizes[right])
            lengths.append(length)
    for node in range(n_nodes - 2, -1, -1):
        starts[node] += starts[parents[node]]
    return tuple(map(np.array, (parents, sizes, lengths, starts)))
