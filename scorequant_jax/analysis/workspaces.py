"""Validation of a pyhf workspace, and the merging of its bins."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from scorequant_jax._base.errors import ArgumentError, ContractError
from scorequant_jax._base.typing import JsonDict
from scorequant_jax.analysis.histfactory import (
    BIN_SETTINGS,
    BIN_TYPES,
    CONSTRAINED_BIN_TYPES,
    MODIFIER_TYPES,
    locate_bin_parameters,
    slice_setting,
)
from scorequant_jax.analysis.intervals import Edges

MAX_FINE_BINS = 2048  # per channel; the search holds a matrix of all intervals


def validate_workspace(workspace: Any) -> JsonDict:
    """Return a copy of `workspace` as a dict, after checking all that the merge reads."""
    if not isinstance(workspace, Mapping):
        raise ArgumentError(
            f"workspace must be a pyhf.Workspace or a dict; got {type(workspace).__name__}."
        )
    workspace = copy.deepcopy(dict(workspace))
    try:
        _check_workspace(workspace)
    except ContractError:
        raise
    except KeyError as error:
        raise ContractError(f"the workspace is not in pyhf's format: {error} is missing.") from None
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ContractError(f"the workspace is not in pyhf's format: {error}.") from None
    return workspace


def count_bins(workspace: JsonDict) -> dict[str, int]:
    """Return the number of bins of each channel."""
    return {x["name"]: len(x["samples"][0]["data"]) for x in workspace["channels"]}


def list_bin_modifiers(channel: JsonDict) -> dict[tuple[str, str], dict[int, JsonDict]]:
    """Map the type and name of each per-bin parameter to its modifiers, by the sample's index."""
    modifiers = {}
    for index, sample in enumerate(channel["samples"]):
        for modifier in sample["modifiers"]:
            if modifier["type"] in BIN_TYPES:
                modifiers.setdefault((modifier["type"], modifier["name"]), {})[index] = modifier
    return modifiers


def sum_bin_modifier(
    channel: JsonDict, modifiers: Mapping[int, JsonDict], setting: JsonDict
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nominal yield that a per-bin parameter scales, and its variance in each bin."""
    nominal = np.sum([channel["samples"][index]["data"] for index in modifiers], 0, float)
    if next(iter(modifiers.values()))["type"] not in CONSTRAINED_BIN_TYPES:
        return nominal, np.zeros_like(nominal)
    if "sigmas" in setting:
        return nominal, (nominal * setting["sigmas"]) ** 2
    if "factors" in setting:
        return nominal, _divide(nominal**2, np.array(setting["factors"], float), 0)
    return nominal, (np.array([x["data"] for x in modifiers.values()], float) ** 2).sum(0)


def merge_bins(workspace: JsonDict, edges: Mapping[str, Edges]) -> JsonDict:
    """Return a copy of `workspace` in which each channel has the bins between its `edges`."""
    merged = copy.deepcopy(workspace)
    for observation in merged["observations"]:
        if observation["name"] in edges:
            observation["data"] = _add(observation["data"], edges[observation["name"]]).tolist()
    _merge_settings(merged, edges)
    for channel in merged["channels"]:
        own = edges[channel["name"]]
        # A sample is rebuilt, because a Python caller may use one object for several samples.
        channel["samples"] = [
            sample
            | {
                "data": _add(sample["data"], own).tolist(),
                "modifiers": [_merge_modifier(modifier, own) for modifier in sample["modifiers"]],
            }
            for sample in channel["samples"]
        ]
    return merged


def _merge_modifier(modifier: JsonDict, edges: Edges) -> JsonDict:
    data = modifier.get("data")
    if modifier["type"] == "histosys":
        data = {key: _add(values, edges).tolist() for key, values in modifier["data"].items()}
    elif modifier["type"] in CONSTRAINED_BIN_TYPES:
        data = np.sqrt(_add(np.square(modifier["data"]), edges)).tolist()
    return modifier | {"data": data}


def _merge_setting(
    setting: JsonDict, channel: JsonDict, modifiers: Mapping[int, JsonDict], edges: Edges
) -> dict[str, np.ndarray]:
    """Return the merged per-bin lists of a measurement's entry, for one channel."""
    nominal, variances = sum_bin_modifier(channel, modifiers, setting)
    weights = np.abs(nominal) + np.finfo(np.float32).tiny
    precisions = _divide(_add(nominal, edges) ** 2, _add(variances, edges), 1)

    def average(values: Any) -> np.ndarray:
        return _add(weights * values, edges) / _add(weights, edges)

    merged = {
        "sigmas": _divide(np.ones(len(precisions)), precisions**0.5, 1),
        "factors": precisions,
    }
    merged["inits"] = average(setting.get("inits", 1))
    merged["auxdata"] = average(setting.get("auxdata", 1))
    if "auxdata" in setting and next(iter(modifiers.values()))["type"] == "shapesys":
        counts = _divide(nominal**2, variances, 1)  # the auxiliary data are Poisson counts
        merged["auxdata"] = precisions * average(_divide(np.array(setting["auxdata"]), counts, 1))
    if "bounds" in setting:
        lower, upper = np.array(setting["bounds"], float).T
        extremes = np.minimum.reduceat(lower, edges[:-1]), np.maximum.reduceat(upper, edges[:-1])
        merged["bounds"] = np.column_stack(extremes)
    return {key: merged[key] for key in setting}


def _merge_settings(workspace: JsonDict, edges: Mapping[str, Edges]) -> None:
    """Merge the per-bin lists of all measurements, in place. The channels have their fine bins."""
    slices = locate_bin_parameters(workspace)
    channels = {channel["name"]: channel for channel in workspace["channels"]}
    measurements = workspace["measurements"]
    settings = {id(x): x for each in measurements for x in each["config"]["parameters"]}
    for setting in settings.values():
        parts = {}  # by the start of the slice, so that shared values occur once
        for name, bins in slices.get(setting["name"], {}).items():
            modifiers = {key[1]: x for key, x in list_bin_modifiers(channels[name]).items()}
            parts[bins.start] = _merge_setting(
                slice_setting(setting, bins),
                channels[name],
                modifiers[setting["name"]],
                edges[name],
            )
        for key in parts.get(0, ()):
            setting[key] = np.concatenate([part[key] for part in parts.values()]).tolist()


def _add(values: Any, edges: Edges) -> np.ndarray:
    return np.add.reduceat(np.asarray(values, float), edges[:-1])


def _divide(numerator: np.ndarray, denominator: np.ndarray, default: float) -> np.ndarray:
    result = np.full(np.shape(numerator), float(default))
    return np.divide(numerator, denominator, out=result, where=denominator > 0)


def _check_workspace(workspace: JsonDict) -> None:
    counts = count_bins(workspace)
    if len(counts) != len(workspace["channels"]) or not counts or not workspace["measurements"]:
        raise ContractError("the workspace needs a measurement, and channels with distinct names.")
    for channel in workspace["channels"]:
        name, n_bins = channel["name"], counts[channel["name"]]
        if not 1 <= n_bins <= MAX_FINE_BINS:
            raise ContractError(
                f"channel {name!r} has {n_bins} bins; expected 1 to {MAX_FINE_BINS}."
            )
        for sample in channel["samples"]:
            location = f"sample {sample['name']!r} of channel {name!r}"
            _check_numbers(sample["data"], (n_bins,), location)
            for modifier in sample["modifiers"]:
                _check_modifier(modifier, n_bins, f"modifier {modifier['name']!r} of {location}")
    for observation in workspace["observations"]:
        if (name := observation["name"]) in counts:
            _check_numbers(observation["data"], (counts[name],), f"the observation of {name!r}")
    sizes = {
        name: max(bins.stop for bins in slices.values())
        for name, slices in locate_bin_parameters(workspace).items()
    }
    for measurement in workspace["measurements"]:
        if not all(isinstance(x, str) for x in (measurement["name"], measurement["config"]["poi"])):
            raise ContractError("a measurement's name and poi must be strings.")
        for setting in measurement["config"]["parameters"]:
            size = sizes.get(setting["name"])
            for key in filter(setting.__contains__, BIN_SETTINGS):
                shape = (size or len(setting[key]) or 1, 2)[: 1 + (key == "bounds")]
                _check_numbers(setting[key], shape, f"{key!r} of parameter {setting['name']!r}")


def _check_modifier(modifier: JsonDict, n_bins: int, location: str) -> None:
    kind = modifier["type"]
    if kind not in MODIFIER_TYPES or not isinstance(modifier["name"], str):
        raise ContractError(f"{location} has the type {kind!r}; expected one of {MODIFIER_TYPES}.")
    if kind == "histosys":
        for key in ("hi_data", "lo_data"):
            _check_numbers(modifier["data"][key], (n_bins,), f"{key!r} of {location}")
    elif kind == "normsys":
        _check_numbers(factors := [modifier["data"]["hi"], modifier["data"]["lo"]], (2,), location)
        if min(factors) <= 0:
            raise ContractError(f"{location} must have positive factors; got {factors}.")
    elif kind in CONSTRAINED_BIN_TYPES:
        _check_numbers(modifier["data"], (n_bins,), location)


def _check_numbers(values: Any, shape: tuple[int, ...], location: str) -> None:
    array = np.asarray(values)
    if array.shape != shape or array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        raise ContractError(f"{location} must be finite numbers of shape {shape}.")
