"""Small dense linear algebra with a fixed-shape rank mask, differentiable at any rank."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from scorequant_jax._kernels.blocks import fori_loop, read_slice, select, take

MAX_UNROLLED_TERMS = 16  # longer unrolled sums take too long to compile
_MAX_CPU_PIVOTS = 4  # above this, a loop compiles faster. An accelerator would run it more slowly.
_MAX_ELIMINATED_SIZE = 16  # above this, LAPACK and a closed-form derivative are much faster
_COORDINATES_PER_PASS = 4  # of a distance; more would evict each other from the cache
# A product this small fuses with its neighbors as a multiply and a sum, so less is compiled.
_MAX_FUSED_INNER_SIZE, _MAX_FUSED_PRODUCTS = 32, 4096


def dot(left: Array, right: Array) -> Array:
    """Return a matrix product in full precision, which is not a GPU's default."""
    is_short = left.ndim == right.ndim == 2 and len(right) <= _MAX_FUSED_INNER_SIZE
    if is_short and left.size * right.shape[1] <= _MAX_FUSED_PRODUCTS:
        return (left[:, :, None] * right[None]).sum(1)
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def sum_unrolled(terms: Sequence[Any]) -> Any:
    """Return the sum of `terms` as an elementwise expression, which fuses with its consumers."""
    return sum(terms[1:], terms[0]) if terms else 0


def sum_columns(columns: Float[Array, "d n"]) -> Any:
    """Return `columns.sum(0)`, unrolled if `d` is small."""
    is_short = len(columns) <= MAX_UNROLLED_TERMS
    return sum_unrolled(jnp.unstack(columns)) if is_short else columns.sum(0)


def compute_gram(rows: Float[Array, "n d"], weights: Float[Array, " n"]) -> Float[Array, "d d"]:
    """Return `rows.T @ diag(weights) @ rows`."""
    return dot(weights[None] * rows.T, rows)


def compute_distances(
    points: Float[Array, "d m"],
    columns: Float[Array, "d n"],
    start: Any = 0,
    size: int | None = None,
) -> Float[Array, "m size"]:
    """Return the squared distances from `points` to `size` of `columns`, by default all.

    This form suits a CPU. It sums differences: expanding the square loses close pairs' precision.
    """

    def sum_coordinates(first: Array, count: int) -> Array:
        index, shape = (first, jnp.int32(start)), (count, size or columns.shape[1])
        others = lax.dynamic_slice(columns, index, shape, allow_negative_indices=False)
        pairs = zip(*map(jnp.unstack, (read_slice(points, first, count), others)), strict=True)
        return sum_unrolled([(a[:, None] - b[None]) ** 2 for a, b in pairs])

    def add_pass(index: Array, total: Array) -> Array:
        first = n_leading + index * _COORDINATES_PER_PASS
        return total + sum_coordinates(first, _COORDINATES_PER_PASS)

    n_passes = max(len(points) // _COORDINATES_PER_PASS - 1, 0)
    n_leading = len(points) - n_passes * _COORDINATES_PER_PASS
    total = fori_loop(n_passes, add_pass, sum_coordinates(jnp.int32(0), n_leading))
    return lax.optimization_barrier(total)


def change_basis(matrix: Float[Array, "d d"], basis: Float[Array, "d e"]) -> Float[Array, "e e"]:
    """Return `basis.T @ matrix @ basis`."""
    return dot(basis.T, dot(matrix, basis))


def get_epsilon(dtype: DTypeLike) -> float:
    """Return the machine epsilon of `dtype`."""
    return float(np.finfo(np.dtype(dtype)).eps)


def get_diagonal(matrix: Float[Array, "d d"]) -> Float[Array, " d"]:
    """Return the diagonal as a strided slice, which fuses where `jnp.diagonal` does not."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """Return the quotient, with a value and a gradient of 0 where `denominator` is 0."""
    is_nonzero = denominator != 0
    return jnp.where(is_nonzero, numerator / jnp.where(is_nonzero, denominator, 1), 0)


class Basis(NamedTuple):
    """A Gram-Schmidt basis: each column's residual after regression on the earlier kept columns.

    Attributes:
        vectors: Unit upper triangular. Column `j` holds the coefficients of residual `j`.
        pivots: The residuals' squared norms. Their product is the determinant, and the product of
            the last few is the determinant of a Schur complement.
        floors: The smallest pivots that can be distinguished from rounding error.
    """

    vectors: Float[Array, "d d"]
    pivots: Float[Array, " d"]
    floors: Float[Array, " d"]

    @property
    def kept(self) -> Bool[Array, " d"]:
        """The mask of columns that are linearly independent of the earlier ones."""
        return self.pivots > self.floors

    @property
    def log_pivots(self) -> Float[Array, " d"]:
        """The logarithms of the kept pivots, and 0 for the others."""
        return jnp.log(jnp.where(self.kept, self.pivots, 1))

    @property
    def normalized(self) -> Float[Array, "d d"]:
        """The vectors, with the kept ones scaled to give residuals of norm 1."""
        return self.vectors * lax.rsqrt(jnp.where(self.kept, self.pivots, 1))[None]

    @property
    def axes(self) -> Float[Array, "d d"]:
        """`normalized`, with zeros for the dropped vectors: a square root of the pseudoinverse."""
        return jnp.where(self.kept[None], self.normalized, 0)


def orthogonalize_gram(gram: Float[Array, "d d"], noise: Float[Array, " d"]) -> Basis:
    """Orthogonalize columns from their Gram matrix. `noise` is the error of its diagonal."""
    if len(gram) > _MAX_ELIMINATED_SIZE:
        return _create_basis(*_orthogonalize_wide(gram, noise), noise)
    reduced, vectors = _run_gram_schmidt(gram, take, noise)
    return _create_basis(vectors, get_diagonal(reduced), noise)


def _create_basis(vectors: Array, pivots: Array, noise: Array) -> Basis:
    return Basis(vectors, pivots, (noise[:, None] * vectors**2).sum(0))


@jax.custom_jvp
def _orthogonalize_wide(gram: Array, noise: Array) -> tuple[Array, Array]:
    """Return the vectors and pivots from a Cholesky factor or, below full rank, by elimination."""
    lower = lax.linalg.cholesky(gram, symmetrize_input=False)
    roots = get_diagonal(lower)
    options = {"left_side": True, "lower": True, "transpose_a": True}
    vectors = jnp.triu(lax.linalg.triangular_solve(lower, jnp.diag(roots), **options), 1)
    basis = _create_basis(vectors + np.eye(len(gram), dtype=gram.dtype), roots**2, noise)
    is_full_rank = basis.kept.all()  # false for NaN, which a failed factorization gives
    # Under `vmap`, a loop of no steps is skipped, where `cond` would run both branches.
    n_steps = jnp.where(is_full_rank, 0, jnp.int32(len(gram) - 1))
    reduced, vectors = _run_gram_schmidt(gram, take, noise, n_steps)
    return select(is_full_rank, basis[:2], (vectors, get_diagonal(reduced)))


@_orthogonalize_wide.defjvp
def _differentiate_basis(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    """Each vector changes by the earlier kept ones, so that it stays orthogonal to them."""
    basis = _create_basis(*_orthogonalize_wide(*primals), primals[1])
    change = change_basis((tangents[0] + tangents[0].T) / 2, basis.vectors)
    kept_pivots = jnp.where(basis.kept, basis.pivots, 0)
    vectors = -dot(basis.vectors, safe_divide(jnp.triu(change, 1), kept_pivots[:, None]))
    return basis[:2], (vectors, get_diagonal(change))


def orthogonalize_factor(factor: Float[Array, "n d"], noise: Float[Array, " d"]) -> Basis:
    """Return `orthogonalize_gram(factor.T @ factor)` without squaring the condition number."""
    reduced, vectors = _run_gram_schmidt(
        factor, lambda matrix, j: (take(matrix.T, j)[:, None] * matrix).sum(0), noise
    )
    return _create_basis(vectors, (reduced**2).sum(0), noise)


def compute_pivot_changes(change: Float[Array, "d d"]) -> Float[Array, " d"]:
    """Return the pivots of `I + change`, minus 1, in full precision for any size of `change`."""
    columns = lax.iota(jnp.int32, len(change))
    reduced, _ = _run_gram_schmidt(
        change, lambda matrix, j: take(matrix, j) + (columns == j).astype(matrix.dtype), None
    )
    return get_diagonal(reduced)


def _run_gram_schmidt(
    matrix: Array,
    get_products: Callable[[Array, Array], Array],
    noise: Array | None,
    n_steps: Any = None,
) -> tuple[Array, Array]:
    """`get_products(matrix, j)` gives the inner products of column `j` with every column."""
    size = matrix.shape[1]

    def eliminate(j: Any, stacked: Array) -> Array:
        column, products = take(stacked.T, j), get_products(stacked[:-size], j)
        pivot = take(products, j)
        is_kept = pivot > (0 if noise is None else (noise * column[-size:] ** 2).sum())
        is_later = lax.iota(jnp.int32, size) > j
        coefficients = jnp.where(is_kept & is_later, products / jnp.where(is_kept, pivot, 1), 0)
        return stacked - column[:, None] * coefficients[None]

    identity = np.eye(size, dtype=matrix.dtype)
    stacked = jnp.concatenate([matrix, identity])
    if size > (_MAX_CPU_PIVOTS if jax.default_backend() == "cpu" else MAX_UNROLLED_TERMS):
        stacked = fori_loop(size - 1 if n_steps is None else n_steps, eliminate, stacked)
    else:
        stacked = functools.reduce(lambda x, j: eliminate(j, x), range(size - 1), stacked)
    return stacked[:-size], stacked[-size:]
