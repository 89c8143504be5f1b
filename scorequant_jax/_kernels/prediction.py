"""A quantizer's labels. `predict_block` computes all of them, during a fit and after it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim
from jax.export import is_symbolic_dim
from jaxtyping import Array, Float

from scorequant_jax._base.tracing import is_traced, use_precision
from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.backend import Backend, Labels, Rows
from scorequant_jax._kernels.chunks import Chunk, map_chunks
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.layout import Layout, Sharded
from scorequant_jax._kernels.padding import (
    is_in_host_memory,
    pad_rows,
    put_like,
    round_up_bins,
    truncate_rows,
)
from scorequant_jax._kernels.table import Table

# A larger input gets a program for its exact bin count, since padding can double its time.
_MAX_PADDED_ENTRIES = 2**20


class Boundaries(NamedTuple):
    """The arrays of a `Quantizer` that determine its labels."""

    origin: Float[Array, " d"]
    slopes: Float[Array, "k d"]
    offsets: Float[Array, " k"]
    cuts: Float[Array, " k-1"] | None = None

    def compute_cut_points(self) -> Float[Array, " k-1"]:
        """Return `cuts` or, for one column, the scores at which consecutive bins tie."""
        if self.cuts is not None:
            return self.cuts
        slopes, offsets = self.slopes[..., 0], self.offsets
        offset_steps = offsets[..., 1:] - offsets[..., :-1]
        return self.origin - offset_steps / (slopes[..., 1:] - slopes[..., :-1])

    def pad_bins(self, capacity: int) -> Boundaries:
        """Append bins that no row falls into, up to `capacity`."""
        if capacity == len(self.offsets):
            return self
        slopes, offsets = pad_rows(self.slopes, capacity), pad_rows(self.offsets, capacity, -np.inf)
        cuts = None if self.cuts is None else pad_rows(self.cuts, capacity - 1, np.inf)
        return Boundaries(self.origin, slopes, offsets, cuts)

    def truncate_bins(self, n_bins: int) -> Boundaries:
        """Invert `pad_bins`."""
        affine = truncate_rows((self.slopes, self.offsets), n_bins)
        return Boundaries(self.origin, *affine, truncate_rows(self.cuts, n_bins - 1))


def predict_labels(boundaries: Boundaries, scores: Any) -> Any:
    """Return the labels of `[..., d]` scores: in NumPy for NumPy, or else on their devices."""
    if not is_traced() and scores.size <= _MAX_PADDED_ENTRIES:
        boundaries = jax.device_get(boundaries).pad_bins(round_up_bins(len(boundaries.offsets)))
    if is_traced() or not is_in_host_memory(scores):
        with use_precision(scores.dtype):
            layout = Layout.from_array(scores)
            return _predict(boundaries, Sharded(jnp.asarray(scores)), layout).value
    rows = np.asarray(scores).reshape(-1, scores.shape[-1])
    labels = map_chunks(partial(_predict_chunk, boundaries), rows)
    return put_like(labels.reshape(scores.shape[:-1]), scores)


def predict_block(boundaries: Boundaries, backend: Backend, rows: Rows) -> Labels:
    """Return the labels of one block, in its precision. NaN rows or boundaries give -1."""
    origin, slopes, offsets, cuts = jax.tree.map(
        lambda array: lax.stop_gradient(jnp.asarray(array)).astype(rows.dtype), boundaries
    )
    if cuts is None:
        labels = backend.argmax_affine(rows - origin[None], slopes, offsets)
    else:
        labels = (cuts[:, None] < rows.T).sum(0, dtype=jnp.int32)
        labels = jnp.where(jnp.isfinite(rows[:, 0]), labels, -1)
    return jnp.where(jnp.isnan(boundaries.offsets[0]), -1, labels)


def predict_table_block(boundaries: Boundaries, table: Table, dtype: Any, block: Array) -> Labels:
    """Return the labels of one block in `dtype`, inside a loop that also whitens the block."""
    rows = table.backend.force_contiguous(table.read(table.scores, block).astype(dtype))
    return predict_block(boundaries, table.backend, rows)


def predict_blocks(boundaries: Boundaries, backend: Backend, scores: Rows) -> Labels:
    """Return the labels of any number of rows, even a symbolic one, block by block."""
    scores, n_rows, size = lax.stop_gradient(scores), scores.shape[0], backend.block_size
    if not is_symbolic_dim(n_rows) and n_rows <= size:
        return predict_block(boundaries, backend, scores)
    length: Any = max_dim(n_rows, size)
    scores = lax.pad(scores, np.zeros((), scores.dtype), [(0, length - n_rows, 0), (0, 0, 0)])

    def add_block(block: Array, labels: Array) -> Array:  # the last block overlaps the previous one
        rows = blocks.read_slice(scores, block * size, size)
        return blocks.write_slice(labels, block * size, predict_block(boundaries, backend, rows))

    n_blocks = blocks.count_blocks(jnp.asarray(length, jnp.int32), size)
    return blocks.fori_loop(n_blocks, add_block, jnp.zeros(length, jnp.int32))[:n_rows]


@jit_kernel()
def _predict(boundaries: Boundaries, scores: Sharded[Array], layout: Layout) -> Sharded[Array]:
    *batch_shape, n_columns = scores.value.shape
    labels = predict_blocks(boundaries, layout.backend, scores.value.reshape(-1, n_columns))
    return Sharded(labels.reshape(batch_shape))


@jit_kernel()
def _predict_chunk(boundaries: Boundaries, chunk: Chunk) -> Array:
    return chunk.map_blocks(partial(predict_block, boundaries, chunk.backend))
