"""A backend's control flow: how many problems run together, and how often a loop tests its end."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from scorequant_jax._kernels import blocks


class Schedule:
    """The schedule of an accelerator, where a data-dependent loop or branch is a host round trip.

    Attributes:
        steps_per_test: The steps of an iteration between two convergence tests.
        batch_entries: The memory budget, in array entries, for problems that run together.
        tile_size: The least number of sorted rows that the scalar solver searches at once.
    """

    steps_per_test: ClassVar[int] = 8
    batch_entries: ClassVar[int] = 2**27
    tile_size: ClassVar[int] = 2**16

    @property
    def has_cheap_control_flow(self) -> bool:
        """Whether skipping work by a branch, or by a loop of length 0, is faster than doing it."""
        return self.steps_per_test == 1

    def get_trip_count(self, count: Any, max_count: int) -> Any:
        """Return the length of a loop whose iterations from `count` to `max_count` do nothing."""
        return count if self.has_cheap_control_flow else max_count

    def get_batch_size(self, n_entries: int) -> int:
        """Return how many independent problems of `n_entries` array entries run together."""
        return max(self.batch_entries // n_entries, 1)

    def map_indices[Tree](
        self, function: Callable[[Array], Tree], count: Any, max_count: int, n_entries: int
    ) -> Tree:
        """Stack `function(index)` for the indices below `count`, in batches, then padding."""
        size = min(self.get_batch_size(n_entries), max_count)
        if size == 1:
            return blocks.map_blocks(function, count, max_count)

        def map_batch(batch: Array) -> Tree:
            indices = batch * size + lax.iota(jnp.int32, size)
            return jax.vmap(function)(jnp.minimum(indices, max_count - 1))

        n_batches = 1 if size == max_count else (count + size - 1) // size
        stacks = blocks.map_blocks(map_batch, n_batches, -(-max_count // size))
        return jax.tree.map(lambda stack: lax.collapse(stack, 0, 2)[:max_count], stacks)

    def fori_loop[Tree](
        self, count: Array, body: Callable[[Array, Tree], Tree], state: Tree
    ) -> Tree:
        """Run `lax.fori_loop` from 0, up to a multiple of `steps_per_test` at or above `count`."""
        size = self.steps_per_test

        def run_chunk(chunk: Array, state: Tree) -> Tree:
            return blocks.fori_loop(size, lambda step, x: body(chunk * size + step, x), state)

        return blocks.fori_loop(blocks.count_blocks(count, size), run_chunk, state)

    def while_loop[Tree](
        self, is_running: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree
    ) -> Tree:
        """Run `lax.while_loop`, with `steps_per_test` steps in each iteration."""
        run_chunk = partial(repeat_step, self.steps_per_test, is_running, step)
        return lax.while_loop(is_running, step if self.steps_per_test == 1 else run_chunk, state)


def repeat_step[Tree](
    count: int, is_running: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree
) -> Tree:
    """Take `count` steps without a branch. A step has no effect once `is_running` is false."""
    return blocks.fori_loop(
        count, lambda _, old: blocks.select(is_running(old), step(old), old), state
    )
