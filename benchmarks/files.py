"""File readers, named arrays and the C++ header, against the few lines that would do the same."""

import contextlib
import ctypes
import io
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import awkward as ak
import numpy as np
import pandas as pd
import uproot
from harness import PACKAGE, import_library, print_header, print_row, time_call
from tables import make_gaussian

from scorequant_jax.cli.main import main

NAMES, ROW_COUNTS, N_BINS = ["s0", "s1", "s2"], (2_000, 2_000_000), 8
LOOP_SOURCE = """
#include "bins.h"
extern "C" void predict_rows(const double* rows, int* labels, int n_rows) {
  for (int row = 0; row < n_rows; ++row) labels[row] = predict_bin(rows + 3 * row);
}
"""


def write_root(frame, path):
    """Write `frame` as the tree Events."""
    with uproot.recreate(path) as file:
        file.mktree("Events", dict(frame.items()))


def read_root(path):
    """Read the scores of the tree Events."""
    with uproot.open(path) as file:
        return pd.DataFrame(file["Events"].arrays(NAMES, library="np"))


def write_parts(frame, path):
    """Write `frame` as a directory of 50 Parquet files."""
    path.mkdir()
    for index, rows in enumerate(np.array_split(np.arange(len(frame)), 50)):
        frame.iloc[rows].to_parquet(path / f"{index:02}.parquet", index=False)


_write_csv = partial(pd.DataFrame.to_csv, index=False, float_format="%.6g")
FORMATS = {
    "t.csv": (_write_csv, partial(pd.read_csv, usecols=NAMES)),
    "t.csv.gz": (
        partial(_write_csv, compression={"method": "gzip", "compresslevel": 1}),
        partial(pd.read_csv, usecols=NAMES),
    ),
    "t.parquet": (pd.DataFrame.to_parquet, partial(pd.read_parquet, columns=NAMES)),
    "50-parts": (write_parts, partial(pd.read_parquet, columns=NAMES)),
    "t.feather": (pd.DataFrame.to_feather, partial(pd.read_feather, columns=NAMES)),
    "t.root": (write_root, read_root),
}


def compare_calls(call, reference):
    """Return the warm time of `call` in ms and its speedup. Both must return the same labels."""
    (labels, own), (expected, other) = (time_call(f, seconds=0.5) for f in (call, reference))
    assert np.array_equal(labels, expected)
    return f"{own['warm'] * 1e3:,.1f} ({other['warm'] / own['warm']:.2g}x)"


def predict_with_numpy(quantizer, table):
    """Return the labels of a table with named columns, without any check."""
    rows = np.column_stack([np.asarray(table[name]) for name in NAMES])
    return (rows @ quantizer.slopes.T + quantizer.intercepts).argmax(1)


def compare_readers(sq, quantizer, frame, directory, name):
    """Compare the command and the stream with reading by pandas or uproot."""
    (write, read), path, out = FORMATS[name], directory / name, directory / "labels.npy"
    write(frame, path)
    command = ["predict", quantizer.save(directory / "rule.sqz"), path, "--out", out]

    def run_command():
        with contextlib.redirect_stdout(io.StringIO()):
            main(list(map(str, command)))
        return np.load(out)

    def run_stream():
        return np.concatenate(list(sq.ScoreStream.from_files(path, NAMES).predict(quantizer)))

    def run_reference():
        return predict_with_numpy(quantizer, read(path))

    return [compare_calls(call, run_reference) for call in (run_command, run_stream)]


def compile_header(quantizer, directory):
    """Return a function that labels a matrix with the exported header."""
    quantizer.export_cpp(directory / "bins.h")
    (directory / "loop.cpp").write_text(LOOP_SOURCE)
    command = "c++ -std=c++17 -O2 -shared -fPIC loop.cpp -o loop.so"
    subprocess.run(command.split(), cwd=directory, check=True)
    library = ctypes.CDLL(directory / "loop.so")

    def predict_rows(rows):
        labels = np.empty(len(rows), np.int32)
        library.predict_rows(rows.ctypes, labels.ctypes, len(rows))
        return labels

    return predict_rows


def print_tables(sq, directory):
    """Print the time to label three of five columns, in ms, with its speedup."""
    columns = [*NAMES, "x", "y"]
    frames = [pd.DataFrame(make_gaussian(n, 5)[0], columns=columns) for n in ROW_COUNTS]
    quantizer = sq.fit_quantizer(sq.ScoreSample(frames[0][NAMES]), n_bins=N_BINS).quantizer
    titles = [f"{kind}, {n:,} rows" for n in ROW_COUNTS for kind in ("`predict`", "`ScoreStream`")]
    print_header(" | ".join(["file", *titles]))
    for name in FORMATS:
        cells = []
        for frame in frames:
            with tempfile.TemporaryDirectory() as files:
                cells += compare_readers(sq, quantizer, frame, Path(files), name)
        print_row(name, *cells)
    print_header(" | ".join(["input", *(f"{n:,} rows" for n in ROW_COUNTS)]))
    converters = {
        "structured array": lambda frame: frame.to_records(index=False),
        "dict": lambda frame: {name: frame[name].to_numpy().copy() for name in frame},
        "Awkward": lambda frame: ak.zip({name: frame[name].to_numpy().copy() for name in frame}),
    }
    for name, convert in converters.items():
        calls = quantizer.predict_scores, partial(predict_with_numpy, quantizer)
        tables = map(convert, frames)
        print_row(name, *(compare_calls(*(partial(f, x) for f in calls)) for x in tables))
    calls = compile_header(quantizer, directory), quantizer.predict_scores
    matrices = (np.ascontiguousarray(frame[NAMES]) for frame in frames)
    print_row("C++", *(compare_calls(*(partial(f, x) for f in calls)) for x in matrices))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_tables(import_library(PACKAGE), Path(temporary_directory))
