"""Fits with many bins or many columns."""

import json
import sys

from harness import (
    PACKAGE,
    import_library,
    print_header,
    print_row,
    run_in_subprocess,
    select_cases,
    time_call,
)
from tables import make_gaussian

# The rows, columns and bins of each case, and whether it is profiled and a partition.
CASES = {
    "partition, 100,000 x 3, K=1,000": (100_000, 3, 1000, False, True),
    "profiled partition, 20,000 x 50, K=64": (20_000, 50, 64, True, True),
    "profiled partition, 5,000 x 200, K=256": (5_000, 200, 256, True, True),
    "profiled soft, 20,000 x 50, K=64": (20_000, 50, 64, True, False),
}


def measure_case(case):
    """Print the JSON metrics of the first call of `case`."""
    sq, (n_rows, n_columns, n_bins, is_profiled, is_partition) = (
        import_library(PACKAGE),
        CASES[case],
    )
    scores = make_gaussian(n_rows, n_columns)[0]
    fit, source = sq.optimize_partition, scores
    if not is_partition:
        fit, source = sq.fit_quantizer, sq.ScoreSample(scores)
    criterion = sq.ProfiledDOptimality(0) if is_profiled else sq.DOptimality()
    result, metrics = time_call(lambda: fit(source, n_bins=n_bins, criterion=criterion), warm=False)
    report = result.train_report.profiled or result.train_report
    print(json.dumps(metrics | {"retention": float(report.geometric_mean_retention)}))


def print_table():
    """Print the results of every case."""
    print_header("case | first call, s | retention | peak MB")
    for case in select_cases(CASES):
        metrics = run_in_subprocess(__file__, case)
        values = metrics["first"], metrics["retention"], metrics["peak_mb"]
        print_row(case, *map(format, values, (".0f", ".5f", ".0f"), strict=True))


if __name__ == "__main__":
    measure_case(*sys.argv[1:]) if sys.argv[1:] else print_table()
