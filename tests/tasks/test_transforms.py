"""The solver under JAX transforms, and its tracing and compilation counts."""

import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scorequant_jax as sq
from scorequant_jax._base import progress as _progress
from scorequant_jax._kernels import compilation as _compilation
from scorequant_jax.solvers import driver


def fit_partition(scores, weights=None, key=None):
    return sq.optimize_partition(scores, n_bins=6, weights=weights, key=key)


def test_jit_matches_eager_result_without_callbacks(base):
    config = sq.MahalanobisLloydConfig(solver_restarts=2)

    def fit(scores, key):
        result = sq.optimize_partition(scores, n_bins=6, config=config, key=key)
        return result, result.compile_quantizer().predict_scores(scores)

    arguments = jnp.asarray(base), jax.random.key(5)
    with jax.checking_leaks():
        traced = jax.jit(fit).trace(*arguments)
    result, predicted = traced.lower().compile()(*arguments)
    assert_array_equal(result.labels, fit(*arguments)[0].labels)
    assert_array_equal(predicted, result.labels)
    assert result.status == sq.Status.OK
    assert result.exchange_stable is True

    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in program
    assert all("HIGHEST" in line for line in program.splitlines() if "dot_general" in line)


def test_vmap_matches_loop_and_isolates_invalid_member(base):
    scores = jnp.stack([base, base**3, base]).at[2, 11, 1].set(jnp.nan)
    weights = (
        jnp.asarray(np.random.default_rng(0).poisson(1.0, (3, 400)), "float32").at[2, 11].set(1)
    )
    keys = jax.random.split(jax.random.key(0), 3)
    batch = jax.vmap(fit_partition)(scores, weights, keys)
    for index in range(2):
        expected = fit_partition(scores[index], weights[index], keys[index])
        assert_array_equal(batch.labels[index], expected.labels)
        assert_allclose(batch.objective[index], expected.objective, rtol=1e-5)
    assert batch.status.tolist() == [0, 0, sq.Status.BAD_SCORE]
    assert np.isnan(batch.objective[2])
    assert (batch.labels[2] == -1).all()
    with pytest.raises(sq.ContractError, match=r"member 2: scores\[11, 1\]"):
        batch.raise_for_status()


def test_retention_gradient_holds_labels_fixed(base, x64):
    gradient = jax.grad(lambda s: fit_partition(s).train_report.geometric_mean_retention)(base)
    labels, step = (
        fit_partition(base).labels,
        1e-6 * np.random.default_rng(1).normal(size=base.shape),
    )
    change = oracle.retention(base + step, labels) - oracle.retention(base - step, labels)
    assert_allclose(np.sum(np.asarray(gradient) * step), change / 2, rtol=1e-5)


def test_traced_call_on_captured_float64_keeps_x64_disabled(base):
    assert jax.jit(lambda: sq.fisher_information(base))().dtype == jnp.float32
    assert fit_partition(base).objective.dtype == np.float64
    assert jnp.ones(1).dtype == jnp.float32


def test_traced_prediction_labels_non_finite_rows_minus_one(base):
    quantizer = fit_partition(base).compile_quantizer()
    labels = jax.jit(sq.Quantizer.predict_scores)(
        quantizer, jnp.asarray(base[:3]).at[1, 0].set(jnp.inf)
    )
    assert labels.tolist() == [
        quantizer.predict_scores(base[0]),
        -1,
        quantizer.predict_scores(base[2]),
    ]


def test_key_overrides_seed(base):
    for seed in range(4):
        by_seed = sq.optimize_partition(base, n_bins=6, config=sq.DExchangeConfig(seed=seed))
        for key in (jax.random.key(seed), jax.random.PRNGKey(seed)):
            by_key = sq.optimize_partition(
                base, n_bins=6, config=sq.DExchangeConfig(seed=99), key=key
            )
            assert_array_equal(by_key.labels, by_seed.labels)


class FakeStderr(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal = is_terminal

    def isatty(self):
        return self.is_terminal


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_prints_only_on_terminal_and_preserves_labels(base, monkeypatch, is_terminal):
    expected = fit_partition(base).labels
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(driver, "_FIRST_SLICE_WORK", 1)
    monkeypatch.setattr(sys, "stderr", stderr := FakeStderr(is_terminal))
    assert_array_equal(fit_partition(base).labels, expected)
    assert ("binning" in stderr.getvalue()) == is_terminal


def test_kernel_cache_evicts_least_recently_used_program(monkeypatch):
    monkeypatch.setattr(_compilation, "_MAX_CACHED_PROGRAMS", 2)
    traced_lengths = []

    @_compilation.jit_kernel()
    def sum_rows(rows):
        traced_lengths.append(len(rows))
        return rows.sum()

    assert [sum_rows(np.ones(n, "f4")) for n in (1, 2, 1, 3, 1, 2)] == [1, 2, 1, 3, 1, 2]
    assert traced_lengths == [1, 2, 3, 2]
