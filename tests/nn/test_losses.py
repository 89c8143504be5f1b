"""The losses on minibatches: signed weights, Monte Carlo errors, masks and the total weight."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy.special import softmax

import scorequant_jax as sq
from scorequant_jax.nn import RunningMoments, information_loss, retention_loss

PRIOR = np.diag([0, 40.0, 90])
CRITERION = sq.ProfiledDOptimality(0, prior=PRIOR, mc_uncertainty=True)


def draw_batch(seed):
    """Return 400 scores, their responsibilities for 6 bins, and weights of both signs."""
    rng = np.random.default_rng(seed)
    latent = rng.normal(size=(400, 3))
    weights = rng.uniform(0.5, 1.5, 400) * np.where(np.arange(400) % 8, 1, -0.5)
    scores = latent @ (np.eye(3) + 0.2 * rng.normal(size=(3, 3))) + rng.normal(size=3)
    return scores, softmax(3 * np.c_[latent, -latent], 1), weights


def compute_expected_losses(scores, shares, weights, counts):
    """Return both losses for `CRITERION`, on a data set with `counts` copies of each row."""
    sums, variances = shares.T * (counts * weights) @ scores, (counts * (weights + weights**2))
    binned = sums.T / (variances @ shares) @ sums + PRIOR
    full = scores.T * (counts * weights) @ scores + PRIOR
    binned, full = (oracle.schur(matrix, [0])[0, 0] for matrix in (binned, full))
    return -np.log([binned, binned / full])


@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1), st.floats(1e-2, 1e4))
def test_losses_equal_those_of_rescaled_data_set(seed, multiplicity):
    scores, shares, weights = draw_batch(seed)
    mask = np.random.default_rng(seed).random(400) < 0.8
    expected = compute_expected_losses(scores, shares, weights, multiplicity * mask)
    options = {"criterion": CRITERION, "total_weight": multiplicity * weights[mask].sum()}
    scores[~mask], shares[~mask], weights[~mask] = np.nan, np.nan, np.nan
    batch = scores.reshape(4, 100, 3), shares.reshape(4, 100, 6), weights.reshape(4, 100)
    for loss, value in zip((information_loss, retention_loss), expected, strict=True):
        assert_allclose(loss(*batch, mask=mask.reshape(4, 100), **options), value, atol=1e-8)


def test_running_losses_equal_those_of_rescaled_average():
    scores, shares, weights = draw_batch(0)
    counts = np.repeat([1, 2, 4, 8], 100)
    expected = compute_expected_losses(scores, shares, weights, 5e3 * counts / (counts @ weights))
    methods = RunningMoments.loss, RunningMoments.retention_loss
    for method, value in zip(methods, expected, strict=True):
        running = RunningMoments(3, 6, decay=0.5)
        for rows in np.split(np.arange(400), 4):
            batch = (np.float32(x[rows]) for x in (scores, shares, weights))
            loss, running = method(running, *batch, criterion=CRITERION, total_weight=5e3)
        assert_allclose(loss, value, atol=1e-4)


def test_retention_gradient_matches_finite_differences(x64):
    point, rng = (*draw_batch(1), 5e3), np.random.default_rng(2)
    steps = [1e-6 * rng.normal(size=np.shape(x)) * x for x in point]
    steps[1] -= steps[1].mean(1, keepdims=True)  # responsibilities still sum to 1

    def compute_loss(scores, shares, weights, total):
        return retention_loss(scores, shares, weights, criterion=CRITERION, total_weight=total)

    def compute_expected(scores, shares, weights, total):
        return compute_expected_losses(scores, shares, weights, total / weights.sum())[1]

    gradients = jax.jit(jax.grad(compute_loss, (0, 1, 2, 3)))(*point)
    for index, (gradient, step) in enumerate(zip(gradients, steps, strict=True)):
        upper, lower = (
            compute_expected(*point[:index], point[index] + change, *point[index + 1 :])
            for change in (step, -step)
        )
        assert_allclose(np.sum(np.asarray(gradient) * step), (upper - lower) / 2, rtol=1e-4)


def test_cancelling_weights_gain_bounded_information():
    scores, shares = np.array([1.0, -1, 0]), np.array([[1.0, 0], [1, 0], [0, 1]])
    for negative in (0.5, 0.9, 0.999, 1, 1.5):
        weights = np.array([1, -negative, 100])
        loss = information_loss(scores + 3, shares, weights)
        assert np.exp(-loss) < 900 + 4 * (4**2 + negative * 2**2) / 0.97


def test_running_moments_recover_from_negative_first_batch():
    scores, shares, weights = (np.float32(x) for x in draw_batch(3))

    @jax.jit
    def run_step(running, weights):
        return jax.value_and_grad(lambda x: running.loss(scores, x, weights), has_aux=True)(shares)

    (loss, running), gradient = run_step(RunningMoments(3, 6), -weights / 9)
    assert np.isnan(loss) and (gradient == 0).all()
    (loss, _), gradient = run_step(running, weights)
    (expected, _), _ = run_step(RunningMoments(3, 6), weights * np.float32(0.9 / 1.9))
    assert_allclose(loss, expected, atol=1e-4)
    assert np.isfinite(gradient).all()


def test_shard_map_matches_full_batch_with_signed_weights():
    batch = [jnp.float32(x) for x in draw_batch(4)]
    mesh, rows = jax.make_mesh((4,), ("data",)), jax.P("data")

    def compute_loss(*batch):
        running = RunningMoments(3, 6, axis_name="data")
        return running.retention_loss(*batch, criterion=CRITERION, total_weight=5e3)[0]

    mapped = jax.jit(jax.shard_map(compute_loss, mesh=mesh, out_specs=jax.P()))
    expected = compute_expected_losses(*draw_batch(4), 5e3 / draw_batch(4)[2].sum())[1]
    assert_allclose(mapped(*jax.device_put(batch, jax.NamedSharding(mesh, rows))), expected, 1e-4)


def test_released_state_is_padded_on_loading(tmp_path):
    arrays = jnp.ones((6, 4)), jnp.eye(3), jnp.ones(())
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", arrays)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "state.eqx", RunningMoments(3, 6))
    assert eqx.tree_equal((loaded.sums, loaded.factor, loaded.mass), arrays)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.ones(400)}, "mask must be boolean"),
        ({"mask": np.ones(4, bool)}, r"mask.shape=\(4,\)"),
        ({"weights": np.ones((4, 100))}, r"weights.shape=\(4, 100\)"),
        ({"total_weight": 0}, "total_weight must be a positive"),
        ({"total_weight": np.ones(2)}, "total_weight must be a positive"),
        ({"responsibilities": np.ones((100, 4, 1))}, "same batch axes"),
    ],
)
def test_invalid_argument_raises(options, message):
    scores, shares, _ = draw_batch(0)
    with pytest.raises(sq.ContractError, match=message):
        information_loss(**{"scores": scores, "responsibilities": shares} | options)
