"""Coordinates in which a table's information is the identity, whatever its units."""

import dataclasses
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._kernels import linalg
from scorequant_jax._kernels.backend import Backend, Columns, Rows, Scaling, Vector
from scorequant_jax._kernels.blocks import take
from scorequant_jax._kernels.linalg import Basis, change_basis, dot, get_epsilon
from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax._kernels.table import Table

type ColumnOrder = Int[Array, " d"] | tuple[int, ...]


class Whitening(eqx.Module):
    """The map `x = (score - origin) * scale @ matrix`. The whitened score is `x + shift`.

    It is triangular in `order`, so the last coordinates are the efficient scores of the last
    columns. A column that the earlier ones explain is not `kept`: its coordinate is the residual,
    near 0. The origin is the mean, so that an offset costs no precision.

    Retention is invariant under this map, and information is measured after it. So the map need not
    be exact, and has no gradient. It whitens the information under `abs(weights)`, plus the prior.

    Attributes:
        log_norms: The log of each coordinate's information, in the user's units.
        total_weight: The sum of `abs(weights) / weight_unit`.
        signed: Whether any weight is negative.
        prior: The prior information in whitened coordinates. It keeps its gradient.
    """

    origin: Float[Array, " d"]
    scale: Float[Array, " d"]
    matrix: Float[Array, "d d"]
    inverse: Float[Array, "d d"]
    shift: Float[Array, " d"]
    kept: Bool[Array, " d"]
    log_norms: Float[Array, " d"]
    weight_unit: Float[Array, ""]
    total_weight: Float[Array, ""]
    n_weighted: Int[Array, ""]
    signed: Bool[Array, ""]
    order: Int[Array, " d"]
    prior: Float[Array, "d d"] | None = None

    @classmethod
    def from_variances(cls, variances: Float[Array, " d"], order: ColumnOrder) -> Self:
        """Return the map that only reorders the columns and scales `variances` to 1."""
        variances, order = lax.stop_gradient(variances), jnp.asarray(order, jnp.int32)
        kept, variances = variances > 0, jnp.where(variances > 0, variances, 1)
        permutation = (lax.iota(jnp.int32, len(order))[:, None] == order[None]).astype(
            variances.dtype
        )
        zeros, one = jnp.zeros_like(variances), jnp.ones((), variances.dtype)
        return cls(
            origin=zeros,
            scale=lax.rsqrt(variances),
            matrix=permutation,
            inverse=permutation.T,
            shift=zeros,
            kept=take(kept, order),
            log_norms=jnp.log(take(variances, order)),
            weight_unit=one,
            total_weight=one,
            n_weighted=jnp.int32(0),
            signed=jnp.bool_(False),
            order=order,
        )

    @property
    def rank(self) -> Int[Array, ""]:
        """The number of directions that carry information."""
        return self.kept.sum(dtype=jnp.int32)

    @property
    def scaling(self) -> Scaling:
        """The elementwise part of the map."""
        return Scaling(self.origin, self.scale, self.weight_unit)

    @property
    def units(self) -> Float[Array, " d"]:
        """The factors from scaled columns to square roots of information in the user's units."""
        return jnp.sqrt(self.weight_unit) / self.scale * jnp.sqrt(self.total_weight)

    def transform(self, backend: Backend, scores: Rows, weights: Vector) -> tuple[Columns, Vector]:
        """Return the coordinates `x` by column, and `abs(weights) / weight_unit`."""
        columns = backend.project_rows(scores, weights, self.scaling, self.matrix)
        return columns, jnp.abs(weights) / self.weight_unit

    def read_block(self, table: Table, block: Array) -> tuple[Columns, Vector]:
        """Return `transform` of one block."""
        scores, weights = table.read(table.scores, block), table.read_weights(block)
        return self.transform(table.backend, scores, weights)

    def read_uncentered(self, table: Table, block: Array) -> tuple[Rows, Vector]:
        """Return one block's whitened scores `x + shift` by row, and its signed scaled weights."""
        rows = self.read_block(table, block)[0].T + self.shift[None]
        return rows, table.read_weights(block) / self.weight_unit

    def compute_importance(self, table: Table, block: Array) -> Vector:
        """Return one block's sampling importance: half by weight and half by information."""
        columns, weights = self.read_block(table, block)
        rank = jnp.maximum(self.rank, 1).astype(weights.dtype)
        return weights * (1 + linalg.sum_columns(columns**2) / rank)

    def mask_dropped(self) -> Self:
        """Return this map with the dropped coordinates at exactly 0."""
        matrix = jnp.where(self.kept[None], self.matrix, 0)
        return dataclasses.replace(self, matrix=matrix, shift=jnp.where(self.kept, self.shift, 0))

    def with_prior(self, prior: Float[Array, "d d"] | None) -> Self:
        """Return this map with `prior`, which is in the user's units."""
        if prior is None:
            return self
        scaled = prior.astype(self.scale.dtype) / self.units[:, None] / self.units[None]
        return dataclasses.replace(self, prior=change_basis(scaled, self.mask_dropped().matrix))

    def add_prior(self, information: Float[Array, "d d"]) -> Float[Array, "d d"]:
        """Return the whitened `information` plus the prior."""
        return information if self.prior is None else information + self.prior

    def unwhiten_information(self, information: Float[Array, "d d"]) -> Float[Array, "d d"]:
        """Return the whitened `information` in the user's units."""
        scaled = change_basis(information, self.inverse)
        return (scaled + scaled.T) / 2 * self.units[:, None] * self.units[None]

    def unwhiten_vectors(self, vectors: Rows) -> Rows:
        """Invert the linear part of the map."""
        return dot(vectors, self.inverse) / self.scale[None]

    def unwhiten_boundaries(self, slopes: Rows, offsets: Vector) -> Boundaries:
        """Return the boundaries on scores that have `slopes` and `offsets` on `x`."""
        return Boundaries(self.origin, dot(slopes, self.matrix.T) * self.scale[None], offsets)


def whiten_factor(factor: Rows, order: ColumnOrder) -> tuple[Whitening, Basis]:
    """Return the map with origin 0 that whitens `factor.T @ factor`, and its basis."""
    scaling = Whitening.from_variances((factor**2).sum(0), order)
    columns = dot(factor * scaling.scale[None], scaling.matrix)
    # The smallest squared residual of a unit column that counts as a direction.
    floor = (32 * get_epsilon(factor.dtype)) ** 2 if factor.dtype == np.float32 else 1e-24
    basis = linalg.orthogonalize_factor(columns, jnp.full_like(scaling.scale, floor))
    identity = jnp.eye(len(order), dtype=factor.dtype)
    inverse = lax.linalg.triangular_solve(basis.normalized, identity, left_side=True)
    return dataclasses.replace(
        scaling,
        matrix=dot(scaling.matrix, basis.normalized),
        inverse=dot(inverse, scaling.inverse),
        kept=basis.kept,
        log_norms=scaling.log_norms + basis.log_pivots,
    ), basis
