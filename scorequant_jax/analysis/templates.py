"""Histogram templates, and their export to pandas, hist, pyhf and ROOT."""

import dataclasses
import importlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from scorequant_jax._base import inputs
from scorequant_jax._base.errors import ContractError, RefusalError
from scorequant_jax._base.files import check_writable, write_atomically
from scorequant_jax._base.typing import JsonDict, PathLike, VectorLike
from scorequant_jax.analysis.channels import DEFAULT_CHANNEL, expand_by_channel
from scorequant_jax.analysis.pyhf_export import build_specification

if TYPE_CHECKING:
    import hist
    import pandas as pd
    import pyhf


Histograms = Float[np.ndarray, "processes k"]
type Observed = VectorLike | Mapping[str, VectorLike]


@dataclasses.dataclass(frozen=True, eq=False)
class Templates:
    """The histograms of each process, as returned by `Simulation.templates`.

    The bins of all channels lie side by side, in the order of `channels`.

    Attributes:
        processes: The process names, in the order of the histogram rows.
        yields: `[n_processes, n_bins]` sums of weights.
        variances: `[n_processes, n_bins]` sums of squared weights.
        factors: For each free parameter, 1 for the processes that it multiplies and 0 for others.
        rates: For each rate parameter, the relative uncertainty of each process.
        variations: For each variation, the yields at +1 and at -1.
        mc_uncertainty: That of the fit's criterion, or None if the simulation created criteria with
            both values.
        channels: The number of bins of each channel. Defaults to one channel, `"bins"`.
        rate_asymmetries: For a rate parameter, the mean logarithm of each process's factors at +1
            and -1. Defaults to 0.

    Examples:
        >>> import scorequant_jax as sq
        >>> processes, weights = ["signal", "background", "background"], [1.0, 4.0, 2.0]
        >>> simulation = sq.Simulation(processes, weights, factors={"mu": "signal"})
        >>> templates = simulation.templates([1, 0, 1])
        >>> templates.to_frame().loc[("background", 0)].to_dict()
        {'yield': 4.0, 'variance': 16.0}
        >>> templates.to_hist()["background"].values().tolist()
        [4.0, 2.0]
        >>> templates.to_pyhf("mu").observations
        {'bins': [4.0, 3.0]}
    """

    processes: tuple[str, ...]
    yields: Histograms
    variances: Histograms
    factors: Mapping[str, Float[np.ndarray, " processes"]]
    rates: Mapping[str, Float[np.ndarray, " processes"]]
    variations: Mapping[str, tuple[Histograms, Histograms]]
    mc_uncertainty: bool | None = False
    channels: Mapping[str, int] = dataclasses.field(default_factory=dict)
    rate_asymmetries: Mapping[str, Float[np.ndarray, " processes"]] = dataclasses.field(
        default_factory=dict
    )

    def __post_init__(self):
        if not self.channels:
            object.__setattr__(self, "channels", {DEFAULT_CHANNEL: self.yields.shape[1]})

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The factors, then the rates, then the other variations."""
        return tuple(dict.fromkeys([*self.factors, *self.rates, *self.variations]))

    def select_channel(self, name: str) -> Templates:
        """Select the bins of one channel.

        Args:
            name: The name of the channel.

        Returns:
            Templates with only that channel.

        Raises:
            ContractError: If the channel is unknown.
        """
        if (bins := self._slices.get(name := str(name))) is None:
            raise ContractError(f"channel {name!r} is not one of {list(self.channels)}.")
        return dataclasses.replace(
            self,
            yields=self.yields[:, bins],
            variances=self.variances[:, bins],
            variations={k: (a[:, bins], b[:, bins]) for k, (a, b) in self.variations.items()},
            channels={name: self.channels[name]},
        )

    def to_frame(self) -> "pd.DataFrame":
        """Export the histograms to pandas.

        Returns:
            A DataFrame indexed by `(process, bin)`, with the columns `yield`, `variance`, and
            `NAME_up` and `NAME_down` for each variation. With several channels, the index is
            `(channel, process, bin)`.
        """
        import pandas as pd  # deferred: slow to import, and rarely needed

        if len(self.channels) > 1:
            frames = {name: self.select_channel(name).to_frame() for name in self.channels}
            return pd.concat(frames, names=["channel"])
        columns = {"yield": self.yields, "variance": self.variances}
        for name, (up, down) in self.variations.items():
            columns |= {f"{name}_up": up, f"{name}_down": down}
        index = pd.MultiIndex.from_product(
            [self.processes, range(self.yields.shape[1])], names=["process", "bin"]
        )
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)

    def to_hist(self) -> "dict[str, hist.Hist]":
        """Export the nominal histograms to `hist`.

        Returns:
            A `hist.Hist` of yields and variances for each process name. It has the bins of all
            channels; `select_channel` gives those of one.

        Raises:
            ModuleNotFoundError: If the `hist` extra is not installed.
        """
        parts = zip(self.processes, self.yields, self.variances, strict=True)
        return {name: _build_histogram(yields, variances) for name, yields, variances in parts}

    def to_root(self, path: PathLike, *, observed: Observed | None = None) -> Path:
        """Write the histograms to a ROOT file atomically, with the names that Combine uses.

        Each channel is a directory with the TH1D `PROCESS`, `PROCESS_NAMEUp` and `PROCESS_NAMEDown`
        for each process and each rate or variation that changes it, and `data_obs`. A varied
        histogram has the variances of the nominal one.

        Args:
            path: The output file. Its directory must exist.
            observed: As in `to_pyhf`.

        Returns:
            `path` as a `Path`.

        Raises:
            ContractError: If `path` cannot be a file, `observed` is invalid, or a name is not valid
                or not unique in ROOT.
            ModuleNotFoundError: If the `root` extra is not installed.
        """
        check_writable(path := Path(path), "the ROOT file")
        uproot, counts = _import_extra("uproot", "root"), self._validate_observed(observed)
        entries = [("data_obs", counts, counts)]
        for index, process in enumerate(self.processes):
            nominal, variances = self.yields[index], self.variances[index]
            entries.append((process, nominal, variances))
            for name in {**self.rates, **self.variations}:
                shapes = self.variations.get(name, (self.yields, self.yields))
                factors = self._get_rate_factors(name, index)
                up, down = (x[index] * factor for x, factor in zip(shapes, factors, strict=True))
                if (up != nominal).any() or (down != nominal).any():
                    entries.append((f"{process}_{name}Up", up, variances))
                    entries.append((f"{process}_{name}Down", down, variances))
        names = Counter(name for name, _, _ in entries)
        for name in [*self.channels, *names]:
            if not (name and name.isprintable()) or set(name) & set("/;:") or names[name] > 1:
                raise ContractError(
                    f"{name!r} cannot be a name in a ROOT file: it must be unique and printable, "
                    "without '/', ';' or ':'. Rename the channel, process or parameter."
                )
        with write_atomically(path) as temporary_path, uproot.recreate(temporary_path) as file:
            file.update(
                {
                    f"{channel}/{name}": _build_histogram(yields[bins], variances[bins])
                    for channel, bins in self._slices.items()
                    for name, yields, variances in entries
                }
            )
        return path

    def to_pyhf(
        self, interest: str, *, mc_uncertainty: bool | None = None, observed: Observed | None = None
    ) -> "pyhf.Workspace":
        """Export the model to pyhf.

        Args:
            interest: The name of the parameter of interest.
            mc_uncertainty: Whether to add a `staterror` modifier that all processes share.
                Defaults to the attribute of this name, so that the workspace matches the fit.
            observed: The observed count of each bin, as one vector or by channel. Defaults to the
                expected counts (Asimov data).

        Returns:
            A workspace with all channels. Each factor's bounds hold its fit and its limit. The
            lower bound is 0, except on Asimov data for an `interest` with an error above 1.

        Raises:
            ContractError: If `interest` is unknown, `observed` is not one count per bin, or
                `mc_uncertainty` is ambiguous.
            RefusalError: If the expected count of a bin is not positive.
            ModuleNotFoundError: If the `pyhf` extra is not installed.
        """
        specification = self.to_dict(interest, mc_uncertainty=mc_uncertainty, observed=observed)
        return _import_extra("pyhf").Workspace(specification)

    def to_dict(
        self, interest: str, *, mc_uncertainty: bool | None = None, observed: Observed | None = None
    ) -> JsonDict:
        """Return the workspace of `to_pyhf` as JSON-compatible values. This needs no pyhf.

        Args:
            interest: As in `to_pyhf`.
            mc_uncertainty: As in `to_pyhf`.
            observed: As in `to_pyhf`.

        Returns:
            The workspace's specification.

        Raises:
            ContractError: As in `to_pyhf`.
            RefusalError: If the expected count of a bin is not positive.
        """
        self._check_model(interest)
        mc_uncertainty = self.mc_uncertainty if mc_uncertainty is None else mc_uncertainty
        if mc_uncertainty is None:
            raise ContractError(
                "the simulation created criteria with and without mc_uncertainty. Pass "
                "mc_uncertainty= to to_pyhf, or pass the fit's result to Simulation.templates."
            )
        counts = self._validate_observed(observed)
        return build_specification(self, interest, counts, mc_uncertainty, observed is None)

    @property
    def _slices(self) -> dict[str, slice]:
        """The bins of each channel."""
        ends = zip(self.channels.items(), np.cumsum(list(self.channels.values())), strict=True)
        return {name: slice(end - count, end) for (name, count), end in ends}

    def _check_model(self, interest: str) -> None:
        """Raise unless a Poisson fit for `interest` is defined."""
        if interest not in (names := list(self.parameter_names)):
            raise ContractError(f"interest={interest!r} is not one of the parameters {names}.")
        for name, bins in self._slices.items():
            expected = self.yields[:, bins].sum(0)
            if (empty := np.flatnonzero(expected <= 0)).size:
                channel = f" of channel {name!r}" * (len(self.channels) > 1)
                raise RefusalError(
                    f"bin {empty[0]}{channel} has expected count {expected[empty[0]]:g}, but a "
                    "Poisson fit requires a positive count. Use fewer bins, or more events."
                )

    def _validate_observed(self, observed: Observed | None) -> Float[np.ndarray, " k"]:
        if observed is None:
            return self.yields.sum(0)
        if isinstance(observed, Mapping):
            parts = expand_by_channel(observed, "observed", list(self.channels)).items()
            return np.concatenate(
                [_validate_counts(x, f"observed[{k!r}]", self.channels[k]) for k, x in parts]
            )
        return _validate_counts(observed, "observed", self.yields.shape[1])

    def _get_rate_factors(self, name: str, process: int) -> tuple[float, float]:
        """Return the factors at +1 and -1 that `rates` gives to a process."""
        size, asymmetry = (
            x[name][process] if name in x else 0 for x in (self.rates, self.rate_asymmetries)
        )
        return float(np.exp(asymmetry + size)), float(np.exp(asymmetry - size))


def _build_histogram(yields: np.ndarray, variances: np.ndarray) -> "hist.Hist":
    hist = _import_extra("hist")
    axis = hist.axis.Integer(0, len(yields), name="bin", flow=False)
    histogram = hist.Hist(axis, storage=hist.storage.Weight())
    histogram[...] = np.column_stack([yields, variances])
    return histogram


def _validate_counts(values: VectorLike, argument: str, n_bins: int) -> Float[np.ndarray, " k"]:
    counts = np.asarray(inputs.as_floats(values, argument))
    if counts.shape != (n_bins,) or not (np.isfinite(counts) & (counts >= 0)).all():
        raise ContractError(f"{argument} must be {n_bins} finite, nonnegative counts.")
    return counts


def _import_extra(name: str, extra: str | None = None) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        error.add_note(f'Install the extra: pip install "scorequant-jax[{extra or name}]"')
        raise
