"""The two entry points, and the choice of a solver for a criterion."""

from collections.abc import Callable
from typing import Any

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import get_column_index
from scorequant_jax._base.errors import ArgumentError, ContractError, RefusalError, ScoreQuantError
from scorequant_jax._base.provenance import ScoreProvenance
from scorequant_jax._base.tracing import is_traced
from scorequant_jax._base.typing import KeyLike, PathLike, TableLike, VectorLike
from scorequant_jax.criteria.base import Criterion, Family, validate_criterion
from scorequant_jax.criteria.determinant import DOptimality
from scorequant_jax.providers.base import ScoreProvider
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.reports.build import check_cancelled
from scorequant_jax.reports.information import InformationReport
from scorequant_jax.solvers.base import Config
from scorequant_jax.solvers.constraints import BinConstraints
from scorequant_jax.solvers.exchange.config import DExchangeConfig, MahalanobisLloydConfig
from scorequant_jax.solvers.lloyd.config import KMeansConfig
from scorequant_jax.solvers.scalar.config import ScalarDPConfig
from scorequant_jax.solvers.soft.config import SoftVoronoiConfig
from scorequant_jax.solvers.trace import Trace
from scorequant_jax.sources.multi_reference import MultiReferenceSample
from scorequant_jax.sources.samples import ScoreSample, Source, validate_source
from scorequant_jax.sources.streams.stream import ScoreStream
from scorequant_jax.tasks import gradients
from scorequant_jax.tasks.bounds import BoundProblem
from scorequant_jax.tasks.pipeline import FitRequest, run_fit
from scorequant_jax.tasks.results import FitResult, PartitionResult, QuantizerResult

type SolverConfig = Config
"""An instance of a solver's config class, such as `DExchangeConfig()`."""

# The default for a task and criterion is the first config here that supports both.
_SOLVERS = DExchangeConfig, MahalanobisLloydConfig, KMeansConfig, SoftVoronoiConfig, ScalarDPConfig


def optimize_partition(
    scores: TableLike,
    *,
    n_bins: int,
    weights: VectorLike | None = None,
    criterion: Criterion | None = None,
    config: SolverConfig | None = None,
    initial_labels: VectorLike | None = None,
    provenance: ScoreProvenance | None = None,
    key: KeyLike | None = None,
    checkpoint: PathLike | None = None,
) -> PartitionResult:
    """Label the rows of a score table so that the bins retain the maximum Fisher information.

    The solver finds a local optimum for this table. To bin new rows, use `fit_quantizer`.

    Args:
        scores: `[N, d]`, or `[N]` for one parameter: an array, a list or a DataFrame. Scores are
            not centered.
        n_bins: The number of bins.
        weights: `[N]`, nonnegative. Defaults to 1. A row of weight 0 is ignored, even if it
            contains NaN.
        criterion: `DOptimality()`, the default, or `ProfiledDOptimality(interest)`.
        config: `DExchangeConfig()`, the default, or `MahalanobisLloydConfig()`.
        initial_labels: `[N]` labels to start from. The result has an objective at least as high,
            and keeps their bin numbering.
        provenance: Whether the scores are exact or estimated.
        key: A JAX PRNG key, which overrides the `seed` of `config`.
        checkpoint: A file that stores the solver's state, so that an interrupted call resumes
            when it is repeated. It is deleted when the fit finishes.

    Returns:
        The labels and their report. A traced call cannot raise on invalid values: it returns NaN
        metrics and a failed `status`, which `raise_for_status()` converts to the exception.

    Raises:
        ContractError: If an input has an invalid shape or value, or `config` does not implement
            `criterion`.
        RefusalError: If `n_bins` is too small to retain every direction of the scores, or the
            criterion has `mc_uncertainty=True`.
        TypeError: If `criterion` is not a `Criterion`, or `config` is not a config for this task.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> result = sq.optimize_partition(scores, n_bins=6)
        >>> np.unique(result.labels).tolist()
        [0, 1, 2, 3, 4, 5]
        >>> bool(result.train_report.geometric_mean_retention > 0.5)
        True
    """
    criterion = validate_criterion(criterion, DOptimality())
    config = _resolve_config("optimize_partition", "_partition_families", config, criterion)
    _check_options(config, _list_options(criterion, None, None))
    n_bins = inputs.validate_n_bins(n_bins)
    sample = ScoreSample(scores, weights, provenance=provenance)
    criterion = criterion._resolve(sample.parameter_names, sample.scores.shape[1])
    request = FitRequest(sample, n_bins, criterion, config, key, True, initial_labels)
    labels, quantizer, report, solution = run_fit(gradients.detach_config(request), checkpoint)
    if is_traced():
        quantizer, report = gradients.attach_fit_derivatives(request, labels, quantizer, report)
    result = PartitionResult(
        labels=labels,
        train_report=report,
        criterion=criterion,
        _bound_problem=BoundProblem.from_sample(sample, criterion),
        n_steps=solution.n_steps,
        _termination=solution.termination,
        _stable=solution.stable,
        objective_history=_guard_trace(solution.trace, request).objective,
        _quantizer=quantizer,
    )
    return _mask_result(result, request) if is_traced() else result


def fit_quantizer(
    source: Source,
    *,
    n_bins: int,
    provider: ScoreProvider | None = None,
    validation: Source | None = None,
    criterion: Criterion | None = None,
    config: SolverConfig | None = None,
    constraints: BinConstraints | None = None,
    initial_quantizer: Quantizer | None = None,
    key: KeyLike | None = None,
    checkpoint: PathLike | None = None,
) -> QuantizerResult:
    """Fit a quantizer, a map from any score to a bin, that retains the maximum Fisher information.

    Args:
        source: The training data: a `ScoreSample`, `ObservationSample`, `IntegrationSource`,
            `ScoreStream` or `MultiReferenceSample`.
        n_bins: The number of bins.
        provider: Maps observations to scores. Required if `source` contains observations.
        validation: A held-out source. It produces `validation_report` and does not affect the fit.
        criterion: The objective to maximize. Defaults to `DOptimality()`.
        config: The solver and its options. Defaults to `DExchangeConfig()` for `DOptimality`,
            `KMeansConfig()` for `NormalizedTrace` and `SoftVoronoiConfig()` otherwise.
            `DOptimality` also defaults to `SoftVoronoiConfig()` with routing scores,
            `mc_uncertainty`, `constraints` or signed weights.
        constraints: Lower limits that every bin must satisfy.
        initial_quantizer: A quantizer of `n_bins` bins to refine, instead of the solver's own
            initializations. A converged result has an objective at least as high, if this one
            meets `constraints` and has no empty bin.
        key: A JAX PRNG key, which overrides the `seed` of `config`.
        checkpoint: A file that stores the solver's state, so that an interrupted call resumes
            when it is repeated. It is deleted when the fit finishes.

    Returns:
        The quantizer and its reports. A traced call cannot raise on invalid values: it returns NaN
        metrics and a failed `status`, which `raise_for_status()` converts to the exception.

    Raises:
        ContractError: If an input has an invalid shape or value, or `config` does not implement
            `criterion`.
        RefusalError: If `n_bins` is too small for the directions that `criterion` needs,
            `constraints` cannot be met, or `config` does not support an option in use.
        TypeError: If `criterion`, `config` or `constraints` has the wrong type.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> result = sq.fit_quantizer(sq.ScoreSample(scores), n_bins=6)
        >>> bool(result.train_report.geometric_mean_retention > 0.5)
        True
        >>> new_scores = np.random.default_rng(1).normal(size=(400, 3))
        >>> result.predict_scores(new_scores).shape
        (400,)
    """
    criterion = validate_criterion(criterion, DOptimality())
    n_bins, source = inputs.validate_n_bins(n_bins), validate_source(source, "source")
    if config is not None:
        _resolve_config("fit_quantizer", "_quantizer_families", config, criterion)
    if not isinstance(constraints, BinConstraints | None):
        raise ArgumentError(f"constraints must be a BinConstraints; got {constraints!r}.")
    if isinstance(source, MultiReferenceSample):
        from scorequant_jax.tasks.multi_reference import fit_multi_reference  # imports SciPy

        arguments = source, n_bins, validation, criterion, config, constraints, key
        unsupported = {"checkpoint": checkpoint, "initial_quantizer": initial_quantizer}
        return fit_multi_reference(*arguments, provider=provider, **unsupported)
    source._check_options(criterion, constraints)
    sample = source._draw_sample(n_bins, provider)
    config = config or get_default_config(criterion, sample, constraints)
    _check_options(config, _list_options(criterion, sample, constraints))
    criterion = criterion._resolve(sample.parameter_names, sample.scores.shape[1])
    validate = None if validation is None else _build_validator(validation, provider, sample)
    request = FitRequest(sample, n_bins, criterion, config, key, constraints=constraints)
    request = request._replace(initial_quantizer=initial_quantizer)
    labels, quantizer, report, solution = run_fit(
        gradients.detach_config(request), checkpoint, source._is_quadrature
    )
    soft_retention = solution.soft_retention
    hard_retention = (report.profiled or report).geometric_mean_retention
    gap = None if soft_retention is None else soft_retention - hard_retention
    if is_traced():
        gap = gradients.refuse_fit_derivative(gap, request, "hardening_gap")
        quantizer, report = gradients.attach_fit_derivatives(
            request, labels, quantizer, report, source._is_quadrature
        )
    if is_stream := isinstance(source, ScoreStream):  # the fit saw only a coreset
        labels, report = None, source._evaluate(quantizer, sample)
        check_cancelled(report.status_record, report.cancelled_bins).raise_if_failed()
    result = QuantizerResult(
        labels=labels,
        train_report=report,
        criterion=criterion,
        n_steps=solution.n_steps,
        _termination=solution.termination,
        _bound_problem=None if is_stream else BoundProblem.from_sample(sample, criterion),
        quantizer=quantizer,
        validation_report=None if validate is None else validate(quantizer, report),
        hardening_gap=gap,
        trace=_guard_trace(solution.trace, request),
    )
    if is_traced():
        return _mask_result(result, request)
    result._estimator.keep_request(request)
    return result


def get_default_config(
    criterion: Criterion, sample: ScoreSample, constraints: BinConstraints | None
) -> SolverConfig:
    """Return the config that `fit_quantizer` uses for `config=None`."""
    options = _list_options(criterion, sample, constraints)
    if criterion._family is Family.D and (options or sample._is_signed):
        return SoftVoronoiConfig()
    return _resolve_config("fit_quantizer", "_quantizer_families", None, criterion)


def _resolve_config(task: str, attribute: str, config: Any, criterion: Criterion) -> SolverConfig:
    """Return `config`, or the default if it is None, after checking that it supports `criterion`.

    `attribute` names the class attribute that lists a solver's criterion families for `task`.
    """
    solvers = [solver for solver in _SOLVERS if getattr(solver, attribute)]
    if config is None:
        matching = (s for s in solvers if criterion._family in getattr(s, attribute))
        config = next(matching, solvers[0])()
    supported: tuple[Family, ...] = getattr(config, attribute) if isinstance(config, Config) else ()
    if not supported:
        names = " or ".join(f"{solver.__name__}()" for solver in solvers)
        actual = type(config).__name__ if isinstance(config, Config) else repr(config)
        raise TypeError(f"{task} takes {names} as its config; got {actual}.")
    if criterion._family not in supported:
        raise ContractError(
            f"{type(config).__name__} implements only {', '.join(f.value for f in supported)} "
            f"for {task}, not {type(criterion).__name__}."
        )
    return config


def _list_options(
    criterion: Criterion, sample: ScoreSample | None, constraints: BinConstraints | None
) -> list[str]:
    """Return the names of the inference options that are in use."""
    in_use = {
        "routing_scores": sample is not None and sample.routing_scores is not None,
        "mc_uncertainty": criterion.mc_uncertainty,
        "constraints": constraints is not None,
    }
    return [name for name, used in in_use.items() if used]


def _check_options(config: SolverConfig, options: list[str]) -> None:
    if options and not config._supports_inference_options:
        raise RefusalError(
            f"{type(config).__name__} does not support {' and '.join(options)}. "
            "Use fit_quantizer with SoftVoronoiConfig() and any criterion except NormalizedTrace."
        )


def _build_validator(
    validation: Any, provider: ScoreProvider | None, training: ScoreSample
) -> Callable[[Quantizer, InformationReport], InformationReport]:
    """Read and check `validation` before the fit. Return a function that reports on it."""
    source = validate_source(validation, "validation")
    has_scores = isinstance(source, ScoreSample | ScoreStream)
    sample = source._draw_sample(1, None if has_scores else provider)
    names, expected_names = sample.parameter_names, training.parameter_names
    if training.routing_scores is not None and sample.routing_scores is None:
        raise ContractError("validation needs routing_scores, because source has them.")
    if names and expected_names:
        for name in expected_names:
            get_column_index(name, names, len(names))
    elif sample.scores.shape[1] != training.scores.shape[1]:
        raise ContractError(
            f"the validation scores have {sample.scores.shape[1]} columns, "
            f"but the training scores have {training.scores.shape[1]}."
        )

    def validate(quantizer: Quantizer, training_report: InformationReport) -> InformationReport:
        try:
            return source._evaluate(quantizer, sample, training_report)
        except ScoreQuantError as error:
            error.args = (f"in the validation source, {error}",)
            raise

    return validate


def _mask_result[Result: FitResult](result: Result, request: FitRequest) -> Result:
    """Return the result of a traced call, which is masked if the fit failed."""
    return gradients.refuse_config_derivative(result.status_record.mask_if_failed(result), request)


def _guard_trace(trace: Trace, request: FitRequest) -> Trace:
    """In a traced call, refuse the derivative of all of `trace` but its temperatures."""
    if not is_traced():
        return trace
    history = gradients.refuse_fit_derivative(trace._replace(temperatures=None), request, "trace")
    return history._replace(temperatures=trace.temperatures)
