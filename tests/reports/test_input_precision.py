"""The tolerance on responsibilities, and information beyond the range of float32."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose

import scorequant_jax as sq

LABELS = np.arange(400) % 6
NORMALIZED_FUNCTIONS = [sq.information_report, sq.nn.information_loss]


@pytest.mark.parametrize("function", NORMALIZED_FUNCTIONS)
@pytest.mark.parametrize("row", [[1.019, 0], [0.5, 0.499], [1.019, -0.019]])
def test_inexact_responsibilities_are_rejected(base, dtype, function, row):
    responsibilities = np.eye(6, dtype=dtype)[LABELS]
    responsibilities[7] = [*row, 0, 0, 0, 0]
    with pytest.raises(sq.ContractError, match="row 7 of responsibilities"):
        function(base.astype(dtype), responsibilities)


def test_moments_reject_negative_responsibility(base):
    with pytest.raises(sq.ContractError, match="row 0 of responsibilities"):
        sq.cell_moments(base, np.eye(6)[LABELS] - 0.019)


@pytest.mark.parametrize("softmax_dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_softmax_is_accepted_in_its_own_dtype(base, softmax_dtype):
    logits = 3 * base @ np.random.default_rng(1).normal(size=(3, 6))
    responsibilities = jax.nn.softmax(jnp.asarray(logits, softmax_dtype))
    exact = np.asarray(responsibilities).astype(np.float64)
    expected = (exact.T @ base).T / exact.sum(0) @ (exact.T @ base)
    assert_allclose(sq.information_report(base, responsibilities).fisher_binned, expected)
    assert_allclose(sq.binned_fisher_information(base, responsibilities), expected)
    loss = sq.nn.information_loss(base, responsibilities)
    assert_allclose(-loss, np.linalg.slogdet(expected)[1])


@pytest.mark.parametrize("scales", [[1e20, 1, 1e18], [1e30, 1e37, 1e-10]])
@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_float32_matrices_do_not_overflow(base, scales, as_array):
    scores, labels = as_array((base * scales).astype("f4")), (base > 0) @ [1, 2, 4]
    full, binned = base.T @ base, oracle.binned(base, labels)
    report = sq.information_report(scores, labels, criterion=sq.ProfiledDOptimality([0]))
    for actual, expected in [
        (report.fisher_unbinned, full),
        (report.fisher_binned, binned),
        (sq.fisher_information(scores), full),
        (sq.binned_fisher_information(scores, labels), binned),
        (sq.cell_moments(scores, labels).information, binned),
    ]:
        assert_allclose(actual / np.outer(scales, scales), expected, atol=1e-3)
    profiled = scales[0] ** 2 / np.linalg.inv(binned)[0, 0]
    assert_allclose(report.profiled.schur_binned, [[profiled]], rtol=1e-4)


def test_float32_fit_reports_finite_matrices(base):
    result = sq.optimize_partition((1e20 * base).astype("f4"), n_bins=6)
    expected = oracle.binned(base, result.labels)
    assert_allclose(result.train_report.fisher_binned / 1e40, expected, atol=1e-3)
