"""Scores from files, with columns selected by options or by a quantizer's names."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from scorequant_jax._base.columns import Names, validate_names
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.named_array import NamedArray
from scorequant_jax.cli.readers.columns import (
    check_no_id_column,
    check_unassigned_weights,
    check_unused_columns,
    find_column,
    select_default_columns,
)
from scorequant_jax.sources.files.errors import check_loaded_size, prefix_errors
from scorequant_jax.sources.files.parts import Chunk
from scorequant_jax.sources.files.tables import TableFiles
from scorequant_jax.sources.samples import ScoreSample
from scorequant_jax.sources.streams.batches import concatenate_samples
from scorequant_jax.sources.streams.stream import ScoreStream

_MAX_HEAD_ENTRIES = 2**25  # 256 MiB of float64. A larger table is streamed by default.


class SampleReader:
    """The scores of `table`, in float64. The head of the table decides the role of each column.

    `columns=None` selects every column but `weights` and `routing`. `names` renames the scores.
    `check_weights` rejects an unused column that looks like weights.
    """

    def __init__(
        self,
        table: TableFiles,
        columns: Sequence[str] | None,
        weights: str | None,
        routing: Sequence[str] = (),
        names: Names = None,
        check_weights: bool = False,
    ):
        self._table, self._is_default, self.n_rows = table, columns is None, 0
        with prefix_errors(table):
            part = table.first_part
            self._weights = None if weights is None else find_column(part.columns, weights)
            self._routing = [find_column(part.columns, name) for name in routing]
            selected = validate_names(find_column(part.columns, name) for name in columns or ())
            if self._weights in selected:
                raise ContractError(f"column {weights!r} cannot be both a score and the weights")
            assigned = [*selected, *self._routing, *filter(None, [self._weights])]
            table.check_scalar(assigned if columns else part.columns)
            self._needed = columns and assigned
            if columns and check_weights:
                check_unused_columns(table, assigned)
            self._head, self._rest = _read_head(table.iter_chunks(self._needed))
            if not columns:
                frame = pd.concat([chunk.frame for chunk in self._head])
                check_unassigned_weights(frame, assigned)
                selected = tuple(select_default_columns(part, frame, assigned))
            if names is not None and len(names) != len(selected):
                raise ContractError(
                    f"got {len(selected)} score columns for the {len(names)} parameters "
                    f"{list(names)}. Select the columns with --columns"
                )
        self.columns = selected
        # Indices are not stored as names, because they apply only to this file.
        self._names = names or (selected if part.has_names else None)
        self._routing_names = tuple(routing if names else self._routing if part.has_names else ())

    @classmethod
    def match_names(
        cls,
        table: TableFiles,
        names: Names,
        columns: list[str] | None,
        weights: str | None,
        routing: Sequence[str] = (),
        check_weights: bool = True,
    ) -> SampleReader:
        """Find the parameters `names`: in `columns`, else by name, else by position."""
        part = table.first_part
        if columns is not None:
            columns = columns if names is None else _order_columns(columns, names)
            return cls(table, columns, weights, routing, names)
        has_all = set(map(str.casefold, names or ())) <= set(map(str.casefold, part.columns))
        columns = list(names) if names and (has_all or part.has_names) else None
        return cls(table, columns, weights, routing, names, check_weights)

    def read_source(self, stream: bool | None) -> ScoreSample | ScoreStream:
        """Return a stream or a sample. For `stream=None`, a table larger than its head streams."""
        if stream is False or (stream is None and self._rest is None):
            return self.load_sample()[0]
        return ScoreStream(lambda: (x for x, _ in self.iter_samples() if x is not None))

    def load_sample(self) -> tuple[ScoreSample, np.ndarray]:
        """Return all rows that are not empty, and their mask."""
        samples, row_masks, row_bytes = [], [], 8 * len(self.columns)
        with prefix_errors(self._table):
            check_loaded_size(
                0 if self._rest is None else self._table.count_known_rows() * row_bytes
            )
            for sample, row_mask in self.iter_samples():
                check_loaded_size(self.n_rows * row_bytes)
                samples += filter(None, [sample])
                row_masks.append(row_mask)
        return concatenate_samples(samples), np.concatenate(row_masks)

    def iter_samples(
        self, skip_unscored: bool = False
    ) -> Iterator[tuple[ScoreSample | None, np.ndarray]]:
        """Yield each chunk's sample, or None, and the mask of its rows that the sample holds.

        `n_rows` counts them. `skip_unscored` drops the rows whose scores are all missing.
        """
        head, self.n_rows = self._head, 0
        chunks = itertools.chain((head.popleft() for _ in range(len(head))), self._rest or ())
        for chunk in chunks if head else self._table.iter_chunks(self._needed):
            chunk = chunk.drop_empty_rows(self.columns) if skip_unscored else chunk
            self.n_rows += len(chunk.frame)
            yield self._parse_chunk(chunk) if len(chunk.frame) else None, chunk.row_mask
        if not self.n_rows:
            raise ContractError("there is no numeric row")

    def check_coreset(self, coreset: ScoreSample) -> None:
        """Reject a category that was taken for a score, because it is constant in the head."""
        if self._is_default:
            names = list(self.columns)
            check_no_id_column(pd.DataFrame(np.asarray(coreset.scores), columns=names), names)

    def _parse_chunk(self, chunk: Chunk) -> ScoreSample:
        weights = chunk.parse_weights(self._weights)

        def parse_matrix(columns: Sequence[str], names: Names) -> np.ndarray | NamedArray:
            matrix: Any = chunk.parse_matrix(columns, weights).astype(np.float64, copy=False)
            return NamedArray(matrix, names) if names else matrix

        scores = parse_matrix(self.columns, self._names)
        routing = parse_matrix(self._routing, self._routing_names) if self._routing else None
        return ScoreSample(scores, weights, routing_scores=routing)


def _read_head(chunks: Iterator[Chunk]) -> tuple[collections.deque[Chunk], Iterator[Chunk] | None]:
    """Return the first chunks, and the iterator of the others or None if there are none."""
    head, n_entries = collections.deque[Chunk](), 0
    for chunk in chunks:
        head.append(chunk)
        if (n_entries := n_entries + chunk.frame.size) > _MAX_HEAD_ENTRIES:
            return head, chunks
    return head, None


def _order_columns(columns: list[str], names: tuple[str, ...]) -> list[str]:
    """Return `names` if `columns` is a permutation of them, and otherwise `columns` unchanged."""
    actual, expected = ([name.casefold() for name in part] for part in (columns, names))
    if sorted(actual) == sorted(expected):
        return list(names)
    for index, name in enumerate(actual):
        if name in expected and expected.index(name) != index and not name.isdigit():
            raise ContractError(
                f"--columns has {columns[index]!r} at index {index}, but the expected order is "
                f"{list(names)}"
            )
    return columns
