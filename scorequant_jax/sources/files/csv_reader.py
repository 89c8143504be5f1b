"""CSV files, plain or compressed, which are read in blocks of whole records.

pyarrow parses a block of plain numbers. pandas, which is slower, parses one with irregular rows.
"""

import contextlib
import csv
import importlib
import io
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from scorequant_jax._base.columns import validate_names
from scorequant_jax._base.errors import ContractError
from scorequant_jax.sources.files.csv_layout import (
    SEPARATORS,
    SNIFF_LINES,
    WHITESPACE,
    Layout,
    create_reader,
    detect_layout,
    is_blank,
    is_number,
    split_line,
)
from scorequant_jax.sources.files.errors import create_format_error, explain_read_errors
from scorequant_jax.sources.files.parts import Chunk, Part

TEXT_SUFFIXES = ".csv", ".tsv", ".txt", ".dat", ".out"
CODECS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd", ".zip": "zip"}
_MAX_SNIFFED_LENGTH = 2**17  # of a line; bounds the memory that layout detection uses
_MAX_LINE_LENGTH = 2**26  # the field limit of `csv`, 128 KiB, is too short for a document's text
_BLOCK_LENGTH = 2**23  # characters; amortizes a call of the parser
_MAX_EXACT_INTEGER = 2**53  # in float64. Larger class labels must stay integers.


def open_csv(path: Path) -> Part:
    """Detect the layout of a CSV file.

    A line of empty fields is an empty row. A blank line is one only inside a one-column table.
    Non-numeric fields remain strings.
    """
    csv.field_size_limit(_MAX_LINE_LENGTH)
    with _open_text(path) as file:
        lines = iter(lambda: file.readline(_MAX_SNIFFED_LENGTH), "")
        head = list(itertools.islice(lines, SNIFF_LINES))
        if (header := _parse_lone_header(head)) is not None:
            return Part(_name_columns(header), 0, lambda _: iter(()))
        layout = detect_layout(head)
    names = _name_columns(layout.names)
    # Trailing separators, and a spreadsheet's unused columns, have neither a name nor values.
    rows = list(create_reader(head[layout.first_row :], layout.separator))
    unused = [
        names[index]
        for index, name in enumerate(layout.names)
        if not name and not any("".join(row[index : index + 1]).strip() for row in rows)
    ]
    used = [name for name in names if name not in unused]

    def read(columns: Sequence[str] | None) -> Iterator[Chunk]:
        with _open_text(path) as file:
            for frame in _iter_frames(file, layout, names, columns or names):
                for line in frame[[] if columns else unused].dropna(how="all").index[:1]:
                    raise ContractError(f"line {line} has a value in a column that has no name")
                row_mask = frame.notna().any(axis=1).to_numpy()
                yield Chunk(frame.loc[row_mask, list(columns or used)], row_mask, layout.decimal)

    return Part(used, None, read, has_names=not layout.unnamed)


def open_stream(path: Path, mode: str) -> IO[bytes]:
    """Open a binary file through the codec that its extension names, if any. ZIP is not one."""
    codec = CODECS.get(path.suffix.lower())
    return importlib.import_module(f"compression.{codec}" if codec else "io").open(path, mode)


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[IO[str]]:
    codec = CODECS.get(path.suffix.lower())
    with explain_read_errors(f"{codec}-compressed CSV" if codec else "CSV"):
        stream = _open_zip_member(path) if codec == "zip" else open_stream(path, "rb")
        try:
            with io.TextIOWrapper(stream, encoding="utf-8-sig") as file:
                yield file
        except UnicodeDecodeError:
            if Path(path.stem if codec else path).suffix.lower() in TEXT_SUFFIXES:
                raise ContractError(
                    "the file is not UTF-8 text. Save it as CSV in UTF-8, or correct its extension"
                ) from None
            raise create_format_error(f"its binary format (extension {path.suffix!r})") from None


def _open_zip_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [x for x in archive.namelist() if not x.endswith("/") and "__MACOSX/" not in x]
        if len(names) != 1:
            raise ContractError(f"a ZIP archive must hold one CSV file; got {len(names)} files")
        return archive.open(names[0])


def _name_columns(header: list[str]) -> tuple[str, ...]:
    return validate_names(name or f"Unnamed: {index}" for index, name in enumerate(header))


def _parse_lone_header(lines: list[str]) -> list[str] | None:
    """Return the fields of a file that holds at most a header, or else None."""
    rows = [line for line in lines if not line.isspace()]
    if len(lines) == SNIFF_LINES or len(rows) > 1:
        return None
    line = "".join(rows) or "\n"
    if any(is_number(field) for x in SEPARATORS for field in split_line(line, x)):
        return None
    fields = split_line(line, next((x for x in SEPARATORS if x in line), WHITESPACE))
    return fields if any(fields) else []


def _iter_frames(
    file: IO[str], layout: Layout, names: Sequence[str], columns: Sequence[str]
) -> Iterator[pd.DataFrame]:
    """Yield the rows after the header, in frames of at least `columns`, indexed by line number."""
    for _ in range(layout.first_row):
        file.readline()
    number, lines = layout.first_row + 1, list[str]()
    while text := file.read(_BLOCK_LENGTH):
        text += _read_line(file)
        if not lines and (frame := _parse_numbers(text, layout, names, columns)) is not None:
            yield frame.set_axis(pd.RangeIndex(number, number := number + len(frame), name="line"))
            continue
        lines += io.StringIO(text).readlines()
        has_simple_records = layout.separator != WHITESPACE and '"' not in "".join(lines)
        starts = (
            range(len(lines)) if has_simple_records else _scan_records(lines, file, number, layout)
        )
        end = len(lines)
        while end and is_blank(lines[end - 1], layout.separator):  # rows only if a row follows
            end -= 1
        starts = np.asarray(starts[: len(starts) - len(lines) + end], int)
        frame = _parse_records(lines[:end], number + starts, layout)
        if len(layout.names) > 1:
            empty = frame.index[frame.isna().all(axis=1)]
            frame = frame.drop([x for x in empty if is_blank(lines[x - number], layout.separator)])
        yield frame.set_axis(list(names), axis=1)
        number, lines = number + end, lines[end:]


def _read_line(file: IO[str]) -> str:
    if len(line := file.readline(_MAX_LINE_LENGTH)) == _MAX_LINE_LENGTH:
        raise ContractError(f"a line has over {_MAX_LINE_LENGTH:,} characters")
    return line


def _parse_numbers(
    text: str, layout: Layout, names: Sequence[str], columns: Sequence[str]
) -> pd.DataFrame | None:
    """Return `columns` if each line of `text` is a record with a number in them, or else None."""
    if '"' in text or layout.separator in (WHITESPACE, layout.decimal):
        return None
    types = dict.fromkeys(columns, pa.float64())
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(text.encode()),
            arrow_csv.ReadOptions(column_names=names),
            arrow_csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(
                column_types=types,
                include_columns=columns,
                null_values=[],
                decimal_point=layout.decimal,
            ),
        )
    except pa.ArrowInvalid:
        return None
    frame = table.to_pandas()
    return frame if (np.abs(frame.to_numpy()) < _MAX_EXACT_INTEGER).all() else None


def _parse_records(lines: list[str], numbers: np.ndarray, layout: Layout) -> pd.DataFrame:
    """Parse `lines`, whose records start on the lines `numbers`."""
    # pandas does not check the width of its first row, nor of any row if it selects columns.
    separator, width = layout.separator, len(layout.names)
    first_row = (" " if separator == WHITESPACE else separator).join("0" * width) + "\n"
    try:
        frame = pd.read_csv(
            io.BytesIO((first_row + "".join(lines)).encode()),
            sep=separator,
            decimal=layout.decimal,
            names=list(range(width)),
            index_col=False,
            skip_blank_lines=False,
            skipinitialspace=separator != " ",
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        detail = re.sub(r"(?<=line )\d+", lambda x: str(numbers[int(x[0]) - 2]), str(error).strip())
        raise ContractError(f"the rows are inconsistent: {detail}") from None
    return frame.iloc[1:].set_axis(pd.Index(numbers, name="line"))


def _scan_records(lines: list[str], file: IO[str], first_number: int, layout: Layout) -> list[int]:
    """Validate the records in `lines`, and return the index at which each starts.

    If a quote continues past the last line, `lines` is extended from `file`.
    """

    def read_next_line() -> str:
        nonlocal index
        if (index := index + 1) == len(lines):
            lines.extend(filter(None, [_read_line(file)]))
        return lines[index] if index < len(lines) else ""

    starts, index = [], 0
    while index < len(lines):
        starts.append(index)
        line, number = lines[index], first_number + index
        if '"' in line:
            fields = _parse_quoted_record(line, iter(read_next_line, ""), number, layout)
        else:
            fields = line.split() if layout.separator == WHITESPACE else []
        if layout.separator == WHITESPACE and 0 < len(fields) < len(layout.names):
            raise ContractError(
                f"line {number} has {len(fields)} fields for {len(layout.names)} columns, and "
                "whitespace does not show which is empty. Add the value, or separate with commas"
            )
        index += 1
    return starts


def _parse_quoted_record(line: str, rest: Iterator[str], number: int, layout: Layout) -> list[str]:
    """Return the fields of the record that starts with `line` and may continue in `rest`."""
    # Only an unclosed quote makes the reader consume the final sentinel.
    reader = create_reader(itertools.chain([line], rest, ["\0"]), layout.separator)
    try:
        fields = next(reader)
    except csv.Error:  # the field size limit
        fields = ["\0"]
    if fields[-1].rstrip().endswith("\0"):
        raise ContractError(f"the quote on line {number} is not closed. Remove or escape it")
    for field in fields if reader.line_num > 1 else ():
        parts = [part for text in field.split("\n") for part in split_line(text, layout.separator)]
        if len(parts) >= len(layout.names) and any(map(is_number, parts)):
            raise ContractError(
                f"the quotes on lines {number} and {number + reader.line_num - 1} enclose what "
                "looks like data rows. Remove or escape them"
            )
    return fields
