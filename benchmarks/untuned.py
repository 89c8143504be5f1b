"""Each solver against its reference library, on tables outside its tuning set."""

import json
import sys

import numpy as np
from harness import (
    PACKAGE,
    REFERENCE,
    compute_retention,
    format_time_ratios,
    import_library,
    print_header,
    print_row,
    run_interleaved,
    select_cases,
    time_interleaved_call,
)
from tables import (
    make_curve,
    make_duplicated,
    make_gaussian,
    make_heavy_tailed,
    make_sorted,
    make_weighted,
)

TIMEOUT_SECONDS = 150


def get_table_name(make_table):
    """Return the display name of a table generator."""
    return make_table.__name__.removeprefix("make_").replace("_", " ")


CASES = {
    f"{solver}, {get_table_name(make_table)} {n_rows:,} x {n_columns}, K={n_bins}, {dtype}": (
        solver,
        make_table,
        n_rows,
        n_columns,
        n_bins,
        dtype,
    )
    for solver, make_table, n_rows, n_columns, n_bins, dtype in [
        ("exchange", make_gaussian, 200, 1, 2, "float64"),
        ("exchange", make_duplicated, 50_000, 3, 20, "float64"),
        ("exchange", make_sorted, 30_000, 2, 5, "float32"),
        ("exchange", make_curve, 20_000, 6, 24, "float64"),
        ("exchange", make_weighted, 6_000, 20, 40, "float32"),
        ("exchange", make_heavy_tailed, 3_000, 64, 100, "float64"),
        ("exchange", make_gaussian, 10_000, 4, 1024, "float64"),
        ("soft", make_heavy_tailed, 200, 2, 4, "float64"),
        ("soft", make_curve, 50_000, 4, 16, "float32"),
        ("soft", make_weighted, 5_000, 16, 64, "float64"),
        ("k-means", make_gaussian, 200, 2, 3, "float64"),
        ("k-means", make_duplicated, 500_000, 4, 12, "float32"),
        ("k-means", make_heavy_tailed, 200_000, 6, 30, "float64"),
        ("k-means", make_sorted, 100_000, 64, 16, "float32"),
        ("k-means", make_weighted, 100_000, 16, 1024, "float32"),
        ("k-means", make_curve, 2_000_000, 2, 2, "float64"),
        ("scalar", make_gaussian, 200, 1, 4, "float64"),
        ("scalar", make_duplicated, 1_000_000, 1, 8, "float64"),
        ("scalar", make_heavy_tailed, 300_000, 1, 16, "float32"),
        ("scalar", make_sorted, 2_000_000, 1, 3, "float64"),
        ("scalar", make_weighted, 30_000, 1, 1024, "float64"),
    ]
}
SOLVERS = {
    "exchange": (REFERENCE, "DOptimality", "DExchangeConfig"),
    "soft": (REFERENCE, "DOptimality", "SoftVoronoiConfig"),
    "k-means": ("sklearn", "NormalizedTrace", "KMeansConfig"),
    "scalar": ("ckwrap", "DOptimality", "ScalarDPConfig"),
}


def _make_fit_call(name, solver, scores, weights, n_bins):
    """Return a function without arguments that fits and returns the labels."""
    if name == "sklearn":
        from sklearn.cluster import KMeans

        return lambda: KMeans(n_bins, random_state=0).fit(scores, sample_weight=weights).labels_
    if name == "ckwrap":
        import ckwrap

        column = scores[:, 0].astype(float)
        return lambda: (
            ckwrap.ckmeans(column, n_bins, *(() if weights is None else [weights])).labels
        )
    sq, (_, criterion, config) = import_library(name), SOLVERS[solver]
    options = {"criterion": getattr(sq, criterion)(), "config": getattr(sq, config)()}
    sample = sq.ScoreSample(scores, weights)
    return lambda: np.asarray(sq.fit_quantizer(sample, n_bins=n_bins, **options).labels)


def measure_case(name, case):
    """Print the JSON metrics of library `name` on `case`, with scores whitened for k-means."""
    solver, make_table, n_rows, n_columns, n_bins, dtype = CASES[case]
    scores, weights = make_table(n_rows, n_columns, seed=11)
    normalized_weights = np.full(n_rows, 1 / n_rows) if weights is None else weights / weights.sum()
    scores = scores @ np.linalg.inv(np.linalg.cholesky((scores.T * normalized_weights) @ scores).T)
    inputs = scores.astype(dtype), None if weights is None else weights.astype(dtype)
    labels, metrics = time_interleaved_call(_make_fit_call(name, solver, *inputs, n_bins))
    if solver == "k-means":
        sums = np.column_stack(
            [np.bincount(labels, normalized_weights * column) for column in scores.T]
        )
        retention = ((sums**2).sum(1) / np.bincount(labels, normalized_weights)).sum() / n_columns
    else:
        retention = compute_retention(scores, weights, labels, None)
    print(json.dumps(metrics | {"retention": retention}))


def print_table():
    """Print the results of every case."""
    print_header(
        "case | reference | warm, ms | warm | first call, s | first call | retention"
        " | reference retention | MB"
    )
    for case in select_cases(CASES):
        reference_name = SOLVERS[CASES[case][0]][0]
        measured, reference = run_interleaved(
            __file__, (PACKAGE, reference_name), case, TIMEOUT_SECONDS
        )
        # A reference that failed or timed out is None.
        reference = reference or dict.fromkeys(measured, np.nan)
        retentions = (f"{result['retention']:.5f}" for result in (measured, reference))
        print_row(
            case,
            reference_name,
            *format_time_ratios(measured, reference),
            *retentions,
            f"{measured['peak_mb']:.0f}",
        )


if __name__ == "__main__":
    measure_case(*sys.argv[1:]) if sys.argv[1:] else print_table()
