"""A `vmap` rule that bounds how many members of a batch run together."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import lax


def limit_vmap[F: Callable[..., Any]](function: F, batch_size: int) -> F:
    """Return `function`, with a `vmap` rule that runs at most `batch_size` members together."""
    wrapped: Any = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def map_members(_: int, is_batched: Any, *arguments: Any) -> tuple[Any, Any]:
        batched, shared = eqx.partition(list(arguments), is_batched)
        member_function = wrapped if batch_size == 1 else function  # `lax.map` applies `vmap`
        results = lax.map(
            lambda member: member_function(*eqx.combine(member, shared)),
            batched,
            batch_size=None if batch_size == 1 else batch_size,
        )
        return results, jax.tree.map(lambda _: True, results)

    return wrapped
