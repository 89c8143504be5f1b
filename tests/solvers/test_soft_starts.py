"""Soft fits on sentinels, heavy tails and cancelling weights."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import scorequant_jax as sq
from scorequant_jax._stats import outliers
from scorequant_jax.solvers.soft.intervals import _build_boundaries

IS_SIGNAL = np.arange(20_000) < 10_000
WEIGHTS = np.where(IS_SIGNAL, 50, 1000) / 10_000


def fit_search(routing, weights=WEIGHTS):
    """Return the yields of signal and background in 6 bins, their variances, and the error."""
    processes = np.where(IS_SIGNAL, "signal", "background")
    simulation = sq.Simulation(processes, weights, factors={"mu": "signal"})
    options = {"n_bins": 6, "criterion": simulation.criterion("mu")}
    templates = simulation.templates(sq.fit_quantizer(simulation.sample(routing), **options))
    signal, background = templates.yields
    return (
        signal,
        background,
        templates.variances.sum(0),
        (signal**2 / (signal + background)).sum() ** -0.5,
    )


@pytest.fixture(scope="module")
def discriminants():
    rng = np.random.default_rng(0)
    return *(rng.normal(size=(2, 20_000)) + 1.5 * IS_SIGNAL), rng


@pytest.mark.parametrize("sentinel", [-999, 999, -1e9])
def test_sentinel_does_not_hide_column(discriminants, sentinel):
    first, second, _ = discriminants
    routing = np.c_[first, np.where(np.arange(20_000) % 10 < 3, sentinel, second)]
    assert fit_search(routing)[3] < 0.27  # the first column alone gives 0.31


def test_column_that_varies_only_on_sentinel_rows_is_used(discriminants):
    first, is_other_category = discriminants[0], np.arange(20_000) % 10 < 4
    routing = np.c_[np.where(is_other_category, -999, first), np.where(is_other_category, first, 0)]
    assert fit_search(routing)[3] < 0.9 * fit_search(routing[:, 0])[3]


def test_extra_column_never_increases_error(discriminants):
    first, _, rng = discriminants
    alone = fit_search(first)[3]
    for columns in [
        (first, rng.standard_cauchy(20_000)),
        (rng.normal(size=20_000), np.exp(5 * first)),
        (np.where(np.arange(20_000) % 5000, first, 1e6), np.zeros(20_000)),
    ]:
        assert fit_search(np.column_stack(columns))[3] < 1.005 * alone


@pytest.mark.parametrize("seed", range(3))
def test_no_bin_yield_is_consistent_with_zero(discriminants, seed):
    weights = 1.48**IS_SIGNAL * WEIGHTS
    weights[np.random.default_rng(seed).choice(10_000, 60, replace=False)] = -0.4
    signal, background, variances, error = fit_search(discriminants[0], weights)
    assert (signal + background >= 3 * variances**0.5).all()
    assert (signal + background > 2 * error * np.abs(signal)).all()


@pytest.mark.parametrize("distribution", ["cauchy", "lognormal"])
def test_heavy_tails_meet_constraints_that_equal_weight_bins_meet(distribution):
    rng = np.random.default_rng(0)
    is_cauchy = distribution == "cauchy"
    scores = rng.standard_cauchy((1000, 3)) if is_cauchy else rng.lognormal(0, 2, (1000, 3))
    intervals = sq.information_report(scores, scores[:, 0].argsort().argsort() * 6 // 1000)
    for min_weight in (50, 160):
        constraints = sq.BinConstraints(min_weight=min_weight)
        result = sq.fit_quantizer(sq.ScoreSample(scores), n_bins=6, constraints=constraints)
        assert np.bincount(result.predict_scores(scores)).min() >= min_weight
        assert result.objective > intervals.objective


def test_heavy_tails_with_signed_weights_give_quantizer():
    rng = np.random.default_rng(0)
    weights = np.where(rng.random(1000) < 0.15, -1.0, 1.0)
    scores = rng.lognormal(0, 2, (1000, 3))
    result = sq.fit_quantizer(sq.ScoreSample(scores, weights), n_bins=6)
    assert np.bincount(result.labels, weights).min() > 0


@given(st.integers(0, 10**6))
def test_interval_boundaries_reproduce_cuts(seed):
    rng = np.random.default_rng(seed)
    direction, rows = rng.normal(size=2).astype(np.float32), rng.normal(size=(200, 2))
    cuts = np.sort(rng.normal(rng.normal(), size=5)).astype(np.float32)
    origin, slopes, offsets, _ = map(np.asarray, _build_boundaries(direction, jnp.float32(3), cuts))
    values = rows @ direction
    is_clear = np.abs(values[:, None] - cuts).min(1) > 1e-4
    labels = ((rows - origin) @ slopes.T + offsets).argmax(1)
    assert (labels == np.searchsorted(cuts, values))[is_clear].all()


@given(st.integers(0, 10**6))
def test_tail_quantiles_count_repeated_value_once(seed):
    rng = np.random.default_rng(seed)
    columns = np.where(rng.random((2, 301)) < 0.6, -999, rng.normal(size=(2, 301)))
    columns, masses = columns.astype(np.float32), (np.arange(301) > 20).astype(np.float32)
    quantiles = outliers.compute_tail_quantiles(columns, masses)
    for column, *actual in zip(columns, *quantiles, strict=True):
        values = np.unique(column[21:])
        ranks = (np.searchsorted(values, actual) + 1) / len(values)
        np.testing.assert_allclose(ranks, [0.1, 0.9], atol=1.01 / len(values))
    is_outlier = outliers.find_outliers(columns, quantiles, outliers.FAR_OUTLIER_WIDTHS)
    assert (np.asarray(is_outlier) == (columns == -999)).all()
