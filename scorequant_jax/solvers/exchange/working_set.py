"""The rows that a descent operates on: tree leaves, or table rows near a bin boundary."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.blocks import put
from scorequant_jax._stats.moments import build_moment_terms
from scorequant_jax.solvers.common.tree import WeightedColumns

type _BlockReader = Callable[[Int[Array, ""]], tuple[WeightedColumns, Int[Array, " block"]]]


class WorkingSet(NamedTuple):
    """Whitened rows, stored in the first `n_blocks` blocks of fixed-size buffers.

    Attributes:
        terms: The same rows as `[w x, w]`, in the layout for segment sums.
        label_buffers: A double buffer of labels. A descent starts from buffer 0.
    """

    columns: Float[Array, "blocks d block"]
    weights: Float[Array, "blocks block"]
    terms: Float[Array, "blocks terms"]
    label_buffers: Int[Array, "2 blocks block"]
    n_blocks: Int[Array, ""]

    @classmethod
    def allocate(cls, n_blocks: int, size: int, n_columns: int, dtype: np.dtype) -> WorkingSet:
        """Return an empty set with capacity for `n_blocks` blocks of `size` rows."""
        return cls(
            columns=jnp.zeros((n_blocks, n_columns, size), dtype),
            weights=jnp.zeros((n_blocks, size), dtype),
            terms=jnp.zeros((n_blocks, size * (n_columns + 1)), dtype),
            label_buffers=jnp.zeros((2, n_blocks, size), jnp.int32),
            n_blocks=jnp.int32(0),
        )

    def load_blocks(self, n_blocks: Int[Array, ""] | int, read_block: _BlockReader) -> WorkingSet:
        """Return the set with rows and labels from `read_block`, or unchanged if `n_blocks < 0`."""

        def load_block(block: Array, current: WorkingSet) -> WorkingSet:
            (columns, weights), labels = read_block(block)
            return current._replace(
                columns=put(current.columns, (block,), columns),
                weights=put(current.weights, (block,), weights),
                terms=put(current.terms, (block,), build_moment_terms(columns, weights).ravel()),
                label_buffers=put(current.label_buffers, (jnp.int32(0), block), labels),
            )

        loaded = blocks.fori_loop(n_blocks, load_block, self)
        return loaded._replace(n_blocks=jnp.where(n_blocks < 0, self.n_blocks, n_blocks))
