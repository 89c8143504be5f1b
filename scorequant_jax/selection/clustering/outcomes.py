"""The outcome of each entry of a search, and the leaderboard that ranks them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from scorequant_jax._base.errors import RefusalError
from scorequant_jax.selection import leaderboard
from scorequant_jax.selection.clustering.agreement import RowPairs, compute_modularity
from scorequant_jax.selection.clustering.candidates import Entry
from scorequant_jax.selection.clustering.embedding import Embedding, SubsampleLabels
from scorequant_jax.selection.clustering.ranking import (
    OUTER_SCORE_COL,
    OUTER_SCORE_STD_COL,
    attach_outer_scores,
)
from scorequant_jax.selection.clustering.sizes import SCORE_DECIMALS, SizeRule

_MIN_STRUCTURE_ARI = 0.1  # Clusters that match known classes this well are not sampling noise.
_GRID_TO_LEADERBOARD_COLUMNS = {
    "min_cluster_size": "min_cluster_size",
    "dbcv_mean": "best_score",
    "dbcv_std": "best_score_std",
    "ari_mean": "ari",
    "ari_std": "ari_std",
    "n_clusters_mean": "n_clusters",
    "noise_share_mean": "noise_share",
}


class Outcome(NamedTuple):
    """An entry's embedding, with its leaderboard columns and labels at the selected size."""

    embedding: Embedding
    columns: dict[str, Any]
    subsample_labels: SubsampleLabels

    @classmethod
    def from_trials(
        cls, embedding: Embedding, trials: pd.DataFrame, grid: pd.DataFrame, select_size: SizeRule
    ) -> Outcome:
        """Select a size from `trials` and their aggregate `grid`."""
        if not grid["dbcv_mean"].count():
            has_modes = embedding.has_separate_modes()
            advice = "Decrease min_cluster_sizes" if has_modes else "It has no cluster structure"
            raise RefusalError(f"no size gives clusters with a DBCV. {advice}.")
        size = select_size(trials, grid)
        row = grid[grid["min_cluster_size"] == size].iloc[0]
        columns = {new: row[old] for old, new in _GRID_TO_LEADERBOARD_COLUMNS.items()}
        matches_classes = row["ari_mean"] > _MIN_STRUCTURE_ARI
        columns["has_structure"] = matches_classes or embedding.has_separate_modes(row["dbcv_mean"])
        labels = [embedding.cluster_subsample(i, size) for i in trials["subsample"].unique()]
        return cls(embedding, columns, np.stack(labels))


def aggregate_by_size(trials: pd.DataFrame, entry: Entry) -> pd.DataFrame:
    """Aggregate the `trials` of `entry` over the subsamples.

    A size with no DBCV, or with clusters in at most half of the subsamples, gets NaN for
    `dbcv_mean` and `ari_mean`, so it cannot be selected.
    """
    key, metrics = entry.to_dict(), ["dbcv", "ari", "n_clusters", "noise_share"]
    grid = leaderboard.aggregate_trials(trials.assign(**key), [*key, "min_cluster_size"], metrics)
    clustered_fraction = (trials["n_clusters"] > 0).groupby(trials["min_cluster_size"]).mean()
    is_unscored = grid["dbcv_mean"].isna() | (clustered_fraction.to_numpy() <= 0.5)
    grid.loc[is_unscored, ["dbcv_mean", "ari_mean"]] = np.nan
    return grid


def build_leaderboard(
    results: dict[Entry, Outcome | str],
    get_graphs: Callable[[], list[RowPairs]] | None,
    use_minmax: bool,
    n_subsamples: int,
) -> tuple[pd.DataFrame, Entry]:
    """Score and sort `results`, which are outcomes or error messages, and return the best key.

    DBCV falls as the dimension grows, and a nonlinear reducer inflates it. If the entries differ in
    these, and `get_graphs` is given, the modularity on its graphs replaces DBCV in the score.
    """
    scored = {entry: x for entry, x in results.items() if isinstance(x, Outcome)}
    rows = {e: scored[e].columns if e in scored else {"error": x} for e, x in results.items()}
    columns = [*next(iter(results)).to_dict(), *_GRID_TO_LEADERBOARD_COLUMNS.values()]
    quality = {"dbcv_col": "best_score", "dbcv_std_col": "best_score_std"}
    if get_graphs and len({(entry.reducer, entry.dimension) for entry in scored}) > 1:
        rows |= {e: x.columns | _score_modularity(x, get_graphs()) for e, x in scored.items()}
        quality = {"dbcv_col": "modularity", "dbcv_std_col": "modularity_std"}
        columns += quality.values()
    records = [{"has_structure": False} | entry.to_dict() | row for entry, row in rows.items()]
    table = pd.DataFrame(records, columns=[*columns, "has_structure", "error"])
    table = table.astype({"min_cluster_size": "Int64", "has_structure": bool})
    table = attach_outer_scores(table, use_minmax=use_minmax, **quality)
    keys = table.round(SCORE_DECIMALS).assign(position=table.index)
    keys = leaderboard.sort_by_score(keys, OUTER_SCORE_COL, OUTER_SCORE_STD_COL, "dimension")
    table = table.iloc[leaderboard.sort_by_score(keys, "has_structure")["position"]]
    leaderboard.check_any_scored(table, OUTER_SCORE_COL, "candidate")
    # Standard deviations are never min-max scaled, so they are compared with unscaled scores.
    raw_scores = attach_outer_scores(table, use_minmax=False, **quality)[OUTER_SCORE_COL]
    standard_error = table[OUTER_SCORE_STD_COL].iloc[0] / n_subsamples**0.5
    is_close = (raw_scores - raw_scores.iloc[0] + standard_error).round(SCORE_DECIMALS) >= 0
    table = table.assign(within_one_se=is_close & table["has_structure"])
    return table.reset_index(drop=True), list(results)[table.index[0]]


def _score_modularity(outcome: Outcome, graphs: list[RowPairs]) -> dict[str, float]:
    """Average over the graphs of all candidates, so that every entry is measured alike."""
    values = [
        [compute_modularity(x, labels) for x in graphs] for labels in outcome.subsample_labels
    ]
    scores = pd.Series(np.mean(values, axis=1))
    return {"modularity": scores.mean(), "modularity_std": scores.std()}
