"""The soft solver's per-bin sums, which are computed in chunks when `n_bins` is large."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from scorequant_jax.solvers.soft.sample import Points


@pytest.mark.parametrize(("n_bins", "n_points"), [(5, 1001), (700, 8192)], ids=["whole", "chunked"])
def test_soft_sums_and_gradient_match_dense_formula(n_bins, n_points, x64):
    rng = np.random.default_rng(0)
    columns, terms = rng.normal(size=(2, n_points)), rng.normal(size=(n_points, 3))
    slopes, cotangent = rng.normal(size=(n_bins, 2)), rng.normal(size=(n_bins, 3))

    def compute_sums(slopes):
        problem = SimpleNamespace(bin_capacity=n_bins)
        return Points(columns, terms).sum_soft(lambda x: jax.nn.softmax(slopes @ x, 0), problem)

    sums, pull_back = jax.vjp(jax.jit(compute_sums), slopes)
    softmax = np.exp(slopes @ columns) / np.exp(slopes @ columns).sum(0)
    pulled = cotangent @ terms.T
    assert_allclose(sums, softmax @ terms, atol=1e-11)
    expected = (softmax * (pulled - (softmax * pulled).sum(0))) @ columns.T
    assert_allclose(pull_back(cotangent)[0], expected, atol=1e-11)
