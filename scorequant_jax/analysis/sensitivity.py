"""The asymptotic error, significance and limit of the likelihood that `Templates` export."""

import functools
import math
from statistics import NormalDist

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

from scorequant_jax.analysis.histfactory import Model, Parameters
from scorequant_jax.analysis.templates import Templates

_CONFIDENCE_LEVEL = 0.95
_MAX_PULL = 5  # pyhf's bound on a constrained parameter
_MAX_DOUBLINGS = 20  # of the bracket of the limit
_MIN_YIELD_RATIO = 1e-9  # to the nominal yield; keeps the likelihood finite at extreme pulls


class Sensitivity:
    """The profile likelihood of `templates`, on Asimov data (Cowan et al., 2011)."""

    def __init__(self, templates: Templates, interest: str):
        workspace = templates.to_dict(interest)
        self._channels, self._is_factor = list(templates.channels), interest in templates.factors
        self.model = Model(workspace, workspace["measurements"][0], interest)
        self._nominal, jacobian = self._evaluate(self.model.inits)
        variances = bool(templates.mc_uncertainty) * templates.variances.sum(0)
        self._relative_variances = variances / self._nominal**2
        self.factors = jacobian / np.sqrt(self._nominal + variances)[:, None]
        self.error = self.model.profile.compute_error(self.factors)

    @functools.cached_property
    def significance(self) -> float:
        """The median significance of the nominal signal, or NaN if the interest is no factor."""
        return (
            self._compute_test_statistic(0, self._nominal) ** 0.5 if self._is_factor else math.nan
        )

    @functools.cached_property
    def limit(self) -> float:
        """The median CLs upper limit without signal, or NaN if the interest is no factor."""
        if not self._is_factor:
            return math.nan
        values, threshold = (
            self.model.inits.copy(),
            NormalDist().inv_cdf((1 + _CONFIDENCE_LEVEL) / 2),
        )
        values[self.model.profile.interest] = 0
        counts, upper = self._evaluate(values)[0], threshold * self.error

        @functools.cache
        def compute_excess(value: float) -> float:
            return (self._compute_test_statistic(value, counts) ** 0.5 if value else 0) - threshold

        for _ in range(_MAX_DOUBLINGS if math.isfinite(upper) else 0):
            if compute_excess(upper) > 0:
                return optimize.root_scalar(compute_excess, bracket=(0, upper), rtol=1e-4).root
            upper *= 2
        return math.inf

    def _evaluate(self, values: Parameters) -> tuple[np.ndarray, Float[np.ndarray, "bins d"]]:
        parts = [self.model.evaluate_channel(name, values) for name in self._channels]
        return np.concatenate([x.sum(0) for x, _ in parts]), np.vstack([x for _, x in parts])

    def _compute_test_statistic(self, value: float, counts: np.ndarray) -> float:
        """Return the least deviance from `counts` with the parameter of interest at `value`."""
        (prior, interest), inits = self.model.profile, self.model.inits
        prior, start = np.delete(prior, interest), np.delete(inits, interest)
        counts, variances = counts.clip(0), self._relative_variances

        def linearize(nuisance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return residuals whose squares sum to the deviance, and their Jacobian."""
            yields, jacobian = self._evaluate(np.insert(nuisance, interest, value))
            yields = np.maximum(yields, _MIN_YIELD_RATIO * self._nominal)
            # Each bin's `staterror` factor has a closed form (Barlow and Beeston, 1993).
            half = (1 - yields * variances) / 2
            factors = half + np.sqrt(half**2 + counts * variances)
            deviances = 2 * special.kl_div(counts, factors * yields)
            deviances += (factors - 1) ** 2 / np.where(variances > 0, variances, 1)
            residuals = np.sign(yields - counts) * np.sqrt(deviances.clip(0))
            slopes = 1 / np.sqrt(yields + variances * yields**2)  # the limit at a residual of 0
            np.divide(factors - counts / yields, residuals, out=slopes, where=abs(residuals) > 1e-3)
            jacobian = slopes[:, None] * np.delete(jacobian, interest, axis=1)
            return np.r_[residuals, prior * nuisance], np.vstack([jacobian, np.diag(prior)])

        if not len(start):
            return float((linearize(start)[0] ** 2).sum())
        result = optimize.least_squares(
            lambda x: linearize(x)[0],
            start,
            lambda x: linearize(x)[1],  # pyright: ignore[reportArgumentType]
            (np.where(prior > 0, -_MAX_PULL, 0), np.where(prior > 0, _MAX_PULL, np.inf)),
            ftol=1e-7,
            gtol=1e-14,
        )
        return 2 * float(result.cost)
