"""The result classes of `optimize_partition` and `fit_quantizer`."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.core
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._base.columns import Names
from scorequant_jax._base.display import Display, DisplayMixin
from scorequant_jax._base.errors import RefusalError
from scorequant_jax._base.memo import MemoMixin, memoize
from scorequant_jax._base.provenance import ScoreProvenance
from scorequant_jax._base.serialization import fields_to_dict, to_builtin
from scorequant_jax._base.status import StatusMixin, StatusRecord
from scorequant_jax._base.tracing import is_concrete_scalar, is_traced
from scorequant_jax._base.typing import JsonDict, TableLike, VectorLike
from scorequant_jax.criteria.base import Criterion, Family
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.reports import text
from scorequant_jax.reports.information import InformationReport, ProfiledInformationReport
from scorequant_jax.solvers.base import Termination
from scorequant_jax.solvers.trace import Trace
from scorequant_jax.tasks.bounds import BoundProblem, add_ceiling
from scorequant_jax.tasks.generalization import NO_ROWS_MESSAGE, RetentionEstimator

if TYPE_CHECKING:
    import pandas as pd

type Labels = Int[Array, " n"] | Any
"""The int32 bin index of each row, or None for a fit to a `ScoreStream`."""


class FitResult(MemoMixin, DisplayMixin, StatusMixin, eqx.Module):
    """Base class of `PartitionResult` and `QuantizerResult`.

    Attributes:
        labels: The bin index of each training row. A row of weight 0 gets its nearest bin, or -1
            if it is not finite. None for a fit to a `ScoreStream`.
        train_report: The information that the bins retain on the training rows.
        criterion: The criterion that was optimized, with column names resolved to indices.
        n_steps: The number of solver steps on the full table.
    """

    labels: Labels
    train_report: InformationReport
    criterion: Criterion
    n_steps: Int[Array, ""]
    _termination: Int[Array, ""]
    _bound_problem: BoundProblem | None

    @property
    def status_record(self) -> StatusRecord:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The status code and the values for its error message."""
        return self.train_report.status_record

    @property
    def parameter_names(self) -> Names:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The column names, or None if the scores had none."""
        return self.train_report.parameter_names

    @property
    def objective(self) -> Float[Array, ""]:
        """The criterion's value on the training rows."""
        return self.train_report.objective

    @property
    def converged(self) -> Bool[Array, ""] | bool:
        """Whether the solver stopped by its own test, with a finite objective throughout.

        It is a Python bool, or an array if the result is traced or batched. If it is false, the
        printed result gives the reason.
        """
        converged = self._termination == Termination.CONVERGED.value
        return bool(converged) if is_concrete_scalar(converged) else converged

    @property
    def train_profiled_report(self) -> ProfiledInformationReport | None:
        """`train_report.profiled` with its `ceiling`, which the first access solves for."""
        return self._report_with_ceiling.profiled

    @property
    @memoize
    def _report_with_ceiling(self) -> InformationReport:
        """`train_report` with the ceiling, which costs a scalar fit and so is computed lazily."""
        is_concrete = is_concrete_scalar(self.objective)
        with jax.core.eval_context():  # the cached value must hold no tracer
            return add_ceiling(self.train_report, self._bound_problem if is_concrete else None)

    @property
    def n_bins(self) -> int:
        """The number of bins."""
        return self.train_report.bin_weights.shape[-1]

    @property
    def provenance(self) -> ScoreProvenance:
        """Whether the training scores were exact or estimated."""
        return self.train_report.provenance

    def to_dict(self) -> JsonDict:
        """Convert the result to JSON-compatible values.

        Returns:
            The public fields, plus `n_bins`, `objective` and `converged`.
        """
        summary = {"n_bins": self.n_bins, "objective": to_builtin(self.objective)}
        summary["converged"] = to_builtin(self.converged)
        report = {"train_report": self._report_with_ceiling.to_dict()}
        return summary | fields_to_dict(self) | report

    def _build_frame(self, quantizer: Quantizer) -> "pd.DataFrame":
        centers = np.asarray(quantizer.centers)
        names = self.parameter_names or range(centers.shape[1])
        columns = {f"center_{name}": column for name, column in zip(names, centers.T, strict=True)}
        return self.train_report.to_frame().assign(**columns)

    def _list_notes(self) -> list[str]:
        """Return the notes on the fit itself, which its report does not have."""
        reason = Termination(max(int(self._termination), 0)).reason
        return [] if reason is None else [f"the solver did not converge: {reason}"]

    def _build_display(self, prefix: str, metrics: list[tuple[str, str]]) -> Display:
        report, name = self.train_report, type(self.criterion).__name__
        title = f"{prefix} {np.asarray(report.bin_counts).sum():,} rows: {self.n_bins} bins, {name}"
        notes = [f"Note: {note}." for note in (*self._list_notes(), *report.notes)]
        return Display(title, [*metrics, ("objective", f"{self.objective:.6g}")], [], notes)


class PartitionResult(FitResult):
    """The result of `optimize_partition`: labels for the rows of one table.

    The labels do not define bins for new rows. Use `compile_quantizer` or `fit_quantizer` for that.

    Attributes:
        labels: The bin index of each training row. A row of weight 0 gets its nearest bin, or -1
            if it is not finite.
        train_report: The information that the bins retain on the training rows.
        criterion: The criterion that was optimized, with column names resolved to indices.
        n_steps: The number of solver steps on the full table.
        objective_history: The objective after each of the first 255 passes over the table, and
            after the last. A traced call pads it with NaN.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> result = sq.optimize_partition(scores, n_bins=6)
        >>> result.labels.shape, result.exchange_stable
        ((400,), True)
        >>> np.array_equal(result.compile_quantizer().predict_scores(scores), result.labels)
        True
        >>> result.to_frame().shape, result.to_dict()["n_bins"]
        ((6, 6), 6)
    """

    objective_history: Float[Array, " scans"]
    _stable: Bool[Array, ""]
    _quantizer: Quantizer

    @property
    def exchange_stable(self) -> Bool[Array, ""] | bool:
        """Whether an exact pass verified that no single-row move improves the objective.

        It is a Python bool, or an array if the result is traced or batched.
        """
        return bool(self._stable) if is_concrete_scalar(self._stable) else self._stable

    def compile_quantizer(self) -> Quantizer:
        """Convert a stable `DOptimality` partition to a nearest-center quantizer.

        Returns:
            A quantizer that reproduces `labels` on the training rows.

        Raises:
            RefusalError: If the criterion is profiled or the partition is not exchange-stable. In
                a traced call, an unstable partition fails the quantizer's `status` instead.
        """
        if self.criterion._family is not Family.D:
            raise RefusalError(
                "a profiled partition has no canonical inductive compilation: its optimal labels "
                "can differ from the nearest-center assignment. Use fit_quantizer instead."
            )
        if is_traced():
            return self._quantizer.status_record.mask_if_failed(self._quantizer)
        self._quantizer.raise_for_status()
        return self._quantizer

    def to_dict(self) -> JsonDict:
        """Convert the result to JSON-compatible values.

        Returns:
            The public fields, plus `n_bins`, `objective`, `converged` and `exchange_stable`.
        """
        return super().to_dict() | {"exchange_stable": to_builtin(self._stable)}

    def to_frame(self) -> "pd.DataFrame":
        """Tabulate the bins.

        Returns:
            A DataFrame with one row per bin: the columns of `InformationReport.to_frame`, then
            `center_<parameter>`, the mean score, for each parameter.
        """
        return self._build_frame(self._quantizer)

    @property
    def _is_optimistic(self) -> bool:
        """Whether bins like these would retain less on new events, beyond the report's error."""
        report = self.train_report  # profiled labels can fit the sampling noise at any row count
        estimator = RetentionEstimator(report, len(report.standard_errors))
        return report.profiled is not None or estimator.may_overfit

    def _list_notes(self) -> list[str]:
        note = (
            "the retention and standard errors are training figures, which new events will not "
            "reach. To bin new events, fit a quantizer"
        )
        return super()._list_notes() + ([note] if self._is_optimistic else [])

    def _get_display(self) -> Display | None:
        """Return the content for `print` and notebooks, or None if traced or batched."""
        if not is_concrete_scalar(self.objective):
            return None
        prefix = "training " if self._is_optimistic else ""
        stability = "exchange-stable", "yes" if self._stable else "no"
        retentions = text.format_retentions(self.train_report, prefix)
        return self._build_display("A partition of", [*retentions, stability])


class QuantizerResult(FitResult):
    """The result of `fit_quantizer`: a quantizer, and reports on the information that it retains.

    Attributes:
        labels: The quantizer's prediction for each training row, or -1 for a row of weight 0 that
            is not finite. None for a fit to a `ScoreStream`.
        train_report: The information that the bins retain on the training rows.
        criterion: The criterion that was optimized, with column names resolved to indices.
        n_steps: The number of solver steps on the full table.
        quantizer: The fitted quantizer, to save or deploy.
        validation_report: The report on the `validation` source, or None without one.
        hardening_gap: The soft retention at the final temperature minus the hard retention, or
            None for a hard solver. It uses the profiled retention if the criterion is profiled,
            and the geometric mean retention otherwise.
        trace: The history of the objective during the fit.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> result = sq.fit_quantizer(sq.ScoreSample(scores), n_bins=6)
        >>> np.array_equal(result.predict_scores(scores), result.labels)
        True
        >>> new_scores = np.random.default_rng(1).normal(size=(400, 3))
        >>> bool(result.evaluate_scores(new_scores).geometric_mean_retention > 0.5)
        True
        >>> result.to_frame().shape, result.to_dict()["n_bins"]
        ((6, 6), 6)
    """

    quantizer: Quantizer
    validation_report: InformationReport | None
    hardening_gap: Float[Array, ""] | None
    trace: Trace

    def estimate_retention(self) -> float:
        """Estimate the retention of `quantizer` on new events, which `train_report` overstates.

        The first call repeats the fit 10 times, each without a tenth of the rows. A table with
        enough rows per bin needs no refit, and gives its training retention. The estimate does
        not use `validation`, and it cannot foresee a tail that the training rows do not sample.

        Returns:
            The profiled retention if the criterion is profiled, and else the geometric mean.

        Raises:
            RefusalError: If most of the refits fail, or if they are needed and the result has no
                training rows, because it went through a JAX transformation or `pickle`.

        Examples:
            >>> import numpy as np
            >>> import scorequant_jax as sq
            >>> scores = np.random.default_rng(0).normal(size=(400, 3))
            >>> result = sq.fit_quantizer(sq.ScoreSample(scores), n_bins=6)
            >>> training = result.train_report.geometric_mean_retention
            >>> bool(0.55 < result.estimate_retention() < training)
            True
        """
        if not is_concrete_scalar(self.objective):
            raise RefusalError(NO_ROWS_MESSAGE)
        self.raise_for_status()
        return self._estimator.estimate

    @property
    @memoize
    def _estimator(self) -> RetentionEstimator:
        n_inputs = max(self.quantizer.input_dim, len(self.train_report.standard_errors))
        return RetentionEstimator(self.train_report, n_inputs)

    def _list_estimate(self) -> list[tuple[str, str]]:
        return self._estimator.list_metrics() if self.validation_report is None else []

    def _list_notes(self) -> list[str]:
        notes = self._estimator.list_notes() if self.validation_report is None else []
        return super()._list_notes() + notes

    def predict_scores(self, scores: TableLike) -> Int[Array, "..."]:
        """Assign each score to a bin with `quantizer`.

        Args:
            scores: `[..., d]`. For `d == 1` the last axis is optional. A DataFrame's columns are
                matched by name. A routed quantizer takes routing scores.

        Returns:
            The int32 bin indices, of shape `[...]`. In a traced call, -1 for a non-finite row.

        Raises:
            ContractError: If the columns do not match or, in an eager call, a row is not finite.
        """
        return self.quantizer.predict_scores(scores)

    def evaluate_scores(
        self,
        scores: TableLike,
        weights: VectorLike | None = None,
        *,
        routing_scores: TableLike | None = None,
    ) -> InformationReport:
        """Report how much of the information in `scores` the quantizer retains.

        Args:
            scores: `[N, d]` scores that the information is measured with.
            weights: `[N]`, of either sign. Defaults to 1. A row of weight 0 is ignored.
            routing_scores: `[N, m]` values that select each row's bin, if not `scores`. Required
                if the quantizer was fitted with routing scores.

        Returns:
            The report. A bin whose signed weights sum to 0 or less is flagged in `cancelled_bins`.

        Raises:
            ContractError: If an input has an invalid shape or value, or `routing_scores` is
                required and missing. In a traced call, invalid values fail the `status` instead.
        """
        return self.quantizer.evaluate_scores(scores, weights, routing_scores=routing_scores)

    @property
    def centers(self) -> Float[Array, "k d"] | None:
        """The mean training score of each bin."""
        return self.quantizer.centers

    @property
    def metric(self) -> Float[Array, "d d"] | None:
        """The metric of the nearest-center assignment, or None for a soft fit."""
        return self.quantizer.metric

    @property
    def validation_profiled_report(self) -> ProfiledInformationReport | None:
        """The validation report on the parameters of interest, or None if there is none."""
        return None if self.validation_report is None else self.validation_report.profiled

    def to_frame(self) -> "pd.DataFrame":
        """Tabulate the bins.

        Returns:
            A DataFrame with one row per bin: the columns of `InformationReport.to_frame`, then
            `center_<parameter>`, the mean score, for each parameter.
        """
        return self._build_frame(self.quantizer)

    def _get_display(self) -> Display | None:
        """Return the content for `print` and notebooks, or None if traced or batched."""
        if not is_concrete_scalar(self.objective):
            return None
        metrics, validation = self._list_estimate(), self.validation_report
        if validation is not None:
            metrics += text.format_retentions(validation, "validation ")
        prefix = "training " if metrics or self._estimator.may_overfit else ""
        metrics += text.format_retentions(self.train_report, prefix)
        if self.hardening_gap is not None:
            metrics.append(("hardening gap", f"{self.hardening_gap:+.6f}"))
        display = self._build_display("A quantizer fitted on", metrics)
        notes = [] if validation is None else validation.notes
        return display._replace(notes=[*display.notes, *(f"In validation: {n}." for n in notes)])
