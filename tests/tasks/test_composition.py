"""Each public function and config-criterion pair matches its eager result under JAX transforms."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scorequant_jax as sq

D, PROFILED = sq.DOptimality(), sq.ProfiledDOptimality((1,))
SOFT = sq.SoftVoronoiConfig(max_iter=20, initializer_restarts=2)
N_ROWS, N_BINS = 400, 6


class FirstParameterRetention(sq.Criterion):
    def value(self, binned, full):
        return binned[0, 0] / full[0, 0]


def make_partition_call(config, criterion):
    def call(scores, weights, key):
        options = {"config": config, "criterion": criterion, "key": key}
        result = sq.optimize_partition(scores, weights=weights, n_bins=N_BINS, **options)
        quantizer = result.compile_quantizer() if criterion is D else None
        predicted = quantizer and (quantizer.status, quantizer.predict_scores(scores))
        return result.objective, result.labels, result.exchange_stable, result.status, predicted

    return call


def make_quantizer_call(config, criterion, columns=slice(None)):
    def call(scores, weights, key):
        sample = sq.ScoreSample(scores[:, columns], weights)
        options = {"config": config, "criterion": criterion, "key": key}
        result = sq.fit_quantizer(sample, n_bins=N_BINS, validation=sample, **options)
        return result.validation_report.objective, result.labels, result.centers, result.status

    return call


def call_bound(scores, weights, key):
    bound = sq.efficient_score_bound(scores, interest=1, n_bins=N_BINS, weights=weights)
    efficient = sq.efficient_scores(scores, interest=(2, 0), weights=weights)
    return bound.retention, bound.upper_bound, bound.labels, efficient


def call_stability(scores, weights, key):
    labels = (scores > 0).sum(1) + 4 * jax.random.randint(key, (N_ROWS,), 0, 2) * (
        scores[:, 0] > 1
    ).astype(int)
    report = sq.exchange_stability_report(scores, labels, weights=weights, n_bins=8)
    return report.objective, report.best_gain, report.best_row, report.stable


def call_pure_functions(scores, weights, key):
    labels = jax.random.randint(key, (N_ROWS,), 0, N_BINS)
    probabilities = jax.nn.softmax(jnp.concatenate([scores, -scores], 1))
    full = sq.fisher_information(scores, weights)
    binned = sq.binned_fisher_information(scores, probabilities, weights)
    criteria = D, PROFILED, sq.NormalizedTrace(), sq.AOptimality(), sq.EOptimality()
    report = sq.information_report(scores, probabilities, weights, criterion=PROFILED)
    moments = sq.cell_moments(scores, labels, weights, n_bins=N_BINS)
    values = [criterion.value(binned, full) for criterion in criteria]
    return report.objective, report, moments + moments, moments.information, values


def call_providers(scores, weights, key):
    posteriors, ones = jax.nn.softmax(scores), jnp.ones(3)
    ratios = sq.ratios_from_posteriors(posteriors, ones / 3)
    autodiff = sq.AutodiffScore(lambda mean, x: -((x - mean) ** 2).sum() / 2, weights[:3])
    providers = [
        autodiff,
        sq.ScoreFunction(jnp.tanh),
        sq.LinearComponentScore([lambda x: jnp.exp(x[:, 0]), lambda x: x[:, 1] ** 2], 1 + ones[:2]),
        sq.DensityRatioScore(jnp.exp, ones / 3, "mixture"),
        sq.CentralDifferenceScore(lambda x: jax.nn.sigmoid(x[:, :2]), ones[:2]),
    ]
    box = sq.IntegrationSource(
        jnp.array([[-1.0, 1]] * 3) * (1 + weights[0]),
        density=lambda x: jnp.exp(-(x**2).sum(1)),
        quadrature=sq.GaussLegendreConfig(order=4),
    )
    samples = [sq.ObservationSample(scores, weights)._to_sample(provider) for provider in providers]
    information = sq.fisher_information(samples[0].scores, weights)
    return (
        information,
        samples,
        box._to_sample(autodiff),
        sq.ratio_closure(ratios, ones / 3, weights),
    )


def call_layers(scores, weights, key):
    layer = sq.nn.SoftQuantizer.from_data(scores, N_BINS, weights, key=key)
    revived = sq.nn.SoftQuantizer(3, N_BINS, key=key).revive(scores + 5, weights)
    probabilities = layer(scores, mode="gumbel", key=key)
    return (
        sq.nn.information_loss(scores, probabilities, weights),
        sq.nn.RunningMoments(3, N_BINS).loss(scores, probabilities, weights),
        layer.harden().evaluate_scores(scores, weights).objective,
        revived.harden().predict_scores(scores + 5),
    )


def call_pure_layer_functions(scores, weights, key):
    weight, bias = sq.nn.revive_bins(*sq.nn.init_bins(3, N_BINS, key=key), scores + 5)
    probabilities = sq.nn.assign_bins(weight, bias, scores + 5)
    quantizer = sq.nn.harden_bins(weight, bias)
    return sq.nn.retention_loss(scores, probabilities, weights), sq.nn.extract_bins(quantizer)


CALLS = {
    "partition exchange D": make_partition_call(sq.DExchangeConfig(), D),
    "partition exchange profiled": make_partition_call(sq.DExchangeConfig(), PROFILED),
    "partition lloyd D": make_partition_call(sq.MahalanobisLloydConfig(), D),
    "partition lloyd profiled": make_partition_call(sq.MahalanobisLloydConfig(), PROFILED),
    "quantizer exchange D": make_quantizer_call(sq.DExchangeConfig(), D),
    "quantizer lloyd D": make_quantizer_call(sq.MahalanobisLloydConfig(), D),
    "quantizer kmeans trace": make_quantizer_call(sq.KMeansConfig(), sq.NormalizedTrace()),
    "quantizer soft D": make_quantizer_call(SOFT, D),
    "quantizer soft profiled": make_quantizer_call(SOFT, PROFILED),
    "quantizer soft A": make_quantizer_call(SOFT, sq.AOptimality()),
    "quantizer soft E": make_quantizer_call(SOFT, sq.EOptimality()),
    "quantizer soft custom": make_quantizer_call(SOFT, FirstParameterRetention()),
    "quantizer scalar D": make_quantizer_call(sq.ScalarDPConfig(), D, slice(1)),
    "bound": call_bound,
    "stability": call_stability,
    "pure functions": call_pure_functions,
    "providers": call_providers,
    "layers": call_layers,
    "pure layer functions": call_pure_layer_functions,
}


def run_scan_under_jit(call, batch):
    return jax.jit(lambda: jax.lax.scan(lambda _, member: (None, call(*member)), None, batch)[1])()


def run_vmap(call, batch, in_axes):
    arguments = [
        array if axis == 0 else array[0] for array, axis in zip(batch, in_axes, strict=True)
    ]
    return jax.vmap(call, in_axes)(*arguments)


IN_AXES = {
    "jit and scan": (0, 0, 0),
    "vmap": (0, 0, 0),
    "vmap of data": (0, None, None),
    "vmap of weights": (None, 0, None),
    "vmap of keys": (None, None, 0),
}
# The driver batches every solver in the same way, so 3 calls cover partially batched arguments.
PARTIALLY_BATCHED = "partition exchange D", "quantizer kmeans trace", "pure functions"
CASES = [
    (name, transform)
    for name in CALLS
    for transform, axes in IN_AXES.items()
    if None not in axes or name in PARTIALLY_BATCHED
]


@pytest.fixture
def batch():
    """Scores, weights and keys for 3 batch members. Member 2 has a NaN score and a NaN weight."""
    rng = np.random.default_rng(0)
    scores, weights = rng.normal(size=(3, N_ROWS, 3)), rng.poisson(2.0, (3, N_ROWS)) / 2
    scores[2, 11, 0], weights[2, 7], weights[:2, 11] = np.nan, np.nan, 1
    return jnp.float32(scores), jnp.float32(weights), jax.random.split(jax.random.key(0), 3)


@pytest.mark.parametrize(("name", "transform"), CASES)
def test_transformed_call_matches_eager_result(batch, name, transform):
    call, in_axes = CALLS[name], IN_AXES[transform]
    with jax.checking_leaks():
        result = (
            run_vmap(call, batch, in_axes)
            if "vmap" in transform
            else run_scan_under_jit(call, batch)
        )
    for member in range(2):
        arguments = (
            array[member * (axis == 0)] for array, axis in zip(batch, in_axes, strict=True)
        )
        leaves = zip(jax.tree.leaves(result), jax.tree.leaves(call(*arguments)), strict=True)
        for traced, eager in leaves:
            assert_allclose(np.asarray(traced)[member], eager, rtol=2e-4, atol=2e-4)
    assert np.isnan(np.asarray(result[0])[2]).all() == (transform != "vmap of keys")


def test_calls_cover_every_public_function():
    source = inspect.getsource(inspect.getmodule(run_vmap))
    for prefix, module in (("sq", sq), ("sq.nn", sq.nn)):
        functions = [name for name in module.__all__ if inspect.isfunction(getattr(module, name))]
        missing = {name for name in functions if f"{prefix}.{name}(" not in source}
        # shard_rows runs before any transform; the other two raise when traced.
        assert missing <= {"shard_rows", "certify_partition", "fisher_transform"}


def test_traced_unstable_partition_compiles_with_unstable_status(batch):
    @jax.jit
    def compile_partition(scores):
        options = {"initial_labels": jnp.arange(N_ROWS) % N_BINS, "n_bins": N_BINS}
        config = sq.DExchangeConfig(max_iter=1)
        return sq.optimize_partition(scores, config=config, **options).compile_quantizer()

    quantizer = compile_partition(batch[0][0])
    assert quantizer.status == sq.Status.UNSTABLE
    assert np.isnan(quantizer.slopes).all()
    for call in (quantizer.raise_for_status, lambda: quantizer.predict_scores(batch[0][0])):
        with pytest.raises(sq.RefusalError, match="not exchange-stable"):
            call()


def test_sources_configs_and_results_cross_jit_boundary(batch):
    arguments = sq.ScoreSample(batch[0][0], batch[1][0]), sq.NormalizedTrace(), sq.KMeansConfig()

    def fit(sample, criterion, config):
        return sq.fit_quantizer(sample, n_bins=N_BINS, criterion=criterion, config=config)

    for jit in (jax.jit, eqx.filter_jit):
        result = jit(fit)(*arguments)
        assert_array_equal(result.labels, fit(*arguments).labels)
        assert_array_equal(
            jit(lambda r, s: r.predict_scores(s))(result, batch[0][0]), result.labels
        )
        assert "retention" in str(result.train_report)


def test_prediction_exports_with_symbolic_batch_size(base):
    quantizer = sq.optimize_partition(base, n_bins=N_BINS).compile_quantizer()
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda s: quantizer.predict_scores(s)))(shape)
    restored = jax.export.deserialize(exported.serialize())
    for n_rows in (1, 512, 1300):
        scores = np.random.default_rng(n_rows).normal(size=(n_rows, 3)).astype("f4")
        expected = (scores @ quantizer.slopes.T + quantizer.intercepts).argmax(1)
        scores[n_rows // 2 + 1 :, 1], expected[n_rows // 2 + 1 :] = np.nan, -1
        assert_array_equal(restored.call(scores), expected)


def test_vmapped_prediction_memory_is_proportional_to_input(base):
    quantizer = sq.optimize_partition(base, n_bins=N_BINS).compile_quantizer()
    scores = jnp.float32(base)
    program = jax.jit(jax.vmap(lambda s: quantizer.predict_scores(s))).lower(scores).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * scores.nbytes
    assert_array_equal(program(scores), quantizer.predict_scores(base))
