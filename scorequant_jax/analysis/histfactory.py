"""The expected counts of a pyhf workspace and their derivatives, in NumPy.

The interpolations are pyhf's defaults: code 4 for `normsys`, and code 4p for `histosys`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.typing import JsonDict
from scorequant_jax.analysis.profiling import Profile

CONSTRAINED_BIN_TYPES = "staterror", "shapesys"
BIN_TYPES = *CONSTRAINED_BIN_TYPES, "shapefactor"
_DEFAULT_INITS = {"normfactor": 1.0, "lumi": 1.0, "normsys": 0.0, "histosys": 0.0}
MODIFIER_TYPES = *_DEFAULT_INITS, *BIN_TYPES
BIN_SETTINGS = "inits", "bounds", "auxdata", "sigmas", "factors"

_POWERS = np.arange(1, 7)
# Solves for the polynomial that has given values and first two derivatives at +1 and -1.
_POLYNOMIAL_SOLVER = np.linalg.inv(
    [
        factor * np.float64(sign) ** (_POWERS - order)
        for order, factor in enumerate([1, _POWERS, _POWERS * (_POWERS - 1)])
        for sign in (1, -1)
    ]
)

type Parameters = Float[np.ndarray, " d"]


def locate_bin_parameters(workspace: JsonDict) -> dict[str, dict[str, slice]]:
    """Map each per-bin parameter to each channel's slice of the lists in its setting.

    Channels that share a `shapefactor` share its values. Those that share the name of another
    per-bin parameter have separate values, which pyhf concatenates in order of channel name.
    """
    slices: dict[str, dict[str, slice]] = {}
    for channel in sorted(workspace["channels"], key=lambda channel: channel["name"]):
        types = {x["name"]: x["type"] for sample in channel["samples"] for x in sample["modifiers"]}
        for name, kind in types.items():
            if kind in BIN_TYPES:
                own = slices.setdefault(name, {})
                stops = [x.stop for x in own.values() if kind != "shapefactor"]
                start, n_bins = max(stops, default=0), len(channel["samples"][0]["data"])
                own[channel["name"]] = slice(start, start + n_bins)
    return slices


def slice_setting(setting: JsonDict, bins: slice) -> JsonDict:
    """Return the per-bin lists of a measurement's entry, restricted to `bins`."""
    return {key: setting[key][bins] for key in BIN_SETTINGS if key in setting}


class _Sample(NamedTuple):
    """One sample of one channel. The index arrays refer to the model's parameters."""

    nominal: Float[np.ndarray, " bins"]
    bin_factors: Float[np.ndarray, " bins"]
    shape_indices: Int[np.ndarray, " s"]
    shapes: Float[np.ndarray, "s 2 bins"]
    rate_indices: Int[np.ndarray, " r"]
    rate_logarithms: Float[np.ndarray, "r 2"]
    factor_indices: Int[np.ndarray, " f"]

    def evaluate(self, values: Parameters) -> tuple[np.ndarray, Float[np.ndarray, "bins d"]]:
        """Return the yields and their Jacobian."""
        changes, change_slopes = _interpolate_shapes(self.shapes, values[self.shape_indices, None])
        rates, rate_slopes = _interpolate_rates(self.rate_logarithms, values[self.rate_indices])
        factors, base = values[self.factor_indices], self.nominal + changes.sum(0)
        scale, jacobian = rates.prod() * self.bin_factors, np.zeros((len(values), len(base)))
        yields = base * scale * factors.prod()
        jacobian[self.shape_indices] += change_slopes * scale * factors.prod()
        jacobian[self.rate_indices] += np.outer(rate_slopes / rates, yields)
        for position, index in enumerate(self.factor_indices):  # a factor may be 0
            jacobian[index] += base * scale * np.delete(factors, position).prod()
        return yields, jacobian.T


class Model:
    """A valid workspace, as a function of the parameters that are not specific to a bin.

    Attributes:
        names: The parameters that are not specific to a bin. `inits` has their initial values.
        is_floating: Whether each of them is fitted.
        profile: The prior of the floating parameters, and the index of `interest` among them.
    """

    def __init__(self, workspace: JsonDict, measurement: JsonDict, interest: str):
        self._bin_slices = locate_bin_parameters(workspace)
        self._settings = {entry["name"]: entry for entry in measurement["config"]["parameters"]}
        types = {
            modifier["name"]: modifier["type"]
            for channel in workspace["channels"]
            for sample in channel["samples"]
            for modifier in sample["modifiers"]
            if modifier["type"] not in BIN_TYPES
        }
        if interest not in types:
            raise ContractError(
                f"interest={interest!r} is not one of the parameters {list(types)}."
            )
        self.names = list(types)
        self._indices = {name: index for index, name in enumerate(types)}
        self.inits = np.array(
            [self.get_setting(k, "inits", [_DEFAULT_INITS[v]])[0] for k, v in types.items()], float
        )
        sigmas = np.array([self._get_sigma(*item) for item in types.items()], float)
        is_fixed = np.array([self.is_fixed(name) for name in types]) | (sigmas == 0)
        self.is_floating = ~is_fixed | (np.array(self.names) == interest)
        index = int(self.is_floating[: self._indices[interest]].sum())
        self.profile = Profile(sigmas[self.is_floating] ** -2.0, index)
        self._channels = {
            channel["name"]: [self._parse_sample(x, channel["name"]) for x in channel["samples"]]
            for channel in workspace["channels"]
        }

    def get_setting[Value](self, name: str, key: str, default: Value) -> Value:
        """Return the measurement's `key` for the parameter `name`."""
        return self._settings.get(name, {}).get(key, default)

    def get_bin_setting(self, name: str, channel: str) -> JsonDict:
        """Return the measurement's lists for the per-bin parameter `name`, in `channel`."""
        return slice_setting(self._settings.get(name, {}), self._bin_slices[name][channel])

    def is_fixed(self, name: str) -> bool:
        """Return whether the measurement fixes the parameter `name`."""
        return bool(self.get_setting(name, "fixed", False))

    def evaluate_channel(
        self, name: str, values: Parameters
    ) -> tuple[Float[np.ndarray, "samples bins"], Float[np.ndarray, "bins floating"]]:
        """Return each sample's yields, and the Jacobian of their sum."""
        yields, jacobians = zip(*(x.evaluate(values) for x in self._channels[name]), strict=True)
        return np.array(yields), np.array(jacobians).sum(0)[:, self.is_floating]

    def _get_sigma(self, name: str, kind: str) -> float:
        if kind == "lumi":
            return self.get_setting(name, "sigmas", [0])[0]
        return np.inf if kind == "normfactor" else 1

    def _parse_sample(self, sample: JsonDict, channel: str) -> _Sample:
        nominal = np.array(sample["data"], float)

        def select(*types: str) -> list[Mapping]:
            return [modifier for modifier in sample["modifiers"] if modifier["type"] in types]

        def index(*types: str) -> np.ndarray:
            return np.array([self._indices[modifier["name"]] for modifier in select(*types)], int)

        shapes = [(x["data"]["hi_data"], x["data"]["lo_data"]) for x in select("histosys")]
        rates = [(x["data"]["hi"], x["data"]["lo"]) for x in select("normsys")]
        ones = np.ones_like(nominal)
        inits = [
            self.get_bin_setting(x["name"], channel).get("inits", ones) for x in select(*BIN_TYPES)
        ]
        return _Sample(
            nominal,
            np.prod([ones, *inits], axis=0),
            index("histosys"),
            np.reshape(shapes, (-1, 2, len(nominal))) - nominal,
            index("normsys"),
            np.log(np.reshape(rates, (-1, 2))),
            index("normfactor", "lumi"),
        )


def _interpolate_shapes(shapes: np.ndarray, pulls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the changes of the yields, and their derivatives. They are linear beyond ±1."""
    odd, even = (shapes[:, 0] - shapes[:, 1]) / 2, (shapes[:, 0] + shapes[:, 1]) / 2
    x = pulls.clip(-1, 1)
    magnitude = x**2 * (15 - 10 * x**2 + 3 * x**4) / 8 + np.abs(pulls - x)
    return odd * pulls + even * magnitude, odd + even * x * (30 - 40 * x**2 + 18 * x**4) / 8


def _interpolate_rates(logarithms: np.ndarray, pulls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors on the yields, and their derivatives. They are exponential beyond ±1."""
    ends, slopes = np.exp(logarithms), logarithms * np.array([1, -1])
    polynomials = np.hstack([ends - 1, ends * slopes, ends * slopes**2]) @ _POLYNOMIAL_SOLVER.T
    terms = polynomials * pulls[:, None] ** (_POWERS - 1)
    slope, is_inside = np.where(pulls > 0, *slopes.T), np.abs(pulls) < 1
    outside = np.exp(slope * pulls)
    factors = np.where(is_inside, 1 + pulls * terms.sum(1), outside)
    return factors, np.where(is_inside, terms @ _POWERS, slope * outside)
