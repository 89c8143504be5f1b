"""Conversion of user input to arrays of the required shape and dtype.

Only shapes and dtypes are validated here. `_kernels.table` validates the values on the device.
A `name` parameter is the name of the user's argument, for error messages.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from narwhals.dependencies import is_pandas_series

from scorequant_jax._base import records
from scorequant_jax._base.columns import (
    Names,
    as_pandas,
    get_column_index,
    is_frame,
    validate_integer,
    validate_names,
)
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.named_array import NamedArray
from scorequant_jax._base.tracing import is_traced, use_precision

MAX_BINS = 8192  # rejects an n_bins that would exhaust memory
MAX_COLUMNS = 512  # bounds the [d, d] matrices, and rejects most transposed tables
MAX_ROWS = 2_000_000_000  # row indices are int32

AnyArray = Any  # a NumPy or JAX array: host data stays on the host until a kernel receives it


def validate_n_bins(n_bins: Any) -> int:
    """Return `n_bins` as an int in `[1, MAX_BINS]`."""
    return validate_integer("n_bins", n_bins, 1, MAX_BINS)


def as_array(data: Any, name: str) -> AnyArray:
    """Convert `data` to a real-valued array. JAX arrays are unchanged; other types become NumPy."""
    if records.is_records(data):
        data = stack_records(data)
    if isinstance(data, NamedArray):
        data = data.values
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(_infer_float_dtype(data)), np.nan)
    if not isinstance(data, jax.Array):
        try:
            data = np.asarray(data)
            if data.dtype == object:
                data = data.astype(np.float64)
        except jax.errors.TracerArrayConversionError:
            data = jnp.asarray(data)
        except (TypeError, ValueError) as error:
            raise ContractError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not any(jnp.issubdtype(data.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ContractError(f"{name} must be real numbers; got dtype={data.dtype}.")
    return data


def as_floats(data: Any, name: str, dtype: Any = None) -> AnyArray:
    """Convert `data` to an array of `dtype`, which defaults to the inferred float dtype."""
    array = as_array(data, name)
    dtype = _infer_float_dtype(array) if dtype is None else dtype
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):  # an overflow is reported later, as a non-finite row
        return array.astype(dtype)


def _infer_float_dtype(array: AnyArray) -> np.dtype:
    """Return float32 for floats of up to 32 bits, and otherwise the widest float available."""
    if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize <= 4:
        return np.dtype(np.float32)
    if is_traced() or (isinstance(array, jax.Array) and array.dtype != np.float64):
        return jax.dtypes.canonicalize_dtype(np.float64)
    return np.dtype(np.float64)


def as_named_scores(
    data: Any, expected: Names = None, what: str = "scores"
) -> tuple[AnyArray, Names]:
    """Return `data` as a float array of any shape, and its column names.

    If `data` has column names, the `expected` columns are selected by name, in that order.
    """
    if records.is_records(data):
        data = stack_records(data, expected)
    if isinstance(data, NamedArray):
        values = select_columns(as_floats(data, what), data.columns, expected)
        return values, expected or data.columns
    if expected is not None and _is_named_row(data, expected):
        return as_named_scores(data.to_frame().T, expected)[0][0], expected
    if not is_frame(data):
        return as_floats(data, what), expected
    data = as_pandas(data)
    names = validate_names(data.columns)
    if expected is not None and expected != names:
        data = data[[data.columns[get_column_index(name, names, len(names))] for name in expected]]
        names = expected
    values = data.to_numpy()
    if values.dtype.kind not in "fiub":
        values = np.column_stack([_convert_column(data[column]) for column in data.columns])
    return as_floats(values, what), names


def stack_records(data: Any, expected: Names = None) -> NamedArray:
    """Stack the `expected` columns of a table of named arrays. Other columns are not read."""
    keys = records.list_keys(data)
    columns, indexes = {}, []
    for name in expected or keys:
        get_column_index(name, tuple(keys), len(keys))
        column = records.read_column(data, keys[name])
        indexes += [column.index] if is_pandas_series(column) else []
        if indexes and not indexes[-1].equals(indexes[0]):
            raise ContractError(f"column {name!r} has another index. Align them in a DataFrame.")
        columns[name] = as_floats(column, f"column {name!r}")
        if columns[name].ndim > 1:
            raise records.create_jagged_error(name)
    records.count_rows(columns)
    dtype = max((column.dtype for column in columns.values()), key=lambda dtype: dtype.itemsize)
    has_jax = any(isinstance(column, jax.Array) for column in columns.values())
    if has_jax and is_traced():
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    with use_precision(dtype):
        arrays = [column.astype(dtype, copy=False) for column in columns.values()]
        values: Any = (jnp if has_jax else np).stack(arrays, axis=-1)
    return NamedArray(values, tuple(columns))


def as_frame(data: Any) -> Any:
    """Convert a table of named arrays to a pandas DataFrame. Other input is unchanged."""
    if not records.is_records(data):
        return data
    import pandas as pd  # slow to import

    table = stack_records(data)
    return pd.DataFrame(np.atleast_2d(table.values), columns=list(table.columns), copy=False)


def select_columns(matrix: AnyArray, names: Names, expected: Names) -> AnyArray:
    """Return the `expected` columns of `matrix`, or all columns if either side has no names."""
    if not (names and expected) or names == expected:
        return matrix
    indices = [get_column_index(name, names, len(names)) for name in expected]
    if not isinstance(matrix, jax.Array):
        return matrix[..., indices]
    with use_precision(matrix.dtype):  # slices keep the sharding of the rows, unlike a gather
        return jnp.concatenate([matrix[..., index : index + 1] for index in indices], axis=-1)


def _is_named_row(data: Any, names: tuple[str, ...]) -> bool:
    """Return whether `data` is one row of a DataFrame: a Series indexed by column names."""
    is_series = hasattr(data, "to_frame") and hasattr(data, "index")
    return is_series and len(names) > 1 and not set(names).isdisjoint(map(str, data.index))


def _convert_column(column: Any) -> np.ndarray:
    """Convert a pandas Series to float64, with NaN for missing values."""
    if column.dtype.kind in "fiubO":
        try:
            return column.to_numpy(dtype=np.float64, na_value=np.nan)
        except TypeError, ValueError:
            pass
    raise ContractError(f"column {column.name!r} is not numeric. Drop or convert it.")


def as_score_matrix(
    data: Any, expected: Names = None, *, min_rows: int = 1
) -> tuple[AnyArray, Names]:
    """Return `data` as `[n_rows, n_columns]` scores, and their names. A vector is one column."""
    scores, names = as_named_scores(data, expected)
    if scores.ndim == 1:
        scores = scores[:, None]
    if scores.ndim != 2:
        raise ContractError(f"scores must have shape [n_rows, n_columns]; got {scores.shape}.")
    n_rows, n_columns = scores.shape
    if not (min_rows <= n_rows <= MAX_ROWS and 0 < n_columns <= MAX_COLUMNS):
        raise ContractError(
            f"scores must have {min_rows} to {MAX_ROWS:,} rows (events) and 1 to {MAX_COLUMNS} "
            f"columns (parameters); got {n_rows} rows and {n_columns} columns."
        )
    return scores, names


def as_routing_matrix(
    data: Any, scores: AnyArray, expected: Names = None
) -> tuple[AnyArray, Names]:
    """Return `data` as routing scores, one row of any width per row of `scores`, and the names."""
    routing, names = as_score_matrix(data, expected)
    if len(routing) != len(scores):
        raise ContractError(
            f"routing_scores must have {len(scores)} rows, like scores; got {len(routing)}."
        )
    return routing, names


def as_weights(weights: Any, scores: AnyArray) -> AnyArray | None:
    """Convert `weights` to one value per row of `scores`, in `scores.dtype`. None is unchanged."""
    if weights is None:
        return None
    weights = as_floats(weights, "weights", scores.dtype)
    if weights.shape != scores.shape[:1]:
        raise ContractError(
            f"weights must have one entry for each of the {len(scores)} rows of scores; "
            f"got weights.shape={weights.shape}."
        )
    return weights


def as_responsibilities(data: Any, scores: AnyArray, n_bins: int | None) -> AnyArray:
    """Convert `data` to `[len(scores), n_bins]` responsibilities, no wider than `scores.dtype`.

    A narrower float dtype is kept, because it sets the tolerance of `is_valid_responsibility`.
    """
    array = as_array(data, "responsibilities")
    if not (jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < scores.itemsize):
        array = as_floats(array, "responsibilities", scores.dtype)
    if array.ndim != 2 or array.shape != (len(scores), n_bins or array.shape[1]):
        raise ContractError(
            f"responsibilities must have shape [{len(scores)}, {n_bins or 'n_bins'}]; "
            f"got {array.shape}."
        )
    validate_n_bins(array.shape[1])
    return array


def as_labels(labels: Any, n_rows: int, name: str) -> AnyArray:
    """Convert `labels` to an int32 vector of length `n_rows`."""
    labels = as_array(labels, name)
    if labels.shape != (n_rows,) or jnp.issubdtype(labels.dtype, jnp.floating):
        raise ContractError(
            f"{name} must be {n_rows} integers, one for each row of scores; "
            f"got dtype={labels.dtype}, shape={labels.shape}."
        )
    if labels.dtype.itemsize > 4:  # clip, so that the cast cannot wrap an invalid label into range
        labels = labels.clip(-2 if labels.dtype.kind == "i" else 0, 2**31 - 1)
    return labels if labels.dtype == np.int32 else labels.astype(np.int32)


def as_observations(observations: Any) -> Any:
    """Return a table with names unchanged, and convert other input to an array of events."""
    if not (is_frame(observations) or records.is_records(observations)):
        observations = as_array(observations, "observations")
    if not (n_rows := records.count_rows(observations)):
        raise ContractError(f"observations must have >= 1 row; got {n_rows or 0}.")
    return observations


def get_observation_dtype(observations: Any) -> np.dtype:
    """Return the float dtype in which to compute the scores of `observations`."""
    leaves = [x for x in jax.tree.leaves(observations) if isinstance(x, jax.Array | np.ndarray)]
    dtypes = map(_infer_float_dtype, leaves or [np.zeros(())])
    return max(dtypes, key=lambda dtype: dtype.itemsize)
