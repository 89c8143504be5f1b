"""GPU requirements on the kernels, checked without a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from tasks.test_composition import CALLS, N_ROWS
from tasks.test_fit_quantizer import fit_scores

import scorequant_jax as sq
from scorequant_jax._kernels import backend, layout
from scorequant_jax._kernels.backend import Backend
from scorequant_jax._kernels.batching import limit_vmap
from scorequant_jax._kernels.cpu import CpuBackend
from scorequant_jax.solvers import driver


def fit_routed(scores, weights, key, widths=(1, 2)):
    options = {"criterion": sq.DOptimality(prior={0: 1}, mc_uncertainty=True), "n_bins": 6}
    options["constraints"] = sq.BinConstraints(min_weight=1)
    samples = (
        sq.ScoreSample(scores, weights, routing_scores=scores[:, :width]) for width in widths
    )
    return [sq.fit_quantizer(sample, **options) for sample in samples]


@pytest.fixture
def accelerator_backend(monkeypatch):
    monkeypatch.setattr(layout, "get_platform", lambda array: "gpu")
    monkeypatch.setattr(backend, "_MIN_SHARED_CAPACITY", 2048)  # padding rows are slow on a CPU


@pytest.fixture
def small_blocks(accelerator_backend, monkeypatch):
    monkeypatch.setattr(layout, "_ACCELERATOR_BLOCK_ROWS", 2048)


@pytest.mark.parametrize("name", [*CALLS, "routed"])
def test_cuda_lowering_has_no_callback_or_reduced_precision_product(small_blocks, name):
    arguments = jnp.ones((N_ROWS, 3)), jnp.ones(N_ROWS), jax.random.key(0)
    traced = jax.jit(CALLS.get(name, fit_routed)).trace(*arguments)
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in program
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert products and [line for line in products if "HIGHEST" not in line] == []


def test_backend_depends_on_platform_and_not_on_length(monkeypatch):
    for platform, expected in {"cpu": CpuBackend, "gpu": Backend}.items():
        monkeypatch.setattr(layout, "get_platform", lambda array, platform=platform: platform)
        for n_rows in (1, 512, 10**6):
            assert type(layout.select_backend(np.empty((n_rows, 3)))) is expected


@pytest.mark.parametrize(
    ("name", "n_bins", "min_retention"), [("cms_zmumu", 8, 0.8512), ("rand_hie", 16, 0.4460)]
)
def test_accelerator_kernels_partition_real_tables(
    accelerator_backend, shared, name, n_bins, min_retention
):
    scores = np.load(shared / "data" / f"{name}.npz")["scores"]
    result = sq.optimize_partition(scores, n_bins=n_bins)
    assert result.exchange_stable
    assert sq.exchange_stability_report(scores, result.labels).stable
    assert result.train_report.geometric_mean_retention > min_retention


@pytest.mark.parametrize("name", ["soft", "routed"])
def test_accelerator_kernels_match_cpu_objective(base, name, request):
    def fit():
        if name == "routed":
            return fit_routed(base, np.ones(len(base)), None, widths=[1])[0]
        return fit_scores(base.astype("f4"), pair="soft profiled")

    expected = fit().objective
    request.getfixturevalue("accelerator_backend")
    assert fit().objective == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("dtype", "interest"), [("f4", None), ("f8", (1,))])
def test_accelerator_partition_is_stable_by_oracle(accelerator_backend, base, dtype, interest):
    scores, weights = base.astype(dtype), np.random.default_rng(1).exponential(size=400)
    criterion = sq.ProfiledDOptimality(interest) if interest else sq.DOptimality()
    options = {"weights": weights, "n_bins": 6, "criterion": criterion}
    for config in (sq.DExchangeConfig(), sq.MahalanobisLloydConfig(initializer_restarts=3)):
        result = sq.optimize_partition(scores, config=config, **options)
        assert result.exchange_stable
        assert oracle.best_gain(scores, result.labels, 6, weights, interest) < 1e-7
    config, labels = sq.DExchangeConfig(max_iter=3), np.arange(400) % 6
    result = sq.optimize_partition(scores, config=config, initial_labels=labels, **options)
    assert result.n_steps == 3  # within a chunk of steps


def test_accelerator_cuts_match_oracle(accelerator_backend, dtype):
    rng = np.random.default_rng(0)
    scores, weights = rng.standard_t(3, 1500).astype(dtype), rng.exponential(size=1500)
    labels = fit_scores(scores, weights, 7, "scalar").labels
    expected = oracle.best_intervals(scores, weights, 7)
    assert oracle.retention(scores, labels, weights) == pytest.approx(expected, abs=1e-7)


def test_accelerator_restarts_and_members_run_together(accelerator_backend, base):
    def fit(scores):
        options = {"criterion": sq.NormalizedTrace(), "config": sq.KMeansConfig(solver_restarts=2)}
        return sq.fit_quantizer(sq.ScoreSample(scores), n_bins=6, **options).labels

    tables = np.float32([base, base**3])
    for scores, labels in zip(tables, np.asarray(jax.jit(jax.vmap(fit))(tables)), strict=True):
        rows, _ = oracle.whitened(scores)
        centers = np.array([rows[labels == index].mean(0) for index in range(6)])
        assert (((rows[:, None] - centers[None]) ** 2).sum(2).argmin(1) == labels).all()
    assert (fit(tables[1]) == labels).all()


@pytest.mark.parametrize(("batch_size", "n_iterations"), [(1, 5), (2, 2), (8, 0)])
def test_vmap_runs_in_batches_of_bounded_size(batch_size, n_iterations):
    call = jax.vmap(limit_vmap(jnp.subtract, batch_size), (0, None))
    assert call(jnp.arange(5), 1).tolist() == [-1, 0, 1, 2, 3]
    lengths = re.findall(r"length=(\d+)", str(jax.make_jaxpr(call)(jnp.arange(5), 1)))
    assert sum(map(int, lengths)) == n_iterations


@pytest.mark.parametrize("criterion", [sq.DOptimality(), sq.NormalizedTrace()], ids=["D", "trace"])
def test_accelerator_blocks_reach_known_optimum(small_blocks, criterion):
    scores = np.random.default_rng(0).normal(size=(20_000, 2)).astype("f4")
    result = sq.fit_quantizer(sq.ScoreSample(scores), n_bins=4, criterion=criterion)
    assert result.train_report.geometric_mean_retention == pytest.approx(2 / np.pi, abs=0.006)
    assert (result.labels == result.predict_scores(scores)).all()


def test_eager_fit_synchronizes_once_per_slice(base, monkeypatch, no_dry_run):
    scores, transfer_sizes, slices = jnp.float32(base), [], []
    value_property, advance = type(scores)._value, driver._advance
    monkeypatch.setattr(
        type(scores),
        "_value",
        property(lambda array: transfer_sizes.append(array.size) or value_property.fget(array)),
    )
    monkeypatch.setattr(driver, "_advance", lambda *args: slices.append(1) or advance(*args))
    monkeypatch.setattr(driver, "_FIRST_SLICE_WORK", 1)
    monkeypatch.setattr(driver, "_SLICE_SECONDS", 0)
    result = sq.optimize_partition(scores, n_bins=6)
    assert isinstance(result.labels, jax.Array)
    # One transfer per slice, plus up to 6 for validation before and after the solver.
    assert 8 < len(slices) <= len(transfer_sizes) <= len(slices) + 6
    # The largest transfer is the objective trace; the rows stay on the device.
    assert max(transfer_sizes) <= len(result._quantizer.status_record.record) + 256
