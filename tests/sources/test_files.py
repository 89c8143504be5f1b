"""The file readers, through both `ScoreStream` and the command line."""

import gzip
import json
import zipfile
from compression import zstd
from pathlib import Path

import awkward as ak
import numpy as np
import oracle
import pandas as pd
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow import parquet

import scorequant_jax as sq
from scorequant_jax.cli.main import main
from scorequant_jax.cli.readers.embeddings import read_embeddings
from scorequant_jax.cli.readers.samples import SampleReader
from scorequant_jax.sources.files.tables import TableFiles

NAMES = ["a", "b.x", "c[0]"]  # pyarrow and uproot could take them for a path and an expression


@pytest.fixture(autouse=True)
def frame(base, tmp_path, monkeypatch):
    """Scores that are exact in float32 and in text, with chunks of a few rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("scorequant_jax.sources.files.parts.CHUNK_ENTRIES", 200)
    monkeypatch.setattr("scorequant_jax.sources.files.csv_reader._BLOCK_LENGTH", 1000)
    return pd.DataFrame((base * 64).round() / 64, columns=NAMES)


@pytest.fixture
def run_cli(capsys):
    def run_cli(command):
        code = main([*command.split(), "--json"])
        out, err = capsys.readouterr()
        return json.loads(out) if code == 0 else err

    return run_cli


def read_stream(paths, columns=NAMES, weights=None):
    return sq.ScoreStream.from_files(paths, columns, weights)._draw_sample(1)


def read_command_input(paths, columns=None, weights=None):
    return SampleReader(TableFiles(paths), columns, weights).load_sample()[0]


def write_root(path, tables, method="mktree"):
    with uproot.recreate(path) as file:
        for name, table in tables.items():
            getattr(file, method)(name, {key: x[:90] for key, x in table.items()})
            for start in range(90, len(next(iter(table.values()))), 31):  # further baskets
                file[name].extend({key: x[start : start + 31] for key, x in table.items()})


def write_parts(frame):
    """Write parts of other column orders and float widths, beside files that are not parts."""
    Path("parts/year=1").mkdir(parents=True)
    pd.DataFrame().to_parquet("parts/0.parquet")
    frame[:150].astype("f4").to_parquet("parts/1.parquet")
    frame[:0].to_parquet("parts/2.parquet")
    frame.iloc[np.arange(150, 300), ::-1].to_parquet("parts/3.PQ", index=True)
    frame[300:].to_parquet("parts/year=1/000000_0")
    for name in ("_SUCCESS", ".1.parquet", "README.md"):
        Path("parts", name).write_text("x")
    return "parts"


def write_mixed_list(frame):
    frame[:0].to_csv("0.csv", index=False)
    frame[:100].to_csv("1.csv.gz", index=False)
    frame[:0].to_feather("2.feather")
    Path("2.csv").write_text("\n")
    frame[100:250].iloc[:, ::-1].astype("f4").to_feather("3.arrow")
    np.save("4.npy", frame[250:].to_records(index=False))
    return sorted(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "write"),
    [
        *[
            (f"t.csv.{suffix}", lambda f, path: f.to_csv(path, index=False, sep=";", decimal=","))
            for suffix in ("gz", "bz2", "xz", "zip", "GZ")
        ],
        ("t.feather", lambda f, path: f.to_feather(path, chunksize=90)),
        ("t.parquet", lambda f, path: f.to_parquet(path, row_group_size=90)),
        ("t.npz", lambda f, path: np.savez(path, scores=f.to_numpy(">f8"), parameters=NAMES)),
        (None, lambda f, _: write_parts(f)),
        (None, lambda f, _: write_mixed_list(f)),
    ],
)
def test_every_format_gives_same_rows_to_stream_and_command(frame, name, write):
    location = write(frame, name) or name
    assert_array_equal(read_stream(location).scores, frame)
    assert_array_equal(read_command_input(location).scores, frame)
    sample = read_command_input(location, ["C[0]", "a"], "b.x")
    assert_array_equal(np.c_[sample.scores, sample.weights], frame[["c[0]", "a", "b.x"]])


def test_zstandard_csv_is_read(frame):
    Path("t.csv.zst").write_bytes(zstd.compress(frame.to_csv(index=False).encode()))
    assert_array_equal(read_stream("t.csv.zst").scores, frame)


@pytest.mark.parametrize("method", ["mktree", "mkrntuple"])
def test_root_tree_is_selected_and_jagged_branch_is_named(frame, method):
    columns = dict(zip("abc", frame.to_numpy("f4").T, strict=True))
    jets = ak.unflatten(np.ones(400), [0, 2] * 200)
    write_root("one.root", {"Events": columns}, method)
    write_root(
        "two.root", {"dir/Events": columns | {"Jet_pt": jets}, "Runs": {"n": np.ones(1)}}, method
    )
    assert_array_equal(read_command_input("one.root").scores, frame)
    sample = read_stream(["one.root:Events", "two.root:dir/Events"], list("abc"))
    assert_array_equal(sample.scores, np.r_[frame, frame])
    assert sample.scores.dtype == np.float32
    for location, names, message in [
        ("two.root", ["a"], r"no tree is selected. The trees are \['dir/Events', 'Runs'\]"),
        ("one.root:Jets", ["a"], "there is no tree 'Jets'"),
        ("two.root:dir/Events", ["a", "Jet_pt"], "'Jet_pt' is jagged"),
    ]:
        for read in (read_stream, read_command_input):
            with pytest.raises(sq.ContractError, match=message):
                read(location, names)


def test_nanoaod_branches_match_uproot(shared):
    location, names = f"{shared}/data/cms_nanoaod_ttbar.root:Events", ["MET_pt", "PV_npvs"]
    with uproot.open(location) as tree:
        expected = tree.arrays([*names, "genWeight"], library="np")
    for sample in (
        read_stream(location, names, "genWeight"),
        read_command_input(location, names, "genweight"),
    ):
        assert_array_equal(sample.scores.T, [expected[name] for name in names])
        assert_array_equal(sample.weights, expected["genWeight"])
    with pytest.raises(sq.ContractError, match=r"no column 'pt'. The columns .* and 907 more"):
        read_command_input(location, ["pt"])


def test_unselected_parquet_column_is_not_read(frame):
    frame.assign(note="text" * 10).to_parquet("t.parquet", compression=None)
    column = parquet.read_metadata("t.parquet").row_group(0).column(3)
    content = bytearray(Path("t.parquet").read_bytes())
    content[column.dictionary_page_offset : column.data_page_offset + 8] = b"\xff" * (
        column.data_page_offset + 8 - column.dictionary_page_offset
    )
    Path("t.parquet").write_bytes(content)
    assert_array_equal(read_command_input("t.parquet", NAMES).scores, frame)
    with pytest.raises(sq.ContractError, match="not a valid Parquet file"):
        read_command_input("t.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.h5", b"\x89HDF\r\n", r"the HDF5 format \(.h5\) is not supported"),
        ("t.XLSX", b"PK", "the spreadsheet format"),
        ("t.jsonl.gz", gzip.compress(b"[1, 2]\n[3, 4]"), "the JSON format"),
        ("t.bin", b"\xff\xfe\x80", r"binary format \(extension '.bin'\) is not supported"),
        ("t.npy.gz", b"", "only CSV files may be compressed"),
        (
            "t.csv.gz",
            gzip.compress(b"a,b.x,c[0]\n" + b"1.5,2.5,3.5\n" * 999)[:-9],
            "not a valid gzip-compressed CSV",
        ),
        ("t.csv.xz", b"a,b", "not a valid lzma-compressed CSV"),
        ("t.feather", b"a,b", "not a valid Feather"),
        ("t.root", b"a,b" * 99, "not a valid ROOT file"),
        ("t.root", b"root" + bytes(200), "holds no tree"),
        ("t.parquet", b"", "not a valid Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_is_named_with_its_format(name, content, message):
    Path(name).write_bytes(content)
    for read in (read_stream, read_command_input):
        with pytest.raises(sq.ContractError, match=f"^{name}: .*{message}"):
            read(name)


def test_inconsistent_parts_are_named(frame):
    write_parts(frame)
    frame.assign(d=0.5).to_parquet("parts/4.parquet")
    assert len(read_command_input("parts", NAMES).scores) == 800
    with pytest.raises(
        sq.ContractError, match=r"^parts/4.parquet: the first file has no column 'd'"
    ):
        read_command_input("parts")
    frame[["a"]].to_parquet("parts/4.parquet")
    with pytest.raises(sq.ContractError, match=r"^parts/4.parquet: column 'b.x' is missing"):
        read_stream("parts")
    frame.loc[333, "a"] = np.inf
    frame.to_parquet("parts/4.parquet")
    with pytest.raises(sq.ContractError, match=r"^parts/4.parquet: row 333, column 'a'") as error:
        read_stream("parts")
    assert error.value.status is sq.Status.BAD_SCORE
    with zipfile.ZipFile("two.zip", "w") as archive:
        archive.writestr("a.csv", "1"), archive.writestr("b.csv", "2")
    with pytest.raises(sq.ContractError, match="must hold one CSV file"):
        read_stream("two.zip")


def test_extra_field_is_rejected_on_any_line_of_a_block(frame):
    lines = frame.to_csv(index=False).splitlines()
    for index in range(250, 300):
        Path("t.csv").write_text(
            "\n".join([*lines[:index], lines[index] + ",1", *lines[index + 1 :]])
        )
        with pytest.raises(sq.ContractError, match=f"3 fields in line {index + 1}, saw 4"):
            read_command_input("t.csv", ["a"])


def test_late_value_in_unnamed_column_is_rejected_unless_columns_are_selected(frame):
    frame.assign(**{"": [np.nan] * 399 + [0.5]}).to_csv("t.csv", index=False)
    assert_array_equal(read_command_input("t.csv", NAMES).scores, frame)
    with pytest.raises(sq.ContractError, match="line 401 has a value in a column that has no name"):
        read_command_input("t.csv")


def test_streamed_commands_match_loaded_ones(frame, run_cli, monkeypatch):
    table = frame.assign(w=np.linspace(0.5, 2, 400)).reindex([*range(333), -1, *range(333, 400)])
    table.to_csv("t.csv.gz", index=False)
    fit = "fit t.csv.gz --bins 6 --weights w --out rule.sqz --validation t.csv.gz"
    expected, labels = run_cli(fit), np.array(run_cli("predict rule.sqz t.csv.gz")["labels"])
    monkeypatch.setattr("scorequant_jax.cli.readers.samples._MAX_HEAD_ENTRIES", 500)
    monkeypatch.setattr(SampleReader, "load_sample", None)
    actual = run_cli(f"{fit} --plot summary.png")
    retention = oracle.retention(frame, labels[labels >= 0], table["w"].dropna())
    for report in (actual, actual["validation"], run_cli("report rule.sqz t.csv.gz --weights w")):
        assert report["bin_counts"] == expected["bin_counts"]
        assert_allclose(report["geometric_mean_retention"], retention)
    assert actual["n_rows"] == 400 and labels[333] == -1
    assert_array_equal(run_cli("predict rule.sqz t.csv.gz")["labels"], labels)
    stream = sq.ScoreStream.from_files("t.csv.gz", NAMES)
    assert_array_equal(np.concatenate(list(stream.predict(sq.Quantizer.load("rule.sqz")))), labels)


def test_command_takes_several_tables_and_protects_each_part(frame, run_cli, monkeypatch):
    write_parts(frame)
    assert run_cli("fit parts parts/1.parquet --bins 6 --out rule.sqz")["n_rows"] == 550
    assert "overwrite the input" in run_cli("predict rule.sqz parts --out parts/1.parquet")
    assert "would become a part" in run_cli("predict rule.sqz parts --out parts/labels.parquet")
    frame.assign(genWeight=2.0).to_parquet("weighted.parquet")
    for tables in ("parts weighted.parquet", "weighted.parquet parts"):
        assert "weighted.parquet: column 'genWeight' looks" in run_cli(f"report rule.sqz {tables}")
        assert run_cli(f"predict rule.sqz {tables}")["n_rows"] == 800
    for flag in (0, 1):
        frame.assign(channel=flag).to_parquet(f"{flag}.parquet")
    monkeypatch.setattr("scorequant_jax.cli.readers.samples._MAX_HEAD_ENTRIES", 500)
    assert "'channel' looks like an ID" in run_cli("fit 0.parquet 1.parquet --bins 6 --out r.sqz")
    monkeypatch.setattr("scorequant_jax.sources.files.errors.MAX_LOADED_BYTES", 5000)
    assert "needs 9,600 bytes" in run_cli("partition parts --bins 6")


def test_search_classes_are_equal_in_numeric_and_text_blocks(frame):
    classes = ["1", "2"] * 199 + ["1", "other"]
    frame.assign(topic=classes).to_csv("t.csv", index=False)
    assert read_embeddings([Path("t.csv")], None, "topic")[1].tolist() == classes


@pytest.mark.parametrize("text", ["<html>Access denied</html>", "a,b.x\n", "NA,nil,None\n"])
def test_csv_part_without_numbers_must_be_header(frame, text):
    frame.to_csv("0.csv", index=False)
    Path("1.csv").write_text(text)
    with pytest.raises(sq.ContractError, match=r"^1.csv: column .* is missing"):
        read_stream(["0.csv", "1.csv"])


def test_lone_numeric_header_is_not_read_as_row(frame):
    for name, rows in (("0.csv", frame), ("1.csv", frame[:0])):
        rows.set_axis(range(3), axis=1).to_csv(name, index=False)
    for paths in (["0.csv", "1.csv"], ["1.csv", "0.csv"]):
        with pytest.raises(sq.ContractError, match="both a header and rows"):
            read_command_input(paths)


def test_labels_are_refused_if_text_and_numeric_order_differ(frame, run_cli):
    Path("dask").mkdir()
    paths = [f"dask/part.{index}.parquet" for index in range(20)]
    for index, path in enumerate(paths):
        frame[20 * index : 20 * index + 20].to_parquet(path, index=False)
    assert run_cli("fit dask --bins 6 --out rule.sqz")["n_rows"] == 400
    quantizer = sq.Quantizer.load("rule.sqz")
    for command in ("predict rule.sqz dask", "partition dask --bins 6 --out x.csv", "search dask"):
        assert "row order is ambiguous" in run_cli(command)
    with pytest.raises(sq.ContractError, match="row order is ambiguous"):
        next(sq.ScoreStream.from_files("dask", NAMES).predict(quantizer))
    labels = run_cli(f"predict rule.sqz {' '.join(paths)}")["labels"]
    assert_array_equal(labels, quantizer.predict_scores(frame))


def test_subarray_field_is_not_taken_for_scores(frame):
    records = np.zeros(400, [("a", float), ("p", float, 3)])
    records["a"] = frame["a"]
    np.save("t.npy", records)
    assert_array_equal(read_command_input("t.npy", ["a"]).scores, frame[["a"]])
    with pytest.raises(sq.ContractError, match="'p' is jagged or nested"):
        read_command_input("t.npy")


def test_paths_may_be_iterator_or_start_with_home(frame, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    frame.to_parquet("t.data")
    for paths in ("~/t.data", Path().glob("*.data")):
        stream = sq.ScoreStream.from_parquet(paths, NAMES)
        assert [len(stream._draw_sample(1).scores) for _ in range(2)] == [400, 400]
    with open("t.data", "rb") as file, pytest.raises(TypeError, match="expected a path"):
        sq.ScoreStream.from_parquet(file, NAMES)


def test_regular_and_irregular_csv_blocks_have_consecutive_line_numbers(frame):
    lines = frame.assign(note="x").to_csv(index=False).splitlines()
    lines[100:100], lines[250] = ["", ",,,"], lines[250] + '"'
    for value in ("nan", "0x1", "", "1_0"):
        Path("t.csv").write_text("\n".join([*lines[:350], f"1,{value},1,x", *lines[350:]]))
        with pytest.raises(sq.ContractError, match=r"line 351, column 'b.x'"):
            read_command_input("t.csv", NAMES)
