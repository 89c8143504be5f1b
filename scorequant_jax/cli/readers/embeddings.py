"""Readers of the candidate embeddings and ground-truth labels of a clustering search."""

import csv
import itertools
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from scorequant_jax._base.columns import format_label, validate_names
from scorequant_jax._base.errors import ContractError
from scorequant_jax.cli.readers.columns import find_column, select_default_columns
from scorequant_jax.selection.clustering.metrics import MAX_POINTS
from scorequant_jax.sources.files.arrays import read_arrays
from scorequant_jax.sources.files.csv_layout import is_number
from scorequant_jax.sources.files.errors import check_loaded_size, check_regular_file, prefix_errors
from scorequant_jax.sources.files.tables import ARRAY_SUFFIXES, TableFiles

_MISSING_LABELS = "", "NA", "N/A", "#N/A", "NaN", "nan", "null", "NULL"

type Embeddings = tuple[dict[str, Any], Any]
"""Tables by name, and the ground-truth class of each row or None."""


def read_embeddings(
    paths: list[Path], columns: list[str] | None, labels: str | None
) -> tuple[dict[str, Any], Any, np.ndarray]:
    """Return the tables in `paths` by file name, their classes, and the mask of non-empty rows.

    `labels` names a column, array or file.
    """
    candidates, classes, stems = {}, None, [path.stem for path in paths]
    row_masks: list[np.ndarray] = []
    for path in paths:
        with prefix_errors(path):
            if path.suffix.lower() in ARRAY_SUFFIXES:
                tables, file_classes = _split_arrays(read_arrays(path), labels)
                row_mask = np.ones(len(next(iter(tables.values()))), bool)
            else:
                (tables, file_classes), row_mask = _read_table(TableFiles(path), columns, labels)
            row_masks.append(row_mask)
            if not np.array_equal(np.flatnonzero(~row_mask), np.flatnonzero(~row_masks[0])):
                raise ContractError(f"the empty rows differ from those of {paths[0]}. Remove them")
            if not _are_consistent(file_classes, classes):
                raise ContractError(
                    f"{labels!r} differs from an earlier file's, so the rows may be misaligned"
                )
        stem = path.stem if stems.count(path.stem) == 1 else str(path)
        candidates |= {f"{stem}/{n}" if len(tables) > 1 else stem: t for n, t in tables.items()}
        classes = classes if file_classes is None else file_classes
    if labels is not None and classes is None:
        if not Path(labels).exists():
            raise ContractError(f"--labels {labels} is not a column, an array or a file")
        with prefix_errors(Path(labels)):
            file_labels = _read_labels(Path(labels), len(row_masks[0]))
        classes = list(itertools.compress(file_labels, row_masks[0]))
    return candidates, classes, row_masks[0]


def _are_consistent(a: Any, b: Any) -> bool:
    """Return whether the labels `a` and `b` define the same partition, or either is None."""
    return a is None or b is None or np.array_equal(pd.factorize(a)[0], pd.factorize(b)[0])


def _split_arrays(arrays: dict[str, np.ndarray], labels: str | None) -> Embeddings:
    classes = arrays.pop(labels, None) if labels else None
    tables = {name: x for name, x in arrays.items() if x.ndim == 2 and x.dtype.kind in "fiu"}
    if not tables:
        raise ContractError("the file holds no numeric array of shape (n_rows, n_columns)")
    return tables, None if classes is None else classes.ravel()


def _read_table(
    table: TableFiles, columns: list[str] | None, labels: str | None
) -> tuple[Embeddings, np.ndarray]:
    """Return one table per column of vectors or, if there is none, one table of all `columns`."""
    table.check_row_order()
    part, chunks, n_rows = table.first_part, [], 0
    has_labels = labels is not None and labels.casefold() in map(str.casefold, part.columns)
    assigned = [find_column(part.columns, labels)] if labels and has_labels else []
    names = list(validate_names(find_column(part.columns, name) for name in columns or ()))
    for chunk in table.iter_chunks(columns and names + assigned):
        chunks.append(chunk)
        if (n_rows := n_rows + len(chunk.frame)) > MAX_POINTS:
            raise ContractError(f"a search takes at most {MAX_POINTS:,} rows")
    frame = pd.concat([chunk.frame for chunk in chunks])
    row_mask = np.concatenate([chunk.row_mask for chunk in chunks])
    classes = _normalize_classes(frame.pop(assigned[0])) if assigned else None
    if tables := _stack_vectors(frame):
        return (tables, classes), row_mask
    if set(assigned) & set(names):
        raise ContractError(f"column {labels!r} cannot be both clustered and the labels")
    names = names or select_default_columns(part, frame, assigned)
    matrix = np.concatenate([chunk.parse_matrix(names) for chunk in chunks], dtype=np.float64)
    return ({"": pd.DataFrame(matrix, columns=names, copy=False)}, classes), row_mask


def _normalize_classes(column: pd.Series) -> np.ndarray:
    if column.dtype == object:  # a chunk that holds only numbers has parsed them
        column = column.map(lambda x: x if isinstance(x, str) else format_label(x), "ignore")
    return column.map(_normalize_label).to_numpy()


def _stack_vectors(frame: pd.DataFrame) -> dict[str, np.ndarray]:
    vector_columns = [
        name for name in frame.columns if len(frame) and _is_vector(frame[name].iloc[0])
    ]
    for name in vector_columns:
        if frame[name].map(np.shape).nunique() > 1:
            raise ContractError(f"the vectors in column {name!r} must all have the same length")
    return {name: np.stack(frame[name].tolist()) for name in vector_columns}


def _is_vector(value: Any) -> bool:
    return np.ndim(value) == 1 and np.asarray(value).dtype.kind in "fiu"


def _read_labels(path: Path, n_rows: int) -> Any:
    """Read `n_rows` labels from a .npy file, or from one text column with an optional header."""
    if path.suffix.lower() == ".npy":
        if len(array := read_arrays(path)[""].ravel()) != n_rows:
            raise ContractError(f"got {len(array)} labels for {n_rows} rows")
        return array
    check_regular_file(path)
    check_loaded_size(path.stat().st_size)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.reader(file))
    except UnicodeDecodeError, csv.Error:
        raise ContractError("a label file must be .npy or UTF-8 text") from None
    labels = [_normalize_label("".join(row)) for row in rows]
    while labels and not rows[len(labels) - 1]:
        labels.pop()
    if len(labels) - n_rows not in (0, 1) or any(len(row) > 1 for row in rows):
        raise ContractError(f"expected one column, with a label for each of the {n_rows} rows")
    # A header does not recur as a label. If the line count disagrees, a blank line is ambiguous.
    if not all(rows) and (len(labels) > n_rows) == (labels[0] in labels[1:]):
        raise ContractError("a blank line may or may not be a missing label. Write NA or remove it")
    _check_label_header(labels, n_rows)
    return labels[-n_rows:]


def _check_label_header(labels: list[str | None], n_rows: int) -> None:
    """Raise if the first of `labels` contradicts the role that the line count gives it."""
    first, counts = labels[0], Counter(label for label in labels[1:] if label is not None)
    is_numeric = all(map(is_number, counts))
    can_be_header = (
        first is not None and first not in counts and not (is_numeric and is_number(first))
    )
    if len(labels) > n_rows and not can_be_header:
        raise ContractError(
            f"got {len(labels)} labels for {n_rows} rows. If line 1 is a header, "
            "use a non-numeric name that is not a label"
        )
    if len(labels) == n_rows and can_be_header and (is_numeric or 1 not in counts.values()):
        raise ContractError(
            f"line 1, {first!r}, looks like a header, which leaves {n_rows - 1} labels for "
            f"{n_rows} rows. If it is a label, add a header"
        )


def _normalize_label(label: Any) -> Any:
    if not isinstance(label, str):
        return label
    return None if label.strip() in _MISSING_LABELS else label.strip()
