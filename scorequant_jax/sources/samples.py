"""The `Source` base class, and the in-memory samples of scores and of observations."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import Names
from scorequant_jax._base.errors import ArgumentError, ContractError
from scorequant_jax._base.provenance import ScoreProvenance
from scorequant_jax._base.tracing import use_precision
from scorequant_jax._base.typing import TableLike, VectorLike
from scorequant_jax.criteria.base import Criterion
from scorequant_jax.providers.base import ScoreProvider, validate_optional_names
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.reports.build import ReportContext
from scorequant_jax.reports.information import InformationReport
from scorequant_jax.sources.processes import Processes, ProcessLabels


class Source(eqx.Module):
    """Base class of the weighted point sets (measures) that a quantizer is fitted on."""

    _is_quadrature: ClassVar[bool] = False  # whether the points are nodes, with no sampling error

    @abc.abstractmethod
    def _to_sample(self, provider: ScoreProvider | None) -> ScoreSample:
        """Return the scores and weights of the points."""

    def _draw_sample(self, n_bins: int, provider: ScoreProvider | None = None) -> ScoreSample:
        """Return the points to fit `n_bins` bins on: by default, all of them."""
        return self._to_sample(provider)

    def _check_options(self, criterion: Criterion, constraints: Any = None) -> None:
        """Raise `RefusalError` for options that a fit on `_draw_sample` cannot honor."""

    def _evaluate(
        self, quantizer: Quantizer, sample: ScoreSample, training: InformationReport | None = None
    ) -> InformationReport:
        """Report on all points, given their `_draw_sample`. `training` is a report to compare."""
        scores, rows, context = sample._align_columns(quantizer)
        context = context._replace(is_quadrature=self._is_quadrature, training_report=training)
        return quantizer._build_report(rows, scores, sample.weights, context)


class ScoreSample(Source):
    """An in-memory table of scores with optional weights. It takes no provider.

    Args:
        scores: `[N, d]` or `[N]`: an array, a list or a DataFrame.
        weights: `[N]` row weights. Defaults to 1. Negative weights require `SoftVoronoiConfig`,
            which then becomes the default solver.
        routing_scores: `[N, m]` or `[N]`: features that are available for real events, such as a
            classifier's output. If set, the quantizer assigns bins from these, and `scores` is
            used only to measure information.
        processes: `[N]` process labels (names or integers), for `BinConstraints.min_yields`.
        parameter_names: The column names. For a DataFrame, the columns to select.
        provenance: Whether the scores are exact or estimated. Defaults to unknown.

    Raises:
        ContractError: If an argument has the wrong shape or type.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> sample = sq.ScoreSample(scores, parameter_names=["a", "b", "c"])
        >>> sample.scores.shape, sample.parameter_names
        ((400, 3), ('a', 'b', 'c'))
    """

    scores: Float[Array, "n d"]
    weights: Float[Array, " n"] | None
    routing_scores: Float[Array, "n m"] | None
    processes: Processes | None
    parameter_names: Names = eqx.field(static=True)
    routing_names: Names = eqx.field(static=True)
    provenance: ScoreProvenance = eqx.field(static=True)

    def __init__(
        self,
        scores: TableLike,
        weights: VectorLike | None = None,
        *,
        routing_scores: TableLike | None = None,
        processes: ProcessLabels | Processes | None = None,
        parameter_names: Sequence[str] | None = None,
        provenance: ScoreProvenance | None = None,
    ):
        matrix, names = inputs.as_score_matrix(scores, validate_optional_names(parameter_names))
        n_rows, n_columns = matrix.shape
        if names is not None and len(names) != n_columns:
            raise ContractError(f"got {len(names)} parameter_names for {n_columns} score columns.")
        self.routing_scores = self.routing_names = None
        if routing_scores is not None:
            routing, self.routing_names = inputs.as_routing_matrix(routing_scores, matrix)
            self.routing_scores = routing
            if routing.dtype.itemsize > matrix.dtype.itemsize:
                with use_precision(routing.dtype):
                    matrix = matrix.astype(routing.dtype)
        self.processes = None if processes is None else Processes.from_labels(processes, n_rows)
        with use_precision(matrix.dtype):
            self.weights = inputs.as_weights(weights, matrix)
        self.scores, self.parameter_names = matrix, names
        if not isinstance(provenance, ScoreProvenance | None):
            raise ArgumentError(f"provenance must be a ScoreProvenance; got {provenance!r}.")
        self.provenance = provenance or ScoreProvenance()

    def _to_sample(self, provider: ScoreProvider | None) -> ScoreSample:
        if provider is not None:
            raise ContractError(
                "a ScoreSample already contains scores, so it takes no provider. "
                "Pass provider=None, or use an ObservationSample."
            )
        return self

    @property
    def _is_signed(self) -> bool:
        """Whether any weight is negative. Always False for traced weights."""
        if self.weights is None or isinstance(self.weights, Tracer):
            return False
        with use_precision(self.weights.dtype), jax.ensure_compile_time_eval():
            return bool(self.weights.min() < 0)

    @property
    def _n_routing_columns(self) -> int:
        """The number of columns that a quantizer of this sample takes."""
        return (self.scores if self.routing_scores is None else self.routing_scores).shape[1]

    def _list_matrices(self) -> list[np.ndarray]:
        """Return `scores` and, if set, `routing_scores`, in host memory."""
        return [np.asarray(x) for x in (self.scores, self.routing_scores) if x is not None]

    def _replace_arrays(self, scores: Any, weights: Any, routing_scores: Any) -> Self:
        """Return a copy with these arrays, without validating them."""
        return eqx.tree_at(
            lambda sample: (sample.scores, sample.weights, sample.routing_scores),
            self,
            (scores, weights, routing_scores),
            is_leaf=lambda node: node is None,
        )

    def _align_columns(self, quantizer: Quantizer) -> tuple[Any, Any, ReportContext]:
        """Return the scores and routing rows in `quantizer`'s column order, and their context."""
        names = quantizer._measured_names or self.parameter_names
        has_routing = self.routing_scores is not None
        scores = inputs.select_columns(self.scores, self.parameter_names, names)
        context = quantizer._get_report_context(scores, names, has_routing, self.provenance)
        return scores, self._get_routing_rows(quantizer), context

    def _get_routing_rows(self, quantizer: Quantizer) -> Any:
        """Return `routing_scores` if set, else `scores`, in `quantizer`'s column order."""
        if self.routing_scores is None:
            return inputs.select_columns(
                self.scores, self.parameter_names, quantizer.parameter_names
            )
        return inputs.select_columns(
            self.routing_scores, self.routing_names, quantizer.parameter_names
        )


class ObservationSample(Source):
    """Observed or simulated events with optional weights. A provider computes their scores.

    Attributes:
        observations: An array or a DataFrame with one row per event.
        weights: `[N]` event weights. Defaults to 1.

    Raises:
        ContractError: If `observations` has no rows, or an array is not numeric.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> source = sq.ObservationSample(np.random.default_rng(0).normal(size=(400, 3)))
        >>> provider = sq.ScoreFunction(lambda x: x)  # the score of a unit normal's mean
        >>> sq.fit_quantizer(source, n_bins=6, provider=provider).labels.shape
        (400,)
    """

    observations: TableLike = eqx.field(converter=inputs.as_observations)
    weights: VectorLike | None = eqx.field(
        default=None, converter=lambda w: None if w is None else inputs.as_array(w, "weights")
    )

    def _to_sample(self, provider: ScoreProvider | None) -> ScoreSample:
        if provider is None:
            raise ContractError(
                "observations need a provider to compute their scores; got provider=None. "
                "Pass, for example, provider=AutodiffScore(log_likelihood, parameters)."
            )
        if not isinstance(provider, ScoreProvider):
            raise ArgumentError(
                f"provider must be a ScoreProvider; got {type(provider).__name__}. "
                "Wrap a function in ScoreFunction."
            )
        scores, names = provider._score_with_names(self.observations)
        return ScoreSample(
            scores, self.weights, parameter_names=names, provenance=provider.provenance
        )


def validate_source(source: Any, argument_name: str) -> Source:
    """Return `source`, or raise `ArgumentError` if it is not a `Source`."""
    if isinstance(source, Source):
        return source
    if callable(source) or isinstance(source, ScoreProvider):
        raise ArgumentError(
            f"{argument_name} must be a measure, but a callable defines no event distribution. "
            "Pass an ObservationSample or IntegrationSource, with provider=ScoreFunction(function)."
        )
    raise ArgumentError(
        f"{argument_name} must be a Source; got {type(source).__name__}. "
        "Wrap it in ScoreSample or ObservationSample."
    )
