"""Exported C++ headers, which are compiled and compared with the library on every label."""

import dataclasses
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import scorequant_jax as sq
from scorequant_jax.cli.main import main

HOSTILE_NAMES = ('a"}; int x; //', "*/ #error\n\\", "??/\r\0{name}π1\u202e")
PROGRAM = """
#include "bins.h"
#include "bins.h"
#include <cstdio>
int main() {
  for (const char* name : NAME_columns) std::fprintf(stderr, "%s|", name);
  double row[NAME_n_columns];
  while (std::fread(row, sizeof row, 1, stdin)) std::printf("%d ", CALL);
}
"""


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_header(rows, name="predict_bin", calls=("NAME(row)",), optimization="-O2"):
    """Return the `[rows, calls]` labels from bins.h, and the column names that it holds."""
    source = PROGRAM.replace('"%d ", CALL', f'"{"%d " * len(calls)}", {", ".join(calls)}')
    Path("main.cpp").write_text(source.replace("NAME", name))
    Path("other.cpp").write_text('#include "bins.h"\n')  # The definitions must not collide.
    flags = f"-std=c++17 -Wall -Wextra -Wshadow -Wconversion -pedantic -Werror {optimization}"
    subprocess.run(["c++", *flags.split(), "main.cpp", "other.cpp", "-o", "main"], check=True)
    process = subprocess.run(
        "./main", input=np.float64(rows).tobytes(), capture_output=True, check=True
    )
    labels = np.array(process.stdout.split(), int).reshape(len(rows), len(calls))
    return labels, process.stderr.decode().split("|")[:-1]


@pytest.mark.parametrize("optimization", ["-O0", "-O3 -ffast-math"])
def test_header_gives_every_label_and_keeps_names_as_text(base, optimization):
    frame = pd.DataFrame(base * [1e-9, 1, 1e9], columns=HOSTILE_NAMES)
    quantizer = sq.fit_quantizer(sq.ScoreSample(frame), n_bins=6).quantizer
    quantizer.export_cpp("bins.h", function_name="row")
    rows = np.random.default_rng(1).standard_t(2, (100_000, 3)) * [1e-9, 1, 1e9]
    invalid = np.diag([np.nan, np.inf, -np.inf])
    labels, names = run_header(
        np.r_[rows, invalid], "row", ["::row(row)"], f"{optimization} -Wno-shadow"
    )
    assert_array_equal(labels[:, 0], np.r_[quantizer.predict_scores(rows), -1, -1, -1])
    assert names == [name.partition("\0")[0] for name in HOSTILE_NAMES]


@pytest.mark.parametrize(("n_bins", "n_columns"), [(1, 1), (5, 2), (300, 40)])
def test_command_exports_ties_and_large_offsets(n_bins, n_columns, dtype):
    rng = np.random.default_rng(0)
    shapes = n_columns, (n_bins, n_columns), n_bins
    origin, slopes, offsets = (rng.integers(-3, 4, shape).astype(dtype) for shape in shapes)
    quantizer = sq.Quantizer(origin + 2**20, slopes, offsets)
    assert main(["export", str(quantizer.save("rule.sqz")), "--out", "bins.h"]) == 0
    rows = rng.integers(-2, 3, (2000, n_columns)) + 2.0**20
    expected = ((rows - quantizer.origin) @ slopes.T + offsets).argmax(1)
    assert_array_equal(quantizer.predict_scores(rows), expected)
    assert_array_equal(run_header(rows)[0][:, 0], expected)


def test_row_on_cut_goes_to_lower_bin():
    cuts = np.array([-1e-30, 0.1, 1e30])
    quantizer = sq.Quantizer(np.zeros(1), np.arange(4.0)[:, None], np.zeros(4), cuts=cuts)
    quantizer.export_cpp("bins.h")
    rows = np.r_[cuts, np.nextafter(cuts, np.inf)]
    assert_array_equal(quantizer.predict_scores(rows), [0, 1, 2, 1, 2, 3])
    assert_array_equal(run_header(rows)[0][:, 0], [0, 1, 2, 1, 2, 3])


@pytest.mark.parametrize("n_columns", [1, 2])
def test_binning_selects_channel_by_index_or_name(n_columns):
    rng, is_signal = np.random.default_rng(0), np.arange(4000) < 2000
    outputs = rng.normal(size=(4000, n_columns)) + is_signal[:, None]
    channels = rng.choice(["cr", 'sr"\n'][:n_columns], 4000)
    processes, weights = np.where(is_signal, "s", "b"), np.where(is_signal, 0.02, 0.5)
    simulation = sq.Simulation(processes, weights, factors={"mu": "s"}, channels=channels)
    binning = sq.analysis.optimize_binning(simulation, outputs, interest="mu", n_bins=4)
    command = ["export", str(binning.save("binning.sqz")), "--out", "bins.h"]
    assert main([*command, "--function-name", "get_bin"]) == 0
    last_call = r'NAME("sr\"\n", row)' if n_columns > 1 else "NAME(row)"
    calls = "NAME(0, row)", last_call, "NAME(2, row)", 'NAME("", row)'
    labels = run_header(outputs, "get_bin", calls)[0]
    for column, channel in enumerate(np.unique(channels)[[0, -1]]):
        assert_array_equal(labels[:, column], binning.predict_bins(outputs, [channel] * 4000))
    assert (labels[:, 2:] == -1).all()


def test_invalid_export_writes_no_file(capsys):
    quantizer = sq.Quantizer(np.zeros(1), np.ones((2, 1)), np.zeros(2))
    for name in ("", "1a", "a b", "a\n", "f();int g", "class", "size_t", "_A", "a__b", "π", None):
        with pytest.raises(sq.ContractError, match="function_name must be"):
            quantizer.export_cpp("bins.h", function_name=name)
    with pytest.raises(sq.ContractError, match="not finite"):
        dataclasses.replace(quantizer, offsets=np.array([0, np.nan])).export_cpp("bins.h")
    assert main(["export", str(quantizer.save("rule.sqz")), "--out", "scores.csv"]) == 1
    assert "must end in one of .h" in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["rule.sqz"]
