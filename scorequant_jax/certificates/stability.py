"""Exchange stability of any labeling: whether moving one row increases the objective."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import Names
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.serialization import fields_to_dict
from scorequant_jax._base.status import Status, StatusMixin, StatusRecord
from scorequant_jax._base.tracing import is_concrete_scalar
from scorequant_jax._base.typing import JsonDict, TableLike, VectorLike
from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.backend import Labels
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.layout import Sharded
from scorequant_jax._kernels.table import Table
from scorequant_jax._stats.assignments import check_assignments
from scorequant_jax.criteria.base import Criterion, Family, validate_criterion, whiten_for_criterion
from scorequant_jax.criteria.determinant import DOptimality
from scorequant_jax.reports.fisher import run_binned_kernel
from scorequant_jax.solvers.base import Problem, validate_tolerance
from scorequant_jax.solvers.common.bins import compute_bins
from scorequant_jax.solvers.exchange.gain import DeterminantGain


class StabilityReport(StatusMixin, eqx.Module):
    """The result of `exchange_stability_report`, which evaluates every single-row move.

    Attributes:
        objective: The criterion's value for the input labels.
        best_gain: The max change in `objective` from one move, reduced by a rounding error bound.
            It is negative if every move decreases the objective.
        best_row: The row index of that move.
        best_bin: The target bin of that move.
        n_gaining_rows: The number of rows with a move whose gain exceeds `gain_tolerance`.
        n_misplaced_rows: The number of rows that are nearer to another bin's center than to their
            bin's, in the criterion's metric.
        parameter_names: The names of the score columns, or None.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> report = sq.exchange_stability_report(scores, np.arange(400) % 6)
        >>> report.best_move == (int(report.best_row), int(report.best_bin))
        True
        >>> report.to_dict()["stable"]
        False
    """

    objective: Float[Array, ""]
    best_gain: Float[Array, ""]
    best_row: Int[Array, ""]
    best_bin: Int[Array, ""]
    n_gaining_rows: Int[Array, ""]
    n_misplaced_rows: Int[Array, ""]
    status_record: StatusRecord
    parameter_names: Names = eqx.field(static=True, default=None)

    @property
    def stable(self) -> Bool[Array, ""] | bool:
        """Whether `n_gaining_rows == 0`: a Python bool, unless traced or batched."""
        stable = self.n_gaining_rows == 0
        return bool(stable) if is_concrete_scalar(stable) else stable

    @property
    def best_move(self) -> tuple[int, int] | None:
        """`(best_row, best_bin)`, or None if the labels are stable."""
        return None if self.stable else (int(self.best_row), int(self.best_bin))

    def to_dict(self) -> JsonDict:
        """Return the report as JSON-serializable values.

        Returns:
            `stable`, and every field except `status_record` and `parameter_names`.
        """
        metrics = fields_to_dict(self, skip=("status_record", "parameter_names"))
        return {"stable": self.stable} | metrics

    def __repr__(self) -> str:
        if not is_concrete_scalar(self.objective):
            return super().__repr__()
        if self.stable:
            return f"Exchange-stable: no row gains by moving. Objective {self.objective:.6g}."
        return (
            f"Not stable: {self.n_gaining_rows:,} rows gain by moving. The best move takes row "
            f"{self.best_row} to bin {self.best_bin}, and adds {self.best_gain:.3g} to the "
            f"objective of {self.objective:.6g}."
        )


def exchange_stability_report(
    scores: TableLike,
    labels: VectorLike,
    *,
    weights: VectorLike | None = None,
    n_bins: int | None = None,
    criterion: Criterion | None = None,
    gain_tolerance: float | None = None,
) -> StabilityReport:
    """Compute the exact change in the objective for every move of one row to another bin.

    The labels may come from any method. The result carries no gradient.

    Args:
        scores: The score matrix, of shape `[n_rows, n_parameters]`.
        labels: Each row's bin index, from 0 to `n_bins - 1`.
        weights: Each row's nonnegative weight. Defaults to 1.
        n_bins: The number of bins. Defaults to `max(labels) + 1`. Required if `labels` is traced.
        criterion: `DOptimality()`, the default, or `ProfiledDOptimality(interest)`.
        gain_tolerance: Gains up to this value do not count against stability. By default only
            gains within rounding error are ignored.

    Returns:
        The best move, and the numbers of rows that have a positive gain or a nearer center.

    Raises:
        ContractError: If an input is invalid, or `criterion` is of another kind or has
            `mc_uncertainty`.
        RefusalError: If the binned information is singular, so that the objective is undefined.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> sq.exchange_stability_report(scores, np.arange(400) % 6).stable
        False
        >>> labels = sq.optimize_partition(scores, n_bins=6).labels
        >>> sq.exchange_stability_report(scores, labels).stable
        True
    """
    criterion = validate_criterion(criterion, DOptimality())
    if criterion._family not in (Family.D, Family.PROFILED_D) or criterion.mc_uncertainty:
        raise ContractError(
            "exchange_stability_report implements only DOptimality and ProfiledDOptimality, "
            f"with mc_uncertainty=False; got criterion={criterion!r}."
        )
    matrix, names = inputs.as_score_matrix(scores)
    labels = inputs.as_labels(labels, len(matrix), "labels")
    criterion = criterion._resolve(names, matrix.shape[1])._as_kernel_argument(matrix.shape[1])
    settings = criterion, validate_tolerance(gain_tolerance) or 0.0
    return run_binned_kernel(_build_report, matrix, names, labels, weights, n_bins, *settings)[0]


@jit_kernel(static_argnames="bin_capacity")
def _build_report(
    table: Table,
    assignments: Sharded[Labels],
    n_bins: Array,
    criterion: Criterion,
    tolerance: Any,
    bin_capacity: int,
) -> tuple[StabilityReport, StatusRecord]:
    table, criterion = lax.stop_gradient((table, criterion))
    whitening, status_record = whiten_for_criterion(table, criterion)
    status_record = check_assignments(table, assignments.value, n_bins, status_record)
    problem = Problem(table, whitening, criterion, None, status_record, n_bins, bin_capacity)
    n_nuisance = criterion._count_nuisance(table.n_columns)
    gain = DeterminantGain(whitening.mask_dropped(), n_bins, 0.0, n_nuisance)
    labels, layout = assignments.value, table.layout
    bins = compute_bins(table, gain.whitening, labels, bin_capacity)
    factor = gain.factorize(bins, 0.0)

    def scan_block(block: Array) -> tuple[Array, ...]:
        columns, weights = gain.whitening.read_block(table, block)
        sources = table.read(labels, block).clip(0, n_bins - 1)
        (moves, targets), (lloyd_moves, _) = (
            gain.find_best_moves(table.backend, factor, bins, columns, w, sources)
            for w in (weights, 0 * weights)
        )
        ratios = jnp.where(weights > 0, moves * (weights / whitening.total_weight), -1)
        gains = jnp.log1p(jnp.maximum(ratios, -1))
        flags = jnp.stack([gains > tolerance, (weights > 0) & (lloyd_moves > 0)])
        row = gains.argmax().astype(jnp.int32)
        best_move = gains[row], table.row_indices(block)[row], targets[row]
        return *best_move, flags.sum(1, dtype=jnp.int32)

    gains, rows, targets, counts = blocks.map_blocks(
        scan_block, table.n_used_blocks, table.n_blocks
    )
    gains = jnp.where(lax.iota(jnp.int32, table.n_blocks) < table.n_used_blocks, gains, -jnp.inf)
    max_gain, rows = layout.max(gains.max()), layout.device * table.n_rows + rows
    row = layout.min(jnp.where(gains == max_gain, rows, blocks.NO_INDEX).min())
    target = layout.max(jnp.where((gains == max_gain) & (rows == row), targets, 0).max())
    n_gaining, n_nearer = layout.sum(counts.sum(0, dtype=jnp.int32))
    status_record = problem.reject_negative_weights().status_record
    status_record = status_record.fail_if(factor.is_singular.any(), Status.SINGULAR)
    objective = gain.convert_to_objective(gain.compute_log_retention(factor))
    report = StabilityReport(objective, max_gain, row, target, n_gaining, n_nearer, status_record)
    return report, status_record
