"""Structured arrays, dicts of arrays and Awkward record arrays, which are matched by name."""

import awkward as ak
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs

import scorequant_jax as sq

CONVERTERS = {
    "structured": lambda frame: frame.to_records(index=False),
    "dict": lambda frame: {name: frame[name].to_numpy() for name in frame},
    "awkward": lambda frame: ak.zip({name: frame[name].to_numpy() for name in frame}),
}


@pytest.fixture(params=CONVERTERS)
def convert(request):
    return CONVERTERS[request.param]


@pytest.fixture
def frame(base):
    return pd.DataFrame(base, columns=["b", "c", "a"])


@pytest.fixture
def result(frame):
    return sq.fit_quantizer(sq.ScoreSample(frame), n_bins=6)


def test_fit_and_prediction_match_dataframe(frame, result, convert):
    fitted = sq.fit_quantizer(sq.ScoreSample(convert(frame)), n_bins=6)
    assert fitted.quantizer.parameter_names == ("b", "c", "a")
    assert_array_equal(fitted.labels, result.labels)
    shuffled = convert(frame[["a", "c", "b"]].assign(other=np.nan))
    assert_array_equal(result.predict_scores(shuffled), result.labels)
    report = result.quantizer.evaluate_scores(shuffled)
    assert_allclose(report.fisher_binned, result.train_report.fisher_binned)
    assert_array_equal(sq.ScoreQuantizer(6).fit(convert(frame)).predict(frame), result.labels)
    with pytest.raises(sq.ContractError, match="'c' is missing"):
        result.predict_scores(convert(frame[["a", "b"]]))


def test_table_without_meaningful_names_is_taken_in_column_order(frame, convert):
    posteriors, priors = frame.abs().div(frame.abs().sum(axis=1), axis=0), [0.2, 0.3, 0.5]
    actual, expected = (
        sq.ratios_from_posteriors(x, priors) for x in (convert(posteriors), posteriors)
    )
    assert_array_equal(actual, expected)


def test_one_row_is_predicted(frame, result):
    for row in (
        dict(frame.iloc[7]),
        CONVERTERS["structured"](frame)[7],
        CONVERTERS["awkward"](frame)[7],
    ):
        assert result.predict_scores(row) == result.labels[7]


def test_stream_chunks_may_differ_in_order_and_width(frame, result, convert):
    frame = frame.astype("f4").astype("f8")
    parts = frame[:100].astype("f4"), frame[:0], frame[100:][["a", "b", "c"]]
    expected = result.quantizer.evaluate_scores(frame).fisher_binned
    for chunks in (list(map(convert, parts)), convert(frame)):
        assert_allclose(sq.ScoreStream(chunks).report(result.quantizer).fisher_binned, expected)


def test_dict_of_tracers_is_matched_by_name(frame, result):
    columns = {name: jnp.asarray(frame[name], jnp.float32) for name in frame}
    assert_array_equal(jax.jit(result.quantizer.predict_scores)(columns), result.labels)
    gradient = jax.grad(lambda table: jnp.trace(sq.fisher_information(table)))(columns)
    assert_allclose(gradient["c"], 2 * columns["c"], rtol=1e-4, atol=1e-5)


def test_provider_receives_observations_by_name(frame, convert):
    expected = frame[["a"]] - 0.5
    providers = (
        sq.ScoreFunction(lambda x: {"mean": x["a"] - 0.5}),
        sq.AutodiffScore(lambda p, x: -((x["a"] - p["mean"]) ** 2) / 2, {"mean": 0.5}),
    )
    for provider in providers:
        sample = sq.ObservationSample(convert(frame))._to_sample(provider)
        assert sample.parameter_names == ("mean",)
        assert_allclose(sample.scores, expected, rtol=1e-12)


def test_clustering_search_matches_columns_by_name(convert):
    frame = pd.DataFrame(
        make_blobs(120, centers=[[0, 20], [20, 0]], random_state=0)[0], columns=[*"xy"]
    )
    result = sq.selection.search_clusterings({"x": convert(frame)}, min_cluster_sizes=[20])
    assert result.labels.max() == 1
    assert_array_equal(result.predict_clusters(convert(frame[["y", "x"]])), result.labels)


def test_invalid_column_is_named_only_if_selected():
    jets = ak.Array([{"a": 1.0, "pt": [1.0], "b": None}, {"a": 2.0, "pt": [], "b": 3}])
    assert_array_equal(
        sq.ScoreSample(jets, parameter_names=["b", "a"]).scores, [[np.nan, 1], [3, 2]]
    )
    for table, message in [
        (jets, "'pt' is jagged"),
        (np.zeros(2, [("a", float), ("p", float, 3)]), "'p' is jagged or nested"),
        ({"a": [1.0, 2.0], "pt": [[1.0], []]}, "column 'pt' must be a rectangular array"),
        ({"a": [1.0, 2.0], "name": ["x", "y"]}, "column 'name' must be real numbers"),
        ({"a": [1.0, 2.0], "b": [1.0]}, "same length; got {'a': 2, 'b': 1}"),
        ({"a": pd.Series([1.0, 2.0]), "b": pd.Series([1.0, 2.0])[::-1]}, "'b' has another index"),
        ({"a": {"x": [1.0]}}, "'a' is jagged or nested"),
        ({}, "no columns"),
    ]:
        with pytest.raises(sq.ContractError, match=message):
            sq.ScoreSample(table)
