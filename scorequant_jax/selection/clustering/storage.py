"""The file of a search result: a zip archive of a JSON manifest and .npy arrays."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from scorequant_jax import __version__
from scorequant_jax._base.columns import validate_names
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.files import check_writable
from scorequant_jax.quantizers.archive import Archive, explain_load_errors, write_archive
from scorequant_jax.selection.clustering.metrics import NOISE, Labels
from scorequant_jax.selection.clustering.prediction import ClusterPredictor
from scorequant_jax.selection.leaderboard import get_best_row

_FORMAT, _VERSION = "scorequant-jax clustering", 1
_MAX_BYTES = 8 * 2**30
_FRAME_NAMES = "leaderboard", "grid", "clusters"
_DTYPES = "bool", "float64", "int64", "Int64", "object", "str"


def write_result(path: Path, fields: dict[str, Any]) -> None:
    """Write the fields of a `ClusteringSearchResult` atomically."""
    check_writable(path, "the result file")
    predictor: ClusterPredictor = fields["_predictor"]
    arrays = {"labels": fields["labels"], "rows": predictor.rows, "row_labels": predictor.labels}
    if predictor.embedding is not None:
        arrays["embedding"] = predictor.embedding
    arrays = {name: _narrow_floats(array) for name, array in arrays.items()}
    if sum(array.nbytes for array in arrays.values()) > 0.99 * _MAX_BYTES:
        raise ContractError(f"the result cannot be saved: it exceeds {_MAX_BYTES >> 30} GiB.")
    manifest = {
        "format": _FORMAT,
        "format_version": _VERSION,
        "written_by": f"scorequant-jax {__version__}",
        "min_samples": fields["best"]["min_samples"],
        "column_names": predictor.names,
    }
    write_archive(path, manifest | {n: _encode_frame(fields[n]) for n in _FRAME_NAMES}, arrays)


def read_result(path: Path) -> dict[str, Any]:
    """Read the fields of a `ClusteringSearchResult`."""
    with explain_load_errors(f"the clustering result {path}"):
        return _read_fields(Archive(path, _MAX_BYTES))


def _read_fields(archive: Archive) -> dict[str, Any]:
    manifest = archive.manifest
    archive.check_format(_FORMAT, _VERSION)
    frames = {name: _decode_frame(manifest[name]) for name in _FRAME_NAMES}
    labels, row_labels = (
        _read_labels(archive, name, len(frames["clusters"])) for name in ("labels", "row_labels")
    )
    tables = {
        name: archive.read_array(name).astype(np.float64)
        for name in ("rows", "embedding")
        if name == "rows" or name in manifest["arrays"]
    }
    if any(x.ndim != 2 or not x.size or len(x) != len(row_labels) for x in tables.values()):
        raise ContractError("'rows' and 'embedding' must be matrices with a row per label")
    names = manifest["column_names"] and validate_names(manifest["column_names"])
    predictor = ClusterPredictor(tables["rows"], row_labels, tables.get("embedding"), names)
    best = get_best_row(frames["leaderboard"]) | {"min_samples": manifest["min_samples"]}
    return frames | {"best": best, "labels": labels, "_predictor": predictor}


def _read_labels(archive: Archive, name: str, n_clusters: int) -> Labels:
    values = archive.read_array(name)
    if values.ndim != 1 or not np.isin(values, np.arange(NOISE, n_clusters)).all():
        raise ContractError(f"{name!r} must be a vector of integers from -1 to {n_clusters - 1}")
    return values.astype(int)


def _narrow_floats(array: np.ndarray) -> np.ndarray:
    """Return `array` as float32 if that is exact, and otherwise as float64."""
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32)
    return narrow if np.array_equal(narrow, array) else array.astype(np.float64)


def _encode_frame(frame: pd.DataFrame) -> list[Any]:
    """Return the name, dtype and values of each column, with None for a missing value."""
    return [
        [name, str(column.dtype), [None if pd.isna(x) else x for x in column.tolist()]]
        for name, column in frame.items()
    ]


def _decode_frame(columns: list[Any]) -> pd.DataFrame:
    frame = {}
    for name, dtype, values in columns:
        if dtype not in _DTYPES:
            raise ContractError(f"column {name!r} has the unknown dtype {dtype!r}")
        frame[name] = pd.Series([math.nan if x is None else x for x in values], dtype=dtype)
    return pd.DataFrame(frame)
