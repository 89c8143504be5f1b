"""An interrupted fit resumes from its checkpoint and returns the same result."""

import itertools

import jax
import numpy as np
import pytest

import scorequant_jax as sq
from scorequant_jax.solvers import checkpoint, driver

CONFIGS = {
    "exchange": sq.DExchangeConfig(solver_restarts=2, initializer_restarts=2),
    "soft": sq.SoftVoronoiConfig(max_iter=20, initializer_restarts=2),
}


@pytest.fixture
def fit(base, tmp_path, monkeypatch, no_dry_run):
    """A function that fits with a checkpoint after every step and returns (result, n_steps).

    It raises `KeyboardInterrupt` after `n_slices` slices.
    """
    for module, name in itertools.chain(
        itertools.product([driver], ["_FIRST_SLICE_WORK", "_SLICE_SECONDS"]),
        itertools.product([checkpoint], ["_MIN_INTERVAL_SECONDS", "_MIN_INTERVAL_RATIO"]),
    ):
        monkeypatch.setattr(module, name, 0)
    advance = driver._advance

    def run_fit(config, n_slices=None, scores=base):
        count = itertools.count()

        def advance_or_interrupt(*args):
            if next(count) == n_slices:
                raise KeyboardInterrupt
            return advance(*args)

        monkeypatch.setattr(driver, "_advance", advance_or_interrupt)
        options = {"n_bins": 6, "config": config, "checkpoint": tmp_path / "fit.npz"}
        return sq.fit_quantizer(sq.ScoreSample(scores), **options), next(count)

    return run_fit


@pytest.mark.parametrize("name", CONFIGS)
def test_fit_resumes_from_any_step(fit, tmp_path, name):
    expected, n_steps = fit(CONFIGS[name])
    for n_slices in range(1, n_steps):
        with pytest.raises(KeyboardInterrupt):
            fit(CONFIGS[name], n_slices)
        result, n_resumed_steps = fit(CONFIGS[name])
        assert n_resumed_steps <= n_steps - n_slices + 1
        jax.tree.map(np.testing.assert_array_equal, result, expected)
        assert list(tmp_path.iterdir()) == []


def test_mismatched_or_corrupt_checkpoint_is_rejected_and_preserved(
    fit, base, tmp_path, monkeypatch
):
    config, path = CONFIGS["exchange"], tmp_path / "fit.npz"
    expected, n_steps = fit(config)
    with pytest.raises(KeyboardInterrupt):
        fit(config, 3)
    valid_bytes = path.read_bytes()
    with pytest.raises(sq.ContractError, match="other data or settings"):
        fit(config, scores=base + 1)
    corrupted_bytes = (
        valid_bytes[: len(valid_bytes) // 2]
        + b"\xff" * 600
        + valid_bytes[len(valid_bytes) // 2 + 600 :]
    )
    for content in (valid_bytes[:-50], corrupted_bytes, b"my results"):
        path.write_bytes(content)
        with pytest.raises(sq.ContractError, match="corrupt or is not a checkpoint"):
            fit(config)
        assert path.read_bytes() == content

    path.write_bytes(valid_bytes)
    monkeypatch.setattr(sq, "__version__", "99")
    result, n_resumed_steps = fit(config)
    assert n_resumed_steps == n_steps and (result.labels == expected.labels).all()


def test_incompatible_state_structure_restarts_fit(fit, tmp_path):
    config, path = CONFIGS["exchange"], tmp_path / "fit.npz"
    expected, n_steps = fit(config)
    with pytest.raises(KeyboardInterrupt):
        fit(config, 3)
    with np.load(path) as stored:
        arrays = {name: stored[name] for name in stored if not name.endswith(".state.5")}
    np.savez(path, **arrays)
    result, n_resumed_steps = fit(config)
    assert n_resumed_steps == n_steps and (result.labels == expected.labels).all()
