"""The soft solver's training data: the leaves of a tree, used as a control variate for minibatches.

The log determinant of a minibatch alone is biased and misses rare rows. Leaves avoid both problems,
but assign all their rows alike. The bin sums are therefore those of the leaves, plus a minibatch
estimate of the change from assigning each row individually.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._kernels.blocks import take, take_columns
from scorequant_jax._kernels.linalg import dot
from scorequant_jax._kernels.prng import Seed, fold_in
from scorequant_jax._stats import outliers
from scorequant_jax._stats.moments import build_moment_terms
from scorequant_jax.solvers.base import Problem
from scorequant_jax.solvers.common.tree import grow_tree
from scorequant_jax.solvers.soft.sums import Terms, scatter_terms

_MIN_DEPTH = 11  # 2,048 leaves, which cost as much per step as one minibatch
_MIN_LEAVES_PER_BIN = 16  # keeps leaves small relative to bins
_NUISANCE_RESOLUTION = 0.1  # spends fewer splits on nuisance coordinates, which bins rarely cut
_CORE_WIDTHS = 0.25  # keeps about 90% of a Cauchy coordinate, and 95% of a normal one
_BATCH_SIZE = 1024  # over all devices; small, because it only estimates a correction
_MIN_DEVICE_BATCH_SIZE = 16  # keeps each device's share nonempty on a large mesh
_MAX_RESPONSIBILITIES = 2**22  # bounds the memory of a `[n_bins, n_points]` array and its gradient


class Points(NamedTuple):
    """Points in whitened routing coordinates, and the terms that each adds to its bin."""

    columns: Float[Array, "m n"]
    terms: Terms

    def sum_soft(self, get_responsibilities: Callable[[Array], Array], problem: Problem) -> Terms:
        """Return each bin's sum of the terms, under `get_responsibilities(columns)`."""
        n_chunks = (
            1 << (len(self.terms) * problem.bin_capacity // _MAX_RESPONSIBILITIES).bit_length()
        )
        if n_chunks == 1 or len(self.terms) % n_chunks:  # only leaves, a power of 2, are that many
            return dot(get_responsibilities(self.columns), self.terms)
        chunks = [x.reshape(n_chunks, -1, x.shape[1]) for x in (self.columns.T, self.terms)]
        sum_chunk = jax.checkpoint(lambda chunk: dot(get_responsibilities(chunk[0].T), chunk[1]))
        return lax.map(sum_chunk, chunks).sum(0)

    def sum_hard(self, affine: tuple[Array, Array], problem: Problem) -> Terms:
        """Return each bin's sum of the terms, under the slopes and offsets `affine`."""
        backend = problem.table.backend
        labels = backend.argmax_affine(self.columns.T, affine[0], problem.mask_offsets(affine[1]))
        return backend.segment_sum(self.terms, labels, problem.bin_capacity)


class TrainingSample(NamedTuple):
    """The leaves of a table, and the indices needed to draw minibatches of its rows.

    Attributes:
        leaf_weights: Each leaf's weight in the routing table.
        core_weights: `leaf_weights`, with 0 for the leaves in the tails of any coordinate.
        has_outliers: Whether any leaf is a far outlier.
        leaf_of_row: Each row's leaf index.
        weighted_rows: The indices of the rows with nonzero weight, so that padding does not change
            the minibatches. None for an unweighted table.
        n_weighted: The number of such rows on this device.
    """

    leaves: Points
    leaf_weights: Float[Array, " leaves"]
    core_weights: Float[Array, " leaves"]
    has_outliers: Bool[Array, ""]
    leaf_of_row: Int[Array, " capacity"]
    weighted_rows: Int[Array, " capacity"] | None
    n_weighted: Int[Array, ""]

    @classmethod
    def from_problem(cls, problem: Problem, seed: Seed) -> TrainingSample:
        """Grow a tree on the routing scores, and sum the row terms by leaf."""
        table, routing = problem.table, problem.effective_routing
        depth = max(_MIN_DEPTH, (_MIN_LEAVES_PER_BIN * problem.bin_capacity).bit_length())
        resolution = np.where(routing.interest_mask, 1, _NUISANCE_RESOLUTION)
        resolution = jnp.asarray(resolution, table.dtype)
        tree, leaves = grow_tree(
            routing.table, routing.whitening, resolution, seed, jnp.int32(depth), depth
        )
        columns, leaf_weights = tree.get_leaves(jnp.int32(depth), lax.iota(jnp.int32, 2**depth))
        points = Points(columns, scatter_terms(problem, partial(take, leaves), 2**depth))
        fields = points, leaf_weights, *_trim_leaves(problem, columns, leaf_weights), leaves.ravel()
        if table.weights is None:
            return cls(*fields, None, table.n_rows)
        rows = jnp.flatnonzero(table.weights, size=len(table.weights)).astype(jnp.int32)
        n_weighted = (table.weights != 0).sum(dtype=jnp.int32)
        return cls(*fields, rows, n_weighted)

    def draw_batch(self, problem: Problem, seed: Seed) -> Points:
        """Return random rows with terms `[w x, w]`, then their leaf centers with negated terms."""
        table, routing, layout = problem.table, problem.effective_routing, problem.table.layout
        size = max(_BATCH_SIZE // layout.n_devices, _MIN_DEVICE_BATCH_SIZE)
        draws = fold_in(seed, layout.device * size + lax.iota(jnp.int32, size))
        rows = lax.rem(draws, jnp.maximum(self.n_weighted, 1).astype(jnp.uint32)).astype(jnp.int32)
        if self.weighted_rows is not None:
            rows = take(self.weighted_rows, rows)
        scores, weights = table.take_rows(rows)
        weights *= self.n_weighted.astype(table.dtype) / size
        whitened, _ = problem.whitening.mask_dropped().transform(table.backend, scores, weights)
        routing_scores = take(routing.table.scores, rows)
        columns, _ = routing.whitening.transform(table.backend, routing_scores, weights)
        terms = build_moment_terms(whitened, weights / problem.whitening.weight_unit)
        columns, terms, leaves = layout.all_gather((columns.T, terms, take(self.leaf_of_row, rows)))
        leaf_centers = take_columns(self.leaves.columns.T, leaves)
        return Points(jnp.hstack([columns.T, leaf_centers]), jnp.vstack([terms, -terms]))


def _trim_leaves(problem: Problem, columns: Array, weights: Array) -> tuple[Array, Array]:
    """Return `core_weights` and `has_outliers`. Only bins with a minimum content need them."""
    if problem.table.weights is None and problem.routing is None and problem.constraints is None:
        return weights, jnp.bool_(False)
    quantiles = outliers.compute_tail_quantiles(columns, weights)
    is_far = outliers.find_outliers(columns, quantiles, outliers.FAR_OUTLIER_WIDTHS).any(0)
    is_tail = outliers.find_outliers(columns, quantiles, _CORE_WIDTHS).any(0)
    return jnp.where(is_tail, 0, weights), (is_far & (weights > 0)).any()
