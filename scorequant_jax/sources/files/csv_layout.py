"""Detection of a numeric CSV table's separator, decimal mark and header."""

import csv
import re
from _csv import Reader
from collections.abc import Iterable
from typing import NamedTuple

from scorequant_jax._base.errors import ContractError

SNIFF_LINES = 200
WHITESPACE = r"\s+"  # separates aligned columns, whereas " " is exactly one space
SEPARATORS = ";", "\t", "|", ",", WHITESPACE  # ties go to the first, so "1,5" is one number
_FIELDS_PER_INTEGER = 20  # where integers are rarer than 1 in 20, a row of them may be a header
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
# The markers of a missing value in pandas, R, SQL and spreadsheets, or only punctuation.
_MISSING = re.compile(r"NA|<NA>|#?N/A|n/a|NULL|null|None|missing|\\N|#[A-Z/0]+[!?]|[-.?]*")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
_INTEGER_PAIR = re.compile(r"(0|-?[1-9]\d*),(0|[1-9]\d*)")
_SPACED_INTEGER_PAIR = re.compile(r" -?\d+,\d+$|^-?\d+,\d+ ")
# Splitting at the wrong separator can yield numbers too, but leaves fields like `5;2` or `5;"x`.
_UNSPLIT = re.compile(r'\d[,;\t| ]+[-\d]|^[^"]*(\d[,;\t| ]"|"[,;\t| ][-\d])[^"]*$')


class Layout(NamedTuple):
    """How to parse a file. A column without a name has the name ''."""

    separator: str
    decimal: str
    first_row: int  # the zero-based line index of the first data row
    names: list[str]
    unnamed: bool = False  # whether `names` are column indices, because there is no header


def detect_layout(lines: list[str]) -> Layout:
    """Infer the layout from a file's first `lines`, or raise if it is ambiguous."""
    splits = {sep: _split_records(lines, sep) for sep in SEPARATORS}
    separator = max(splits, key=lambda sep: _score_split(splits[sep]))
    rows = splits[separator]
    if separator == WHITESPACE and _is_single_spaced(lines, _find_first_data_row(rows)):
        separator, rows = " ", _split_records(lines, " ")
    first = _find_first_data_row(rows)
    preamble = [index for index in range(first) if not all(map(_MISSING.fullmatch, rows[index]))]
    width = max(map(len, rows[first:]))

    decimal = _detect_decimal_mark(rows[first:], first + 1, separator)
    if not preamble:
        _check_unambiguous_without_header(rows[first:], first + 1, separator, decimal)
        names = [str(i) if any(any(row[i : i + 1]) for row in rows) else "" for i in range(width)]
        start = next(index for index, line in enumerate(lines) if not is_blank(line, separator))
        return Layout(separator, decimal, start, names, unnamed=True)

    header = preamble[-1]
    names = split_line(re.sub("^# *", "", lines[header]), separator)
    n_fields = max(i + 1 for row in rows[first:] for i, field in enumerate(row) if field)
    if len(names) < n_fields:
        raise ContractError(
            f"the header on line {header + 1} has {len(names)} names, but a row has {n_fields} "
            "fields. Name every column, and use one separator throughout"
        )
    if any(map(is_number, names)) and not _is_index_header(names):
        raise ContractError(
            f"line {header + 1} mixes numbers and text, so it is neither a header nor a data row"
        )
    if not any(
        name and is_number(field)
        for row in rows[first:]
        for name, field in zip(names, row, strict=False)
    ):
        raise ContractError(f"line {header + 1} is not a data row, but names no numeric column")
    if len(preamble) > 1 and sum(map(bool, rows[preamble[-2]])) >= max(2, sum(map(bool, names))):
        raise ContractError(
            f"lines {preamble[-2] + 1} and {header + 1} both look like the header. Remove one"
        )
    return Layout(separator, decimal, header + 1, names + [""] * (width - len(names)))


def _detect_decimal_mark(rows: list[list[str]], first_line: int, separator: str) -> str:
    fields = [field for row in rows for field in row]
    commas, points = ([f for f in fields if mark in f and is_number(f)] for mark in ",.")
    marked = commas or (points if separator == ";" else [])
    if marked and all(map(_THOUSANDS.fullmatch, marked)) and (commas or len(marked) < len(fields)):
        line = next(number for number, row in enumerate(rows, first_line) if marked[0] in row)
        raise ContractError(
            f"line {line}: the {'comma' if commas else 'point'} in {marked[0]!r} may mark decimals "
            "or thousands. Save the file comma-separated, with no thousands separator"
        )
    return "," if commas else "."


def _check_unambiguous_without_header(
    rows: list[list[str]], line: int, separator: str, decimal: str
) -> None:
    """Raise if the headerless `rows`, which start at `line`, have a second interpretation."""
    head, tail = rows[0], [field for row in rows[1:] for field in row if field]
    n_integers = sum(field.lstrip("-").isdigit() for field in tail)
    is_integer_header = all(map(str.isdigit, head)) and len(set(head)) == len(head) > 1
    if is_integer_header and _FIELDS_PER_INTEGER * (n_integers + 1) < len(tail):
        raise ContractError(
            f"line {line} holds integers and the later rows do not, so it may be a header or a "
            "data row. Use non-numeric column names"
        )
    is_one_column = decimal == "," and all(len(row) <= 1 for row in rows)
    if is_one_column and all(map(_INTEGER_PAIR.fullmatch, head + tail)):
        raise ContractError(f"line {line}: {head[0]!r} may be one number or two. Add a header row")
    numeric_rows = [",".join(row) for row in rows if any(map(is_number, row))]
    if separator == "," and all(map(_SPACED_INTEGER_PAIR.search, numeric_rows)):
        raise ContractError(
            f"line {line}: the comma may separate fields or mark decimals. Add a header row"
        )


def _is_single_spaced(lines: list[str], first: int) -> bool:
    """Return whether each space is a separator, as in `to_csv(sep=" ")`, and none is padding."""
    rows = [row for row in _split_records(lines, " ")[first:] if row]
    header = split_line(lines[first - 1], " ") if first else []
    has_one_width = len(set(map(len, rows))) == 1 and len(rows[0]) > 1
    return has_one_width and (
        any(map(all, rows)) or (all(header[1:]) and len(header) == len(rows[0]))
    )


def create_reader(lines: Iterable[str], separator: str) -> Reader:
    """Return a reader of the records in `lines`."""
    if separator == WHITESPACE:
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
        return csv.reader(lines, delimiter=" ", skipinitialspace=True)
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")


def is_blank(line: str, separator: str) -> bool:
    """Return whether `line` has no fields, not even empty ones."""
    return line.isspace() and separator not in line


def _split_records(lines: list[str], separator: str) -> list[list[str]]:
    """Return the fields of the record that starts on each line: none if the line continues one."""
    rows: list[list[str]] = []
    for fields in (reader := create_reader(lines, separator)):
        if reader.line_num == SNIFF_LINES:  # the record may be truncated
            break
        rows += [[field.strip() for field in fields]] + [[]] * (reader.line_num - len(rows) - 1)
    return rows


def split_line(line: str, separator: str) -> list[str]:
    """Return the fields of one line."""
    return [field.strip() for field in next(create_reader([line], separator))]


def is_number(field: str) -> bool:
    """Return whether `field` is a number, with either decimal mark."""
    return _NUMBER.fullmatch(field) is not None


def _score_split(rows: list[list[str]]) -> tuple[int, bool]:
    """Score a separator by its count of numeric rows, then by whether the header is as wide."""
    text = [row for row in rows if any(row) and not any(map(is_number, row))]
    numeric = [row for row in rows if any(map(is_number, row))]
    n_fully_split = sum(
        all(is_number(field) or not _UNSPLIT.search(field) for field in row) for row in numeric
    )
    header_matches = bool(text and numeric) and len(text[-1]) == len(numeric[-1]) > 1
    return len(numeric) + n_fully_split, header_matches


def _find_first_data_row(rows: list[list[str]]) -> int:
    counts = [sum(map(is_number, row)) for row in rows]
    if not any(counts):
        raise ContractError(
            f"there is no numeric row in lines 1 to {SNIFF_LINES}, or a quote there is not closed"
        )
    modal_count = max(set(counts) - {0}, key=counts.count)
    first = next(index for index, count in enumerate(counts) if count >= modal_count)
    # Include earlier rows with an empty or invalid field, but not a title that contains a number.
    while (
        first
        and counts[first - 1]
        and len(rows[first - 1]) in (len(rows[first]), counts[first - 1])
    ):
        first -= 1
    head, tail = rows[first], [f for row in rows[first + 1 :] for f in row if is_number(f)]
    # An unsorted row such as "1,0" is plausible integer data, so it is a header only if `tail`
    # has fractions. For a sorted row, negative values are enough.
    signs = "" if head == sorted(head, key=lambda field: (len(field), field)) else "-"
    tail_differs = any(not field.lstrip(signs).isdigit() for field in tail)
    return first + (_is_index_header(head) and tail_differs and not any(map(any, rows[:first])))


def _is_index_header(row: list[str]) -> bool:
    """Return whether `row` is a permutation of 0, 1, 2, ..., the default header of pandas."""
    fields = row[1:] if row[:1] == [""] else row
    return sorted(fields) == sorted(map(str, range(len(fields))))
