"""Tests of the `search` command on each file format."""

import json
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs
from sklearn.random_projection import GaussianRandomProjection

from scorequant_jax.cli.main import main
from scorequant_jax.selection import ClusteringSearchResult, search_clusterings

POINTS, CLASSES = make_blobs(300, 5, centers=4, cluster_std=2, random_state=3)
POINTS, CLASS_NAMES = POINTS.round(4), np.array(["ant", "bee", "cat", "dog"])[CLASSES]
FRAME = pd.DataFrame(POINTS, columns=list("abcde")).assign(Kind=CLASS_NAMES)
FAST_OPTIONS = ["--sizes", "8,20", "--subsamples", "2"]


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("m.npy", POINTS)
    np.save("kinds.npy", CLASS_NAMES)
    np.savez("m.npz", embeddings=POINTS, kind=CLASSES, kind_names=CLASS_NAMES[:4])
    FRAME.to_csv("m.csv")
    FRAME.to_csv("m.txt", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    FRAME.to_parquet("m.parquet")
    FRAME["Kind"].to_csv("kinds.csv", index=False)
    pd.DataFrame({"id": range(300), "vector": list(POINTS), "kind": CLASSES}).to_parquet("m.pq")


@pytest.mark.parametrize(
    ("table", "labels"),
    [("m.npy", "kinds.npy"), ("m.npy", "kinds.csv")]
    + [(f"m.{suffix}", "kind") for suffix in ("npz", "csv", "txt", "parquet", "pq")],
)
def test_search_matches_library_for_each_file_format(capsys, table, labels):
    assert (
        main(["search", table, "--labels", labels, "--json", "--out", "out.csv", *FAST_OPTIONS])
        == 0
    )
    expected = search_clusterings(
        {"m": POINTS}, labels=CLASSES, min_cluster_sizes=[8, 20], n_subsamples=2
    )
    assert json.loads(capsys.readouterr().out)["best"] == pytest.approx(
        expected.best | {"error": None}
    )
    assert pd.read_csv("out.csv")["label"].tolist() == expected.labels.tolist()


@pytest.mark.parametrize("missing", ['""', "NA"])
def test_missing_labels_are_skipped_and_rows_stay_aligned(capsys, missing):
    names = [name if row % 3 == 0 else missing for row, name in enumerate(CLASS_NAMES)]
    Path("partial.csv").write_text("\n".join(["kind", *names, "", ""]))
    np.savez("int32.npz", points=POINTS, kind=CLASSES.astype("i4"))
    partial_classes = np.where(np.arange(300) % 3, np.nan, CLASSES)
    for arguments, labels in [
        ("m.npy --labels partial.csv", partial_classes),
        ("m.npz int32.npz --labels kind", CLASSES),
    ]:
        assert main(["search", *arguments.split(), "--json", *FAST_OPTIONS]) == 0
        expected = search_clusterings(
            {"m": POINTS}, labels=labels, min_cluster_sizes=[8, 20], n_subsamples=2
        )
        assert json.loads(capsys.readouterr().out)["best"]["ari"] == expected.best["ari"]


def test_multi_file_search_plots_and_resumes_from_checkpoint(capsys):
    np.savez("two.npz", small=POINTS[:, :2], large=POINTS)
    command = shlex.split("search m.npy two.npz --dimensions 2,5 --plot p.png --checkpoint c.json")
    command += FAST_OPTIONS
    assert main(command) == main(command) == 0
    first, second = capsys.readouterr().out.split("Best: ")[1:]
    assert first == second
    assert all(name in first for name in ("'m'", "'two/small'", "'two/large'"))
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.csv", "m.csv: line 2, column 'Kind' holds"),
        ("m.parquet", "m.parquet: row 0, column 'Kind' holds"),
        ("m.npy --labels color", "not a column, an array or a file"),
        ("m.npy --labels blank.csv", "a blank line"),
        ("m.npy --labels m.csv", "one column"),
        ("m.csv shuffled.csv --labels kind", "differs from an earlier file's"),
        ("kinds.npy", "no numeric array"),
        ("objects.npy", "Python objects"),
        ("truncated.npz", "truncated.npz: not a valid NumPy file"),
        ("truncated.parquet", "truncated.parquet: not a valid Parquet file"),
        ("m.npy --out m.npy", "overwrite the input"),
        ("m.npy --labels kinds.csv --out kinds.csv", "overwrite the input"),
        ("m.npy --out a --checkpoint a", "overwrite --out"),
        ("m.npy --plot p.txt", ".png"),
        ("absent.npy", "absent.npy"),
        ("m.npy --save m.npy", "overwrite the input"),
        ("m.npy --reducer pca", "requires --dimensions"),
        ("m.npy --reducer tsne --dimensions 2", "pca, umap or both"),
    ],
)
def test_invalid_input_prints_one_line_error_with_cause(capsys, arguments, message):
    np.save("objects.npy", POINTS.astype(object))
    Path("blank.csv").write_text("\n".join(["kind", *CLASS_NAMES[:-1], "", ""]))
    FRAME[::-1].to_csv("shuffled.csv")
    for suffix in ("npz", "parquet"):
        Path(f"truncated.{suffix}").write_bytes(Path(f"m.{suffix}").read_bytes()[:-40])
    assert main(["search", *arguments.split(), *FAST_OPTIONS]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_output_labels_stay_aligned_with_empty_rows():
    FRAME.reindex([*range(10), -1, *range(10, 300)]).to_csv("gap.csv", index=False)
    assert main(["search", "gap.csv", "--labels", "kind", "--out", "out.npy", *FAST_OPTIONS]) == 0
    expected = search_clusterings(
        {"m": POINTS}, labels=CLASSES, min_cluster_sizes=[8, 20], n_subsamples=2
    )
    assert np.load("out.npy").tolist() == np.insert(expected.labels, 10, -1).tolist()


def test_reducers_are_compared_and_saved_result_matches_library(capsys, monkeypatch):
    module = SimpleNamespace(UMAP=lambda **_: GaussianRandomProjection())
    monkeypatch.setitem(sys.modules, "umap", module)
    command = "search m.npy --reducer pca,UMAP --dimensions 2 --size-selection plateau --save r.zip"
    assert main([*command.split(), *FAST_OPTIONS]) == 0
    expected = search_clusterings(
        {"m": POINTS},
        reducer={"pca": None, "umap": GaussianRandomProjection()},
        dimensions=[2],
        size_selection="plateau",
        min_cluster_sizes=[8, 20],
        n_subsamples=2,
    )
    assert capsys.readouterr().out.strip() == repr(expected)
    assert ClusteringSearchResult.load("r.zip").labels.tolist() == expected.labels.tolist()


def test_missing_umap_names_extra_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "umap", None)
    assert main(["search", "m.npy", "--reducer", "umap", "--dimensions", "2"]) == 1
    assert "scorequant-jax[umap]" in capsys.readouterr().err
