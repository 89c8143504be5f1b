"""Derivatives through a quantizer's boundaries, and through the optimum of a fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy.stats import norm

import scorequant_jax as sq
from scorequant_jax.quantizers import quantizer as quantizer_module
from scorequant_jax.tasks import gradients
from scorequant_jax.tasks.pipeline import FitRequest

N_ROWS = 40_000
CUTS, RETENTION = np.array([-0.9816, 0, 0.9816]), 0.8825  # of 4 optimal bins of a unit normal


def draw_normals(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def build_intervals(cuts):
    cuts = jnp.float32(cuts)
    offsets = jnp.pad(-jnp.cumsum(cuts), (1, 0))
    return sq.Quantizer(jnp.zeros(1), jnp.arange(4.0)[:, None], offsets, cuts=cuts, routed=True)


def compute_interval_retention(cuts, resolution):
    """Return the retention of a unit normal score, in intervals of the score plus noise."""
    edges = np.r_[-np.inf, cuts, np.inf] / np.hypot(1, resolution)
    return (np.diff(norm.pdf(edges)) ** 2 / np.diff(norm.cdf(edges))).sum() / (1 + resolution**2)


def evaluate_intervals(resolution, cuts, truth, noise, skew):
    """Return the retention, with the routing scores and the cuts under a monotone map."""
    routing, cuts = (jnp.expm1(skew * x) / skew for x in (truth + resolution * noise, cuts))
    report = build_intervals(cuts).evaluate_scores(truth, routing_scores=routing)
    return report.geometric_mean_retention


differentiate_intervals = jax.jit(jax.value_and_grad(evaluate_intervals, (0, 1)))


@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1), st.floats(0.2, 1.5), st.floats(0.01, 1.5))
def test_boundary_term_matches_gaussian_formula(seed, resolution, skew):
    truth, noise = draw_normals(seed, 2, N_ROWS)
    cuts, step = np.array([-1.2, -0.5, 0.3]), 1e-5
    value, (by_resolution, by_cuts) = differentiate_intervals(resolution, cuts, truth, noise, skew)
    expected = compute_interval_retention(cuts, resolution)
    slope = (compute_interval_retention(cuts, resolution + step) - expected) / step
    assert by_resolution == pytest.approx(slope, rel=0.1)
    slopes = [compute_interval_retention(cuts + step * unit, resolution) for unit in np.eye(3)]
    assert_allclose(by_cuts, (np.array(slopes) - expected) / step, atol=0.025)

    labels = np.searchsorted(cuts, truth + np.float32(resolution) * noise)
    exact = (np.bincount(labels, truth) ** 2 / np.bincount(labels)).sum() / (truth**2).sum()
    assert value == pytest.approx(exact, rel=1e-4)


def test_boundary_term_vanishes_between_separated_clusters():
    rng = np.random.default_rng(0)
    truth, noise = rng.choice(np.float32([-3, -1, 1, 3]), N_ROWS), draw_normals(0, N_ROWS)
    _, gradient = differentiate_intervals(0.15, np.array([-2.0, 0, 2]), truth, noise, 0.01)
    assert_allclose(np.hstack(gradient), 0, atol=1e-3)


def test_boundary_term_on_wedges_is_accurate_and_gauge_invariant():
    """Five wedges around 0 retain a fixed multiple of `1 / (1 + resolution**2)`."""
    angles = 2 * np.pi * np.arange(5) / 5
    slopes, (truth, noise) = np.c_[np.cos(angles), np.sin(angles)], draw_normals(1, 2, N_ROWS, 2)
    weights = np.ones(N_ROWS, "f4")
    truth[7], weights[7] = np.nan, 0

    def compute_log_retention(resolution, scale, shift, noise):
        quantizer = sq.Quantizer(jnp.zeros(2), scale * slopes + shift, jnp.full(5, shift))
        routing = truth + resolution * noise
        report = quantizer.evaluate_scores(truth, weights, routing_scores=routing)
        return jnp.log(report.geometric_mean_retention)

    gradient = jax.jit(jax.grad(compute_log_retention, (0, 1, 2, 3)))(0.5, 1.0, 0.0, noise)
    assert gradient[0] == pytest.approx(-2 * 0.5 / (1 + 0.5**2), rel=0.1)
    assert_allclose(gradient[1:3], 0, atol=1e-5)
    assert np.isfinite(gradient[3]).all() and (gradient[3][7] == 0).all()


def test_boundary_term_under_shard_map_and_vmap_matches_loop():
    truth, noise = draw_normals(2, 2, N_ROWS)
    mesh, resolutions = jax.make_mesh((4,), ("data",)), np.float32([0.2, 0.4, 0.6, 0.8])

    def sum_retentions(resolutions, cuts):
        evaluate = jax.vmap(lambda x: evaluate_intervals(x, cuts, truth, noise, 0.01))
        return jax.lax.psum(evaluate(resolutions).sum(), "data")

    specs = jax.P("data"), jax.P()
    mapped = jax.shard_map(jax.grad(sum_retentions, (0, 1)), mesh=mesh, out_specs=specs)
    sharded = jax.device_put(resolutions, jax.NamedSharding(mesh, specs[0]))
    by_resolution, by_cuts = jax.jit(mapped)(sharded, CUTS)
    expected = [differentiate_intervals(float(x), CUTS, truth, noise, 0.01)[1] for x in resolutions]
    assert_allclose(by_resolution, [pair[0] for pair in expected], rtol=1e-3)
    assert_allclose(by_cuts, sum(pair[1] for pair in expected), atol=1e-4)


def fit_routed(resolution, truth, noise, **options):
    sample = sq.ScoreSample(truth, routing_scores=truth + resolution * noise)
    return sq.fit_quantizer(sample, n_bins=4, **options)


def test_routed_fit_matches_gaussian_formula():
    """The cuts grow as `sqrt(1 + resolution**2)`, so the bin weights do not change."""
    truth, noise = draw_normals(3, 2, 10 * N_ROWS)

    def compute_outputs(resolution):
        result = fit_routed(resolution, truth, noise)
        report = result.train_report
        shares = report.bin_weights / len(truth)
        return report.geometric_mean_retention, result.quantizer.cut_points, shares, result.centers

    retention, cuts, shares, centers = jax.jit(jax.jacfwd(compute_outputs))(0.6)
    variance, edges = 1 + 0.6**2, np.r_[-np.inf, CUTS, np.inf]
    assert retention == pytest.approx(-2 * 0.6 * RETENTION / variance**2, rel=0.03)
    assert_allclose(cuts, 0.6 * CUTS / variance**0.5, atol=0.07)
    assert_allclose(shares, 0, atol=0.02)
    means = -np.diff(norm.pdf(edges)) / np.diff(norm.cdf(edges))
    assert_allclose(centers[:, 0], -0.6 * means / variance**1.5, atol=0.05)


def normalize_logits(slopes, intercepts):
    """Fix the gauge: remove the common shift and scale of the logits."""
    logits = jnp.column_stack([slopes, intercepts])
    logits -= logits.mean(0, keepdims=True)
    return logits / jnp.linalg.norm(logits)


def refit_by_lloyd(scores, weights, prior, labels):
    """Return the logits and the log errors at the nearest local optimum, in NumPy."""
    scores, weights, previous = np.float64(scores), np.float64(weights), None
    while not np.array_equal(labels, previous):
        totals = np.bincount(labels, weights)
        means = np.stack([np.bincount(labels, weights * x) / totals for x in scores.T], 1)
        metric = np.linalg.inv(means.T * totals @ means + prior)
        slopes, intercepts = 2 * means @ metric, -(means @ metric * means).sum(1)
        previous, labels = labels, (scores @ slopes.T + intercepts).argmax(1)
    return np.asarray(normalize_logits(slopes, intercepts)), np.log(np.diag(metric)) / 2


def test_fitted_rule_matches_finite_differences_of_refits():
    first, second = draw_normals(4, 2, 5 * N_ROWS)
    base = np.c_[first + 0.5, first**2 - 1 + 1.2 * second]

    def build_problem(parameters):
        tilt, bend, log_prior = parameters
        scores = base + bend * np.tanh(base[:, ::-1]) * np.float32([[1, 0]])
        weights = jnp.exp(tilt * np.tanh(base[:, 0])) / len(base)
        return scores, weights, np.diag(np.float32([0, 1])) * jnp.exp(log_prior)

    def compute_outputs(parameters):
        scores, weights, prior = build_problem(parameters)
        sample, criterion = sq.ScoreSample(scores, weights), sq.DOptimality(prior=prior)
        result = sq.fit_quantizer(sample, n_bins=4, criterion=criterion)
        logits = normalize_logits(result.quantizer.slopes, result.quantizer.intercepts)
        return (logits, jnp.log(result.train_report.standard_errors)), result.labels

    jacobians, labels = jax.jit(jax.jacrev(compute_outputs, has_aux=True))(jnp.zeros(3))
    for index, step in enumerate(0.15 * np.eye(3, dtype="f4")):
        upper, lower = (
            refit_by_lloyd(*build_problem(x), np.asarray(labels)) for x in (step, -step)
        )
        for jacobian, after, before in zip(jacobians, upper, lower, strict=True):
            expected = (after - before) / 0.3
            assert np.linalg.norm(jacobian[..., index] - expected) < 0.1 * np.linalg.norm(expected)


def test_schur_complement_has_derivative_of_its_information_matrix():
    criterion, rows = sq.ProfiledDOptimality((0, 1)), jnp.asarray(draw_normals(0, 1000, 3))
    quantizer = sq.Quantizer(0 * rows[0], 2 * rows[:5], -(rows[:5] ** 2).sum(1), rows[:5])

    def compute_complements(skew):
        sample = sq.ScoreSample(rows + skew * rows**3)
        labels = quantizer.predict_scores(sample.scores)
        report = sq.information_report(sample.scores, labels, n_bins=5, criterion=criterion)
        request = FitRequest(sample, 5, criterion, sq.SoftVoronoiConfig())
        _, report = gradients.attach_fit_derivatives(request, labels, quantizer, report)
        return report.profiled.schur_binned, jnp.linalg.inv(
            jnp.linalg.inv(report.fisher_binned)[:2, :2]
        )

    actual, expected = jax.jit(lambda x: jax.jvp(compute_complements, (x,), (1.0,))[1])(0.1)
    assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


def fit_scalar(factor):
    sample = sq.ScoreSample(factor * draw_normals(0, 400))
    return sq.fit_quantizer(sample, n_bins=4, config=sq.ScalarDPConfig())


def fit_small_routed(resolution, **options):
    return fit_routed(resolution, *draw_normals(0, 2, 400), **options)


def compute_constrained_objective(resolution):
    return fit_small_routed(resolution, constraints=sq.BinConstraints(min_weight=90)).objective


REFUSED_DERIVATIVES = {
    "metric": lambda x: fit_scalar(x).metric.sum(),
    "trace": lambda x: fit_scalar(x).trace.objective[0],
    "hardening_gap": lambda x: fit_small_routed(x).hardening_gap,
    "under constraints": compute_constrained_objective,
    "EOptimality": lambda x: fit_small_routed(x, criterion=sq.EOptimality()).quantizer.cuts[0],
    "settings of SoftVoronoiConfig": lambda x: (
        fit_small_routed(0.4, config=sq.SoftVoronoiConfig(learning_rate=x)).objective
    ),
    "bin weights": lambda x: sq.optimize_partition(
        x * draw_normals(0, 400), n_bins=4
    ).train_report.bin_weights[0],
    "only first order": jax.grad(
        lambda x: evaluate_intervals(x, CUTS, *draw_normals(0, 2, 400), 0.01)
    ),
}


@pytest.mark.parametrize("message", REFUSED_DERIVATIVES)
def test_unavailable_derivative_raises(message):
    with pytest.raises(sq.RefusalError, match=message):
        jax.eval_shape(jax.grad(REFUSED_DERIVATIVES[message]), 0.4)


def test_scalar_fit_scales_with_scores_and_unavailable_tangent_is_nan():
    def compute_outputs(factor):
        result = fit_scalar(factor)
        return result.quantizer.cut_points, result.objective, result.metric

    (cuts, _, _), tangents = jax.jit(lambda x: jax.jvp(compute_outputs, (x,), (1.0,)))(1.0)
    assert_allclose(tangents[0], cuts, atol=1e-4)
    assert tangents[1] == pytest.approx(2, rel=1e-5)
    assert np.isnan(tangents[2]).all()


def test_fit_gradient_has_varying_type_under_shard_map():
    def compute_loss(resolutions):
        result = fit_small_routed(resolutions[0])
        return result.objective + result.quantizer.cut_points[0], result.hardening_gap[None]

    mesh, spec = jax.make_mesh((4,), ("data",)), jax.P("data")
    mapped = jax.shard_map(jax.grad(compute_loss, has_aux=True), mesh=mesh, out_specs=spec)
    resolutions = jax.ShapeDtypeStruct((4,), "f4", sharding=jax.NamedSharding(mesh, spec))
    assert [output.shape for output in jax.eval_shape(mapped, resolutions)] == [(4,), (4,)]


def test_fit_that_is_not_differentiated_traces_no_derivative(monkeypatch):
    for name in ("follow_optimum", "follow_rows", "assign_with_flow"):
        monkeypatch.delattr(gradients, name)
    monkeypatch.delattr(quantizer_module, "assign_with_flow")
    assert jax.eval_shape(jax.vmap(fit_small_routed), jnp.ones(2)).objective.shape == (2,)
    with pytest.raises(NameError):
        jax.eval_shape(jax.grad(lambda x: fit_small_routed(x).objective), 0.4)
