"""Labels for new rows, cluster stability, and the file of a clustering result."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import scorequant_jax as sq
from scorequant_jax.selection import ClusteringSearchResult, adjusted_rand_index, search_clusterings
from scorequant_jax.selection.clustering.agreement import compute_modularity, summarize_clusters

POINTS, CLASSES = make_blobs(600, 5, centers=4, random_state=3)
FRAME = pd.DataFrame(POINTS, columns=list("abcde"))
SETTINGS = {"min_cluster_sizes": [10, 20], "n_subsamples": 2}


@pytest.fixture(scope="module")
def result():
    candidates = {"frame": FRAME[:300], "invalid": np.full((300, 5), np.nan)}
    return search_clusterings(candidates, dimensions=[2], reducer={"pca": PCA}, **SETTINGS)


def test_new_rows_get_cluster_of_their_class(result):
    predicted = result.predict_clusters(POINTS[300:])
    assert adjusted_rand_index(CLASSES, np.r_[result.labels, predicted]) > 0.97
    assert_array_equal(result.predict_clusters(FRAME[300:].iloc[:, ::-1]), predicted)
    assert_array_equal(result.predict_clusters(POINTS[300:].reshape(3, 100, 5)).ravel(), predicted)
    assert result.predict_clusters(POINTS[300]) == predicted[0]
    assert result.predict_clusters(POINTS[:0]).shape == (0,)
    with pytest.raises(sq.ContractError, match="the 5 columns"):
        result.predict_clusters(POINTS[:, :2])


def test_distant_and_non_finite_rows_are_noise(result):
    discarded_direction = PCA().fit(POINTS[:300]).components_[-1]
    rows = [POINTS[0] + offset for offset in (50, 20 * discarded_direction, np.nan, np.inf, 1e300)]
    assert result.predict_clusters([*rows, POINTS[0]]).tolist() == [-1] * 5 + [result.labels[0]]


def test_searched_rows_keep_their_labels():
    points = POINTS[:300] + 2 * np.random.default_rng(0).normal(size=(300, 5))
    result = search_clusterings({"a": points}, **SETTINGS)
    assert (result.labels < 0).any()
    assert_array_equal(result.predict_clusters(points), result.labels)


@pytest.mark.parametrize("last_step", [None, np.arcsinh], ids=["affine", "nonlinear"])
def test_prediction_follows_reducer_that_rescales_columns(last_step):
    def create_reducer(dimension):
        return make_pipeline(StandardScaler(), PCA(dimension), FunctionTransformer(last_step))

    points = np.c_[POINTS, 1e4 * np.random.default_rng(0).random(600)]
    result = search_clusterings(
        {"a": points[:300]}, dimensions=[2], reducer=create_reducer, **SETTINGS
    )
    training_ari = adjusted_rand_index(CLASSES[:300], result.labels)
    held_out_ari = adjusted_rand_index(CLASSES[300:], result.predict_clusters(points[300:]))
    assert held_out_ari > training_ari - 0.05 > 0.5


def test_held_out_banking77_rows_are_labeled_and_unrelated_rows_are_noise(shared):
    with np.load(shared / "data" / "banking77_minilm.npz") as arrays:
        points, classes = arrays["embeddings"], arrays["labels"]
    is_new = np.arange(len(points)) % 5 == 0
    result = search_clusterings({"a": points[~is_new]}, dimensions=[40], min_cluster_sizes=[6])
    assert adjusted_rand_index(classes[is_new], result.predict_clusters(points[is_new])) > 0.42
    unrelated = np.random.default_rng(0).normal(size=(100, 384)) / 384**0.5
    assert result.predict_clusters(unrelated).tolist() == [-1] * 100


def test_stability_is_mean_of_best_jaccard_index():
    labels = np.array([0, 0, 0, 0, 1, 1, -1])
    subsamples = np.array([[1, 1, 0, -2, 0, 0, 0], [0, 0, 0, 0, -2, -2, 0], [-1] * 7])
    clusters = summarize_clusters(labels, subsamples)
    assert clusters["size"].tolist() == [4, 2]
    assert_allclose(clusters["stability"], [(2 / 3 + 4 / 5 + 0) / 3, (2 / 4 + 0) / 2])


def test_separate_blobs_are_stable(result):
    assert_array_equal(result.clusters["size"], np.bincount(result.labels[result.labels >= 0]))
    assert result.clusters["stability"].min() > 0.95


def test_modularity_of_two_linked_triangles_has_known_value():
    pairs = np.array([[0, 1, 2, 3, 4, 5, 2, 6], [1, 2, 0, 4, 5, 3, 3, 0]])
    labels = np.array([0, 0, 0, 1, 1, 1, -2])
    assert compute_modularity(np.c_[pairs, pairs[::-1]], labels) == pytest.approx(6 / 7 - 1 / 2)


def test_loaded_result_equals_saved_result(result, tmp_path):
    result.save(tmp_path / "result.zip")
    loaded = ClusteringSearchResult.load(tmp_path / "result.zip")
    for name in ("leaderboard", "grid", "clusters"):
        assert_frame_equal(getattr(loaded, name), getattr(result, name), check_exact=True)
    np.testing.assert_equal(loaded.best, result.best)
    assert repr(loaded) == repr(result)
    assert_array_equal(loaded.labels, result.labels, strict=True)
    new_rows = (FRAME * 1.3).iloc[:, ::-1]
    assert_array_equal(loaded.predict_clusters(new_rows), result.predict_clusters(new_rows))
    with np.load(tmp_path / "result.zip", allow_pickle=False) as arrays:
        assert_array_equal(arrays["rows"], POINTS[:300])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "other"}, "does not have format"),
        ({"format_version": 2}, "Upgrade"),
        ({"grid": 3}, "its content is inconsistent"),
        ({"clusters": []}, "'labels' must be a vector of integers"),
        (None, "not a zip archive"),
    ],
)
def test_invalid_file_is_rejected_with_reason(result, tmp_path, changes, message):
    result.save(path := tmp_path / "result.zip")
    if changes is None:
        path.write_bytes(path.read_bytes()[:-40])
    else:
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | changes)
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    with pytest.raises(sq.ContractError, match=f"result.zip .*{message}"):
        ClusteringSearchResult.load(path)
