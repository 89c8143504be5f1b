"""Efficient scores, and the upper bound that they give for one parameter of interest."""

import dataclasses
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from scorequant_jax._base import inputs
from scorequant_jax._base.errors import ContractError, ScoreQuantError
from scorequant_jax._base.serialization import fields_to_dict
from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._base.tracing import convert_like_input, is_traced, use_precision
from scorequant_jax._base.typing import ColumnKeys, JsonDict, PriorLike, TableLike, VectorLike
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.layout import Layout, Sharded
from scorequant_jax._kernels.linalg import change_basis, dot
from scorequant_jax._kernels.table import Table, unpad_array
from scorequant_jax._stats.whitening import Whitening
from scorequant_jax.criteria.base import Criterion, whiten_for_criterion
from scorequant_jax.criteria.determinant import DOptimality, ProfiledDOptimality
from scorequant_jax.reports.information import InformationReport
from scorequant_jax.solvers.scalar.config import ScalarDPConfig
from scorequant_jax.sources.samples import ScoreSample
from scorequant_jax.tasks.pipeline import FitRequest, run_fit

if TYPE_CHECKING:
    from scorequant_jax.tasks.results import FitResult


class EfficientScoreBound(eqx.Module):
    """An upper bound on the profiled information of any binning with `n_bins` bins.

    The bound is the information of the optimal binning of the efficient score.

    Attributes:
        upper_bound: The bound on the objective of `ProfiledDOptimality`, a log information.
        retention: The bound on the profiled retention.
        efficient_scores: The score of interest minus its regression on the nuisance scores.
        labels: The optimal bins of `efficient_scores`. They can leave nuisance parameters
            unidentified, so use them only as an initialization.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> bound = sq.efficient_score_bound(scores, interest=0, n_bins=6)
        >>> result = sq.optimize_partition(scores, n_bins=6, criterion=sq.ProfiledDOptimality(0))
        >>> bool(bound.gap_to(result) > -1e-9)
        True
        >>> list(bound.to_dict())
        ['upper_bound', 'retention', 'efficient_scores', 'labels']
    """

    upper_bound: Float[Array, ""]
    retention: Float[Array, ""]
    efficient_scores: Float[Array, " n"]
    labels: Int[Array, " n"]

    def gap_to(self, result: "FitResult") -> Float[Array, ""]:
        """Compute how far a fit's objective is below the bound.

        Args:
            result: A `ProfiledDOptimality` fit with the same table, `interest` and `n_bins`.

        Returns:
            `upper_bound - result.objective`.

        Raises:
            ContractError: If the criterion of `result` is not profiled.
        """
        if result.train_report.profiled is None:
            raise ContractError("result must be a fit with criterion=ProfiledDOptimality(...).")
        return self.upper_bound - result.objective

    def to_dict(self) -> JsonDict:
        """Convert the bound to JSON-compatible values.

        Returns:
            The fields, with arrays as lists.
        """
        return fields_to_dict(self)


def efficient_scores(
    scores: TableLike,
    *,
    interest: ColumnKeys,
    weights: VectorLike | None = None,
    prior: PriorLike | None = None,
) -> Float[Array, "n p"]:
    """Compute each score of interest minus its regression on the nuisance scores.

    Args:
        scores: `[N, d]`: an array, a list or a DataFrame.
        interest: The `p` parameters of interest, by column index or name.
        weights: `[N]`. Defaults to 1. A row of weight 0 is ignored.
        prior: A `[d, d]` information matrix, or a mapping from column to Gaussian sigma.

    Returns:
        The `[N, p]` efficient scores. In a traced call, invalid values give NaN.

    Raises:
        ContractError: If an input has an invalid shape or value.
        RefusalError: If a parameter of interest is unidentified.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> efficient = sq.efficient_scores(scores, interest=0)
        >>> efficient.shape, bool(np.allclose(efficient.T @ scores[:, 1:], 0))
        ((400, 1), True)
    """
    sample, criterion = ScoreSample(scores, weights), ProfiledDOptimality(interest, prior=prior)
    return _project_scores(sample, criterion)[0]


def efficient_score_bound(
    scores: TableLike,
    *,
    interest: ColumnKeys,
    n_bins: int,
    weights: VectorLike | None = None,
    prior: PriorLike | None = None,
) -> EfficientScoreBound:
    """Bound the profiled information that any `n_bins` bins can retain on one parameter.

    Args:
        scores: `[N, d]`: an array, a list or a DataFrame.
        interest: The one parameter of interest, by column index or name.
        n_bins: The number of bins.
        weights: `[N]`, nonnegative. Defaults to 1. A row of weight 0 is ignored.
        prior: A `[d, d]` information matrix, or a mapping from column to Gaussian sigma.

    Returns:
        The bound. In a traced call, invalid values give NaN metrics.

    Raises:
        ContractError: If an input has an invalid shape or value, or `interest` names more than
            one parameter.
        RefusalError: If the parameter of interest is unidentified.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> bound = sq.efficient_score_bound(scores, interest=0, n_bins=6)
        >>> bool(0.9 < bound.retention < 1)
        True
    """
    criterion = ProfiledDOptimality(interest, prior=prior)
    if len(criterion.interest) != 1:
        raise ContractError(f"interest={criterion.interest} must name exactly one parameter.")
    sample, n_bins = ScoreSample(scores, weights), inputs.validate_n_bins(n_bins)
    return BoundProblem(*_project_scores(sample, criterion), sample.weights).solve(n_bins)


class BoundProblem(eqx.Module):
    """The efficient scores of a table, with their prior information and weights."""

    efficient_scores: Float[Array, "n 1"]
    prior: Float[Array, "1 1"] | None
    weights: Float[Array, " n"] | None

    @classmethod
    def from_sample(cls, sample: ScoreSample, criterion: Criterion) -> BoundProblem | None:
        """Return the problem for a fit's ceiling, or None if the fit has no ceiling.

        Traced and sharded fits have none, so that their results hold only labels for each row.
        """
        if not isinstance(criterion, ProfiledDOptimality) or len(criterion.interest) > 1:
            return None
        if is_traced() or Layout.from_array(sample.scores).axes or sample._is_signed:
            return None
        weights = sample.weights  # copied if it is NumPy, because the caller may modify it later
        weights = weights.copy() if isinstance(weights, np.ndarray) else weights
        return cls(*_project_scores(sample, criterion), weights)

    def solve(self, n_bins: int) -> EfficientScoreBound:
        """Return the bound, from the optimal `n_bins` intervals of the efficient scores."""
        sample = ScoreSample(self.efficient_scores, self.weights)
        request = FitRequest(sample, n_bins, DOptimality(prior=self.prior), ScalarDPConfig())
        labels, _, report, _ = run_fit(request)
        metrics = report.objective, report.geometric_mean_retention
        bound = EfficientScoreBound(*metrics, self.efficient_scores[:, 0], labels)
        return report.status_record.mask_if_failed(bound) if is_traced() else bound


def add_ceiling(report: InformationReport, problem: BoundProblem | None) -> InformationReport:
    """Solve `problem`, if there is one, and return `report` with its `profiled.ceiling` set."""
    if problem is None or report.profiled is None:
        return report
    try:
        ceiling = problem.solve(len(report.bin_weights)).retention
    except ScoreQuantError as error:  # with too few distinct values, each can have its own bin
        ceiling = np.float64(1) if error.status is Status.TOO_FEW_ROWS else None
    profiled = dataclasses.replace(report.profiled, ceiling=ceiling)
    return dataclasses.replace(report, profiled=profiled)


def _project_scores(sample: ScoreSample, criterion: Criterion) -> tuple[Any, Any]:
    """Return the efficient scores, and the prior's information along them (None without one)."""
    names, (n_rows, n_columns) = sample.parameter_names, sample.scores.shape
    with use_precision(sample.scores.dtype):
        table = Table.from_arrays(sample.scores, sample.weights)
        criterion = criterion._resolve(names, n_columns)._as_kernel_argument(n_columns)
        whitening, status_record = whiten_for_criterion(table, criterion)
        regression = _regress_scores(table, whitening, criterion, status_record)
        efficient, prior = convert_like_input(regression, like=sample.scores)
        efficient = unpad_array(efficient, table.layout, n_rows)
    if not is_traced():
        status_record.raise_if_failed(names)
    return efficient, prior


@jit_kernel()
def _regress_scores(
    table: Table, whitening: Whitening, criterion: Criterion, status_record: StatusRecord
) -> tuple[Sharded[Array], Any]:
    n_nuisance = criterion._count_nuisance(table.n_columns)
    interest = whitening.order[n_nuisance:]
    # The last whitened coordinates are linear combinations of the efficient scores, which
    # `whitening.inverse` recovers.
    directions = dot(whitening.matrix[:, n_nuisance:], whitening.inverse[n_nuisance:, interest])
    directions *= whitening.scale[:, None] / whitening.scale[interest][None]
    masked = jnp.where(status_record.is_ok, directions, jnp.nan)
    efficient = table.map_blocks(lambda block: dot(table.read(table.scores, block), masked))
    prior = None
    if criterion.prior is not None:
        prior = jnp.maximum(change_basis(criterion.prior.astype(table.dtype), directions), 0)
    return Sharded(efficient), prior
