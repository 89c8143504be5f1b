"""`sq.analysis` and `MultiReferenceSample`: held-out quality, and the growth of the fit's time."""

import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from harness import PACKAGE, import_library, print_header, print_row, time_call

CASE_PATH = Path(__file__).resolve().parents[2] / "shared" / "cases" / "search_analysis.py"
MODELS, N_HELD_OUT = range(10, 22), 4


def fit_search(sq, case, events):
    """Return the binning of the simulated search `events`."""
    simulation = sq.Simulation(
        events.processes,
        events.weights,
        channels=events.channels,
        factors={"mu": "signal"},
        rates=case.RATES,
        variations=events.variations,
    )
    shifts = {
        name: tuple(sq.analysis.ShiftedEvents(*part) for part in pair)
        for name, pair in events.shifts.items()
    }
    options = {"interest": "mu", "n_bins": case.BIN_COUNTS, "shifts": shifts}
    return sq.analysis.optimize_binning(simulation, events.outputs, **options)


def load_case(event_factor=1, n_variations=19):
    """Return the search's module, with `event_factor` times the events."""
    settings = runpy.run_path(str(CASE_PATH))["generate_events"].__globals__
    settings["EVENT_COUNTS"] = event_factor * settings["EVENT_COUNTS"]
    settings["VARIATION_COUNT"] = n_variations
    return SimpleNamespace(**settings)


def print_quality(sq):
    """Compare the held-out error with the manual binning's, and with `standard_error`."""
    print_header("model | held-out error | over manual | standard_error over held-out")
    case, ratios = load_case(), []
    for model in MODELS:
        events = case.generate_events(100 + model, model)
        binning, manual = fit_search(sq, case, events), case.fit_manual_binning(events)
        samples = [case.generate_events(201 + 10 * model + i, model) for i in range(N_HELD_OUT)]
        error, baseline = (
            np.mean([case.compute_mu_error(sample, rule) for sample in samples])
            for rule in (binning.predict_bins, manual)
        )
        ratios.append((error / baseline, binning.standard_error / error))
        print_row(str(model), f"{error:.3f}", *(f"{ratio:.3f}" for ratio in ratios[-1]))
    print_row("mean", "", *(f"{ratio:.3f}" for ratio in np.mean(ratios, axis=0)))


def print_growth(sq):
    """Time the fit for more events and more parameters."""
    print_header("events | parameters | warm, s | over the first row | CPU, s")
    baseline = None
    for event_factor, n_variations in (1, 19), (4, 19), (1, 195):
        case = load_case(event_factor, n_variations)
        events, start_time = case.generate_events(0), time.process_time()
        _, times = time_call(lambda: fit_search(sq, case, events), seconds=0)  # noqa: B023
        cpu_time, baseline = (time.process_time() - start_time) / 2, baseline or times["warm"]
        sizes = f"{len(events.weights):,}", str(n_variations + 6)
        print_row(
            *sizes, f"{times['warm']:.1f}", f"{times['warm'] / baseline:.1f}x", f"{cpu_time:.1f}"
        )


def simulate_range(sq, seed, n_events=50_000):
    """Return events with the weight `1 + a c + b c²`, at seven values of `c`."""
    rng = np.random.default_rng(seed)
    energy, angle = 0.2 + rng.exponential(0.5, n_events), rng.uniform(0, np.pi, n_events)
    a, b = 0.6 * energy * np.cos(2 * angle), 0.25 * energy**4 + 0.1 * energy**2
    weights = {c: 1 + a * c + b * c**2 for c in (0, 0.3, -0.3, 1, -1, 2, -2)}
    references = [sq.ScoreSample((a + 2 * b * c) / w, w) for c, w in weights.items()]
    return sq.MultiReferenceSample(references, routing_scores=np.c_[a, b])


def print_range(sq):
    """Print the lowest retention of 10 bins over the range."""
    print_header("seed | lowest held-out retention | estimate_retention()")
    for seed in range(30, 33):
        source, validation = simulate_range(sq, seed), simulate_range(sq, seed + 10)
        result = sq.fit_quantizer(source, n_bins=10, validation=validation)
        retention = result.validation_report.geometric_mean_retention
        print_row(str(seed), f"{retention:.3f}", f"{result.estimate_retention():.3f}")


if __name__ == "__main__":
    tables = {"growth": print_growth, "quality": print_quality} if CASE_PATH.exists() else {}
    if not tables:
        print(f"Skipping the search, whose generator is missing: {CASE_PATH}")
    library = import_library(PACKAGE)
    for name, print_table in (tables | {"range": print_range}).items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            print_table(library)
