"""Selection of the score columns of a table, and detection of weight and ID columns."""

import itertools
import re
from collections.abc import Collection, Iterable
from typing import Any

import pandas as pd

from scorequant_jax._base.errors import ContractError
from scorequant_jax.sources.files.errors import prefix_errors
from scorequant_jax.sources.files.parts import WEIGHT_NAME, Part
from scorequant_jax.sources.files.tables import TableFiles, format_columns

_WEIGHT_SUBSTRING = re.compile(r"weight|wgh?t|(\b|_)wt?(\b|_)", re.IGNORECASE)
_ID_NAME = re.compile(
    r"(.*[_ ])?(id|idx|index)|.*(?-i:[a-z]I[dD])|level_\d|is_.+|fold"
    r"|(event|evt|row|entry|run|lumi|label)[_ ]?(id|no|nr|num|number)?",
    re.IGNORECASE,
)
# About half of a score's values are negative, so a column such as "body_weight" can be a score.
_MAX_NEGATIVE_WEIGHT_FRACTION = 0.3
_MAX_DISCRETE_VALUES = 20  # more distinct non-negative integers suggest an ID, not a score
_ID_PROBE_ROWS = 100  # testing a prefix for integers avoids a full pass over float columns


def find_column(columns: Iterable[Any], name: str) -> str:
    """Return the column that equals `name`, or else the unique case-insensitive match."""
    names: list[str] = list(columns)
    matches = [column for column in names if column.casefold() == name.casefold()]
    if name not in matches and len(matches) != 1:
        raise ContractError(f"there is no column {name!r}. {format_columns(names)}")
    return name if name in matches else matches[0]


def check_unused_columns(table: TableFiles, used: Collection[str]) -> None:
    """Raise if a column of any part that is not in `used` looks like weights in its first rows."""
    checked = set(used)
    for path, part in table.iter_parts():
        names = [x for x in part.columns if WEIGHT_NAME.fullmatch(x) or _WEIGHT_SUBSTRING.search(x)]
        names = [x for x in names if x not in checked and x not in part.nested_columns]
        if names and part.n_rows != 0:
            checked.update(names)
            with prefix_errors(path):
                for chunk in itertools.islice(part.read(names), 1):
                    check_unassigned_weights(chunk.frame, ())


def check_unassigned_weights(frame: pd.DataFrame, assigned: Collection[str]) -> None:
    """Raise if a column of `frame` that is not in `assigned` looks like weights."""
    for name in (name for name in frame.columns if name not in assigned):
        partial_match = frame[name].dtype.kind in "fiu" and _WEIGHT_SUBSTRING.search(name)
        is_likely = partial_match and (frame[name] < 0).mean() < _MAX_NEGATIVE_WEIGHT_FRACTION
        if WEIGHT_NAME.fullmatch(name) or is_likely:
            raise ContractError(
                f"column {name!r} looks like weights. Pass --weights {name}, "
                "or select the columns with --columns"
            )


def select_default_columns(part: Part, frame: pd.DataFrame, assigned: Collection[str]) -> list[str]:
    """Return the scores in the first rows `frame`: all columns but an index and `assigned`."""
    names = [x for x in part.columns if x not in part.auxiliary_columns and x not in assigned]
    if not names:
        raise ContractError(f"there is no score column. {format_columns(part.columns)}")
    if len(names) > 1 and names[0].startswith("Unnamed: ") and _has_id_values(frame[names[0]]):
        del names[0]  # the index column that pandas and R write
    check_no_id_column(frame, names)
    return names


def _has_id_values(column: pd.Series) -> bool:
    return column.dtype.kind not in "fiu" or bool((column % 1 == 0).all())


def _has_category_values(column: pd.Series) -> bool:
    """Return whether `column` holds only non-negative integers."""
    is_integer = column.dtype.kind in "fiu" and _has_id_values(column[:_ID_PROBE_ROWS])
    return is_integer and bool(column.min() >= 0) and _has_id_values(column.dropna())


def check_no_id_column(frame: pd.DataFrame, names: list[str]) -> None:
    """Raise if one of the columns `names` looks like an ID, a flag or a category."""
    categorical = [name for name in names if _has_category_values(frame[name])]
    # Beside real-valued or signed scores, any non-constant column of such integers is suspect.
    max_distinct = _MAX_DISCRETE_VALUES if categorical == names else 1
    for name in names:
        column = frame[name]
        is_id = (
            name.startswith("Unnamed: ")
            or column.dtype == bool
            or (_ID_NAME.fullmatch(name) and _has_id_values(column))
        )
        can_be_serial = len(column) > _MAX_DISCRETE_VALUES and column.dtype.kind in "fiu"
        if not is_id and can_be_serial and _has_id_values(column[:_ID_PROBE_ROWS]):
            is_id = (column.diff().iloc[1:] == 1).all() or (
                len(names) > 1 and name in categorical and column.nunique() > max_distinct
            )
        if is_id:
            raise ContractError(
                f"column {name!r} looks like an ID or a category. Select the columns with --columns"
            )
