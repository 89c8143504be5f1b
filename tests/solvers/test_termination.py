"""`converged`, and the reason that a result's summary gives if it is false."""

import jax
import numpy as np
import optax
import pytest
from tasks.test_fit_quantizer import fit_scores

import scorequant_jax as sq
from scorequant_jax.solvers.exchange import search
from scorequant_jax.tasks import pipeline


@pytest.mark.parametrize("pair", ["exchange", "lloyd", "kmeans", "scalar", "soft profiled"])
def test_default_fit_converges(base, pair):
    result = fit_scores(base[:, :1] if pair == "scalar" else base, pair=pair)
    assert result.converged is True and result.to_dict()["converged"] is True
    assert "did not converge" not in str(result)


def test_max_iter_is_reported(base):
    labels, config = np.arange(400) % 6, sq.DExchangeConfig(max_iter=1)
    partition = sq.optimize_partition(base, n_bins=6, config=config, initial_labels=labels)
    for result in (partition, fit_scores(base, pair="kmeans", config=sq.KMeansConfig(max_iter=0))):
        assert result.converged is False and "stopped at max_iter" in str(result)


def test_round_limit_is_reported(base, monkeypatch, retrace):
    monkeypatch.setattr(search, "_MAX_ROUNDS", -1)
    jax.clear_caches()
    result = sq.optimize_partition(base, n_bins=6)
    jax.clear_caches()
    assert result.converged is False and "limit on rounds" in str(result)


def test_nan_training_is_reported_and_zero_temperature_is_finite(base):
    def fit(learning_rate):
        schedule = optax.cosine_decay_schedule(0.3, 15)
        optimizer = optax.sgd(learning_rate)
        config = sq.SoftVoronoiConfig(optimizer=optimizer, temperature=schedule, max_iter=20)
        return fit_scores(base, config=config)

    result = fit(np.nan)
    assert result.converged is False and "NaN or infinite in training" in str(result)
    result = fit(0.01)
    assert result.converged is True and abs(result.hardening_gap) < 1e-3


def test_failed_traced_fit_has_not_converged(base):
    fit = jax.vmap(lambda scores: sq.optimize_partition(scores, n_bins=6).converged)
    assert fit(np.stack([base, np.nan * base]).astype(np.float32)).tolist() == [True, False]


def test_more_bins_than_rows_raises_before_compilation(base, monkeypatch):
    monkeypatch.delattr(pipeline, "whiten_for_criterion")
    with pytest.raises(sq.ContractError, match="n_bins=5000, but there are only 50"):
        sq.optimize_partition(base[:50], n_bins=5000)
    with pytest.raises(sq.ContractError, match="n_bins=500, but there are only 50"):
        fit_scores(base[:50], n_bins=500, pair="soft")
