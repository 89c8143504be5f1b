"""k-means++ initialization."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.backend import Backend
from scorequant_jax._kernels.blocks import put, take
from scorequant_jax._kernels.linalg import sum_unrolled
from scorequant_jax._kernels.prng import Seed, draw_uniform, fold_in


def draw_initial_centers(
    backend: Backend,
    columns: Float[Array, "d n"],
    weights: Float[Array, " n"],
    metric: Float[Array, " d"],
    seed: Seed,
    centers: Float[Array, "k d"],
    n_draws: Int[Array, ""],
    *,
    max_trials: int,
    n_trials: Int[Array, ""] | None = None,
    stream_ids: Int[Array, " n"] | None = None,
) -> Float[Array, "k d"]:
    """Replace the first `n_draws` rows of `centers` by greedy k-means++.

    Of the `n_trials <= max_trials` rows drawn for a center, the one of least inertia is selected.
    `metric` weights the squared distance along each coordinate. `stream_ids[i]` selects the
    random stream of row `i`, and defaults to `i`.
    """
    dtype = weights.dtype
    stream_ids = lax.iota(jnp.int32, len(weights)) if stream_ids is None else stream_ids

    def draw_center(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        min_distances, centers = carry

        def run_trial(seed: Array) -> tuple[Array, Array]:
            # The argmax of weight / uniform samples nearly in proportion to weight, in one pass.
            priority = min_distances * weights / draw_uniform(seed, stream_ids, dtype)
            center = take(columns, (slice(None), backend.argmax(priority + np.finfo(dtype).tiny)))
            axes = zip(*map(jnp.unstack, (metric, columns, center)), strict=True)
            distances = sum_unrolled([scale * (column - x) ** 2 for scale, column, x in axes])
            return jnp.where(i == 0, distances, jnp.minimum(min_distances, distances)), center

        if max_trials == 1:
            min_distances, center = run_trial(fold_in(seed, i))
        else:
            trials = backend.map_indices(
                lambda trial: run_trial(fold_in(fold_in(seed, i), trial)),
                max_trials,
                max_trials,
                columns.size,
            )
            # The first center is not greedy: that would select the mean, a poor initialization.
            is_used = lax.iota(jnp.int32, max_trials) < (
                max_trials if n_trials is None else n_trials
            )
            inertias = jnp.where(is_used, (trials[0] * weights[None]).sum(1), jnp.inf)
            best = jnp.where(i == 0, 0, inertias.argmin())
            min_distances, center = (take(array, best) for array in trials)
        return min_distances, put(centers, (i,), center)

    return blocks.fori_loop(n_draws, draw_center, (jnp.ones_like(weights), centers))[1]
