"""Cluster labels for new rows, by a vote of their nearest clustered rows.

The fitted reducer is not used: it may have no `transform`, and only pickle could save it.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import Names
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.typing import TableLike
from scorequant_jax.selection.clustering import geometry
from scorequant_jax.selection.clustering.copies import list_row_keys
from scorequant_jax.selection.clustering.geometry import Points
from scorequant_jax.selection.clustering.metrics import NOISE, Labels

_VOTER_COUNT = 5
_MAX_CALIBRATION_ROWS = 200  # Per cluster.
_LINEAR_TOLERANCE = 1e-5  # The relative residual of a linear reducer that computes in float32.
_MAX_COORDINATE = 1e100  # Relative to the table. A larger value could overflow a distance.
_CHUNK_ENTRIES = 2**20  # Bounds the memory of a prediction.


@dataclasses.dataclass(frozen=True, eq=False)
class ClusterPredictor:
    """The distinct `rows` of a candidate, with their `labels` and column `names`.

    `embedding` holds the reduced rows, or None if the candidate was not reduced.
    """

    rows: Points
    labels: Labels
    embedding: Points | None
    names: Names

    def predict(self, points: TableLike) -> Labels:
        """Return the label of each row of `points`. A vector is one row, or else one column."""
        array = np.asarray(inputs.as_named_scores(points, self.names, "points")[0], np.float64)
        n_columns = self.rows.shape[1]
        array = array[..., None] if n_columns == 1 and array.ndim < 2 else array
        if array.shape[-1:] != (n_columns,):
            raise ContractError(
                f"points must have the {n_columns} columns of the best candidate, before "
                f"reduction; got points.shape={array.shape}."
            )
        rows = array.reshape(-1, n_columns)
        labels = np.full(len(rows), NOISE)
        if self.labels.max() > NOISE:
            with np.errstate(all="ignore"):
                scaled = self._normalize(rows)
            indices = np.flatnonzero((np.abs(scaled) < _MAX_COORDINATE).all(1))
            length = _CHUNK_ENTRIES // n_columns
            for chunk in np.split(indices, range(length, len(indices), length)):
                labels[chunk] = self._voters.vote(scaled[chunk]) if len(chunk) else NOISE
            labels[:] = list(map(self._known_labels.get, list_row_keys(rows), labels, strict=True))
        return labels.reshape(array.shape[:-1])

    def _normalize(self, rows: Points) -> Points:
        center, scale = self._normalization
        return (rows - center) / scale

    @functools.cached_property
    def _normalization(self) -> tuple[Float[np.ndarray, " d"], float]:
        center = np.median(self.rows, axis=0)
        return center, np.abs(self.rows - center).max()

    @functools.cached_property
    def _known_labels(self) -> dict[bytes, int]:
        return dict(zip(list_row_keys(self.rows), self.labels.tolist(), strict=True))

    @functools.cached_property
    def _voters(self) -> _Voters:
        """The voters in the space where most rows share the cluster of their neighbors."""
        rows, is_clustered = self._normalize(self.rows), self.labels > NOISE
        options = [
            _Voters.from_rows(rows[is_clustered], self.labels[is_clustered], projection)
            for projection in _list_projections(rows, self.embedding)
        ]
        return max(options, key=lambda voters: voters.agreement)


class _Voters(NamedTuple):
    """Clustered rows, and their `features`, which are the rows after `projection`."""

    rows: Points
    features: Points
    labels: Labels
    projection: np.ndarray
    radii: Float[np.ndarray, "clusters 2"]  # Squared, between features and between rows.
    agreement: float

    @classmethod
    def from_rows(cls, rows: Points, labels: Labels, projection: np.ndarray) -> _Voters:
        """Set each cluster's radii to the maximum distance from one of its rows to a voter."""
        radii = np.zeros((labels.max() + 1, 2))
        voters = cls(rows, _project(rows, projection), labels, projection, radii, 0.0)
        shuffled = pd.Series(labels).sample(frac=1, random_state=0)
        sample = shuffled.groupby(shuffled).head(_MAX_CALIBRATION_ROWS).index.to_numpy()
        votes, distances = voters._find_voters(rows[sample], _VOTER_COUNT + 1)
        is_agreed = votes == labels[sample, None]
        np.maximum.at(radii, labels[sample], np.where(is_agreed[..., None], distances, 0).max(1))
        return voters._replace(agreement=float(is_agreed.mean()))

    def vote(self, rows: Points) -> Labels:
        """Return the majority cluster, or `NOISE` if none of its voters is within its radii."""
        votes, distances = self._find_voters(rows, _VOTER_COUNT)
        counts = (votes[:, None] == votes[..., None]).sum(2)
        labels = votes[np.arange(len(rows)), counts.argmax(1)]  # The nearest voter breaks a tie.
        is_near = (distances <= self.radii[votes]).all(2) & (votes == labels[:, None])
        return np.where(is_near.any(1), labels, NOISE)

    def _find_voters(
        self, rows: Points, count: int
    ) -> tuple[Int[np.ndarray, "n k"], Float[np.ndarray, "n k 2"]]:
        features, count = _project(rows, self.projection), min(count, len(self.rows))
        indices, distances = geometry.find_neighbors(self.features, features, count)
        # A projection hides how far a row is from the subspace, so the rows are compared too.
        row_distances = geometry.compute_distances(self.rows, rows, indices)
        return self.labels[indices], np.stack([distances, row_distances], axis=2)


def _list_projections(rows: Points, embedding: Points | None) -> list[np.ndarray]:
    """Return the reducer's matrix if it is affine. Otherwise return column scales to try."""
    n_rows, n_columns = rows.shape
    if embedding is None:
        return [np.ones(n_columns)]
    centered, targets = rows - rows.mean(0), geometry.scale_to_unit(embedding - embedding.mean(0))
    spreads = centered.std(0)
    scales = 1 / np.where(np.ptp(rows, axis=0) > 0, spreads, np.inf)
    if n_rows > n_columns + 1:  # With fewer rows, any embedding is an affine function of them.
        matrix = scales[:, None] * np.linalg.lstsq(centered * scales, targets)[0]
        residual = np.linalg.norm(centered @ matrix - targets)
        if residual <= _LINEAR_TOLERANCE * np.linalg.norm(targets):
            return [matrix]
    return [np.ones(n_columns), scales]


def _project(rows: Points, projection: np.ndarray) -> Points:
    return rows @ projection if projection.ndim == 2 else rows * projection
