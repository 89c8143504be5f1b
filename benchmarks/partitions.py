"""`optimize_partition` against `scorequant`: speedup, retention and memory."""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from harness import (
    PACKAGE,
    REFERENCE,
    compute_retention,
    format_time_ratios,
    import_library,
    print_header,
    print_row,
    run_in_subprocess,
    select_cases,
    time_call,
)
from tables import (
    DATA_DIRECTORY,
    load_real_data,
    make_gaussian,
    make_heavy_tailed,
    make_inferno,
    make_weighted,
)


class Case(NamedTuple):
    """A table factory and the options of the fit."""

    make_table: Callable
    n_bins: int
    interest: tuple[int, ...] | None = None
    lloyd: bool = False


_load_cms, _load_rand = partial(load_real_data, "cms_zmumu"), partial(load_real_data, "rand_hie")

GROUPS = {
    "d": {
        "Gaussian 1,200 x 2, K=4": Case(partial(make_gaussian, 1_200, 2), 4),
        "Gaussian 20,000 x 3, K=8": Case(partial(make_gaussian, 20_000, 3), 8),
        "the same, Lloyd": Case(partial(make_gaussian, 20_000, 3), 8, lloyd=True),
        "Gaussian 100,000 x 3, K=8": Case(partial(make_gaussian, 100_000, 3), 8),
        "Gaussian 20,000 x 8, K=64": Case(partial(make_gaussian, 20_000, 8), 64),
        "CMS, K=8": Case(_load_cms, 8),
        "CMS, K=32": Case(_load_cms, 32),
        "RAND, K=16": Case(_load_rand, 16),
        "RAND, K=32": Case(_load_rand, 32),
        "Student t 30,000 x 4, K=12": Case(partial(make_heavy_tailed, 30_000, 4), 12),
        "weighted 50,000 x 3, K=10": Case(partial(make_weighted, 50_000, 3), 10),
    },
    "profiled": {
        "Gaussian 5,000 x 3, K=8, 1 of interest": Case(partial(make_gaussian, 5_000, 3), 8, (0,)),
        "Student t 3,000 x 4, K=10, 2 of interest": Case(
            partial(make_heavy_tailed, 3_000, 4), 10, (0, 1)
        ),
        "INFERNO 5,000 x 3, K=10, signal": Case(partial(make_inferno, 5_000, 3), 10, (0,)),
        "CMS, K=8, peak mass": Case(_load_cms, 8, (1,)),
    },
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}


def measure_case(name, case, n_restarts=1):
    """Print the JSON metrics of library `name` on `case`."""
    sq, case = import_library(name), CASES[case]
    scores, weights = case.make_table()
    exchange = sq.DExchangeConfig(solver_restarts=int(n_restarts))
    options = {
        "config": sq.MahalanobisLloydConfig() if case.lloyd else exchange,
        "criterion": sq.ProfiledDOptimality(case.interest) if case.interest else sq.DOptimality(),
    }

    def run_fit():
        result = sq.optimize_partition(scores, weights=weights, n_bins=case.n_bins, **options)
        float(result.train_report.geometric_mean_retention)
        return np.asarray(result.labels), bool(result.exchange_stable)

    (labels, is_stable), metrics = time_call(run_fit)
    if not is_stable:
        print(f"{name} returned exchange_stable=False", file=sys.stderr)
    retention = compute_retention(scores, weights, labels, case.interest)
    print(json.dumps(metrics | {"retention": retention}))


def print_table(group):
    """Print both libraries' results on each case of `group`, and return the metrics by case."""
    print_header(
        "case | warm, ms | warm | first call, s | first call | retention | scorequant"
        " | MB | scorequant"
    )
    metrics = {}
    for case in select_cases(GROUPS[group]):
        if case.startswith(("CMS", "RAND")) and not DATA_DIRECTORY.is_dir():
            print(f"skipping {case}: {DATA_DIRECTORY} is not a directory", file=sys.stderr)
            continue
        results = metrics[case] = [
            run_in_subprocess(__file__, name, case) for name in (PACKAGE, REFERENCE)
        ]
        print_row(
            case,
            *format_time_ratios(*results),
            *(f"{result['retention']:.5f}" for result in results),
            *(f"{result['peak_mb']:.0f}" for result in results),
        )
    if not metrics:
        return metrics
    warm, first = (
        statistics.geometric_mean(
            reference[metric] / measured[metric] for measured, reference in metrics.values()
        )
        for metric in ("warm", "first")
    )
    retentions = (
        statistics.mean(results[index]["retention"] for results in metrics.values())
        for index in (0, 1)
    )
    print_row(
        "**mean**",
        "",
        f"**{warm:.0f}x**",
        "",
        f"**{first:.1f}x**",
        *(f"{k:.5f}" for k in retentions),
        "",
        "",
    )
    return metrics


def print_equal_time_table(metrics):
    """Print the RAND retention with as many restarts as fit in `scorequant`'s warm time."""
    print_header("case | restarts | fraction of scorequant's time | retention | scorequant")
    for case, (measured, reference) in metrics.items():
        if case.startswith("RAND"):
            n_restarts = int(0.8 * reference["warm"] / measured["warm"])
            best = run_in_subprocess(__file__, PACKAGE, case, n_restarts)
            retentions = (f"{result['retention']:.5f}" for result in (best, reference))
            print_row(case, str(n_restarts), f"{best['warm'] / reference['warm']:.2f}", *retentions)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_case(*sys.argv[1:])
    else:
        print_equal_time_table(print_table("d"))
        print_table("profiled")
