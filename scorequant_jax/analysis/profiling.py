"""The error on one parameter, with all others profiled."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_RIDGE = 1e-11  # relative to the diagonal; gives an unidentified parameter a finite variance
_MAX_VARIANCE_INFLATION = 1e9  # by profiling; beyond it, the variance is due to `_RIDGE`

type Factors = Float[np.ndarray, "rows d"]
"""Rows whose Gram matrix is the binned information."""


class Profile(NamedTuple):
    """A fit's `prior` information on each parameter, and the index of the parameter of interest."""

    prior: Float[np.ndarray, " d"]
    interest: int

    def compute_covariance(self, factors: Factors) -> Float[np.ndarray, "d d"]:
        """Return the covariance of all parameters."""
        return np.linalg.inv(self._build_information(factors))

    def compute_direction(self, factors: Factors) -> tuple[float, Float[np.ndarray, " d"]]:
        """Return the variance of the parameter of interest, and its efficient score's weights."""
        unit = np.arange(len(self.prior)) == self.interest
        column = np.linalg.solve(self._build_information(factors), unit.astype(float))
        return float(column[self.interest]), column / column[self.interest]

    def compute_error(self, factors: Factors) -> float:
        """Return the standard error of the parameter of interest, or inf if it is unidentified."""
        variance = self.compute_direction(factors)[0]
        information = (factors[:, self.interest] ** 2).sum() + self.prior[self.interest]
        is_identified = 0 < variance * information < _MAX_VARIANCE_INFLATION
        return variance**0.5 if is_identified else np.inf

    def _build_information(self, factors: Factors) -> Float[np.ndarray, "d d"]:
        information = factors.T @ factors
        diagonal = np.diagonal(information) + self.prior
        np.fill_diagonal(information, np.where(diagonal > 0, (1 + _RIDGE) * diagonal, _RIDGE))
        return information
