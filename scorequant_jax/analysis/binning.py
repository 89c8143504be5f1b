"""`AnalysisBinning`: the bins of all channels, and the sensitivity that they give."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Int
from threadpoolctl import threadpool_limits

from scorequant_jax._base.columns import Names, format_names, get_column_index, validate_column
from scorequant_jax._base.display import Display, DisplayMixin
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.typing import ColumnKeys, PathLike, TableLike
from scorequant_jax.analysis import plots, storage
from scorequant_jax.analysis.channels import encode_channels
from scorequant_jax.analysis.compression import predict_rows
from scorequant_jax.analysis.events import Alternatives, Events, Shifts, check_finite, read_outputs
from scorequant_jax.analysis.sensitivity import Sensitivity
from scorequant_jax.analysis.simulation import Simulation
from scorequant_jax.analysis.templates import Templates
from scorequant_jax.quantizers.cpp import write_channel_header
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.sources.processes import ProcessLabels

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_N_DISPLAYED_IMPACTS = 5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AnalysisBinning(DisplayMixin):
    """The result of `optimize_binning`. Print it for a summary.

    Attributes:
        interest: The name of the parameter of interest.
        quantizers: The quantizer of each channel, which takes the outputs.
        templates: The histograms of all channels and systematic effects.
        error_inflation: `standard_error / template_error`, from cross-validation. It is 1 for
            templates of events that the bins were not fitted on.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> is_signal = np.arange(4000) < 2000
        >>> outputs = np.random.default_rng(0).normal(size=4000) + 2 * is_signal
        >>> processes, weights = np.where(is_signal, "s", "b"), np.where(is_signal, 0.02, 0.5)
        >>> simulation = sq.Simulation(
        ...     processes, weights, factors={"mu": "s"}, rates={"norm": {"b": 0.1}}
        ... )
        >>> binning = sq.analysis.optimize_binning(simulation, outputs, interest="mu", n_bins=4)
        >>> round(binning.standard_error, 1), binning.rank_impacts().index.tolist()
        (0.4, ['norm'])
        >>> loaded = sq.analysis.AnalysisBinning.load(binning.save("binning.sqz"))
        >>> loaded.predict_bins([-3.0, 5.0]).tolist()
        [0, 3]
        >>> figures = binning.plot_templates(), binning.plot_boundaries(outputs)
    """

    interest: str
    quantizers: Mapping[str, Quantizer]
    templates: Templates
    error_inflation: float = 1.0

    @property
    def standard_error(self) -> float:
        """The error on `interest` that these bins give with an independent simulation."""
        return self.error_inflation * self.template_error

    @property
    def template_error(self) -> float:
        """The Asimov error on `interest` in a fit of `templates`, as pyhf computes it."""
        return self._sensitivity.error

    @property
    def expected_significance(self) -> float:
        """The median significance of the nominal signal in a fit of `templates`.

        It is NaN unless `interest` is one of the simulation's `factors`.
        """
        with threadpool_limits(1, "blas"):
            return self._sensitivity.significance

    @property
    def expected_limit(self) -> float:
        """The median 95% CLs upper limit on `interest`, if the data are the nominal background.

        It is NaN unless `interest` is one of the simulation's `factors`.
        """
        with threadpool_limits(1, "blas"):
            return self._sensitivity.limit

    @functools.cached_property
    def _sensitivity(self) -> Sensitivity:
        return Sensitivity(self.templates, self.interest)

    @property
    def _output_names(self) -> Names:
        return next(iter(self.quantizers.values())).parameter_names

    def predict_bins(
        self, outputs: TableLike, channels: ProcessLabels | None = None
    ) -> Int[np.ndarray, " n"]:
        """Assign each event to a bin of its channel.

        Args:
            outputs: `[N, m]` or `[N]`, as in the fit. A DataFrame's columns are matched by name.
            channels: `[N]` channel labels. Required if there are several channels.

        Returns:
            The int32 index of each event's bin within its channel.

        Raises:
            ContractError: If a shape is wrong, a channel is unknown, or an output is not finite.
        """
        return predict_channels(self.quantizers, *self._read_events(outputs, channels))

    def evaluate(
        self,
        simulation: Simulation,
        outputs: TableLike,
        *,
        shifts: Shifts | None = None,
        alternatives: Alternatives | None = None,
    ) -> AnalysisBinning:
        """Fill these bins with an independent simulation.

        Args:
            simulation: Events of the same channels.
            outputs: Their outputs, as in `optimize_binning`.
            shifts: As in `optimize_binning`.
            alternatives: As in `optimize_binning`.

        Returns:
            The same bins, with the templates and the sensitivity of these events.

        Raises:
            ContractError: If an input is invalid, or the channels differ.
            RefusalError: If the expected count of a bin is not positive.
        """
        events = Events(simulation, outputs, shifts, alternatives, self._output_names)
        if set(simulation.channel_names) != set(self.quantizers):
            raise ContractError(
                f"simulation has the channels {list(simulation.channel_names)}; "
                f"expected {list(self.quantizers)}."
            )
        quantizers = {name: self.quantizers[name] for name in simulation.channel_names}
        return build_binning(events, self.interest, quantizers, bool(self.templates.mc_uncertainty))

    def rank_impacts(self) -> "pd.DataFrame":
        """Rank the nuisance parameters by their impact on `interest`, in a fit of `templates`.

        Returns:
            A DataFrame indexed by parameter, in descending order of `abs(impact)`. `error` is the
            parameter's error after the fit, where its prior has 1. `impact` is the change of the
            fitted `interest` when the parameter is fixed at `error` above its nominal value.
        """
        import pandas as pd  # deferred: slow to import

        model = self._sensitivity.model
        covariance = model.profile.compute_covariance(self._sensitivity.factors)
        errors = np.sqrt(np.diagonal(covariance))
        columns = {"impact": covariance[model.profile.interest] / errors, "error": errors}
        frame = pd.DataFrame(columns, pd.Index(model.names, name="parameter")).drop(self.interest)
        return frame.sort_values("impact", key=abs, ascending=False, kind="stable")

    def plot_templates(self, *, figure: "Figure | None" = None) -> "Figure":
        """Plot each channel's stacked backgrounds with their simulation error, and the signal.

        Args:
            figure: The figure to add a panel per channel to. Defaults to a new pyplot figure.

        Returns:
            The figure.
        """
        return plots.draw_templates(self.templates, self.interest, figure)

    def plot_boundaries(
        self,
        outputs: TableLike,
        channels: ProcessLabels | None = None,
        *,
        columns: ColumnKeys | None = None,
        figure: "Figure | None" = None,
    ) -> "Figure":
        """Plot each channel's events, colored by bin.

        Args:
            outputs: As in `predict_bins`.
            channels: As in `predict_bins`.
            columns: The names or indices of one output, for a histogram, or of two, for a scatter
                plot. Defaults to the first two.
            figure: The figure to add a panel per channel to. Defaults to a new pyplot figure.

        Returns:
            The figure.

        Raises:
            ContractError: If `predict_bins` rejects the events, or `columns` is invalid.
        """
        (rows, codes), names = self._read_events(outputs, channels), self._output_names
        keys = (
            range(min(2, rows.shape[1]))
            if columns is None
            else np.atleast_1d(np.array(columns, object))
        )
        indices = [
            get_column_index(validate_column("columns", x), names, rows.shape[1]) for x in keys
        ]
        if len(indices) not in (1, 2):
            raise ContractError(f"columns must select one or two outputs; got {columns!r}.")
        labels = predict_channels(self.quantizers, rows, codes)
        titles = [format_names(names, rows.shape[1])[index] for index in indices]
        figure, panels = plots.create_panels(self.quantizers, figure)
        for code, (ax, quantizer) in enumerate(zip(panels, self.quantizers.values(), strict=True)):
            mask = codes == code
            plots.draw_bins(ax, rows[mask][:, indices], labels[mask], quantizer.n_bins, titles)
        return figure

    def save(self, path: PathLike) -> Path:
        """Write the bins and the templates to a file atomically. The file contains no code.

        Args:
            path: The output file. Its directory must exist.

        Returns:
            `path` as a `Path`.

        Raises:
            ContractError: If `path` cannot be a file.
        """
        storage.write_binning(Path(path), vars(self))
        return Path(path)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a binning from a file.

        Args:
            path: A file written by `save`.

        Returns:
            The binning.

        Raises:
            ContractError: If the file is corrupt, inconsistent, too large or of a newer format.
            OSError: If the file cannot be read.
        """
        return cls(**storage.read_binning(Path(path)))

    def export_cpp(self, path: PathLike, function_name: str = "predict_bin") -> Path:
        """Write a self-contained C++17 header that applies the bins, atomically.

        It defines `int function_name(channel, const double* row)`, for a channel's name or its
        index in `quantizers`. That returns the bin of `predict_bins`, or -1 if the channel is
        unknown or the row is not finite. If there is only one channel, it may be omitted.

        Args:
            path: The output file, by convention `*.h`. Its directory must exist.
            function_name: The function's name, which also prefixes the header's constants.

        Returns:
            `path` as a `Path`.

        Raises:
            ContractError: If `function_name` is not a valid C++ name, or `path` cannot be a file.
        """
        channels = {name: quantizer._boundaries for name, quantizer in self.quantizers.items()}
        write_channel_header(Path(path), function_name, channels, self._output_names)
        return Path(path)

    def _read_events(
        self, outputs: TableLike, channels: ProcessLabels | None
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = read_outputs(outputs, "outputs", self._output_names)[0]
        check_finite(rows, "outputs")
        is_active = np.ones(len(rows), bool)
        return rows, encode_channels(channels, "channels", is_active, list(self.quantizers))[0]

    def _get_display(self) -> Display:
        interest, *names = format_names((self.interest, *self.quantizers), 0)
        metrics = [
            (f"error on {interest}, for an independent simulation", f"{self.standard_error:.4g}")
        ]
        metrics.append((f"error on {interest}, with these templates", f"{self.template_error:.4g}"))
        if not math.isnan(self.expected_significance):
            metrics.append(("expected significance", f"{self.expected_significance:.3g}"))
            metrics.append(("expected 95% CL upper limit", f"{self.expected_limit:.3g}"))
        is_signal = (
            self.templates.factors.get(self.interest, np.zeros(len(self.templates.processes))) > 0
        )
        channels: list[tuple[str, ...]] = [
            ("channel", "bins", "signal", "background", "lowest effective background count")
        ]
        for name, title in zip(self.quantizers, names, strict=True):
            own = self.templates.select_channel(name)
            background, variances = own.yields[~is_signal].sum(0), own.variances[~is_signal].sum(0)
            counts = background.clip(0) ** 2 / np.where(variances > 0, variances, np.inf)
            values = own.yields[is_signal].sum(), background.sum(), counts.min()
            channels.append((title, str(len(counts)), *(f"{value:,.1f}" for value in values)))
        impacts, tables = self.rank_impacts().head(_N_DISPLAYED_IMPACTS), [channels]
        if len(impacts):
            rows = zip(format_names(tuple(impacts.index), 0), impacts.to_numpy(), strict=True)
            cells = [(name, f"{impact:+.3g}", f"{error:.3g}") for name, (impact, error) in rows]
            tables.append([("nuisance parameter", "impact", "error"), *cells])
        return Display(f"A binning for {interest}", metrics, tables, [])


def predict_channels(
    quantizers: Mapping[str, Quantizer], rows: np.ndarray, codes: np.ndarray
) -> Int[np.ndarray, " n"]:
    """Return each row's bin. `codes` holds indices into `quantizers`."""
    labels, n_columns = np.zeros(len(rows), np.int32), next(iter(quantizers.values())).input_dim
    if rows.shape[1] != n_columns:
        raise ContractError(f"outputs must have {n_columns} columns; got the shape {rows.shape}.")
    for code, quantizer in enumerate(quantizers.values()):
        labels[codes == code] = predict_rows(quantizer, rows[codes == code])
    return labels


def build_binning(
    events: Events,
    interest: str,
    quantizers: Mapping[str, Quantizer],
    mc_uncertainty: bool,
    error_inflation: float = 1.0,
) -> AnalysisBinning:
    """Fill the templates, and check that they can be fitted."""
    counts = {name: quantizer.n_bins for name, quantizer in quantizers.items()}
    predict = functools.partial(predict_channels, quantizers)
    templates = events.build_templates(predict, counts, mc_uncertainty)
    templates._check_model(interest)
    return AnalysisBinning(interest, quantizers, templates, error_inflation)
