"""Prediction on rows in host memory: in chunks, on every core, and without a copy if possible."""

import dataclasses
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from scorequant_jax._base.tracing import use_precision
from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.backend import ArrayFunction, Backend
from scorequant_jax._kernels.layout import Layout
from scorequant_jax._kernels.padding import ALIGNMENT_BYTES, allocate_aligned

_MAX_THREADS = 8  # more are limited by memory bandwidth and by the GIL
_ALIGNMENT_ENTRIES = ALIGNMENT_BYTES // 4  # float32 entries that alignment can skip


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chunk:
    """`n_rows` rows that start at `entries[offset]`, in a buffer that JAX reads without a copy."""

    entries: Any
    offset: np.int32
    n_rows: np.int32
    backend: Backend
    n_columns: int = jax.tree.static()

    def map_blocks(self, predict: ArrayFunction) -> Int[Array, "blocks block"]:
        """Inside a kernel, return `predict(rows)` for each block that holds rows."""
        capacity = (len(self.entries) - _ALIGNMENT_ENTRIES) // self.n_columns
        size = min(self.backend.block_size, capacity)
        length = size * self.n_columns

        def predict_block(block: Array) -> Array:
            rows = blocks.read_slice(self.entries, self.offset + block * length, length)
            return predict(rows.reshape(size, -1))

        return blocks.map_blocks(
            predict_block, blocks.count_blocks(self.n_rows, size), capacity // size
        )


def map_chunks(kernel: Callable[[Chunk], Any], rows: Float[np.ndarray, "n d"]) -> np.ndarray:
    """Return the labels of `kernel(chunk)`. All large tables share one shape of chunk."""
    (n_rows, n_columns), layout = rows.shape, Layout.from_array(rows)
    backend = layout.backend
    size = min(layout.get_capacity(n_rows), backend.get_capacity(backend.get_chunk_size(n_columns)))
    labels = allocate_aligned((n_rows,), np.dtype(np.int32))
    device = jax.default_device.value

    def run_chunk(start: int, stop: int) -> None:
        entries, offset = _get_buffer(rows, start, stop, size)
        chunk = Chunk(entries, np.int32(offset), np.int32(stop - start), backend, n_columns)
        with use_precision(rows.dtype), jax.default_device(device):  # both are thread-local
            labels[start:stop] = np.asarray(kernel(chunk)).ravel()[: stop - start]

    if n_rows > size:
        n_threads = (os.process_cpu_count() or 1) + 1  # one more hides the dispatch latency
        with ThreadPoolExecutor(min(n_threads, _MAX_THREADS)) as pool:
            # Both end chunks are copied, so the first is kept short and the last starts first.
            edges = [n_rows, *reversed(range(min(backend.block_size, size), n_rows, size)), 0]
            list(pool.map(run_chunk, edges[1:], edges))
    elif n_rows:
        run_chunk(0, n_rows)
    return labels


def _get_buffer(rows: np.ndarray, start: int, stop: int, size: int) -> tuple[np.ndarray, int]:
    """Return an aligned buffer for `size` rows that holds `rows[start:stop]`, and their offset."""
    part, length = rows[start:stop], size * rows.shape[1] + _ALIGNMENT_ENTRIES
    offset = part.ctypes.data % ALIGNMENT_BYTES // rows.itemsize
    first = start * rows.shape[1] - offset
    if rows.flags.c_contiguous and 0 <= first <= rows.size - length:
        return rows.ravel()[first : first + length], offset
    entries = allocate_aligned((length,), rows.dtype)
    entries[: part.size].reshape(part.shape)[:] = part  # the other rows' labels are discarded
    return entries, 0
