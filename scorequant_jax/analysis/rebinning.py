"""`rebin_workspace`: merge the fine bins of a pyhf workspace."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import format_names
from scorequant_jax._base.display import Display, DisplayMixin
from scorequant_jax._base.errors import ContractError, RefusalError
from scorequant_jax._base.typing import JsonDict
from scorequant_jax.analysis import workspaces
from scorequant_jax.analysis.channels import expand_by_channel
from scorequant_jax.analysis.histfactory import Model
from scorequant_jax.analysis.intervals import Axis, optimize_edges, stack_factors

if TYPE_CHECKING:
    import pyhf

_MAX_RANDOM_STARTS, _RANDOM_START_CUTS = 24, 240  # the starts together have about this many cuts
_YIELD, _BACKGROUND, _N_TOTALS = 0, 1, 2
_MIN_RELATIVE_YIELD = 1e-12  # of a channel's total; a smaller difference of sums is rounding error
# At the initial value x, a constraint's relative width is that at 1 over x to this power.
_INIT_EXPONENTS = {"staterror": 1, "shapesys": 0.5, "shapefactor": 0}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RebinResult(DisplayMixin):
    """The result of `rebin_workspace`.

    Attributes:
        workspace: The merged workspace: a `pyhf.Workspace` if the input was one, and else a dict.
        bin_groups: For each channel, the indices of the fine bins that form each merged bin.
        interest: The name of the parameter of interest.
        error_before: Its Asimov error with the fine bins.
        error_after: Its Asimov error with the merged bins.

    Examples:
        >>> import scorequant_jax as sq
        >>> simulation = sq.Simulation(list("sssbbb"), [1, 1, 8, 50, 50, 9], factors={"mu": "s"})
        >>> workspace = simulation.templates([0, 1, 2, 0, 1, 2]).to_dict("mu")
        >>> result = sq.analysis.rebin_workspace(workspace, n_bins=2)
        >>> round(result.error_after / result.error_before, 6)
        1.0
    """

    workspace: "JsonDict | pyhf.Workspace"
    bin_groups: dict[str, list[list[int]]]
    interest: str
    error_before: float
    error_after: float

    def _get_display(self) -> Display:
        metrics = [
            ("error before", f"{self.error_before:.4g}"),
            ("error after", f"{self.error_after:.4g}"),
        ]
        table = [("channel", "fine bins", "merged bins", "first fine bins")]
        names = format_names((self.interest, *self.bin_groups), 0)
        for name, groups in zip(names[1:], self.bin_groups.values(), strict=True):
            firsts = " ".join(str(group[0]) for group in groups)
            table.append((name, str(groups[-1][-1] + 1), str(len(groups)), firsts))
        return Display(f"A workspace rebinned for {names[0]}", metrics, [table], [])


def rebin_workspace(
    workspace: "JsonDict | pyhf.Workspace",
    *,
    n_bins: int | Mapping[str, int | None],
    interest: str | None = None,
    measurement: str | None = None,
    min_yield: float = 0.0,
    min_effective_count: float = 0.0,
) -> RebinResult:
    """Merge adjacent bins of a pyhf workspace, for the least error on its parameter of interest.

    The error is that of a fit of all channels to Asimov data at the parameters' initial values.
    Channels that share a `shapefactor` are merged alike. Every merged bin has a positive
    background, which is the yield of the samples that `interest` does not multiply.

    Args:
        workspace: A `pyhf.Workspace`, or its JSON as a dict. It is not modified.
        n_bins: The maximum number of bins, for all channels or by channel. None keeps a channel's
            bins. A channel gets fewer only if it has too few fine bins that meet the minima.
        interest: The parameter of interest. Defaults to that of the measurement.
        measurement: The name of the measurement to optimize. Defaults to the first.
        min_yield: The minimum background yield of a merged bin.
        min_effective_count: The minimum of a merged bin's squared background yield over its
            variance from `staterror` and `shapesys`.

    Returns:
        The merged workspace, the groups of fine bins, and the errors before and after.

    Raises:
        ContractError: If the workspace or an option is invalid, or a name is unknown.
        RefusalError: If a whole channel misses a minimum, or `interest` cannot be measured.

    Examples:
        >>> import scorequant_jax as sq
        >>> simulation = sq.Simulation(list("sssbbb"), [1, 1, 8, 50, 50, 9], factors={"mu": "s"})
        >>> workspace = simulation.templates([0, 1, 2, 0, 1, 2]).to_pyhf("mu")
        >>> result = sq.analysis.rebin_workspace(workspace, n_bins=2)
        >>> result.bin_groups, result.workspace.observations
        ({'bins': [[0, 1], [2]]}, {'bins': [102.0, 17.0]})
    """
    fine, minima = workspaces.validate_workspace(workspace), _Minima(min_yield, min_effective_count)
    for name, value in minima._asdict().items():
        if not (isinstance(value, int | float | np.number) and 0 <= value < math.inf):
            raise ContractError(f"{name} must be finite and >= 0; got {value!r}.")
    names = [entry["name"] for entry in fine["measurements"]]
    if measurement is not None and measurement not in names:
        raise ContractError(f"{measurement=} is not one of the measurements {names}.")
    index = names.index(measurement or names[0])
    interest = interest or str(fine["measurements"][index]["config"]["poi"])
    sizes = workspaces.count_bins(fine)
    requested = expand_by_channel(n_bins, "n_bins", list(sizes))
    requested = {k: v if v is None else inputs.validate_n_bins(v) for k, v in requested.items()}

    with threadpool_limits(1, "blas"):  # threads only slow down matrices this small
        model, units = Model(fine, fine["measurements"][index], interest), _group_channels(fine)
        error_before, axes, counts = _compute_error(fine, index, interest), [], []
        if math.isinf(error_before):
            raise RefusalError(f"the workspace has no information on {interest=}.")
        for unit in units:
            if len(maxima := {requested[channel["name"]] for channel in unit}) > 1:
                raise ContractError(
                    f"n_bins must be equal for {_describe(unit)}, which share a parameter."
                )
            maximum = maxima.pop()
            axes.append(axis := _build_axis(unit, model, interest, minima if maximum else None))
            if not (feasible := axis.list_feasible_counts(maximum or axis.n_fine_bins)):
                raise RefusalError(
                    f"even as one bin, {_describe(unit)} cannot have a positive background with "
                    f"{min_yield=} and {min_effective_count=}. Lower them, or set n_bins to None."
                )
            counts.append(feasible[-1])
        n_starts = min(_MAX_RANDOM_STARTS, _RANDOM_START_CUTS // sum(counts))
        solution = optimize_edges(axes, counts, model.profile, n_starts)
        edges = {x["name"]: own for unit, own in zip(units, solution, strict=True) for x in unit}
        merged = workspaces.merge_bins(fine, edges)
        error_after = _compute_error(merged, index, interest)
    if math.isinf(error_after):
        raise RefusalError(f"{n_bins=} is too few to tell {interest!r} from the free parameters.")
    groups = {
        k: [x.tolist() for x in np.split(np.arange(n), edges[k][1:-1])] for k, n in sizes.items()
    }
    merged = type(workspace)(merged) if hasattr(workspace, "model") else merged
    return RebinResult(merged, groups, interest, error_before, error_after)


class _Minima(NamedTuple):
    min_yield: float
    min_effective_count: float


def _describe(unit: Sequence[JsonDict]) -> str:
    return " and ".join(f"channel {channel['name']!r}" for channel in unit)


def _compute_error(workspace: JsonDict, measurement: int, interest: str) -> float:
    model = Model(workspace, workspace["measurements"][measurement], interest)
    axes = [_build_axis(unit, model, interest, None) for unit in _group_channels(workspace)]
    return model.profile.compute_error(
        stack_factors(axes, [np.arange(x.n_fine_bins + 1) for x in axes])
    )


def _group_channels(workspace: JsonDict) -> list[list[JsonDict]]:
    """Return the groups of channels that are connected by shared `shapefactor` parameters."""
    groups: list[tuple[set[str], list[JsonDict]]] = []
    for channel in workspace["channels"]:
        names = {x for kind, x in workspaces.list_bin_modifiers(channel) if kind == "shapefactor"}
        linked = [group for group in groups if group[0] & names]
        groups = [group for group in groups if not group[0] & names]
        unit = [*(x for _, channels in linked for x in channels), channel]
        if len({len(x["samples"][0]["data"]) for x in unit}) > 1:
            raise ContractError(f"{_describe(unit)} share a shapefactor, but not a number of bins.")
        groups.append((names.union(*(shared for shared, _ in linked)), unit))
    return [unit for _, unit in groups]


def _build_axis(
    unit: Sequence[JsonDict], model: Model, interest: str, minima: _Minima | None
) -> Axis:
    """Return the fine bins of `unit`, with the per-bin parameters profiled out.

    The terms are `[bins, channels, t]`: the totals, and three for each per-bin parameter. These are
    the yield that it scales, the nominal value of that yield, and the nominal value's variance.
    """
    modifiers = [workspaces.list_bin_modifiers(channel) for channel in unit]
    keys = list(
        dict.fromkeys(key for each in modifiers for key in each if not model.is_fixed(key[1]))
    )
    is_free = np.array([kind == "shapefactor" for kind, _ in keys], bool)
    terms, jacobians = [], []
    for channel, own in zip(unit, modifiers, strict=True):
        yields, jacobian = model.evaluate_channel(channel["name"], model.inits)
        is_background = [
            all((x["name"], x["type"]) != (interest, "normfactor") for x in sample["modifiers"])
            for sample in channel["samples"]
        ]
        background = yields[is_background].sum(0)
        columns = [yields.sum(0), background if background.any() else yields.sum(0)]
        for key in keys:
            if key in own:
                setting = model.get_bin_setting(key[1], channel["name"])
                scales = np.array(setting.get("inits", 1), float) ** _INIT_EXPONENTS[key[0]]
                columns.append(yields[list(own[key])].sum(0) / np.where(scales > 0, scales, 1))
                columns += workspaces.sum_bin_modifier(channel, own[key], setting)
            else:
                columns += 3 * [np.zeros(len(jacobian))]
        terms.append(np.column_stack(columns))
        jacobians.append(jacobian)
    terms = np.stack(terms, axis=1)
    floors = _MIN_RELATIVE_YIELD * np.abs(terms[..., _YIELD]).sum(0)

    def compute_variances(sums: np.ndarray) -> np.ndarray:
        scaled, nominal, variances = (sums[..., _N_TOTALS + i :: 3] for i in range(3))
        return (variances * (scaled / np.where(nominal > 0, nominal, np.inf)) ** 2).sum(-1)

    def standardize(sums: np.ndarray, derivatives: np.ndarray) -> np.ndarray:
        variances = sums[..., _YIELD] + compute_variances(sums)
        scales = np.where(sums[..., _YIELD] > floors, variances, np.inf)[..., None] ** -0.5
        if not is_free.any():
            return scales * derivatives
        free = scales * sums[..., _N_TOTALS::3][..., is_free]
        return (np.eye(len(unit)) - free @ np.linalg.pinv(free, 1e-9)) @ (scales * derivatives)

    def find_feasible(sums: np.ndarray) -> np.ndarray:
        if minima is None:
            return np.ones(len(sums), bool)
        background = sums[..., _BACKGROUND]
        is_positive = (np.minimum(background, sums[..., _YIELD]) > floors) | (floors == 0)
        is_precise = background**2 >= minima.min_effective_count * compute_variances(sums)
        return (is_positive & is_precise & (background >= minima.min_yield)).all(-1)

    return Axis(terms, np.stack(jacobians, axis=1), standardize, find_feasible)
