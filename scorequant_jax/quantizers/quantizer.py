"""The `Quantizer` class, which maps any score to a bin."""

from pathlib import Path
from typing import Any, Self

import equinox as eqx
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import Names, format_names
from scorequant_jax._base.derivatives import add_derivative
from scorequant_jax._base.display import Display, DisplayMixin
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.provenance import ScoreProvenance
from scorequant_jax._base.serialization import fields_to_dict
from scorequant_jax._base.status import StatusMixin, StatusRecord
from scorequant_jax._base.tracing import is_traced, use_precision
from scorequant_jax._base.typing import JsonDict, PathLike, TableLike, VectorLike
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.padding import is_in_host_memory
from scorequant_jax._kernels.prediction import Boundaries, predict_labels
from scorequant_jax._kernels.table import Table, validate_table
from scorequant_jax.criteria.base import Criterion
from scorequant_jax.criteria.determinant import DOptimality
from scorequant_jax.criteria.tracing import is_custom
from scorequant_jax.quantizers.cpp import write_quantizer_header
from scorequant_jax.quantizers.faces import assign_with_flow
from scorequant_jax.quantizers.storage import read_quantizer, write_quantizer
from scorequant_jax.reports.build import ReportContext
from scorequant_jax.reports.fisher import build_prediction_report
from scorequant_jax.reports.information import InformationReport


class Quantizer(DisplayMixin, StatusMixin, eqx.Module):
    """A deployable map from a score `s` to the bin `argmax(slopes @ s + intercepts)`.

    It is evaluated as `slopes @ (s - origin) + offsets`, so that a large common offset in the
    scores causes no loss of precision. Get one from `QuantizerResult.quantizer`,
    `PartitionResult.compile_quantizer` or `Quantizer.load`.

    Attributes:
        origin: A `[d]` reference point within the range of the training scores.
        slopes: The `[K, d]` linear coefficients of the bins.
        offsets: The `[K]` constant terms of the bins at `origin`.
        centers: The mean training score of each bin.
        metric: The `[d, d]` metric in which each score goes to the nearest of `centers`, or None
            if this is not a nearest-center quantizer.
        criterion: The criterion that it was fitted for, which `evaluate_scores` also uses.
        parameter_names: The columns to read from a DataFrame, or None if it was fitted without
            column names.
        routed: Whether it takes routing scores instead of the scores that measure information.
        score_names: If `routed`, the column names of the scores that measure information.
        provenance: Whether the scores that measured its information were exact or estimated.
        cuts: For a routed or constrained quantizer on one column, the `cut_points`. Prediction
            then compares with them directly, because the affine form loses precision when a
            score spans many orders of magnitude. None otherwise.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> quantizer = sq.fit_quantizer(sq.ScoreSample(scores), n_bins=6).quantizer
        >>> quantizer.n_bins, quantizer.input_dim
        (6, 3)
        >>> labels = quantizer.predict_scores(scores)
        >>> affine = scores @ quantizer.slopes.T + quantizer.intercepts
        >>> np.array_equal(labels, affine.argmax(axis=1))
        True
        >>> new_scores = np.random.default_rng(1).normal(size=(400, 3))
        >>> bool(quantizer.evaluate_scores(new_scores).geometric_mean_retention > 0.5)
        True
        >>> loaded = sq.Quantizer.load(quantizer.save("quantizer.sqz"))
        >>> loaded.to_dict()["slopes"] == quantizer.slopes.tolist()
        True
        >>> "int predict_bin(const double* row)" in quantizer.export_cpp("bins.h").read_text()
        True
    """

    origin: Float[Array, " d"]
    slopes: Float[Array, "k d"]
    offsets: Float[Array, " k"]
    centers: Float[Array, "k d"] | None = None
    metric: Float[Array, "d d"] | None = None
    criterion: Criterion | None = None
    status_record: StatusRecord = eqx.field(
        default_factory=lambda: StatusRecord(np.zeros(3, np.int32))
    )
    parameter_names: Names = eqx.field(static=True, default=None)
    routed: bool = eqx.field(static=True, default=False)
    score_names: Names = eqx.field(static=True, default=None)
    provenance: ScoreProvenance = eqx.field(static=True, default=ScoreProvenance())
    cuts: Float[Array, " k-1"] | None = None
    # After `load`, the class name of the custom criterion for which `criterion` stands in.
    _custom_criterion_name: str | None = eqx.field(static=True, default=None, repr=False)

    @property
    def n_bins(self) -> int:
        """The number of bins."""
        return self.slopes.shape[-2]

    @property
    def input_dim(self) -> int:
        """The number of input columns."""
        return self.slopes.shape[-1]

    @property
    def _boundaries(self) -> Boundaries:
        """The arrays that determine the labels."""
        return Boundaries(self.origin, self.slopes, self.offsets, self.cuts)

    @property
    def intercepts(self) -> Float[Array, " k"]:
        """The constant term of each bin's affine function at a score of 0."""
        return self.offsets - (self.slopes * self.origin[..., None, :]).sum(-1)

    @property
    def cut_points(self) -> Float[Array, " k-1"]:
        """The ascending boundaries between the bins of a fitted quantizer on one column."""
        if self.input_dim != 1:
            raise ContractError(f"cut_points requires input_dim=1; got input_dim={self.input_dim}.")
        if self.cuts is None and not is_traced() and (np.diff(self.slopes, axis=-2) < 0).any():
            raise ContractError("cut_points requires bins in ascending order of the score.")
        return self._boundaries.compute_cut_points()

    def predict_scores(self, scores: TableLike) -> Int[Array, "..."]:
        """Assign each score to a bin.

        Args:
            scores: `[..., d]`. For `d == 1` the last axis is optional. A DataFrame's columns are
                matched by name. A routed quantizer takes routing scores.

        Returns:
            The int32 bin indices, of shape `[...]`. In a traced call, -1 for a non-finite row.

        Raises:
            ContractError: If the columns do not match or, in an eager call, a row is not finite.
        """
        array, names = inputs.as_named_scores(scores, self.parameter_names)
        if self.input_dim == 1 and array.shape[-1:] != (1,):
            array = array[..., None]
        labels = self._predict_labels(array)
        if not is_traced() and _get_min_label(labels) < 0:
            self._raise_unlabeled_error(array.reshape(-1, self.input_dim), None, names)
        return labels

    def evaluate_scores(
        self,
        scores: TableLike,
        weights: VectorLike | None = None,
        *,
        routing_scores: TableLike | None = None,
        provenance: ScoreProvenance | None = None,
    ) -> InformationReport:
        """Report how much of the information in `scores` this quantizer retains.

        The report's derivative includes the flow of rows across the boundaries, as the rows or the
        quantizer change. It estimates the derivative for the distribution of the rows.

        Args:
            scores: `[N, d]` scores that the information is measured with.
            weights: `[N]`, of either sign. Defaults to 1. A row of weight 0 is ignored.
            routing_scores: `[N, m]` values that select each row's bin, if not `scores`. Required
                if the quantizer was fitted with routing scores.
            provenance: Whether `scores` are exact or estimated. Defaults to the quantizer's
                `provenance`, or to unknown if an unrouted quantizer receives `routing_scores`.

        Returns:
            The report. A bin whose signed weights sum to 0 or less is flagged in `cancelled_bins`.

        Raises:
            ContractError: If an input has an invalid shape or value, or `routing_scores` is
                required and missing. In a traced call, invalid values fail the `status` instead.
        """
        matrix, names = inputs.as_score_matrix(scores, self._measured_names)
        context = self._get_report_context(matrix, names, routing_scores is not None, provenance)
        routing = matrix
        if routing_scores is not None:
            routing, _ = inputs.as_routing_matrix(routing_scores, matrix, self.parameter_names)
        return self._build_report(routing, matrix, weights, context)

    def save(self, path: PathLike) -> Path:
        """Write the quantizer to a file atomically.

        The file contains no code. A custom criterion is stored as the built-in criterion that it
        extends, or else as `DOptimality`, with its `prior` and `mc_uncertainty`. The reports of
        the loaded quantizer then have a NaN `objective`.

        Args:
            path: The output file, by convention `*.sqz`. Its directory must exist.

        Returns:
            `path` as a `Path`.

        Raises:
            ContractError: If the quantizer is traced, batched or not finite, or `path` cannot be
                a file.
            ScoreQuantError: If the quantizer has a failed `status`.
        """
        self._check_concrete("save")
        criterion = self.criterion
        if criterion is not None and not self.routed:  # a layer's `harden` leaves it unresolved
            criterion = criterion._resolve(self.parameter_names, self.input_dim)
        write_quantizer(Path(path), vars(self) | {"criterion": criterion})
        return Path(path)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a quantizer from a file.

        Args:
            path: A file written by `save` or by `scorequant` 0.4.

        Returns:
            The quantizer, with NumPy arrays.

        Raises:
            ContractError: If the file is corrupt, inconsistent, too large or of a newer format.
            OSError: If the file cannot be read.
        """
        return cls(**read_quantizer(Path(path)))

    def export_cpp(self, path: PathLike, function_name: str = "predict_bin") -> Path:
        """Write a self-contained C++17 header that applies the quantizer, atomically.

        It defines `int function_name(const double* row)`, which returns the bin that
        `predict_scores` gives the row in float64, or -1 if the row is not finite.

        Args:
            path: The output file, by convention `*.h`. Its directory must exist.
            function_name: The function's name, which also prefixes the header's constants.

        Returns:
            `path` as a `Path`.

        Raises:
            ContractError: If `function_name` is not a valid C++ name, or as in `save`.
            ScoreQuantError: If the quantizer has a failed `status`.
        """
        self._check_concrete("export_cpp")
        write_quantizer_header(Path(path), function_name, self._boundaries, self.parameter_names)
        return Path(path)

    def to_dict(self) -> JsonDict:
        """Convert the quantizer to JSON-compatible values.

        Returns:
            The fields, with arrays as lists.
        """
        return fields_to_dict(self)

    def _check_concrete(self, method: str) -> None:
        if is_traced() or self.slopes.ndim != 2:
            raise ContractError(
                f"{method}() takes one quantizer: call it outside jit, not on a batch."
            )
        self.raise_for_status()

    def _get_display(self) -> Display | None:
        """Return the content for `print` and notebooks, or None if traced or batched."""
        if isinstance(self.slopes, Tracer) or self.slopes.ndim != 2:
            return None
        columns = ", ".join(format_names(self.parameter_names, self.input_dim))
        metrics = [("routing scores" if self.routed else "scores", columns)]
        if self.criterion is not None:
            name = self._custom_criterion_name or type(self.criterion).__name__
            metrics.append(("fitted for", name if name.isprintable() else repr(name)))
        if self.provenance.kind != "unknown":
            metrics.append(("measured with", f"{self.provenance.kind} scores"))
        return Display(f"A quantizer with {self.n_bins} bins", metrics, [], [])

    @property
    def _measured_names(self) -> Names:
        """The column names of the scores that measure information."""
        return self.score_names if self.routed else self.parameter_names

    def _get_report_context(
        self, scores: Any, names: Names, has_routing: bool, provenance: ScoreProvenance | None
    ) -> ReportContext:
        """Return the context of a report on the matrix `scores`."""
        if self.routed and not has_routing:
            raise ContractError("routing_scores is required: this quantizer has routed=True.")
        if not is_traced():
            self.raise_for_status()
        if provenance is None or provenance.kind == "unknown":
            provenance = self.provenance if has_routing == self.routed else ScoreProvenance()
        criterion = (self.criterion or DOptimality())._resolve(names, scores.shape[1])
        has_objective = self._custom_criterion_name is None or is_custom(type(criterion))
        return ReportContext(criterion, names, provenance, has_objective=has_objective)

    def _build_report(
        self, rows: Any, scores: Any, weights: Any, context: ReportContext
    ) -> InformationReport:
        """Report on the matrix `scores`, in the bins of `rows`."""
        labels = self._predict_labels(rows)
        report = build_prediction_report(scores, labels, weights, self.n_bins, context)
        return add_boundary_term(report, rows, scores, weights, labels, context, self._boundaries)

    def _predict_labels(self, scores: Any) -> Any:
        """Return the bin index of each row of the array `scores`, or -1 if it is not finite."""
        if scores.shape[-1:] != (self.input_dim,):
            raise ContractError(
                f"this quantizer takes {self.input_dim} columns; got scores.shape={scores.shape}."
            )
        return predict_labels(self._boundaries, scores)

    def _raise_unlabeled_error(
        self, rows: Any, weights: Any, names: Names, offset: int = 0
    ) -> None:
        """Raise the reason why a weighted row has no label. `offset` is the index of `rows[0]`."""
        self.raise_for_status()
        with use_precision(rows.dtype):
            table = Table.from_arrays(rows, inputs.as_weights(weights, rows))
            _, row, column = np.asarray(_get_table_status(table).record).tolist()
        raise ContractError(
            f"scores[{offset + row}, {repr(names[column]) if names else column}] is not finite "
            "(NaN or inf), so the row has no bin. Replace the value or drop the row."
        )


def add_boundary_term(
    report: InformationReport,
    rows: Any,
    scores: Any,
    weights: Any,
    labels: Any,
    context: ReportContext,
    boundaries: Boundaries,
) -> InformationReport:
    """Return `report`, with the derivative from `rows` that cross `boundaries` added to its own."""
    if not is_traced():
        return report

    def build_report(variables: Any, constants: Any) -> InformationReport:
        (boundaries, rows), (scores, weights, labels, context) = variables, constants
        assignments = assign_with_flow(boundaries, rows, weights, labels)
        return build_prediction_report(scores, assignments, weights, assignments.shape[1], context)

    constants = scores, inputs.as_weights(weights, scores), labels, context
    return add_derivative(report, build_report, (boundaries, rows), constants)


def _get_min_label(labels: Any) -> int:
    """Return `min(labels, 0)`. For host arrays, NumPy is faster than one JAX dispatch."""
    return (np.asarray(labels) if is_in_host_memory(labels) else labels).min(initial=0)


@jit_kernel()
def _get_table_status(table: Table) -> StatusRecord:
    return validate_table(table)[1]
