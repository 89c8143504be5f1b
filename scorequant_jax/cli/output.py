"""Validation, formatting and writing of the commands' output."""

import contextlib
import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.files import check_writable, write_atomically
from scorequant_jax.sources.files.csv_reader import TEXT_SUFFIXES, open_stream
from scorequant_jax.sources.files.tables import ARRAY_SUFFIXES, PARQUET_SUFFIXES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COMPRESSION_SUFFIXES = ".gz", ".bz2", ".xz"
_FORMATTED_ROWS = 2**20  # bounds the memory of text output


def check_outputs(outputs: dict[str, Path | None], inputs: Iterable[Path]) -> None:
    """Raise if a path in `outputs`, keyed by option, is invalid or is another input or output."""
    roles = dict.fromkeys(inputs, "the input")
    for option, path in outputs.items():
        if path is None:
            continue
        for other, role in roles.items():
            if (
                path.suffix.lower() in PARQUET_SUFFIXES
                and other.resolve() in path.resolve().parents
            ):
                raise ContractError(f"{option} {path} would become a part of {role} {other}")
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else path.resolve() == other.resolve():
                raise ContractError(f"{option} {path} would overwrite {role}. Choose another file")
        check_writable(path, option)
        if option == "--plot" and path.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise ContractError(f"--plot {path} must end in .png, .pdf or .svg")
        roles[path] = option


def check_label_path(path: Path | None) -> None:
    """Raise unless `path` is None, or names a format of `write_labels` and is no quantizer file."""
    if path is None:
        return
    suffix = path.suffix.lower()
    inner_suffix = Path(path.stem).suffix.lower() if suffix in _COMPRESSION_SUFFIXES else suffix
    if inner_suffix not in ("", *TEXT_SUFFIXES) and suffix not in ARRAY_SUFFIXES + PARQUET_SUFFIXES:
        raise ContractError(
            f"--out {path} must end in .csv, .tsv, .txt, .csv.gz, .parquet, .npy or .npz"
        )
    if suffix != ".npz" and zipfile.is_zipfile(path):
        raise ContractError(f"--out {path} would overwrite a quantizer or another ZIP archive")


def expand_labels(labels: np.ndarray, row_mask: np.ndarray) -> np.ndarray:
    """Return a label for each input row: `labels` where `row_mask` is true, and -1 elsewhere."""
    expanded = np.full(len(row_mask), -1, labels.dtype)
    expanded[row_mask] = labels
    return expanded


def format_labels(labels: np.ndarray) -> Iterator[str]:
    """Yield the text of `labels`, which are >= -1, as one CSV column with the header `label`."""
    lines = np.array([f"\n{label}" for label in range(-1, labels.max() + 1)], object)
    yield "label"
    for start in range(0, len(labels), _FORMATTED_ROWS):
        yield "".join(lines[labels[start : start + _FORMATTED_ROWS] + 1].tolist())


def write_labels(path: Path, labels: np.ndarray) -> None:
    """Write `labels` to `path` atomically, in the format that its suffix names."""
    suffix, frame = path.suffix.lower(), pd.DataFrame({"label": labels}, copy=False)
    with write_atomically(path) as temporary_path:
        if suffix in ARRAY_SUFFIXES:
            with temporary_path.open("wb") as file:  # NumPy would append ".npy" to "labels.NPY"
                np.save(file, labels) if suffix == ".npy" else np.savez(file, label=labels)
        elif suffix in PARQUET_SUFFIXES:
            frame.to_parquet(temporary_path, index=False)
        else:
            with open_stream(temporary_path, "wb") as file:
                file.writelines(text.encode() for text in format_labels(labels))
                file.write(b"\n")


@contextlib.contextmanager
def save_figure(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """Yield an empty figure, and save it to `path` atomically on exit."""
    from matplotlib.figure import Figure

    yield (figure := Figure((width, height), layout="constrained"))
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path)


def format_json(fields: Any) -> str:
    """Serialize `fields` as strict JSON, in which NaN and infinity become null."""
    return json.dumps(json.loads(json.dumps(fields), parse_constant=lambda _: None))
