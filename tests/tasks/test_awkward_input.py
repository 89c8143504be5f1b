"""Ill-scaled, degenerate and invalid input gives a correct result or a specific error."""

import warnings

import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scorequant_jax as sq

SOLVERS = {
    "exchange": (sq.DExchangeConfig(), None),
    "lloyd": (sq.MahalanobisLloydConfig(), None),
    "kmeans": (sq.KMeansConfig(), sq.NormalizedTrace()),
    "soft": (sq.SoftVoronoiConfig(), sq.DOptimality()),
    "scalar": (sq.ScalarDPConfig(), sq.DOptimality()),
}
parametrize_all_solvers = pytest.mark.parametrize("fit", SOLVERS, indirect=True)


@pytest.fixture(params=[name for name in SOLVERS if name != "scalar"])
def fit(request, dtype):
    """Fit in `dtype`, and check the retention in float64 and the predicted training labels."""
    config, criterion = SOLVERS[request.param]

    def fit_and_check(scores, weights=None, n_bins=6, independent_columns=slice(None)):
        scores = np.asarray(scores, dtype).reshape(len(scores), -1)
        weights = np.asarray(np.ones(len(scores)) if weights is None else weights, dtype)
        if criterion is None:
            result = sq.optimize_partition(scores, n_bins=n_bins, weights=weights, config=config)
            assert result.exchange_stable is True
        else:
            sample = sq.ScoreSample(scores, weights)
            result = sq.fit_quantizer(sample, n_bins=n_bins, criterion=criterion, config=config)
        has_weight = weights > 0
        scores, labels = scores[has_weight], result.labels[has_weight]
        expected = oracle.retention(scores[:, independent_columns], labels, weights[has_weight])
        assert result.objective.dtype == dtype
        assert_allclose(get_retention(result), expected, atol=2e-5 if dtype == np.float32 else 1e-7)
        assert get_retention(result) <= 1
        assert_array_equal(get_quantizer(result).predict_scores(scores), labels)
        return result

    return fit_and_check


def get_quantizer(result):
    return result.quantizer if hasattr(result, "quantizer") else result.compile_quantizer()


def get_retention(result):
    return result.train_report.geometric_mean_retention


@pytest.mark.parametrize("scales", [(300, 1, 1), (1e5, 1, 1), (1e-8, 1, 1e8), 1e20, 1e-20])
def test_labels_are_invariant_to_column_scale(fit, base, scales):
    result = fit(base * np.array(scales))
    assert_array_equal(result.labels, fit(base).labels)
    assert 0.605 < get_retention(result) < 0.62


@pytest.mark.parametrize("scale", [1e30, 1e-30])
def test_labels_are_invariant_to_weight_scale(fit, base, scale):
    assert_array_equal(fit(base, np.full(400, scale)).labels, fit(base).labels)


def test_offset_column_keeps_full_rank(fit, base, dtype):
    base[:, 0] += 1e3 if dtype == np.float32 else 1e6
    result = fit(base)
    assert result.train_report.effective_rank == 3
    assert get_retention(result) == pytest.approx(0.83, abs=0.01)


def test_outlier_row_gives_expected_retention(fit, base, dtype):
    base[0] = 1e4 if dtype == np.float32 else 1e8
    assert get_retention(fit(base)) == pytest.approx(0.81, abs=0.01)


def test_outlier_weight_gives_expected_retention(fit, base):
    assert get_retention(fit(base, np.r_[1e8, np.ones(399)])) == pytest.approx(0.82, abs=0.01)


def test_nearly_collinear_column_preserves_retention(fit, base):
    expected = get_retention(fit(base))
    base[:, 2] = base[:, 0] + 1e-3 * base[:, 2]
    assert get_retention(fit(base)) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("kind", ["outlier", "offset"])
def test_ill_conditioned_float32_scores_raise(base, kind):
    scores = np.r_[np.full((1, 3), 1e9), base] if kind == "outlier" else base + 4e5
    with pytest.raises(sq.RefusalError, match="float64"):
        sq.optimize_partition(scores.astype("f4"), n_bins=6, weights=np.ones(len(scores)))


@pytest.mark.parametrize("seed", range(4))
def test_skewed_weights_and_heavy_tails_match_oracle(fit, base, seed):
    rng = np.random.default_rng(seed)
    fit(base, np.exp(4 * rng.normal(size=400)))
    for scores in (rng.standard_cauchy((400, 3)), rng.standard_t(3, (400, 3)), np.exp(4 * base)):
        assert get_retention(fit(scores)) > 0.5


def test_prediction_far_from_data_matches_affine_argmax(fit, base, dtype):
    quantizer = get_quantizer(fit(base))
    expected = np.argmax(base * 1e7 @ quantizer.slopes.T.astype("f8") + quantizer.intercepts, 1)
    assert_array_equal(quantizer.predict_scores((base * 1e7).astype(dtype)), expected)


@pytest.mark.parametrize(
    ("coefficients", "note"), [((0, 0), "equals 0"), ((2, -1), "+2 * column 0 -1 * column 1")]
)
def test_dependent_column_is_dropped_and_reported(fit, base, coefficients, note):
    base[:, 2] = base[:, :2] @ coefficients
    report = fit(base, independent_columns=slice(2)).train_report
    assert report.effective_rank == len(report.retained_eigenvalues) == 2
    assert report.geometric_mean_retention > 0.74
    assert "column 2 was dropped" in report.notes[0]
    assert note in report.notes[0]
    assert_array_equal(np.isinf(report.standard_errors), [any(coefficients)] * 2 + [True])


def test_constant_columns_add_one_to_rank(fit, base):
    base[:, 1] = 1
    assert fit(base).train_report.effective_rank == 3
    base[:, 2] = 0.3
    assert fit(base, independent_columns=slice(2)).train_report.effective_rank == 2


def test_row_order_and_duplication_preserve_retention(fit, base):
    rng = np.random.default_rng(1)
    expected, counts = get_retention(fit(base)), rng.integers(1, 4, 400)
    for scores in (rng.permutation(base), base[np.argsort(base[:, 0])], np.tile(base, (3, 1))):
        assert get_retention(fit(scores)) == pytest.approx(expected, abs=3e-3)
    repeated, weighted = fit(np.repeat(base, counts, 0)), fit(base, counts)
    assert get_retention(repeated) == pytest.approx(get_retention(weighted), abs=3e-3)


def test_zero_weight_rows_are_ignored(fit, base):
    indices, rows = [0, 17, 17, 400], [[1e12] * 3, [np.nan] * 3, base[5], [1e37, 0, -np.inf]]
    padded = np.insert(base, indices, rows, axis=0)
    weights = np.insert(np.ones(400), indices, 0)
    result, expected = fit(padded, weights), fit(base)
    assert_array_equal(result.labels[weights > 0], expected.labels)
    assert result.labels[weights == 0].tolist()[1:] == [-1, expected.labels[5], -1]
    assert result.labels[0] >= 0
    assert_array_equal(result.train_report.bin_counts, expected.train_report.bin_counts)


@pytest.mark.parametrize(
    ("scores", "weights", "labels", "retention"),
    [
        ([-40, 1, 2, 3, 4, 5], None, [0, 1, 1, 1, 1, 1], 0.993958),
        ([-1, 0, 0, 0, 0, 7], None, [0, 1, 1, 1, 1, 2], 1),
        ([-3, -3, -1, -1, 500, 500], [1e6] * 4 + [1e-9] * 2, [0, 0, 1, 1, 1, 1], 1),
    ],
)
@parametrize_all_solvers
def test_one_column_gives_optimal_labels(fit, scores, weights, labels, retention):
    result = fit(scores, weights, n_bins=max(labels) + 1)
    assert result.labels.tolist() == labels
    assert get_retention(result) == pytest.approx(retention, abs=1e-6)


@parametrize_all_solvers
def test_one_bin_reports_noise(fit):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = fit([-9, -8, 1, 2, 3, 4], n_bins=1)
    assert get_retention(result) == pytest.approx(0.046667, abs=1e-6)
    assert "noise" in result.train_report.notes[0]
    emitted = [warning for warning in caught if warning.category is sq.ScoreQuantWarning]
    assert len(emitted) == isinstance(result.criterion, sq.DOptimality)


def test_one_column_labels_are_monotonic_and_offset_invariant(base):
    column = base[:, 0]
    result = sq.optimize_partition(column, n_bins=3, weights=np.ones(400))
    assert (np.diff(result.labels[np.argsort(column)]) >= 0).all()
    assert_array_equal(result.compile_quantizer().predict_scores(column), result.labels)
    shifted = sq.optimize_partition(column + 1e8, n_bins=3, weights=np.ones(400))
    assert_array_equal(shifted.labels, result.labels)


@pytest.mark.parametrize("fit", ["exchange", "kmeans", "soft"], indirect=True)
def test_one_bin_per_row_retains_all_information(fit, base):
    result = fit(base, n_bins=400)
    assert sorted(result.labels) == list(range(400))
    assert get_retention(result) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("fit", ["scalar"], indirect=True)
def test_scalar_dp_is_optimal_on_ill_scaled_columns(fit, base, dtype):
    column, rng = base[:, 0], np.random.default_rng(3)
    expected, counts = fit(column, n_bins=3), rng.integers(1, 4, 400)
    for scores, weights in [
        (column * 1e20, None),
        (column * 1e-20, np.full(400, 1e30)),
        (np.r_[column, np.nan, 1e12], np.r_[np.full(400, 1e-30), 0, 0]),
    ]:
        assert_array_equal(fit(scores, weights, 3).labels[:400], expected.labels)
    repeated, weighted = fit(np.repeat(column, counts), None, 3), fit(column, counts, 3)
    assert_allclose(get_retention(repeated), get_retention(weighted), 1e-6)
    for scores, weights in [
        (rng.standard_cauchy(400), np.ones(400)),
        (np.r_[1e4, column[1:]], np.ones(400)),
        (column, np.exp(4 * rng.normal(size=400))),
        (column, np.r_[1e8, np.ones(399)]),
    ]:
        optimum = oracle.best_intervals(scores, weights, 3)
        actual = oracle.retention(scores[:, None], fit(scores, weights, 3).labels, weights)
        assert actual == pytest.approx(optimum, abs=1e-8 if dtype == np.float32 else 1e-13)
    with pytest.raises(sq.ContractError, match=r"scores\[1, 0\]"):
        fit([0, np.nan, 1, 2], n_bins=3)


def test_too_few_bins_raises_or_warns(base, dtype):
    for scores, n_bins, min_bins in [(base, 2, 3), (base - base.mean(0), 3, 4)]:
        with pytest.raises(sq.RefusalError, match=f"at least {min_bins} bins"):
            sq.optimize_partition(scores.astype(dtype), n_bins=n_bins)
    with pytest.warns(sq.ScoreQuantWarning, match="last direction is noise"):
        report = sq.optimize_partition(base.astype(dtype), n_bins=3).train_report
    assert "noise" in report.notes[0]
    assert not sq.optimize_partition((base + 1).astype(dtype), n_bins=3).train_report.notes


def test_invalid_values_raise_with_index(fit, base):
    quantizer, nan_scores = get_quantizer(fit(base)), base.copy()
    nan_scores[37, 2] = nan_scores[250, 0] = np.nan
    for call in (fit, quantizer.predict_scores, quantizer.evaluate_scores, sq.fisher_information):
        with pytest.raises(sq.ContractError, match=r"scores\[37, 2\]"):
            call(nan_scores)
    with pytest.raises(sq.ContractError, match=r"weights\[9\] is not finite"):
        fit(base, np.where(np.arange(400) == 9, np.inf, 1))
    for scores, weights, message in [
        (base, np.zeros(400), "0 rows"),
        (base * 0, None, "rank 0"),
        (np.tile(base[:5], (80, 1)), None, "only 5 distinct rows"),
        (base[:4], None, "only 4 distinct rows"),
    ]:
        with pytest.raises(sq.ContractError, match=message):
            fit(scores, weights)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"n_bins": 6.0}, "n_bins"),
        ({"n_bins": True}, "n_bins"),
        ({"n_bins": 0}, "n_bins"),
        ({"n_bins": 10**6}, "8,192"),
        ({"scores": np.zeros((0, 3))}, "0 rows"),
        ({"scores": np.zeros((3, 4000))}, "4000 columns"),
        ({"scores": np.zeros((4, 4, 4))}, "shape"),
        ({"scores": [[1, 2], [3]]}, "rectangular"),
        ({"scores": [["a"], ["b"]]}, "real numbers"),
        ({"scores": np.ones((9, 2), complex)}, "real numbers"),
        ({"scores": pd.DataFrame({"a": [1.0], "tag": ["x"]})}, "'tag' is not numeric"),
        ({"scores": pd.DataFrame([[1, 2]], columns=["a", "a"])}, "'a' is repeated"),
        (
            {"scores": pd.DataFrame({"a": 1, "b": 2, "c": pd.array([1, None, 3, 4, 5, 6])})},
            r"scores\[1, 'c'\]",
        ),
        ({"weights": np.ones(3)}, "400 rows"),
        ({"initial_labels": np.full(400, 6)}, "outside the 6 bins"),
        ({"criterion": sq.ProfiledDOptimality((3,))}, "out of range"),
        ({"criterion": sq.ProfiledDOptimality("mass")}, "no names"),
        ({"key": 3}, "JAX key"),
    ],
)
def test_invalid_arguments_raise(base, overrides, message):
    with pytest.raises(sq.ContractError, match=message):
        sq.optimize_partition(**({"scores": base, "n_bins": 6} | overrides))


@pytest.mark.parametrize(
    "options", [{"seed": -1}, {"solver_restarts": 0}, {"max_iter": 1.5}, {"gain_tolerance": np.nan}]
)
def test_invalid_config_options_raise(options):
    with pytest.raises(sq.ContractError, match=next(iter(options))):
        sq.DExchangeConfig(**options)


def test_unidentified_parameter_of_interest_raises(base):
    base[:, 1] = base[:, 2]
    with pytest.raises(sq.RefusalError, match="column 1 is of interest"):
        sq.optimize_partition(base, n_bins=6, criterion=sq.ProfiledDOptimality((1,)))


@pytest.mark.parametrize(
    ("convert", "expected_dtype"),
    [
        (np.ndarray.tolist, np.float64),
        (lambda table: np.round(table * 100).astype(int), np.float64),
        (lambda table: table.astype(np.float16), np.float32),
        (lambda table: jnp.asarray(table, jnp.bfloat16), np.float32),
        (jnp.asarray, np.float32),
        (pd.DataFrame, np.float64),
    ],
)
def test_input_types_are_promoted_to_float(base, convert, expected_dtype):
    result = sq.optimize_partition(convert(base), n_bins=np.int64(6))
    assert result.objective.dtype == expected_dtype
    assert oracle.retention(base, result.labels) > 0.6
