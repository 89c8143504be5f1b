"""Named aliases for the types in public signatures."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
    from narwhals.typing import IntoDataFrame

    from scorequant_jax._base.named_array import NamedArray

type VectorLike = jax.Array | np.ndarray | Sequence[ArrayLike] | pd.Series
"""One number per row or per parameter, such as weights or labels."""

type TableLike = (
    VectorLike
    | Sequence[Sequence[ArrayLike]]
    | pd.DataFrame
    | IntoDataFrame
    | pa.RecordBatch
    | Mapping[str, Any]
    | NamedArray
)
"""Numbers in `[rows, columns]`. A vector is one column. A DataFrame also names its columns.

A DataFrame is one of pandas or polars, or a pyarrow `Table` or `RecordBatch`. A structured array,
a dict of arrays and an Awkward record array are matched by name like one. `shard_rows` converts
any of them to a `NamedArray`, which keeps the names.
"""

type ColumnKey = int | str
"""A column's index or name."""

type ColumnKeys = ColumnKey | Iterable[ColumnKey]
"""One column index or name, or an iterable of them."""

type PriorLike = TableLike | Mapping[Any, ArrayLike]
"""A `[d, d]` information matrix, or a mapping from column to Gaussian sigma."""

type KeyLike = jax.Array | np.ndarray
"""One JAX PRNG key, typed or raw."""

type PathLike = str | os.PathLike[str]
"""A file system path."""

type JsonDict = dict[str, Any]
"""A dict of values that `json.dumps` accepts."""
