"""Tables of named arrays: a structured array, a dict of arrays, or an Awkward record array."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from scorequant_jax._base.columns import validate_names
from scorequant_jax._base.errors import ContractError


def is_records(data: Any) -> bool:
    """Return whether `data` is a table of named arrays, or one row of such a table."""
    return isinstance(data, Mapping) or bool(_list_fields(data))


def list_keys(records: Any) -> dict[str, Any]:
    """Return the key of each column of `records`, by its name."""
    keys = _list_fields(records) or list(records)
    if not keys:
        raise ContractError("the table has no columns.")
    return dict(zip(validate_names(keys), keys, strict=True))


def count_rows(table: Any) -> int | None:
    """Return the row count of any table, or None for a scalar."""
    if isinstance(table, Mapping):
        counts = {name: count_rows(table[key]) for name, key in list_keys(table).items()}
        if len(set(counts.values())) > 1:
            raise ContractError(f"all columns must have the same length; got {counts}.")
        return counts.popitem()[1]
    try:
        return len(table)
    except TypeError:
        return None


def read_column(records: Any, key: Any) -> Any:
    """Return one column. An Awkward column becomes a NumPy array, which is masked at None."""
    column = records[key]
    if not _is_awkward(column):
        if is_records(column):
            raise create_jagged_error(key)
        return np.nan if column is None else column
    if column.fields or getattr(column, "ndim", 1) > 1:
        raise create_jagged_error(key)
    return column.to_numpy()


def create_jagged_error(name: Any) -> ContractError:
    """Return the error for a column that has several values in a row."""
    return ContractError(
        f"column {name!r} is jagged or nested, but must hold one number per row. "
        "Select other columns."
    )


def _list_fields(data: Any) -> list[str]:
    if _is_awkward(data):
        return data.fields
    return list(data.dtype.names or ()) if isinstance(data, np.ndarray | np.void) else []


def _is_awkward(data: Any) -> bool:
    awkward = sys.modules.get("awkward")
    return awkward is not None and isinstance(data, awkward.Array | awkward.Record)
