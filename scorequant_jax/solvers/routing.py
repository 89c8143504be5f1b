"""A quantizer's input, in coordinates that are well conditioned for training."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._kernels.linalg import dot, safe_divide
from scorequant_jax._kernels.table import Table
from scorequant_jax._stats import outliers
from scorequant_jax._stats.preparation import fit_standardization
from scorequant_jax._stats.whitening import Whitening
from scorequant_jax.criteria.base import Criterion

_QUANTILE_ROWS = 2048  # enough to estimate the fences, which are far from the quantiles


class Routing(eqx.Module):
    """The rows that a quantizer labels: the true scores, or routing scores that estimate them.

    Attributes:
        table: The rows. Routing scores are weighted by the importance of their true scores,
            because the most informative events often have the smallest weights.
        whitening: With several routing columns, its first coordinates are a linear prediction of
            the whitened true scores, and the rest are the standardized columns. Far outliers
            influence neither. Only the map to these coordinates is meaningful.
        dtype: The input dtype of the rows, in which the quantizer labels them.
        interest_mask: Whether each coordinate corresponds to a parameter of interest.
    """

    table: Table
    whitening: Whitening
    dtype: Any = eqx.field(static=True)
    interest_mask: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def from_scores(cls, table: Table, whitening: Whitening, criterion: Criterion) -> Routing:
        """Return the routing of a quantizer whose input is the true scores."""
        interest_mask = tuple(criterion._get_interest_mask(table.n_columns).tolist())
        return cls(table, whitening.mask_dropped(), table.dtype, interest_mask)

    def with_routing_scores(
        self, rows: Float[Array, "capacity m"], status: StatusRecord
    ) -> tuple[Routing, StatusRecord]:
        """Return the routing for input `rows`, whose true scores are `self.table`."""
        truth, true_whitening = lax.stop_gradient((self.table, self.whitening))
        importance = truth.map_blocks(lambda i: true_whitening.compute_importance(truth, i))
        scores = lax.stop_gradient(rows).astype(truth.dtype)
        table = dataclasses.replace(truth, scores=scores, weights=importance)
        inliers = table if table.n_columns == 1 else _impute_outliers(table)
        whitening, record = fit_standardization(inliers)
        whitening = whitening.mask_dropped()
        status = status.fail_if(~record.is_ok, Status.BAD_ROUTING, record.record[1])
        if table.n_columns == 1:
            return Routing(table, whitening, rows.dtype, (True,)), status

        def compute_cross_moment(block: Array) -> Array:
            columns, weights = whitening.read_block(inliers, block)
            return dot(columns * weights[None], true_whitening.read_block(truth, block)[0].T)

        slopes = table.sum_blocks(compute_cross_moment) / whitening.total_weight
        rms_norm = jnp.sqrt((slopes[:, np.array(self.interest_mask)] ** 2).sum(0).mean())
        matrix = dot(whitening.matrix, safe_divide(slopes, rms_norm))
        whitening = dataclasses.replace(whitening, matrix=jnp.hstack([matrix, whitening.matrix]))
        interest_mask = self.interest_mask + (False,) * table.n_columns
        return Routing(table, whitening, rows.dtype, interest_mask), status


def _impute_outliers(table: Table) -> Table:
    """Return `table` with each finite far outlier moved to the middle of its column."""
    assert table.weights is not None
    cumulative = jnp.cumsum(table.weights)
    levels = (lax.iota(table.dtype, _QUANTILE_ROWS) + 0.5) / _QUANTILE_ROWS * cumulative[-1]
    indices = jnp.minimum(jnp.searchsorted(cumulative, levels), len(cumulative) - 1)
    rows, weights = table.layout.all_gather(table.take_rows(indices))
    quantiles = outliers.compute_tail_quantiles(rows.T, (weights > 0).astype(table.dtype))
    is_outlier = outliers.find_outliers(table.scores.T, quantiles, outliers.FAR_OUTLIER_WIDTHS)
    middle = (quantiles[0] / 2 + quantiles[1] / 2)[None]
    scores = jnp.where(is_outlier.T & jnp.isfinite(table.scores), middle, table.scores)
    return dataclasses.replace(table, scores=scores)
