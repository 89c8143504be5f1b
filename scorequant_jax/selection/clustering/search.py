"""Grid search over embeddings, reducers, dimensions and `min_cluster_size` for HDBSCAN."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from scorequant_jax._base.columns import validate_integer, validate_names
from scorequant_jax._base.errors import ArgumentError, ContractError, ScoreQuantWarning
from scorequant_jax._base.inputs import as_frame
from scorequant_jax._base.progress import show_progress
from scorequant_jax._base.typing import PathLike, TableLike
from scorequant_jax._kernels.threads import prefetch_results
from scorequant_jax.selection import leaderboard
from scorequant_jax.selection.checkpoint import SearchCheckpoint
from scorequant_jax.selection.clustering import agreement, metrics, outcomes, reduction
from scorequant_jax.selection.clustering.candidates import Candidates, Entry
from scorequant_jax.selection.clustering.embedding import Embedding, Plan
from scorequant_jax.selection.clustering.metrics import MAX_POINTS, NOISE, LabelsLike
from scorequant_jax.selection.clustering.outcomes import Outcome
from scorequant_jax.selection.clustering.reduction import ReducerLike
from scorequant_jax.selection.clustering.result import ClusteringSearchResult
from scorequant_jax.selection.clustering.sizes import MIN_ROWS, SIZE_RULES, create_default_grid

_MIN_PARALLEL_ROWS = 2000  # On fewer rows, threads would mostly wait for the GIL.
_MAX_CONCURRENT_ROWS = 450_000  # Of all threads. Each needs 1 KB per row to build its tree.


def search_clusterings(
    candidates: Mapping[str, TableLike],
    *,
    labels: LabelsLike | None = None,
    min_cluster_sizes: Iterable[int] | None = None,
    dimensions: Iterable[int | None] | None = None,
    reducer: ReducerLike | Mapping[str, ReducerLike | None] | None = None,
    size_selection: Literal["one_se", "plateau"] = "one_se",
    min_samples: int | None = 5,
    n_subsamples: int = 5,
    subsample_fraction: float = 0.8,
    use_minmax: bool = False,
    seed: int = 0,
    checkpoint: PathLike | None = None,
) -> ClusteringSearchResult:
    """Select HDBSCAN's `min_cluster_size` for each candidate and dimension, and rank the results.

    The ranking score is the mean of DBCV and ARI. Without labels it is DBCV, or the modularity on
    the candidates' nearest-neighbor graphs if the dimensions or reducers differ. Repeated rows are
    clustered as one row. A candidate that fails ranks last, with its message in `error`.

    Args:
        candidates: A mapping from name to embeddings of shape `[n_rows, n_columns]`. All must
            describe the same 10 to 250,000 rows.
        labels: The ground-truth class of each row, as in `adjusted_rand_index`. Missing values are
            skipped.
        min_cluster_sizes: The grid of sizes, each at least 2, in distinct rows. Defaults to 10
            log-spaced sizes from about `sqrt(n_rows) / 10` to `n_rows / 10`.
        dimensions: The dimensions to reduce each candidate to. None, or a value of at least
            `n_columns`, means no reduction. Defaults to no reduction.
        reducer: An estimator or class with `n_components`, or a function from a dimension to an
            object with `fit_transform`. It must return that many columns. Defaults to PCA. A
            mapping from names to reducers compares them, and requires `dimensions`.
        size_selection: `"one_se"` selects the median of the sizes within one paired standard error
            of the best. `"plateau"` applies `choose_min_cluster_size`.
        min_samples: hdbscan's `min_samples`, which is 1 less than scikit-learn's. None sets it to
            each size, which rebuilds the tree for each size and is much slower.
        n_subsamples: The number of subsamples for each mean and standard deviation. All candidates
            use the same subsamples.
        subsample_fraction: The fraction of rows in a subsample, in (0, 1]. Each size is multiplied
            by it on a subsample.
        use_minmax: Whether to min-max scale DBCV and ARI across the leaderboard before averaging.
        seed: The seed of the subsamples, and of each `random_state` in a reducer that is None.
        checkpoint: The path of a JSON file that stores the metrics of each completed subsample. A
            call with the same data and settings resumes from it, for each embedding that is
            unchanged.

    Returns:
        The leaderboard, the metrics on the grid, and the best candidate's clustering of all rows.

    Raises:
        ContractError: If an argument is invalid, or if `checkpoint` is corrupt or was written with
            other data or settings.
        RefusalError: If every candidate fails.

    Examples:
        >>> import scorequant_jax as sq
        >>> from sklearn.datasets import make_blobs
        >>> points, classes = make_blobs(120, centers=[[0, 0], [20, 20]], random_state=0)
        >>> result = sq.selection.search_clusterings(
        ...     {"blobs": points}, labels=classes, min_cluster_sizes=[10, 20]
        ... )
        >>> result.best["ari"], int(result.labels.max()) + 1
        (1.0, 2)
    """
    tables, n_rows = _validate_candidates(candidates)
    truth = None if labels is None else metrics.encode_classes(labels, n_rows)
    is_default_grid = min_cluster_sizes is None
    sizes = create_default_grid(n_rows) if is_default_grid else _validate_sizes(min_cluster_sizes)
    min_samples = None if min_samples is None else validate_integer("min_samples", min_samples, 1)
    seed = validate_integer("seed", seed, 0, 2**32 - 1)
    if not 0 < subsample_fraction <= 1:
        raise ContractError(f"subsample_fraction must be in (0, 1]; got {subsample_fraction}.")
    if size_selection not in list(SIZE_RULES):
        raise ContractError(
            f"size_selection must be in {list(SIZE_RULES)}; got {size_selection!r}."
        )
    plan = Plan(truth, sizes, min_samples, subsample_fraction, seed)
    n_subsamples = validate_integer("n_subsamples", n_subsamples, 1, 10_000)
    dimensions = [
        None if d is None else validate_integer("dimensions", d, 1) for d in _as_list(dimensions)
    ] or [None]
    if isinstance(reducer, Mapping) and not any(dimensions):
        raise ContractError("a mapping of reducers requires dimensions, as in dimensions=[5, 10].")
    source = Candidates(tables, dimensions, reduction.resolve_reducers(reducer), seed)
    job = *source.describe_job(), n_subsamples, *dataclasses.astuple(plan)
    trial_cache = SearchCheckpoint(checkpoint, job)
    if is_default_grid:
        plan = dataclasses.replace(plan, sizes=create_default_grid(source.count_distinct_rows()))

    results: dict[Entry, Outcome | str] = {}  # An entry that fails has its error message.
    grids = []
    with show_progress("clustering", "subsamples", len(source.entries) * n_subsamples) as advance:
        for entry in source.entries:
            try:
                embedding = source.create_embedding(entry, plan)
                trials = _run_trials(entry, embedding, n_subsamples, trial_cache, advance)
                grids.append(grid := outcomes.aggregate_by_size(trials, entry))
                rule = SIZE_RULES[size_selection]
                results[entry] = Outcome.from_trials(embedding, trials, grid, rule)
                embedding.release_memory()
            except ScoreQuantWarning:  # It was turned into an error, and is not the entry's fault.
                raise
            except Exception as error:  # A user's reducer can raise any exception.
                results[entry] = leaderboard.format_error(error)

    while True:
        graphs = source.get_neighbor_graphs if truth is None else None
        table, entry = outcomes.build_leaderboard(results, graphs, use_minmax, n_subsamples)
        best: dict[str, Any] = leaderboard.get_best_row(table) | {"min_samples": min_samples}
        outcome, size, clusters = results[entry], best["min_cluster_size"], np.full(n_rows, NOISE)
        assert isinstance(outcome, Outcome)
        if best["has_structure"]:
            clusters = outcome.embedding.cluster_all_rows(size)
            if clusters.max() == NOISE:
                results[entry] = f"min_cluster_size={size} gives no clusters on the full table."
                continue
            clusters = agreement.replace_collapsed(
                clusters, outcome.subsample_labels, outcome.embedding
            )
        return ClusteringSearchResult(
            table,
            best,
            clusters,
            pd.concat(grids, ignore_index=True),
            agreement.summarize_clusters(clusters, outcome.subsample_labels),
            source.create_predictor(entry, outcome.embedding, clusters),
        )


def _run_trials(
    entry: Entry,
    embedding: Embedding,
    n_subsamples: int,
    cache: SearchCheckpoint,
    advance: Callable[[int, str], None],
) -> pd.DataFrame:
    """Return the metrics of each subsample and size, from `cache` if the embedding is unchanged."""
    records, n_rows = [], len(embedding.points)
    max_threads = max(_MAX_CONCURRENT_ROWS // n_rows, 2) if n_rows >= _MIN_PARALLEL_ROWS else 1
    with prefetch_results(embedding.evaluate_subsample, n_subsamples, max_threads) as get_result:
        for index in range(n_subsamples):
            key = *entry.to_dict().values(), index, embedding.digest
            trial = cache.get_or_compute(key, functools.partial(get_result, index))
            records += [record | {"subsample": index} for record in trial]
            advance(1, entry.format())
    return pd.DataFrame(records)


def _validate_candidates(candidates: Any) -> tuple[dict[str, Any], int]:
    """Return the tables by name, and their common row count."""
    if not isinstance(candidates, Mapping) or not candidates:
        raise ArgumentError('candidates must map names to tables, as in {"model": embeddings}.')
    tables = dict(zip(validate_names(candidates), map(as_frame, candidates.values()), strict=True))
    for name, table in tables.items():
        if not (hasattr(table, "__array__") or isinstance(table, list | tuple)):
            type_name = type(table).__name__
            raise ArgumentError(f"candidates[{name!r}] must be a dense table; got {type_name}.")
    row_counts = {name: len(table) for name, table in tables.items()}
    n_rows = max(row_counts.values())
    if min(row_counts.values()) < n_rows or not MIN_ROWS <= n_rows <= MAX_POINTS:
        raise ContractError(
            f"candidates must have the same row count, from {MIN_ROWS} to {MAX_POINTS:,}; "
            f"got {row_counts}."
        )
    return tables, n_rows


def _validate_sizes(sizes: Iterable[int]) -> list[int]:
    """Return `sizes` validated, sorted and deduplicated."""
    grid = sorted({validate_integer("min_cluster_sizes", size, 2) for size in _as_list(sizes)})
    if not grid:
        raise ContractError("min_cluster_sizes is empty. Pass None for the default grid.")
    return grid


def _as_list(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) else [values]
