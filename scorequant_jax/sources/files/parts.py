"""What the reader of each format returns: a `Part` for a file, and its rows in `Chunk`s."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.status import Status
from scorequant_jax.sources.files.errors import prefix_errors

CHUNK_ENTRIES = 2**21  # 16 MiB of float64 per chunk, whatever the number of columns
WEIGHT_NAME = re.compile(r"((event|evt|mc|gen|sample)[_ ]?)?(weights?|wgt)|w|wt", re.IGNORECASE)


class Part(NamedTuple):
    """The metadata of one file. `read` yields chunks of the given columns, or of all for None."""

    columns: Sequence[str]
    n_rows: int | None  # None if only a pass would show it
    read: Callable[[Sequence[str] | None], Iterator[Chunk]]
    auxiliary_columns: Collection[str] = ()  # not scores by default, such as a stored index
    nested_columns: Collection[str] = ()  # with a list or a record in each row
    has_names: bool = True  # if false, `columns` are only indices


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a file. `frame` is indexed by row or line number."""

    frame: pd.DataFrame
    row_mask: Bool[np.ndarray, " rows"]  # the rows that `frame` holds: all but a CSV's empty ones
    decimal: str = "."
    location: str = ""

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, first_row: int) -> Self:
        """Number the rows of `frame` from `first_row`."""
        index = pd.RangeIndex(first_row, first_row + len(frame), name="row")
        return cls(frame.set_axis(index), np.ones(len(frame), bool))

    def drop_empty_rows(self, columns: Sequence[str]) -> Self:
        """Drop the rows in which all of `columns` are missing."""
        is_kept = self.frame[list(columns)].notna().any(axis=1).to_numpy()
        if is_kept.all():
            return self
        row_mask = self.row_mask.copy()
        row_mask[self.row_mask] = is_kept
        return dataclasses.replace(self, frame=self.frame[is_kept], row_mask=row_mask)

    def parse_weights(self, name: str | None) -> Float[np.ndarray, " n"] | None:
        """Return the column `name` as finite floats, or None for None."""
        return None if name is None else self._parse_column(name, None, Status.BAD_WEIGHT)

    def parse_matrix(
        self, columns: Sequence[str], weights: np.ndarray | None = None
    ) -> Float[np.ndarray, "n d"]:
        """Return `columns` as floats, which are finite in each row of nonzero weight."""
        return np.stack([self._parse_column(x, weights, Status.BAD_SCORE) for x in columns], axis=1)

    def _parse_column(self, name: str, weights: np.ndarray | None, status: Status) -> np.ndarray:
        column = values = self.frame[name]
        if column.dtype.kind not in "fiub":
            # With decimal commas, a point is a thousands separator or a mixed format: invalid.
            if self.decimal == ",":
                values = column.map(
                    lambda v: v.replace(".", "?").replace(",", ".") if isinstance(v, str) else v
                )
            values = pd.to_numeric(values.astype(str), errors="coerce")
        is_single = column.dtype in (np.float16, np.float32)
        numbers = np.asarray(values, np.float32 if is_single else np.float64)
        has_weight = weights is None or weights != 0
        for row in np.flatnonzero(~np.isfinite(numbers) & has_weight)[:1].tolist():
            value = column.iloc[row]
            text = f"holds {str(value)[:40]!r}, not a finite number"
            error = ContractError(
                f"{column.index.name} {column.index[row]}, column {name!r} "
                f"{'is empty' if pd.isna(value) is True else text}. "
                "Replace the value, or select other columns"
            )
            error.status = status
            with prefix_errors(self.location):
                raise error
        return numbers


def get_chunk_rows(n_columns: int) -> int:
    """Return the row count of a chunk of `n_columns` columns."""
    return max(CHUNK_ENTRIES // max(n_columns, 1), 1)
