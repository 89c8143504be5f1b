"""Spanning trees and HDBSCAN's clusters, compared with dense matrices and with hdbscan."""

import hdbscan
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster.hierarchy import linkage
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist, squareform
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from scorequant_jax._kernels import distances
from scorequant_jax.selection import dbcv, search_clusterings
from scorequant_jax.selection.clustering import embedding
from scorequant_jax.selection.clustering.geometry import scale_to_unit
from scorequant_jax.selection.clustering.hierarchy import Hierarchy
from scorequant_jax.selection.clustering.spanning_tree import NeighborGraph


def compute_reachability(points, min_samples):
    distances = squareform(pdist(points))
    cores = np.sort(distances, axis=1)[:, min_samples]
    return np.maximum(distances, np.maximum.outer(cores, cores))


def compute_reference_labels(points, min_size, min_samples):
    """Run HDBSCAN by its definition: lower the distance, and follow the connected components."""
    reachability = compute_reachability(points, min_samples)

    def select_clusters(members, birth):
        rows, mass, level, parts = members, 0.0, birth, [members]
        while len(parts) == 1:
            rows = parts[0]
            matrix = reachability[np.ix_(rows, rows)]
            distance = linkage(squareform(matrix, checks=False), "single")[-1, 2]
            mass, level = mass + len(rows) * (1 / distance - level), 1 / distance
            count, components = connected_components(matrix < distance * (1 - 1e-12))
            parts = [part for i in range(count) if len(part := rows[components == i]) >= min_size]
        children = [select_clusters(part, level) for part in parts]
        child_mass = sum(child[0] for child in children)
        if birth > 0 and mass >= child_mass:
            return mass, [members]
        return child_mass, [cluster for child in children for cluster in child[1]]

    labels = np.full(len(points), -1)
    for label, rows in enumerate(select_clusters(np.arange(len(points)), 0.0)[1]):
        labels[rows] = label
    return labels


def build_hierarchy(points, min_samples):
    edges = NeighborGraph(points).build_spanning_tree(np.ones(len(points), bool), min_samples)
    return Hierarchy(edges, len(points))


def assert_same_clusters(labels, expected):
    assert_array_equal(labels < 0, expected < 0)
    assert adjusted_rand_score(expected, labels) == 1


@pytest.mark.parametrize("min_samples", [1, 5, 40])
@pytest.mark.parametrize("n_columns", [2, 5, 40])
def test_spanning_tree_of_subset_has_minimum_edge_lengths(min_samples, n_columns):
    rng = np.random.default_rng(0)
    points, _ = make_blobs([700, 600, *[30] * 15], n_columns, cluster_std=0.4, random_state=0)
    points = scale_to_unit(np.r_[points, rng.uniform(-10, 10, (20, n_columns))])
    mask = rng.random(len(points)) < 0.8
    edges = NeighborGraph(points).build_spanning_tree(mask, min_samples)
    reachability = compute_reachability(points[mask], min_samples)
    assert_allclose(np.sqrt(edges.lengths), reachability[edges.sources, edges.targets])
    subgraph = np.full_like(reachability, 100)
    subgraph[edges.sources, edges.targets] = np.sqrt(edges.lengths)
    heights, expected = (
        linkage(squareform(np.minimum(matrix, matrix.T), checks=False), "single")[:, 2]
        for matrix in (subgraph, reachability)
    )
    assert_allclose(heights, expected)


@pytest.mark.parametrize("min_samples", [2, 5])
@pytest.mark.parametrize("is_lattice", [False, True])
def test_labels_match_definition_in_any_row_order(min_samples, is_lattice):
    points, _ = make_blobs(250, 2, centers=7, cluster_std=1.2, random_state=0)
    points = np.unique(np.round(2 * points), axis=0) if is_lattice else points
    order = np.random.default_rng(0).permutation(len(points))
    hierarchy = build_hierarchy(points[order], min_samples)
    for size in (2, 5, 20, 1000):
        expected = compute_reference_labels(points, size, min_samples)
        assert_same_clusters(hierarchy.extract_labels(size), expected[order])


@pytest.mark.parametrize("n_columns", [2, 40])
def test_labels_match_hdbscan_without_tied_edges(n_columns):
    points, _ = make_blobs(400, n_columns, centers=9, cluster_std=2, random_state=0)
    hierarchy = build_hierarchy(points, 1)  # With min_samples=1, an edge is a plain distance.
    for size in (5, 20, 60):
        model = hdbscan.HDBSCAN(size, 1, approx_min_span_tree=False)
        assert_same_clusters(hierarchy.extract_labels(size), model.fit_predict(points))


@pytest.mark.parametrize("min_samples", [5, None])
def test_grid_and_labels_of_large_table_match_definition(monkeypatch, min_samples):
    monkeypatch.setattr(embedding, "_MAX_HDBSCAN_OPERATIONS", 0)
    points, _ = make_blobs(300, 5, centers=4, cluster_std=2.5, random_state=3)
    settings = {"min_samples": min_samples, "subsample_fraction": 1, "n_subsamples": 1}
    sizes = [5, 6, 9, 30]
    result = search_clusterings({"all": points}, min_cluster_sizes=sizes, **settings)
    labelings = [compute_reference_labels(points, size, min_samples or size) for size in sizes]
    assert_allclose(result.grid.dbcv_mean, [dbcv(points, labels) for labels in labelings])
    assert_allclose(result.grid.noise_share_mean, [np.mean(labels < 0) for labels in labelings])
    assert_same_clusters(result.labels, labelings[sizes.index(result.best["min_cluster_size"])])
    assert np.isnan(result.best["ari"])
    assert result.best["outer_score"] == result.best["best_score"]


def test_dbcv_does_not_depend_on_slice_length(monkeypatch):
    points, labels = make_blobs([700, 5, 600], 2, random_state=1)
    expected = dbcv(points, labels)
    monkeypatch.setattr(distances, "_CALL_OPERATIONS", 2**15)
    assert dbcv(points, labels) == expected


def test_separation_search_prunes_distant_tiles(monkeypatch):
    points, labels = make_blobs(16_000, 2, centers=100 * np.c_[0:16, 0:16], random_state=0)
    kernel, counts = distances.compute_tile_separations, []

    def count_tiles(points, rows, tiles, count):
        counts.append(count)
        return kernel(points, rows, tiles, count)

    monkeypatch.setattr(distances, "compute_tile_separations", count_tiles)
    assert dbcv(points, labels) > 0.9
    n_internal_rows = len(points) // 4  # A lower bound.
    assert sum(counts) * distances.QUERY_TILE_SIZE * distances.TILE_SIZE < n_internal_rows**2
