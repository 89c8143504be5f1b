"""Lloyd's step for k-means on whitened scores, with momentum."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.backend import Affine, ArrayFunction
from scorequant_jax._kernels.blocks import find_first_index, put, select, take, take_columns
from scorequant_jax._kernels.linalg import dot, get_epsilon, sum_columns
from scorequant_jax._kernels.table import Table
from scorequant_jax._stats.whitening import Whitening
from scorequant_jax.solvers.common.bins import Bins
from scorequant_jax.solvers.common.geometry import compute_voronoi_affine

_MOMENTUM = 0.9  # centers drift in one direction for many steps, so extrapolation saves steps
_MAX_RELOCATIONS_PER_BIN = 4  # rounding can leave a relocated bin empty, so attempts are bounded
_MAX_ERROR_GROWTH = 300  # the factor by which whitening may magnify the float32 error of a sum


class LloydState(NamedTuple):
    """The loop state of Lloyd's method.

    Attributes:
        velocity: The centers' displacement in the last step if its gain exceeded the tolerance,
            else 0.
        value: The mean retention of `bins`, excluding the contribution of the mean score.
        converged: Whether a step without momentum gained at most the tolerance, and relocated
            no empty bin.
        bin_mask: Whether each bin is in use, and not padding.
        n_relocations: The number of attempts to relocate an empty bin.
    """

    bins: Bins
    velocity: Float[Array, "k d"]
    value: Float[Array, ""]
    converged: Bool[Array, ""]
    bin_mask: Bool[Array, " k"]
    n_relocations: Int[Array, ""]

    @classmethod
    def from_centers(cls, centers: Float[Array, "k d"], bin_mask: Bool[Array, " k"]) -> LloydState:
        """Return the initial state, in which every bin has weight 0."""
        bins = Bins(jnp.zeros_like(centers[:, 0]), centers)
        value = jnp.array(-jnp.inf, centers.dtype)
        return cls(bins, jnp.zeros_like(centers), value, jnp.bool_(False), bin_mask, jnp.int32(0))

    def step(
        self,
        table: Table,
        whitening: Whitening,
        tolerance: Float[Array, ""],
        can_relocate: bool = True,
    ) -> LloydState:
        """Assign rows to extrapolated centers. If `value` would not rise, only reset `velocity`.

        Without `can_relocate` the step has no branch, and leaves an empty bin to a later step.
        """
        shifted = self.bins.centers + _MOMENTUM * self.velocity
        slopes, offsets = compute_voronoi_affine(shifted)
        affine = slopes, jnp.where(self.bin_mask, offsets, -jnp.inf)
        sums = sum_by_bin(table, whitening, affine)
        bins = Bins.from_sums(sums)
        scale = whitening.total_weight * whitening.rank.astype(table.dtype)
        value = (sums[:, :-1] * bins.centers).sum() / scale
        has_momentum, has_empty = (
            (self.velocity != 0).any(),
            ((bins.weights == 0) & self.bin_mask).any(),
        )
        accepted = ~has_momentum | ((value > self.value) & ~has_empty)
        improved = accepted & (value - self.value > tolerance)

        max_relocations = _MAX_RELOCATIONS_PER_BIN * len(shifted)
        relocate = accepted & has_empty & (self.n_relocations < max_relocations)
        centers, relocated, n_attempts = bins.centers, relocate, 0
        if can_relocate:
            centers, relocated = lax.cond(
                relocate,
                lambda: _relocate_empty_bin(table, whitening, bins, affine),
                lambda: (bins.centers, False),
            )
            n_attempts = relocate.astype(jnp.int32)
        keep_momentum = improved & ~has_empty & (self.value > -jnp.inf)
        return LloydState(
            bins=select(accepted, Bins(bins.weights, centers), self.bins),
            velocity=jnp.where(keep_momentum, centers - self.bins.centers, 0),
            value=jnp.where(accepted, value, self.value),
            converged=~has_momentum & ~improved & ~relocated,
            bin_mask=self.bin_mask,
            n_relocations=self.n_relocations + n_attempts,
        )


def sum_by_bin(table: Table, whitening: Whitening, affine: Affine) -> Array:
    """Return each bin's sum of `[w x, w]`, under the whitened slopes and offsets `affine`.

    Whitening each row would cost more than labeling it. The map is therefore applied to the slopes
    before the pass and to the sums after it, unless nearly collinear columns make that inaccurate.
    """
    scaled_affine = dot(affine[0], whitening.matrix.T), affine[1]

    def sum_rows(transform: ArrayFunction) -> Array:
        sums = table.backend.sum_by_argmax(table, whitening.scaling, scaled_affine, transform)
        return table.layout.sum(sums)

    def whiten_terms(terms: Array) -> Array:
        rows, weights = jnp.split(terms, [table.n_columns], axis=1)
        return jnp.hstack([dot(rows, whitening.matrix), weights])

    def whiten_sums() -> Array:
        return whiten_terms(sum_rows(lambda terms: terms))

    if table.dtype == jnp.float64:
        return whiten_sums()
    if not table.backend.has_cheap_control_flow:
        return sum_rows(whiten_terms)
    is_collinear = jnp.abs(whitening.matrix).max() > _MAX_ERROR_GROWTH
    return lax.cond(is_collinear, lambda: sum_rows(whiten_terms), whiten_sums)


def _relocate_empty_bin(
    table: Table, whitening: Whitening, bins: Bins, affine: Affine
) -> tuple[Float[Array, "k d"], Bool[Array, ""]]:
    """Move the first empty bin's center to the row with the max weighted squared distance.

    Return the centers, and whether that distance exceeds rounding error.
    """

    def update_farthest(block: Array, farthest: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, weights = whitening.read_block(table, block)
        labels = table.backend.argmax_affine(columns.T, *affine)
        offsets = columns - take_columns(bins.centers, labels)
        distances, norms = (sum_columns(array**2) for array in (offsets, columns))
        losses = jnp.where(distances > 4 * get_epsilon(table.dtype) * norms, weights * distances, 0)
        row = take(columns.T, losses.argmax())
        return select(losses.max() > farthest[0], (losses.max(), row), farthest)

    initial = jnp.zeros((), table.dtype), bins.centers[0]
    loss, row = blocks.fori_loop(table.n_used_blocks, update_farthest, initial)
    losses, rows = table.layout.all_gather((loss[None], row[None]))
    row = take(rows, losses.argmax())
    return put(bins.centers, (find_first_index(bins.weights == 0),), row), losses.max() > 0
