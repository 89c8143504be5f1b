"""The few coordinates in which a channel's bins are trained."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax._stats.outliers import FAR_OUTLIER_WIDTHS, TAIL_MASS

_MAX_FIT_ROWS = 20_000  # enough to estimate a few directions
_SIMPLEX_TOLERANCE = 1e-3  # covers probabilities that were rounded for storage
_MIXTURE_STEPS = 60
_MIN_MIXTURE_WEIGHT = 1e-9  # keeps the denominator positive on the whole simplex
_MIN_EIGENVALUE = 1e-10  # of the correlation matrix; smaller ones are rounding error
_TIE_BREAK = 0.01  # in standard deviations of a column
_RANKING_GROUPS = 24  # enough to rank directions by their information

type Rows = Float[np.ndarray, "n m"]
type Vector = Float[np.ndarray, " n"]
type Affine = Float[np.ndarray, "k q"]
"""Assigns a position `z` to the bin `argmax(affine @ z)`."""


class Frame(NamedTuple):
    """Maps a row `x` to the position `z = h / h[0]`, where `h = [1, x - origin] @ matrix`.

    `h[0]` is positive, so bins that are affine in `z` are affine in `x`. It is 1, except for class
    probabilities, whose likelihood ratios are linear only after this division. `z[1]` is the
    discriminant.
    """

    origin: Float[np.ndarray, " m"]
    matrix: Float[np.ndarray, "1+m q"]

    def transform(self, rows: Rows) -> Float[np.ndarray, "n q"]:
        """Return the position of each row."""
        homogeneous = (rows - self.origin) @ self.matrix[1:] + self.matrix[0]
        return homogeneous / homogeneous[:, :1]

    def build_boundaries(self, affine: Affine) -> Boundaries:
        """Return the bins of `affine` as a function of the rows."""
        coefficients = affine @ self.matrix.T
        return Boundaries(self.origin, coefficients[:, 1:], coefficients[:, 0])  # pyright: ignore


def is_simplex(rows: Rows) -> bool:
    """Return whether `rows` could be class probabilities, of which one may be left out."""
    is_bounded = (rows >= 0).all() and (rows.sum(1) <= 1 + _SIMPLEX_TOLERANCE).all()
    return rows.shape[1] > 1 and bool(is_bounded)


def fit_frame(
    rows: Rows,
    masses: Vector,
    weights: Vector,
    derivatives: Float[np.ndarray, "n d"],
    max_dimension: int,
    are_probabilities: bool = False,
) -> Frame:
    """Find a discriminant, and the other directions along which the derivatives vary most.

    Args:
        rows: The quantizer's input.
        masses: The importance of each row, which is positive.
        weights: The weight of each row.
        derivatives: The derivatives of `weights`, in comparable units. The discriminant is that of
            column 0, unless this column is 0.
        max_dimension: The maximum number of directions.
        are_probabilities: Whether `is_simplex` holds for all rows that will be transformed.
    """
    n_columns, step = rows.shape[1], len(rows) // _MAX_FIT_ROWS + 1
    if n_columns == 1:  # not centered, which would lose precision over many orders of magnitude
        return Frame(np.zeros(1), np.eye(2))
    subset = np.random.default_rng(0).permutation(len(rows))[::step]  # a stride alone could alias
    rows, masses, weights, derivatives = (x[subset] for x in (rows, masses, weights, derivatives))
    derivatives, weights = derivatives * np.where(weights < 0, -1, 1)[:, None], np.abs(weights)
    signal, candidates = derivatives[:, 0], np.eye(n_columns)
    if are_probabilities:
        base, discriminant = _fit_probability_ratio(rows, weights, signal)
        features = inliers = base.transform(rows)[:, 1:]
        candidates = discriminant[None]
    else:
        base = Frame(np.median(rows, axis=0), np.eye(n_columns + 1))
        features = rows - base.origin
        inliers = np.column_stack([_impute_outliers(column) for column in features.T])

    mean = np.average(inliers, 0, masses)
    whitening, inverse = _whiten(inliers - mean, masses)
    if not whitening.size:  # all rows are equal
        return Frame(base.origin, base.matrix[:, :2])
    centered = inliers - weights @ inliers / max(weights.sum(), np.finfo(float).tiny)
    moments = (centered @ whitening).T @ derivatives
    first = np.linalg.svd(moments, full_matrices=False)[0][:, 0]
    discriminant = whitening @ first
    if signal.any():
        regression = whitening @ moments[:, 0]
        if not are_probabilities:  # a small share of the regression separates a column's ties
            sizes = _TIE_BREAK * inliers.std(0) / (np.abs(features @ regression).max() or 1)
            candidates = candidates + np.outer(sizes, regression)
        candidates = np.vstack([candidates, regression])
        values = [_rank_direction(features @ x, masses, weights, signal) for x in candidates]
        discriminant = candidates[np.argmax(values)]
        first = inverse @ discriminant
    complement = np.linalg.svd(first[:, None])[0][:, 1:]
    others = complement @ np.linalg.svd(complement.T @ moments)[0][:, : max_dimension - 1]
    directions = np.column_stack([discriminant / (np.linalg.norm(first) or 1), whitening @ others])
    linear = base.matrix[:, 1:] @ directions - np.outer(base.matrix[:, 0], mean @ directions)
    return Frame(base.origin, np.column_stack([base.matrix[:, 0], linear]))


def _fit_probability_ratio(rows: Rows, weights: Vector, signal: Vector) -> tuple[Frame, Vector]:
    """Fit the signal's share `a @ p / ((a + b) @ p)` in a balanced sample, by minorization.

    Return the frame of the ratios `p / ((a + b) @ p)`, and `a`.
    """
    n_columns = rows.shape[1]
    classes = np.eye(n_columns + 1)[:, 1:]
    if (rows.sum(1) < 1 - _SIMPLEX_TOLERANCE).any():  # add the class that was left out
        remainder = np.r_[1 + 2 * _SIMPLEX_TOLERANCE, -np.ones(n_columns)]
        classes = np.column_stack([classes, remainder])
    probabilities = rows @ classes[1:] + classes[0]
    shares = np.stack([signal.clip(0), (weights - signal.clip(0)).clip(0)])
    mixtures = np.ones((2, classes.shape[1]))
    if shares.any(1).all():
        shares /= shares.sum(1, keepdims=True)
        for _ in range(_MIXTURE_STEPS):
            densities = mixtures @ probabilities.T
            totals = (shares.sum(0) / densities.sum(0)) @ probabilities
            mixtures *= (shares / densities) @ probabilities / (totals + np.finfo(float).tiny)
            mixtures = (mixtures / mixtures.max()).clip(_MIN_MIXTURE_WEIGHT)
    matrix = np.column_stack([classes @ mixtures.sum(0), classes])
    return Frame(np.zeros(n_columns), matrix), mixtures[0]


def _impute_outliers(column: Vector) -> Vector:
    """Move far outliers to the middle. A repeated value, such as a sentinel, counts once."""
    lower, upper = np.quantile(np.unique(column), [TAIL_MASS, 1 - TAIL_MASS], method="nearest")
    distances = np.maximum(lower - column, column - upper)
    is_outlier = (upper > lower) & (distances > FAR_OUTLIER_WIDTHS * (upper - lower))
    return np.where(is_outlier, (lower + upper) / 2, column)


def _whiten(centered: Rows, masses: Vector) -> tuple[Rows, Rows]:
    """Return a matrix that whitens `centered` and drops dependent columns, and its left inverse."""
    scales = np.sqrt(np.average(centered**2, 0, masses))
    is_varying = np.ptp(centered, axis=0) > 0
    inverse_scales = is_varying / np.where(is_varying, scales, 1)
    scaled = centered * inverse_scales
    values, vectors = np.linalg.eigh((scaled.T * masses) @ scaled / masses.sum())
    roots, vectors = np.sqrt(values[values > _MIN_EIGENVALUE]), vectors[:, values > _MIN_EIGENVALUE]
    return inverse_scales[:, None] * vectors / roots, (scales[:, None] * vectors * roots).T


def _rank_direction(values: Vector, masses: Vector, weights: Vector, signal: Vector) -> float:
    """Return the information on `signal` in groups of equal mass along `values`."""
    groups = np.searchsorted(find_quantile_edges(values, masses, _RANKING_GROUPS), values)
    variances, sums = np.bincount(groups, weights + weights**2), np.bincount(groups, signal)
    return float((sums[variances > 0] ** 2 / variances[variances > 0]).sum())


def find_quantile_edges(values: Vector, masses: Vector, n_groups: int) -> Vector:
    """Return at most `n_groups - 1` quantiles, each midway between two distinct values."""
    distinct, indices = np.unique(values, return_inverse=True)
    middles = distinct[:-1] / 2 + distinct[1:] / 2
    if len(distinct) <= n_groups:
        return middles
    masses = np.bincount(indices, masses)
    cumulative = np.cumsum(np.minimum(masses, masses.sum() / n_groups))  # a spike fills one group
    levels = cumulative[-1] * np.arange(1, n_groups) / n_groups
    return middles[np.unique(np.searchsorted(cumulative, levels).clip(max=len(middles) - 1))]
