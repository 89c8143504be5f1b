"""Measured times on a GPU, beside `scorequant` and `flash-kmeans`. Run it with `make gpu`.

The cases run one at a time, each contender in a new process. A contender that is not installed, or
that exceeds its timeout, leaves its cells empty.
"""

import json
import subprocess
import sys

import numpy as np
from harness import (
    PACKAGE,
    REFERENCE,
    compute_retention,
    import_library,
    print_header,
    print_row,
    time_call,
)

FLASH, TIMEOUT_SECONDS, N_ITERATIONS = "flash_kmeans", 45, 16
# The rows, columns, bins, config and other contender of each case.
CASES = {
    "exchange 20,000 x 3, K=8": (20_000, 3, 8, "DExchangeConfig", REFERENCE),
    "exchange 10^7 x 8, K=64": (10**7, 8, 64, "DExchangeConfig", None),
    "k-means 100,000 x 3, K=8": (10**5, 3, 8, "KMeansConfig", REFERENCE),
    "soft 20,000 x 3, K=8": (20_000, 3, 8, "SoftVoronoiConfig", REFERENCE),
    "scalar 20,000, K=8": (20_000, 1, 8, "ScalarDPConfig", REFERENCE),
    "k-means iteration 2^22 x 16, K=64": (2**22, 16, 64, "KMeansConfig", FLASH),
}


def make_fit(name, scores, n_bins, config, **settings):
    """Return a call that fits with library `name`, and waits for the labels on the device."""
    import jax

    sq = import_library(name)
    scores = jax.device_put(scores)
    criterion = sq.NormalizedTrace() if config == "KMeansConfig" else sq.DOptimality()
    options = {"n_bins": n_bins, "criterion": criterion, "config": getattr(sq, config)(**settings)}
    if config == "DExchangeConfig":
        return lambda: jax.block_until_ready(sq.optimize_partition(scores, **options).labels)
    return lambda: jax.block_until_ready(sq.fit_quantizer(sq.ScoreSample(scores), **options).labels)


def make_iterations(name, scores, n_bins, max_iter):
    """Return a call that runs k-means for `max_iter` iterations."""
    if name == PACKAGE:
        return make_fit(
            name, scores, n_bins, "KMeansConfig", max_iter=max_iter, gain_tolerance=None
        )
    import torch
    from flash_kmeans import batch_kmeans_Euclid

    rows = torch.from_numpy(scores).cuda()[None]

    def run_iterations():
        labels = batch_kmeans_Euclid(rows, n_bins, max_iters=max_iter)[0][0]
        torch.cuda.synchronize()
        return labels

    return run_iterations


def measure_case(name, case):
    """Print the JSON metrics of contender `name`. An iteration is a difference of two fits."""
    n_rows, n_columns, n_bins, config, other = CASES[case]
    scores = np.random.default_rng(0).standard_normal((n_rows, n_columns), np.float32)
    if other == FLASH:
        calls = (make_iterations(name, scores, n_bins, n * N_ITERATIONS) for n in (1, 2))
        (_, metrics), (labels, longer) = (time_call(call, seconds=1) for call in calls)
        metrics["warm"] = (longer["warm"] - metrics["warm"]) / N_ITERATIONS
    else:
        labels, metrics = time_call(make_fit(name, scores, n_bins, config), seconds=1)
    labels = np.asarray(labels.cpu() if name == FLASH else labels)
    retention = compute_retention(np.float64(scores), None, labels, None)
    print(json.dumps(metrics | {"retention": retention}))


def run_contender(name, case):
    """Return the table cells of `name` on `case`."""
    command = [sys.executable, __file__, name, case]
    try:
        metrics = json.loads(subprocess.check_output(command, timeout=TIMEOUT_SECONDS))
    except subprocess.SubprocessError:
        return "", "", ""
    return f"{metrics['warm'] * 1e3:,.2f}", f"{metrics['first']:.1f}", f"{metrics['retention']:.5f}"


def print_table():
    """Print the card's name, and a row for each case and contender."""
    subprocess.run(["nvidia-smi", "--list-gpus"], check=True)
    print_header("case | library | warm, ms | first call, s | retention")
    for case, (*_, other) in CASES.items():
        for name in filter(None, (PACKAGE, other)):
            print_row(case, name, *run_contender(name, case))


if __name__ == "__main__":
    measure_case(*sys.argv[1:]) if sys.argv[1:] else print_table()
