"""The grid of `min_cluster_size` values, and the rules that select one of them."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from scorequant_jax.selection.clustering.plateau import choose_min_cluster_size

MIN_ROWS = 10  # With fewer rows, the default grid would start below HDBSCAN's minimum size of 2.
SCORE_DECIMALS = 9  # Scores that agree in these decimals differ only by rounding error.
_DEFAULT_GRID_LENGTH = 10  # Enough sizes to show a plateau; each costs one DBCV per subsample.
_SMOOTH_WINDOW = 3  # pelinker's default. A shorter grid is not smoothed, as it would become flat.

type SizeRule = Callable[[pd.DataFrame, pd.DataFrame], int]
"""A function from one entry's trials, and their aggregate by size, to a size that is scored."""


def create_default_grid(n_rows: int) -> list[int]:
    """Return log-spaced sizes from about `sqrt(n_rows) / 10` to `n_rows / 10`."""
    n_rows = max(n_rows, MIN_ROWS)
    min_size = min(max(5, n_rows**0.5 / 10), n_rows / 5)
    sizes = np.geomspace(min_size, max(n_rows / 10, 2 * min_size), _DEFAULT_GRID_LENGTH)
    return np.unique(sizes.round().astype(int)).tolist()


def find_sizes_within_one_se(trials: pd.DataFrame, grid: pd.DataFrame) -> list[int]:
    """Return the sizes whose score is within one paired standard error of the best, in order.

    The score of a subsample is the geometric mean of DBCV and ARI, each clipped at 0. It is their
    sum if that is 0 everywhere, and DBCV without labels. Dominated sizes are excluded.
    """
    means = grid.dropna(subset="dbcv_mean").set_index("min_cluster_size")
    values = means[["dbcv_mean", "ari_mean"]].fillna(0).to_numpy().round(SCORE_DECIMALS)
    differences = values[None] - values[:, None]
    is_dominated = ((differences.min(2) >= 0) & (differences.max(2) > 0)).any(1)
    has_labels = means["ari_mean"].notna().any()
    sizes = means.index[~(is_dominated & has_labels)]
    table = trials.pivot(index="min_cluster_size", columns="subsample").loc[sizes]
    dbcv, ari = (table[metric].astype(float).fillna(0).to_numpy() for metric in ("dbcv", "ari"))
    scores = np.sqrt(dbcv.clip(0) * ari.clip(0))
    scores = scores if scores.any() else dbcv + ari
    gaps: np.ndarray = scores[[scores.mean(1).round(SCORE_DECIMALS).argmax()]] - scores
    errors = gaps.std(1) / np.sqrt(max(len(gaps.T) - 1, 1))
    return np.extract(np.round(gaps.mean(1) - errors, SCORE_DECIMALS) <= 0, sizes).tolist()


def _select_by_one_se(trials: pd.DataFrame, grid: pd.DataFrame) -> int:
    # The smallest and the largest are next to a worse size, so the full table often fails there.
    sizes = find_sizes_within_one_se(trials, grid)
    return sizes[len(sizes) // 2]


def _select_on_plateau(_trials: pd.DataFrame, grid: pd.DataFrame) -> int:
    window = _SMOOTH_WINDOW if grid["dbcv_mean"].count() >= _SMOOTH_WINDOW else 1
    choice = choose_min_cluster_size(grid.round(SCORE_DECIMALS), smooth_window=window)
    return choice.chosen_min_cluster_size


SIZE_RULES: dict[str, SizeRule] = {"one_se": _select_by_one_se, "plateau": _select_on_plateau}
