"""The public pure functions: bin moments, information matrices and the information report.

All are differentiable in their floating-point inputs and work under `jit` and `vmap`. An eager
call returns NumPy float64 for a result that overflows float32.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import Names
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.inputs import MAX_BINS
from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._base.tracing import (
    compute_without_overflow,
    convert_like_input,
    is_traced,
    use_precision,
)
from scorequant_jax._base.typing import TableLike, VectorLike
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.layout import Sharded
from scorequant_jax._kernels.linalg import compute_gram
from scorequant_jax._kernels.padding import get_bin_capacity, is_in_host_memory, truncate_rows
from scorequant_jax._kernels.table import Table, pad_array, validate_table
from scorequant_jax._stats.assignments import Assignments, check_assignments, promote_assignments
from scorequant_jax._stats.moments import CellMoments, compute_moments
from scorequant_jax.criteria.base import Criterion, validate_criterion, whiten_for_criterion
from scorequant_jax.criteria.determinant import DOptimality
from scorequant_jax.reports import build
from scorequant_jax.reports.information import InformationReport


def cell_moments(
    scores: TableLike,
    assignments: TableLike,
    weights: VectorLike | None = None,
    *,
    n_bins: int | None = None,
) -> CellMoments:
    """Sum the weights and the weighted scores of each bin.

    Args:
        scores: `[N, d]`, or `[N]` for one parameter. Scores are not centered.
        assignments: Integer labels `[N]`, or responsibilities `[N, K]`. If the labels are
            concrete, rows labeled -1 that have nonzero weight form an extra, last bin.
        weights: `[N]`, of either sign. Defaults to 1. A row of weight 0 is ignored, even if it
            contains NaN.
        n_bins: The number of bins. Inferred by default, but required for traced labels.

    Returns:
        The per-bin sums. Those of several chunks of a table can be combined with `+`.

    Raises:
        ContractError: If an input has an invalid shape or value. In a traced call, invalid
            values give NaN instead.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> labels = (scores > 0) @ np.array([1, 2, 4])  # one bin per octant
        >>> moments = sq.cell_moments(scores, labels)
        >>> moments.means.shape, round(float(moments.weights.sum()))
        ((8, 3), 400)
    """
    matrix, names = inputs.as_score_matrix(scores)

    def sum_rows(rows: Any) -> CellMoments:
        arguments = rows, names, assignments, weights, n_bins
        return truncate_rows(*run_binned_kernel(_compute_bin_moments, *arguments))

    return compute_without_overflow(sum_rows, matrix)


def fisher_information(scores: TableLike, weights: VectorLike | None = None) -> Float[Array, "d d"]:
    """Compute the unbinned Fisher information `Σ w s sᵀ` over the rows.

    Args:
        scores: `[N, d]`, or `[N]` for one parameter. Scores are not centered.
        weights: `[N]`, of either sign. Defaults to 1. A row of weight 0 is ignored.

    Returns:
        A symmetric `[d, d]` matrix.

    Raises:
        ContractError: If an input has an invalid shape or value. In a traced call, invalid
            values give NaN instead.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> bool(np.allclose(sq.fisher_information(scores), scores.T @ scores))
        True
    """
    matrix, names = inputs.as_score_matrix(scores)

    def sum_rows(rows: Any) -> Any:
        with use_precision(rows.dtype):
            table = Table.from_arrays(rows, inputs.as_weights(weights, rows))
            return _check_output(_compute_fisher_information(table), rows, names)

    return compute_without_overflow(sum_rows, matrix)


def binned_fisher_information(
    scores: TableLike,
    assignments: TableLike,
    weights: VectorLike | None = None,
    *,
    n_bins: int | None = None,
) -> Float[Array, "d d"]:
    """Compute the binned Fisher information `Σ W μ μᵀ` from each bin's weight and mean score.

    Args:
        scores: `[N, d]`, or `[N]` for one parameter. Scores are not centered.
        assignments: Integer labels `[N]`, or responsibilities `[N, K]`. If the labels are
            concrete, rows labeled -1 that have nonzero weight form an extra, last bin.
        weights: `[N]`, of either sign. Defaults to 1. A row of weight 0 is ignored, even if it
            contains NaN.
        n_bins: The number of bins. Inferred by default, but required for traced labels.

    Returns:
        A symmetric `[d, d]` matrix.

    Raises:
        ContractError: If an input has an invalid shape or value.
        RefusalError: If the signed weights of a bin sum to 0 or less. In a traced call, invalid
            values give NaN instead of either error.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> labels = (scores > 0) @ np.array([1, 2, 4])  # one bin per octant
        >>> binned = sq.binned_fisher_information(scores, labels)
        >>> binned.shape, bool(np.trace(binned) < (scores**2).sum())
        ((3, 3), True)
    """
    matrix, names = inputs.as_score_matrix(scores)
    return compute_without_overflow(
        lambda rows: run_binned_kernel(
            _sum_binned_information, rows, names, assignments, weights, n_bins
        )[0],
        matrix,
    )


def information_report(
    scores: TableLike,
    assignments: TableLike,
    weights: VectorLike | None = None,
    *,
    n_bins: int | None = None,
    criterion: Criterion | None = None,
) -> InformationReport:
    """Report how much of the Fisher information in `scores` the bins retain.

    Args:
        scores: `[N, d]`, or `[N]` for one parameter. Scores are not centered.
        assignments: Integer labels `[N]`, or responsibilities `[N, K]`. If the labels are
            concrete, rows labeled -1 that have nonzero weight form an extra, last bin.
        weights: `[N]`, of either sign. Defaults to 1. A row of weight 0 is ignored, even if it
            contains NaN.
        n_bins: The number of bins. Inferred by default, but required for traced labels.
        criterion: Defines the report's `objective`. Defaults to `DOptimality()`. Its `prior` and
            `mc_uncertainty` apply to the whole report. `ProfiledDOptimality` adds `profiled`.

    Returns:
        The report. In a traced call, invalid values give NaN metrics and a failed `status`.

    Raises:
        ContractError: If an input has an invalid shape or value.
        RefusalError: If signed weights make a bin's total 0 or less or the information
            indefinite, or if a parameter of interest is unidentified.
        TypeError: If `criterion` is not a `Criterion` instance.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> labels = (scores > 0) @ np.array([1, 2, 4])  # one bin per octant
        >>> round(float(sq.information_report(scores, labels).geometric_mean_retention), 1)
        0.6
    """
    matrix, names = inputs.as_score_matrix(scores)
    criterion = validate_criterion(criterion, DOptimality())._resolve(names, matrix.shape[1])
    argument = criterion._as_kernel_argument(matrix.shape[1])
    (metrics, status), n_bins = run_binned_kernel(
        _compute_metrics, matrix, names, assignments, weights, n_bins, argument
    )
    metrics = build.truncate_bins(metrics, n_bins)
    return build.build_report(metrics, status, build.ReportContext(criterion, names))


def build_prediction_report(
    scores: Any, labels: Any, weights: Any, n_bins: int, context: build.ReportContext
) -> InformationReport:
    """Report on a quantizer's `labels`. A cancelled bin is flagged, and is not an error."""
    with use_precision(scores.dtype):
        table = Table.from_arrays(scores, inputs.as_weights(weights, scores))
        labels = pad_array(labels, table.layout)
        criterion = context.criterion._as_kernel_argument(table.n_columns)
        # These are the programs of a fit, so a report that follows one compiles almost nothing.
        whitening, status = whiten_for_criterion(table, criterion)
        statistics = build.sum_statistics(
            table, whitening, labels, criterion, get_bin_capacity(n_bins)
        )
        output = build.compute_metrics(statistics, criterion, _check_routing(table, labels, status))
        metrics, status = _check_output((output, output[1]), scores, context.names)
        return build.build_report(build.truncate_bins(metrics, n_bins), status, context)


def run_binned_kernel(
    kernel: Any, scores: Any, names: Names, assignments: Any, weights: Any, n_bins: Any, *args: Any
) -> tuple[Any, int]:
    """Call `kernel(table, assignments, n_bins, *args, bin_capacity=...)`.

    Return its checked result, whose bins are padded to that capacity, and `n_bins`.
    """
    with use_precision(scores.dtype):
        weights = inputs.as_weights(weights, scores)
        assignments, n_bins = _as_assignments(assignments, scores, weights, n_bins)
        is_soft = assignments.ndim == 2
        capacity = n_bins if is_soft else get_bin_capacity(n_bins)
        table = Table.from_arrays(scores, weights, extra_width=is_soft * n_bins)
        assignments = pad_array(assignments, table.layout)
        output = kernel(table, assignments, np.int32(n_bins), *args, bin_capacity=capacity)
        return _check_output(output, scores, names), n_bins


def _check_output(output: tuple[Any, StatusRecord], scores: Any, names: Names) -> Any:
    """Return a kernel's result. A failed status raises, or masks the result in a traced call."""
    result, status = output
    if is_traced():
        return status.mask_if_failed(result)
    status.raise_if_failed(names)
    return convert_like_input(result, like=scores)


def _as_assignments(assignments: Any, scores: Any, weights: Any, n_bins: Any) -> tuple[Any, int]:
    """Validate `assignments` and return them with `n_bins`. Label -1 becomes an extra bin."""
    n_bins = None if n_bins is None else inputs.validate_n_bins(n_bins)
    assignments = inputs.as_array(assignments, "assignments")
    if assignments.ndim == 2:
        assignments = inputs.as_responsibilities(assignments, scores, n_bins)
        return assignments, assignments.shape[1]

    labels = inputs.as_labels(assignments, len(scores), "labels")
    if isinstance(labels, Tracer):
        if n_bins is None:
            raise ContractError("n_bins is required for traced labels, as shapes must be static.")
        return labels, n_bins
    with jax.ensure_compile_time_eval():
        xp: Any = np if is_in_host_memory(labels) else jnp
        labels = xp.asarray(labels)
        has_weight = weights is None or isinstance(weights, Tracer) or xp.asarray(weights) != 0
        min_label = int(labels.min(initial=0, where=has_weight))
        max_label = int(labels.max(initial=-1, where=has_weight))
        n_bins = n_bins or max_label + 1
        if min_label == -1 and max_label < n_bins:
            labels, n_bins = xp.where(labels == -1, np.int32(n_bins), labels), n_bins + 1
    return labels, inputs.validate_n_bins(max(n_bins, 1))


@jit_kernel(static_argnames="bin_capacity")
def _compute_bin_moments(
    table: Table, labels: Sharded[Assignments], n_bins: Int[Array, ""], bin_capacity: int
) -> tuple[CellMoments, StatusRecord]:
    def compute_block_moments(block: Array) -> CellMoments:
        (rows, weights), assignments = table.read_block(block), table.read(labels.value, block)
        assignments = promote_assignments(assignments, table)
        return compute_moments(table.backend, rows, weights, assignments, bin_capacity)

    moments, (_, status) = table.sum_blocks(compute_block_moments), validate_table(table)
    return moments, check_assignments(table, labels.value, n_bins, status, normalized=False)


@jit_kernel(static_argnames="bin_capacity")
def _sum_binned_information(
    table: Table, labels: Sharded[Assignments], n_bins: Int[Array, ""], bin_capacity: int
) -> tuple[Array, StatusRecord]:
    moments, status = _compute_bin_moments(table, labels, n_bins, bin_capacity)
    return moments.information, build.check_cancelled(status, moments.cancelled)


@jit_kernel()
def _compute_fisher_information(table: Table) -> tuple[Array, StatusRecord]:
    total = table.sum_blocks(lambda block: compute_gram(*table.read_block(block)))
    _, status = validate_table(table)
    return (total + total.T) / 2, status


@jit_kernel(static_argnames="bin_capacity")
def _compute_metrics(
    table: Table,
    labels: Sharded[Assignments],
    n_bins: Int[Array, ""],
    criterion: Criterion,
    bin_capacity: int,
) -> tuple[tuple[build.Metrics, StatusRecord], StatusRecord]:
    whitening, status = whiten_for_criterion(table, criterion)
    status = check_assignments(table, labels.value, n_bins, status)
    statistics = build.sum_statistics(table, whitening, labels, criterion, bin_capacity)
    metrics, status = build.compute_metrics(statistics, criterion, status)
    status = build.check_cancelled(status, metrics["cancelled_bins"])
    return (metrics, status), status


@jit_kernel()
def _check_routing(
    table: Table, labels: Sharded[Assignments], status: StatusRecord
) -> StatusRecord:
    """Record the first weighted row with no predicted label: its routing scores are not finite."""
    labels_status = check_assignments(table, labels.value, MAX_BINS, StatusRecord.create_ok())
    return status.fail_if(~labels_status.is_ok, Status.BAD_ROUTING, labels_status.record[1])
