"""Plots of an analysis's templates and bins, with a panel for each channel."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from scorequant_jax._base.columns import format_names
from scorequant_jax.analysis.templates import Templates

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PANEL_COLUMNS, _PANEL_SIZE = 3, (4.2, 3.4)
_MAX_POINTS = 10_000  # per channel; more points only overlap
_HISTOGRAM_BINS = 80
_MAX_LINEAR_RATIO = 50  # positive values whose quantiles span more get a logarithmic axis


def create_panels(names: Iterable[str], figure: "Figure | None") -> "tuple[Figure, list[Axes]]":
    """Return the figure, and titled axes for each of `names`."""
    titles = format_names(tuple(names), 0)
    n_columns = min(len(titles), _MAX_PANEL_COLUMNS)
    n_rows = math.ceil(len(titles) / n_columns)
    if figure is None:
        import matplotlib.pyplot as plt  # pyplot selects a backend, which `figure` does not need

        size = _PANEL_SIZE[0] * n_columns, _PANEL_SIZE[1] * n_rows
        figure = plt.figure(figsize=size, layout="constrained")
    panels = [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(len(titles))]
    for ax, title in zip(panels, titles, strict=True):
        ax.set_title(title, parse_math=False)
    return figure, panels


def draw_templates(templates: Templates, interest: str, figure: "Figure | None") -> "Figure":
    """Stack the backgrounds with their simulation error, and overlay the signal."""
    figure, panels = create_panels(templates.channels, figure)
    is_signal = templates.factors.get(interest, np.zeros(len(templates.processes))) > 0
    order, handles = np.argsort(templates.yields.sum(1)), []
    for ax, name in zip(panels, templates.channels, strict=True):
        channel, handles = templates.select_channel(name), []
        total, edges = (
            np.zeros(channel.yields.shape[1]),
            np.arange(channel.yields.shape[1] + 1) - 0.5,
        )
        for process in order:
            yields, color = channel.yields[process], f"C{process}"
            if is_signal[process]:
                handles.append(ax.stairs(yields, edges, color=color, linewidth=2, zorder=3))
            else:
                handles.append(
                    ax.stairs(total + yields, edges, baseline=total, fill=True, color=color)
                )
                total = total + yields
        errors = np.sqrt(channel.variances[~is_signal].sum(0))
        ax.errorbar(edges[1:] - 0.5, total, errors, fmt="none", color="black", linewidth=1)
        ax.set(xlabel="bin", ylabel="expected events", yscale="log")
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    labels = np.take(format_names(templates.processes, 0), order).tolist()
    for text in panels[-1].legend(handles, labels, fontsize="small").get_texts():
        text.set_parse_math(False)
    return figure


def draw_bins(
    ax: "Axes", columns: np.ndarray, labels: np.ndarray, n_bins: int, names: Sequence[str]
) -> None:
    """Color the events by bin: a histogram of one column, or a scatter plot of two."""
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import BoundaryNorm
    from matplotlib.ticker import MaxNLocator

    ax.set_xlabel(names[0], parse_math=False)
    ax.set_ylabel(names[1] if len(names) > 1 else "simulated events", parse_math=False)
    if not len(labels):
        return
    norm = BoundaryNorm(np.arange(n_bins + 1) - 0.5, n_bins)
    colors = ScalarMappable(norm, colormaps["turbo"].resampled(n_bins))
    if len(names) == 1:
        values, groups = columns[:, 0], [labels == label for label in range(n_bins)]
        color = np.asarray(colors.to_rgba(np.arange(n_bins))).tolist()
        ax.hist(
            [values[rows] for rows in groups], _HISTOGRAM_BINS, stacked=True, log=True, color=color
        )
    else:
        rows = np.random.default_rng(0).permutation(len(labels))[:_MAX_POINTS]
        ax.scatter(
            *columns[rows].T, s=3, c=colors.to_rgba(labels[rows]), linewidths=0, rasterized=True
        )
        for axis, values in zip("xy", columns[rows].T, strict=True):
            ax.set(**{f"{axis}scale": _choose_scale(values)})
        ax.minorticks_off()
    ax.figure.colorbar(colors, ax=ax, label="bin", ticks=MaxNLocator(integer=True, min_n_ticks=1))


def _choose_scale(values: np.ndarray) -> str:
    """Return the axis scale that resolves narrow bins, as those of a probability near 1."""
    if values.min() > 0 and values.max() < 1:
        return "logit"
    lower, upper = np.quantile(values, [0.1, 0.9])
    return "log" if values.min() > 0 and upper > _MAX_LINEAR_RATIO * lower else "linear"
