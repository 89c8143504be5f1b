"""Compiled programs and checkpoints follow what a user's code computes now."""

import itertools
import json
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from numpy.testing import assert_allclose

import scorequant_jax as sq
from scorequant_jax.selection import rank_configs
from scorequant_jax.selection.bins import folds
from scorequant_jax.solvers import checkpoint, driver

LABELS = np.arange(400) % 6


@pytest.fixture
def state():
    """Mutable settings, which stand in for a script's globals."""
    return types.SimpleNamespace(factor=1.0, direction=np.array([1.0, 0.0, 0.0]))


@pytest.fixture
def criterion(state):
    class Projection(sq.Criterion):
        def value(self, binned, full):
            return state.factor * (state.direction @ binned @ state.direction)

    return Projection()


def get_digest(config):
    return config._resolve(6, 3)._code_digest


def test_report_follows_changed_globals(base, dtype, state, criterion):
    binned, scores = oracle.binned(base, LABELS), base.astype(dtype)
    state.direction = state.direction.astype(dtype)
    for factor, column in [(1.0, 0), (2.0, 0), (2.0, 1)]:
        state.factor, state.direction[:] = factor, np.eye(3)[column]
        report = sq.information_report(scores, LABELS, criterion=criterion)
        assert_allclose(report.objective, factor * binned[column, column], rtol=1e-3)


def test_new_traced_function_follows_changed_globals(base, state, criterion):
    responsibilities = np.eye(6, dtype="f4")[LABELS]
    for column in (0, 1):
        state.direction[:] = np.eye(3)[column]
        loss = jax.jit(lambda x: sq.nn.information_loss(x, responsibilities, criterion=criterion))
        assert_allclose(-loss(base), oracle.binned(base, LABELS)[column, column], rtol=0.01)


def test_profiled_subclass_follows_changed_globals(state):
    class Scaled(sq.ProfiledDOptimality):
        def measure(self, information):
            return state.factor * super().measure(information)

    for state.factor in (1.0, 3.0):
        value = Scaled(0).value(np.diag([2.0, 5.0]), 8 * np.eye(2))
        assert_allclose(value, state.factor * np.log(2))


def test_unchanged_criterion_compiles_once(base, criterion, caplog):
    sq.information_report(base, LABELS, criterion=criterion)
    with jax.log_compiles():
        sq.information_report(base, LABELS, criterion=type(criterion)())
    assert "Compiling" not in caplog.text


def test_fit_follows_changed_schedule(base, state):
    config = sq.SoftVoronoiConfig(max_iter=20, temperature=lambda step: 0.1 * state.factor)
    for state.factor in (1.0, 2.0):
        result = sq.fit_quantizer(sq.ScoreSample(base), n_bins=6, config=config)
        assert_allclose(result.trace.temperatures, 0.1 * state.factor)


def test_new_score_function_follows_changed_globals(state):
    def compute_scores(x):
        return state.factor * x

    score = jax.jit(sq.ScoreFunction.score)
    for state.factor in (1.0, 2.0):
        provider = sq.ScoreFunction(compute_scores)
        assert provider.score(np.ones(1)) == score(provider, jnp.ones(1)) == state.factor


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda rate: optax.MultiSteps(optax.adam(rate), 2),
        lambda rate: optax.MultiSteps(optax.adam(rate), 2).gradient_transformation(),
        lambda rate: optax.inject_hyperparams(optax.sgd)(rate),
        lambda rate: optax.noisy_sgd(0.1, key=jax.random.key(int(10 * rate))),
        lambda rate: optax.chain(optax.lbfgs(), optax.scale(rate)),
    ],
)
def test_optimizer_digest_depends_only_on_computation(make_optimizer):
    first, same, other = (
        get_digest(sq.SoftVoronoiConfig(optimizer=make_optimizer(rate))) for rate in (0.1, 0.1, 0.2)
    )
    assert first == same != other


def test_digest_is_equal_in_another_process():
    config = "sq.SoftVoronoiConfig(optimizer=optax.MultiSteps(optax.adamw(0.1), 2))"
    program = f"import optax, scorequant_jax as sq; print({config}._resolve(6, 3)._code_digest)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    optimizer = optax.MultiSteps(optax.adamw(0.1), 2)
    assert output.strip() == get_digest(sq.SoftVoronoiConfig(optimizer=optimizer))


@pytest.mark.parametrize("change", ["nothing", "global", "value", "rate"])
def test_search_checkpoint_is_reused_only_for_same_code(
    base, state, criterion, change, tmp_path, monkeypatch
):
    fold_counter, fit = itertools.count(), sq.fit_quantizer(sq.ScoreSample(base), n_bins=6)
    monkeypatch.setattr(folds, "fit_quantizer", lambda *_, **__: (next(fold_counter), fit)[1])
    monkeypatch.setattr("scorequant_jax.selection.bins.search.fit_quantizer", lambda *_, **__: fit)

    def search(rate=0.1):
        optimizer = optax.MultiSteps(optax.adam(rate), 2).gradient_transformation()
        configs, path = {"soft": sq.SoftVoronoiConfig(optimizer=optimizer)}, tmp_path / "a.json"
        options = {"n_bins": 6, "n_folds": 2, "criterion": criterion, "checkpoint": path}
        rank_configs(sq.ScoreSample(base), configs, **options)
        assert json.loads(path.read_text())["version"] == 1

    search()
    if change == "global":
        state.direction[1] = 1
    elif change == "value":
        monkeypatch.setattr(type(criterion), "value", lambda self, binned, full: binned[2, 2])
    search(0.2 if change == "rate" else 0.1)
    assert next(fold_counter) == (2 if change == "nothing" else 4)


@pytest.mark.parametrize("factor", [1.0, 2.0])
def test_fit_checkpoint_is_resumed_only_for_same_code(
    base, state, factor, tmp_path, monkeypatch, no_dry_run
):
    class Scaled(sq.NormalizedTrace):
        def measure(self, information):
            return state.factor * super().measure(information)

    monkeypatch.setattr(checkpoint, "_MIN_INTERVAL_SECONDS", 0)
    options = {"n_bins": 6, "criterion": Scaled(), "checkpoint": tmp_path / "fit.npz"}
    resumed, load_state = [], checkpoint.SolverCheckpoint.load_state

    def interrupt(*arguments):
        raise KeyboardInterrupt

    def record_load(*arguments):
        n_done, stored = load_state(*arguments)
        resumed.append(stored is not None)
        return n_done, stored

    monkeypatch.setattr(checkpoint.SolverCheckpoint, "load_state", record_load)
    monkeypatch.setattr(driver, "_finish", interrupt)
    for state.factor in (1.0, factor):
        with pytest.raises(KeyboardInterrupt):
            sq.fit_quantizer(sq.ScoreSample(base), **options)
    assert any(resumed) == (factor == 1)
