"""The tables of a search, and the reducers and dimensions to apply to each."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from scorequant_jax._base.columns import as_pandas, is_frame, validate_names
from scorequant_jax._base.errors import ContractError
from scorequant_jax.selection.clustering import agreement, reduction
from scorequant_jax.selection.clustering.copies import Copies, find_copies
from scorequant_jax.selection.clustering.embedding import Embedding, Plan
from scorequant_jax.selection.clustering.metrics import Labels, validate_points
from scorequant_jax.selection.clustering.prediction import ClusterPredictor
from scorequant_jax.selection.clustering.reduction import UNREDUCED, ReducerLike


class Entry(NamedTuple):
    """The key of a leaderboard row. `reducer` is None unless the reducers have names."""

    candidate: str
    reducer: str | None
    dimension: int

    @classmethod
    def from_row(cls, row: Mapping[Any, Any]) -> Entry:
        """Read the key of a leaderboard row."""
        return cls(row["candidate"], row.get("reducer"), row["dimension"])

    def to_dict(self) -> dict[str, Any]:
        """Return the key's columns."""
        return {name: value for name, value in self._asdict().items() if value is not None}

    def format(self) -> str:
        """Describe the entry for a message."""
        suffix = "" if self.reducer in (None, UNREDUCED) else f" by {self.reducer!r}"
        return f"{self.candidate!r} in {self.dimension} dimensions{suffix}"


class Candidates:
    """The `entries` of a search. A table is converted when it is used, to bound the memory."""

    def __init__(
        self,
        tables: dict[str, Any],
        dimensions: Sequence[int | None],
        reducers: dict[str | None, ReducerLike | None],
        seed: int,
    ):
        self._tables, self._reducers, self._seed = tables, reducers, seed
        self._widths = {name: reduction.count_columns(table) for name, table in tables.items()}
        entries = (
            Entry(name, UNREDUCED if reducer is not None and d == width else reducer, d)
            for name, width in self._widths.items()
            for reducer in reducers
            for d in reduction.resolve_dimensions(width, dimensions)
        )
        self.entries = list(dict.fromkeys(entries))
        self._graphs: list[agreement.RowPairs] = []

    def describe_job(self) -> tuple[Any, ...]:
        """Return the tables, entries and unfitted reducers, as a checkpoint identifies them.

        Named reducers are left out: the digest of each embedding identifies them.
        """
        models, keys = None, [tuple(entry.to_dict().values()) for entry in self.entries]
        if (reducer := self._reducers.get(None)) is not None:
            models = [reduction.create_reducer(reducer, key[-1], self._seed) for key in keys]
        return self._tables, keys, models

    def count_distinct_rows(self) -> int:
        """Return the maximum number of distinct rows in a valid table."""
        return max((len(copies.first_rows) for copies in self._copies.values()), default=0)

    def create_embedding(self, entry: Entry, plan: Plan) -> Embedding:
        """Reduce the distinct rows of the entry's table. A reducer could separate copies."""
        points = validate_points(self._tables[entry.candidate])
        copies = self._copies[entry.candidate]
        points = points[copies.first_rows]
        if entry.dimension < points.shape[1]:
            reducer = self._reducers[entry.reducer]
            points = reduction.reduce_points(points, entry.dimension, reducer, self._seed)
        return Embedding(points, copies, plan)

    def get_neighbor_graphs(self) -> list[agreement.RowPairs]:
        """Return the nearest-neighbor graph of each valid table, before reduction."""
        self._graphs = self._graphs or [
            agreement.link_neighbors(validate_points(self._tables[name]), copies)
            for name, copies in self._copies.items()
        ]
        return self._graphs

    def create_predictor(
        self, entry: Entry, embedding: Embedding, labels: Labels
    ) -> ClusterPredictor:
        """Return the predictor for `labels`, which are those of all rows of the entry's table."""
        table, rows = self._tables[entry.candidate], self._copies[entry.candidate].first_rows
        names = validate_names(as_pandas(table).columns) if is_frame(table) else None
        is_reduced = entry.dimension < self._widths[entry.candidate]
        reduced = embedding.points[embedding.copies.inverse[rows]] if is_reduced else None
        return ClusterPredictor(validate_points(table)[rows], np.take(labels, rows), reduced, names)

    @functools.cached_property
    def _copies(self) -> dict[str, Copies]:
        copies = {}
        for name, table in self._tables.items():
            with contextlib.suppress(ContractError):  # `create_embedding` reports the error.
                copies[name] = find_copies(validate_points(table))
        return copies
