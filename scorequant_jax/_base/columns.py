"""Validation of column names and integers, and column lookup by name or index."""

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import narwhals as nw

from scorequant_jax._base.errors import ContractError

Names = tuple[str, ...] | None


def is_frame(data: Any) -> bool:
    """Return whether `data` is a DataFrame of any library, without importing that library."""
    return nw.dependencies.is_into_dataframe(data) or _is_record_batch(data)


def as_pandas(frame: Any) -> Any:
    """Convert `frame`, for which `is_frame` is true, to a pandas DataFrame."""
    if nw.dependencies.is_pandas_dataframe(frame):
        return frame
    try:
        if _is_record_batch(frame):
            return nw.from_arrow(frame, backend="pyarrow").to_pandas()
        return nw.from_native(frame).to_pandas()
    except nw.exceptions.DuplicateError as error:
        raise ContractError(f"a column name is repeated. {error}") from None


def _is_record_batch(data: Any) -> bool:
    pyarrow = nw.dependencies.get_pyarrow()
    return pyarrow is not None and isinstance(data, pyarrow.RecordBatch)


def validate_names(columns: Iterable[Any]) -> tuple[str, ...]:
    """Return `columns` as strings. Duplicates raise, because lookup by name would be ambiguous."""
    names = tuple(map(str, columns))
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ContractError(f"column name {duplicates[0]!r} is repeated. Names must be unique.")
    return names


def get_column_index(column: int | str, names: Names, n_columns: int) -> int:
    """Return the index of `column`, which is either an index or one of `names`."""
    if not isinstance(column, str):
        if not 0 <= column < n_columns:
            raise ContractError(f"column {column} is out of range for {n_columns} score columns.")
        return column
    if names is None:
        raise ContractError(
            f"column {column!r} is selected by name, but the scores have no names. "
            "Pass a DataFrame, or select the column by index."
        )
    if column not in names:
        raise ContractError(f"column {column!r} is missing. Available columns: {list(names)}.")
    return names.index(column)


def validate_column(name: str, column: Any) -> int | str:
    """Return `column` as a str or a non-negative int. `name` is the parameter to report."""
    return str(column) if isinstance(column, str) else validate_integer(name, column, 0)


def format_names(names: Names, n_columns: int) -> Sequence[str]:
    """Return `names` with control characters escaped, or "column i" labels if there are none."""
    if not names:
        return [f"column {index}" for index in range(n_columns)]
    return [name if name.isprintable() else repr(name) for name in names]


def format_label(label: Any) -> str:
    """Return a category's name. The labels 1 and 1.0 are equal, as in a DataFrame with NaN."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def validate_integer(name: str, value: Any, min_value: int, max_value: int = 2**31 - 1) -> int:
    """Return `value` as an int in `[min_value, max_value]`. Floats, bools and tracers raise."""
    try:
        integer = operator.index(value)
    except TypeError:
        integer = None
    if integer is None or isinstance(value, bool) or not min_value <= integer <= max_value:
        raise ContractError(
            f"{name} must be an integer from {min_value} to {max_value:,} that is not traced; "
            f"got {value!r}."
        )
    return integer
