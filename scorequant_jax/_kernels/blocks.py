"""Indexing, loops and reductions that are the same on every backend.

Most replace a `jax.numpy` call by a form that compiles to fewer kernels.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

NO_INDEX = np.iinfo(np.int32).max
_CUMSUM_WIDTH = 16


def count_blocks(n_rows: Any, block_size: int) -> Any:
    """Return `ceil(n_rows / block_size)`. `block_size` is a power of 2; `n_rows` may be traced."""
    return (n_rows + block_size - 1) >> (block_size.bit_length() - 1)  # `//` compiles to far more


def read_slice(array: Array, start: Any, size: int, axis: int = 0) -> Array:
    """Return `size` entries from `start`. The slice is shifted to lie inside the array."""
    return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)


def write_slice(array: Array, start: Any, values: Array) -> Array:
    """Return `array` with `values` written from row `start`."""
    return lax.dynamic_update_slice_in_dim(array, values, start, 0, allow_negative_indices=False)


def take(array: Array, index: Any) -> Array:
    """Return `array[index]` without a bounds check."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def take_columns(vectors: Float[Array, "k d"], labels: Int[Array, " n"]) -> Float[Array, "d n"]:
    """Return `vectors[labels].T` by one gather, with no transposition."""
    n_columns = vectors.shape[1]
    return take(vectors.ravel(), labels[None] * n_columns + lax.iota(jnp.int32, n_columns)[:, None])


def put(array: Array, index: tuple[Int[Array, ""], ...], values: Array) -> Array:
    """Return `array.at[index].set(values)` for scalar indices, as an in-place copy."""
    start = (*index, *[np.int32(0)] * values.ndim)
    values = lax.expand_dims(values, range(len(index)))
    return lax.dynamic_update_slice(array, values, start, allow_negative_indices=False)


def scatter(array: Array, indices: Int[Array, " n"], values: Array) -> Array:
    """Return `array.at[indices].set(values)`, skipping indices that are out of bounds."""
    return array.at[indices].set(values, mode="drop", wrap_negative_indices=False)


def scatter_add(array: Array, indices: Int[Array, " n"], values: Array) -> Array:
    """Return `array.at[indices].add(values)`, skipping indices that are out of bounds."""
    return array.at[indices].add(values, mode="drop", wrap_negative_indices=False)


def select[Tree](condition: Bool[Array, "..."] | bool, if_true: Tree, if_false: Any) -> Tree:
    """Apply `jnp.where` to two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def find_first_index(flags: Bool[Array, " n"]) -> Int[Array, ""]:
    """Return the index of the first true flag, or `NO_INDEX`."""
    return jnp.where(flags, lax.iota(jnp.int32, len(flags)), NO_INDEX).min()


def max_with_index(
    values: Float[Array, "n *rest"], indices: Int[Array, "n *rest"] | None = None
) -> tuple[Float[Array, "*rest"], Int[Array, "*rest"]]:
    """Return the maximum of non-NaN `values` on axis 0, and the lowest of its `indices`."""

    def compare(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        is_left = (left[0] > right[0]) | ((left[0] == right[0]) & (left[1] < right[1]))
        return select(is_left, left, right)

    indices = lax.broadcasted_iota(jnp.int32, values.shape, 0) if indices is None else indices
    initial = np.array(-np.inf, values.dtype), np.int32(NO_INDEX)
    return lax.reduce((values, indices), initial, compare, (0,))


def reduce_any(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Return `flags.any()` for a small array, in one kernel instead of three."""
    return max_with_index(flags.ravel().astype(jnp.float32))[0] > 0


def cumsum(values: Array) -> Array:
    """Return `jnp.cumsum` of a vector, in one kernel for each factor of 16 in its length."""
    width = len(values) if len(values) <= 2 * _CUMSUM_WIDTH else _CUMSUM_WIDTH
    groups = jnp.pad(values, (0, -len(values) % width)).reshape(-1, 1, width)
    sums = jnp.where(np.tri(width, dtype=bool)[None], groups, 0).sum(2, dtype=values.dtype)
    if len(sums) > 1:
        sums += jnp.pad(cumsum(sums[:, -1])[:-1], (1, 0))[:, None]
    return sums.ravel()[: len(values)]


def fori_loop[Tree](count: Any, body: Callable[[Array, Tree], Tree], initial: Tree) -> Tree:
    """Run `lax.fori_loop` from 0 with an int32 index. An int `count` is differentiable."""
    if not isinstance(count, int):
        return lax.fori_loop(np.int32(0), count, body, initial)
    if count <= 1:
        return body(jnp.int32(0), initial) if count else initial
    return lax.fori_loop(0, count, lambda index, carry: body(jnp.int32(index), carry), initial)


def make_zeros_like_result(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return zeros with the shapes of `function(*arguments)`, without computing it."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))


def sum_blocks[Tree](compute_term: Callable[[Array], Tree], n_blocks: Any) -> Tree:
    """Sum `compute_term(block)` over the blocks. It is differentiable if `n_blocks` is an int."""
    if isinstance(n_blocks, int) and n_blocks == 1:
        return compute_term(jnp.int32(0))
    compute_term = jax.jit(compute_term)  # traced once, for its shape and for the loop
    zeros = make_zeros_like_result(compute_term, np.int32(0))
    if all(leaf.dtype != np.float32 for leaf in jax.tree.leaves(zeros)):
        return fori_loop(
            n_blocks, lambda i, sums: jax.tree.map(jnp.add, sums, compute_term(i)), zeros
        )

    # Kahan summation keeps float32 accurate for any number of blocks.
    def add_block(block: Array, carry: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        total, error = carry
        term = jax.tree.map(jnp.subtract, compute_term(block), error)
        new_total = jax.tree.map(jnp.add, total, term)
        return new_total, jax.tree.map(lambda new, old, by: new - old - by, new_total, total, term)

    return fori_loop(n_blocks, add_block, (zeros, zeros))[0]


def map_blocks[Tree](
    compute_block: Callable[[Array], Tree], n_blocks: Any, max_blocks: int, fill_value: Any = 0
) -> Tree:
    """Stack `compute_block(block)` for `n_blocks` blocks, then `fill_value` up to `max_blocks`."""
    compute_block = jax.jit(compute_block)  # traced once, for its shape and for the loop

    def store_block(block: Array, stacks: Tree) -> Tree:
        return jax.tree.map(lambda stack, x: put(stack, (block,), x), stacks, compute_block(block))

    shapes = jax.eval_shape(compute_block, np.int32(0))
    initial = jax.tree.map(lambda x: jnp.full((max_blocks, *x.shape), fill_value, x.dtype), shapes)
    return fori_loop(n_blocks, store_block, initial)
