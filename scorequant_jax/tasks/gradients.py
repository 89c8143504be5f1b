"""The derivatives of a fit's outputs. A solver has none, so they are attached afterward."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
from jax import lax
from jax.core import Tracer

from scorequant_jax._base import inputs
from scorequant_jax._base.derivatives import add_derivative, refuse_derivative
from scorequant_jax._base.tracing import is_traced
from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax._kernels.table import Table, pad_array
from scorequant_jax.criteria.base import Family
from scorequant_jax.criteria.spectrum import EOptimality
from scorequant_jax.quantizers.faces import assign_with_flow
from scorequant_jax.quantizers.quantizer import Quantizer, add_boundary_term
from scorequant_jax.reports.build import ReportContext
from scorequant_jax.reports.fisher import cell_moments
from scorequant_jax.reports.information import InformationReport
from scorequant_jax.tasks.implicit import follow_optimum, follow_rows
from scorequant_jax.tasks.pipeline import FitRequest

_MAX_PARAMETERS = 2048  # the Jacobian takes one pass over the table for each

_ALTERNATIVE = (
    "To hold the bins fixed, call evaluate_scores on jax.lax.stop_gradient(quantizer). To train "
    "them, use sq.nn."
)


def attach_fit_derivatives(
    request: FitRequest,
    labels: Any,
    quantizer: Quantizer,
    report: InformationReport,
    is_quadrature: bool = False,
) -> tuple[Quantizer, InformationReport]:
    """Return the outputs of a traced `run_fit`, with their derivatives by `request`.

    The values do not change. On entry, only `report` has a derivative: that at fixed `labels`.
    """
    sample, criterion = request.sample, request.criterion
    rows = sample.scores if sample.routing_scores is None else sample.routing_scores
    data, variables = (rows, sample.scores, sample.weights), _list_variables(request)
    fitted = lax.stop_gradient(quantizer._boundaries)
    if (reason := _find_refusal(request, fitted)) is None:
        constants = fitted, labels, quantizer.metric is not None
        boundaries = add_derivative(fitted, _follow_optimum, (data, criterion), constants)
    else:
        message = f"the optimal bins have no derivative {reason}. {_ALTERNATIVE}"
        boundaries = refuse_derivative(fitted, variables, message)
    centers = lax.stop_gradient(quantizer.centers)
    quantizer = dataclasses.replace(
        quantizer,
        **boundaries._replace(origin=fitted.origin)._asdict(),
        centers=add_derivative(centers, _compute_centers, (data, boundaries), labels),
        metric=refuse_fit_derivative(quantizer.metric, request, "metric"),
    )
    if request.is_partition:
        return quantizer, _refuse_bin_weights(report, sample.scores)

    context = ReportContext(criterion, sample.parameter_names, sample.provenance, is_quadrature)
    add_term = partial(
        add_boundary_term, report, rows, sample.scores, sample.weights, labels, context
    )
    moved = add_term(quantizer._boundaries)
    if request.constraints is not None:
        return quantizer, moved
    # By the envelope theorem, the criterion needs no derivative of the optimum. If it depends only
    # on the rows that the quantizer labels, a row on a face is worth the same in both bins.
    if sample.routing_scores is not None or criterion.mc_uncertainty:
        report = add_term(add_derivative(fitted, _follow_rows, rows, (fitted, labels, data[2])))
    get_metrics = _select_optimized_metrics(criterion._family)
    return quantizer, eqx.tree_at(get_metrics, moved, get_metrics(report))


def refuse_fit_derivative[Tree](value: Tree, request: FitRequest, name: str) -> Tree:
    """Return `value`, an output called `name` that has no derivative by the inputs of the fit."""
    message = f"a fit's {name} has no derivative. Differentiate its report or its quantizer."
    return refuse_derivative(value, _list_variables(request), message)


def detach_config(request: FitRequest) -> FitRequest:
    """Return `request` with settings that carry no derivative into the solver."""
    if not is_traced():
        return request
    settings = request.config, request.initial_quantizer
    traced, others = eqx.partition(settings, lambda leaf: isinstance(leaf, Tracer))
    config, quantizer = eqx.combine(lax.stop_gradient(traced), others)
    return request._replace(config=config, initial_quantizer=quantizer)


def refuse_config_derivative[Tree](value: Tree, request: FitRequest) -> Tree:
    """Return `value`, which has no derivative by the solver's settings."""
    message = f"a fit has no derivative by the settings of {type(request.config).__name__}"
    settings = request.config, request.initial_quantizer
    return refuse_derivative(value, settings, f"{message}, or by initial_quantizer.")


def _list_variables(request: FitRequest) -> Any:
    return request.sample, request.criterion, request.constraints


def _find_refusal(request: FitRequest, boundaries: Boundaries) -> str | None:
    """Return why the implicit function theorem does not give the derivative, or None."""
    n_parameters = boundaries.slopes.size + boundaries.offsets.size
    if request.constraints is not None:
        return "under constraints"
    if isinstance(request.criterion, EOptimality):
        return "for EOptimality, whose eigenvalue has no second derivative"
    if n_parameters > _MAX_PARAMETERS:
        return f"if n_bins * (input_dim + 1) exceeds {_MAX_PARAMETERS}; got {n_parameters}"
    return None


def _select_optimized_metrics(family: Family) -> Callable[[Any], tuple[Any, ...]]:
    """Return a function that lists the fields of a report which measure only the criterion."""
    return {
        Family.D: lambda report: (report.objective, report.geometric_mean_retention),
        Family.PROFILED_D: lambda report: (
            report.objective,
            report.profiled.objective,
            report.profiled.geometric_mean_retention,
        ),
        Family.TRACE: lambda report: (report.objective, report.arithmetic_mean_retention),
        Family.GENERAL: lambda report: (report.objective,),
    }[family]


def _refuse_bin_weights(report: InformationReport, scores: Any) -> InformationReport:
    """Refuse the derivatives by `scores` that would be 0 because the labels are fixed."""
    message = (
        "a partition's labels are held fixed, so its bin weights have no derivative by the scores. "
        "Use fit_quantizer."
    )
    names = "bin_weights", "bin_effective_sample_sizes"
    fields = {name: getattr(report, name) for name in names}
    return dataclasses.replace(report, **refuse_derivative(fields, scores, message))


def _follow_rows(rows: Any, constants: Any) -> Boundaries:
    boundaries, labels, weights = constants
    routing = Table.from_arrays(rows, inputs.as_weights(weights, rows))
    return follow_rows(boundaries, routing, pad_array(labels, routing.layout))


def _follow_optimum(variables: Any, constants: Any) -> Boundaries:
    ((rows, scores, weights), criterion), (boundaries, labels, has_metric) = variables, constants
    table = Table.from_arrays(scores, weights)
    padded = pad_array(rows.astype(scores.dtype), table.layout).value
    routing = dataclasses.replace(table, scores=padded)
    labels = pad_array(labels, table.layout)
    return follow_optimum(
        boundaries, routing, labels, table, criterion, is_nearest_center=has_metric
    )


def _compute_centers(variables: Any, labels: Any) -> Any:
    (rows, scores, weights), boundaries = variables
    return cell_moments(scores, assign_with_flow(boundaries, rows, weights, labels), weights).means
