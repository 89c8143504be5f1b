"""Each CPU operation agrees with its whole-array reference form, and both agree with NumPy.

Inputs are small integers, so that sums are exact in any order and ties are common. Shapes are fixed
per test, so that the examples share a compilation.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.backend import Backend, Scaling, get_gain_floor
from scorequant_jax._kernels.cpu import CPU_BLOCK_ROWS as N_ROWS, CpuBackend
from scorequant_jax._kernels.layout import Layout
from scorequant_jax._kernels.padding import round_up_bins
from scorequant_jax._kernels.table import Table

BACKENDS = Backend(N_ROWS), CpuBackend()
DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def for_random_inputs(test):
    generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
    return settings(max_examples=8)(given(rng=generators)(test))


@functools.cache
def jit_operation(operation, backend, **static):
    method = getattr(backend, operation) if isinstance(operation, str) else None
    return jax.jit(functools.partial(method or functools.partial(operation, backend), **static))


def run_on_backends(operation, *arrays, **static):
    """Return the results of a method's name, or of a function of a backend, on each backend."""
    with jax.enable_x64(True):
        return [
            jax.device_get(jit_operation(operation, backend, **static)(*arrays))
            for backend in BACKENDS
        ]


def assert_backends_equal(expected, operation, *arrays, **static):
    for result in run_on_backends(operation, *arrays, **static):
        jax.tree.map(assert_array_equal, result, expected)


def draw_integers(rng, *shape, dtype=np.float32):
    return rng.integers(-3, 4, shape).astype(dtype)


def sum_by_label(rows, labels, n_bins):
    return (labels[None] == np.arange(n_bins)[:, None]) @ rows


def test_every_cpu_override_has_a_reference_form():
    overrides = {name for name in vars(CpuBackend) if not name.startswith("_")}
    assert overrides - {"block_size"} <= set(dir(Backend))


@given(n_rows=st.integers(1, 10**9))
def test_capacity_holds_rows_in_whole_blocks(n_rows):
    for backend in (Backend(2**18), CpuBackend()):
        capacity = backend.get_capacity(n_rows)
        assert n_rows <= capacity <= max(2 * n_rows, 3584)
        assert capacity % min(backend.block_size, capacity) == capacity % 512 == 0


@DTYPES
@for_random_inputs
def test_argmax_finds_maximum(dtype, rng):
    values = (1 + rng.permutation(1000)).astype(dtype) * 10.0 ** int(rng.integers(-20, 20))
    assert_backends_equal(values.argmax(), "argmax", values)


@DTYPES
@for_random_inputs
def test_sort_orders_keys_and_permutes_values(dtype, rng):
    keys = rng.permutation(np.r_[rng.standard_cauchy(97), np.inf, -np.inf, 0]).astype(dtype)
    assert_backends_equal((np.sort(keys), -np.sort(keys)), "sort", keys, -keys)


@pytest.mark.parametrize("length", [1, 32, 33, 1000])
@for_random_inputs
def test_cumsum_matches_numpy(length, rng):
    values = draw_integers(rng, length, dtype=np.int32)
    assert_array_equal(jax.jit(blocks.cumsum)(values), np.cumsum(values))


@for_random_inputs
def test_rows_reduce_by_name(rng):
    floats, integers = draw_integers(rng, 2, 3, 40), draw_integers(rng, 3, 40, dtype=np.int32)
    expected = [floats[0].min(1), floats[1].max(1), integers.sum(1), integers.min(1)]
    arrays = [*floats, integers, integers]
    assert_backends_equal(expected, "reduce_rows", arrays, names=("min", "max", "sum", "min"))


@for_random_inputs
def test_max_plus_product_matches_dense_maximum(rng):
    vector, matrix = draw_integers(rng, 21), draw_integers(rng, 21, 30)
    matrix[np.tri(21, 30, dtype=bool)] = -np.inf
    assert_backends_equal((vector[:, None] + matrix).max(0), "max_plus_product", vector, matrix)


@for_random_inputs
def test_sum_with_squares_reduces_each_column(rng):
    columns = draw_integers(rng, 2, N_ROWS)
    expected = np.c_[columns.sum(1), (columns**2).sum(1)]
    assert_backends_equal(expected, "sum_with_squares", columns)


@pytest.mark.parametrize("n_columns", [1, 8, 9])
@for_random_inputs
def test_projection_clears_unweighted_outliers(n_columns, rng):
    rows, weights = draw_integers(rng, N_ROWS, n_columns), draw_integers(rng, N_ROWS)
    origin, scale = draw_integers(rng, 2, n_columns)
    matrix = draw_integers(rng, n_columns, n_columns + 1)
    expected = ((rows - origin) * scale @ matrix).T
    rows[:2], weights[:2], expected[:, :2] = [[np.nan], [1e30]], 0, 0
    scaling = Scaling(origin, scale, np.float32(1))
    assert_backends_equal(expected, "project_rows", rows, weights, scaling, matrix)


@pytest.mark.parametrize(("n_columns", "n_segments"), [(3, 2), (3, 7), (5, 600), (20, 3)])
@for_random_inputs
def test_segment_sum_skips_out_of_range_labels(n_columns, n_segments, rng):
    rows = draw_integers(rng, N_ROWS, n_columns)
    labels = rng.integers(-1, rng.integers(1, n_segments + 2), N_ROWS, np.int32)
    expected = sum_by_label(rows, labels, n_segments)
    rows[(labels < 0) | (labels >= n_segments)] = np.nan
    assert_backends_equal(expected, "segment_sum", rows, labels, n_segments=n_segments)
    sums = draw_integers(rng, n_segments, n_columns)
    assert_backends_equal(sums + expected, "segment_add", sums, rows, labels)


@pytest.mark.parametrize(("n_columns", "n_bins"), [(2, 3), (4, 16), (16, 300)])
@for_random_inputs
def test_moments_match_dense_sums(n_columns, n_bins, rng):
    rows, weights = draw_integers(rng, N_ROWS, n_columns), draw_integers(rng, N_ROWS)
    labels = rng.integers(0, n_bins, N_ROWS, np.int32)
    terms = np.c_[weights[:, None] * rows, weights, weights**2, weights != 0]
    expected = sum_by_label(terms, labels, n_bins)
    assert_backends_equal(expected, "sum_moments", rows, weights, labels, n_bins=n_bins)


@DTYPES
@pytest.mark.parametrize(
    ("n_columns", "n_bins"), [(1, 1), (3, 16), (3, 37), (14, 5), (20, 20), (27, 9), (27, 299)]
)
@for_random_inputs
def test_argmax_affine_takes_first_maximum(n_columns, n_bins, dtype, rng):
    rows, slopes = (draw_integers(rng, n, n_columns, dtype=dtype) for n in (N_ROWS, n_bins))
    offsets = draw_integers(rng, n_bins, dtype=dtype)
    offsets[rng.integers(1, n_bins + 1) :] = -np.inf  # padding bins
    expected = (rows @ slopes.T + offsets).argmax(1)
    rows[:3, rng.integers(n_columns)], expected[:3] = [np.nan, np.inf, -np.inf], -1
    assert_backends_equal(expected, "argmax_affine", rows, slopes, offsets)


def sum_doubled_rows(backend, scores, weights, n_rows, scaling, affine):
    def double_scores(terms):
        return terms.at[:, : scores.shape[1]].multiply(2)

    table = Table(scores, weights, n_rows, Layout(backend))
    return backend.sum_by_argmax(table, scaling, affine, double_scores)


@pytest.mark.parametrize(("n_columns", "n_bins"), [(2, 2), (3, 8), (4, 9), (27, 9)])
@for_random_inputs
def test_sum_by_argmax_matches_dense_sums(n_columns, n_bins, rng):
    capacity, n_rows = 14 * N_ROWS, np.int32(rng.integers(1, 14 * N_ROWS))
    scores, weights = draw_integers(rng, capacity, n_columns), draw_integers(rng, capacity)
    slopes, offsets = draw_integers(rng, n_bins, n_columns), draw_integers(rng, n_bins)
    scaling = Scaling(*draw_integers(rng, 2, n_columns), np.float32(4))
    weights[n_rows:] = 0
    rows = (scores - scaling.origin) * scaling.scale
    terms = np.c_[2 * rows, np.ones(capacity)] * np.abs(weights)[:, None] / 4
    expected = sum_by_label(terms, (rows @ slopes.T + offsets).argmax(1), n_bins)
    scores[weights == 0] = np.nan
    arrays = scores, weights, n_rows, scaling, (slopes, offsets)
    assert_backends_equal(expected, sum_doubled_rows, *arrays)


def find_moves(backend, columns, weights, labels, centers, n_bins):
    def make_gain(columns, weights, _):
        compute_distances = backend.make_distance_function(columns, 2 * columns, centers)
        return lambda index: weights * jnp.subtract(*compute_distances(index)) + 0.5

    return backend.find_best_moves(make_gain, (columns, weights, labels), n_bins, len(centers))


@DTYPES
@pytest.mark.parametrize(("n_columns", "n_bins"), [(1, 1), (3, 9), (16, 5), (21, 12), (17, 131)])
@for_random_inputs
def test_best_move_excludes_current_bin(n_columns, n_bins, dtype, rng):
    rows, centers = (draw_integers(rng, n, n_columns, dtype=dtype) for n in (N_ROWS, n_bins))
    weights, labels = draw_integers(rng, N_ROWS, dtype=dtype), rng.integers(n_bins + 1, size=N_ROWS)
    differences = rows[:, None] - centers[None]
    gains = weights[:, None] * (differences * (differences - 2 * rows[:, None])).sum(2) + 0.5
    gains[labels[:, None] == np.arange(n_bins)] = get_gain_floor(dtype)
    padded = np.r_[centers, draw_integers(rng, 3, n_columns, dtype=dtype)]
    arrays = rows.T, weights, np.int32(labels), padded, np.int32(n_bins)
    for best, targets in run_on_backends(find_moves, *arrays):
        assert_allclose(
            best, gains.max(1), rtol=2 * round_up_bins(len(padded)) * np.finfo(dtype).eps
        )
        assert_array_equal(gains[np.arange(N_ROWS), targets], gains.max(1))
