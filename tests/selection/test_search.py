"""The clustering search, its checkpoints and its plots."""

import functools
import io
import shutil
from pathlib import Path
from xml.etree import ElementTree

import hdbscan
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.random_projection import GaussianRandomProjection

import scorequant_jax as sq
from scorequant_jax.selection import adjusted_rand_index, search_clusterings
from scorequant_jax.selection.clustering import search
from scorequant_jax.selection.clustering.embedding import Embedding

POINTS, TRUTH = make_blobs(300, 5, centers=4, cluster_std=1.5, random_state=3)
CANDIDATES = {"clean": POINTS, "noisy": POINTS + 3 * np.random.default_rng(0).normal(size=(300, 5))}


def run_search(candidates=CANDIDATES, **overrides):
    settings = {"labels": TRUTH, "dimensions": [2, None], "n_subsamples": 3}
    return search_clusterings(candidates, **settings | overrides)


def test_search_ranks_clean_embedding_first():
    result = run_search()
    leaderboard, best = result.leaderboard, result.best
    assert sorted(zip(leaderboard.candidate, leaderboard.dimension, strict=True)) == [
        (name, dimension) for name in ("clean", "noisy") for dimension in (2, 5)
    ]
    assert best["candidate"] == "clean"
    assert best["ari"] > 0.9
    assert leaderboard.outer_score.is_monotonic_decreasing
    assert_allclose(leaderboard.outer_score, (leaderboard.best_score + leaderboard.ari) / 2)
    assert_array_equal(
        leaderboard.within_one_se,
        leaderboard.outer_score >= best["outer_score"] - best["outer_score_std"] / 3**0.5,
    )
    assert "noisy" not in set(result.rivals.candidate)
    points = POINTS if best["dimension"] == 5 else PCA(2).fit_transform(POINTS)
    expected = hdbscan.HDBSCAN(best["min_cluster_size"], best["min_samples"]).fit_predict(points)
    assert_array_equal(result.labels, expected)
    assert run_search(use_minmax=True).leaderboard.outer_score.max() > 0.95


@pytest.mark.parametrize(("sizes", "expected"), [([20], 20), ([20, 110], 20), ([20, 2], 20)])
def test_short_grid_selects_best_size(sizes, expected):
    result = run_search({"clean": POINTS}, min_cluster_sizes=sizes, min_samples=None)
    assert result.best["min_cluster_size"] == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [((0.60, 0.10), (0.59, 0.95)), ((np.nan, 0.99), (0.3, 0.4))],
    ids=["minmax", "no DBCV"],
)
def test_small_dbcv_lead_or_ari_without_dbcv_does_not_rank_first(monkeypatch, first, second):
    metric_pairs = iter([first, second])

    def fake_evaluate(embedding, index):
        scores = dict(zip(("dbcv", "ari"), next(metric_pairs), strict=True))
        return [{"min_cluster_size": 10, "n_clusters": 4, "noise_share": 0.0} | scores]

    monkeypatch.setattr(Embedding, "evaluate_subsample", fake_evaluate)
    assert run_search(dimensions=None, n_subsamples=1).best["candidate"] == "noisy"


@pytest.mark.filterwarnings("ignore:invalid value")  # Raised by PCA on a constant table.
def test_failed_candidate_is_recorded_in_error_column():
    invalid = {
        "with_nan": np.where(np.arange(300)[:, None] == 8, np.nan, POINTS),
        "constant": np.ones((300, 5)),
    }
    result = run_search(invalid | {"clean": POINTS}, dimensions=None)
    errors = result.leaderboard.set_index("candidate").error
    assert result.best["candidate"] == "clean"
    assert "points[8, 0]" in errors["with_nan"]
    assert "no size gives clusters" in errors["constant"]
    assert "'with_nan' in 5 dimensions failed" in repr(result)
    with pytest.raises(sq.RefusalError, match=r"no candidate could be scored.*points\[8, 0\]"):
        run_search(invalid)


@pytest.mark.parametrize("reducer", [GaussianRandomProjection(), GaussianRandomProjection])
def test_interrupted_search_resumes_to_same_leaderboard(tmp_path, monkeypatch, reducer):
    settings = {"checkpoint": tmp_path / "search.json", "reducer": reducer}
    expected = run_search(reducer=reducer)
    evaluate_subsample, calls = Embedding.evaluate_subsample, []

    def interrupt_fifth_call(*arguments):
        calls.append(arguments)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return evaluate_subsample(*arguments)

    monkeypatch.setattr(Embedding, "evaluate_subsample", interrupt_fifth_call)
    with pytest.raises(KeyboardInterrupt):
        run_search(**settings)
    resumed = run_search(**settings)
    assert len(calls) == 12 + 1
    assert_frame_equal(resumed.leaderboard, expected.leaderboard, check_exact=True)
    assert_array_equal(resumed.labels, expected.labels)
    assert [path.name for path in tmp_path.iterdir()] == ["search.json"]


def test_mismatched_or_corrupt_checkpoint_is_rejected_and_unmodified(tmp_path):
    path, settings = tmp_path / "search.json", {"dimensions": [2], "n_subsamples": 1}
    run_search(checkpoint=path, **settings)
    saved = path.read_text()
    for overrides in [
        {"candidates": CANDIDATES | {"clean": POINTS + 1e-9}},
        {"labels": TRUTH[::-1]},
        {"seed": 1},
        {"min_samples": 6},
        {"min_cluster_sizes": [5]},
        {"reducer": PCA(whiten=True)},
    ]:
        with pytest.raises(sq.ContractError, match="other data or settings"):
            run_search(checkpoint=path, **settings | overrides)
    for text, message in [
        (saved[:-9], "corrupt"),
        (saved.replace('"dbcv": 0.', '"dbcv": 1.'), "corrupt"),
        (saved.replace('"version": 1', '"version": 2'), "newer"),
        ("my notes", "not a checkpoint"),
    ]:
        path.write_text(text)
        with pytest.raises(sq.ContractError, match=f"search.json .*{message}"):
            run_search(checkpoint=path, **settings)
        assert path.read_text() == text


def test_checkpoint_fingerprint_distinguishes_reducer_functions(tmp_path):
    settings = {"checkpoint": tmp_path / "search.json", "n_subsamples": 1}
    run_search(reducer=lambda size: PCA(size), **settings)
    with pytest.raises(sq.ContractError, match="other data or settings"):
        run_search(reducer=lambda size: GaussianRandomProjection(size), **settings)


def assert_labels_match_hdbscan(result, points):
    model = hdbscan.HDBSCAN(result.best["min_cluster_size"], result.best["min_samples"])
    assert_array_equal(result.labels, model.fit_predict(points))


@pytest.mark.parametrize(("random_state", "expected_seed"), [(None, 7), (3, 3)])
def test_random_step_of_pipeline_is_seeded(random_state, expected_seed):
    def create_pipeline(dimension, random_state=random_state):
        projection = GaussianRandomProjection(dimension, random_state=random_state)
        return make_pipeline(StandardScaler(), make_pipeline(projection))

    result = run_search({"clean": POINTS}, dimensions=[2], reducer=create_pipeline, seed=7)
    points = create_pipeline(2, expected_seed).fit_transform(POINTS)
    assert_frame_equal(result.grid, run_search({"clean": points}, seed=7).grid)
    assert_labels_match_hdbscan(result, points)


def test_labels_come_from_scored_embedding_of_unseeded_reducer():
    rng, embeddings = np.random.default_rng(0), []

    def project_randomly(points):
        embeddings.append(points @ rng.normal(size=(5, 2)))
        return embeddings[-1]

    result = run_search(dimensions=[2], reducer=lambda _: FunctionTransformer(project_randomly))
    assert result.best["candidate"] == "clean"
    assert len(embeddings) == len(CANDIDATES)
    assert_labels_match_hdbscan(result, embeddings[0])


class LeadingColumns:
    """A reducer with the parameter order of `umap.UMAP`."""

    def __init__(self, n_neighbors=15, n_components=2):
        self.n_components = n_components

    def fit_transform(self, points):
        return points[:, : self.n_components]


@pytest.mark.parametrize(
    "reducer", [LeadingColumns, functools.partial(LeadingColumns, n_neighbors=5)]
)
def test_reducer_class_receives_dimension_as_n_components(reducer):
    result = run_search({"clean": POINTS}, dimensions=[3], reducer=reducer)
    assert_frame_equal(result.grid, run_search({"clean": POINTS[:, :3]}, dimensions=None).grid)


def test_reducer_output_of_wrong_width_is_rejected():
    with pytest.raises(sq.RefusalError, match=r"must return shape \(300, 3\); got \(300, 2\)"):
        run_search(dimensions=[3], reducer=lambda dimension: LeadingColumns(dimension))


def test_named_reducers_match_separate_searches():
    reducers = {"pca": None, "leading": LeadingColumns}
    result = run_search({"clean": POINTS}, reducer=reducers)
    rows = result.leaderboard.set_index("reducer")
    assert rows.dimension.to_dict() == {"pca": 2, "leading": 2, "none": 5}
    for name, reducer in reducers.items():
        expected = run_search({"clean": POINTS}, reducer=reducer, dimensions=[2])
        grid = result.grid[result.grid.reducer == name].drop(columns="reducer")
        assert_frame_equal(grid.reset_index(drop=True), expected.grid)
        assert rows.outer_score[name] == expected.best["outer_score"]
    curves = result.plot_curves(reducer="leading", ax=Figure().add_subplot())
    assert curves.get_title() == "clean, leading, 2 dimensions"
    assert result.plot_heatmap(ax=Figure().add_subplot()).images[0].get_array().count() == 3


PROJECTION = {"columns": [0, 1]}


def select_columns(points):
    return points[:, PROJECTION["columns"]]


@pytest.mark.parametrize("has_name", [False, True])
def test_checkpoint_is_not_reused_after_reducer_global_changes(tmp_path, monkeypatch, has_name):
    def create_reducer(_):
        return FunctionTransformer(select_columns)

    table = np.c_[POINTS[:, :2], np.random.default_rng(0).normal(size=(300, 2))]
    settings = {"reducer": {"a": create_reducer} if has_name else create_reducer, "dimensions": [2]}
    settings |= {"candidates": {"table": table}, "min_cluster_sizes": [5, 10]}
    assert run_search(checkpoint=tmp_path / "search.json", **settings).best["ari"] > 0.5
    monkeypatch.setitem(PROJECTION, "columns", [2, 3])
    resumed = run_search(checkpoint=tmp_path / "search.json", **settings)
    assert resumed.best["ari"] < 0.05
    assert_frame_equal(resumed.leaderboard, run_search(**settings).leaderboard)


@pytest.mark.parametrize("distribution", ["constant", "zipf"])
@pytest.mark.parametrize("dimensions", [None, [2]])
def test_repeated_rows_are_clustered_as_one_row(distribution, dimensions):
    points, classes = make_blobs(600, 5, centers=4, random_state=3)
    rng = np.random.default_rng(0)
    counts = 8 if distribution == "constant" else rng.zipf(1.5, 600).clip(max=500)
    rows = rng.permutation(np.repeat(np.arange(600), counts))
    result = search_clusterings({"a": points[rows]}, dimensions=dimensions)
    assert result.labels.max() + 1 == 4
    assert adjusted_rand_index(classes[rows], result.labels) > 0.98
    assert pd.Series(result.labels).groupby(rows).nunique().max() == 1
    assert result.grid.min_cluster_size.max() == 60


def test_copies_share_label_under_reducer_that_separates_them():
    def add_noise(points):
        return points[:, :2] + np.random.default_rng(0).normal(size=(len(points), 2))

    table = np.r_[POINTS, np.nextafter(POINTS, 0)]
    result = search_clusterings(
        {"a": table}, dimensions=[2], reducer=lambda _: FunctionTransformer(add_noise)
    )
    assert result.labels.max() > 0
    assert_array_equal(result.labels[:300], result.labels[300:])


@pytest.mark.parametrize("as_candidates", [False, True])
@pytest.mark.parametrize("seed", [1, 2])
def test_unlabeled_search_does_not_prefer_higher_dbcv_of_fewer_dimensions(seed, as_candidates):
    points, classes = make_blobs(1200, 16, centers=12, cluster_std=2, random_state=seed)
    if as_candidates:
        result = search_clusterings({f"{d}": PCA(d).fit_transform(points) for d in (2, 5, 16)})
    else:
        result = search_clusterings({"a": points}, dimensions=[2, 5, 16])
    rows = result.leaderboard.set_index("dimension")
    assert rows.best_score[5] > rows.best_score[16]
    assert_array_equal(rows.outer_score, rows.modularity)
    assert adjusted_rand_index(classes, result.labels) > 0.98


def test_unlabeled_search_ranks_candidate_without_structure_last():
    uniform = np.random.default_rng(0).random((300, 2))
    result = search_clusterings({"uniform": uniform, "clean": POINTS}, n_subsamples=3)
    assert result.leaderboard.candidate.tolist() == ["clean", "uniform"]
    assert result.leaderboard.has_structure.tolist() == [True, False]


@pytest.mark.parametrize("distribution", ["normal", "uniform", "laplace"])
@pytest.mark.parametrize("seed", range(3))
def test_unimodal_table_has_no_cluster_structure(distribution, seed):
    points = getattr(np.random.default_rng(seed), distribution)(size=(300, 2))
    result = search_clusterings({"noise": points}, min_cluster_sizes=[5, 7, 30, 60])
    assert "no cluster structure" in repr(result)
    assert "Best" not in repr(result)
    assert result.labels.tolist() == result.predict_clusters(points + 0.01).tolist() == [-1] * 300
    assert result.clusters.empty


@pytest.mark.parametrize("n_clusters", [2, 4, 10])
def test_separate_clusters_of_ten_rows_have_structure(n_clusters):
    points, classes = make_blobs(
        [10] * n_clusters, centers=12 * np.c_[:n_clusters, :n_clusters], random_state=0
    )
    assert adjusted_rand_index(classes, search_clusterings({"a": points}).labels) == 1


def test_gaussian_without_any_cluster_is_refused_as_having_no_structure():
    points = np.random.default_rng(0).normal(size=(300, 16))
    with pytest.raises(sq.RefusalError, match="no cluster structure"):
        search_clusterings({"noise": points}, min_cluster_sizes=[30, 60])


@pytest.mark.parametrize("size_selection", ["one_se", "plateau"])
@pytest.mark.parametrize("step", [1, 0.1])
def test_grid_of_tied_table_is_stable_against_rounding(size_selection, step):
    rng = np.random.default_rng(0)
    points = rng.integers(1, 30, (600, 2)) * float(step)
    perturbed = points * (1 + 1e-15 * rng.normal(size=points.shape))
    first, second = (
        search_clusterings({"a": table}, size_selection=size_selection, n_subsamples=3)
        for table in (points, perturbed)
    )
    assert_frame_equal(first.grid, second.grid)
    assert first.best["min_cluster_size"] == second.best["min_cluster_size"]


def test_parallel_search_equals_serial_search(monkeypatch):
    expected = run_search()
    monkeypatch.setattr(search, "_MIN_PARALLEL_ROWS", 0)
    assert_frame_equal(run_search().grid, expected.grid, check_exact=True)


def test_search_with_umap_finds_classes():
    umap = pytest.importorskip("umap")
    reducer = umap.UMAP(n_epochs=50, n_jobs=1, compatibility_layout=True)
    result = run_search({"clean": POINTS[:200]}, labels=None, dimensions=[2], reducer=reducer)
    assert adjusted_rand_index(TRUTH[200:], result.predict_clusters(POINTS[200:])) > 0.8


def test_final_labels_do_not_depend_on_scale():
    expected = search_clusterings({"a": POINTS}).labels
    for scale in (1e-200, 1e200):
        assert_array_equal(search_clusterings({"a": POINTS * scale}).labels, expected)


def run_stored_search(checkpoint):
    """Run the search of checkpoint_v1.json. Its points use no RNG, so they are reproducible."""
    index = np.arange(120)
    points = np.c_[index % 3 * 50 + index * 7 % 11, index * index % 13] / 4
    settings = {"min_cluster_sizes": [5, 10], "n_subsamples": 2, "checkpoint": checkpoint}
    return search_clusterings({"lattice": points}, labels=index % 3, **settings)


def test_version_1_checkpoint_opens_and_outdated_trials_are_recomputed(tmp_path, monkeypatch):
    path = shutil.copy(Path(__file__).parents[1] / "data" / "checkpoint_v1.json", tmp_path)
    expected = run_stored_search(None)
    assert expected.best["ari"] == 1
    assert_frame_equal(run_stored_search(path).grid, expected.grid)
    monkeypatch.setattr(
        Embedding, "evaluate_subsample", lambda *_: pytest.fail("a trial was recomputed")
    )
    assert_frame_equal(run_stored_search(path).grid, expected.grid)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"candidates": POINTS}, "map names"),
        ({"candidates": {"a": POINTS, "b": POINTS[1:]}}, "same"),
        ({"candidates": {"a": POINTS, "b": None}}, r"\['b'\] must be a dense table"),
        ({"labels": TRUTH[1:]}, r"labels must have shape \(300,\)"),
        ({"min_cluster_sizes": [1]}, "min_cluster_size"),
        ({"min_cluster_sizes": []}, "empty"),
        ({"dimensions": [2.5]}, "dimension"),
        ({"subsample_fraction": 80}, "subsample_fraction"),
        ({"reducer": "pca"}, "reducer"),
        ({"reducer": {"a": "pca"}}, "reducer"),
        ({"reducer": {}}, "at least one name"),
        ({"reducer": {"a": PCA}, "dimensions": None}, "requires dimensions"),
        ({"size_selection": "best"}, "size_selection"),
        ({"checkpoint": "no/such/directory/file"}, "directory that exists"),
    ],
)
def test_search_rejects_invalid_arguments(overrides, message):
    with pytest.raises(sq.ContractError, match=message):
        run_search(**overrides)


def test_plots_mark_selected_size_and_do_not_parse_names_as_mathtext():
    name, figure = r"$\broken{$", Figure()
    result = run_search(
        {name: pd.DataFrame(POINTS), "noisy": CANDIDATES["noisy"]}, labels=TRUTH.astype(str)
    )
    curves = result.plot_curves(ax=figure.add_subplot(121))
    heatmap = result.plot_heatmap(ax=figure.add_subplot(122))
    figure.draw_without_rendering()
    assert curves.get_title().startswith(name)
    assert curves.lines[-1].get_xdata()[0] == result.best["min_cluster_size"]
    assert_allclose(
        np.sort(heatmap.images[0].get_array(), None), np.sort(result.leaderboard.outer_score)
    )


@pytest.mark.parametrize("method", ["plot_curves", "plot_heatmap"])
def test_plots_escape_control_characters_in_svg(method):
    result, figure, file = run_search({"a\x1bb": POINTS}, dimensions=None), Figure(), io.BytesIO()
    getattr(result, method)(ax=figure.add_subplot())
    figure.savefig(file, format="svg")
    assert ElementTree.fromstring(file.getvalue()).tag.endswith("svg")
    assert rb"a\x1bb" in file.getvalue()
