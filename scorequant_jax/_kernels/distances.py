"""Tiles of pairwise distances on a CPU, and the minimum mutual reachability between two tiles.

Points are stored by column. All distances are squared.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from scorequant_jax._kernels.blocks import fori_loop, put, read_slice, take
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.cpu import CpuBackend
from scorequant_jax._kernels.linalg import compute_distances
from scorequant_jax._kernels.padding import allocate_aligned

TILE_SIZE = 128  # contiguous points, which one vectorized loop covers
QUERY_TILE_SIZE = 32  # gathered points; a small tile has a tight bounding ball
_CALL_OPERATIONS = 2**30  # coordinate differences per call: under a second on one core
_PAIR_OVERHEAD = 8  # the other work on a pair, in coordinate differences


@contextlib.contextmanager
def use_cpu() -> Iterator[None]:
    """Run these kernels in float64 on the CPU: their small sequential steps suit no accelerator."""
    has_cpu = "cpu" in (jax.config.jax_platforms or "cpu")
    with jax.enable_x64(True), jax.default_device("cpu" if has_cpu else None):
        yield


def pad_points(values: np.ndarray, max_rows: int) -> np.ndarray:
    """Transpose `values`, and pad them to a length that `max_rows` sets, so that calls share it.

    The last tile repeats the last point. Integers become int32.
    """
    # The odd multiple of a cache line keeps the coordinates out of each other's cache sets.
    capacity, n_rows = CpuBackend().get_capacity(max_rows) + TILE_SIZE + 8, len(values)
    dtype = np.dtype(np.int32 if values.dtype.kind == "i" else values.dtype)
    padded = allocate_aligned((*values.shape[1:], capacity), dtype, np.zeros)
    padded[..., :n_rows], padded[..., n_rows : n_rows + TILE_SIZE] = values.T, values[-1:].T
    return padded


def get_steps_per_call(n_pairs: int, n_columns: int) -> int:
    """Return how many steps of `n_pairs` distances fit in a call, which cannot be interrupted."""
    return max(_CALL_OPERATIONS // (n_pairs * (n_columns + _PAIR_OVERHEAD)), 1)


def read_points(columns: Float[Array, "d n"], start: Any, count: int) -> Float[Array, "d count"]:
    """Return a compact copy of `count` points."""
    return lax.optimization_barrier(read_slice(columns, start, count, axis=1))


def compute_minimum(*arrays: Array) -> Array:
    """Return the elementwise minimum. Unlike `jnp.minimum`, it has no slow test for NaN."""
    return functools.reduce(lambda a, b: jnp.where(a < b, a, b), arrays)


def compute_maximum(*arrays: Array) -> Array:
    """Return the elementwise maximum, like `compute_minimum`."""
    return functools.reduce(lambda a, b: jnp.where(a > b, a, b), arrays)


def reduce_minimum(tiles: Float[Array, "*rows tile"]) -> Float[Array, "*rows"]:
    """Return the minimum over the last axis, in a form that XLA vectorizes."""
    lanes = compute_minimum(*jnp.split(lax.optimization_barrier(tiles), TILE_SIZE // 8, axis=-1))
    return compute_minimum(*jnp.unstack(lax.optimization_barrier(lanes), axis=-1))


class GroupedPoints(NamedTuple):
    """Points with a core distance and a group each, from `pad_points`."""

    columns: Any
    cores: Any
    groups: Any


@jit_kernel()
def compute_tile_separations(
    points: GroupedPoints, rows: Int[Any, "pairs queries"], tiles: Int[Any, " pairs"], count: Any
) -> Float[Array, "pairs queries"]:
    """Return the minimum mutual reachability from `rows[i]` to other groups in tile `tiles[i]`.

    Only the first `count` pairs are computed.
    """

    def add_pair(index: Array, minima: Array) -> Array:
        indices, start = take(rows, index), take(tiles, index) * TILE_SIZE
        queries = lax.optimization_barrier(jax.tree.map(lambda x: take(x, (..., indices)), points))
        tile = read_points(points.columns, start, TILE_SIZE)
        cores, groups = (read_slice(x, start, TILE_SIZE)[None] for x in points[1:])
        distances = compute_maximum(compute_distances(queries.columns, tile), cores)
        nearest = reduce_minimum(jnp.where(queries.groups[:, None] != groups, distances, jnp.inf))
        return put(minima, (index,), compute_maximum(nearest, queries.cores))

    return fori_loop(count, add_pair, jnp.zeros(rows.shape))
