"""Padding to shapes that many calls share, so that one compiled program serves them all.

An eager call pads and truncates arrays in host memory with NumPy, which compiles nothing.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scorequant_jax._base.tracing import is_traced

ALIGNMENT_BYTES = 64  # JAX on a CPU reads a NumPy buffer with this alignment without a copy
_MIN_BIN_CAPACITY, _MAX_DOUBLING_BINS = 8, 32


def round_up_to_step(size: int, unit: int, *, steps_per_doubling: int) -> int:
    """Round `size` up to a multiple of `unit`, on a grid that grows geometrically."""
    n_units = -(-size // unit)
    step = max((1 << (n_units - 1).bit_length()) // steps_per_doubling, 1)
    return -(-n_units // step) * step * unit


def round_up_bins(n_bins: int) -> int:
    """Return 8, 16 or 32 or, for more bins, a count that is under a quarter above `n_bins`."""
    n_steps = 8 if n_bins > _MAX_DOUBLING_BINS else 1
    return round_up_to_step(n_bins, _MIN_BIN_CAPACITY, steps_per_doubling=n_steps)


def get_bin_capacity(n_bins: int) -> int:
    """Return the padded bin count. A traced call is part of its caller's program, so pads none."""
    return n_bins if is_traced() else round_up_bins(n_bins)


def is_in_host_memory(array: Any) -> bool:
    """Return whether NumPy can read the concrete `array` without a transfer."""
    if not isinstance(array, jax.Array):
        return True
    return [device.platform for device in array.devices()] == ["cpu"]


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype, allocate: Any = np.empty) -> Any:
    """Return an array from `allocate` whose address is a multiple of `ALIGNMENT_BYTES`."""
    n_bytes = math.prod(shape) * dtype.itemsize
    memory = allocate(n_bytes + ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT_BYTES
    return memory[start : start + n_bytes].view(dtype).reshape(shape)


def pad_rows(rows: Any, length: int, value: float = 0) -> Any:
    """Append rows of `value` up to `length`. A NumPy array stays one.

    On the host, a long run of zeros takes no memory, because its pages are never written.
    """
    if not isinstance(rows, np.ndarray) and (is_traced() or not is_in_host_memory(rows)):
        widths = [(0, length - len(rows))] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, widths, constant_values=value)
    padded = allocate_aligned((length, *rows.shape[1:]), rows.dtype, np.zeros)
    padded[: len(rows)] = rows
    if value:
        padded[len(rows) :] = value
    return put_like(padded, rows)


def truncate_rows[Tree](tree: Tree, length: int) -> Tree:
    """Return the first `length` rows of each array of `tree`."""

    def truncate(array: Any) -> Any:
        if len(array) == length:
            return array
        if is_traced() or not is_in_host_memory(array):
            return array[:length]
        return put_like(np.asarray(array)[:length].copy(), array)

    return jax.tree.map(truncate, tree)


def put_like(array: np.ndarray, like: Any) -> Any:
    """Return `array` on the device of `like`, without a copy, or as it is if `like` is NumPy."""
    if not isinstance(like, jax.Array):
        return array
    return jax.device_put(array, like.sharding if like.committed else None, may_alias=True)
