"""`fit_quantizer` for a `MultiReferenceSample`, and its result."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float
from threadpoolctl import threadpool_limits

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import validate_integer
from scorequant_jax._base.display import Display
from scorequant_jax._base.errors import ArgumentError, ContractError, RefusalError, ScoreQuantError
from scorequant_jax._base.tracing import is_traced
from scorequant_jax._kernels.prng import get_key_data
from scorequant_jax.criteria.base import Criterion
from scorequant_jax.criteria.determinant import DOptimality, ProfiledDOptimality
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.reports.information import InformationReport
from scorequant_jax.solvers.base import Termination
from scorequant_jax.solvers.constraints import BinConstraints
from scorequant_jax.solvers.joint.references import Options, Reference, maximize_lowest_retention
from scorequant_jax.solvers.joint.training import MAX_BINS
from scorequant_jax.solvers.soft.config import SoftVoronoiConfig
from scorequant_jax.solvers.trace import Trace
from scorequant_jax.sources.multi_reference import MultiReferenceSample
from scorequant_jax.tasks.generalization import get_retention
from scorequant_jax.tasks.results import QuantizerResult

_DEFAULT_STARTS = 4
_MIN_RETENTION = 1e-6  # below this, a direction is lost


class MultiReferenceResult(QuantizerResult):
    """The result of `fit_quantizer` for a `MultiReferenceSample`.

    Attributes:
        labels: The bin of each training row, or -1 for a row of weight 0 that is not finite.
        train_report: The entry of `train_reports` with the lowest retention.
        criterion: The criterion that was optimized, with column names resolved to indices.
        n_steps: The number of gradient steps.
        quantizer: The fitted quantizer, which takes the routing scores.
        validation_report: The entry of `validation_reports` with the lowest retention, or None.
        hardening_gap: The lowest retention of the softmax bins minus that of the hard bins.
        trace: The best objective after each initialization: about the log of the lowest retention.
        train_reports: The report at each reference point.
        validation_reports: The report at each reference point of `validation`, or None without it.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> x = np.random.default_rng(0).uniform(-0.9, 0.9, 2000)  # with the weight 1 + c x
        >>> references = [sq.ScoreSample(x / (1 + c * x), 1 + c * x) for c in (-1, 0, 1)]
        >>> source = sq.MultiReferenceSample(references, routing_scores=x)
        >>> result = sq.fit_quantizer(source, n_bins=6)
        >>> len(result.train_reports), bool(result.estimate_retention() <= result.retentions.min())
        (3, True)
    """

    train_reports: tuple[InformationReport, ...]
    validation_reports: tuple[InformationReport, ...] | None
    _optimism: Float[np.ndarray, " references"]

    @property
    def retentions(self) -> Float[np.ndarray, " references"]:
        """The training retention at each reference point, profiled if the criterion is."""
        return np.array(list(map(get_retention, self.train_reports)))

    def estimate_retention(self) -> float:
        """Estimate the lowest retention on new events, by cross-validation.

        Returns:
            The lowest of `retentions`, each less the amount by which the fit overstates it.
        """
        return float((self.retentions * np.exp(-self._optimism)).min())

    def _get_display(self) -> Display | None:
        metrics = [
            ("lowest retention on new events (estimated)", f"{self.estimate_retention():.3f}")
        ]
        groups = {"training": self.train_reports, "validation": self.validation_reports}
        tables = [
            [("reference", f"{name} retention")]
            + [(str(index), f"{get_retention(x):.4f}") for index, x in enumerate(reports)]
            for name, reports in groups.items()
            if reports
        ]
        title = (
            f"A quantizer with {self.n_bins} bins, for {len(self.train_reports)} reference points"
        )
        return Display(title, metrics, tables, [])


def fit_multi_reference(
    source: MultiReferenceSample,
    n_bins: int,
    validation: Any,
    criterion: Criterion,
    config: Any,
    constraints: BinConstraints | None,
    key: Any,
    **unsupported: Any,
) -> MultiReferenceResult:
    """Maximize the lowest retention. Each argument in `unsupported` must be None."""
    config, constraints = config or SoftVoronoiConfig(), constraints or BinConstraints()
    _check_options(criterion, config, constraints, unsupported)
    if not isinstance(validation, MultiReferenceSample | None):
        raise ArgumentError("validation must be a MultiReferenceSample, because source is one.")
    first, n_bins = source.references[0], validate_integer("n_bins", n_bins, 1, MAX_BINS)
    criterion = criterion._resolve(first.parameter_names, first.scores.shape[1])
    references, rows = _read_references(source, criterion)
    n_starts = (config.initializer_restarts or _DEFAULT_STARTS) * config.solver_restarts
    seed = np.asarray(get_key_data(config.seed, key)).tolist()
    options = Options(
        n_bins, constraints, criterion.mc_uncertainty, n_starts, config.max_iter, seed
    )
    with threadpool_limits(1, "blas"):  # threads only slow down matrices this small
        outcome = maximize_lowest_retention(references, rows, options)
    quantizer = Quantizer(
        **outcome.boundaries._asdict(),
        criterion=criterion,
        parameter_names=source.routing_names,
        routed=True,
        score_names=first.parameter_names,
        provenance=first.provenance,
    )
    reports, labels = _evaluate(quantizer, source), quantizer._predict_labels(source.routing_scores)
    retention = get_retention(lowest := min(reports, key=get_retention))
    if retention < _MIN_RETENTION:
        raise RefusalError(
            f"{n_bins=} bins of these routing_scores lose a direction of the scores at "
            f"references[{[x is lowest for x in reports].index(True)}]. Use more bins."
        )
    held_out = None if validation is None else _evaluate(quantizer, validation)
    return MultiReferenceResult(
        labels=labels,
        train_report=lowest,
        criterion=criterion,
        n_steps=np.int32(n_starts * config.max_iter),  # pyright: ignore[reportArgumentType]
        _termination=np.int32(Termination.CONVERGED),  # pyright: ignore[reportArgumentType]
        _bound_problem=None,
        quantizer=dataclasses.replace(quantizer, centers=_compute_centers(source, labels, n_bins)),
        validation_report=min(held_out, key=get_retention) if held_out else None,
        hardening_gap=retention * np.expm1(outcome.soft_excess),  # pyright: ignore
        trace=Trace(outcome.history),  # pyright: ignore[reportArgumentType]
        train_reports=reports,
        validation_reports=held_out,
        _optimism=outcome.optimism,
    )


def _check_options(
    criterion: Criterion, config: Any, constraints: BinConstraints, unsupported: dict[str, Any]
) -> None:
    if is_traced():
        raise RefusalError("a MultiReferenceSample cannot be fitted inside jit, vmap or grad.")
    if type(criterion) not in (DOptimality, ProfiledDOptimality):
        raise ContractError(
            "a fit to a MultiReferenceSample implements only DOptimality and ProfiledDOptimality, "
            f"not {type(criterion).__name__}."
        )
    if not isinstance(config, SoftVoronoiConfig):
        raise RefusalError(
            f"a MultiReferenceSample needs SoftVoronoiConfig, not {type(config).__name__}."
        )
    in_use = {name: value is not None for name, value in unsupported.items()}
    for name in ("optimizer", "learning_rate", "temperature"):
        in_use[name] = getattr(config, name) != getattr(SoftVoronoiConfig(), name)
    in_use |= {x: bool(getattr(constraints, x)) for x in ("min_yields", "min_effective_counts")}
    if names := [name for name, is_used in in_use.items() if is_used]:
        raise RefusalError(
            f"a fit to a MultiReferenceSample does not support {' and '.join(names)}."
        )


def _get_weights(source: MultiReferenceSample) -> Float[np.ndarray, "references n"]:
    ones = np.ones(len(source.routing_scores))
    return np.array([ones if x.weights is None else x.weights for x in source.references], float)


def _read_references(
    source: MultiReferenceSample, criterion: Criterion
) -> tuple[list[Reference], np.ndarray]:
    """Return the references and the routing scores, without the rows that have no weight."""
    weights, n_columns = _get_weights(source), source.references[0].scores.shape[1]
    is_active, rows, references = weights.any(0), np.asarray(source.routing_scores, float), []
    prior = (
        np.zeros((n_columns, n_columns))
        if criterion.prior is None
        else np.asarray(criterion.prior, float)
    )
    is_interest = np.asarray(criterion._get_interest_mask(n_columns))
    for index, (sample, own) in enumerate(zip(source.references, weights, strict=True)):
        scores = np.where(own[:, None] != 0, np.asarray(sample.scores, float), 0)
        try:
            if (invalid := np.flatnonzero(~np.isfinite(scores.sum(1) + own))).size:
                raise ContractError(f"the score or weight of row {invalid[0]} is not finite.")
            if own.sum() <= 0:
                raise ContractError("its weights must have a positive sum.")
            references.append(
                Reference.from_scores(scores[is_active], own[is_active], prior, is_interest)
            )
        except ScoreQuantError as error:
            raise type(error)(f"references[{index}] is invalid: {error}") from None
    if (invalid := np.flatnonzero(is_active & ~np.isfinite(rows).all(1))).size:
        raise ContractError(f"routing_scores[{invalid[0]}] is not finite.")
    return references, rows[is_active]


def _evaluate(quantizer: Quantizer, source: MultiReferenceSample) -> tuple[InformationReport, ...]:
    rows = inputs.select_columns(
        source.routing_scores, source.routing_names, quantizer.parameter_names
    )
    return tuple(
        quantizer.evaluate_scores(
            inputs.select_columns(sample.scores, sample.parameter_names, quantizer.score_names),
            sample.weights,
            routing_scores=rows,
            provenance=sample.provenance,
        )
        for sample in source.references
    )


def _compute_centers(source: MultiReferenceSample, labels: Any, n_bins: int) -> np.ndarray:
    """Return each bin's mean score at the first reference point."""
    weights = _get_weights(source)[0]
    labels, scores = (np.asarray(x)[weights != 0] for x in (labels, source.references[0].scores))
    weights = weights[weights != 0]
    sums = np.column_stack([np.bincount(labels, weights * x, n_bins) for x in scores.T])
    return sums / np.bincount(labels, weights, n_bins)[:, None]
