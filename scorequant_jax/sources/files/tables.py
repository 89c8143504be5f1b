"""A table in one or more files, whose extensions select the readers."""

import dataclasses
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import cast

from scorequant_jax._base.errors import ArgumentError, ContractError
from scorequant_jax._base.records import create_jagged_error
from scorequant_jax._base.typing import PathLike
from scorequant_jax.sources.files.arrays import open_numpy
from scorequant_jax.sources.files.arrow import open_feather, open_parquet
from scorequant_jax.sources.files.csv_reader import CODECS, open_csv
from scorequant_jax.sources.files.errors import (
    check_regular_file,
    create_format_error,
    prefix_errors,
)
from scorequant_jax.sources.files.parts import Chunk, Part
from scorequant_jax.sources.files.root import open_root

type Reader = Callable[[Path], Part]

ARRAY_SUFFIXES, PARQUET_SUFFIXES = (".npy", ".npz"), (".parquet", ".pq")
READERS: dict[str, Reader] = {
    **dict.fromkeys(ARRAY_SUFFIXES, open_numpy),
    **dict.fromkeys(PARQUET_SUFFIXES, open_parquet),
    **dict.fromkeys((".feather", ".arrow", ".ipc"), open_feather),
    ".root": open_root,
}
_UNSUPPORTED_FORMATS = {
    "HDF5": (".h5", ".hdf5", ".hdf", ".h5ad"),
    "spreadsheet": (".xls", ".xlsx", ".xlsm", ".ods"),
    "JSON": (".json", ".jsonl", ".ndjson"),
    "pickle": (".pkl", ".pickle", ".joblib", ".pt", ".pth"),
    "tar": (".tar", ".tgz"),
}
_ROOT_TREE = re.compile(r"(.+\.root):(.+)", re.IGNORECASE)
_MAX_LISTED_COLUMNS = 40  # a ROOT tree can have thousands


class TableFiles:
    """The rows of files and directories of Parquet files, in order. Nothing is read until used.

    `reader` overrides the extensions. The first part that has rows defines the columns.
    """

    def __init__(self, locations: PathLike | Iterable[PathLike], reader: Reader | None = None):
        items = locations if isinstance(locations, Iterable) else [locations]
        items = [locations] if isinstance(locations, str | io.IOBase) else list(items)
        if not items or not all(isinstance(item, str | os.PathLike) for item in items):
            raise ArgumentError(f"expected a path or a nonempty list of paths; got {locations!r}.")
        self._locations = [Path(os.path.expanduser(cast(PathLike, item))) for item in items]
        self._reader = reader

    def __str__(self) -> str:
        first, *others = self._locations
        return f"{first} and {len(others)} more" if others else str(first)

    @property
    def paths(self) -> list[Path]:
        """The file of each part, and the directories."""
        return [*(path for path, _ in self._files), *filter(Path.is_dir, self._locations)]

    @cached_property
    def first_part(self) -> Part:
        """The first part that has rows."""
        for _, part in self.iter_parts():
            if part.n_rows != 0:
                return part
        with prefix_errors(self):
            raise ContractError("there is no numeric row")

    def check_row_order(self) -> None:
        """Raise if a directory's order is ambiguous, as labels could then be misaligned."""

        def pad_numbers(path: Path) -> str:
            return re.sub(r"\d+", lambda number: number[0].zfill(64), path.as_posix())

        for directory in filter(Path.is_dir, self._locations):
            with prefix_errors(directory):
                for first, second in itertools.pairwise(_list_parquet_files(directory)):
                    if pad_numbers(first) > pad_numbers(second):
                        raise ContractError(
                            f"the row order is ambiguous: {first} precedes {second} as text (as in "
                            "pandas), but not by number (as in Dask). List the files in order"
                        )

    def count_known_rows(self) -> int:
        """Return the row count in the parts' metadata. A CSV file counts as 0."""
        return sum(part.n_rows or 0 for _, part in self.iter_parts())

    def check_scalar(self, columns: Iterable[str]) -> None:
        """Raise if one of `columns` does not hold one value per row."""
        for name in filter(self.first_part.nested_columns.__contains__, columns):
            with prefix_errors(self):
                raise create_jagged_error(name)

    def iter_chunks(self, columns: Sequence[str] | None) -> Iterator[Chunk]:
        """Yield the rows of `columns`. For None, all parts must have the same columns."""
        expected = list(dict.fromkeys(columns or self.first_part.columns))
        for path, part in self.iter_parts():
            with prefix_errors(path):
                self._check_columns(part, expected, is_complete=not columns)
                for chunk in part.read(columns and expected) if part.n_rows != 0 else ():
                    yield dataclasses.replace(chunk, location=str(path))

    def iter_parts(self) -> Iterator[tuple[Path, Part]]:
        """Open each part."""
        for path, reader in self._files:
            with prefix_errors(path):
                check_regular_file(path)
                part = vars(self).get("first_part") if len(self._files) == 1 else None
                part = part or reader(path)
            yield path, part

    def _check_columns(self, part: Part, expected: list[str], is_complete: bool) -> None:
        if not part.columns and part.n_rows == 0:
            return
        available = set(part.columns)
        if missing := [name for name in expected if name not in available]:
            raise ContractError(f"column {missing[0]!r} is missing. {format_columns(part.columns)}")
        if part.n_rows == 0:
            return
        if is_complete and (extra := sorted(available.difference(expected))):
            raise ContractError(f"the first file has no column {extra[0]!r}. Select the columns")
        if part.has_names != self.first_part.has_names:  # a lone header "0,1" reads as a row
            raise ContractError("only one of this file and the first has both a header and rows")

    @cached_property
    def _files(self) -> list[tuple[Path, Reader]]:
        files = []
        for location in self._locations:
            with prefix_errors(location):
                if location.is_dir():
                    files += [(path, open_parquet) for path in _list_parquet_files(location)]
                elif match := _ROOT_TREE.fullmatch(str(location)):
                    files.append((Path(match[1]), partial(open_root, tree_name=match[2])))
                else:
                    files.append((location, self._reader or _get_reader(location)))
        return files


def format_columns(columns: Sequence[str]) -> str:
    """Return a sentence that lists the first few `columns`."""
    n_omitted = len(columns) - _MAX_LISTED_COLUMNS
    suffix = f" and {n_omitted} more" if n_omitted > 0 else ""
    return f"The columns are {list(columns[:_MAX_LISTED_COLUMNS])}{suffix}"


def _list_parquet_files(directory: Path) -> list[Path]:
    """Return the Parquet files below `directory` in pyarrow's order, without hidden ones."""

    def is_part(path: Path) -> bool:
        if path.is_dir() or any(
            x.startswith((".", "_")) for x in path.relative_to(directory).parts
        ):
            return False
        check_regular_file(path)
        with path.open("rb") as file:  # Hive, for one, writes no extension
            return path.suffix.lower() in PARQUET_SUFFIXES or file.read(4) == b"PAR1"

    paths = sorted(filter(is_part, directory.rglob("*", recurse_symlinks=True)), key=Path.as_posix)
    if not paths:
        raise ContractError("the directory has no Parquet file. List other files by name")
    return paths


def _get_reader(path: Path) -> Reader:
    is_compressed = path.suffix.lower() in CODECS
    suffix = Path(path.stem if is_compressed else path).suffix.lower()
    for name, suffixes in _UNSUPPORTED_FORMATS.items():
        if suffix in suffixes:
            raise create_format_error(f"the {name} format ({suffix})")
    if is_compressed and suffix in READERS:
        raise ContractError(f"only CSV files may be compressed. Decompress this {suffix} file")
    return READERS.get(suffix, open_csv)
