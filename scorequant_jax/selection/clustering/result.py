"""The result of a clustering search, and its plots."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from scorequant_jax._base.axes import get_or_create_axes
from scorequant_jax._base.columns import format_names
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.typing import PathLike, TableLike
from scorequant_jax.selection.clustering import storage
from scorequant_jax.selection.clustering.candidates import Entry
from scorequant_jax.selection.clustering.metrics import Labels
from scorequant_jax.selection.clustering.prediction import ClusterPredictor
from scorequant_jax.selection.clustering.ranking import OUTER_SCORE_COL
from scorequant_jax.selection.leaderboard import LeaderboardRow

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ClusteringSearchResult:
    """The result of `search_clusterings`.

    Attributes:
        leaderboard: One row per candidate, reducer and dimension, with the metrics at its
            selected `min_cluster_size`, by descending `outer_score`. Rows whose `has_structure`
            is false follow the others.
        best: The first row of `leaderboard`, plus the `min_samples` of the search.
        labels: The best candidate's cluster of every row, with -1 for noise. All rows are noise
            if `best["has_structure"]` is false.
        grid: The mean, standard deviation and count of each metric over the subsamples, for each
            candidate, reducer, dimension and `min_cluster_size`.
        clusters: One row per `cluster` of `labels`, with its `size` in rows and its `stability`:
            the mean over the subsamples of its Jaccard index with the most similar cluster.

    Examples:
        >>> import scorequant_jax as sq
        >>> from sklearn.datasets import make_blobs
        >>> points, _ = make_blobs(120, centers=[[0, 0], [20, 20]], random_state=0)
        >>> result = sq.selection.search_clusterings({"blobs": points}, min_cluster_sizes=[10, 20])
        >>> result.best["candidate"], result.labels.shape, len(result.grid), len(result.rivals)
        ('blobs', (120,), 2, 0)
    """

    leaderboard: pd.DataFrame
    best: LeaderboardRow
    labels: Labels
    grid: pd.DataFrame
    clusters: pd.DataFrame
    _predictor: ClusterPredictor

    @property
    def rivals(self) -> pd.DataFrame:
        """The other rows of `leaderboard` whose score is within one standard error of the best."""
        others = self.leaderboard.iloc[1:]
        return others[others["within_one_se"]]

    def predict_clusters(self, points: TableLike) -> Labels:
        """Label new rows of the best candidate, by a vote of the 5 nearest clustered rows.

        A row is noise if it is farther from the winning cluster than that cluster's own rows are
        from their neighbors. A row that was in the search keeps its label.

        Args:
            points: Rows of shape `[..., n_columns]`, in the candidate's columns before reduction.
                If the candidate was a DataFrame, a DataFrame's columns are matched by name.

        Returns:
            Labels of shape `[...]`, with -1 for noise and for a row that is not finite.

        Raises:
            ContractError: If the columns of `points` differ from those of the best candidate.

        Examples:
            >>> import scorequant_jax as sq
            >>> from sklearn.datasets import make_blobs
            >>> points, _ = make_blobs(120, centers=[[0, 0], [20, 20]], random_state=0)
            >>> result = sq.selection.search_clusterings({"a": points}, min_cluster_sizes=[10, 20])
            >>> sorted(result.predict_clusters([[0, 0], [20, 20], [10, 10]]).tolist())
            [-1, 0, 1]
        """
        return self._predictor.predict(points)

    def save(self, path: PathLike) -> None:
        """Write the result atomically, as a zip archive of JSON and .npy files, without pickle.

        The file contains the best candidate's distinct rows, which `predict_clusters` needs.

        Args:
            path: The file to write.

        Raises:
            ContractError: If `path` cannot be a regular file, or if the content exceeds 8 GiB.

        Examples:
            >>> import scorequant_jax as sq
            >>> from sklearn.datasets import make_blobs
            >>> points, _ = make_blobs(120, centers=[[0, 0], [20, 20]], random_state=0)
            >>> result = sq.selection.search_clusterings({"a": points}, min_cluster_sizes=[10, 20])
            >>> result.save("clusters.zip")
        """
        storage.write_result(Path(path), vars(self))

    @classmethod
    def load(cls, path: PathLike) -> ClusteringSearchResult:
        """Read a file that `save` wrote. It needs no reducer, and runs no code from the file.

        Args:
            path: The file to read.

        Returns:
            The result.

        Raises:
            ContractError: If the file is corrupt, is of another kind, or is from a newer release.
            FileNotFoundError: If `path` does not exist.

        Examples:
            >>> import scorequant_jax as sq
            >>> from sklearn.datasets import make_blobs
            >>> points, _ = make_blobs(120, centers=[[0, 0], [20, 20]], random_state=0)
            >>> result = sq.selection.search_clusterings({"a": points}, min_cluster_sizes=[10, 20])
            >>> result.save("clusters.zip")
            >>> sq.selection.ClusteringSearchResult.load("clusters.zip").clusters["size"].tolist()
            [60, 60]
        """
        return cls(**storage.read_result(Path(path)))

    def __repr__(self) -> str:
        table = self.leaderboard.drop(columns="error").dropna(axis=1, how="all")
        formatters: dict[Any, Any] = {"candidate": repr, "reducer": repr}
        text = table.to_string(index=False, float_format="{:.3f}".format, formatters=formatters)
        failures = [
            f"{Entry.from_row(row).format()} failed. {row['error']}"
            for row in self.leaderboard.dropna(subset="error").to_dict("records")
        ]
        return "\n".join([*self._summarize(), "", text, *failures])

    def _summarize(self) -> list[str]:
        best, noise_share = self.best, np.mean(self.labels < 0)
        if not best["has_structure"]:
            return [
                "The search found no cluster structure: no candidate has two modes that are "
                "denser than sampling noise explains. Every row is labeled -1."
            ]
        return [
            f"Best: {Entry.from_row(best).format()}, with "
            f"min_cluster_size={best['min_cluster_size']}, min_samples={best['min_samples']}.",
            f"On all rows it finds {len(self.clusters)} clusters and {noise_share:.0%} noise. "
            f"The median stability of a cluster is {self.clusters['stability'].median():.2f}.",
            f"Rivals within one standard error: {len(self.rivals) or 'none'}.",
        ]

    def plot_curves(
        self,
        candidate: str | None = None,
        dimension: int | None = None,
        *,
        reducer: str | None = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Plot DBCV and ARI against `min_cluster_size` for the best matching leaderboard row.

        Error bars show the standard deviation over subsamples. A line marks the selected size.

        Args:
            candidate: The name of the candidate. None matches every candidate.
            dimension: The reduced dimension. None matches every dimension.
            reducer: The name of the reducer. None matches every reducer.
            ax: The axes to draw on. Defaults to the axes of a new figure.

        Returns:
            The axes.

        Raises:
            ContractError: If no scored row matches `candidate`, `dimension` and `reducer`.

        Examples:
            >>> import scorequant_jax as sq
            >>> from sklearn.datasets import make_blobs
            >>> points, _ = make_blobs(120, centers=[[0, 0], [20, 20]], random_state=0)
            >>> result = sq.selection.search_clusterings({"a": points}, min_cluster_sizes=[10, 20])
            >>> result.plot_curves().get_title()
            'a, 2 dimensions'
        """
        matches = self.leaderboard.dropna(subset=OUTER_SCORE_COL)
        query = {"candidate": candidate, "reducer": reducer, "dimension": dimension}
        for column, value in query.items():
            if value is not None:
                matches = matches[matches[column] == value] if column in matches else matches[:0]
        if matches.empty:
            raise ContractError(f"no scored row of leaderboard has {query}.")
        row, ax = matches.iloc[0], get_or_create_axes(ax)
        grid = self.grid.merge(matches.filter(Entry._fields).head(1))
        sizes, chosen_size = grid["min_cluster_size"], row["min_cluster_size"]
        for metric in ("dbcv", "ari"):
            mean, std = grid[f"{metric}_mean"], grid[f"{metric}_std"]
            if mean.notna().any():
                ax.errorbar(sizes, mean, std, marker="o", markersize=4, label=metric.upper())
        ax.axvline(chosen_size, color="gray", linestyle="--", label=f"chosen: {chosen_size}")
        ax.set(xscale="log", xlabel="min_cluster_size", ylabel="mean and std over subsamples")
        ax.set_xticks(sizes, sizes.astype(str))
        ax.set_xticks([], minor=True)
        (name,) = _format_row_names(matches.head(1))
        ax.set_title(f"{name}, {row['dimension']} dimensions", parse_math=False)
        ax.legend()
        return ax

    def plot_heatmap(self, column: str = OUTER_SCORE_COL, *, ax: "Axes | None" = None) -> "Axes":
        """Plot one leaderboard column by candidate, reducer and dimension, with the best in bold.

        Args:
            column: The name of a numeric column of `leaderboard`.
            ax: The axes to draw on. Defaults to the axes of a new figure.

        Returns:
            The axes.

        Raises:
            KeyError: If `leaderboard` has no such column.

        Examples:
            >>> import scorequant_jax as sq
            >>> from sklearn.datasets import make_blobs
            >>> points, _ = make_blobs(120, centers=[[0, 0], [20, 20]], random_state=0)
            >>> result = sq.selection.search_clusterings({"a": points}, min_cluster_sizes=[10, 20])
            >>> result.plot_heatmap("n_clusters").get_title()
            'n_clusters'
        """
        names = _format_row_names(self.leaderboard)
        table = self.leaderboard.assign(name=names)
        table = table.pivot(index="name", columns="dimension", values=column)
        values, ax = table.to_numpy(np.float64, na_value=np.nan), get_or_create_axes(ax)
        is_bright = np.asarray(ax.imshow(values, aspect="auto").norm(values)) > 0.5
        best_key = names[0], self.best["dimension"]
        for y, x in np.argwhere(np.isfinite(values)).tolist():
            weight = "bold" if (table.index[y], table.columns[x]) == best_key else "normal"
            font = {"color": "black" if is_bright[y, x] else "white", "weight": weight}
            ax.text(x, y, f"{values[y, x]:.3g}", font, ha="center", va="center")
        ax.set_xticks(range(values.shape[1]), table.columns.astype(str))
        ax.set_yticks(range(len(table)), table.index, parse_math=False)
        ax.set(xlabel="dimension", title=column)
        return ax


def _format_row_names(leaderboard: pd.DataFrame) -> list[str]:
    """Return the printable candidate of each row, followed by its reducer if that has a name."""
    rows = leaderboard.filter(["candidate", "reducer"]).itertuples(index=False)
    return [", ".join(format_names(tuple(row), len(row))) for row in rows]
