"""One program serves many bin counts, row counts and settings, and results keep exact shapes."""

import collections
import threading

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tasks.test_fit_quantizer import fit_scores

import scorequant_jax as sq
from scorequant_jax._kernels import compilation, layout, programs


@pytest.fixture
def loads(monkeypatch):
    """How often each kernel needs a program that is not in memory, from disk or the compiler."""
    counts, load_or_lower = collections.Counter(), compilation.load_or_lower

    def count_load(function, *arguments):
        counts[function.__name__] += 1
        return load_or_lower(function, *arguments)

    monkeypatch.setattr(compilation, "load_or_lower", count_load)
    return counts


@pytest.fixture
def compilations():
    """A list that collects every compilation, even that of a single `jax.numpy` operation."""
    names = []

    def record_event(event, duration, fun_name="", **_):
        names.extend([fun_name] * ("compile_duration" in event))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.mark.parametrize("pair", ["exchange", "kmeans", "scalar", "soft"])
def test_4_to_32_bins_take_three_programs(base, loads, pair):
    scores = base[:, :1] if pair == "scalar" else base
    options = {"config": sq.SoftVoronoiConfig(max_iter=5)} if pair == "soft" else {}
    for n_bins in range(4, 33):
        result = fit_scores(scores, n_bins=n_bins, pair=pair, **options)
        assert_array_equal(np.unique(result.labels), range(n_bins))
        assert_array_equal(result.predict_scores(scores), result.labels)
        assert result.centers.shape == result.quantizer.slopes.shape == (n_bins, scores.shape[1])
        for report in (result.train_report, result.quantizer.evaluate_scores(scores, np.ones(400))):
            assert_array_equal(report.bin_counts, np.bincount(result.labels))
            assert_allclose(
                report.geometric_mean_retention, oracle.retention(scores, result.labels)
            )
    n_solvers = 2 if pair == "soft" else 1  # with that of the warm start
    driver_loads = [loads.pop(name, 0) for name in ("_start", "_advance", "_finish")]
    assert max(driver_loads) <= 3 * n_solvers and max(loads.values()) <= 3


def test_pure_functions_share_programs_across_bin_counts(base, loads):
    for n_bins in range(4, 33):
        labels = np.arange(400) % n_bins
        assert_array_equal(sq.cell_moments(base, labels).counts, np.bincount(labels))
        assert sq.information_report(base, labels).bin_weights.shape == (n_bins,)
        with pytest.raises(sq.ContractError, match="label"):
            sq.information_report(base, labels, n_bins=n_bins - 1)
    assert max(loads.values()) <= 3


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("n_columns", [1, 3, 8])
def test_100_to_10_million_rows_take_six_capacities(monkeypatch, platform, n_columns):
    monkeypatch.setattr(layout, "get_platform", lambda array: platform)
    get_capacity = layout.Layout.from_array(np.empty((1, n_columns))).get_capacity
    row_counts = np.geomspace(100, 10**7, 500).astype(int).tolist()
    assert len(set(map(get_capacity, row_counts))) == 6
    assert all(n <= get_capacity(n) <= max(4 * n, 2**14) for n in row_counts)


def test_wide_responsibilities_are_padded_tightly():
    capacity = layout.Layout.from_array(np.empty((1, 1)), extra_width=64).get_capacity(690_000)
    assert capacity < 1.25 * 690_000


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray], ids=["NumPy", "JAX"])
def test_other_row_and_bin_counts_compile_nothing(compilations, convert):
    scores = np.random.default_rng(0).normal(size=(10_000, 3)).astype("f4")
    tables = [convert(scores[:n_rows]) for n_rows in (100, 999, 10_000)]
    for n_bins, table in enumerate(tables, 5):
        compilations.clear()
        result = sq.optimize_partition(table, n_bins=n_bins)
        labels = result.compile_quantizer().predict_scores(table)
        assert type(labels) is type(result.labels) is type(table)
        assert_array_equal(labels, result.labels)
        assert compilations == [] or n_bins == 5


@pytest.mark.parametrize(
    ("pair", "configs"),
    [
        (
            "exchange",
            [
                sq.DExchangeConfig(seed=1, solver_restarts=2, initializer_restarts=3),
                sq.DExchangeConfig(max_iter=50, gain_tolerance=1e-9),
                sq.MahalanobisLloydConfig(max_iter=None),
            ],
        ),
        (
            "kmeans",
            [
                sq.KMeansConfig(max_iter=3, initializer_restarts=2),
                sq.KMeansConfig(gain_tolerance=None),
            ],
        ),
        (
            "soft profiled",
            [
                sq.SoftVoronoiConfig(learning_rate=1, initializer_restarts=2, max_iter=400),
                sq.SoftVoronoiConfig(temperature=0.1, max_iter=7),
            ],
        ),
    ],
)
def test_numeric_settings_need_no_other_program(base, loads, pair, configs):
    fit_scores(base, pair=pair)
    loads.clear()
    for config in configs:
        trace = fit_scores(base, pair=pair, config=config).trace
    assert not loads
    if trace.temperatures is not None:
        assert_array_equal(trace.temperatures, [0.1] * 7)
        assert_array_equal(trace.hard_steps, range(1, 8))


def test_column_of_interest_needs_no_other_program(base, loads):
    scores, weights = base @ np.triu(np.ones((3, 3))), np.ones(400)
    for column in range(3):
        loads.clear()
        criterion = sq.ProfiledDOptimality(column)
        partition = sq.optimize_partition(scores, weights=weights, n_bins=6, criterion=criterion)
        for result in (partition, fit_scores(scores, pair="soft", criterion=criterion)):
            binned = sq.binned_fisher_information(scores, result.labels, weights)
            assert_allclose(result.objective, -np.log(np.linalg.inv(binned)[column, column]))
            assert result.train_report.profiled.interest == (column,)
        assert not loads or column == 0


def test_programs_of_a_fit_are_built_in_other_threads_and_once(base, loads, monkeypatch):
    threads, compile_program = [], programs.Program.compile

    def record_thread(program):
        threads.extend([threading.current_thread()] * (program.executable is None))
        compile_program(program)

    monkeypatch.setattr(programs.Program, "compile", record_thread)
    jax.clear_caches()
    fit_scores(base)
    assert set(loads.values()) == {1}
    # Only the checks of the input precede the dry run.
    assert threads.count(threading.current_thread()) == 2 and len(threads) == len(loads) > 6
