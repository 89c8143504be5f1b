"""Tests of the `fit`, `predict` and `report` commands."""

import json
import os
import subprocess
import sys

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import scorequant_jax as sq
from scorequant_jax.cli.main import main

NAMES = ["mass", "width", "rate"]
FIT_COMMAND = "fit scores.csv --bins 6 --out bins.sqz"


@pytest.fixture
def frame(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(base.round(5), columns=NAMES)
    frame.to_csv("scores.csv", index=False)
    return frame


@pytest.fixture
def run_cli(frame, capsys):
    def run_cli(command):
        """Return the parsed JSON output of `command`, or its one-line error message."""
        try:
            code = main([*command.split(), "--json"])
        except SystemExit as system_exit:
            code = system_exit.code
        out, err = capsys.readouterr()
        assert err.count("\n") == bool(code) == (not out)
        return err if code else json.loads(out)

    return run_cli


@pytest.mark.parametrize(
    ("options", "criterion", "config"),
    [
        ("", None, None),
        ("--solver lloyd --seed 3", None, sq.MahalanobisLloydConfig(seed=3)),
        ("--solver kmeans", sq.NormalizedTrace(), None),
        ("--solver soft", None, sq.SoftVoronoiConfig()),
        ("--criterion A", sq.AOptimality(), None),
        ("--criterion e", sq.EOptimality(), None),
        ("--interest WIDTH", sq.ProfiledDOptimality((1,)), None),
        ("--prior rate=0.1", sq.DOptimality(prior={"rate": 0.1}), None),
        ("--solver scalar --columns width", None, sq.ScalarDPConfig()),
    ],
)
def test_fit_predict_and_report_match_library(run_cli, frame, options, criterion, config):
    scores = frame[["width"]] if "--columns" in options else frame
    expected = sq.fit_quantizer(
        sq.ScoreSample(scores), n_bins=6, criterion=criterion, config=config
    )
    fitted = run_cli(f"{FIT_COMMAND} {options}")
    assert fitted["objective"] == pytest.approx(expected.objective)
    assert run_cli("predict bins.sqz scores.csv")["labels"] == expected.labels.tolist()
    assert run_cli("report bins.sqz scores.csv")["objective"] == pytest.approx(expected.objective)


WRITERS = {
    "t.tsv": lambda f, path: f.to_csv(path, sep="\t"),
    "t.CSV": lambda f, path: f.rename(columns=str.upper).to_csv(path, sep=";", decimal=","),
    "t.parquet": lambda f, path: f.to_parquet(path),
    "columns.npz": lambda f, path: np.savez(path, **f),
    "matrix.npz": lambda f, path: np.savez(
        path, scores=f[NAMES], weight=f["weight"], parameters=NAMES, x=f[NAMES], theta=[1, 2, 3]
    ),
    "index.parquet": lambda f, path: f.set_index("weight").to_parquet(path),
    "column_vector.npz": lambda f, path: np.savez(
        path, x=f[NAMES], weight=f[["weight"]], terms=NAMES
    ),
    "fields.npy": lambda f, path: np.save(path, f.to_records(index=False)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_file_format_does_not_change_result(run_cli, frame, name):
    weighted = frame.assign(weight=np.arange(400) % 3 / 2)
    WRITERS[name](weighted, name)
    assert "looks like weights" in run_cli(f"fit {name} --bins 6 --out bins.sqz")
    fitted = run_cli(f"fit {name} --bins 6 --out bins.sqz --weights weight")
    expected = sq.fit_quantizer(sq.ScoreSample(frame, weighted["weight"]), n_bins=6)
    assert fitted["objective"] == pytest.approx(expected.objective)
    assert run_cli(f"predict bins.sqz {name}")["labels"] == expected.labels.tolist()
    assert "looks like weights" in run_cli(f"report bins.sqz {name}")


def test_columns_match_by_name_then_by_position(run_cli, frame, capsys):
    run_cli(FIT_COMMAND)
    labels = run_cli("predict bins.sqz scores.csv")["labels"]
    frame.assign(event=range(400), remark="x").iloc[:, ::-1].to_csv("mixed.csv")
    frame.set_axis(["a", "b", "c"], axis=1)[["c", "a", "b"]].to_csv("renamed.csv", index=False)
    np.save("unnamed.npy", frame.to_numpy().astype(">f8"))
    for table in ("mixed.csv", "unnamed.npy", "renamed.csv --columns a,b,c"):
        assert run_cli(f"predict bins.sqz {table}")["labels"] == labels
    assert run_cli("predict bins.sqz mixed.csv --columns rate,mass,width")["labels"] == labels
    assert "renamed.csv: there is no column 'mass'" in run_cli("predict bins.sqz renamed.csv")
    assert "'width' at index 0" in run_cli("predict bins.sqz mixed.csv --columns width,mass,event")
    np.save("narrow.npy", frame.to_numpy()[:, :2])
    assert "2 score columns for the 3" in run_cli("predict bins.sqz narrow.npy")

    run_cli("fit unnamed.npy --bins 6 --out unnamed.sqz")
    assert sq.Quantizer.load("unnamed.sqz").parameter_names is None
    assert main(["predict", "unnamed.sqz", "scores.csv"]) == 0
    assert capsys.readouterr().out.split() == ["label", *map(str, labels)]
    run_cli("predict unnamed.sqz scores.csv --out labels.csv")
    assert_array_equal(pd.read_csv("labels.csv")["label"], labels)


def test_column_names_take_precedence_and_indices_are_not_stored(run_cli, frame, base):
    run_cli(FIT_COMMAND)
    labels, scores = run_cli("predict bins.sqz scores.csv")["labels"], frame.to_numpy()
    np.savez("both.npz", x=scores[:, ::-1], **frame)
    assert run_cli("predict bins.sqz both.npz")["labels"] == labels
    np.savez("short.npz", scores=scores, weights=np.ones(399))
    assert "shape (399,) for 400 rows" in run_cli("report bins.sqz short.npz")

    pd.DataFrame(scores).to_csv("numbered.csv", index=False)
    pd.DataFrame(scores)[[2, 0, 1]].to_csv("shuffled.csv", index=False)
    run_cli("fit numbered.csv --bins 6 --out numbered.sqz")
    assert run_cli("predict numbered.sqz shuffled.csv")["labels"] == labels

    np.save("unnamed.npy", scores)
    np.save("wider.npy", np.c_[base[::-1, 0], scores])
    fitted = run_cli(
        "fit wider.npy --bins 6 --columns 1,2,3 --out wider.sqz --validation wider.npy"
    )
    assert fitted["validation"]["objective"] == pytest.approx(fitted["objective"])
    assert run_cli("predict wider.sqz unnamed.npy")["labels"] == labels
    assert "with --columns" in run_cli("predict wider.sqz wider.npy")
    fitted = run_cli(f"{FIT_COMMAND} --columns mass,width,rate --validation unnamed.npy")
    assert fitted["validation"]["objective"] == pytest.approx(fitted["objective"])


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("EventNumber", np.arange(400) // 2 * 7, "an ID"),
        ("serial", np.arange(400) * 7919 % 10007, "an ID"),
        ("sampleId", np.arange(400) % 2, "an ID"),
        ("file", np.arange(400) % 200, "an ID"),
        ("weight_nominal", np.linspace(-0.2, 1, 400), "weights"),
        ("totalWgt", np.ones(400), "weights"),
    ],
)
def test_id_and_weight_columns_are_rejected_as_scores(run_cli, frame, name, values, message):
    frame.assign(**{name: values}).to_csv("scores.csv", index=False)
    assert f"{name!r} looks like {message}" in run_cli(FIT_COMMAND)


def test_signed_column_with_weight_in_name_is_accepted_as_score(run_cli, frame):
    frame.rename(columns={"rate": "body_weight"}).to_csv("scores.csv", index=False)
    assert run_cli(FIT_COMMAND)["parameter_names"][2] == "body_weight"


def test_validation_matches_oracle_and_plots_are_written(run_cli, frame, tmp_path):
    (-frame[NAMES[::-1]]).to_csv("held_out.csv", index=False)
    fitted = run_cli(f"{FIT_COMMAND} --validation held_out.csv --plot summary.png")
    labels = run_cli("predict bins.sqz held_out.csv")["labels"]
    retention = fitted["validation"]["geometric_mean_retention"]
    assert retention == pytest.approx(oracle.retention(-frame, labels))
    assert (tmp_path / "summary.png").read_bytes().startswith(b"\x89PNG")
    run_cli("partition scores.csv --bins 6 --solver lloyd --plot summary.svg")
    assert "Optimization" in (tmp_path / "summary.svg").read_text()


def test_routed_fit_satisfies_constraints(run_cli, frame):
    frame.assign(output=np.tanh(frame["mass"])).to_csv("scores.csv", index=False)
    fitted = run_cli(
        f"{FIT_COMMAND} --routing output --interest mass --mc-uncertainty --min-weight 60"
    )
    assert fitted["parameter_names"] == NAMES and min(fitted["bin_weights"]) >= 60
    assert run_cli("report bins.sqz scores.csv")["objective"] == pytest.approx(fitted["objective"])
    labels = np.array(run_cli("predict bins.sqz scores.csv")["labels"])
    assert (np.diff(labels[np.argsort(frame["mass"])]) >= 0).all()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit scores.csv --bins 6", "required: --out"),
        ("fit absent.csv --bins 6 --out bins.sqz", "absent.csv: No such file"),
        ("fit scores.csv --bins 6 --out scores.csv", "would overwrite the input"),
        (f"{FIT_COMMAND} --validation bins.sqz", "would overwrite the input"),
        (f"{FIT_COMMAND} --plot bins.sqz", "would overwrite --out"),
        ("fit scores.csv --bins 6 --out labels.csv", "fit writes a quantizer"),
        (f"{FIT_COMMAND} --solver scalar", "Use --solver exchange"),
        (f"{FIT_COMMAND} --plot summary.txt", "must end in"),
        (f"{FIT_COMMAND} --solver kmeans --criterion d", "does not support"),
        (f"{FIT_COMMAND} --solver exchange --interest mass", "implements only"),
        (f"{FIT_COMMAND} --criterion a --interest mass", "must be used together"),
        (f"{FIT_COMMAND} --prior mass", "not a list such as"),
        (f"{FIT_COMMAND} --columns mass,mass", "repeated"),
        (f"{FIT_COMMAND} --columns mass,rate --weights rate", "both a score and the weights"),
        ("predict bins.sqz scores.csv --out bins.sqz", "would overwrite the input"),
        ("report scores.csv bins.sqz", "the quantizer file scores.csv cannot be loaded"),
    ],
)
def test_invalid_command_prints_one_line_and_writes_no_file(run_cli, tmp_path, command, message):
    assert message in run_cli(command)
    assert [path.name for path in tmp_path.iterdir()] == ["scores.csv"]


def test_help_does_not_import_jax_numpy_or_pandas():
    command = [sys.executable, "-X", "importtime", "-m", "scorequant_jax", "fit", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in process.stderr.splitlines()}
    assert "--bins" in process.stdout and "argparse" in imported
    assert imported.isdisjoint({"jax", "numpy", "pandas"})


def test_second_run_loads_all_programs_from_compilation_cache(frame, tmp_path):
    environment = {name: value for name, value in os.environ.items() if "JAX_COMP" not in name}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    command = [sys.executable, "-m", "scorequant_jax", *FIT_COMMAND.split(), "--solver", "kmeans"]
    first, second = (
        subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
        for _ in range(2)
    )
    assert "Compiling jit(_advance)" in first
    assert "Compiling" not in second and "Finished tracing" not in second


def test_output_labels_stay_aligned_with_empty_rows(run_cli, frame):
    run_cli(FIT_COMMAND)
    frame.reindex([*range(10), -1, *range(10, 400)]).to_csv("gap.csv", index=False)
    for command in ("predict bins.sqz {}", "partition {} --bins 6"):
        run_cli(command.format("scores.csv") + " --out expected.npy")
        run_cli(command.format("gap.csv") + " --out actual.npy")
        assert_array_equal(np.load("actual.npy"), np.insert(np.load("expected.npy"), 10, -1))
