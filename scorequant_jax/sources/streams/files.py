"""The chunks of a `ScoreStream` from files. This module imports pandas and pyarrow."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.inputs import as_array
from scorequant_jax._base.provenance import ScoreProvenance
from scorequant_jax._base.typing import PathLike
from scorequant_jax.sources.files.arrays import read_arrays
from scorequant_jax.sources.files.errors import prefix_errors
from scorequant_jax.sources.files.parts import get_chunk_rows
from scorequant_jax.sources.files.tables import Reader, TableFiles
from scorequant_jax.sources.samples import ScoreSample


def iter_npy_chunks(path: PathLike, weights: Any, **metadata: Any) -> Iterator[ScoreSample]:
    """Yield chunks of a memory-mapped `.npy` file. `weights` is a `.npy` path, an array or None."""
    scores = _map_npy(path)
    if weights is not None:
        is_path = isinstance(weights, str | os.PathLike)
        weights = _map_npy(weights) if is_path else as_array(weights, "weights")
    if weights is not None and weights.shape != scores.shape[:1]:
        raise ContractError(
            f"weights must have shape ({len(scores)},) to match {path}; got {weights.shape}"
        )
    chunk_rows = get_chunk_rows(len(scores.dtype.names or ()) or scores[:1].size)
    for start in range(0, len(scores), chunk_rows):
        rows = slice(start, start + chunk_rows)
        yield ScoreSample(scores[rows], None if weights is None else weights[rows], **metadata)


def _map_npy(path: PathLike) -> np.ndarray:
    with prefix_errors(path):
        if "" not in (arrays := read_arrays(Path(path))):
            raise ContractError("expected a .npy file; got a .npz archive")
    return np.atleast_1d(arrays[""])


class TableChunks:
    """A function that starts a pass over `columns` and `weights`. An empty row has weight 0."""

    def __init__(
        self,
        paths: Any,
        reader: Reader | None,
        columns: tuple[str, ...],
        weights: str | None,
        provenance: ScoreProvenance | None,
    ):
        self._table, self._columns, self._weights = TableFiles(paths, reader), columns, weights
        self._provenance = provenance

    def check_row_order(self) -> None:
        """Apply `TableFiles.check_row_order`."""
        self._table.check_row_order()

    def __call__(self) -> Iterator[ScoreSample]:
        """Open the files again, and yield their chunks."""
        table, columns = copy.copy(self._table), self._columns  # the original caches nothing
        selected = [*columns, *([] if self._weights is None else [self._weights])]
        table.check_scalar(selected)
        for chunk in table.iter_chunks(selected):
            weights = chunk.parse_weights(self._weights)
            scores, mask = chunk.parse_matrix(columns, weights), chunk.row_mask
            if not mask.all():
                padded = np.zeros((len(mask), 1 + len(columns)))
                padded[mask, 0], padded[mask, 1:] = 1 if weights is None else weights, scores
                padded[~mask, 1:] = np.nan
                weights, scores = padded[:, 0], padded[:, 1:]
            if len(scores):
                yield ScoreSample(
                    scores, weights, parameter_names=columns, provenance=self._provenance
                )
