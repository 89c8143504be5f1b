"""The dense dynamic program that splits a short sequence into intervals of maximum total gain."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from scorequant_jax._kernels.backend import Backend
from scorequant_jax._kernels.blocks import fori_loop, put, take


def maximize_intervals(
    backend: Backend, gains: Float[Array, "p p"], n_bins: Int[Array, ""], bin_capacity: int
) -> Float[Array, "capacity+1 p"]:
    """Return at `[k, end]` the maximum sum of `gains[start, end]` over `k <= n_bins` intervals."""

    def add_interval(k: Array, best: Array) -> Array:
        return put(best, (k + 1,), backend.max_plus_product(take(best, k), gains))

    initial = jnp.full((bin_capacity + 1, len(gains)), -jnp.inf, gains.dtype).at[0, 0].set(0)
    return fori_loop(n_bins, add_interval, initial)


def backtrack_intervals(
    gains: Float[Array, "p p"], best: Float[Array, "k+1 p"], n_bins: Int[Array, ""]
) -> tuple[Int[Array, " k"], Int[Array, " k"]]:
    """Return the starts and ends of the intervals of `maximize_intervals`. Padding has no width."""

    def find_start(end: Array, k: Array) -> tuple[Array, tuple[Array, Array]]:
        start = jnp.where(k < n_bins, lax.argmax(best[k] + gains[:, end], 0, jnp.int32), end)
        return jnp.maximum(start, 1), (start, end)  # no interval is empty, even with gains of -inf

    bins = lax.iota(jnp.int32, len(best) - 1)
    return lax.scan(find_start, jnp.int32(len(gains) - 1), bins, reverse=True)[1]
