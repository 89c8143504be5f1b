"""Shared benchmark utilities: timing, subprocesses, independent metrics and Markdown tables."""

import json
import os
import re
import resource
import select
import statistics
import subprocess
import sys
import time
from subprocess import PIPE

import numpy as np

PACKAGE, REFERENCE = "scorequant_jax", "scorequant"
_MAX_ROUNDS, _ROUND_SECONDS, _CASE_SECONDS = 10, 0.2, 15
_COOLDOWN_SECONDS = 0.1  # lets busy-waiting worker threads go idle


def import_library(name, cache_directory=None):
    """Import `PACKAGE` or `REFERENCE`. Without `cache_directory`, no program is kept on disk."""
    import jax

    jax.config.update("jax_enable_compilation_cache", cache_directory is not None)
    jax.config.update("jax_compilation_cache_dir", cache_directory)
    jax.config.update("jax_enable_x64", name == REFERENCE)  # else scorequant uses float32
    module = __import__(name)
    assert module.fit_quantizer  # trigger the lazy import, to exclude it from the first-call time
    return module


def select_cases(names):
    """Return the `names` that match the regular expression in the environment variable CASES."""
    return [name for name in names if re.search(os.environ.get("CASES", ""), name)]


def time_call(call, warm=True, seconds=2):
    """Return the last result of `call`, and its first time, warm time and peak memory so far.

    With `warm=False`, for a long call that compiles nothing, one call gives both times.
    """
    times, result = [], None
    while len(times) < 1 + warm or (warm and len(times) < 30 and sum(times[1:]) < seconds):
        del result
        result = _record_time(call, times)
    return result, _summarize_times(times[0], times[warm:])


def time_interleaved_call(call):
    """Like `time_call`, in a worker of `run_interleaved`. Round 0 runs only the first call."""
    times, result = [], None
    for round_index, _ in enumerate(sys.stdin):
        n_previous = len(times)
        while len(times) == n_previous or (
            round_index and sum(times[n_previous:]) < _ROUND_SECONDS
        ):
            del result
            result = _record_time(call, times)
        print(flush=True)
    return result, _summarize_times(times[0], times[1:])


def _record_time(call, times):
    start_time = time.perf_counter()
    result = call()
    times.append(time.perf_counter() - start_time)
    return result


def _summarize_times(first, warm_times):
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_mb = max_rss / 1e6 * (1 if sys.platform == "darwin" else 1024)
    return {"first": first, "warm": statistics.median(warm_times), "peak_mb": peak_mb}


def run_in_subprocess(script, *arguments):
    """Run `script` in a new process and return its parsed JSON output."""
    return json.loads(subprocess.check_output([sys.executable, script, *map(str, arguments)]))


def run_interleaved(script, names, case, timeout=None):
    """Return each library's JSON output, or None if it fails or a round exceeds `timeout` seconds.

    The processes run round-robin, so that drift in the machine's speed affects all equally.
    """
    processes = {}

    def run_round(name):
        process = processes[name]
        print(file=process.stdin, flush=True)
        if not (select.select([process.stdout], [], [], timeout)[0] and process.stdout.readline()):
            processes.pop(name).kill()
        time.sleep(_COOLDOWN_SECONDS)

    for name in names:
        command = [sys.executable, script, name, case]
        processes[name] = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
        run_round(name)
    start_time = time.perf_counter()
    for _ in range(_MAX_ROUNDS):
        for name in list(processes):
            run_round(name)
        if time.perf_counter() - start_time > _CASE_SECONDS:
            break
    metrics = {name: json.loads(process.communicate()[0]) for name, process in processes.items()}
    return [metrics.get(name) for name in names]


def compute_retention(scores, weights, labels, interest):
    """Return the retention of `labels`, recomputed in float64 without either library."""
    weights = np.ones(len(scores)) if weights is None else weights
    bin_weights = np.bincount(labels, weights)
    sums = np.stack([np.bincount(labels, weights * column) for column in scores.T], axis=1)
    binned = (sums[bin_weights > 0].T / bin_weights[bin_weights > 0]) @ sums[bin_weights > 0]
    full = (scores.T * weights) @ scores
    block = np.ix_(*[interest or range(scores.shape[1])] * 2)
    log_volumes = [np.linalg.slogdet(np.linalg.inv(matrix)[block])[1] for matrix in (full, binned)]
    return float(np.exp((log_volumes[0] - log_volumes[1]) / block[0].size))


def print_row(*values):
    """Print a row of a Markdown table."""
    print("| " + " | ".join(values) + " |", flush=True)


def print_header(line):
    """Print a Markdown table header from the `|`-separated column names in `line`."""
    print(f"\n| {line} |\n|---" + "|--:" * line.count("|") + "|")


def format_time_ratios(measured, reference):
    """Format the warm and first-call times, each followed by its speedup over `reference`."""
    return (
        f"{measured['warm'] * 1e3:,.{int(measured['warm'] < 0.01)}f}",
        _format_ratio(reference["warm"] / measured["warm"], 3),
        f"{measured['first']:.1f}",
        _format_ratio(reference["first"] / measured["first"], 2),
    )


def _format_ratio(value, digits):
    """Format `value` to `digits` significant digits, or return "" if it is NaN (no timing)."""
    return "" if np.isnan(value) else f"{float(f'{value:.{digits}g}'):,g}x"
