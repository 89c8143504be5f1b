"""Weight decay leaves a layer's standardization, and so its labels, unchanged."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

from scorequant_jax import Quantizer
from scorequant_jax.nn import SoftQuantizer


@pytest.fixture
def features(base):
    return (base * [0.01, 1, 100] + [0.02, -3, 50]).astype("f4")


@pytest.fixture
def layer(features):
    return SoftQuantizer.from_data(features, 6, key=jax.random.key(0))


def decay(layer, optimizer, n_steps=400, penalty=lambda leaf: 0 * leaf.sum()):
    compute_gradient = jax.grad(lambda layer: sum(map(penalty, jax.tree.leaves(layer))))

    def run_step(carry, _):
        layer, state = carry
        updates, state = optimizer.update(compute_gradient(layer), state, layer)
        return (optax.apply_updates(layer, updates), state), None

    with jax.numpy_dtype_promotion("standard"):
        return jax.lax.scan(run_step, (layer, optimizer.init(layer)), length=n_steps)[0][0]


def test_adamw_changes_no_label(layer, features, tmp_path):
    decayed = decay(layer, optax.adamw(0.01, weight_decay=0.1))
    np.testing.assert_allclose(decayed.weight, layer.weight * 0.999**400, rtol=1e-4)
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", decayed)
    template = SoftQuantizer(3, 6, key=jax.random.key(1))
    for result in (decayed, eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", template)):
        assert_array_equal([result.origin, result.scale], [layer.origin, layer.scale])
        assert_array_equal(result(features).argmax(1), layer(features).argmax(1))


def test_standardization_survives_decay_to_underflow(layer):
    decayed = decay(layer, optax.adamw(0.1, weight_decay=1.0), n_steps=2000)
    assert np.abs(decayed.weight).max() < 1e-30
    assert_array_equal([decayed.origin, decayed.scale], [layer.origin, layer.scale])


def add_coupled_decay(optimizer):
    return lambda rate, strength: (
        optax.chain(optax.add_decayed_weights(strength), optimizer(rate)),
        lambda leaf: 0 * leaf.sum(),
    )


REGULARIZERS = {
    "coupled adam": add_coupled_decay(optax.adam),
    "coupled momentum": add_coupled_decay(lambda rate: optax.sgd(rate, momentum=0.9)),
    "coupled lion": add_coupled_decay(optax.lion),
    "L2": lambda rate, strength: (optax.adam(rate), lambda leaf: strength * (leaf**2).sum()),
    "L1": lambda rate, strength: (optax.adam(rate), lambda leaf: strength * abs(leaf).sum()),
}


@pytest.mark.parametrize("name", REGULARIZERS)
def test_standardization_survives_regularization_of_all_leaves(layer, name):
    def regularize(rate, strength):
        optimizer, penalty = REGULARIZERS[name](rate, strength)
        return decay(layer, optimizer, 5000, penalty)

    rates, strengths = np.meshgrid([1e-4, 1e-3, 1e-2, 0.125, 0.5], [1e-5, 1e-3, 1e-2, 0.1, 1])
    decayed = jax.jit(jax.vmap(regularize))(rates.ravel(), strengths.ravel())
    assert np.abs(decayed.weight).min() < 0.01
    assert_array_equal(decayed.origin, np.tile(layer.origin, (25, 1)))
    assert_array_equal(decayed.scale, np.tile(layer.scale, (25, 1)))


def test_origin_and_scale_can_be_masked(layer):
    def get_standardization(layer):
        return layer.origin, layer.scale

    mask = eqx.tree_at(get_standardization, jax.tree.map(lambda _: True, layer), (False, False))
    assert jax.tree.leaves(mask) == [True, True, False, False]


def test_file_of_plain_vectors_loads(layer, features, tmp_path):
    """Commit 2b17cd2 serialized a layer as these four arrays."""
    arrays = layer.weight, layer.bias, layer.origin, layer.scale
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", arrays)
    template = SoftQuantizer(3, 6, key=jax.random.key(1))
    loaded = eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", template)
    assert_array_equal(loaded(features), layer(features))


def test_float64_origin_is_exact(x64):
    origin = jnp.array([np.pi, 1e300, -1e-300])
    layer = SoftQuantizer.from_quantizer(Quantizer(origin, jnp.ones((6, 3)), jnp.zeros(6)))
    assert_array_equal(layer.origin, origin)
