"""Initial quantizers, learning rate schedules, and optimizers that take extra arguments."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from tasks.test_fit_quantizer import PAIRS, fit_scores

import scorequant_jax as sq


def make_random_quantizer(scores, criterion):
    centers = scores[:6]
    return sq.Quantizer(scores[7], 2 * centers, -(centers**2).sum(1), criterion=criterion)


@pytest.mark.parametrize("pair", ["exchange", "kmeans", "soft profiled"])
def test_initial_quantizer_is_refined_and_never_worsened(base, pair):
    initial = make_random_quantizer(base, PAIRS[pair][1])
    report = initial.evaluate_scores(base, np.ones(400))
    result = fit_scores(base, pair=pair, initial_quantizer=initial)
    assert result.objective > (report.profiled or report).objective + 0.01
    best = fit_scores(base, pair=pair)
    assert (
        fit_scores(base, pair=pair, initial_quantizer=best.quantizer).objective
        >= best.objective - 1e-12
    )


def test_soft_training_starts_at_initial_quantizer_matched_by_name(base):
    initial = make_random_quantizer(base, PAIRS["soft profiled"][1])
    expected = initial.evaluate_scores(base, np.ones(400)).profiled.objective
    arrays = {"origin": initial.origin[::-1], "slopes": initial.slopes[:, ::-1]}
    initial = dataclasses.replace(initial, parameter_names=("c", "b", "a"), **arrays)
    frame, config = (
        pd.DataFrame(base, columns=["a", "b", "c"]),
        sq.SoftVoronoiConfig(learning_rate=1e-12),
    )
    result = fit_scores(frame, pair="soft profiled", config=config, initial_quantizer=initial)
    assert_allclose(result.objective, expected)
    assert_allclose(result.trace.hard_objective, expected, atol=0.03)  # on the leaves


def test_mismatched_initial_quantizer_is_rejected(base):
    initial = make_random_quantizer(base, None)
    with pytest.raises(sq.ContractError, match="initial_quantizer must have n_bins=7"):
        fit_scores(base, n_bins=7, initial_quantizer=initial)
    with pytest.raises(TypeError, match="must be a Quantizer; got ndarray"):
        fit_scores(base, initial_quantizer=initial.slopes)


def test_learning_rate_schedule_sets_each_step(base):
    config = sq.SoftVoronoiConfig(learning_rate=lambda step: 0.5 * (step >= 8), max_iter=16)
    assert jax.jit(lambda config: config.learning_rate(9))(config) == 0.5
    objectives = fit_scores(base, config=config).trace.hard_objective
    assert len(set(objectives[:8])) == 1 and objectives[-1] != objectives[0]


def test_optimizer_gets_known_extra_arguments_and_is_refused_for_others(base):
    def create_config(update):
        optimizer = optax.GradientTransformationExtraArgs(lambda params: (), update)
        return sq.SoftVoronoiConfig(optimizer=optimizer, max_iter=5)

    def update(updates, state, params, *, value, grad, value_fn):
        mismatch = abs(value_fn(params) - value)
        return jnp.where(mismatch < 1e-9, -0.01 * grad, np.nan), state

    assert fit_scores(base, config=create_config(update)).converged
    with pytest.raises(sq.RefusalError, match=r"extra arguments value, grad.*'hessian'"):
        fit_scores(base, config=create_config(lambda *_, hessian, **extra: None))
