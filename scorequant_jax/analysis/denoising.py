"""Removal of simulation noise from derivatives that are differences of samples.

Such noise looks like information on the nuisance parameter, and an optimizer would seek it out.
The relative derivative is expanded in orthogonal polynomials of the leaves' positions. Each degree,
and the remainder, is scaled by the share of its power that is not noise (a Wiener filter). The
noise is the scatter between folds of events. A fold holds all shifted copies of its events, so this
is right both for paired and for independent samples.
"""

import itertools
import math

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

_MAX_POLYNOMIALS, _MAX_DEGREE = 70, 12
_MIN_EIGENVALUE = 1e-9  # a polynomial with a smaller new component depends on the earlier ones
_MAX_NORMAL_SCORE = 2.5  # limits the leverage of the outermost leaves
_MAGNITUDE_FLOOR = 0.01  # relative to the median leaf; a leaf may hold only varied events


class Denoiser:
    """The filter for the leaves at `positions`, whose affected events have `magnitudes`."""

    def __init__(
        self,
        positions: Float[np.ndarray, "leaves q"],
        masses: Float[np.ndarray, " leaves"],
        magnitudes: Float[np.ndarray, " leaves"],
    ):
        typical = np.median(magnitudes[magnitudes > 0]) if magnitudes.any() else 1.0
        self._magnitudes = magnitudes = magnitudes + _MAGNITUDE_FLOOR * typical
        shares = magnitudes / magnitudes.sum()
        scores = np.column_stack([_compute_normal_scores(x, masses) for x in positions.T[1:]])
        n_axes, self._bases = scores.shape[1], [np.ones((len(scores), 1))]
        for degree in range(1, _MAX_DEGREE + 1):
            if math.comb(n_axes + degree, degree) > _MAX_POLYNOMIALS:
                break
            powers = itertools.combinations_with_replacement(range(n_axes), degree)
            block = np.column_stack([scores[:, axes].prod(1) for axes in powers])
            block /= np.sqrt(shares @ block**2) + np.finfo(float).tiny
            for lower in 2 * [np.hstack(self._bases)]:  # twice, for numerical orthogonality
                block -= lower @ ((lower.T * shares) @ block)
            values, vectors = np.linalg.eigh((block.T * shares) @ block)
            is_new = values > _MIN_EIGENVALUE
            self._bases.append(block @ (vectors[:, is_new] / np.sqrt(values[is_new])))

    def filter(self, folds: Float[np.ndarray, "folds leaves"]) -> Float[np.ndarray, " leaves"]:
        """Return the sum of a derivative over `folds`, with less noise."""
        shares, remainder = self._magnitudes / self._magnitudes.sum(), folds.copy()
        filtered = np.zeros(folds.shape[1])
        for degree, basis in enumerate(self._bases):
            coefficients = folds @ basis
            component = shares * (coefficients @ basis.T)
            filtered += (_compute_gain(coefficients) if degree else 1) * component.sum(0)
            remainder -= component
        return filtered + _compute_gain(remainder / np.sqrt(shares)) * remainder.sum(0)


def draw_derivatives(
    folds: Float[np.ndarray, "folds bins"],
    filtered: Float[np.ndarray, " bins"],
    n_draws: int,
    rng: np.random.Generator,
) -> Float[np.ndarray, "draws bins"]:
    """Draw a derivative as independent simulations would give it.

    Their mean is `filtered`, plus the share of its difference from the data that is not noise.
    """
    residuals = folds - filtered / len(folds)
    noise = np.sqrt(len(folds) * folds.var(0, ddof=1)) * rng.normal(size=(n_draws, len(filtered)))
    return filtered + _compute_gain(residuals) * residuals.sum(0) + noise


def _compute_gain(folds: Float[np.ndarray, "folds n"]) -> float:
    """Return the share of the squared norm of `folds.sum(0)` that is not noise."""
    power, noise = (folds.sum(0) ** 2).sum(), len(folds) * folds.var(0, ddof=1).sum()
    return 1 - noise / power if power > noise else 0.0


def _compute_normal_scores(values: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Map `values` monotonically to a standard normal distribution under `masses`."""
    indices = np.unique(values, return_inverse=True)[1]
    shares = np.bincount(indices, masses) / masses.sum()
    scores = ndtri((shares.cumsum() - shares / 2).clip(0, 1))
    return scores.clip(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE)[indices]
