"""Tests of the table readers, which need no fit."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import scorequant_jax as sq
from scorequant_jax.cli.readers.embeddings import read_embeddings
from scorequant_jax.cli.readers.samples import SampleReader
from scorequant_jax.sources.files.tables import TableFiles

CSV_PATH, PARQUET_PATH = Path("table.csv"), Path("table.parquet")


def read_sample(path, columns, weights):
    return SampleReader(TableFiles(path), columns, weights).load_sample()


@pytest.fixture(autouse=True)
def frame(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pd.DataFrame(base.round(5), columns=list("abc"))


@pytest.mark.parametrize("backend", ["pyarrow", "numpy_nullable"])
def test_parquet_with_extension_dtypes_is_read(frame, backend):
    converted = frame.convert_dtypes(dtype_backend=backend)
    converted.set_axis(np.arange(400) ** 2).to_parquet(PARQUET_PATH)
    assert_array_equal(read_sample(PARQUET_PATH, None, None)[0].scores, frame)
    converted.set_axis(pd.RangeIndex(1, 801, 2, name="n")).to_parquet(PARQUET_PATH)
    assert_array_equal(read_sample(PARQUET_PATH, None, "n")[0].weights, np.arange(1, 801, 2))
    converted.loc[7, "b"] = pd.NA
    converted.to_parquet(PARQUET_PATH)
    with pytest.raises(sq.ContractError, match="row 7, column 'b' is empty"):
        read_sample(PARQUET_PATH, None, None)


def test_parquet_with_arrow_list_column_is_read(base):
    pd.DataFrame({"vector": list(base)}).to_parquet(PARQUET_PATH)
    pd.read_parquet(PARQUET_PATH, dtype_backend="pyarrow").to_parquet(PARQUET_PATH)
    assert_array_equal(read_embeddings([PARQUET_PATH], None, None)[0]["table"], base)


@pytest.mark.parametrize(("name", "n_values"), [("is_signal", 2), ("fold", 5), ("channel", 3)])
@pytest.mark.parametrize("dtype", [int, float])
def test_category_column_is_rejected_unless_selected(frame, name, n_values, dtype):
    frame[name] = (np.arange(400) * n_values // 400).astype(dtype)
    frame.to_csv(CSV_PATH, index=False)
    with pytest.raises(sq.ContractError, match=f"{name!r} looks like an ID or a .* --columns"):
        read_sample(CSV_PATH, None, None)
    assert_array_equal(read_sample(CSV_PATH, list(frame), None)[0].scores, frame)


def test_discrete_scores_are_accepted(frame):
    is_late = np.arange(400) > 200
    mixed = frame.assign(constant=1, signed=frame["a"].round(), sparse=frame["a"].abs() * is_late)
    for table in (mixed, (frame > 0).astype(int)):
        table.to_csv(CSV_PATH, index=False)
        assert_array_equal(read_sample(CSV_PATH, None, None)[0].scores, table)


@pytest.mark.parametrize("classes", [["0", "1", "2"], ["ant", "bee", "NA"]])
def test_label_file_with_one_label_too_many_or_few_is_rejected(frame, classes):
    frame[:299].to_csv(CSV_PATH, index=False)
    labels, path = classes * 100, Path("labels.txt")
    for lines in (labels[:299], ["kind", *labels[:299]]):
        path.write_text("\n".join(lines))
        actual = read_embeddings([CSV_PATH], None, str(path))[1]
        assert [label or "NA" for label in actual] == labels[:299]
    for lines, count in [(labels, 300), (labels[::-1], 300), (["kind", *labels[:298]], 298)]:
        path.write_text("\n".join(lines))
        with pytest.raises(sq.ContractError, match=f"{count} labels for 299 rows"):
            read_embeddings([CSV_PATH], None, str(path))


@pytest.mark.parametrize("marker", ["NA", "N/A", "null", "None", "#DIV/0!", "-"])
@pytest.mark.parametrize(("header", "location"), [("a\n", "2, column 'a'"), ("", "1, column '0'")])
def test_missing_marker_in_first_row_is_not_read_as_header(marker, header, location):
    CSV_PATH.write_text(f"{header}{marker}\n0.5\n-1.5\n")
    with pytest.raises(sq.ContractError, match=f"line {location} holds {marker!r}"):
        read_sample(CSV_PATH, None, None)


@pytest.mark.parametrize("columns", [["a", "b", "c", "note"], ["note", "a", "b", "c"]])
@pytest.mark.parametrize("rows", [(10, 20), (300, 301), (10,), (399,)])
def test_stray_quotes_that_swallow_rows_are_rejected(frame, columns, rows):
    notes = ['"x' if row in rows else "x" for row in range(400)]
    frame.assign(note=notes)[columns].to_csv(
        CSV_PATH, index=False, quoting=csv.QUOTE_NONE, quotechar="'"
    )
    with pytest.raises(sq.ContractError, match=f"quotes? on lines? {rows[0] + 2} "):
        read_sample(CSV_PATH, list("abc"), None)


def test_quoted_line_breaks_are_read_and_counted_in_line_numbers(frame):
    frame["note"] = ["x", 'two, "quoted"\nlines'] * 200
    frame.to_csv(CSV_PATH, index=False)
    assert_array_equal(read_sample(CSV_PATH, list("abc"), None)[0].scores, frame[list("abc")])
    frame.loc[300, "b"] = np.nan
    frame.to_csv(CSV_PATH, index=False)
    with pytest.raises(sq.ContractError, match="line 452, column 'b' is empty"):
        read_sample(CSV_PATH, list("abc"), None)


@pytest.mark.parametrize("row", [0, 10, 300])
@pytest.mark.parametrize("column", ["a", "b"])
@pytest.mark.parametrize("separator", [",", " "])
def test_empty_score_does_not_shift_columns(frame, separator, column, row):
    frame.loc[row, column] = np.nan
    frame.to_csv(CSV_PATH, sep=separator, index=False)
    with pytest.raises(sq.ContractError, match=f"line {row + 2}, column {column!r} is empty"):
        read_sample(CSV_PATH, ["a", "b"], None)
    CSV_PATH.write_text(frame.to_string(index=False, na_rep=""))
    with pytest.raises(sq.ContractError, match=f"line {row + 2} has 2 fields for 3 columns"):
        read_sample(CSV_PATH, ["a", "b"], None)


@pytest.mark.parametrize("header", ["", "a b c"])
@pytest.mark.parametrize("number_format", ["%.5f", "% .5f", "%10.5f", "%-10.5f"])
def test_space_padding_is_not_read_as_empty_fields(frame, number_format, header):
    for table in (frame, frame.abs()):
        np.savetxt(CSV_PATH, table, number_format, header=header)
        assert_array_equal(read_sample(CSV_PATH, None, None)[0].scores, table)


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("columns", [["a"], ["a", "b", "c"]])
@pytest.mark.parametrize("separator", [",", "\t", " ", "parquet"])
def test_prediction_masks_rows_without_scores(frame, separator, columns, index):
    frame.loc[[0, 10, 399]] = np.nan
    if separator == "parquet":
        frame[columns].to_parquet(path := PARQUET_PATH, index=index)
    else:
        frame[columns].to_csv(path := CSV_PATH, sep=separator, index=index)
    for names in (tuple(columns), None):
        reader = SampleReader.match_names(TableFiles(path), names, None, None)
        [(sample, row_mask)] = reader.iter_samples(skip_unscored=True)
        assert_array_equal(row_mask, frame["a"].notna())
        assert_array_equal(sample.scores, frame[columns].dropna())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n\n0.5\n\n1.5\n\n ", [True, False, True]),
        ("\na\n\n0.5\n1.5\n\n", [False, True, True]),
        ('""\n0.5\n1.5\n""\n', [False, True, True, False]),
        ("\n,\n0.5,1.5\n\n2.5,3.5\n,\n\n", [False, True, True, False]),
    ],
)
def test_blank_line_is_row_only_inside_one_column_file(text, expected):
    CSV_PATH.write_text(text)
    assert read_sample(CSV_PATH, None, None)[1].tolist() == expected


def test_search_labels_stay_aligned_with_empty_rows(frame):
    np.save("labels.npy", np.arange(400))
    frame.to_csv("full.csv", index=False)
    frame.loc[10] = np.nan
    frame.to_csv(CSV_PATH, index=False)
    assert read_embeddings([CSV_PATH], None, "labels.npy")[1] == frame.dropna().index.tolist()
    with pytest.raises(sq.ContractError, match="empty rows differ"):
        read_embeddings([CSV_PATH, Path("full.csv")], None, None)


@pytest.mark.parametrize("row", ["-6,7|x|7,1\n", '-6,7;"two\nlines";7,1\n'])
def test_decimal_commas_beside_text_are_not_separators(row):
    CSV_PATH.write_text(row * 5)
    assert_array_equal(read_sample(CSV_PATH, ["0", "2"], None)[0].scores, [[-6.7, 7.1]] * 5)
