"""The first step of every fit and report: validate a table and fit its whitening."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._kernels.blocks import count_blocks, fori_loop, map_blocks
from scorequant_jax._kernels.linalg import dot, get_epsilon
from scorequant_jax._kernels.table import Table, validate_table
from scorequant_jax._stats.priors import factor_prior
from scorequant_jax._stats.whitening import ColumnOrder, Whitening, whiten_factor

# A dropped column with a residual above this fraction of its variance, or of one row's size, is not
# collinear: an offset or an outlier hides its direction.
_MAX_COLLINEAR_RESIDUAL = 0.01
_BLOCKS_PER_FACTOR = 256  # few sequential updates keep the factor accurate in float32


def fit_whitening(
    table: Table, order: ColumnOrder, prior: Float[Array, "d d"] | None = None
) -> tuple[Whitening, StatusRecord]:
    """Validate `table` and fit its whitening, with the columns taken in `order`."""
    table = lax.stop_gradient(table)
    summary, status = _summarize(table)
    factor = summary.factor
    if prior is not None:
        rows, is_valid = factor_prior(lax.stop_gradient(prior).astype(table.dtype))
        rows *= summary.scale[None] / jnp.sqrt(summary.weight_unit) / jnp.sqrt(summary.total_weight)
        status = status.fail_if(~is_valid | ~jnp.isfinite(rows**2).all(), Status.BAD_PRIOR)
        factor = jnp.concatenate([factor, rows])
    scaled, basis = whiten_factor(factor, order)
    whitening = summary.unscale(scaled)
    status = status.fail_if(~basis.kept.any(), Status.NO_INFORMATION)

    variances = ((factor[1:] * scaled.scale[None]) ** 2).sum(0)
    variances = jnp.where(summary.is_varying, variances, 1)[scaled.order]
    has_residual = basis.pivots > _MAX_COLLINEAR_RESIDUAL * variances
    is_hidden = ~basis.kept & (has_residual | _find_row_residuals(table, whitening))
    column = jnp.where(is_hidden, scaled.order, -1).max()
    status = status.fail_if(column >= 0, Status.ILL_CONDITIONED, second=column)
    return whitening.with_prior(prior), status


def fit_standardization(table: Table) -> tuple[Whitening, StatusRecord]:
    """Validate routing scores, and fit the map that makes their covariance the identity."""
    summary, status = _summarize(lax.stop_gradient(table))
    deviations = jnp.where(summary.is_varying[None], summary.factor[1:], 0)
    whitening = summary.unscale(whiten_factor(deviations, tuple(range(table.n_columns)))[0])
    return dataclasses.replace(whitening, shift=jnp.zeros_like(whitening.shift)), status


class _Summary(NamedTuple):
    """The moments of `scores * scale`.

    Attributes:
        factor: A square root of the second moments, and without its first row of the covariance.
    """

    factor: Float[Array, "d+1 d"]
    mean: Float[Array, " d"]
    is_varying: Bool[Array, " d"]
    scale: Float[Array, " d"]
    weight_unit: Float[Array, ""]
    total_weight: Float[Array, ""]
    n_weighted: Int[Array, ""]
    signed: Bool[Array, ""]

    def unscale(self, scaled: Whitening) -> Whitening:
        """Return the whitening of the scores from that of the scaled scores."""
        units = jnp.log(self.total_weight) + jnp.log(self.weight_unit) - 2 * jnp.log(self.scale)
        return dataclasses.replace(
            scaled,
            origin=self.mean / self.scale,
            scale=self.scale * scaled.scale,
            shift=dot(self.mean * scaled.scale, scaled.matrix),
            log_norms=scaled.log_norms + units[scaled.order],
            weight_unit=self.weight_unit,
            total_weight=self.total_weight,
            n_weighted=self.n_weighted,
            signed=self.signed,
        )


def _summarize(table: Table) -> tuple[_Summary, StatusRecord]:
    (minima, maxima, max_weight, n_weighted, signed), status = validate_table(table)
    sizes = jnp.maximum(maxima, -minima)
    scale = 1 / jnp.where(sizes > 0, jnp.minimum(sizes, np.finfo(table.dtype).max / 16), 1)
    factor = _factor_moments(table, scale, max_weight)
    # The factor's first column is the constant's, which gives the total weight and the mean.
    return _Summary(
        factor=factor[:, 1:] / jnp.abs(factor[0, 0]),
        mean=factor[0, 1:] / factor[0, 0],
        is_varying=(maxima - minima) * scale > 16 * get_epsilon(table.dtype),
        scale=scale,
        weight_unit=max_weight,
        total_weight=factor[0, 0] ** 2,
        n_weighted=n_weighted,
        signed=signed,
    ), status


def _find_row_residuals(table: Table, whitening: Whitening) -> Bool[Array, " d"]:
    """Return along which dropped directions some row has a large component for its size."""
    norms = jnp.abs(whitening.matrix).sum(0)

    def scan_block(block: Array, flags: Array) -> Array:
        scores, weights = table.read_block(block)
        scaled = jnp.where(weights[:, None] != 0, scores * whitening.scale[None], 0)
        tolerance = _MAX_COLLINEAR_RESIDUAL * jnp.abs(scaled).max(1)[:, None] * norms[None]
        return flags | (jnp.abs(dot(scaled, whitening.matrix)) > tolerance)

    n_blocks = jnp.where(whitening.kept.all(), 0, table.n_used_blocks)
    flags = fori_loop(n_blocks, scan_block, jnp.zeros((table.block_size, table.n_columns), bool))
    return table.layout.any(flags.any(0))


def _factor_moments(table: Table, scale: Array, weight_unit: Array) -> Float[Array, "d+1 d+1"]:
    """Return the R factor of `sqrt(|w|) [1, s]` by TSQR, which does not square its condition."""

    def factor_block(block: Array) -> Array:
        roots = jnp.sqrt(jnp.abs(table.read_weights(block)) / weight_unit)[None]
        columns = table.read_columns(block) * scale[:, None]
        columns = jnp.pad(columns, ((1, 0), (0, 0)), constant_values=1)
        return jnp.linalg.qr(jnp.where(roots > 0, roots * columns, 0).T, mode="r")

    def add_group(group: Array, factor: Array) -> Array:
        first = group * _BLOCKS_PER_FACTOR
        n_blocks = (
            table.n_used_blocks
            if table.n_blocks == size
            else jnp.minimum(table.n_used_blocks - first, size)
        )
        factors = map_blocks(lambda block: factor_block(first + block), n_blocks, size)
        return jnp.linalg.qr(jnp.vstack([factors.reshape(-1, width), factor]), mode="r")

    size, width = min(table.n_blocks, _BLOCKS_PER_FACTOR), table.n_columns + 1
    n_groups = count_blocks(table.n_used_blocks, size) if table.n_blocks > size else 1
    zeros = jnp.zeros((width, width), table.dtype)
    local = factor_block(jnp.int32(0)) if size == 1 else fori_loop(n_groups, add_group, zeros)
    return jnp.linalg.qr(table.layout.all_gather(local), mode="r") if table.layout.axes else local
