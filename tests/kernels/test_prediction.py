"""Prediction for any memory alignment and layout of the rows, against NumPy's `argmax`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import scorequant_jax as sq
from scorequant_jax._kernels import cpu


def make_tied_case(n_columns, n_bins, dtype):
    """Return a quantizer, rows and expected labels. Integers make sums exact and ties common."""
    rng = np.random.default_rng(0)
    rows, slopes = (rng.integers(-3, 4, (n, n_columns)) for n in (9_001, n_bins))
    offsets = -(slopes**2).sum(1) // 4
    quantizer = sq.Quantizer(*(array.astype(dtype) for array in (rows[0], slopes, offsets)))
    return quantizer, rows.astype(dtype), ((rows - rows[0]) @ slopes.T + offsets).argmax(1)


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    monkeypatch.setattr(cpu, "_CHUNK_ENTRIES", 1024)


@pytest.mark.parametrize(("n_columns", "n_bins"), [(1, 3), (3, 37), (25, 5)])
def test_prediction_accepts_any_alignment_and_strides(n_columns, n_bins, dtype):
    quantizer, rows, expected = make_tied_case(n_columns, n_bins, dtype)
    for shift in range(16):
        shifted = np.concatenate([np.full(shift, np.nan, dtype), rows.ravel()])[shift:]
        shifted.flags.writeable = False
        assert_array_equal(quantizer.predict_scores(shifted.reshape(rows.shape)), expected)
    assert_array_equal(quantizer.predict_scores(np.asfortranarray(rows)), expected)
    assert_array_equal(quantizer.predict_scores(rows[::-2]), expected[::-2])


@pytest.mark.parametrize(("n_columns", "n_bins"), [(3, 37), (25, 5)])
def test_only_non_finite_rows_get_negative_labels(n_columns, n_bins, dtype):
    quantizer, rows, expected = make_tied_case(n_columns, n_bins, dtype)
    rows[[5, 4000, 9000], [0, 1, 2]], rows[6] = [np.nan, np.inf, -np.inf], np.finfo(dtype).max
    labels = quantizer._predict_labels(rows)
    assert np.flatnonzero(labels < 0).tolist() == [5, 4000, 9000]
    assert_array_equal(labels[7:4000], expected[7:4000])


def test_labels_stay_on_input_device():
    quantizer, rows, expected = make_tied_case(3, 37, np.float32)
    device = jax.devices()[-1]
    labels = quantizer.predict_scores(jax.device_put(rows, device))
    assert labels.devices() == {device}
    assert_array_equal(labels, expected)
