"""JAX's debugging options, its default device, automatic mesh axes, and forked processes."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import scorequant_jax as sq
from scorequant_jax._kernels import prediction

DEBUG_OPTIONS = {
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "disable_jit": jax.disable_jit,
}


@pytest.fixture
def rule():
    rng = np.random.default_rng(0)
    return sq.Quantizer(*(rng.normal(size=shape).astype("f4") for shape in (3, (6, 3), 6)))


@pytest.mark.parametrize("option", DEBUG_OPTIONS)
@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_fit_is_unchanged_by_debug_option(base, option, as_array):
    def fit():
        scores = as_array(base)
        partition = sq.optimize_partition(scores, n_bins=6)
        estimated = sq.ScoreProvenance("estimated")
        report = partition.compile_quantizer().evaluate_scores(scores, provenance=estimated)
        return partition.labels, partition.objective, report.objective, report.standard_errors

    expected = fit()
    with DEBUG_OPTIONS[option]():
        actual = fit()
    jax.tree.map(assert_array_equal, actual, expected)


@pytest.mark.parametrize("option", ["debug_nans", "disable_jit"])
def test_gradients_are_unchanged_by_debug_option(base, option):
    scores, labels = jnp.asarray(base), np.arange(400) % 6
    layer = sq.nn.SoftQuantizer(3, 6, key=jax.random.key(0))

    def compute_gradients():
        return (
            jax.grad(lambda x: sq.information_report(x, labels).objective)(scores),
            jax.grad(lambda layer: sq.nn.information_loss(scores, layer(scores)))(layer).weight,
        )

    expected = compute_gradients()
    with DEBUG_OPTIONS[option]():
        actual = compute_gradients()
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), actual, expected)


def test_debug_nans_applies_to_score_function():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        sq.ScoreFunction(jnp.log).score(-np.ones(2))


@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_large_prediction_runs_on_default_device(rule, as_array, monkeypatch):
    rows, device = (
        np.random.default_rng(1).normal(size=(10**6, 3)).astype("f4"),
        jax.devices("cpu")[2],
    )
    expected, predict_chunk, used_devices = (
        rule.predict_scores(rows),
        prediction._predict_chunk,
        set(),
    )

    def record_device(*arguments):
        labels = predict_chunk(*arguments)
        used_devices.update(labels.devices())
        return labels

    monkeypatch.setattr(prediction, "_predict_chunk", record_device)
    with jax.default_device(device):
        labels = rule.predict_scores(as_array(rows))
    assert used_devices == {device}
    assert isinstance(labels, np.ndarray) or labels.devices() == {device}
    assert_array_equal(labels, expected)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_table_on_automatic_axes_is_not_gathered(rule, shape):
    mesh = Mesh(np.reshape(jax.devices("cpu"), shape), ("x", "y")[: len(shape)])
    rows = np.random.default_rng(1).normal(size=(40_000, 3)).astype("f4")
    scores = jax.device_put(rows, NamedSharding(mesh, PartitionSpec("x")))
    weights = np.linspace(1, 2, len(rows), dtype="f4")

    def evaluate(scores):
        return rule.predict_scores(scores), rule.evaluate_scores(scores, weights).fisher_unbinned

    program = jax.jit(evaluate).lower(scores).compile()
    gathered = re.findall(r"= \w+\[([\d,]+)\]\S* all-gather", program.as_text())
    assert 0 < max(np.prod(list(map(int, size.split(",")))) for size in gathered) < 1000
    labels, information = program(scores)
    assert_array_equal(labels, rule.predict_scores(rows))
    assert_allclose(information, (rows.T * weights) @ rows, rtol=1e-3)


def test_traced_fit_on_automatic_axes_returns_sharded_labels(base):
    scores, _ = sq.shard_rows(base.astype("f4"), mesh=Mesh(np.array(jax.devices("cpu")), "rows"))
    options = {"n_bins": 6, "criterion": sq.NormalizedTrace()}
    result = jax.jit(lambda x: sq.fit_quantizer(sq.ScoreSample(x), **options))(scores)
    assert result.labels.sharding.spec == PartitionSpec("rows")
    rule = jax.device_get(result.quantizer)
    assert_array_equal(result.labels, np.argmax(base @ rule.slopes.T + rule.intercepts, axis=1))
    assert result.objective > 0.55


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_gradient_on_automatic_axes_matches_analytic_gradient(base, transform):
    scores, _ = sq.shard_rows(base.astype("f4"), mesh=Mesh(np.array(jax.devices("cpu")), "rows"))
    weights = np.linspace(1, 2, 400, dtype="f4")
    gradient = jax.grad(transform(lambda x: jnp.trace(sq.fisher_information(x, weights))))(scores)
    assert_allclose(gradient, 2 * weights[:, None] * base, rtol=1e-5)


FORK_SCRIPT = """
import multiprocessing
import jax, numpy as np
import scorequant_jax as sq

rows = np.random.default_rng(0).normal(size=(40, 1))

def predict():
    return sq.Quantizer(np.zeros(1), np.array([[0.0], [1.0]]), np.zeros(2)).predict_scores(rows)

def fit():
    return sq.optimize_partition(rows, n_bins=2)

def run_forked(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(function).get(120)
        except sq.RefusalError as error:
            return error

print((run_forked(predict) == (rows[:, 0] > 0)).all())
jax.numpy.ones(3).block_until_ready()
print(run_forked(predict), run_forked(fit), sep="\\n")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs the fork start method")
def test_forked_child_raises_only_if_parent_started_jax():
    before, *errors = subprocess.check_output([sys.executable, "-c", FORK_SCRIPT]).splitlines()
    assert before == b"True"
    assert [b'"spawn"' in error for error in errors] == [True, True]
