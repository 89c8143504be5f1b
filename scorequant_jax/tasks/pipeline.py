"""The pipeline that both tasks share: validate, whiten, solve, label, and build the results."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from scorequant_jax._base import inputs
from scorequant_jax._base.errors import ArgumentError, ContractError, ScoreQuantWarning
from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._base.tracing import convert_like_input, is_traced, use_precision
from scorequant_jax._base.typing import PathLike
from scorequant_jax._kernels.backend import Labels
from scorequant_jax._kernels.compilation import compile_in_parallel, jit_kernel
from scorequant_jax._kernels.layout import Sharded
from scorequant_jax._kernels.padding import get_bin_capacity
from scorequant_jax._kernels.prediction import Boundaries, predict_table_block
from scorequant_jax._kernels.prng import get_key_data
from scorequant_jax._kernels.table import Table, pad_array, unpad_array
from scorequant_jax._stats.assignments import check_assignments
from scorequant_jax.criteria.base import Criterion, Family, whiten_for_criterion
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.reports import build
from scorequant_jax.reports.information import InformationReport
from scorequant_jax.reports.text import NOISE_NOTE
from scorequant_jax.solvers.base import Config, Problem, Solution, Solver, check_filled_bins
from scorequant_jax.solvers.checkpoint import SolverCheckpoint
from scorequant_jax.solvers.common.geometry import Geometry
from scorequant_jax.solvers.constraints import BinConstraints
from scorequant_jax.solvers.driver import solve
from scorequant_jax.solvers.routing import Routing
from scorequant_jax.sources.samples import ScoreSample


class FitRequest(NamedTuple):
    """The arguments of a fit.

    Attributes:
        is_partition: Whether the labels are the solver's, and not the quantizer's predictions.
    """

    sample: ScoreSample
    n_bins: int
    criterion: Criterion
    config: Config
    key: Any = None
    is_partition: bool = False
    initial_labels: Any = None
    constraints: BinConstraints | None = None
    initial_quantizer: Quantizer | None = None


def run_fit(
    request: FitRequest, checkpoint_path: PathLike | None = None, is_quadrature: bool = False
) -> tuple[Labels, Quantizer, InformationReport, Solution]:
    """Run the pipeline. A failure raises or, in a traced call, sets the status."""
    sample, n_bins, criterion, config, key, is_partition, _, constraints, _ = request
    scores, names, key = sample.scores, sample.parameter_names, get_key_data(config.seed, key)
    _check_n_bins(n_bins, len(scores), config)
    capacity, n_routing = get_bin_capacity(n_bins), sample._n_routing_columns
    # The seed and the restart count are passed separately, so that neither recompiles the solver.
    solver = dataclasses.replace(config, seed=0, solver_restarts=1)._resolve(capacity, n_routing)
    with use_precision(scores.dtype):
        extra_width = 0 if sample.routing_scores is None else n_routing
        table = Table.from_arrays(scores, sample.weights, extra_width)
        initial_labels, warm_start = _get_initial_bins(request, capacity)
        job = sample, n_bins, criterion, config, key, initial_labels, constraints
        checkpoint = SolverCheckpoint(checkpoint_path, job, table.layout, (criterion, solver))
        initial_labels, routing_scores = (
            None if array is None else pad_array(array, table.layout)
            for array in (initial_labels, sample.routing_scores)
        )
        limits = None if constraints is None else constraints._to_arrays(table, sample.processes)
        argument = criterion._as_kernel_argument(table.n_columns)
        whitening, status = whiten_for_criterion(table, argument)
        count: Any = np.int32(n_bins)
        problem = Problem(table, whitening, argument, initial_labels, status, count, capacity)
        routing, status = _check_problem(problem, routing_scores, solver)
        problem = dataclasses.replace(
            problem,
            status_record=status,
            warm_start=warm_start,
            routing=routing,
            constraints=limits,
        )
        arguments = solver, problem, key, is_partition, config.solver_restarts, checkpoint
        if not is_traced():
            status.raise_if_failed(names)
            if not table.layout.axes:
                compile_in_parallel(_solve_and_summarize, *arguments)
        arrays = convert_like_input((*_solve_and_summarize(*arguments), criterion), like=scores)
        labels, solution, metrics, status, quantizer_status, criterion = arrays
        labels = unpad_array(labels, table.layout, len(scores))
        metrics = build.truncate_bins(metrics, n_bins)
        trace = solver._truncate_trace(
            solution.trace if is_traced() else jax.device_get(solution.trace)
        )
        solution = solution._replace(geometry=solution.geometry.truncate_bins(n_bins), trace=trace)

    checkpoint.discard()
    context = build.ReportContext(criterion, names, sample.provenance, is_quadrature)
    report = build.build_report(metrics, status, context)
    is_determinant = criterion._family in (Family.D, Family.PROFILED_D)
    if is_determinant and not is_traced() and report.last_direction_is_noise:
        warnings.warn(NOISE_NOTE, ScoreQuantWarning, stacklevel=3)
    quantizer = Quantizer(
        **solution.geometry.boundaries._asdict(),
        centers=solution.geometry.centers,
        metric=solution.geometry.metric,
        criterion=criterion,
        status_record=quantizer_status,
        parameter_names=names if routing is None else sample.routing_names,
        routed=routing is not None,
        score_names=None if routing is None else names,
        provenance=sample.provenance,
    )
    return labels, quantizer, report, solution


def _check_n_bins(n_bins: int, n_rows: int, config: Config) -> None:
    """Raise what the shapes alone rule out, before any compilation."""
    if n_bins > config._max_bins:
        name = type(config).__name__
        raise ContractError(f"{name} supports at most {config._max_bins:,} bins; got {n_bins=}.")
    if n_bins > n_rows and not is_traced():
        raise Status.TOO_FEW_ROWS._create_error(n_rows, n_bins)


def _get_initial_bins(request: FitRequest, bin_capacity: int) -> tuple[Any, Geometry | None]:
    """Return the labels that a hard solver starts from, and the quantizer that a soft one does."""
    sample, quantizer = request.sample, request.initial_quantizer
    if request.initial_labels is not None:
        return inputs.as_labels(request.initial_labels, len(sample.scores), "initial_labels"), None
    if quantizer is None:
        return None, None
    if not isinstance(quantizer, Quantizer):
        raise ArgumentError(
            f"initial_quantizer must be a Quantizer; got {type(quantizer).__name__}."
        )
    shape = request.n_bins, sample._n_routing_columns
    if quantizer.slopes.shape != shape:
        raise ContractError(
            f"initial_quantizer must have n_bins={shape[0]} and input_dim={shape[1]}; "
            f"got slopes.shape={quantizer.slopes.shape}."
        )
    if not is_traced():
        quantizer.raise_for_status()
    # The table's own check reports a row that is not finite, whose label is -1.
    labels = abs(quantizer._predict_labels(sample._get_routing_rows(quantizer)))
    boundaries = jax.tree.map(
        lambda array: array.astype(sample.scores.dtype), quantizer._boundaries
    )
    names = sample.parameter_names if sample.routing_scores is None else sample.routing_names
    if names and quantizer.parameter_names:
        columns = np.array([quantizer.parameter_names.index(name) for name in names])
        boundaries = boundaries._replace(
            origin=boundaries.origin[columns], slopes=boundaries.slopes[:, columns]
        )
    return labels, Geometry(boundaries.pad_bins(bin_capacity))


def _solve_and_summarize(
    solver: Solver,
    problem: Problem,
    key: Any,
    is_partition: bool,
    n_restarts: int,
    checkpoint: SolverCheckpoint,
) -> tuple[Sharded[Array], Solution, build.Metrics, StatusRecord, StatusRecord]:
    """Return the labels, the solution, the report's metrics and status, and the quantizer's."""
    solution = solve(solver, problem, key, n_restarts, checkpoint)
    table, whitening, criterion = problem.table, problem.whitening, problem.criterion
    own_labels, solution = solution.labels if is_partition else None, solution._replace(labels=None)
    labels = _assign_labels(problem, solution.geometry.boundaries, own_labels, solution.stable)
    statistics = build.sum_statistics(table, whitening, labels, criterion, problem.bin_capacity)
    metrics, status = build.compute_metrics(statistics, criterion, solution.status_record)
    status, quantizer_status, means = _check_bins(
        statistics, status, problem.n_bins, solution.stable, is_partition
    )
    if solution.geometry.centers is None:
        solution = solution._replace(geometry=solution.geometry._replace(centers=means))
    return labels, solution, metrics, status, quantizer_status


@jit_kernel()
def _check_problem(
    problem: Problem, routing_scores: Sharded[Array] | None, solver: Solver
) -> tuple[Routing | None, StatusRecord]:
    status, routing = problem.status_record, None
    if problem.initial_labels is not None:
        status = check_assignments(
            problem.table, problem.initial_labels.value, problem.n_bins, status
        )
    if routing_scores is not None:
        routing, status = problem.effective_routing.with_routing_scores(
            routing_scores.value, status
        )
    return routing, solver._check_problem(dataclasses.replace(problem, status_record=status))


@jit_kernel()
def _assign_labels(
    problem: Problem, boundaries: Boundaries, own_labels: Sharded[Array] | None, is_stable: Array
) -> Sharded[Array]:
    """Return the predicted labels or, for a partition, the solver's `own_labels`."""
    problem, boundaries = lax.stop_gradient((problem, boundaries))
    table, routing = problem.table, problem.effective_routing
    boundaries = boundaries._replace(offsets=problem.mask_offsets(boundaries.offsets))

    def label_block(block: Array) -> Array:
        labels = predict_table_block(boundaries, routing.table, routing.dtype, block)
        if own_labels is None:
            return labels
        # A stable D partition equals its nearest-center quantizer, except for rows within rounding
        # of a boundary. Those follow the quantizer, so that it reproduces every label.
        uses_prediction = is_stable & (problem.criterion._family is Family.D)
        uses_prediction |= table.read_weights(block) == 0
        return jnp.where(uses_prediction, labels, table.read(own_labels.value, block))

    return Sharded(table.map_blocks(label_block))


@jit_kernel()
def _check_bins(
    statistics: build.BinStatistics,
    status: StatusRecord,
    n_bins: Array,
    is_stable: Array,
    is_partition: Any,
) -> tuple[StatusRecord, StatusRecord, Array]:
    """Return the report's status, the quantizer's status, and the bins' mean scores."""
    moments, whitening = statistics.sums.moments, statistics.information.whitening
    status = check_filled_bins(status, moments.counts, n_bins, when=is_stable)
    status = build.check_cancelled(status, whitening.signed & moments.cancelled)
    quantizer_status = status.fail_if(~is_stable & is_partition, Status.UNSTABLE)
    return status, quantizer_status, whitening.unwhiten_vectors(moments.means)
