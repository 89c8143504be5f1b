"""The per-bin sufficient statistics from which the soft solver computes its objective."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._kernels.blocks import fori_loop
from scorequant_jax._kernels.linalg import get_epsilon, safe_divide
from scorequant_jax._stats.moments import build_moment_terms, is_cancelled
from scorequant_jax.solvers.base import Problem

_TOLERANCE_ULPS = 256  # allows for the rounding error of a bin's sum of weights

Terms = Float[Array, "n terms"]


class BinSums(NamedTuple):
    """Sums over the rows of each bin, with weights `w` in units of `whitening.weight_unit`.

    Attributes:
        moments: Sum of `[w x, w]`.
        squares: Sum of `w²`.
        magnitudes: Sum of `|w|`.
        yields: Sum of `w` for each process that has a minimum yield.
        null_weights: With routing scores, the sum of `w` over the rows whose score is exactly 0,
            for each column of interest. In truth-level scores, these rows are the background.
        null_squares: Sum of `w²` over the same rows.
    """

    moments: Float[Array, "k d+1"]
    squares: Float[Array, " k"]
    magnitudes: Float[Array, " k"]
    yields: Float[Array, "k processes"]
    null_weights: Float[Array, "k interest"]
    null_squares: Float[Array, "k interest"]

    @classmethod
    def from_terms(cls, problem: Problem, terms: Terms) -> BinSums:
        """Split the columns of `terms`, which are sums of `_build_row_terms`, into fields."""
        n_yields = 0 if problem.constraints is None else len(problem.constraints.codes)
        widths = [problem.table.n_columns + 1, 1, 1, n_yields, len(_get_null_columns(problem))]
        moments, squares, magnitudes, *rest = jnp.split(terms, np.cumsum(widths), axis=1)
        return cls(moments, squares[:, 0], magnitudes[:, 0], *rest)

    @property
    def weights(self) -> Float[Array, " k"]:
        """Sum of `w`."""
        return self.moments[:, -1]

    @property
    def effective_counts(self) -> Float[Array, " k"]:
        """`(Σw)² / Σw²`."""
        return self.weights * safe_divide(self.weights, self.squares)

    def compute_constrained(self, problem: Problem) -> Float[Array, "k 2+processes"]:
        """Return each bin's weight, effective count and yields, ordered as `constraints.values`."""
        unit = problem.whitening.weight_unit
        return jnp.column_stack([self.weights * unit, self.effective_counts, self.yields * unit])

    def find_infeasible_bins(self, problem: Problem) -> Bool[Array, " k"]:
        """Mask the bins that are empty, cancelled or below a minimum, allowing for rounding."""
        is_weighted = problem.table.weights is not None
        tolerance = _TOLERANCE_ULPS * get_epsilon(self.squares.dtype) if is_weighted else 0
        infeasible = is_cancelled(self.weights, self.magnitudes)
        if problem.constraints is None:
            return infeasible
        minima = problem.constraints.values[None] * (1 + tolerance)
        return infeasible | (self.compute_constrained(problem) < minima).any(1)


def _get_null_columns(problem: Problem) -> Int[Array, " interest"]:
    start = problem.criterion._count_nuisance(problem.table.n_columns)
    return problem.whitening.order[start : 0 if problem.routing is None else None]


def _build_row_terms(problem: Problem, block: Int[Array, ""]) -> Terms:
    """Return the terms that each row of `block` adds to its bin's `BinSums`."""
    table, constraints = problem.table, problem.constraints
    whitening = problem.whitening.mask_dropped()
    columns, _ = whitening.read_block(table, block)
    weights = table.read_weights(block)[:, None] / whitening.weight_unit
    terms = [build_moment_terms(columns, weights[:, 0]), weights**2, jnp.abs(weights)]
    if constraints is not None and constraints.row_codes is not None:
        codes = table.read(constraints.row_codes.value, block)
        terms.append(jnp.where(codes[:, None] == constraints.codes[None], weights, 0))
    is_null = table.read(table.scores, block)[:, _get_null_columns(problem)] == 0
    null_weights = jnp.where(is_null, weights, 0)
    return jnp.hstack([*terms, null_weights, null_weights**2])


def sum_terms(problem: Problem, get_labels: Callable[[Array], Array], n_labels: int) -> Terms:
    """Sum the row terms by label in one pass. `get_labels(block)` returns a block's labels."""

    def sum_block(block: Array) -> Array:
        terms = _build_row_terms(problem, block)
        return problem.table.backend.segment_sum(terms, get_labels(block), n_labels)

    return problem.table.sum_blocks(sum_block)


def scatter_terms(problem: Problem, get_labels: Callable[[Array], Array], n_labels: int) -> Terms:
    """Compute `sum_terms` without compensated summation, for many labels with few rows each."""
    table, build_terms = problem.table, partial(_build_row_terms, problem)
    width = jax.eval_shape(build_terms, np.int32(0)).shape[1]
    sums = fori_loop(
        table.n_used_blocks,
        lambda block, sums: table.backend.segment_add(sums, build_terms(block), get_labels(block)),
        table.backend.allocate_sums(n_labels, width, table.dtype),
    )
    return table.layout.sum(sums[:, :width])
