"""Tables with many columns, which use separate kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scorequant_jax as sq
from scorequant_jax._kernels import linalg

N_COLUMNS = 27


@pytest.fixture
def wide_scores():
    return np.random.default_rng(0).normal(size=(400, N_COLUMNS))


@pytest.mark.parametrize(("n_distinct", "n_bins"), [(100, 299), (6, 16)])
def test_prediction_breaks_ties_by_lowest_bin_index(wide_scores, dtype, n_distinct, n_bins):
    slopes = np.random.default_rng(1).integers(-9, 9, (n_distinct, N_COLUMNS))
    slopes = np.tile(slopes, (3, 1))[:n_bins]
    rows, offsets = np.round(3 * wide_scores), -(slopes**2).sum(1) // 8
    quantizer = sq.Quantizer(*(array.astype(dtype) for array in (rows[0], slopes, offsets)))
    expected = ((rows - rows[0]) @ slopes.T + offsets).argmax(1)
    assert_array_equal(quantizer.predict_scores(rows.astype(dtype)), expected)
    rows[7, 20] = np.nan
    assert_array_equal(
        quantizer._predict_labels(jnp.float32(rows)), np.where(np.arange(400) == 7, -1, expected)
    )


@pytest.mark.parametrize("n_bins", [16, 17])
def test_only_non_finite_rows_get_out_of_range_labels(wide_scores, n_bins):
    rows, slopes = np.float32(wide_scores), np.float32(wide_scores[:n_bins])
    slopes[:, 3] = 0
    rows[1, 3], rows[2, 4], rows[3, 5], rows[4] = np.inf, -np.inf, np.inf, 3e38
    labels = sq.Quantizer(rows[0], slopes, slopes[:, 0])._predict_labels(rows)
    assert_array_equal(np.flatnonzero((labels < 0) | (labels >= n_bins)), [1, 2, 3])


@pytest.mark.parametrize("interest", [None, (0, 1)])
def test_best_gain_matches_brute_force(wide_scores, interest):
    scores, labels = wide_scores[:70], np.arange(70) % 32
    criterion = interest and sq.ProfiledDOptimality(interest)
    report = sq.exchange_stability_report(scores, labels, criterion=criterion)
    assert_allclose(report.best_gain, oracle.best_gain(scores, labels, 32, None, interest), 1e-7)


def test_kmeans_retention_is_unchanged_on_nearly_collinear_float32(wide_scores):
    def evaluate_kmeans(scores):
        sample = sq.ScoreSample(np.float32(scores))
        labels = sq.fit_quantizer(sample, n_bins=6, criterion=sq.NormalizedTrace()).labels
        rows, _ = oracle.whitened(sample.scores)
        means = np.array([rows[labels == bin_index].mean(0) for bin_index in range(6)])
        nearest = ((rows[:, None] - means[None]) ** 2).sum(2).argmin(1)
        return np.trace(oracle.binned(rows, labels)), (nearest == labels).mean()

    information_trace, nearest_fraction = evaluate_kmeans(wide_scores)
    collinear = np.c_[wide_scores[:, :-1], wide_scores[:, 0] + 1e-4 * wide_scores[:, -1]]
    assert nearest_fraction == 1
    assert_allclose(evaluate_kmeans(collinear), (information_trace, 1), rtol=0.01)


@pytest.mark.parametrize("has_dependent_column", [False, True])
def test_wide_basis_and_its_derivative_match_elimination(wide_scores, has_dependent_column, x64):
    if has_dependent_column:
        wide_scores[:, 5] = wide_scores[:, 1] - wide_scores[:, 3]
    noise, tangent = np.full(N_COLUMNS, 1e-9), np.roll(wide_scores, 1, 0)

    def orthogonalize_gram(rows):
        return linalg.orthogonalize_gram(rows.T @ rows, noise)

    actual, expected = (
        jax.jit(partial(jax.jvp, function))((wide_scores,), (tangent,))
        for function in (orthogonalize_gram, partial(linalg.orthogonalize_factor, noise=noise))
    )
    assert actual[0].kept.sum() == N_COLUMNS - has_dependent_column
    jax.tree.map(partial(assert_allclose, atol=1e-9), actual, expected)
    if not has_dependent_column:
        factor = np.linalg.qr(wide_scores, "r")
        assert_allclose(actual[0].pivots, np.diag(factor) ** 2)
