"""Quantizer fitting and prediction against specialized libraries.

Each `prepare_*` function returns the call to time and a function from its result to a retention.
"""

import itertools
import json
import sys
from functools import partial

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
from tables import make_gaussian, make_inferno


def make_whitened(n_rows, n_columns):
    """Return whitened scores, so that Euclidean k-means solves the same problem."""
    scores, _ = make_gaussian(n_rows, n_columns)
    return scores @ np.linalg.inv(np.linalg.cholesky(scores.T @ scores / n_rows).T)


def compute_trace_retention(scores, labels):
    """Return the arithmetic mean retention of whitened `scores`."""
    sums = np.stack([np.bincount(labels, column) for column in scores.T], axis=1)
    return float(
        ((sums**2).sum(1) / np.bincount(labels)).sum() / np.square(scores, dtype=float).sum()
    )


def _make_kmeans_fitter(name, scores, n_bins, **settings):
    """Return a function that maps a seed to a fitted model."""
    if name == "sklearn":
        from sklearn.cluster import KMeans

        return lambda seed: KMeans(n_bins, random_state=seed).fit(scores)
    sq = import_library(name)
    sample, options = sq.ScoreSample(scores), {"n_bins": n_bins, "criterion": sq.NormalizedTrace()}
    return lambda seed: sq.fit_quantizer(
        sample, config=sq.KMeansConfig(seed=seed, **settings), **options
    )


def _make_seeded_calls(fit_labels, scores):
    """Use a new seed per call, and average the retention over 8 seeds since it varies by seed."""
    seeds = itertools.count()
    return lambda: fit_labels(next(seeds)), lambda _: np.mean(
        [compute_trace_retention(scores, fit_labels(seed)) for seed in range(8)]
    )


def prepare_kmeans(name, n_rows, n_columns, n_bins):
    """Run k-means with default settings."""
    scores = make_whitened(n_rows, n_columns)
    fit = _make_kmeans_fitter(name, scores, n_bins)
    field = "labels_" if name == "sklearn" else "labels"
    return _make_seeded_calls(lambda seed: getattr(fit(seed), field), scores)


def prepare_quick_kmeans(name, n_rows, n_columns, n_bins):
    """Match faiss: float32, one initialization, no full-table iterations, all rows labeled."""
    scores = make_whitened(n_rows, n_columns).astype(np.float32)
    if name == PACKAGE:
        fit = _make_kmeans_fitter(name, scores, n_bins, initializer_restarts=1, max_iter=0)
        return _make_seeded_calls(lambda seed: fit(seed).labels, scores)
    import faiss

    def fit_labels(seed):
        model = faiss.Kmeans(n_columns, n_bins, seed=seed)
        model.train(scores)
        return model.assign(scores)[1]

    return _make_seeded_calls(fit_labels, scores)


def prepare_subsampled_kmeans(name, n_rows, n_columns, n_bins):
    """Follow faiss's method: one initialization on 384 rows per bin, then label all rows."""
    if name != PACKAGE:
        return prepare_quick_kmeans(name, n_rows, n_columns, n_bins)
    scores, step = make_whitened(n_rows, n_columns).astype(np.float32), n_rows // (384 * n_bins)

    def fit_labels(seed):
        sample = scores[seed % step :: step]
        fit = _make_kmeans_fitter(name, sample, n_bins, initializer_restarts=1, max_iter=5)
        return fit(seed).predict_scores(scores)

    return _make_seeded_calls(fit_labels, scores)


def prepare_scalar(name, n_rows, n_bins):
    """Compute the optimal intervals of one column."""
    scores = make_whitened(n_rows, 1)
    evaluate = partial(compute_trace_retention, scores)
    if name == "ckwrap":
        import ckwrap

        return lambda: ckwrap.ckmeans(scores[:, 0], n_bins).labels, evaluate
    sq = import_library(name)
    options = {"n_bins": n_bins, "criterion": sq.DOptimality(), "config": sq.ScalarDPConfig()}
    return lambda: sq.fit_quantizer(sq.ScoreSample(scores), **options).labels, evaluate


def prepare_soft(name, interest):
    """Fit a soft quantizer, evaluated on held-out rows if `interest` is set."""
    sq = import_library(name)
    training = make_inferno(20_000, 3) if interest else make_gaussian(20_000, 3)
    scores, weights = make_inferno(400_000, 3, seed=1) if interest else training
    criterion = sq.ProfiledDOptimality(interest) if interest else sq.DOptimality()
    options = {"criterion": criterion, "config": sq.SoftVoronoiConfig()}
    return (
        lambda: sq.fit_quantizer(
            sq.ScoreSample(*training), n_bins=10 if interest else 8, **options
        ),
        lambda fit: compute_retention(
            scores, weights, np.asarray(fit.predict_scores(scores)), interest
        ),
    )


def prepare_predict(name, n_columns, n_bins, on_device):
    """Predict the labels of 2,000,000 rows."""
    scores = inputs = make_whitened(2_000_000, n_columns)
    fit = _make_kmeans_fitter(name, scores[:20_000], n_bins)(0)
    if name == "sklearn":
        return lambda: fit.predict(scores), partial(compute_trace_retention, scores)
    if on_device:
        import jax

        with jax.enable_x64(True):
            inputs = jax.device_put(scores)
    return lambda: np.asarray(fit.predict_scores(inputs)), partial(compute_trace_retention, scores)


CASES = {
    "soft, Gaussian 20,000 x 3, K=8": (REFERENCE, prepare_soft, None),
    "soft, INFERNO 2, K=10, held out": (REFERENCE, prepare_soft, (0,)),
    "k-means 100,000 x 3, K=8": ("sklearn", prepare_kmeans, 100_000, 3, 8),
    "k-means 1,000,000 x 5, K=16": ("sklearn", prepare_kmeans, 1_000_000, 5, 16),
    "k-means 200,000 x 8, K=64": ("sklearn", prepare_kmeans, 200_000, 8, 64),
    "quick k-means 100,000 x 3, K=8": ("faiss", prepare_quick_kmeans, 100_000, 3, 8),
    "quick k-means 200,000 x 8, K=64": ("faiss", prepare_quick_kmeans, 200_000, 8, 64),
    "subsampled k-means 100,000 x 3, K=8": ("faiss", prepare_subsampled_kmeans, 100_000, 3, 8),
    "subsampled k-means 200,000 x 8, K=64": ("faiss", prepare_subsampled_kmeans, 200_000, 8, 64),
    "scalar 20,000, K=8": (REFERENCE, prepare_scalar, 20_000, 8),
    "scalar 1,000,000, K=32": ("ckwrap", prepare_scalar, 1_000_000, 32),
    "scalar 100,000, K=200": ("ckwrap", prepare_scalar, 100_000, 200),
} | {
    f"predict 2,000,000 x {n_columns}, K={n_bins}, {form}": (
        "sklearn",
        prepare_predict,
        n_columns,
        n_bins,
        form == "device",
    )
    for n_columns, n_bins in [(3, 8), (8, 16), (8, 64)]
    for form in ("device", "NumPy")
}


def measure_case(name, case):
    """Print the JSON metrics of library `name` on `case`."""
    _, prepare, *arguments = CASES[case]
    call, evaluate = prepare(name, *arguments)
    result, metrics = time_interleaved_call(call)
    print(json.dumps(metrics | {"retention": evaluate(result)}))


def print_table():
    """Print the results of every case."""
    print_header(
        "case | reference | warm, ms | warm | first call, s | first call | retention"
        " | reference retention"
    )
    for case in select_cases(CASES):
        reference_name = CASES[case][0]
        if None in (results := run_interleaved(__file__, (PACKAGE, reference_name), case)):
            sys.exit(f"{PACKAGE} or {reference_name} failed on case {case!r}")
        print_row(
            case,
            reference_name,
            *format_time_ratios(*results),
            *(f"{metrics['retention']:.5f}" for metrics in results),
        )


if __name__ == "__main__":
    measure_case(*sys.argv[1:]) if sys.argv[1:] else print_table()
