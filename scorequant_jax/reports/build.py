"""From a table and its bins to a report: sums and metrics in kernels, then `build_report`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from scorequant_jax._base.columns import Names
from scorequant_jax._base.provenance import ScoreProvenance
from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._base.tracing import is_traced
from scorequant_jax._kernels.blocks import find_first_index, scatter
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.layout import Sharded
from scorequant_jax._kernels.linalg import safe_divide
from scorequant_jax._kernels.padding import truncate_rows
from scorequant_jax._kernels.table import Table
from scorequant_jax._stats.assignments import Assignments, promote_assignments
from scorequant_jax._stats.information import Information, TableSums, sum_table
from scorequant_jax._stats.moments import CellMoments
from scorequant_jax._stats.whitening import Whitening
from scorequant_jax.criteria.base import Criterion, Family
from scorequant_jax.reports import overflow, uncertainty
from scorequant_jax.reports.information import InformationReport, ProfiledInformationReport

type Metrics = dict[str, Any]  # the array fields of an `InformationReport`, by name
_BIN_FIELDS = "bin_weights", "bin_counts", "bin_effective_sample_sizes", "cancelled_bins"


class BinStatistics(NamedTuple):
    """All that a report needs of a table. Its size does not depend on the number of rows."""

    sums: TableSums
    information: Information
    influences: uncertainty.InfluenceSums


class ReportContext(NamedTuple):
    """What a report takes from the call. Kernels do not see it, so it never recompiles them.

    Attributes:
        is_quadrature: Whether the rows are quadrature nodes, which have no sampling error.
        training_report: For a validation report, the report to compare with.
        has_objective: False if `criterion` only stands in for a custom one, whose code is unknown.
    """

    criterion: Criterion
    names: Names
    provenance: ScoreProvenance = ScoreProvenance()
    is_quadrature: bool = False
    training_report: InformationReport | None = None
    has_objective: bool = True


def check_cancelled(status: StatusRecord, is_cancelled: Bool[Array, " k"]) -> StatusRecord:
    """Record the first bin whose signed weights sum to 0 or less."""
    return status.fail_if(is_cancelled.any(), Status.CANCELLED_BIN, find_first_index(is_cancelled))


def compute_statistics(
    table: Table, whitening: Whitening, assignments: Assignments, n_bins: int, criterion: Criterion
) -> BinStatistics:
    """Sum a validated table under `assignments`, in two passes."""
    sums = sum_table(table, whitening, partial(table.read, assignments), n_bins)
    information = sums.compute_information(whitening, criterion.mc_uncertainty)
    influences = uncertainty.sum_influences(table, assignments, sums, information, criterion)
    return BinStatistics(sums, information, influences)


@jit_kernel(static_argnames="bin_capacity")
def sum_statistics(
    table: Table,
    whitening: Whitening,
    labels: Sharded[Assignments],
    criterion: Criterion,
    bin_capacity: int,
) -> BinStatistics:
    """Run `compute_statistics` as a program that all fits and validation reports share."""
    assignments = promote_assignments(labels.value, table)
    return compute_statistics(table, whitening, assignments, bin_capacity, criterion)


@jit_kernel()
def compute_metrics(
    statistics: BinStatistics, criterion: Criterion, status: StatusRecord
) -> tuple[Metrics, StatusRecord]:
    """Return a report's arrays, and `status` with the check for indefinite information."""
    sums, information, influences = statistics
    whitening, moments = information.whitening, sums.moments
    n_nuisance = criterion._count_nuisance(len(whitening.order))
    errors = uncertainty.compute_relative_errors(influences, sums, information, n_nuisance)
    directions = (whitening.scale[:, None] * whitening.matrix).T
    directions = jnp.where(whitening.kept[:, None], 0, directions)
    directions = scatter(directions, whitening.order, directions)
    binned, full = sums.compute_matrices(whitening, criterion.mc_uncertainty)
    standard_errors, correlations = information.compute_errors_and_correlations()
    limited, unit_factors = overflow.limit_units(information)

    def get_summary(start: int, relative_error: Array) -> Metrics:
        retention = information.compute_geometric_retention(start)
        return {
            "geometric_mean_retention": retention,
            "retention_error": retention * relative_error,
            "objective": criterion.measure(information),
        }

    profiled = None
    if criterion._family is Family.PROFILED_D:
        binned_schur, full_schur = limited.compute_schur_complements(n_nuisance)
        profiled = get_summary(n_nuisance, errors[1])
        profiled |= {"schur_binned": binned_schur, "schur_unbinned": full_schur}
    return get_summary(0, errors[0]) | {
        "arithmetic_mean_retention": information.compute_arithmetic_retention(),
        "retained_eigenvalues": information.compute_retained_eigenvalues(),
        "effective_rank": whitening.rank,
        "bin_weights": moments.weights * whitening.weight_unit,
        "bin_counts": moments.counts,
        "bin_effective_sample_sizes": moments.effective_counts,
        "cancelled_bins": whitening.signed & moments.cancelled,
        "fisher_binned": limited.whitening.unwhiten_information(binned),
        "fisher_unbinned": limited.whitening.unwhiten_information(full),
        "unit_factors": unit_factors,
        "standard_errors": standard_errors,
        "correlations": correlations,
        "dropped_directions": directions / whitening.scale[:, None],
        "last_direction_is_noise": _is_last_direction_noise(moments, whitening),
        "profiled": profiled,
    }, status.fail_if(information.is_indefinite, Status.INDEFINITE)


def truncate_bins(metrics: Metrics, n_bins: int) -> Metrics:
    """Return `metrics` without the padding bins."""
    return metrics | {name: truncate_rows(metrics[name], n_bins) for name in _BIN_FIELDS}


def build_report(
    metrics: Metrics, status: StatusRecord, context: ReportContext
) -> InformationReport:
    """Return the report. An eager call raises a failed `status`, and drops the padding of rank."""
    fields, n_columns = dict(metrics), len(metrics["standard_errors"])
    profiled = fields["profiled"] and dict(fields["profiled"])
    unit_factors = fields.pop("unit_factors")
    for name in ("fisher_binned", "fisher_unbinned"):
        fields[name] = overflow.restore_units(fields[name], unit_factors)
    if not is_traced():
        status.raise_if_failed(context.names)
        if n_dropped := n_columns - int(fields["effective_rank"]):
            fields["retained_eigenvalues"] = fields["retained_eigenvalues"][n_dropped:]
    if context.provenance.kind == "estimated":
        fields |= {name: _fill_nan(fields[name]) for name in ("standard_errors", "correlations")}
    if not context.has_objective:
        for part in filter(None, (fields, profiled)):
            part["objective"] = _fill_nan(part["objective"])
    if context.is_quadrature:
        for part in filter(None, (fields, profiled)):
            part["retention_error"] = 0 * part["retention_error"]
    if (training := context.training_report) is not None:
        fields |= _compute_training_gap(profiled or fields, training.profiled or training)
    if profiled:
        order = context.criterion._get_column_order(n_columns)
        n_nuisance = context.criterion._count_nuisance(n_columns)
        for name in ("schur_binned", "schur_unbinned"):
            interest = np.array(order[n_nuisance:])
            profiled[name] = overflow.restore_units(profiled[name], unit_factors, interest)
        profiled |= {"interest": order[n_nuisance:], "nuisance": order[:n_nuisance]}
        fields["profiled"] = ProfiledInformationReport(**profiled)
    return InformationReport(
        **fields, status_record=status, parameter_names=context.names, provenance=context.provenance
    )


def _fill_nan(array: Any) -> Any:
    with jax.debug_nans(False):
        return array * np.nan


def _compute_training_gap(validation: Metrics, training: Any) -> Metrics:
    retention, error = validation["geometric_mean_retention"], validation["retention_error"]
    variance = error**2 + training.retention_error.astype(error.dtype) ** 2
    return {
        "training_gap": training.geometric_mean_retention.astype(error.dtype) - retention,
        "training_gap_error": (variance + float(np.finfo(error.dtype).tiny)) ** 0.5,  # finite slope
    }


def _is_last_direction_noise(moments: CellMoments, whitening: Whitening) -> Bool[Array, ""]:
    """Return whether only the mean score completes the rank, and it is within 4 sigma of 0."""
    rank = whitening.rank.astype(whitening.shift.dtype)
    total = jnp.where(whitening.kept, moments.score_sums.sum(0), 0)
    chi_square = safe_divide((total**2).sum(), moments.squared_weights.sum())
    has_rank_bins = (moments.weights > 0).sum(dtype=jnp.int32) == whitening.rank
    is_noise = has_rank_bins & (chi_square < rank + 4 * jnp.sqrt(2 * rank) + 4)
    return is_noise if whitening.prior is None else is_noise & (whitening.prior == 0).all()
