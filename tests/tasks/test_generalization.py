"""`estimate_retention()` against large held-out samples, and the summaries that lead with it."""

import pickle

import jax
import numpy as np
import oracle
import pytest
from tasks.test_fit_quantizer import fit_scores

import scorequant_jax as sq
from scorequant_jax.tasks import generalization

TABLES = {
    "small": lambda rng, n: (rng.normal(size=(n, 3)), None),
    "heavy-tailed": lambda rng, n: (rng.standard_t(5, size=(n, 3)), None),
    "weighted": lambda rng, n: (rng.normal(size=(n, 3)), rng.lognormal(sigma=0.7, size=n)),
}


def measure_new_events(result, scores, weights=None):
    interest = result.train_report.profiled and result.train_report.profiled.interest
    return oracle.retention(scores, result.predict_scores(scores), weights, interest)


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("pair", ["exchange", "lloyd", "kmeans", "scalar", "soft profiled"])
def test_estimate_matches_held_out_retention(pair, table, request):
    if (pair, table) == ("scalar", "heavy-tailed"):
        reason = "one outlier has a bin to itself, and its fold makes the estimate 0.06 too low"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    rng, n_columns = np.random.default_rng(0), 1 if pair == "scalar" else 3
    (scores, weights), (new_scores, new_weights) = (TABLES[table](rng, n) for n in (600, 200_000))
    result = fit_scores(scores[:, :n_columns], weights, pair=pair)
    expected = measure_new_events(result, new_scores[:, :n_columns], new_weights)
    assert result.estimate_retention() == pytest.approx(expected, abs=0.04)


def test_summary_of_overfitted_quantizer_leads_with_estimate():
    rng = np.random.default_rng(0)
    scores, new_scores = rng.normal(size=(300, 10)), rng.normal(size=(200_000, 10))
    result = sq.fit_quantizer(sq.ScoreSample(scores), n_bins=16)
    training = oracle.retention(scores, result.labels)
    scores[:] = 0  # the result has its own copy
    estimate = result.estimate_retention()
    assert estimate == pytest.approx(measure_new_events(result, new_scores), abs=0.04)
    assert result.train_report.geometric_mean_retention == pytest.approx(training)
    assert training > estimate + 0.08
    first, second = str(result).splitlines()[2:4]
    assert first.startswith("retention on new events") and first.endswith(f"{estimate:.3f}")
    assert second.startswith("training retention") and f"{training:.6f}" in second


def test_estimate_detects_infinite_variance():
    rng = np.random.default_rng(0)
    scores, new_scores = rng.standard_t(2, size=(1000, 3)), rng.standard_t(2, size=(200_000, 3))
    result = sq.fit_quantizer(sq.ScoreSample(scores), n_bins=6, criterion=sq.ProfiledDOptimality(0))
    assert result.train_report.profiled.geometric_mean_retention > 0.9
    assert measure_new_events(result, new_scores) < 0.6 and result.estimate_retention() < 0.6


def test_repeated_rows_do_not_raise_estimate(base):
    estimate = fit_scores(base[:100]).estimate_retention()
    repeated = fit_scores(np.tile(base[:100], (8, 1)))
    assert repeated.estimate_retention() == pytest.approx(estimate, abs=0.04)
    assert repeated.estimate_retention() < repeated.train_report.geometric_mean_retention - 0.04


def test_many_copies_do_not_count_as_large_table(base):
    result = fit_scores(np.repeat(base[:90], 75, axis=0))
    assert result.estimate_retention() < result.train_report.geometric_mean_retention - 0.04


def test_one_row_per_bin_gives_no_estimate():
    for seed in range(8):
        result = fit_scores(np.random.default_rng(seed).normal(size=(6, 3)))
        with pytest.raises(sq.RefusalError, match="cannot be estimated"):
            result.estimate_retention()


def test_estimate_is_refused_after_rows_or_code_change(base, monkeypatch):
    class Scaled(sq.DOptimality):
        def measure(self, information):
            return factor * super().measure(information)

    monkeypatch.setattr(generalization, "_MAX_AUTOMATIC_ROWS", 100)  # so that nothing is copied
    factor, scores = 1.0, base.copy()
    results = fit_scores(scores), fit_scores(base, criterion=Scaled())
    factor, scores[:, 0] = 2.0, 0
    for result in results:
        with pytest.raises(sq.RefusalError, match="have changed"):
            result.estimate_retention()


def test_estimate_scales_prior_and_constraints_to_folds(base):
    criterion, constraints = sq.DOptimality(prior={1: 0.05}), sq.BinConstraints(min_weight=64)
    options = {"n_bins": 6, "criterion": criterion, "constraints": constraints}
    result = sq.fit_quantizer(sq.ScoreSample(base), **options)
    new_scores = np.random.default_rng(1).normal(size=(200_000, 3))
    weights, prior = np.full(200_000, 400 / 200_000), np.diag([0, 400, 0])
    binned = oracle.binned(new_scores, result.predict_scores(new_scores), weights)
    expected = (np.linalg.det(binned + prior) / np.linalg.det(400 * np.eye(3) + prior)) ** (1 / 3)
    assert result.estimate_retention() == pytest.approx(expected, abs=0.04)


def test_large_fit_runs_no_refit(monkeypatch):
    monkeypatch.delattr(generalization, "run_fit")
    rng = np.random.default_rng(0)
    result = fit_scores(rng.normal(size=(7000, 3)))
    assert "training" not in str(result)
    expected = measure_new_events(result, rng.normal(size=(200_000, 3)))
    assert result.estimate_retention() == pytest.approx(expected, abs=0.01)


def test_result_without_rows_refuses_estimate(base):
    result = fit_scores(base)
    structure = jax.tree.structure(jax.tree.map(np.asarray, result))
    assert str(result) and jax.tree.structure(result) == structure
    assert len(pickle.dumps(result)) < base.nbytes * 2
    for copy in (pickle.loads(pickle.dumps(result)), jax.tree.map(np.asarray, result)):
        assert "training retention" in str(copy) and "new events may retain less" in str(copy)
        with pytest.raises(sq.RefusalError, match="needs the training rows"):
            copy.estimate_retention()


def test_profiled_partition_reports_training_figures(base):
    result = sq.optimize_partition(base, n_bins=6, criterion=sq.ProfiledDOptimality(0))
    assert "training retention" in str(result) and "standard errors are training" in str(result)
