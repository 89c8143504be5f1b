"""Priors, routing scores, MC uncertainty, signed weights, constraints and standard errors."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
from hypothesis import given, strategies as st

import scorequant_jax as sq

PRIOR = np.array([[300.0, 50, 0], [50, 100, 0], [0, 0, 0]])
D_CONFIGS = [sq.DExchangeConfig(), sq.MahalanobisLloydConfig(), sq.ScalarDPConfig()]


def compute_binned_fisher(scores, labels, weights, mc=False):
    masks = [labels == label for label in np.unique(labels)]
    sums = np.array([weights[mask] @ scores[mask] for mask in masks])
    variances = [weights[mask].sum() + mc * (weights[mask] ** 2).sum() for mask in masks]
    return (sums.T / variances) @ sums


def draw_signed_weights(rng, n_rows):
    return rng.uniform(0.5, 1.5, n_rows) * np.where(rng.random(n_rows) < 0.2, -1, 1)


def simulate_events(seed, n_rows=1500, negative=False):
    """Simulate yields of 30 (signal) and 300 (background), and one noisy classifier output."""
    rng = np.random.default_rng(seed)
    is_signal = np.arange(n_rows) < n_rows // 2
    factors = draw_signed_weights(rng, n_rows) / 0.6 if negative else 1
    weights = np.where(is_signal, 60, 600) / n_rows * factors
    output = 1 / (1 + np.exp(-3 * (rng.normal(size=n_rows) + 2 * is_signal - 1)))
    processes = np.where(is_signal, "signal", "background")
    options = {"factors": {"mu": "signal"}, "rates": {"norm": {"background": 0.1}}}
    return sq.Simulation(processes, weights, **options), output


@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_report_matches_formulas(seed, mc, negative):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(900, 3)) @ (np.eye(3) + 0.3 * rng.normal(size=(3, 3))) + 0.2
    labels = (scores[:, 0] > 0) + 2 * (scores[:, 1] > scores[:, 2])
    weights = draw_signed_weights(rng, 900) if negative else rng.uniform(0.5, 1.5, 900)
    criterion = sq.ProfiledDOptimality("b", prior=PRIOR, mc_uncertainty=mc)
    frame = pd.DataFrame(scores, columns=list("abc"))
    report = sq.information_report(frame, labels, weights, n_bins=4, criterion=criterion)

    binned = compute_binned_fisher(scores, labels, weights, mc)
    full = (scores.T * weights) @ scores
    covariance = np.linalg.inv(binned + PRIOR)
    errors = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(report.fisher_binned, binned, atol=1e-7)
    np.testing.assert_allclose(report.fisher_unbinned, full, atol=1e-7)
    np.testing.assert_allclose(report.standard_errors, errors, rtol=1e-7)
    np.testing.assert_allclose(
        report.correlations, covariance / np.outer(errors, errors), atol=1e-7
    )
    assert report.standard_error("b") == report.standard_errors[1]
    assert report.correlation("a", "c") == report.correlations[0, 2]
    assert report.objective == pytest.approx(-np.log(covariance[1, 1]))
    expected = np.linalg.inv(full + PRIOR)[1, 1] / covariance[1, 1]
    assert report.profiled.geometric_mean_retention == pytest.approx(expected)


def test_named_prior_matches_matrix_prior(base):
    frame, labels = pd.DataFrame(base, columns=list("abc")), (base[:, 0] > 0).astype(int)
    matrix = np.diag([0, 4.0, 0.25])
    named_prior = pd.DataFrame(np.diag([0.25, 4]), index=["c", "b"], columns=["c", "b"])
    first, *others = (
        sq.information_report(frame, labels, criterion=sq.DOptimality(prior=prior)).standard_errors
        for prior in (matrix, {"c": 2, "b": 0.5}, {1: 0.5, 2: 2}, named_prior)
    )
    assert np.isfinite(first).all()
    np.testing.assert_allclose(others, [first] * 3)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({0: 0.0}, "positive sigma"),
        ({"mass": 1.0}, "no names"),
        (np.eye(2), "2 parameters"),
        (np.diag([1.0, -1, 1]), "semidefinite"),
        (np.triu(np.ones((3, 3))), "symmetric"),
        (np.diag([1.0, np.nan, 1]), "finite"),
    ],
)
def test_invalid_prior_raises(base, prior, message):
    with pytest.raises(sq.ContractError, match=message):
        sq.information_report(base, np.arange(400) % 2, criterion=sq.DOptimality(prior=prior))


def test_exchange_with_prior_finds_optimum_and_compiles():
    prior = PRIOR / 100 + 0.1 * np.eye(3)
    for seed in range(4):
        scores = np.random.default_rng(seed).normal(size=(9, 3))
        result = sq.optimize_partition(scores, n_bins=2, criterion=sq.DOptimality(prior=prior))
        best = max(
            np.linalg.slogdet(compute_binned_fisher(scores, labels, np.ones(9)) + prior)[1]
            for labels in map(np.array, itertools.product((0, 1), repeat=9))
        )
        assert result.objective == pytest.approx(best)
        assert result.objective_history[-1] == pytest.approx(best)
        assert (result.compile_quantizer().predict_scores(scores) == result.labels).all()


@pytest.mark.parametrize("criterion_class", [sq.NormalizedTrace, sq.AOptimality])
def test_strong_prior_allocates_bins_to_unconstrained_parameter(base, criterion_class):
    criterion = criterion_class(prior={1: 1e-3, 2: 1e-3})
    result = sq.fit_quantizer(sq.ScoreSample(base), n_bins=6, criterion=criterion)
    report = result.train_report
    assert report.fisher_binned[0, 0] > 0.93 * report.fisher_unbinned[0, 0]
    expected = criterion.value(report.fisher_binned, report.fisher_unbinned)
    assert result.objective == pytest.approx(expected)
    assert result.trace.objective[-1] == pytest.approx(expected, abs=0.01)


def test_efficient_score_bound_includes_prior(base):
    scores = base @ np.array([[1, 0.5, 0.2], [0, 1, 0], [0, 0.3, 1]])
    bound = sq.efficient_score_bound(scores, interest=0, n_bins=6, prior=PRIOR)
    direction = np.linalg.inv(scores.T @ scores + PRIOR)[0]
    direction /= direction[0]
    efficient = scores @ direction
    scalar = sq.fit_quantizer(sq.ScoreSample(efficient), n_bins=6, config=sq.ScalarDPConfig())
    assert np.exp(bound.upper_bound) == pytest.approx(
        np.exp(scalar.objective) + direction @ PRIOR @ direction
    )
    criterion = sq.ProfiledDOptimality(0, prior=PRIOR)
    assert -1e-9 < bound.gap_to(sq.optimize_partition(scores, n_bins=6, criterion=criterion)) < 0.01


def test_loss_includes_prior_and_mc_uncertainty(base):
    labels, weights = np.arange(400) % 5, np.linspace(0.5, 2, 400)
    criterion = sq.DOptimality(prior=PRIOR, mc_uncertainty=True)
    loss = sq.nn.information_loss(base, np.eye(5)[labels], weights, criterion=criterion)
    binned = compute_binned_fisher(base, labels, weights, mc=True)
    assert -loss == pytest.approx(np.linalg.slogdet(binned + PRIOR)[1])


def test_routed_quantizer_is_near_optimal_on_validation_events():
    simulation, output = simulate_events(0, 20_000)
    held_out, held_out_output = simulate_events(1, 200_000)
    criterion = simulation.criterion("mu")
    result = sq.fit_quantizer(
        simulation.sample(output),
        n_bins=4,
        criterion=criterion,
        validation=held_out.sample(held_out_output),
    )
    cuts = result.quantizer.cut_points
    assert (np.searchsorted(cuts, output) == result.labels).all()
    assert (result.predict_scores(output) == result.labels).all()

    fine_cuts = np.quantile(held_out_output, np.linspace(0, 1, 25)[1:-1])
    yields = held_out.templates(np.searchsorted(fine_cuts, held_out_output)).yields

    def compute_mu_error(edges):
        signal, background = np.add.reduceat(yields, [0, *edges], axis=1)
        slopes = np.array([signal, 0.1 * background])
        information = slopes / (signal + background) @ slopes.T + np.diag([0, 1])
        return np.linalg.inv(information)[0, 0] ** 0.5

    best = min(map(compute_mu_error, itertools.combinations(range(1, 24), 3)))
    assert result.validation_report.standard_error("mu") < 1.01 * best
    report = result.evaluate_scores(
        held_out.scores, held_out.weights, routing_scores=held_out_output
    )
    assert report.standard_error("mu") == pytest.approx(result.validation_report.standard_errors[0])
    with pytest.raises(sq.ContractError, match="routing_scores"):
        result.evaluate_scores(held_out.scores, held_out.weights)


def test_small_simulation_has_background_in_every_bin():
    held_out, held_out_output = simulate_events(9, 200_000)
    for simulation, output in map(simulate_events, range(4)):
        result = sq.fit_quantizer(
            simulation.sample(output),
            n_bins=16,
            criterion=simulation.criterion("mu"),
            validation=held_out.sample(held_out_output),
        )
        assert simulation.templates(result.labels).yields[1].min() > 0
        validation_error = result.validation_report.standard_errors[0]
        assert result.train_report.standard_errors[0] == pytest.approx(validation_error, rel=0.15)


@pytest.mark.parametrize("width", [1, 2])
def test_separating_classifier_has_background_in_every_bin_at_any_scale(width):
    rng, is_signal = np.random.default_rng(0), np.arange(1500) < 750
    processes, weights = np.where(is_signal, "s", "b"), np.where(is_signal, 0.05, 100)
    simulation = sq.Simulation(processes, weights, factors={"mu": {"s"}}, rates={"n": {"b": 0.1}})
    logit = 5 * (rng.normal(size=(1500, width)) + 4 * is_signal[:, None]) - 10
    peak_background = []
    for output in map(np.float32, [logit, np.exp(logit)] if width == 1 else [logit]):
        sample = simulation.sample(output)
        result = sq.fit_quantizer(sample, n_bins=4, criterion=simulation.criterion("mu"))
        signal, background = simulation.templates(result.labels).yields / [[0.05], [100]]
        assert background.min() > 0 and signal.max() > 700
        peak_background.append(background[signal.argmax()])
        if width == 1:
            assert (np.digitize(output[:, 0], result.quantizer.cut_points) == result.labels).all()
    assert max(peak_background) <= min(min(peak_background) + 1, 12)  # of 750 events


def test_routing_scores_support_any_width_names_and_jit(base):
    rng = np.random.default_rng(1)
    routing = np.column_stack([base @ rng.normal(size=(3, 3)) + 7, rng.normal(size=400)])
    frame = pd.DataFrame(routing.astype(np.float32), columns=list("wxyz"))
    scores = base.astype(np.float32)
    result = sq.fit_quantizer(sq.ScoreSample(scores, routing_scores=frame), n_bins=6)
    assert result.train_report.geometric_mean_retention > 0.58
    assert (result.predict_scores(frame[list("zyxw")]) == result.labels).all()

    nan_routing = frame.to_numpy().copy()
    nan_routing[17, 2] = np.nan
    with pytest.raises(sq.ContractError, match=r"routing_scores\[17\]"):
        sq.fit_quantizer(sq.ScoreSample(scores, routing_scores=nan_routing), n_bins=6)
    with pytest.raises(sq.ContractError, match=r"routing_scores\[17\]"):
        result.evaluate_scores(scores, routing_scores=nan_routing)

    @jax.jit
    def fit(routing, min_weight):
        sample = sq.ScoreSample(scores, routing_scores=routing)
        constraints = sq.BinConstraints(min_weight=min_weight)
        return sq.fit_quantizer(sample, n_bins=6, constraints=constraints)

    assert fit(frame.to_numpy(), 62.0).train_report.bin_weights.min() >= 62
    assert fit(frame.to_numpy(), 67.0).status == sq.Status.UNMET_CONSTRAINTS
    assert fit(nan_routing, 62.0).status == sq.Status.BAD_ROUTING


def test_estimated_scores_give_nan_standard_errors(base):
    sample = sq.ScoreSample(base, provenance=sq.ScoreProvenance("estimated"))
    result = sq.fit_quantizer(sample, n_bins=6)
    for report in (result.train_report, result.evaluate_scores(base)):
        assert np.isnan(report.standard_errors).all() and np.isnan(report.correlations).all()
        assert "standard error" not in str(report) and "routing_scores" in str(report)
    assert np.isfinite(result.evaluate_scores(base, routing_scores=base).standard_errors).all()


@pytest.mark.parametrize("config", [*D_CONFIGS, sq.KMeansConfig()], ids=lambda c: type(c).__name__)
def test_hard_solver_errors_suggest_soft_voronoi_config(base, config):
    criterion_class = sq.NormalizedTrace if isinstance(config, sq.KMeansConfig) else sq.DOptimality
    defaults = {"source": sq.ScoreSample(base[:, 0]), "criterion": criterion_class()}
    for option in (
        {"source": sq.ScoreSample(base[:, 0], routing_scores=base)},
        {"criterion": criterion_class(mc_uncertainty=True)},
        {"constraints": sq.BinConstraints(min_weight=1)},
    ):
        with pytest.raises(sq.RefusalError, match="SoftVoronoiConfig"):
            sq.fit_quantizer(**defaults | option, n_bins=6, config=config)
    sample = sq.ScoreSample(base[:, 0], np.where(np.arange(400) == 5, -1, 1.0))
    with pytest.raises(sq.ContractError, match=r"weights\[5\] is negative.*SoftVoronoiConfig"):
        sq.fit_quantizer(sample, n_bins=6, criterion=criterion_class(), config=config)


@pytest.mark.parametrize("criterion", [sq.DOptimality(), sq.AOptimality()], ids=["D", "A"])
def test_quantizer_does_not_exploit_signed_weight_cancellation(criterion):
    rng = np.random.default_rng(2)
    held_out = sq.ScoreSample(rng.normal(size=(200_000, 3)))
    for _ in range(3):
        scores, weights = rng.normal(size=(1500, 3)), draw_signed_weights(rng, 1500)
        result = sq.fit_quantizer(
            sq.ScoreSample(scores, weights), n_bins=6, criterion=criterion, validation=held_out
        )
        assert (np.bincount(result.labels, weights) > 0.3 * np.bincount(result.labels)).all()
        assert result.train_report.geometric_mean_retention < 0.68
        assert result.validation_report.geometric_mean_retention > 0.54  # the optimum is 0.58


def test_optimize_partition_rejects_signed_weights(base):
    with pytest.raises(sq.ContractError, match=r"weights\[9\] is negative.*SoftVoronoiConfig"):
        sq.optimize_partition(base, n_bins=6, weights=np.where(np.arange(400) == 9, -1, 1))


def test_cancelled_bins_and_indefinite_information_raise(base):
    labels, weights = np.where(np.arange(400) < 4, 2, np.arange(400) % 2), np.ones(400)
    weights[:2] = -1
    for call in (sq.information_report, sq.binned_fisher_information):
        with pytest.raises(sq.RefusalError, match="bin 2 sum to 0 or less"):
            call(base, labels, weights)
    quantizer = sq.Quantizer(np.zeros(1), np.arange(3.0)[:, None], np.array([0, -0.5, -2]))
    report = quantizer.evaluate_scores(base, weights, routing_scores=labels)
    assert report.cancelled_bins.tolist() == [False, False, True] and "0 or less" in str(report)
    weights = np.where(np.abs(base[:, 0]) > 1.5, -3, 1.0)
    with pytest.raises(sq.RefusalError, match="indefinite"):
        sq.information_report(base, np.arange(400) % 2, weights)
    with pytest.raises(sq.RefusalError, match="indefinite"):
        sq.fit_quantizer(sq.ScoreSample(base, weights), n_bins=6)


@pytest.mark.parametrize("width", [1, 2])
def test_constraints_hold_exactly_or_raise(width):
    simulation, output = simulate_events(3, negative=True)
    routing = np.column_stack([output, np.random.default_rng(0).normal(size=1500)])[:, :width]

    def fit(min_weight, min_count, min_yield):
        constraints = sq.BinConstraints(
            min_weight=min_weight,
            min_effective_count=min_count,
            min_yields={"background": min_yield},
        )
        criterion = simulation.criterion("mu", mc_uncertainty=True)
        return sq.fit_quantizer(
            simulation.sample(routing), n_bins=5, criterion=criterion, constraints=constraints
        )

    unconstrained = fit(0, 0, 0)
    for minimums in [(50, 0, 0), (0, 50, 0), (0, 0, 40), (30, 30, 20)]:
        result = fit(*minimums)
        templates = simulation.templates(result.predict_scores(routing))
        weights = templates.yields.sum(0)
        actual = [weights, weights**2 / templates.variances.sum(0), templates.yields[1]]
        assert (np.min(actual, axis=1) >= minimums).all()
        assert unconstrained.objective - 1.2 < result.objective < unconstrained.objective + 0.02
    with pytest.raises(sq.RefusalError, match="cannot be met"):
        fit(0, 0, 70)


def test_invalid_constraints_raise_with_cause(base):
    with pytest.raises(sq.ContractError, match="finite scalar >= 0"):
        sq.BinConstraints(min_weight=-1)
    constraints = sq.BinConstraints(min_yields={"top": 1})
    for processes, message in ((None, "processes="), (["qcd"] * 400, r"'top'.*\['qcd'\]")):
        with pytest.raises(sq.ContractError, match=message):
            sample = sq.ScoreSample(base, processes=processes)
            sq.fit_quantizer(sample, n_bins=6, constraints=constraints)


@pytest.mark.parametrize("weighting", ["none", "skewed", "signed"])
def test_retention_error_has_nominal_coverage(weighting):
    rng, criterion = np.random.default_rng(4), sq.ProfiledDOptimality(0)
    slopes = np.array([[1.0, 0.3], [-1, 0.2], [0.2, 1], [0, -1], [2, 2]])

    def simulate_report(n_rows):
        scores = rng.normal(size=(n_rows, 2)) @ np.array([[1, 0.4], [0, 1]])
        weights = {
            "none": np.ones(n_rows),
            "skewed": rng.lognormal(sigma=0.6, size=n_rows),
            "signed": draw_signed_weights(rng, n_rows),
        }[weighting]
        labels = (scores @ slopes.T - [0, 0, 0, 0, 1.5]).argmax(1)
        return sq.information_report(scores, labels, weights, n_bins=5, criterion=criterion)

    reference, reports = simulate_report(3_000_000), [simulate_report(7000) for _ in range(500)]
    for select in (lambda report: report, lambda report: report.profiled):
        values, errors = np.array(
            [(select(r).geometric_mean_retention, select(r).retention_error) for r in reports]
        ).T
        pulls = np.abs(values - select(reference).geometric_mean_retention) / errors
        assert 0.62 < (pulls < 1).mean() < 0.75 and 0.92 < (pulls < 2).mean() < 0.985


@pytest.mark.parametrize("n_columns", [3, 18])
def test_retention_error_matches_finite_difference_influence(n_columns):
    rng, interest = np.random.default_rng(n_columns), (0, 2)
    scores = 0.3 + rng.normal(size=(150, n_columns)) @ rng.normal(size=(n_columns, n_columns))
    labels, weights = np.arange(150) % 30, rng.lognormal(sigma=0.6, size=150)
    criterion = sq.ProfiledDOptimality(interest)
    report = sq.information_report(scores, labels, weights, criterion=criterion)
    for subreport, columns in ((report, None), (report.profiled, interest)):
        up, down = (
            np.array([oracle.retention(scores, labels, row, columns) for row in perturbed])
            for perturbed in (weights * np.exp(step * np.eye(150)) for step in (1e-3, -1e-3))
        )
        np.testing.assert_allclose(
            subreport.retention_error, np.std((up - down) / 2e-3) * 150**0.5, rtol=1e-5
        )


def test_report_flags_sparse_bins_and_training_gap():
    rng = np.random.default_rng(5)
    held_out = sq.ScoreSample(rng.normal(size=(200_000, 3)))
    result = sq.fit_quantizer(
        sq.ScoreSample(rng.normal(size=(40, 3))), n_bins=6, validation=held_out
    )
    training, validation = result.train_report, result.validation_report
    assert (training.sparse_bins == (training.bin_counts < 10)).all()
    assert "fewer than 10 effective rows" in str(training)
    gap = training.geometric_mean_retention - validation.geometric_mean_retention
    assert validation.training_gap == pytest.approx(gap) and "training retention" in str(validation)
    within_error = dataclasses.replace(validation, training_gap=validation.training_gap_error)
    assert within_error.notes == []


def test_prior_gradient_matches_finite_difference(base, x64):
    labels = np.arange(400) % 5

    def compute_error(sigma):
        criterion = sq.DOptimality(prior={1: sigma})
        return sq.information_report(base, labels, criterion=criterion).standard_error(0)

    slope = (compute_error(0.5001) - compute_error(0.4999)) / 0.0002
    assert jax.grad(compute_error)(jnp.array(0.5)) == pytest.approx(slope, rel=1e-5)
