"""The programs in the manual run, and so do those of the released manual."""

import re
import shlex
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs

from scorequant_jax.cli.main import main

ROOT = Path(__file__).resolve().parents[2]
STUDY_PAGE = ROOT / "docs" / "study.md"  # needs external data, so it has its own test
CURRENT_PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED_PAGES = sorted((ROOT / "tests" / "released" / "programs").glob("*.txt"))


def read_code(paths, language):
    """Concatenate the fenced blocks of `language` in the files `paths`."""
    text = "\n".join(path.read_text("utf-8") for path in paths)
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


def read_tables(path):
    """Return the Markdown tables of the file `path` as DataFrames of strings."""
    tables = []
    for text in re.findall(r"(?:^\|.*\n)+", path.read_text("utf-8"), re.MULTILINE):
        header, _, *rows = (line.strip("| ").split(" | ") for line in text.splitlines())
        tables.append(pd.DataFrame(rows, columns=header).set_index(header[0]))
    return tables


def merge_programs(current, released):
    """Return the current programs, and each released one that no current program starts with."""
    programs = {name: code for name, code in current.items() if code}
    programs |= {
        f"released-{name}": code
        for name, code in released.items()
        if not any(program.startswith(code) for program in current.values())
    }
    return [pytest.param(code, id=name) for name, code in programs.items()]


PYTHON_PROGRAMS = merge_programs(
    {page.stem: read_code([page], "python") for page in CURRENT_PAGES if page != STUDY_PAGE},
    {page.stem: read_code([page], "python") for page in RELEASED_PAGES},
)
# The commands of all pages form one script, because they share input and output files.
COMMAND_SCRIPTS = merge_programs(
    {"commands": read_code(CURRENT_PAGES, "console")},
    {"commands": read_code(RELEASED_PAGES, "console")},
)


def test_released_programs_are_present():
    assert len(RELEASED_PAGES) == 14


@pytest.mark.parametrize("program", PYTHON_PROGRAMS)
def test_python_program_runs(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"):  # optax requires it
        exec(program, {"__name__": __name__})


def test_study_computes_its_tables(shared, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    with np.load(shared / "data" / "cms_zmumu.npz") as data:
        events = pd.DataFrame(data["observations"], columns=data["observation_names"])
    events.to_csv("Zmumu_Run2011A_masses.csv", index=False)
    # The program enables float64 globally.
    request.addfinalizer(partial(jax.config.update, "jax_enable_x64", jax.config.jax_enable_x64))
    variables = {"__name__": __name__}
    exec(read_code([STUDY_PAGE], "python"), variables)

    for quoted, name in zip(read_tables(STUDY_PAGE), ["comparison", "fits"], strict=True):
        computed = variables[name]
        assert list(quoted.index) == list(computed.index)
        assert list(quoted.columns) == list(computed.columns)
        for (row, column), text in quoted.stack().items():
            decimal_count = len(text.partition(".")[2])
            assert f"{computed.loc[row, column]:.{decimal_count}f}" == text, (row, column)


@pytest.mark.parametrize("script", COMMAND_SCRIPTS)
def test_commands_exit_with_zero(script, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(base, columns=["mass", "width", "rate"]).to_csv("scores.csv", index=False)
    points, classes = make_blobs(300, 5, random_state=0)
    np.savez("small.npz", embeddings=points[:, :2], topic=classes)
    np.save("large.npy", points)
    pd.DataFrame(-base, columns=["mass", "width", "rate"]).to_csv("held_out.csv", index=False)
    commands = [line for line in script.splitlines() if line]
    exit_codes = {command: main(shlex.split(command)[1:]) for command in commands}
    assert exit_codes == dict.fromkeys(commands, 0)
    assert len(pd.read_csv("labels.csv")) == len(base)
