"""The specification of a pyhf workspace, from `Templates`."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from scorequant_jax._base.typing import JsonDict
from scorequant_jax.analysis.profiling import Profile

if TYPE_CHECKING:
    from scorequant_jax.analysis.templates import Templates

_PYHF_UPPER_BOUND = 10  # pyhf's default for a normfactor
_LOWER_BOUND_ERRORS, _UPPER_BOUND_ERRORS = 5, 20  # distances from 1, in standard errors
_MAX_UNSIGNED_ERROR = 1  # up to here, a bound at 0 is far enough from 1 for Minuit's error
_MAX_YIELD_LOSS = 0.9  # the fraction of a bin's yield that the lower bound may remove


def build_specification(
    templates: Templates, interest: str, counts: np.ndarray, mc_uncertainty: bool, is_asimov: bool
) -> JsonDict:
    """Return the workspace with the observed `counts`, as JSON-compatible values."""
    parameters = _build_bounds(templates, counts, mc_uncertainty, interest if is_asimov else None)
    return {
        "channels": [
            {
                "name": name,
                "samples": _build_samples(templates.select_channel(name), mc_uncertainty),
            }
            for name in templates.channels
        ],
        "observations": [
            {"name": name, "data": counts[bins].tolist()}
            for name, bins in templates._slices.items()
        ],
        "measurements": [{"name": "fit", "config": {"poi": interest, "parameters": parameters}}],
        "version": "1.0.0",
    }


def _build_bounds(
    templates: Templates, counts: np.ndarray, mc_uncertainty: bool, signed: str | None
) -> list[JsonDict]:
    """Return pyhf's settings for each factor. Only the factor `signed` may be negative.

    Minuit's error is wrong near a bound, but the default test statistic needs a bound of 0 if
    the data can have a deficit. A negative bound therefore suits Asimov data only.
    """
    expected, parameters = templates.yields.sum(0), []
    errors = _compute_standard_errors(templates, mc_uncertainty)
    for (name, mask), error in zip(templates.factors.items(), errors, strict=False):
        slopes = mask @ templates.yields
        if not (slopes > 0).any():
            continue
        excess = (counts - expected).clip(0).sum() / slopes.clip(0).sum()
        upper = max(_PYHF_UPPER_BOUND, 1 + 2 * excess + _UPPER_BOUND_ERRORS * error)
        extent = _MAX_YIELD_LOSS * (expected[slopes > 0] / slopes[slopes > 0]).min()
        is_signed = name == signed and error > _MAX_UNSIGNED_ERROR
        lower = min(0, 1 - min(_LOWER_BOUND_ERRORS * error, extent)) if is_signed else 0
        parameters.append({"name": name, "bounds": [[float(lower), float(upper)]]})
    return parameters


def _compute_standard_errors(templates: Templates, mc_uncertainty: bool) -> Float[np.ndarray, " d"]:
    """Return the Asimov errors, in the order of `parameter_names`."""
    slopes = {name: np.zeros(templates.yields.shape[1]) for name in templates.parameter_names}
    for name, sizes in {**templates.factors, **templates.rates}.items():
        slopes[name] += sizes @ templates.yields
    for name, (up, down) in templates.variations.items():
        slopes[name] += (up - down).sum(0) / 2
    slopes = np.array(list(slopes.values()))
    variances = (templates.yields + mc_uncertainty * templates.variances).sum(0)
    prior = (np.arange(len(slopes)) >= len(templates.factors)).astype(float)
    covariance = Profile(prior, 0).compute_covariance((slopes / np.sqrt(variances)).T)
    return np.sqrt(np.diagonal(covariance))


def _build_samples(templates: Templates, mc_uncertainty: bool) -> list[JsonDict]:
    """Return pyhf's samples, for templates of one channel."""
    return [
        {
            "name": name,
            "data": templates.yields[process].tolist(),
            "modifiers": _build_modifiers(templates, process, mc_uncertainty),
        }
        for process, name in enumerate(templates.processes)
    ]


def _build_modifiers(templates: Templates, process: int, mc_uncertainty: bool) -> list[JsonDict]:
    modifiers: list[tuple[str, str, Any]] = [
        (name, "normfactor", None) for name, mask in templates.factors.items() if mask[process]
    ]
    for name in {**templates.rates, **templates.variations}:
        rate_high, rate_low = templates._get_rate_factors(name, process)
        up, down = (
            x[process] for x in templates.variations.get(name, (templates.yields, templates.yields))
        )
        high, low = _compute_normalizations(templates.yields[process], up, down)
        modifiers.append((name, "normsys", {"hi": rate_high * high, "lo": rate_low * low}))
        if name in templates.variations:
            shapes = {"hi_data": (up / high).tolist(), "lo_data": (down / low).tolist()}
            modifiers.append((name, "histosys", shapes))
    if mc_uncertainty:
        errors = np.sqrt(templates.variances[process]).tolist()
        modifiers.append((f"staterror_{next(iter(templates.channels))}", "staterror", errors))
    return [{"name": name, "type": kind, "data": data} for name, kind, data in modifiers]


def _compute_normalizations(
    nominal: np.ndarray, up: np.ndarray, down: np.ndarray
) -> tuple[float, float]:
    """Return the `normsys` factors of a variation at +1 and -1, or 1 if a total is not positive.

    pyhf extrapolates a `histosys` linearly and a `normsys` exponentially, so only the latter keeps
    the total positive. An increase common to `up` and `down` cannot make the total negative. It
    stays in the `histosys`, where it leaves the derivative at 0 equal to the score.
    """
    total, high, low = float(nominal.sum()), float(up.sum()), float(down.sum())
    if min(total, high, low) <= 0:
        return 1.0, 1.0
    reference = max(total, (high * low) ** 0.5)
    return high / reference, low / reference
