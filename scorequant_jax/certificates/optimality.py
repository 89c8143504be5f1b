"""The global optimum of a small table, or an upper bound on it."""

import dataclasses
from typing import Any, Literal

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import validate_integer
from scorequant_jax._base.errors import ArgumentError, ContractError
from scorequant_jax._base.serialization import fields_to_dict
from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._base.tracing import is_traced, use_precision
from scorequant_jax._base.typing import JsonDict, TableLike, VectorLike
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.table import Table
from scorequant_jax.certificates.branching import search_partitions
from scorequant_jax.criteria.base import Criterion, Family, validate_criterion, whiten_for_criterion
from scorequant_jax.criteria.determinant import DOptimality
from scorequant_jax.reports.fisher import information_report
from scorequant_jax.solvers.base import Problem, check_enough_bins, validate_tolerance
from scorequant_jax.solvers.exchange.config import DExchangeConfig
from scorequant_jax.sources.samples import ScoreSample
from scorequant_jax.tasks.api import optimize_partition

_FALLBACK_RESTARTS = 16  # restarts are cheap on a small table, and better labels reduce the gap


class CertificationConfig(eqx.Module):
    """Limits and tolerance of `certify_partition`.

    Attributes:
        max_nodes: The maximum number of partial partitions to expand. Each takes about a
            microsecond for a few columns and bins.
        max_rows: The maximum number of distinct rows, up to 4096.
        gain_tolerance: Labels whose objective is within this of the optimum count as optimal.

    Raises:
        ContractError: If a setting is out of range.

    Examples:
        >>> import scorequant_jax as sq
        >>> sq.CertificationConfig(max_nodes=1000).to_dict()["max_nodes"]
        1000
    """

    max_nodes: int = eqx.field(
        default=20_000_000, converter=lambda n: validate_integer("max_nodes", n, 1, 2**62)
    )
    max_rows: int = eqx.field(
        default=1024, converter=lambda n: validate_integer("max_rows", n, 1, 4096)
    )
    gain_tolerance: float = eqx.field(
        default=1e-10, converter=lambda t: validate_tolerance(t) or 0.0
    )

    def to_dict(self) -> JsonDict:
        """Convert the settings to plain Python values.

        Returns:
            A JSON-serializable dict with one key per field.
        """
        return fields_to_dict(self)


@dataclasses.dataclass(frozen=True, eq=False)
class PartitionCertificate:
    """The result of `certify_partition`.

    Attributes:
        status: `"optimal"`, or `"budget_exhausted"` if `gap` exceeds the tolerance.
        objective: The objective of `labels`.
        upper_bound: An upper bound on the objective of any partition, up to the tolerance.
        gap: `upper_bound - objective`. Retention can improve by at most a factor of
            `exp(gap / rank)`.
        nodes_explored: The number of partial partitions expanded.
        incumbent_was_optimal: Whether `incumbent` was proved optimal. None if there was none.
        labels: The best labels known. Rows of weight 0 get -1, unless these are `incumbent`.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(8, 2))
        >>> certificate = sq.certify_partition(scores, n_bins=3)
        >>> certificate.gap, certificate.to_dict()["status"]
        (0.0, 'optimal')
    """

    status: Literal["optimal", "budget_exhausted"]
    objective: float
    upper_bound: float
    gap: float
    nodes_explored: int
    incumbent_was_optimal: bool | None
    labels: Int[np.ndarray, " n"] = dataclasses.field(repr=False)

    def to_dict(self) -> JsonDict:
        """Convert the certificate to plain Python values.

        Returns:
            A JSON-serializable dict of the fields.
        """
        return fields_to_dict(self)


def certify_partition(
    scores: TableLike,
    *,
    n_bins: int,
    weights: VectorLike | None = None,
    incumbent: VectorLike | None = None,
    criterion: Criterion | None = None,
    config: CertificationConfig | None = None,
) -> PartitionCertificate:
    """Find the globally optimal partition of a small table by branch and bound.

    It solves tables of a few dozen rows exactly, and bounds the optimum for a few hundred rows. It
    computes in float64 and cannot be traced.

    Args:
        scores: `[N, d]` or `[N]` scores.
        n_bins: The number of bins.
        weights: `[N]` nonnegative row weights. Defaults to 1.
        incumbent: `[N]` labels to certify. They are returned unless the search improves on them.
        criterion: `DOptimality` (the default), with or without a prior.
        config: The search limits. Defaults to `CertificationConfig()`.

    Returns:
        The best labels, their objective, and an upper bound on the optimum.

    Raises:
        ContractError: If an argument is invalid, `criterion` is unsupported, the number of distinct
            rows is outside `[n_bins, config.max_rows]`, or the call is traced.
        RefusalError: If `n_bins` is too small for the rank of the scores.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(8, 2))
        >>> certificate = sq.certify_partition(scores, n_bins=3)
        >>> certificate.status, certificate.labels.shape
        ('optimal', (8,))
    """
    criterion = validate_criterion(criterion, DOptimality())
    config = config or CertificationConfig()
    if criterion._family is not Family.D or criterion.mc_uncertainty:
        raise ContractError(
            "certify_partition implements only DOptimality, without mc_uncertainty. "
            "For a profiled criterion, see efficient_score_bound."
        )
    if not isinstance(config, CertificationConfig):
        raise ArgumentError(f"config must be a CertificationConfig; got {type(config).__name__}.")
    if is_traced():
        raise ContractError("certify_partition cannot be traced. Call it outside jit and vmap.")
    n_bins, sample = inputs.validate_n_bins(n_bins), ScoreSample(scores, weights)
    scores = np.asarray(sample.scores, np.float64)
    weights = np.ones(len(scores)) if weights is None else np.asarray(sample.weights, np.float64)
    criterion = criterion._resolve(sample.parameter_names, scores.shape[1])
    with use_precision(np.float64):
        *arrays, status = _whiten_rows(
            Table.from_arrays(scores, weights), criterion, np.int32(n_bins)
        )
    status.raise_if_failed(sample.parameter_names)
    rows, fractions, unbinned = map(np.asarray, arrays)

    # Duplicate rows share a bin at the optimum, so they are merged into one row.
    active = np.flatnonzero(weights)
    _, unique_ids, inverse = np.unique(scores[active], True, True, axis=0)
    if len(unique_ids) > config.max_rows:
        raise ContractError(
            f"scores has {len(unique_ids):,} distinct rows, over max_rows={config.max_rows:,}. "
            "For a large table, use exchange_stability_report."
        )
    if len(unique_ids) < n_bins:
        raise Status.TOO_FEW_ROWS._create_error(len(unique_ids), n_bins)

    def compute_objective(labels: np.ndarray) -> float:
        report = information_report(scores, labels, weights, n_bins=n_bins, criterion=criterion)
        return float(report.objective)

    incumbent_value = -np.inf
    if incumbent is not None:
        incumbent = np.asarray(inputs.as_labels(incumbent, len(scores), "incumbent"))
        if incumbent[active].min() < 0:
            raise ContractError("incumbent must be >= 0 for every row of nonzero weight.")
        incumbent_value = compute_objective(incumbent)

    merged = rows[active[unique_ids]], np.bincount(inverse, fractions[active])
    result = search_partitions(*merged, n_bins, config.max_nodes, config.gain_tolerance)
    labels = np.full(len(scores), -1, np.int32)
    if result.labels is None:
        solver = DExchangeConfig(solver_restarts=_FALLBACK_RESTARTS)
        options = {"weights": weights, "criterion": criterion, "config": solver}
        labels[active] = optimize_partition(scores, n_bins=n_bins, **options).labels[active]
    else:
        labels[active] = result.labels[inverse]
    objective = compute_objective(labels)
    keep_incumbent = incumbent is not None and incumbent_value >= objective - config.gain_tolerance
    if keep_incumbent:
        labels, objective = np.asarray(incumbent), incumbent_value
    gap = 0.0 if result.labels is not None else max(0.0, float(unbinned) + result.bound - objective)
    is_optimal = gap <= config.gain_tolerance
    return PartitionCertificate(
        status="optimal" if is_optimal else "budget_exhausted",
        objective=objective,
        upper_bound=objective + gap,
        gap=gap,
        nodes_explored=result.n_nodes,
        incumbent_was_optimal=None if incumbent is None else is_optimal and keep_incumbent,
        labels=labels,
    )


@jit_kernel()
def _whiten_rows(
    table: Table, criterion: Criterion, n_bins: Any
) -> tuple[Float[Array, "n d"], Float[Array, " n"], Float[Array, ""], StatusRecord]:
    """Return the whitened rows, normalized weights, unbinned objective and status."""
    assert table.weights is not None
    whitening, status = whiten_for_criterion(table, criterion)
    problem = Problem(table, whitening, criterion, None, status, n_bins, bin_capacity=0)
    status, masked = check_enough_bins(problem.reject_negative_weights()), whitening.mask_dropped()
    columns, weights = masked.transform(table.backend, table.scores, table.weights)
    unbinned = whitening.log_norms.sum(where=whitening.kept)
    return columns.T, weights / whitening.total_weight, unbinned, status
