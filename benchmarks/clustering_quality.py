"""The quality of the clustering search: size rules, the test for structure, and new rows.

It takes no timings. BANKING77 needs its data file, and UMAP needs the `umap` extra.
"""

import itertools
import sys
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pandas as pd
from clustering import BANKING77_PATH, load_banking77
from harness import print_header, print_row
from sklearn.datasets import load_digits, load_wine, make_blobs, make_moons
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

from scorequant_jax import RefusalError
from scorequant_jax.selection import adjusted_rand_index, search_clusterings
from scorequant_jax.selection.clustering import sizes
from scorequant_jax.selection.clustering.candidates import Entry
from scorequant_jax.selection.clustering.copies import find_copies
from scorequant_jax.selection.clustering.embedding import Embedding, Plan
from scorequant_jax.selection.clustering.outcomes import aggregate_by_size

RULES = {
    "median within one standard error (default)": sizes.SIZE_RULES["one_se"],
    "largest within one standard error": lambda *x: sizes.find_sizes_within_one_se(*x)[-1],
    "smallest within one standard error": lambda *x: sizes.find_sizes_within_one_se(*x)[0],
    "maximum of DBCV + ARI": lambda _, grid: grid.min_cluster_size[
        grid.dbcv_mean.add(grid.ari_mean, fill_value=0).idxmax()
    ],
    "plateau": sizes.SIZE_RULES["plateau"],
}


def create_umap(dimension=2, seed=0):
    """Return the UMAP of `--reducer umap`."""
    settings = {"n_neighbors": 30, "min_dist": 0.0, "n_jobs": 1, "random_state": seed}
    return import_module("umap").UMAP(n_components=dimension, compatibility_layout=True, **settings)


def create_embedding(points, classes=None):
    """Return `points` as the search sees them under default settings."""
    copies, plan = (
        find_copies(points),
        Plan(classes, sizes.create_default_grid(len(points)), 5, 0.8, 0),
    )
    return Embedding(np.float64(points[copies.first_rows]), copies, plan)


def iterate_tables():
    """Yield the kind, points and classes of each reduced table."""
    rng, wine = np.random.default_rng(1), load_wine()
    real = [load_digits(return_X_y=True), (scale(wine.data), wine.target)]
    real += [load_banking77()] if BANKING77_PATH.exists() else []
    synthetic = [make_moons(600, noise=0.07, random_state=1)] + [
        make_blobs(rng.integers(*size_range, count), 16, cluster_std=std, random_state=count)
        for count, size_range in [(4, (50, 500)), (12, (20, 200)), (60, (10, 30))]
        for std in (2, 3.5)
    ]
    for kind, tables in [("real", real), ("synthetic", synthetic)]:
        for points, classes in tables:
            for dimension in {min(points.shape[1], d) for d in (5, 16)}:
                yield kind, PCA(dimension, random_state=0).fit_transform(points), classes
            if kind == "real" and find_spec("umap"):
                for seed, dimension in enumerate((2, 5, 10)):
                    yield kind, create_umap(dimension, seed).fit_transform(points), classes


def compare_size_rules():
    """Print the mean ARI on all rows of each rule, with and without labels."""
    records = []
    for kind, points, classes in iterate_tables():
        embedding = create_embedding(points, classes)
        parts = (
            pd.DataFrame(embedding.evaluate_subsample(i)).assign(subsample=i) for i in range(5)
        )
        labeled = pd.concat(parts, ignore_index=True)
        aris = {
            size: adjusted_rand_index(classes, embedding.cluster_all_rows(size))
            for size in labeled.min_cluster_size.unique().tolist()
        }
        for mode, trials in [("labels", labeled), ("no labels", labeled.assign(ari=np.nan))]:
            grid = aggregate_by_size(trials, Entry("x", None, 0))
            row = {name: aris[select(trials, grid)] for name, select in RULES.items()}
            records.append({"case": f"{kind}, {mode}", **row, "best size": max(aris.values())})
    groups = pd.DataFrame(records).groupby("case")
    print_header(" | ".join(["rule", *(f"{case} ({len(rows)})" for case, rows in groups)]))
    for rule, means in groups.mean().items():
        print_row(rule, *(f"{mean:.3f}" for mean in means))


def measure_structure_test():
    """Print how often tables with one mode, and with two, are reported to have structure."""
    rng = np.random.default_rng(1)

    def draw_two_gaussians(size, distance):
        return rng.normal(size=size) + distance * np.outer(
            np.arange(size[0]) % 2, np.eye(size[1])[0]
        )

    distributions = {
        "one Gaussian": rng.normal,
        "uniform": rng.random,
        "Student t(2)": lambda size: rng.standard_t(2, size),
        "two Gaussians, 5 sigma apart": lambda size: draw_two_gaussians(size, 5),
        "two Gaussians, 7 sigma apart": lambda size: draw_two_gaussians(size, 7),
    }
    repeats = {30: 5, 100: 5, 1000: 3}
    print_header(" | ".join(["has structure", *(f"{n_rows:,} rows" for n_rows in repeats)]))
    for name, draw in distributions.items():
        results = [
            [has_structure(draw(size=(n_rows, d))) for d in (1, 2, 5, 16) * count]
            for n_rows, count in repeats.items()
        ]
        print_row(name, *(f"{sum(result)} of {len(result)}" for result in results))


def has_structure(points):
    """Return whether a default search finds cluster structure in `points`."""
    try:
        return search_clusterings({"x": points}).best["has_structure"]
    except RefusalError:
        return False


def measure_banking77():
    """Print the ARI of a search on all rows, and that of held-out rows after a search on 80%."""
    if not BANKING77_PATH.exists():
        return
    points, classes = load_banking77()
    reducers = {"PCA": (PCA, [10, 40])}
    if find_spec("umap"):
        reducers["UMAP, `--reducer umap`"] = create_umap(seed=None), [5, 10]
        reducers["UMAP, its defaults"] = (
            import_module("umap").UMAP(n_jobs=1, compatibility_layout=True),
            [5, 10],
        )
    print_header("reducer | seed | size | clusters | ARI | ARI of held-out rows | their noise")
    for (name, (reducer, dimensions)), seed in itertools.product(reducers.items(), range(2)):
        is_new = np.random.default_rng(seed).permutation(len(points)) < len(points) // 5
        settings = {"reducer": reducer, "dimensions": dimensions, "seed": seed}
        full, partial = (
            search_clusterings({"x": points[rows]}, labels=classes[rows], **settings)
            for rows in (slice(None), ~is_new)
        )
        predicted = partial.predict_clusters(points[is_new])
        print_row(
            name,
            *map(str, (seed, full.best["min_cluster_size"], len(full.clusters))),
            f"{adjusted_rand_index(classes, full.labels):.3f}",
            f"{adjusted_rand_index(classes[is_new], predicted):.3f}",
            f"{np.mean(predicted < 0):.0%}",
        )


if __name__ == "__main__":
    tasks = {
        "banking77": measure_banking77,
        "sizes": compare_size_rules,
        "structure": measure_structure_test,
    }
    for task in sys.argv[1:] or tasks:
        tasks[task]()
