"""Plots of retention by direction and by `n_bins`, and of the objective by iteration."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from scorequant_jax._base.axes import get_or_create_axes
from scorequant_jax._base.errors import ContractError
from scorequant_jax.reports.information import InformationReport
from scorequant_jax.solvers.trace import Trace
from scorequant_jax.tasks.results import FitResult, PartitionResult, QuantizerResult

if TYPE_CHECKING:
    from scorequant_jax.selection import BinCountResult

_BAR_GROUP_WIDTH = 0.8  # Matplotlib's default bar width, shared by the bars of one direction.
_Y_LIMIT_FACTOR = 1.25  # Keeps the legend above the highest bar.


def plot_information(report: InformationReport | FitResult, *, ax: Axes | None = None) -> Axes:
    """Plot the retention in each eigendirection as bars, in descending order.

    Horizontal lines mark the geometric mean retention and, if present, the profiled retention.

    Args:
        report: A report, or the result of a fit. For a result, the plot shows `train_report` and,
            if present, `validation_report`.
        ax: The axes to draw on. Defaults to the axes of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> ax = sq.plotting.plot_information(sq.optimize_partition(scores, n_bins=6))
        >>> len(ax.patches)
        3
    """
    reports = {"training": report.train_report} if isinstance(report, FitResult) else {"": report}
    if isinstance(report, QuantizerResult) and report.validation_report is not None:
        reports["validation"] = report.validation_report
    ax, width, y_max = get_or_create_axes(ax), _BAR_GROUP_WIDTH / len(reports), 1.0
    for index, name in enumerate(reports):
        heights = np.asarray(reports[name].retained_eigenvalues)[::-1]
        x = np.arange(1, len(heights) + 1) + (index + 0.5) * width - _BAR_GROUP_WIDTH / 2
        ax.bar(x, heights, width, color=f"C{index}", label=name if len(reports) > 1 else None)
        y_max = max(y_max, heights.max())
    train = next(iter(reports.values()))
    for source, name, style in ((train, "geometric mean", "--"), (train.profiled, "profiled", ":")):
        if source is not None:
            retention = float(source.geometric_mean_retention)
            ax.axhline(retention, color="black", linestyle=style, label=f"{name} {retention:.3f}")
    ax.set(xlabel="direction", ylabel="fraction of information retained", title="Retention")
    ax.set(ylim=(0, _Y_LIMIT_FACTOR * y_max), yticks=np.linspace(0, 1, 6))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend(loc="upper center", ncols=2, frameon=False, fontsize="small")
    return ax


def plot_optimization(
    result: PartitionResult | QuantizerResult | Trace, *, ax: Axes | None = None
) -> Axes:
    """Plot the objective against the solver's iterations.

    For `SoftVoronoiConfig`, the plot shows both the soft and the hardened objective.

    Args:
        result: The result of a fit, or its `trace`. For a result, a horizontal line marks the
            final objective.
        ax: The axes to draw on. Defaults to the axes of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> ax = sq.plotting.plot_optimization(sq.optimize_partition(scores, n_bins=6))
        >>> [line.get_label() for line in ax.lines]
        ['hard', 'result']
    """
    if isinstance(result, PartitionResult):
        trace = Trace(result.objective_history)
    else:
        trace = result.trace if isinstance(result, QuantizerResult) else result
    ax, steps = get_or_create_axes(ax), np.arange(1, len(trace.objective) + 1)
    if trace.hard_steps is None or trace.hard_objective is None:
        ax.plot(steps, trace.objective, marker="o", markersize=4, label="hard")
        ax.set_xlabel("pass over the data")
    else:
        ax.plot(steps, trace.objective, label="soft")
        ax.plot(trace.hard_steps, trace.hard_objective, marker="o", markersize=4, label="hardened")
        ax.set_xlabel("gradient step")
    if isinstance(result, FitResult):
        ax.axhline(float(result.objective), color="black", linestyle="--", label="result")
    ax.set(ylabel="objective", title="Optimization")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.legend(frameon=False, fontsize="small")
    return ax


def plot_retention_curve(
    results: "BinCountResult | Iterable[FitResult]", *, ax: Axes | None = None
) -> Axes:
    """Plot the training retention and, if present, the held-out retention against `n_bins`.

    Args:
        results: The result of `select_n_bins`, or the results of fits with different `n_bins`.
        ax: The axes to draw on. Defaults to the axes of a new figure.

    Returns:
        The axes.

    Raises:
        ContractError: If `results` is empty.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> results = [sq.optimize_partition(scores, n_bins=n_bins) for n_bins in (6, 7)]
        >>> sq.plotting.plot_retention_curve(results).lines[0].get_xydata().shape
        (2, 2)
    """
    ax, style = get_or_create_axes(ax), {"marker": "o", "markersize": 4}
    if isinstance(results, Iterable):
        fits = sorted(results, key=lambda fit: fit.n_bins)
        if not fits:
            raise ContractError("results is empty. Pass the result of at least one fit.")
        held_out = [getattr(fit, "validation_report", None) for fit in fits]
        curves = {"training": [fit.train_report for fit in fits], "held out": held_out}
        for name, reports in curves.items():
            if points := [_get_curve_point(report) for report in reports if report is not None]:
                n_bins, retention, error = np.transpose(points)
                ax.errorbar(n_bins, retention, error, label=name, **style)
    else:
        table = results.table.dropna(subset="retention")
        ax.plot(table["n_bins"], table["train_retention"], label="training", **style)
        curve = table["n_bins"], table["retention"], table["retention_error"]
        ax.errorbar(*curve, label="held out", **style)
        ax.axvline(results.n_bins, color="black", linestyle="--", label=f"chosen: {results.n_bins}")
    ax.set(xlabel="bins", ylabel="retention")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend(frameon=False)
    return ax


def _get_curve_point(report: InformationReport) -> tuple[int, float, float]:
    """Return `(n_bins, retention, retention_error)`, from the profiled report if there is one."""
    source, n_bins = report.profiled or report, len(report.bin_weights)
    return n_bins, float(source.geometric_mean_retention), float(source.retention_error)
