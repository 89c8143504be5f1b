"""A run whose checkpoint cannot be written still finishes."""

import errno
import os
import re

import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

import scorequant_jax as sq
from scorequant_jax.solvers import checkpoint


@pytest.fixture
def run_on_full_disk(tmp_path, monkeypatch):
    """A function that returns `function(path)`, and checks for one warning that names `path`."""
    path, replace = tmp_path / "checkpoint", os.replace

    def replace_or_fail(source, destination):
        if destination == path:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_or_fail)
    monkeypatch.setattr(checkpoint, "_MIN_INTERVAL_SECONDS", 0)

    def run(function):
        with pytest.warns(
            sq.ScoreQuantWarning, match=f"{re.escape(str(path))}.*No space"
        ) as caught:
            result = function(path)
        assert sum(warning.category is sq.ScoreQuantWarning for warning in caught) == 1
        assert list(tmp_path.iterdir()) == []
        return result

    return run


def test_fit_finishes_with_warning(base, run_on_full_disk):
    def fit(path):
        return sq.optimize_partition(base, n_bins=6, checkpoint=path).labels

    assert_array_equal(run_on_full_disk(fit), fit(None))


def test_search_finishes_with_warning(base, run_on_full_disk):
    def search(path):
        options = {"n_bins": 6, "n_folds": 2, "checkpoint": path}
        configs = {"exchange": sq.DExchangeConfig()}
        return sq.selection.rank_configs(sq.ScoreSample(base), configs, **options).leaderboard

    assert_frame_equal(run_on_full_disk(search), search(None))
