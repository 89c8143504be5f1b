"""Sources and providers, compared with analytic scores."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import scorequant_jax as sq

X = np.random.default_rng(0).normal(1, 2, 5000)
IDENTITY = sq.ScoreFunction(lambda x: x)


def normal_pdf(x, mean=0.0, sigma=1.0):
    return np.exp(-(((x - mean) / sigma) ** 2) / 2) / (sigma * np.sqrt(2 * np.pi))


def test_autodiff_dict_parameters_match_analytic_scores():
    def log_likelihood(p, x):
        return -(((x - p["shape"]["mean"]) / p["shape"]["sigma"]) ** 2) / 2 - jnp.log(
            p["shape"]["sigma"] / p["count"]
        )

    provider = sq.AutodiffScore(
        log_likelihood, {"shape": {"mean": 1.0, "sigma": 2.0}, "count": 50}, batch_size=999
    )
    assert provider.parameter_names == ("count", "shape.mean", "shape.sigma")
    expected = np.column_stack([np.full_like(X, 1 / 50), (X - 1) / 4, (X - 1) ** 2 / 8 - 1 / 2])
    assert_allclose(provider.score(X), expected, atol=1e-13)
    assert_allclose(jax.jit(lambda x: provider.score(x))(X), expected, atol=1e-4)


def test_autodiff_supports_traced_parameters():
    def make_provider(mean):
        return sq.AutodiffScore(lambda mean, x: -((x - mean) ** 2) / 2, mean)

    x = jnp.arange(3.0)
    assert_allclose(jax.jit(sq.AutodiffScore.score)(make_provider(1.0), x)[:, 0], x - 1)
    assert_allclose(jax.grad(lambda mean: make_provider(mean).score(x).sum())(1.0), -3)


def test_autodiff_supports_equinox_model():
    model = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    provider = sq.AutodiffScore(lambda model, x: -((model(x) - 1) ** 2) / 2, model)
    x = jnp.asarray(X[:10].reshape(5, 2))
    assert provider.parameter_names == ("weight[0, 0]", "weight[0, 1]", "bias[0]")
    assert_allclose(provider.score(x), (1 - jax.vmap(model)(x)) * jnp.c_[x, jnp.ones(5)], rtol=1e-5)


@pytest.mark.parametrize("kind", ["function", "method", "module"])
def test_new_autodiff_provider_reads_current_state(kind):
    class Model:
        sigma = 1.0

        def log_likelihood(self, mean, x):
            return -(((x - mean) / self.sigma) ** 2) / 2

    class ModelModule(eqx.Module):
        def __call__(self, mean, x):
            return model.log_likelihood(mean, x)

    model, x = Model(), np.array([4.0, 8.0])
    log_likelihood = {
        "function": lambda mean, x: model.log_likelihood(mean, x),
        "method": model.log_likelihood,
        "module": ModelModule(),
    }[kind]
    for sigma in (1.0, 2.0):
        model.sigma = sigma
        provider = sq.AutodiffScore(log_likelihood, 0.0)
        assert_allclose(provider.score(x)[:, 0], x / sigma**2)
        assert_allclose(jax.jit(sq.AutodiffScore.score)(provider, x)[:, 0], x / sigma**2)


def test_autodiff_provider_compiles_only_if_likelihood_changes(caplog):
    provider, factor = sq.AutodiffScore(lambda mean, x: factor * mean * x, 0.0), 1.0
    for factor, expects_compilation in ((1.0, True), (1.0, False), (2.0, True)):
        caplog.clear()
        with jax.log_compiles():
            assert_allclose(provider.score(X[:2])[:, 0], factor * X[:2], rtol=1e-6)
        assert ("Compiling jit(_compute_gradients)" in caplog.text) == expects_compilation


def test_component_and_density_ratio_scores_match_analytic_scores():
    signal, background = normal_pdf(X, 1, 0.5), normal_pdf(X, 1, 2)
    exact = sq.LinearComponentScore(
        {"signal": lambda x: normal_pdf(x, 1, 0.5), "background": lambda x: normal_pdf(x, 1, 2)},
        {"background": 900, "signal": 100},
    )
    assert_allclose(
        exact.score(X), np.c_[signal, background] / (100 * signal + 900 * background)[:, None]
    )

    def compute_ratios(x):
        joint = np.c_[0.3 * normal_pdf(x, 1, 0.5), 0.7 * normal_pdf(x, 1, 2)]
        return sq.ratios_from_posteriors(joint / joint.sum(1, keepdims=True), [3, 7])

    assert_allclose(sq.DensityRatioScore(compute_ratios, [100, 900]).score(X), exact.score(X))
    mixture = sq.DensityRatioScore(compute_ratios, [0.1, 0.9], "mixture")
    assert_allclose(
        mixture.score(X)[:, 0], (signal - background) / (0.1 * signal + 0.9 * background)
    )
    assert (exact.provenance.kind, mixture.provenance.kind) == ("exact", "estimated")
    with pytest.raises(sq.ContractError, match="list of functions"):
        sq.LinearComponentScore(compute_ratios, [100, 900])


def test_central_difference_matches_analytic_score():
    def predict_balanced(x):
        return normal_pdf(x, 0.1) / (normal_pdf(x, 0.1) + normal_pdf(x, -0.1))

    assert_allclose(
        sq.CentralDifferenceScore(predict_balanced, [0.1]).score(X)[:, 0], X, atol=1e-10
    )

    def predict_imbalanced(x):
        return 3 * normal_pdf(x, 0.1) / (3 * normal_pdf(x, 0.1) + normal_pdf(x, -0.1))

    provider = sq.CentralDifferenceScore(predict_imbalanced, [0.1], plus_share=0.75)
    assert_allclose(provider.score(X)[:, 0], X, atol=1e-10)


def test_mixture_score_uses_reference_component():
    densities = np.c_[normal_pdf(X, 0), normal_pdf(X, 1), normal_pdf(X, 2)]
    fractions = np.array([0.5, 0.3, 0.2])
    provider = sq.DensityRatioScore(
        lambda _: densities, fractions, "mixture", reference_component=0
    )
    expected = (densities[:, 1:] - densities[:, :1]) / (densities @ fractions)[:, None]
    assert_allclose(provider.score(X), expected, atol=1e-12)


def test_ratio_closure_detects_wrong_class_priors():
    x = np.r_[X, np.random.default_rng(1).normal(1, 0.5, 5000)]
    densities = np.c_[normal_pdf(x, 1, 0.5), normal_pdf(x, 1, 2)]
    posteriors = densities / densities.sum(1, keepdims=True)
    assert sq.ratio_closure(sq.ratios_from_posteriors(posteriors, [1, 1]), [1, 1]).closes
    assert not sq.ratio_closure(sq.ratios_from_posteriors(posteriors, [2, 1]), [1, 1]).closes


def test_quadrature_is_exact_for_polynomials():
    source = sq.IntegrationSource(
        [[0, 2], [1, 2]],
        density=lambda x: x[:, 0] * x[:, 1] ** 2,
        quadrature=sq.GaussLegendreConfig(order=3),
    )
    sample = source._to_sample(IDENTITY)
    assert_allclose(sample.weights.sum(), 2 * 7 / 3)
    assert_allclose(sample.weights @ sample.scores[:, 0], 8 / 3 * 7 / 3)


def test_score_function_accepts_and_returns_dataframes():
    provider = sq.ScoreFunction(lambda events: pd.DataFrame({"shift": events["mass"] - 1}))
    sample = sq.ObservationSample(pd.DataFrame({"mass": X, "tag": "a"}))._to_sample(provider)
    assert sample.parameter_names == ("shift",)
    assert_allclose(sample.scores[:, 0], X - 1)


def fit_source(source, **options):
    return sq.fit_quantizer(source, n_bins=4, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_source(sq.ScoreSample(X), provider=IDENTITY), "takes no provider"),
        (lambda: fit_source(sq.ObservationSample(X)), "need a provider"),
        (lambda: fit_source(sq.IntegrationSource([[0, 1]], density=normal_pdf)), "need a provider"),
        (lambda: fit_source(normal_pdf), "defines no event distribution"),
        (lambda: fit_source(X), "got ndarray. Wrap it"),
        (lambda: fit_source(sq.ObservationSample(X), provider=normal_pdf), "ScoreFunction"),
        (
            lambda: fit_source(sq.ObservationSample(X), provider=sq.ScoreFunction(lambda x: x[:3])),
            "5000 observations",
        ),
        (
            lambda: fit_source(sq.ScoreSample(X), validation=sq.ScoreSample(np.c_[X, X])),
            "have 2 columns",
        ),
        (lambda: sq.IntegrationSource([0, 1], density=normal_pdf), "shape"),
        (lambda: sq.IntegrationSource([[1, 0]], density=normal_pdf), "lower < upper"),
        (lambda: sq.IntegrationSource([[0, 1]] * 9, density=normal_pdf), "max_points"),
        (
            lambda: sq.IntegrationSource([[-1, 1]], density=lambda x: x).materialize(),
            "finite and >= 0",
        ),
        (
            lambda: sq.AutodiffScore(lambda p, x: p * x, 1.0).score(np.ones((3, 2))),
            "return a scalar",
        ),
        (lambda: sq.DensityRatioScore(normal_pdf, [1, 1], "mixture"), "sum to 1"),
        (lambda: sq.ratios_from_posteriors([[-1.0, 2.0]], [1, 1]), "logits"),
    ],
)
def test_invalid_input_raises_contract_error(call, message):
    with pytest.raises(sq.ContractError, match=message):
        call()
