"""Each solver's time and memory as the row count grows by factors of 10, with `n_bins=8`."""

import itertools
import json
import statistics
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

N_SEEDS = 5
# Solver name -> (n_columns, criterion class, config class).
SOLVERS = {
    "exchange": (3, "DOptimality", "DExchangeConfig"),
    "k-means": (3, "NormalizedTrace", "KMeansConfig"),
    "soft": (3, "AOptimality", "SoftVoronoiConfig"),
    "scalar": (1, "DOptimality", "ScalarDPConfig"),
}


def measure_case(solver, n_rows):
    """Print the JSON metrics of `solver` on `n_rows` rows.

    The iteration count varies severalfold with the seed, so "warm" is the mean over `N_SEEDS`.
    """
    sq, (n_columns, criterion, config) = import_library(PACKAGE), SOLVERS[solver]
    sample, seeds = sq.ScoreSample(*make_gaussian(int(n_rows), n_columns)), itertools.count()

    def fit():
        options = {
            "criterion": getattr(sq, criterion)(),
            "config": getattr(sq, config)(seed=next(seeds)),
        }
        sq.fit_quantizer(sample, n_bins=8, **options)

    first, *warm_runs = (time_call(fit, warm=False)[1] for _ in range(1 + N_SEEDS))
    print(
        json.dumps(
            warm_runs[-1]
            | {"first": first["first"], "warm": statistics.mean(run["warm"] for run in warm_runs)}
        )
    )


def print_table():
    """Print the results of every solver, from 100,000 to 10,000,000 rows."""
    print_header("solver | rows | warm, s | growth | first call, s | peak MB | 4 x input + 1,000")
    for solver in select_cases(SOLVERS):
        n_columns, previous_time = SOLVERS[solver][0], None
        for n_rows in (10**5, 10**6, 10**7):
            measured = run_in_subprocess(__file__, solver, n_rows)
            print_row(
                solver,
                f"{n_rows:,} x {n_columns}",
                f"{measured['warm']:.3f}",
                f"{measured['warm'] / previous_time:.1f}x" if previous_time else "",
                f"{measured['first']:.1f}",
                f"{measured['peak_mb']:.0f}",
                f"{4 * n_rows * n_columns * 8 / 1e6 + 1000:.0f}",
            )
            previous_time = measured["warm"]


if __name__ == "__main__":
    measure_case(*sys.argv[1:]) if sys.argv[1:] else print_table()
