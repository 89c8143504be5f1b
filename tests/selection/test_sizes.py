"""The rules that select `min_cluster_size`."""

import numpy as np
import pandas as pd
import pytest
from hdbscan import HDBSCAN
from sklearn.datasets import make_blobs

from scorequant_jax.selection import (
    adjusted_rand_index,
    choose_min_cluster_size,
    search_clusterings,
)
from scorequant_jax.selection.clustering.candidates import Entry
from scorequant_jax.selection.clustering.outcomes import aggregate_by_size
from scorequant_jax.selection.clustering.sizes import SIZE_RULES


def select_size(dbcv, ari):
    """Apply the default rule to metrics of shape [sizes, subsamples]. The sizes are 0, 1, ..."""
    dbcv, ari = np.broadcast_arrays(dbcv, ari)
    sizes, subsamples = np.indices(dbcv.shape).reshape(2, -1)
    columns = {"min_cluster_size": sizes, "subsample": subsamples, "dbcv": dbcv.ravel()}
    trials = pd.DataFrame(columns).assign(ari=ari.ravel(), n_clusters=2, noise_share=0.0)
    return SIZE_RULES["one_se"](trials, aggregate_by_size(trials, Entry("a", None, 2)))


@pytest.mark.parametrize(
    ("dbcv", "ari", "expected"),
    [
        ([[0.5], [0.5], [0.5], [0.1]], np.nan, 1),
        ([[0.5], [0.5 + 1e-15], [0.5 + 2e-15], [0.1]], np.nan, 1),
        ([[0.6, 0.4], [0.59, 0.39]], np.nan, 0),
        ([[0.6, 0.4], [0.39, 0.59]], np.nan, 1),
        ([[0.9], [0.4]], [[0.1], [0.4]], 1),
        ([[-0.3], [-0.1]], [[0.9], [0.2]], 0),
    ],
    ids=["median", "rounding", "paired gap", "unpaired gap", "geometric mean", "negative DBCV"],
)
def test_default_rule_selects_expected_size(dbcv, ari, expected):
    assert select_size(dbcv, ari) == expected


@pytest.mark.parametrize("seed", range(20))
def test_default_rule_never_selects_dominated_size(seed):
    dbcv, ari = np.random.default_rng(seed).uniform(-0.3, 0.6, (2, 10, 5))
    size, dbcv, ari = select_size(dbcv, ari), dbcv.mean(1), ari.mean(1)
    assert not ((dbcv > dbcv[size]) & (ari > ari[size])).any()


def test_plateau_selection_applies_choose_min_cluster_size():
    points, classes = make_blobs(300, 5, centers=4, cluster_std=2, random_state=3)
    plateau, default = (
        search_clusterings({"a": points}, labels=classes, size_selection=rule)
        for rule in ("plateau", "one_se")
    )
    expected = choose_min_cluster_size(plateau.grid).chosen_min_cluster_size
    assert plateau.best["min_cluster_size"] == expected != default.best["min_cluster_size"]


def test_labels_match_reported_ari_if_hdbscan_collapses_on_all_rows():
    points, classes = make_blobs(600, 16, centers=30, cluster_std=3.5, random_state=6)
    result = search_clusterings({"x": points}, labels=classes, min_cluster_sizes=[5, 7, 10])
    collapsed = HDBSCAN(result.best["min_cluster_size"], 5).fit_predict(points)
    assert adjusted_rand_index(classes, collapsed) < 0.05
    assert adjusted_rand_index(classes, result.labels) > result.best["ari"] > 0.4
