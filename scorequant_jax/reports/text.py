"""Text formatting of information reports."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from scorequant_jax._base.columns import format_names
from scorequant_jax._base.display import Display, Rows

if TYPE_CHECKING:
    from scorequant_jax.reports.information import InformationReport, ProfiledInformationReport

MIN_EFFECTIVE_COUNT = 10  # below this, a bin's weight has a relative error above 30%
_MAX_BINS_SHOWN = 32  # keeps a printed report to about one screen
_MIN_RELATIVE_TERM = 1e-4  # smaller terms of a linear dependency are treated as rounding error
_GAP_TOLERANCE = 1e-6  # a training gap this small is rounding error, even if its error is 0
NOISE_NOTE = (
    "the last direction is noise: with n_bins equal to the rank of the scores it depends on the "
    "mean score, which is 0 within sampling error. Increase n_bins by at least 1"
)


def format_parameter_names(report: "InformationReport") -> Sequence[str]:
    """Return a printable name for each parameter."""
    return format_names(report.parameter_names, len(report.standard_errors))


def format_notes(report: "InformationReport") -> list[str]:
    """Return one sentence for each dropped column and each reason to distrust the metrics."""
    names, notes = format_parameter_names(report), []
    scales = np.sqrt(np.diagonal(np.asarray(report.fisher_unbinned, np.float64)).clip(0))
    for column, direction in enumerate(np.asarray(report.dropped_directions)):
        if direction.any():
            is_significant = np.abs(direction) * scales > _MIN_RELATIVE_TERM * scales[column]
            indices = np.flatnonzero(is_significant).tolist()
            terms = [f"{-direction[j]:+.4g} * {names[j]}" for j in indices if j != column]
            notes.append(f"{names[column]} was dropped: it equals {' '.join(terms) or 0}")
    if report.last_direction_is_noise:
        notes.append(NOISE_NOTE)
    for mask, description in (
        (report.empty_bins, "are empty and add no information"),
        (report.cancelled_bins, "have signed weights that sum to 0 or less and are ignored"),
        (report.sparse_bins, f"have fewer than {MIN_EFFECTIVE_COUNT} effective rows"),
    ):
        if (bins := np.flatnonzero(mask)).size:
            listed = ", ".join(map(str, bins[:_MAX_BINS_SHOWN]))
            ellipsis = " ..." if len(bins) > _MAX_BINS_SHOWN else ""
            notes.append(f"these bins {description}: {listed}{ellipsis}")
    gap, error = report.training_gap, report.training_gap_error
    if gap is not None and error is not None and abs(gap) > 2 * error + _GAP_TOLERANCE:
        notes.append(
            f"the training retention differs from this one by {gap:+.4f} +/- {error:.4f}: "
            "the bins overfit the training rows, or the two samples differ"
        )
    if report.provenance.kind == "estimated":
        notes.append(
            "the scores are estimates, so these metrics overstate a likelihood fit's precision and "
            "standard_errors is NaN. Pass truth-level scores, with the estimates as routing_scores"
        )
    return notes


def build_display(report: "InformationReport") -> Display:
    """Format the report's metrics, tables and notes."""
    names, n_bins = format_parameter_names(report), len(report.bin_weights)
    eigenvalues = " ".join(f"{value:.4f}" for value in report.retained_eigenvalues.tolist())
    metrics = [
        *format_retentions(report),
        ("retention (arithmetic mean)", f"{report.arithmetic_mean_retention:.6f}"),
        ("retention by direction", eigenvalues),
        ("rank", f"{report.effective_rank} of {len(names)}"),
    ]
    if (profiled := report.profiled) is not None and profiled.ceiling is not None:
        gap = f"{profiled.ceiling:.6f}, which is {profiled.ceiling_gap:.6f} higher"
        metrics.insert(1, ("efficient-score ceiling", gap))
    if report.provenance.kind != "unknown":
        metrics.append(("scores", report.provenance.kind))
    errors = zip(names, (f"{error:.4g}" for error in report.standard_errors.tolist()), strict=True)
    columns = [report.bin_counts, report.bin_weights, report.bin_effective_sample_sizes]
    rows = np.column_stack(columns)[:_MAX_BINS_SHOWN]
    bins = [
        (str(index), f"{count:.0f}", f"{weight:.6g}", f"{n_effective:.1f}")
        for index, (count, weight, n_effective) in enumerate(rows)
    ]
    tables: list[Rows] = [[("bin", "rows", "weight", "effective rows"), *bins]]
    if report.provenance.kind != "estimated":
        tables.insert(0, [("parameter", "standard error"), *errors])
    footer = [f"... and {n_bins - len(bins)} more bins"] if n_bins > len(bins) else []
    return Display("", metrics, tables, footer + [f"Note: {note}." for note in report.notes])


def format_retentions(report: "InformationReport", prefix: str = "") -> list[tuple[str, str]]:
    """Return `(label, value)` rows: the profiled retention, if any, then the geometric mean."""
    metrics, profiled = [], report.profiled
    if profiled is not None:
        interest = ", ".join(format_parameter_names(report)[column] for column in profiled.interest)
        metrics.append((f"{prefix}retention ({interest}, profiled)", _format_retention(profiled)))
    return [*metrics, (f"{prefix}retention (geometric mean)", _format_retention(report))]


def _format_retention(report: "InformationReport | ProfiledInformationReport") -> str:
    error = f" +/- {report.retention_error:.6f}" if report.retention_error > 0 else ""
    return f"{report.geometric_mean_retention:.6f}{error}"
