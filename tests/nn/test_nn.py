"""`SoftQuantizer`, `information_loss` and `RunningMoments`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import scorequant_jax as sq
from scorequant_jax.nn import RunningMoments, SoftQuantizer, information_loss

KEY = jax.random.key(0)


@pytest.fixture
def layer():
    return SoftQuantizer(3, 6, key=KEY)


@pytest.fixture
def scores(base):
    return jnp.float32(base)


def softmax(logits):
    shares = np.exp(logits - logits.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def compute_binned_information(scores, shares, weights):
    sums = (shares * weights[:, None]).T @ scores
    return sums.T / (weights @ shares) @ sums


def test_layer_output_is_softmax_of_quantizer_logits(layer, scores, base):
    quantizer = layer.harden()
    expected = softmax(
        (base @ np.asarray(quantizer.slopes).T + np.asarray(quantizer.intercepts)) / 0.5
    )
    assert_allclose(layer(scores, temperature=0.5), expected, atol=1e-5)
    assert_allclose(jax.vmap(lambda s: layer(s, temperature=0.5))(scores), expected, atol=1e-5)
    assert layer(scores[0]).shape == (6,)
    assert_array_equal(quantizer.predict_scores(scores), layer(scores).argmax(1))


def test_straight_through_is_one_hot_with_softmax_gradient(layer, scores):
    hard = layer(scores, mode="straight_through")
    assert_array_equal(hard, np.eye(6)[layer.harden().predict_scores(scores)])

    def compute_gradient(mode):
        return jax.grad(lambda layer: layer(scores, mode=mode)[:, 0].sum())(layer).weight

    assert_allclose(compute_gradient("straight_through"), compute_gradient("soft"), rtol=1e-6)


def test_gumbel_samples_follow_softmax_distribution(scores):
    layer = SoftQuantizer(3, 6, key=KEY, mode="gumbel")
    draws = layer(jnp.tile(scores[:1], (20_000, 1)), key=KEY, temperature=0.1).argmax(1)
    assert_allclose(
        np.bincount(draws, minlength=6) / 20_000, layer(scores[0], mode="soft"), atol=0.01
    )


def test_inference_mode_disables_gumbel_noise(scores, base):
    layer = SoftQuantizer(3, 6, key=KEY, mode="gumbel")
    evaluated, dropout = eqx.nn.inference_mode((layer, eqx.nn.Dropout()))
    expected = softmax(base @ np.asarray(layer.weight).T + np.asarray(layer.bias))
    assert dropout.inference
    assert_allclose(evaluated(scores), expected, atol=1e-5)
    assert_allclose(jax.jit(lambda layer: layer(scores, key=KEY))(evaluated), expected, atol=1e-5)

    restored = eqx.nn.inference_mode(evaluated, value=False)
    assert eqx.tree_equal(restored, layer)
    assert np.abs(restored(scores, key=KEY) - expected).max() > 0.5


@pytest.mark.parametrize("value", [False, True])
def test_inference_mode_keeps_layer_differentiable_and_serializable(layer, scores, tmp_path, value):
    def compute_gradient(layer):
        return jax.grad(lambda layer: layer(scores)[:, 0].sum())(layer).weight

    switched = eqx.nn.inference_mode(layer, value)
    assert_array_equal(compute_gradient(switched), compute_gradient(layer))
    eqx.tree_serialise_leaves(tmp_path / "switched.eqx", switched)
    weight, bias, origin, scale = jax.tree.leaves(layer)
    eqx.tree_serialise_leaves(tmp_path / "arrays.eqx", (weight, bias, origin, scale))
    assert (tmp_path / "switched.eqx").read_bytes() == (tmp_path / "arrays.eqx").read_bytes()


def test_from_quantizer_round_trips_and_normalizes_weight_scale(base):
    frame = pd.DataFrame(base * [1e-8, 1, 1e8] + [0, 100, 0], columns=["a", "b", "c"]).astype("f4")
    result = sq.fit_quantizer(sq.ScoreSample(frame), n_bins=6)
    layer = SoftQuantizer.from_quantizer(result.quantizer)
    assert_array_equal(layer.harden().slopes, result.quantizer.slopes)
    assert_array_equal(layer.harden().predict_scores(frame[["c", "a", "b"]]), result.labels)
    assert_array_equal(layer(frame[["c", "a", "b"]]).argmax(1), result.labels)
    assert_array_equal(np.floor(np.abs(layer.weight).max(0)), 1)


def test_from_data_initializes_from_fitted_quantizer(scores):
    layer = SoftQuantizer.from_data(scores, 6, key=KEY)
    assert oracle.retention(scores, layer(scores).argmax(1)) > 0.6


def test_from_data_accepts_signed_weights(scores):
    weights = np.where(np.arange(400) % 10, 1, -0.2)
    layers = [SoftQuantizer.from_data(scores, 6, w, key=KEY) for w in (weights, abs(weights))]
    assert eqx.tree_equal(*layers)


def test_layer_and_running_moments_serialization_round_trips(scores, tmp_path):
    layer = SoftQuantizer.from_data(100 * scores + 7, 6, key=KEY)
    saved = layer, RunningMoments(3, 6).loss(scores, layer(scores))[1]
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", saved)
    template = SoftQuantizer(3, 6, key=jax.random.key(1)), RunningMoments(3, 6)
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(tmp_path / "model.eqx", template), saved)


@pytest.mark.parametrize("parameters", [jnp.float32, jnp.bfloat16])
def test_bfloat16_is_computed_in_float32(layer, scores, parameters):
    layer, half = jax.tree.map(lambda leaf: leaf.astype(parameters), layer), jnp.bfloat16(scores)
    assert_array_equal(layer(half), layer(jnp.float32(half)))
    assert_array_equal(layer.harden().predict_scores(half), layer(half).argmax(1))
    loss, gradient = jax.value_and_grad(lambda s: information_loss(s, jnp.bfloat16(layer(s))))(half)
    assert_allclose(loss, information_loss(scores, layer(scores)), atol=0.01)
    assert gradient.dtype == jnp.bfloat16
    assert np.isfinite(jnp.float32(gradient)).all()


@given(st.integers(0, 2**32 - 1))
def test_loss_equals_negated_objective(seed):
    rng = np.random.default_rng(seed)
    latent, weights = rng.normal(size=(400, 3)), rng.exponential(size=400)
    scores = latent @ rng.normal(size=(3, 3)) + rng.normal(size=3)
    shares = softmax(3 * np.c_[latent, -latent])
    binned, full = (
        compute_binned_information(scores, shares, weights),
        (scores.T * weights) @ scores,
    )
    for criterion, expected in [
        (None, np.linalg.slogdet(binned)[1]),
        (sq.ProfiledDOptimality((1,)), np.log(oracle.schur(binned, [1])[0, 0])),
        (sq.NormalizedTrace(), np.trace(np.linalg.solve(full, binned)) / 3),
        (sq.AOptimality(), -np.trace(np.linalg.solve(binned, full)) / 3),
    ]:
        assert_allclose(
            information_loss(scores, shares, weights, criterion=criterion), -expected, atol=1e-6
        )


def test_float32_loss_resolves_nearly_collinear_columns(layer, scores, base):
    shares, mixing = layer(scores), np.array([[1e-8, 0, 1], [0, 1e8, 0], [0, 0, 1e-3]])
    shift = information_loss(jnp.float32(base @ mixing), shares) - information_loss(scores, shares)
    assert_allclose(shift, -2 * np.log(1e-3), atol=1e-3)


def test_gradients_are_finite_with_empty_bins_and_padding(layer, scores):
    @jax.jit
    @jax.value_and_grad
    def compute_loss(layer, scores, weights):
        return information_loss(scores, layer(scores), weights)

    ones = jnp.ones(400)
    for bias in (-30.0, -100.0, -1e4):
        collapsed = eqx.tree_at(lambda layer: layer.bias, layer, layer.bias.at[1:].set(bias))
        assert all(
            np.isfinite(leaf).all()
            for leaf in jax.tree.leaves(compute_loss(collapsed, scores, ones))
        )
    for scale in (1e-30, 1e30):
        assert_allclose(
            compute_loss(layer, scores, scale * ones)[1].weight,
            compute_loss(layer, scores, ones)[1].weight,
            atol=1e-4,
        )
    weights = ones.at[5].set(0)
    padded, clean = (
        compute_loss(layer, scores.at[5].set(jnp.nan), weights),
        compute_loss(layer, scores, weights),
    )
    assert eqx.tree_equal(padded, clean, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "criterion",
    [
        sq.DOptimality(),
        sq.NormalizedTrace(),
        sq.AOptimality(),
        sq.EOptimality(),
        sq.ProfiledDOptimality((0,), prior=np.diag(np.float32([0, 1, 1]))),
    ],
    ids=lambda criterion: type(criterion).__name__,
)
def test_zero_weight_batch_has_zero_loss_and_gradient(layer, scores, criterion):
    def compute_loss(layer, scores, weights):
        return information_loss(scores, layer(scores), weights, criterion=criterion)

    loss, gradients = jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2)))(
        layer, scores.at[5].set(jnp.nan), jnp.zeros(400)
    )
    assert loss == 0
    for gradient in jax.tree.leaves(gradients):
        assert_array_equal(gradient, 0)


def test_zero_weight_batch_keeps_running_moments(layer, scores, base):
    @jax.jit
    def run_step(running, weights):
        return jax.value_and_grad(
            lambda layer: running.loss(scores, layer(scores), weights), has_aux=True
        )(layer)

    initial = RunningMoments(3, 6)
    (_, updated), _ = run_step(initial, jnp.ones(400))
    binned = compute_binned_information(base, np.asarray(layer(scores)), np.ones(400))
    for running, expected in [(initial, 0), (updated, -np.linalg.slogdet(binned)[1])]:
        (loss, after), gradient = run_step(running, jnp.zeros(400))
        assert_allclose(loss, expected, atol=1e-3)
        assert eqx.tree_equal(after, running)
        assert eqx.tree_equal(gradient, jax.tree.map(jnp.zeros_like, layer))
    assert_array_equal(initial.shares, 0)
    assert information_loss(scores, layer(scores), jnp.zeros(400)) == 0


def test_running_moments_equal_exponential_moving_average(layer, scores, base):
    running, shares = RunningMoments(3, 6, decay=0.5), layer(scores)
    for rows in np.split(np.arange(400), 4):
        loss, running = running.loss(scores[rows], shares[rows])
    weights = np.repeat([1, 2, 4, 8], 100) / 15
    assert_allclose(
        loss,
        -np.linalg.slogdet(compute_binned_information(base, np.asarray(shares), weights))[1],
        atol=1e-3,
    )
    assert_allclose(running.factor.T @ running.factor, (base.T * weights) @ base, atol=1e-4)
    assert_allclose(running.shares, weights @ np.asarray(shares) / 100, atol=1e-6)

    invalid_loss, after = jax.jit(RunningMoments.loss)(
        running, scores[:100].at[0].set(jnp.nan), shares[:100]
    )
    assert np.isnan(invalid_loss)
    assert eqx.tree_equal(after, running)


def test_training_with_batch_size_two_improves_retention(layer):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, 6000))
    batches = jax.random.normal(KEY, (6000, 2, 3))

    def run_step(carry, batch):
        layer, running, state = carry
        gradient, running = jax.grad(lambda layer: running.loss(batch, layer(batch)), has_aux=True)(
            layer
        )
        updates, state = optimizer.update(gradient, state)
        return (eqx.apply_updates(layer, updates), running, state), None

    with jax.numpy_dtype_promotion("standard"):
        initial = layer, RunningMoments(3, 6, decay=0.99), optimizer.init(layer)
        trained = jax.lax.scan(run_step, initial, batches)[0][0]
    rows = batches.reshape(-1, 3)
    before, after = (oracle.retention(rows, model(rows).argmax(1)) for model in (layer, trained))
    assert before < 0.53 < 0.565 < after


def test_vmap_axis_name_matches_full_batch(layer, scores):
    def run_step(axis_name, rows):
        def compute_loss(layer):
            return RunningMoments(3, 6, axis_name=axis_name).loss(rows, layer(rows))

        (value, running), gradient = jax.value_and_grad(compute_loss, has_aux=True)(layer)
        return (
            value,
            running.sums,
            gradient if axis_name is None else jax.lax.pmean(gradient, axis_name),
        )

    sorted_scores = scores[jnp.argsort(scores[:, 0])]
    shards = jax.vmap(lambda rows: run_step("data", rows), axis_name="data")(
        sorted_scores.reshape(4, 100, 3)
    )
    for actual, expected in zip(
        jax.tree.leaves(shards), jax.tree.leaves(run_step(None, sorted_scores)), strict=True
    ):
        assert_allclose(actual, np.broadcast_to(expected, actual.shape), atol=1e-4, rtol=1e-4)


def test_shard_map_gradient_matches_full_batch(layer, scores):
    mesh, replicated, rows = jax.make_mesh((4,), ("data",)), jax.P(), jax.P("data")

    def run_step(layer, running, scores):
        return jax.value_and_grad(lambda layer: running.loss(scores, layer(scores)), has_aux=True)(
            layer
        )

    sharded = jax.shard_map(
        run_step, mesh=mesh, in_specs=(replicated, replicated, rows), out_specs=replicated
    )
    sharded_scores = jax.device_put(scores, jax.NamedSharding(mesh, rows))
    (loss, _), gradient = jax.jit(sharded)(
        layer, RunningMoments(3, 6, axis_name="data"), sharded_scores
    )
    (expected, _), expected_gradient = run_step(layer, RunningMoments(3, 6), scores)
    assert_allclose(loss, expected, rtol=1e-5)
    assert_allclose(gradient.weight, expected_gradient.weight, atol=1e-5)


@pytest.mark.parametrize("n_dead", [0, 2, 5])
def test_revive_fills_dead_bins_and_increases_information(scores, n_dead):
    layer = SoftQuantizer.from_data(scores, 6, key=KEY)
    layer = eqx.tree_at(lambda layer: layer.bias, layer, layer.bias.at[:n_dead].set(-1e3))
    revived = layer.revive(scores.reshape(4, 100, 3))
    before, after = (
        np.trace(oracle.binned(scores, model(scores).argmax(1))) / 1200
        for model in (layer, revived)
    )
    assert np.bincount(revived(scores).argmax(1), minlength=6).min() > 10
    assert after > max(before + 0.05 * n_dead, 0.5) if n_dead else eqx.tree_equal(revived, layer)


def test_revive_supports_multiple_blocks(scores):
    layer = SoftQuantizer.from_data(scores, 6, key=KEY)
    layer = eqx.tree_at(lambda layer: layer.bias, layer, layer.bias.at[0].set(-1e3))
    once, twice = layer.revive(scores), layer.revive(jnp.stack([scores, scores]))
    assert (once(scores).argmax(1) == twice(scores).argmax(1)).all()


@pytest.mark.parametrize("transform", ["vmap", "shard_map", "shard_map_stacked_layers"])
def test_revive_with_axis_name_matches_full_batch(layer, scores, transform):
    layer = eqx.tree_at(lambda layer: layer.bias, layer, layer.bias.at[:2].set(-1e3))
    # The shards cover disjoint ranges of column 0, and the first has weight 0.
    scores, weights = scores[jnp.argsort(scores[:, 0])], jnp.repeat(jnp.arange(4.0), 100)

    def revive_shard(layer, rows, weights):
        return layer.revive(rows, weights, axis_name="data")

    mesh, sharded = jax.make_mesh((4,), ("data",)), jax.P("data")
    shards = scores.reshape(4, 100, 3), weights.reshape(4, 100)
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf] * 4), layer)
    if transform == "vmap":
        revived = jax.vmap(revive_shard, axis_name="data")(stacked, *shards)
    else:
        is_stacked = transform == "shard_map_stacked_layers"
        mapped = jax.shard_map(
            jax.vmap(revive_shard) if is_stacked else revive_shard,
            mesh=mesh,
            out_specs=sharded if is_stacked else jax.P(),
        )
        shards = jax.device_put(shards, jax.NamedSharding(mesh, sharded))
        stacked = jax.device_put(stacked, jax.NamedSharding(mesh, sharded))
        revived = jax.jit(mapped)(stacked if is_stacked else layer, *shards)

    expected = layer.revive(scores, weights)
    assert np.bincount(expected(scores[100:]).argmax(1), minlength=6).min() > 0
    for name in ("weight", "bias"):
        expected_values = np.ravel(getattr(expected, name))
        replicas = np.asarray(getattr(revived, name)).reshape(-1, expected_values.size)
        assert (replicas == replicas[0]).all()
        assert_allclose(replicas[0], expected_values, atol=1e-4)


def test_revive_without_axis_name_treats_sharded_layers_independently(layer, scores):
    layers = [
        eqx.tree_at(lambda layer: layer.bias, layer, layer.bias.at[:n_dead].set(-1e3))
        for n_dead in range(4)
    ]
    mesh, sharded = jax.make_mesh((4,), ("ensemble",)), jax.P("ensemble")
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    mapped = jax.shard_map(
        jax.vmap(lambda layer: layer.revive(scores)), mesh=mesh, out_specs=sharded
    )
    revived = jax.jit(mapped)(jax.device_put(stacked, jax.NamedSharding(mesh, sharded)))
    assert_allclose(revived.bias, [member.revive(scores).bias for member in layers], atol=1e-4)


def test_revive_is_noop_for_identical_rows(layer):
    assert eqx.tree_equal(layer.revive(jnp.ones((400, 3))), layer)


def test_invalid_input_raises(layer, scores):
    shares, diverged = layer(scores), jax.tree.map(lambda leaf: leaf * jnp.nan, layer)
    for call, message in [
        (lambda: layer(scores[:, :2]), "expected 3 features"),
        (lambda: layer(scores, temperature=0), "temperature"),
        (lambda: layer(scores, mode="hard"), "mode must be"),
        (lambda: layer(scores, mode="gumbel"), "requires a key"),
        (lambda: SoftQuantizer.from_quantizer(layer), "must be a Quantizer"),
        (diverged.harden, "diverged"),
        (lambda: information_loss(scores, shares[:9]), r"shape \[400"),
        (lambda: information_loss(scores.at[3, 1].set(jnp.inf), shares), r"scores\[3, 1\]"),
        (lambda: information_loss(scores, shares, -jnp.ones(400)), "negative"),
        (lambda: information_loss(scores, shares.at[4].set(jnp.nan)), "row 4"),
        (lambda: information_loss(scores, jnp.log(shares)), "row 0"),
        (lambda: information_loss(scores, 5 * shares), "sum to 1"),
        (lambda: RunningMoments(2, 6).loss(scores, shares), "n_parameters=2"),
        (lambda: RunningMoments(3, 6, decay=1), "decay"),
    ]:
        with pytest.raises(sq.ScoreQuantError, match=message):
            call()
    assert jax.jit(SoftQuantizer.harden)(diverged).status == sq.Status.BAD_RULE
