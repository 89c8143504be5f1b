"""The pure functions of plain arrays, their use in Flax NNX, and conversions from and to fits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import scorequant_jax as sq

KEY = jax.random.key(0)


def test_assign_bins_is_softmax_of_standardized_logits(base):
    weight, bias = map(np.asarray, sq.nn.init_bins(3, 6, key=KEY))
    constants = {"origin": np.float32([1, -2, 0]), "scale": np.float32([0.5, 1, 2])}
    logits = (base - constants["origin"]) @ (weight * constants["scale"]).T + bias
    actual = sq.nn.assign_bins(weight, bias, base, temperature=0.5, **constants)
    assert_allclose(actual, softmax(logits / 0.5, 1), atol=1e-5)
    quantizer = sq.nn.harden_bins(weight, bias, **constants)
    assert_array_equal(quantizer.predict_scores(base), logits.argmax(1))


class Bins(nnx.Module):
    def __init__(self, rngs):
        self.weight, self.bias = map(nnx.Param, sq.nn.init_bins(3, 6, key=rngs.params()))
        self.running = nnx.BatchStat(sq.nn.RunningMoments(3, 6))

    def __call__(self, scores):
        shares = sq.nn.assign_bins(self.weight[...], self.bias[...], scores)
        loss, running = self.running.get_value().loss(scores, shares)
        self.running.set_value(running)
        return loss


def test_nnx_module_trains(base):
    model = Bins(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def run_step(model, optimizer, batch):
        optimizer.update(model, nnx.grad(Bins.__call__)(model, batch))

    def compute_retention():
        quantizer = sq.nn.harden_bins(model.weight[...], model.bias[...])
        return oracle.retention(base, quantizer.predict_scores(base))

    before = compute_retention()
    with jax.numpy_dtype_promotion("standard"):
        for batch in np.tile(np.float32(base).reshape(4, 100, 3), (50, 1, 1)):
            run_step(model, optimizer, batch)
    assert compute_retention() > max(before + 0.05, 0.56)
    assert model.running.get_value().mass == pytest.approx(10)


@pytest.mark.parametrize("is_routed", [False, True])
def test_hardened_layer_keeps_criterion_in_reports_and_files(base, tmp_path, is_routed):
    features = base[:, :2] if is_routed else base
    layer = sq.nn.SoftQuantizer(features.shape[1], 6, key=KEY)
    criterion = sq.ProfiledDOptimality(2, prior={0: 0.1})
    quantizer = layer.harden(criterion, score_names=("a", "b", "c") if is_routed else None)
    labels = np.asarray(layer(features).argmax(1))
    binned = oracle.binned(base, labels) + np.diag([100, 0, 0])
    for candidate in (quantizer, sq.Quantizer.load(quantizer.save(tmp_path / "layer.sqz"))):
        report = candidate.evaluate_scores(base, routing_scores=features)
        assert report.objective == pytest.approx(np.log(oracle.schur(binned, [2])[0, 0]))


def test_layer_at_trace_temperature_reproduces_hardening_gap(base):
    result = sq.fit_quantizer(sq.ScoreSample(base), n_bins=6, criterion=sq.ProfiledDOptimality(0))
    layer = sq.nn.SoftQuantizer.from_quantizer(result.quantizer)
    shares = np.float64(layer(base, temperature=result.trace.temperatures[-1]))
    sums = shares.T @ base
    soft, full = (
        oracle.schur(x, [0])[0, 0] for x in (sums.T / shares.sum(0) @ sums, base.T @ base)
    )
    gap = soft / full - result.train_report.profiled.geometric_mean_retention
    assert abs(gap) > 1e-4 and result.hardening_gap == pytest.approx(gap, abs=1e-5)


def test_layer_from_quantizer_keeps_derivative_by_origin():
    def compute_logit(origin):
        rule = sq.Quantizer(origin, jnp.array([[0.0], [3.0]]), jnp.zeros(2))
        shares = sq.nn.SoftQuantizer.from_quantizer(rule)(jnp.ones(1))
        return jnp.log(shares[1] / shares[0])

    assert_allclose(jax.jit(jax.grad(compute_logit))(jnp.full(1, 0.5)), [-3], rtol=1e-5)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"weight": np.ones(3)}, r"weight must have shape \[n_bins, n_features\]"),
        ({"bias": np.ones(3)}, r"bias must have shape \[6\]"),
        ({"scale": np.ones(6)}, r"scale must have shape \[3\]"),
    ],
)
def test_wrong_shape_raises(base, arrays, message):
    arrays = {"weight": np.ones((6, 3)), "bias": np.ones(6)} | arrays
    with pytest.raises(sq.ContractError, match=message):
        sq.nn.assign_bins(features=base, **arrays)
