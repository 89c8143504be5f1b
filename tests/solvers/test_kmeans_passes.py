"""The k-means passes over a table, whose kernels depend on `n_columns`, against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from scorequant_jax._kernels.table import Table
from scorequant_jax._stats.coreset import draw_rows
from scorequant_jax._stats.preparation import fit_whitening
from scorequant_jax.solvers.lloyd.iteration import sum_by_bin


@pytest.mark.parametrize(
    ("n_columns", "n_bins"), [(1, 5), (2, 2), (3, 8), (4, 3), (13, 5), (16, 20), (27, 9), (27, 20)]
)
def test_bin_sums_match_argmax_assignment(n_columns, n_bins):
    assert_bin_sums_match_numpy(n_columns, n_bins, weighted=True)


def test_wide_unweighted_bin_sums_match_argmax_assignment():
    assert_bin_sums_match_numpy(27, 9, weighted=False)


def assert_bin_sums_match_numpy(n_columns, n_bins, weighted):
    rng = np.random.default_rng(n_columns)
    n_rows = 7000  # the second group of blocks extends past the last row
    scores = 5 + rng.normal(size=(n_rows, n_columns)) @ rng.normal(size=(n_columns, n_columns))
    weights = rng.exponential(size=n_rows) * (rng.random(n_rows) < 0.9)
    weights = weights if weighted else np.ones(n_rows)
    slopes, offsets = rng.normal(size=(n_bins, n_columns)), rng.normal(size=n_bins)

    @jax.jit
    def compute_bin_sums(table, affine):
        whitening, _ = fit_whitening(table, tuple(range(n_columns)))
        return whitening, sum_by_bin(table, whitening, affine)

    with jax.enable_x64(True):
        masked_scores = np.where(weights[:, None] > 0, scores, np.nan)
        whitening, result = jax.tree.map(
            np.asarray,
            compute_bin_sums(
                Table.from_arrays(masked_scores, weights if weighted else None), (slopes, offsets)
            ),
        )
    rows = (scores - whitening.origin) * whitening.scale @ whitening.matrix
    membership = (rows @ slopes.T + offsets).argmax(1) == np.arange(n_bins)[:, None]
    expected = (membership * weights / weights.max()) @ np.c_[rows, np.ones(n_rows)]
    assert_allclose(result, expected, atol=1e-8)


@pytest.mark.parametrize("n_rows", [1536, 100])
def test_coreset_that_keeps_all_rows_draws_each_weighted_row_once(n_rows):
    rng = np.random.default_rng(0)
    scores, weights = (
        np.float32(rng.normal(size=(n_rows, 2))),
        rng.choice(np.float32([0, 0, 1, 9]), n_rows),
    )

    @jax.jit
    def draw(table):
        return draw_rows(table, fit_whitening(table, (0, 1))[0], np.uint32(7), n_rows, n_rows)

    table = Table.from_arrays(scores, weights)
    rows, drawn_weights, n_drawn = jax.device_get(draw(table))
    assert_array_equal(rows[:n_drawn], np.flatnonzero(weights))
    assert_array_equal(drawn_weights, np.pad(weights[weights > 0], (0, len(rows) - n_drawn)))
    assert rows.max() < len(table.scores)
