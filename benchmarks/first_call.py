"""The first call ever, the first call in a later process, and a warm call, against `scorequant`."""

import json
import sys
import tempfile

import numpy as np
from harness import (
    PACKAGE,
    REFERENCE,
    compute_retention,
    import_library,
    print_header,
    print_row,
    run_in_subprocess,
    time_call,
)
from tables import make_gaussian

# The rows, columns, bins and config of each case. Only exchange is a partition.
CASES = {
    "exchange, 1,200 x 2, K=4": (1_200, 2, 4, "DExchangeConfig"),
    "exchange, 20,000 x 3, K=8": (20_000, 3, 8, "DExchangeConfig"),
    "k-means, 20,000 x 3, K=8": (20_000, 3, 8, "KMeansConfig"),
    "scalar, 20,000, K=8": (20_000, 1, 8, "ScalarDPConfig"),
    "soft, 20,000 x 3, K=8": (20_000, 3, 8, "SoftVoronoiConfig"),
}
# Jobs that fit many times, on 2,000 x 3 scores.
JOBS = {
    "one fit, K=8": lambda sq, sample: sq.fit_quantizer(sample, n_bins=8),
    "every K from 4 to 32": lambda sq, sample: [
        sq.fit_quantizer(sample, n_bins=k) for k in range(4, 33)
    ],
    "`select_n_bins`": lambda sq, sample: sq.selection.select_n_bins(sample, target_retention=0.75),
    "`rank_configs`": lambda sq, sample: sq.selection.rank_configs(
        sample, make_configs(sq), n_bins=8
    ),
}


def make_configs(sq):
    """Return three settings of the exchange solver."""
    return {
        "default": sq.DExchangeConfig(),
        "Lloyd": sq.MahalanobisLloydConfig(),
        "quick": sq.DExchangeConfig(initializer_restarts=2, gain_tolerance=1e-6),
    }


def measure_job(name, job, cache_directory):
    """Print the JSON metrics of the first call of `job`."""
    sq = import_library(name, cache_directory)
    sample = sq.ScoreSample(make_gaussian(2000, 3)[0])
    print(json.dumps(time_call(lambda: JOBS[job](sq, sample), warm=False)[1]))


def print_jobs():
    """Print each job's time in seconds, and its ratio to that of one fit."""
    print_header("job | first ever, s | later process, s")
    rows = []
    for job in JOBS:
        with tempfile.TemporaryDirectory() as directory:
            rows.append([run_in_subprocess(__file__, PACKAGE, job, directory) for _ in range(2)])
        pairs = (
            (own["first"], single["first"]) for own, single in zip(rows[-1], rows[0], strict=True)
        )
        print_row(job, *(f"{own:.2g} ({own / single:.1f} fits)" for own, single in pairs))


def measure_case(name, case, cache_directory=None):
    """Print the JSON metrics of library `name` on `case`."""
    sq, (n_rows, n_columns, n_bins, config) = import_library(name, cache_directory), CASES[case]
    scores, _ = make_gaussian(n_rows, n_columns)
    criterion = sq.NormalizedTrace() if config == "KMeansConfig" else sq.DOptimality()
    options = {"n_bins": n_bins, "criterion": criterion, "config": getattr(sq, config)()}

    def run_fit():
        if config == "DExchangeConfig":
            return np.asarray(sq.optimize_partition(scores, **options).labels)
        return np.asarray(sq.fit_quantizer(sq.ScoreSample(scores), **options).labels)

    labels, metrics = time_call(run_fit)
    print(json.dumps(metrics | {"retention": compute_retention(scores, None, labels, None)}))


def print_table():
    """Print each time in seconds, with its speedup over the same call of `scorequant`."""
    print_header("case | first ever, s | later process, s | warm, s | retention | reference's")
    for case in CASES:
        with tempfile.TemporaryDirectory() as directory:
            first, later = (run_in_subprocess(__file__, PACKAGE, case, directory) for _ in range(2))
        reference = run_in_subprocess(__file__, REFERENCE, case)
        times = (first, "first"), (later, "first"), (later, "warm")
        cells = (f"{own[key]:.2g} ({reference[key] / own[key]:.1f}x)" for own, key in times)
        print_row(case, *cells, *(f"{metrics['retention']:.5f}" for metrics in (later, reference)))


if __name__ == "__main__":
    if sys.argv[1:]:
        (measure_job if sys.argv[2] in JOBS else measure_case)(*sys.argv[1:])
    else:
        print_table()
        print_jobs()
