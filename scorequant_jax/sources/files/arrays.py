"""NumPy files. A .npy file is memory-mapped, and a .npz file is loaded."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from scorequant_jax._base.columns import validate_names
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.inputs import MAX_COLUMNS
from scorequant_jax.sources.files.errors import check_loaded_size, check_regular_file
from scorequant_jax.sources.files.parts import WEIGHT_NAME, Chunk, Part, get_chunk_rows

# The arrays that can hold the column names, in order of precedence.
_NAME_ARRAYS = "parameters", "parameter_names", "columns", "names"
# NumPy parses a header as a Python literal, and allocates whatever shape the header declares.
_HEADER_ERRORS = SyntaxError, TokenError, OverflowError, MemoryError


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of a .npz file by name, or the array of a .npy file under the key ''."""
    check_regular_file(path)
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {"": np.asarray(content)}
        with content:
            check_loaded_size(sum(member.file_size for member in content.zip.infolist()))
            return {name: np.asarray(content[name]) for name in content.files}
    except ContractError:  # also a ValueError
        raise
    except (ValueError, EOFError, BadZipFile, zlib.error, *_HEADER_ERRORS):
        raise ContractError(
            "not a valid NumPy file, or it holds Python objects, which are never loaded. "
            "Save plain arrays with numpy.save or numpy.savez"
        ) from None


def open_numpy(path: Path) -> Part:
    """Describe the columns of a NumPy file."""
    return _create_part(read_arrays(path))


def _create_part(arrays: dict[str, np.ndarray]) -> Part:
    """Describe the columns of the score array, if any, then each vector of the same length."""
    arrays = {n: a[:, 0] if a.shape[1:] == (1,) else a for n, a in arrays.items()}
    scores = _find_score_array(arrays)
    if scores is not None and scores.dtype.names:
        fields = {name: scores[name] for name in scores.dtype.names}
        has_matrix = len(fields) == 1 or "scores" in map(str.casefold, fields)
        nested = [] if has_matrix else [n for n, a in fields.items() if a.size > len(a)]
        others = {name: array for name, array in arrays.items() if array is not scores}
        part = _create_part(others | {n: a for n, a in fields.items() if n not in nested})
        return part._replace(columns=[*part.columns, *nested], nested_columns=nested)
    vectors = {name: a for name, a in arrays.items() if a.ndim == 1 and a is not scores}
    if scores is None:
        if len({len(vector) for vector in vectors.values()}) != 1:
            shapes = {name: array.shape for name, array in arrays.items()}
            raise ContractError(f"expected a score matrix or vectors of one length; got {shapes}")
        return _join_columns(list(vectors.items()))

    matrix = scores[:, None] if scores.ndim == 1 else scores
    if matrix.ndim != 2 or not 0 < matrix.shape[1] <= MAX_COLUMNS:
        raise ContractError(
            f"scores must have shape (n_rows, n_columns <= {MAX_COLUMNS}); got {scores.shape}"
        )
    for name, array in arrays.items():
        if WEIGHT_NAME.fullmatch(name) and array.shape != (len(matrix),):
            raise ContractError(
                f"{name!r} looks like weights, but has shape {array.shape} for {len(matrix)} rows"
            )
    names = _find_column_names(vectors, matrix.shape[1])
    score_names = names or [str(index) for index in range(matrix.shape[1])]
    extra = [(name, vector) for name, vector in vectors.items() if len(vector) == len(matrix)]
    part = _join_columns([*zip(score_names, matrix.T, strict=True), *extra])
    return part._replace(auxiliary_columns=dict(extra).keys(), has_names=names is not None)


def _join_columns(pairs: list[tuple[str, np.ndarray]]) -> Part:
    names, vectors, n_rows = validate_names(x for x, _ in pairs), dict(pairs), len(pairs[0][1])

    def read(columns: Sequence[str] | None) -> Iterator[Chunk]:
        length = get_chunk_rows(len(columns := columns or names))
        for start in range(0, n_rows, length):
            arrays = {name: vectors[name][start : start + length] for name in columns}
            native = {n: a.astype(a.dtype.newbyteorder("="), copy=False) for n, a in arrays.items()}
            yield Chunk.from_frame(pd.DataFrame(native, copy=False), start)

    return Part(names, n_rows, read)


def _find_score_array(arrays: dict[str, np.ndarray]) -> np.ndarray | None:
    matrices = [name for name, array in arrays.items() if array.ndim > 1 or array.dtype.names]
    keys = [name for name in arrays if name.casefold() in ("", "scores")] or matrices
    if len(keys) > 1:
        raise ContractError(f"any of the arrays {keys} could be the scores. Name one 'scores'")
    return arrays[keys[0]] if keys else None


def _find_column_names(vectors: dict[str, np.ndarray], n_columns: int) -> list[str] | None:
    strings = {name: vector for name, vector in vectors.items() if vector.dtype.kind in "SU"}
    keys = [name for name in _NAME_ARRAYS if name in strings][:1]
    keys = keys or [name for name, vector in strings.items() if len(vector) == n_columns]
    if len(keys) > 1:
        raise ContractError(f"any of {keys} could hold the column names. Name one 'parameters'")
    if keys and (n_names := len(strings[keys[0]])) != n_columns:
        raise ContractError(f"{keys[0]!r} has {n_names} names for {n_columns} score columns")
    return strings[keys[0]].astype(np.dtypes.StringDType()).tolist() if keys else None
