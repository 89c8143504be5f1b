"""The binned and the full information matrices, in whitened coordinates."""

import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from scorequant_jax._kernels import linalg
from scorequant_jax._kernels.backend import ArrayFunction
from scorequant_jax._kernels.linalg import Basis, change_basis, dot, get_diagonal, get_epsilon
from scorequant_jax._kernels.table import Table
from scorequant_jax._stats.moments import CellMoments, compute_binned_information, compute_moments
from scorequant_jax._stats.whitening import ColumnOrder, Whitening

type Matrix = Float[Array, "d d"]


class Information(eqx.Module):
    """The binned and full information of whitened rows, with the prior added, and their bases.

    A method's `start` is the number of leading coordinates that are profiled out.
    """

    whitening: Whitening
    binned: Matrix
    full: Matrix
    binned_basis: Basis
    full_basis: Basis

    @classmethod
    def from_whitened(cls, binned: Matrix, full: Matrix, whitening: Whitening) -> Self:
        """Add the prior to matrices in the coordinates of `whitening`, and factor them."""
        full = whitening.add_prior(full)
        full_basis = _orthogonalize_kept(full, whitening.kept)
        return cls(whitening, full, full, full_basis, full_basis).with_binned(binned)

    @classmethod
    def from_matrices(cls, binned: Matrix, full: Matrix, order: ColumnOrder) -> Self:
        """Scale and factor matrices that are in the user's units."""
        whitening = Whitening.from_variances(get_diagonal(full), order)
        basis = whitening.scale[:, None] * whitening.matrix
        return cls.from_whitened(change_basis(binned, basis), change_basis(full, basis), whitening)

    def with_binned(self, binned: Matrix) -> Self:
        """Return the information for another binning of the same rows."""
        binned = self.whitening.add_prior(binned)
        basis = _orthogonalize_kept(binned, self.kept)
        return dataclasses.replace(self, binned=binned, binned_basis=basis)

    @property
    def kept(self) -> Bool[Array, " d"]:
        """The mask of coordinates with full information."""
        return self.full_basis.kept

    @property
    def lost(self) -> Bool[Array, " d"]:
        """The mask of coordinates with full information but no binned information."""
        return self.kept & ~self.binned_basis.kept

    @property
    def is_indefinite(self) -> Bool[Array, ""]:
        """Whether signed weights make the full information nonpositive in some direction."""
        return self.whitening.signed & (self.whitening.kept & ~self.kept).any()

    def compute_log_determinant(self, start: int = 0) -> Float[Array, ""]:
        """Return `log det` of the binned Schur complement, in the user's units."""
        logs = self.binned_basis.log_pivots + jnp.where(self.kept, self.whitening.log_norms, 0)
        return jnp.where(self.lost.any(), -jnp.inf, logs[start:].sum())

    def compute_geometric_retention(self, start: int = 0) -> Float[Array, ""]:
        """Return the geometric mean retention of the coordinates from `start`."""
        logs = (self.binned_basis.log_pivots - self.full_basis.log_pivots)[start:]
        mean = logs.sum() / self.kept[start:].sum(dtype=logs.dtype)
        return jnp.where(self.lost[start:].any(), 0, self._clip_to_one(jnp.exp(mean)))

    def compute_arithmetic_retention(self) -> Float[Array, ""]:
        """Return the mean of the retained eigenvalues."""
        trace = get_diagonal(change_basis(self.binned, self.full_basis.axes)).sum()
        return self._clip_to_one(trace / self.kept.sum(dtype=trace.dtype))

    def compute_retained_eigenvalues(self) -> Float[Array, " d"]:
        """Return the eigenvalues of `full⁻¹ binned`, ascending, with 0 for dropped directions."""
        retained = change_basis(self.binned, self.full_basis.axes)
        # Rayleigh quotients have the eigenvalues' gradient, and it stays finite where they repeat.
        _, vectors = jnp.linalg.eigh(lax.stop_gradient(retained), symmetrize_input=False)
        return jnp.maximum(self._clip_to_one((vectors * dot(retained, vectors)).sum(0)), 0)

    def compute_errors_and_correlations(self) -> tuple[Float[Array, " d"], Matrix]:
        """Return both from `binned⁻¹`. An unidentified parameter has `inf` and no correlation."""
        directions = dot(self.whitening.matrix, self.binned_basis.normalized)
        is_measured, sizes = self.binned_basis.kept[None], jnp.abs(directions)
        is_involved = sizes > 8 * get_epsilon(sizes.dtype) ** 0.5 * sizes.max(0, keepdims=True)
        is_unidentified = (is_involved & ~is_measured).any(1)
        directions = jnp.where(is_measured & ~is_unidentified[:, None], directions, 0)
        norms = jnp.sqrt(jnp.where(is_unidentified, 1, (directions**2).sum(1)))
        cosines = dot(directions, directions.T) / norms[:, None] / norms[None]
        errors = jnp.where(is_unidentified, jnp.inf, norms / self.whitening.units)
        return errors, jnp.where(np.eye(len(norms), dtype=bool), 1, cosines)

    def compute_schur_complements(self, start: int) -> tuple[Matrix, Matrix]:
        """Return the binned and the full profiled information, in the user's units."""
        columns = self.whitening.order[start:]

        def profile(matrix: Array, basis: Basis) -> Array:
            explained = dot(matrix, basis.axes[:, :start])
            residual = jnp.pad((matrix - dot(explained, explained.T))[start:, start:], (start, 0))
            return self.whitening.unwhiten_information(residual)[columns][:, columns]

        return profile(self.binned, self.binned_basis), profile(self.full, self.full_basis)

    def _clip_to_one(self, retention: Array) -> Array:
        """Remove rounding error above 1 and keep the gradient. Signed weights may exceed 1."""
        excess = jnp.where(self.whitening.signed, 0, jnp.maximum(retention - 1, 0))
        return retention - lax.stop_gradient(excess)


def _orthogonalize_kept(matrix: Matrix, kept: Bool[Array, " d"]) -> Basis:
    matrix = jnp.where(kept[:, None] & kept[None], matrix, 0)
    error = 16 * get_epsilon(matrix.dtype)
    noise = error * lax.stop_gradient(get_diagonal(matrix)) + error**2
    return linalg.orthogonalize_gram(matrix, noise)


class TableSums(NamedTuple):
    """The sums over whitened rows that give both matrices. They add across chunks."""

    moments: CellMoments
    gram: Matrix

    def compute_variances(self, whitening: Whitening, mc_uncertainty: bool) -> Float[Array, " k"]:
        """Return each bin's count variance, or 0 for a cancelled bin, which then adds nothing."""
        weights, squares = self.moments.weights, self.moments.squared_weights
        variances = compute_count_variance(weights, squares, whitening, mc_uncertainty)
        return jnp.where(whitening.signed & self.moments.cancelled, 0, variances)

    def compute_matrices(self, whitening: Whitening, mc_uncertainty: bool) -> tuple[Matrix, Matrix]:
        """Return the binned and the full information, without the prior."""
        variances = self.compute_variances(whitening, mc_uncertainty)
        binned = compute_binned_information(self.moments.score_sums, variances)
        return binned / whitening.total_weight, self.gram / whitening.total_weight

    def compute_information(self, whitening: Whitening, mc_uncertainty: bool) -> Information:
        """Return both matrices with the prior added, factored."""
        binned, full = self.compute_matrices(whitening, mc_uncertainty)
        return Information.from_whitened(binned, full, whitening)


def compute_count_variance(
    weights: Array, squared_weights: Array, whitening: Whitening, mc_uncertainty: bool
) -> Array:
    """Return each bin's count variance: `weights`, plus `squared_weights` if `mc_uncertainty`."""
    return weights + squared_weights * whitening.weight_unit if mc_uncertainty else weights


def sum_table(
    table: Table, whitening: Whitening, read_assignments: ArrayFunction, n_bins: int
) -> TableSums:
    """Sum the table in one differentiable pass, under `read_assignments(block)`."""

    def sum_block(block: Array) -> TableSums:
        rows, weights = whitening.read_uncentered(table, block)
        moments = compute_moments(table.backend, rows, weights, read_assignments(block), n_bins)
        return TableSums(moments, linalg.compute_gram(rows, weights))

    return table.sum_blocks(sum_block)
