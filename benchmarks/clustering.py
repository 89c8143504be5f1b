"""The clustering search and DBCV, against direct use of `hdbscan`.

The BANKING77 rows need its data file, and the UMAP row needs the `umap` extra.
"""

import json
import signal
import sys
import tempfile
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from harness import (
    PACKAGE,
    format_time_ratios,
    import_library,
    print_header,
    print_row,
    run_in_subprocess,
    time_call,
)
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA

BANKING77_PATH = Path(__file__).resolve().parents[2] / "shared" / "data" / "banking77_minilm.npz"
MAX_LOOP_RATIO, MAX_LARGE_SECONDS, MAX_INTERRUPT_SECONDS = 0.5, 60, 3


def make_points(n_rows, n_columns):
    """Return 12 clusters of different size and spread with 5% uniform noise, and their classes."""
    rng = np.random.default_rng(0)
    sizes = (rng.dirichlet(np.full(12, 3)) * 0.95 * n_rows).astype(int)
    points, classes = make_blobs(
        sizes, n_columns, cluster_std=rng.uniform(0.5, 1.5, 12), random_state=0
    )
    points = np.r_[points, rng.uniform(-12, 12, (n_rows - len(points), n_columns))]
    order = np.lexsort(points.T[::-1])  # the libraries' DBCV agrees on sorted rows
    return points[order], np.pad(classes, (0, n_rows - len(classes)), constant_values=-1)[order]


def load_banking77():
    """Return the sentence embeddings and classes of BANKING77."""
    with np.load(BANKING77_PATH) as arrays:
        return arrays["embeddings"].astype(float), arrays["labels"]


def reduce_banking77(reducer, dimension):
    """Return the reduced embeddings of BANKING77. The reducer's time is in neither contender's."""
    create_reducer = PCA if reducer == "PCA" else import_module("umap").UMAP
    points, classes = load_banking77()
    return create_reducer(n_components=dimension, random_state=0).fit_transform(points), classes


def prepare_search(name, points):
    """Return a call that selects one of 10 sizes, and returns the labels.

    The reference is the loop that a user writes: one fit per size, ranked by `relative_validity_`.
    """
    import hdbscan

    if name == PACKAGE:
        search = import_library(PACKAGE).selection.search_clusterings
        return lambda: search({"x": points}).labels
    sizes = np.geomspace(max(len(points) ** 0.5 / 10, 5), len(points) / 10, 10).round()

    def run_loop():
        models = (hdbscan.HDBSCAN(int(x), 5, gen_min_span_tree=True).fit(points) for x in sizes)
        return max(models, key=lambda model: model.relative_validity_).labels_

    return run_loop


def prepare_dbcv(name, points):
    """Return a call that computes the DBCV of one clustering."""
    import hdbscan

    labels = hdbscan.HDBSCAN(len(points) // 200, 5).fit_predict(points)
    compute_dbcv = (
        import_library(PACKAGE).selection.dbcv if name == PACKAGE else hdbscan.validity_index
    )
    return lambda: compute_dbcv(points, labels)


def list_search_cases():
    """Return a function that creates the points and classes of each search case, by name."""
    reductions = [("PCA", 10), ("PCA", 40)] + [("UMAP", 5)] * bool(find_spec("umap"))
    return {
        f"BANKING77, {reducer} to {dimension}": partial(reduce_banking77, reducer, dimension)
        for reducer, dimension in (reductions if BANKING77_PATH.exists() else [])
    } | {f"{n:,} x {d}": partial(make_points, n, d) for n, d in [(5_000, 5), (20_000, 10)]}


def measure_case(task, name, path):
    """Print the JSON metrics of library `name` on the points in the file `path`."""
    call = {"search": prepare_search, "dbcv": prepare_dbcv}[task](name, np.load(path))
    value, metrics = time_call(call, warm=name == PACKAGE or task == "dbcv")
    print(json.dumps(metrics | {"value": np.asarray(value).tolist()}))


def measure_large_search():
    """Print the JSON metrics of a 100,000-row search, and its worst delay after Ctrl-C."""
    call = prepare_search(PACKAGE, make_points(100_000, 10)[0])
    metrics, delays = time_call(call, warm=False)[1], []
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for seconds in metrics["first"] * np.array([0.03, 0.1, 0.3]):
        deadline = time.perf_counter() + seconds
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            call()
        except KeyboardInterrupt:
            delays.append(time.perf_counter() - deadline)
    print(json.dumps(metrics | {"interrupt": max(delays)}))


def compare_libraries(task, points):
    """Return the metrics of `PACKAGE` and of hdbscan, each from a new process."""
    with tempfile.TemporaryDirectory() as directory:
        np.save(path := Path(directory, "points.npy"), np.float64(points))
        return [run_in_subprocess(__file__, task, name, path) for name in (PACKAGE, "hdbscan")]


def print_tables():
    """Print the results of every case. A ratio to a target of at most 1 meets that target."""
    adjusted_rand_index = import_library(PACKAGE).selection.adjusted_rand_index
    print_header(
        f"search | warm, s | warm / loop (target {MAX_LOOP_RATIO}) | first call / loop | ARI "
        "| the loop's"
    )
    for case, create_points in list_search_cases().items():
        points, classes = create_points()
        search, loop = compare_libraries("search", points)
        ratios = (f"{search[key] / loop['first']:.2f}" for key in ("warm", "first"))
        aris = (f"{adjusted_rand_index(classes, result['value']):.3f}" for result in (search, loop))
        print_row(case, f"{search['warm']:.2f}", *ratios, *aris)
    print_header("`dbcv` | warm, ms | warm | first call, s | first call | DBCV | hdbscan's")
    for n_rows, n_columns in [(5_000, 100), (20_000, 5)]:
        results = compare_libraries("dbcv", make_points(n_rows, n_columns)[0])
        values = (f"{result['value']:.6f}" for result in results)
        print_row(f"{n_rows:,} x {n_columns}", *format_time_ratios(*results), *values)
    print_header("search of 100,000 x 10 | seconds | target | ratio")
    metrics = run_in_subprocess(__file__, "large")
    for case, seconds, target in [
        (f"first call, in {metrics['peak_mb']:.0f} MB", metrics["first"], MAX_LARGE_SECONDS),
        ("worst delay after Ctrl-C", metrics["interrupt"], MAX_INTERRUPT_SECONDS),
    ]:
        print_row(case, f"{seconds:.1f}", f"{target}", f"{seconds / target:.2f}")


if __name__ == "__main__":
    if sys.argv[1:] == ["large"]:
        measure_large_search()
    else:
        measure_case(*sys.argv[1:]) if sys.argv[1:] else print_tables()
