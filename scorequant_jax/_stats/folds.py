"""The assignment of rows to cross-validation folds."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

_SUBSET_ROWS = 4096  # has about 80 equal pairs if the table repeats 100,000 distinct rows
_SUBSET_STRIDE = 2654435761  # a prime above any row count, so that no index repeats
_MIN_DISCRETE_COUNT = 8  # a smaller count in the subset is too noisy to mark a point mass

type Indices = Int[np.ndarray, " n"]


def find_copies(rows: Float[np.ndarray, "n d"]) -> Indices:
    """Return the index of the first copy of each row.

    A value with more than `sqrt(n)` copies is a point mass of the distribution, which new events
    also take, and not a repeated event. Each of its rows counts as distinct.
    """
    rows = np.ascontiguousarray(rows + 0.0)  # the sum turns -0.0 into 0.0
    keys = rows.view(np.dtype((np.void, rows.itemsize * rows.shape[1]))).ravel()
    _, first, inverse, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    return np.where(counts[inverse] > len(rows) ** 0.5, np.arange(len(rows)), first[inverse])


def estimate_copy_count(parts: list[Float[np.ndarray, "n _"]]) -> float:
    """Estimate from a subset how many copies a typical row has, in the sense of `find_copies`."""
    n_rows = len(parts[0])
    size = min(n_rows, _SUBSET_ROWS)
    indices = np.arange(size, dtype=np.int64) * _SUBSET_STRIDE % n_rows
    rows = np.hstack([part.take(indices, axis=0) for part in parts])
    with np.errstate(invalid="ignore", over="ignore"):  # rows of weight 0 can hold anything
        keys = (rows * np.sqrt(np.arange(2, rows.shape[1] + 2))[None]).sum(1)
    counts = np.unique(keys[np.isfinite(keys)], return_counts=True)[1]
    counts = counts[counts <= max(size / n_rows**0.5, _MIN_DISCRETE_COUNT)]
    return 1 + float((counts * (counts - 1)).sum()) / size * n_rows / size


def assign_folds(
    is_weighted: Bool[np.ndarray, " n"], n_folds: int, seed: int, parts: Sequence[np.ndarray] = ()
) -> Indices:
    """Return a random fold for each weighted row, and -1 for the others.

    Rows that are copies in all matrices `parts` share a fold, if that leaves each fold two
    distinct rows.
    """
    rows = np.flatnonzero(is_weighted)
    order, first_copies = np.random.default_rng(seed).permutation(len(rows)), np.arange(len(rows))
    if parts:
        copies = find_copies(np.hstack([part[rows] for part in parts]))
        first_copies = copies if len(np.unique(copies)) >= 2 * n_folds else first_copies
    distinct, folds = order[first_copies[order] == order], np.full(len(is_weighted), -1)
    folds[rows[distinct]] = np.arange(len(distinct)) % n_folds
    folds[rows] = folds[rows[first_copies]]
    return folds
