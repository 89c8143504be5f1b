"""Reinitialization of dead bins, which receive no rows and therefore almost no gradient."""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.layout import select_backend
from scorequant_jax._kernels.linalg import dot, safe_divide
from scorequant_jax._stats.moments import compute_moments

_MAX_MARGIN = 4  # caps each row's logit margin, which is infinite if the donor has no competitor
_MIN_MARGIN = 1e-3  # keeps the perturbation nonzero when the donor ties with another bin
_MARGIN_DIVISOR = 8  # keeps the perturbation well below the margin, so other boundaries barely move
_MIN_SCATTER = 1e-8  # below this standardized scatter, the donor's rows count as identical

Affine = tuple[Float[Array, "k d"], Float[Array, " k"]]


@jit_kernel(static_argnames="axis_name")
def split_for_dead_bins(
    slopes: Float[Array, "k d"],
    offsets: Float[Array, " k"],
    rows: Float[Array, "n d"],
    weights: Float[Array, " n"],
    min_share: Float[ArrayLike, ""],
    axis_name: Hashable | None,
) -> Affine:
    """Return `slopes` and `offsets` with each dead bin reassigned half of a live bin.

    A bin is dead if its fraction of the weight is at most `min_share`. The donor is the live bin
    with the largest scatter. The dead bin copies the donor's logit plus a small perturbation along
    the donor's principal axis, which splits the donor at its mean and barely moves other bins.
    Every sum over rows includes the other shards of `axis_name`.
    """

    def psum[Tree](tree: Tree) -> Tree:
        return tree if axis_name is None else lax.psum(tree, axis_name)

    rows, weights, n_bins = lax.stop_gradient(rows), lax.stop_gradient(weights), len(offsets)
    weights, backend = safe_divide(weights, psum(weights.sum())), select_backend(rows)
    mean = psum(dot(weights, rows))
    stds = jnp.sqrt(psum(dot(weights, (rows - mean[None]) ** 2)))
    inverse_stds = safe_divide(jnp.ones_like(stds), stds)

    def split_bin(carry: tuple[Affine, Array, Array]) -> tuple[Affine, Array, Array]:
        (slopes, offsets), iteration, _ = carry
        logits = dot(rows, slopes.T) + offsets[None]
        labels = backend.argmax_affine(rows, slopes, offsets)
        moments = psum(compute_moments(backend, rows, weights, labels, n_bins))
        residuals = (rows - moments.means[labels]) * inverse_stds[None]
        squares = weights[:, None] * (residuals**2).sum(1, keepdims=True)
        scatters = psum(backend.segment_sum(squares, labels, n_bins)[:, 0])
        is_live, dead = moments.weights > min_share, moments.weights.argmin()
        donor = jnp.where(is_live, scatters, 0).argmax()

        donor_weights = safe_divide(jnp.where(labels == donor, weights, 0), moments.weights[donor])
        variances, axes = jnp.linalg.eigh(psum(dot(residuals.T * donor_weights[None], residuals)))
        runner_up = jnp.where(jnp.arange(n_bins)[None] == donor, -jnp.inf, logits).max(1)
        margin = dot(donor_weights, jnp.minimum(logits[:, donor] - runner_up, _MAX_MARGIN))
        margin = jnp.maximum(psum(margin), _MIN_MARGIN)
        delta = axes[:, -1] * inverse_stds * margin / _MARGIN_DIVISOR * lax.rsqrt(variances[-1])
        offset = offsets[donor] - dot(delta, moments.means[donor])
        updated = slopes.at[dead].set(slopes[donor] + delta), offsets.at[dead].set(offset)
        can_split = ~is_live[dead] & (scatters[donor] > _MIN_SCATTER)
        return blocks.select(can_split, updated, (slopes, offsets)), iteration + 1, can_split

    # True, with the `shard_map` type of `can_split`: varying like `offsets`, except on `axis_name`.
    should_continue = psum(jnp.ones_like(offsets[0])) > 0
    state = lax.stop_gradient((slopes, offsets)), jnp.int32(0), should_continue
    return lax.while_loop(lambda carry: carry[2] & (carry[1] < 2 * n_bins), split_bin, state)[0]
