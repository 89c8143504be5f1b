"""The kernels of DBCV, compared with dense NumPy matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from scorequant_jax._kernels import density

# The largest takes several rounds of Prim's algorithm, and the others share tiles.
SIZES = np.array([2, 2500, 3, 129, 40])


def create_clusters(n_columns):
    """Return integer points, which have exact distances and many ties."""
    rng = np.random.default_rng(n_columns)
    parts = [rng.integers(-6, 7, (size, n_columns)).astype(float) for size in SIZES]
    parts = [part[np.lexsort(part.T[::-1])] for part in parts]
    return parts, density.Clusters(np.concatenate(parts), SIZES, int(SIZES.sum()))


def run_reference_prim(reachability):
    parents, edges = np.zeros((2, len(reachability)), int)
    is_in_tree, keys = np.arange(len(parents)) == 0, reachability[0]
    while not is_in_tree.all():
        point = np.where(is_in_tree, np.inf, keys).argmin()
        edges[point] = keys[point]
        parents[point] = (is_in_tree & (reachability[point] == keys[point])).argmax()
        is_in_tree[point], keys = True, np.minimum(keys, reachability[point])
    return parents, edges


@pytest.mark.parametrize("n_columns", [2, 13])
def test_core_distances_match_their_definition(n_columns):
    parts, clusters = create_clusters(n_columns)
    expected = []
    for part in parts:
        distances = cdist(part, part)
        terms = np.where(distances > 0, distances, np.inf) ** -n_columns
        expected.append((terms.sum(1) / (len(part) - 1)) ** (-2 / n_columns))
    assert_allclose(density.compute_core_distances(clusters), np.concatenate(expected), rtol=1e-12)


@pytest.mark.parametrize("n_columns", [2, 13])
def test_spanning_trees_give_ties_to_the_lowest_index(n_columns):
    parts, clusters = create_clusters(n_columns)
    cores = np.random.default_rng(0).integers(n_columns**2, size=SIZES.sum()).astype(float)
    parents, edges = density.build_spanning_trees(clusters, cores)
    for part, start in zip(parts, clusters.starts, strict=True):
        rows = slice(start, start + len(part))
        floors = np.maximum.outer(cores[rows], cores[rows])
        expected = run_reference_prim(np.maximum(cdist(part, part, "sqeuclidean"), floors))
        assert_array_equal(parents[rows][1:] - start, expected[0][1:])
        assert_array_equal(edges[rows], expected[1])
