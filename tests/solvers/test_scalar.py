"""The scalar dynamic program, against exhaustive search and published Lloyd-Max values."""

import itertools

import numpy as np
import oracle
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from tasks.test_fit_quantizer import fit_scores

import scorequant_jax as sq

# Minimum mean squared error of a standard normal by n_bins, from Max (1960).
LLOYD_MAX_DISTORTION = {2: 0.363380, 4: 0.117482, 8: 0.034548, 16: 0.009501, 32: 0.002505}


@given(seed=st.integers(0, 2**32 - 1))
def test_scalar_dp_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    values = np.sort(rng.standard_t(2, 14) + rng.normal())
    scores = rng.permutation(np.r_[values, rng.choice(values, 20)])
    weights = np.exp(2 * rng.normal(size=34))
    expected = max(
        oracle.objective(scores, np.digitize(scores, cuts), weights)
        for cuts in itertools.combinations(values[1:], 3)
    )
    result = fit_scores(scores, weights, 4, "scalar")
    assert_allclose(result.objective, expected, atol=1e-10)
    assert_allclose(result.trace.objective, [expected], atol=1e-10)
    assert_array_equal(np.digitize(scores, result.quantizer.cut_points), result.labels)


def make_scalar_table(seed):
    rng = np.random.default_rng(seed)
    scores = [
        rng.normal(size=1500),
        rng.standard_cauchy(1500),
        rng.poisson(40, 1500) - 30.0,
        np.arange(1500.0),
        rng.normal(size=1500) + 8 * rng.integers(3, size=1500),
        np.exp(3 * rng.normal(size=1500)),
    ][seed]
    return scores, np.exp(seed % 3 * rng.normal(size=1500))


@pytest.mark.parametrize("seed", range(6))
def test_pruning_keeps_optimal_cuts(seed):
    scores, weights = make_scalar_table(seed)
    for n_bins in (4, 16):
        retention = fit_scores(
            scores, weights, n_bins, "scalar"
        ).train_report.geometric_mean_retention
        assert_allclose(retention, oracle.best_intervals(scores, weights, n_bins), rtol=1e-13)


@pytest.mark.parametrize("n_bins", [29, 35, 277], ids=["one sweep", "two levels", "three levels"])
@pytest.mark.usefixtures("retrace")
def test_cuts_are_exact_with_small_tiles_and_no_backpointer_budget(n_bins, monkeypatch):
    monkeypatch.setattr("scorequant_jax._kernels.cpu.CpuBackend.tile_size", 8)
    monkeypatch.setattr("scorequant_jax.solvers.scalar.backpointers._MAX_BYTES", 0)
    for scores, weights in map(make_scalar_table, range(6)):
        if len(np.unique(scores)) < n_bins:
            with pytest.raises(sq.ContractError, match="distinct"):
                fit_scores(scores, weights, n_bins, "scalar")
            continue
        retention = fit_scores(
            scores, weights, n_bins, "scalar"
        ).train_report.geometric_mean_retention
        assert_allclose(retention, oracle.best_intervals(scores, weights, n_bins), rtol=1e-13)


def test_scalar_dp_handles_extreme_scales_and_degenerate_tables(base, dtype):
    column = base[:, 0].astype(dtype)
    labels = fit_scores(column, n_bins=4, pair="scalar").labels
    assert_array_equal(fit_scores(column * 1e20, n_bins=4, pair="scalar").labels, labels)
    assert_array_equal(
        fit_scores(column.astype("f8") + 1e8, n_bins=4, pair="scalar").labels, labels
    )
    assert_array_equal(
        fit_scores(np.c_[column, 2 * column, 0 * column], n_bins=4, pair="scalar").labels, labels
    )
    result = fit_scores(
        np.array([-3, -3, -1, -1, 5e8, 5e8], dtype), [1e6] * 4 + [1e-9] * 2, 2, "scalar"
    )
    assert result.labels.tolist() == [0, 0, 0, 0, 1, 1]
    with pytest.raises(sq.ContractError, match="rank 3"):
        fit_scores(base.astype(dtype), n_bins=4, pair="scalar")
    with pytest.raises(sq.ContractError, match="only 3 distinct"):
        fit_scores(np.array([-1, 0, 0, 0, 7], dtype), n_bins=4, pair="scalar")


def make_gaussian_source(n_axes, order):
    quadrature = sq.GaussLegendreConfig(order=order)
    return sq.IntegrationSource(
        [[-6, 6]] * n_axes, density=lambda x: np.exp(-(x**2).sum(1) / 2), quadrature=quadrature
    )


@pytest.mark.parametrize("n_bins", LLOYD_MAX_DISTORTION)
def test_scalar_quadrature_matches_lloyd_max(n_bins):
    result = sq.fit_quantizer(
        make_gaussian_source(1, 1500),
        n_bins=n_bins,
        provider=sq.ScoreFunction(lambda x: x),
        config=sq.ScalarDPConfig(),
    )
    assert 1 - result.train_report.arithmetic_mean_retention == pytest.approx(
        LLOYD_MAX_DISTORTION[n_bins], abs=1e-4
    )


@pytest.mark.parametrize("n_bins", [2, 32])
def test_scalar_large_sample_matches_lloyd_max(n_bins):
    sample = sq.ScoreSample(np.random.default_rng(0).normal(size=10**6))
    report = sq.fit_quantizer(sample, n_bins=n_bins, config=sq.ScalarDPConfig()).train_report
    assert_allclose(1 - report.arithmetic_mean_retention, LLOYD_MAX_DISTORTION[n_bins], rtol=4e-3)
