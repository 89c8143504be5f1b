"""A seeded property test of the CSV reader on tables that pandas writes."""

import csv
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scorequant_jax as sq
from scorequant_jax.cli.readers.samples import SampleReader
from scorequant_jax.sources.files.tables import TableFiles

TEXTS = ["x", "two words", "a,b", "a;b|c", 'say "x"', '"', "two\nlines", " x", "", "NA", "μ", "7"]


def generate_case(seed):
    """Return a table, the names of its score columns, and the options of `to_csv`."""
    rng = np.random.default_rng(seed)
    n_rows, names = rng.choice([1, 2, 5, 30, 250]), list("abc")[: rng.integers(1, 4)]
    values = (10 * rng.normal(size=(n_rows, len(names)))).round(rng.choice([0, 1, 5]))
    values[rng.random(values.shape) < rng.choice([0, 0, 0, 0.1])] = np.nan
    frame = pd.DataFrame(values, columns=names)
    if rng.random() < 0.5:
        frame.insert(rng.integers(len(names) + 1), "note", rng.choice(rng.choice(TEXTS, 3), n_rows))
    frame = frame[rng.random(n_rows) >= rng.choice([0, 0.2])].reindex(frame.index)
    options = {
        "sep": str(rng.choice([",", ";", "\t", "|", " "])),
        "decimal": str(rng.choice([".", ".", ","])),
        "header": rng.random() < 0.8,
        "index": rng.random() < 0.3,
        "na_rep": str(rng.choice(["", "", "", "NA", "nan"])),
        "quoting": int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        "lineterminator": str(rng.choice(["\n", "\r\n"])),
    }
    return frame, names, options


def check_round_trip(path, seed):
    """Return whether the table of `seed` is read back. Otherwise the error must name a line."""
    expected, names, options = generate_case(seed)
    if expected[names].isna().all().any():
        return False  # a column without any number is not a score column
    expected.to_csv(path, **options)
    indices = [str(options["index"] + list(expected).index(name)) for name in names]
    try:
        columns = names if options["header"] else indices
        sample, row_mask = SampleReader(TableFiles(path), columns, None).load_sample()
    except sq.ContractError as error:
        assert re.search(r"lines? \d+", str(error)), (seed, error)
        return False
    assert_array_equal(row_mask, expected[names].notna().any(axis=1), f"{seed=}", strict=True)
    assert_allclose(sample.scores, expected[names][row_mask], rtol=1e-14, err_msg=f"{seed=}")
    return True


@pytest.mark.parametrize(("block_length", "n_seeds"), [(2**23, 500), (300, 150)])
def test_table_is_read_back_or_rejected_with_line_number(
    tmp_path, monkeypatch, block_length, n_seeds
):
    monkeypatch.setattr("scorequant_jax.sources.files.csv_reader._BLOCK_LENGTH", block_length)
    n_read = sum(check_round_trip(tmp_path / "table.csv", seed) for seed in range(n_seeds))
    assert n_read > n_seeds / 2
