"""The library's float64 and the user's float32 do not affect each other."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scorequant_jax as sq


@pytest.fixture(params=[1, -1], ids=["user first", "library first"])
def run_both(request):
    """A function that runs two checks, in either order."""

    def run_checks(*checks):
        for check in checks[:: request.param]:
            check()

    return run_checks


def test_quantizer_predicts_traced_and_eager(run_both):
    rng = np.random.default_rng(0)
    rule = sq.Quantizer(rng.normal(size=3), rng.normal(size=(7, 3)), rng.normal(size=7))
    rows, predict = rng.normal(size=(40, 3)), jax.jit(rule.predict_scores)
    expected = np.argmax(rows @ rule.slopes.T + rule.intercepts, axis=1)
    jax.clear_caches()  # the conversion cache is read only when a program is first called
    run_both(
        lambda: assert_array_equal(predict(rows), expected),
        lambda: assert_array_equal(rule.predict_scores(rows), expected),
    )


def test_prior_is_used_traced_and_eager(run_both):
    criterion, binned = sq.DOptimality(prior=np.eye(2) / 3), np.diag([1.0, 2.0])
    evaluate, expected = jax.jit(lambda x: criterion.value(x, 2 * x)), np.log(4 / 3 * 7 / 3)
    jax.clear_caches()
    run_both(
        lambda: assert_allclose(evaluate(binned), expected, rtol=1e-5),
        lambda: assert_allclose(criterion.value(binned, 2 * binned), expected, rtol=1e-13),
    )


@pytest.mark.parametrize("kind", ["autodiff", "nested jit", "function"])
def test_closed_over_array_keeps_each_precision(run_both, kind):
    coefficients, x = np.array([0.1, 0.3]), np.array([1.0, 7.0])

    def log_likelihood(theta, x):
        return x * jnp.sum(theta * coefficients)

    provider = {
        "autodiff": sq.AutodiffScore(log_likelihood, np.zeros(2)),
        "nested jit": sq.AutodiffScore(jax.jit(log_likelihood), np.zeros(2)),
        "function": sq.ScoreFunction(jax.jit(lambda x: jnp.outer(x, coefficients))),
    }[kind]
    gradient = jax.jit(jax.grad(log_likelihood))

    def check_user_code():
        result = gradient(jnp.zeros(2), 1.0)
        assert result.dtype == np.float32
        assert_allclose(result, coefficients, rtol=1e-6)

    def check_provider():
        assert_allclose(provider.score(x), np.outer(x, coefficients), rtol=1e-14)

    run_both(check_user_code, check_provider)


def test_criterion_and_user_code_share_an_array(run_both, base):
    direction, labels = np.array([0.1, 0.3, 0.7]), np.arange(400) % 6

    class Projection(sq.Criterion):
        def value(self, binned, full):
            return direction @ full @ direction

    scale = jax.jit(lambda x: x * direction)

    def check_report():
        report = sq.information_report(base, labels, criterion=Projection())
        assert_allclose(report.objective, ((base @ direction) ** 2).sum(), rtol=1e-12)

    run_both(lambda: assert_allclose(scale(jnp.ones(3)), direction, rtol=1e-6), check_report)


@pytest.mark.parametrize("kind", ["convolution", "recurrent"])
def test_float32_module_accepts_numpy_events(kind):
    convolution = eqx.nn.Conv1d(1, 2, 4, key=jax.random.key(0))
    cell = eqx.nn.GRUCell(1, 2, key=jax.random.key(0))

    def embed_event(event):
        if kind == "convolution":
            return convolution(event[None])[:, 0]
        initial = jnp.zeros(2, jnp.float32)
        return jax.lax.scan(lambda state, x: (cell(x[None], state), None), initial, event)[0]

    events = np.random.default_rng(0).normal(size=(5, 4))
    embed = jax.vmap(embed_event)
    expected = np.asarray(embed(events))
    assert_array_equal(sq.ScoreFunction(embed).score(events), expected)
    provider = sq.AutodiffScore(lambda theta, x: theta @ embed_event(x), np.zeros(2))
    assert_allclose(provider.score(events), expected, atol=1e-6)

    def compute_density(points):
        return embed(points)[:, 0] ** 2

    quadrature = sq.GaussLegendreConfig(order=1)
    source = sq.IntegrationSource([[0, 1]] * 4, density=compute_density, quadrature=quadrature)
    assert_allclose(source.materialize().weights, compute_density(np.full((1, 4), 0.5)))


def test_error_in_score_function_propagates():
    with pytest.raises(ValueError, match="cannot reshape"):
        sq.ScoreFunction(lambda x: x.reshape(7)).score(np.ones(3))


def test_float64_jax_array_gives_numpy_results_without_x64(base):
    with jax.enable_x64(True):
        scores = jnp.asarray(base)
    information, result = sq.fisher_information(scores), sq.optimize_partition(scores, n_bins=6)
    for matrix in (information, result.train_report.fisher_unbinned):
        assert_allclose(matrix * 2, 2 * base.T @ base, rtol=1e-11)
