"""Use inside JAX: a training step against a minimal baseline, and `vmap` against a Python loop."""

import statistics
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import print_header, print_row

import scorequant_jax as sq


def time_interleaved(calls, n_rounds):
    """Return each call's median warm time. Calls are interleaved to cancel drift in CPU speed."""
    times = [[] for _ in calls]
    for _ in range(n_rounds + 1):
        for call, call_times in zip(calls, times, strict=True):
            start_time = time.perf_counter()
            jax.block_until_ready(call())
            call_times.append(time.perf_counter() - start_time)
    return [statistics.median(call_times[1:]) for call_times in times]


def compute_baseline_loss(probabilities, scores, weights, state):
    """Return the negative log determinant, without whitening, ridge or validation."""
    sums = probabilities.T @ (weights[:, None] * scores)
    return -jnp.linalg.slogdet(sums.T / (weights @ probabilities) @ sums)[1], state


def compute_batch_loss(probabilities, scores, weights, state):
    """Return `information_loss` on one batch."""
    return sq.nn.information_loss(scores, probabilities, weights), state


def compute_running_loss(probabilities, scores, weights, state):
    """Return the loss of `RunningMoments`."""
    return state.loss(scores, probabilities, weights)


def compute_full_loss(probabilities, scores, weights, state):
    """Return the running retention loss with every option."""
    criterion = sq.ProfiledDOptimality(0, prior={1: 0.1}, mc_uncertainty=True)
    options = {"mask": weights > 0, "criterion": criterion, "total_weight": 1e5}
    return state.retention_loss(scores, probabilities, weights, **options)


class PlainBins(eqx.Module):
    """The pure functions, as another library would hold their arrays."""

    arrays: tuple[jax.Array, jax.Array]

    def __call__(self, features):
        """Return the responsibilities."""
        return sq.nn.assign_bins(*self.arrays, features)


def make_training_step(head, loss, n_rows, width, n_columns, n_bins):
    """Return one Adam step on `head` after two hidden layers, or on `head` alone if `width=0`."""
    key, optimizer = jax.random.key(0), optax.adam(1e-3)
    network = eqx.nn.Identity()
    if width:
        network = eqx.nn.MLP(n_columns, width, width, 1, final_activation=jax.nn.relu, key=key)
    parameters, static = eqx.partition((network, head), eqx.is_array)

    def compute_loss(parameters, scores, *args):
        network, head = eqx.combine(parameters, static)
        return loss(jax.vmap(lambda row: head(network(row)))(scores), scores, *args)

    @jax.jit
    def run_step(parameters, optimizer_state, *batch):
        gradient, state = jax.grad(compute_loss, has_aux=True)(parameters, *batch)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(parameters, updates), optimizer_state, state

    batch = jax.random.normal(key, (n_rows, n_columns)), jnp.ones(n_rows)
    arguments = (
        parameters,
        optimizer.init(parameters),
        *batch,
        sq.nn.RunningMoments(n_columns, n_bins),
    )
    return lambda: run_step(*arguments)


def print_training_steps():
    """Print the step time of `SoftQuantizer` with each loss, relative to the baseline."""
    print_header(
        "batch | width | d | K | baseline, ms | `information_loss` | `RunningMoments` "
        "| `assign_bins` | every option"
    )
    for sizes in [
        (256, 64, 3, 10),
        (1024, 64, 3, 10),
        (2000, 100, 4, 10),
        (4096, 128, 8, 32),
        (256, 0, 3, 10),
        (4096, 0, 3, 10),
    ]:
        width, n_bins, key = sizes[1] or sizes[2], sizes[3], jax.random.key(1)
        layer = sq.nn.SoftQuantizer(width, n_bins, key=key)
        baseline_head = eqx.nn.Sequential(
            [eqx.nn.Linear(width, n_bins, key=key), eqx.nn.Lambda(jax.nn.softmax)]
        )
        pairs = [
            (baseline_head, compute_baseline_loss),
            (layer, compute_batch_loss),
            (layer, compute_running_loss),
            (PlainBins((layer.weight, layer.bias)), compute_batch_loss),
            (layer, compute_full_loss),
        ]
        baseline_time, *times = time_interleaved(
            [make_training_step(*pair, *sizes) for pair in pairs], 500
        )
        print_row(
            *map(str, sizes),
            f"{baseline_time * 1e3:.2f}",
            *(f"{seconds / baseline_time:.2f}x" for seconds in times),
        )


def time_bootstrap(n_rows, criterion):
    """Return the times of 256 fits with Poisson weights, under `vmap` and in a Python loop."""
    rng = np.random.default_rng(0)
    scores, weights = (
        jnp.float32(rng.normal(size=(n_rows, 2))),
        jnp.float32(rng.poisson(1, (256, n_rows))),
    )

    def fit(weights):
        return sq.fit_quantizer(
            sq.ScoreSample(scores, weights), n_bins=4, criterion=criterion
        ).objective

    batched, weight_rows = jax.jit(jax.vmap(fit)), list(weights)
    return time_interleaved(
        [lambda: batched(weights), lambda: [fit(row) for row in weight_rows]], 3
    )


def print_bootstraps():
    """Print the speedup of `vmap` over the loop."""
    print_header("256 fits, K=4 | `vmap`, s | loop, s | ratio")
    for name, criterion in [("exchange", sq.DOptimality()), ("k-means", sq.NormalizedTrace())]:
        batched, loop = time_bootstrap(500, criterion)
        print_row(f"{name}, 500 x 2", f"{batched:.2f}", f"{loop:.2f}", f"{loop / batched:.1f}x")


if __name__ == "__main__":
    print_training_steps()
    print_bootstraps()
