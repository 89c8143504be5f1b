"""Cross-validation of a table with repeated rows."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

import scorequant_jax as sq
from scorequant_jax.selection import rank_configs
from scorequant_jax.selection.bins.folds import CrossValidator

CONFIGS = {"exchange": sq.DExchangeConfig(seed=1)}


def get_folds(scores, **options):
    sample = sq.ScoreSample(scores, **options)
    return CrossValidator(sample, None, 5, 0, None, sq.DOptimality(), ())._fold_indices


@pytest.mark.parametrize("order", ["C", "F"])
def test_copies_share_a_fold(base, dtype, order):
    folds = get_folds(np.tile(base[:100], (4, 1)).astype(dtype, order=order)).reshape(4, 100)
    assert (folds == folds[0]).all()
    assert_array_equal(np.bincount(folds[0]), 20)


def test_rows_with_different_routing_scores_are_distinct(base):
    folds = get_folds(np.tile(base[:100], (4, 1)), routing_scores=base)
    assert_array_equal(folds, get_folds(base))


def test_values_of_discrete_score_occur_in_every_fold(base):
    values = np.arange(400) % 12
    folds = get_folds(base[values])
    assert len(set(zip(values, folds, strict=True))) == 12 * 5


def test_copies_do_not_inflate_retention(base):
    """A quantizer of 40 distinct rows overfits, which only rows that it has not seen can show."""
    sample = sq.ScoreSample(np.tile(base[:40], (10, 1)))
    best = rank_configs(sample, CONFIGS, n_bins=6, n_folds=2).best
    assert best["retention"] < best["train_retention"] - 0.15


def test_version_1_checkpoint_with_split_copies_is_recomputed(tmp_path):
    """Commit 2b17cd2 wrote the file. The scores use no RNG, so they are reproducible."""
    index = np.arange(400)[:, None] % 100
    sample = sq.ScoreSample((index**2 * [[7, 11, 13]] + index) % [[101, 103, 107]] / 32 - 1.5)
    stored_path = Path(__file__).parents[1] / "data" / "repeated_rows_checkpoint_v1.json"
    resumed, fresh = (
        rank_configs(sample, CONFIGS, n_bins=6, n_folds=2, checkpoint=path).leaderboard
        for path in (shutil.copy(stored_path, tmp_path), None)
    )
    assert_frame_equal(resumed, fresh)
