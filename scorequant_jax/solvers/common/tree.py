"""A table compressed into the leaves of a random-projection tree.

Binned information depends only on bin moments. A partition of the leaves therefore has exactly
the objective of the corresponding partition of the rows, at a fraction of the cost. Unlike a
random sample, the leaves include rare rows, merge duplicates, and do not depend on row order.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.blocks import put, take, take_columns
from scorequant_jax._kernels.linalg import sum_unrolled
from scorequant_jax._kernels.prng import Seed, draw_uniform
from scorequant_jax._kernels.table import Table
from scorequant_jax._stats.moments import build_moment_terms
from scorequant_jax._stats.whitening import Whitening
from scorequant_jax.solvers.common.bins import Bins

BlockLabels = Int[Array, "blocks block"]
WeightedColumns = tuple[Float[Array, "d block"], Float[Array, " block"]]


class Tree(NamedTuple):
    """The sums of `[w x, w x², w]` in every node. The nodes at depth `i` start at row `2**i`."""

    sums: Float[Array, "nodes 2*d+1"]

    def get_leaves(self, depth: Int[Array, ""], index: Int[Array, " n"]) -> WeightedColumns:
        """Return the means and weights of nodes `index` at `depth`; weight 0 if out of range."""
        sums = take(self.sums, jnp.minimum((1 << depth) + index, len(self.sums) - 1))
        sums = jnp.where(index[:, None] < 1 << depth, sums, 0).T
        return sums[: len(sums) // 2] / jnp.where(sums[-1:] > 0, sums[-1:], 1), sums[-1]


class PackedTree(NamedTuple):
    """A tree whose nonempty nodes come first at each depth.

    Duplicate rows and outliers leave many nodes empty.

    Attributes:
        sizes: The number of nonempty nodes at each depth.
    """

    tree: Tree
    sizes: Int[Array, " depths"]

    @classmethod
    def from_tree(cls, tree: Tree) -> tuple[PackedTree, Int[Array, " n"], Int[Array, " n"]]:
        """Pack `tree`. Also return the old-to-new and new-to-old index maps within each depth."""
        nodes, nonempty = lax.iota(jnp.int32, len(tree.sums)), tree.sums[:, -1] > 0
        counts = blocks.cumsum(nonempty.astype(jnp.int32))
        starts = 1 << 31 - lax.clz(jnp.maximum(nodes, 1))
        new_indices = jnp.where(nonempty, counts - take(counts, starts - 1) - 1, 0)
        sums, old_indices = (
            blocks.scatter(jnp.zeros_like(x), jnp.where(nonempty, starts + new_indices, -1), x)
            for x in (tree.sums, nodes - starts)
        )
        totals = take(counts, (1 << lax.iota(jnp.int32, len(nodes).bit_length())) - 1)
        return cls(Tree(sums), jnp.diff(totals)), new_indices, old_indices


def grow_tree(
    table: Table, whitening: Whitening, resolution: Array, seed: Seed, depth: Array, max_depth: int
) -> tuple[Tree, BlockLabels]:
    """Split each node through its mean, down to `depth`. Return the tree and each row's leaf.

    Leaves are narrower along the coordinates with higher `resolution`. `max_depth` is a static
    upper bound on `depth`.
    """
    n_columns, width, n_parents = len(resolution), 2 * len(resolution) + 1, 2**max_depth
    draws = 2 * draw_uniform(seed, lax.iota(jnp.int32, n_parents * n_columns), table.dtype) - 1
    # Splits are oblique, because axis-aligned splits would bias the bin boundaries to the axes.
    directions = (draws * jnp.abs(draws)).reshape(n_parents, n_columns) * resolution[None]

    def split_level(level: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        nodes, sums = carry
        parents = table.layout.sum(sums[:n_parents, :width])
        moments = Bins.from_sums(parents).centers
        means = moments[:, :n_columns]
        normals = (moments[:, n_columns:] - means**2) * directions
        thresholds = sum_unrolled(jnp.unstack((normals * means).T))

        def route_block(block: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            nodes, sums = carry
            columns, weights = whitening.read_block(table, block)
            parent = take(nodes, block)
            projection = sum_unrolled(jnp.unstack(take_columns(normals, parent) * columns))
            is_right = projection > take(thresholds, parent)
            node = jnp.where(level == 0, 1, 2 * parent + is_right.astype(jnp.int32))
            terms = build_moment_terms(jnp.concatenate([columns, columns**2]), weights)
            return put(nodes, (block,), node), table.backend.segment_add(sums, terms, node)

        return blocks.fori_loop(table.n_used_blocks, route_block, (nodes, sums))

    nodes = jnp.zeros((table.n_blocks, table.block_size), jnp.int32)
    sums = table.backend.allocate_sums(2 * n_parents, width, table.dtype)
    nodes, sums = blocks.fori_loop(depth + 1, split_level, (nodes, sums))
    return Tree(table.layout.sum(sums[:, :width])), nodes & ((1 << depth) - 1)
