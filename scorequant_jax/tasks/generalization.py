"""The retention that a fitted quantizer will have on new events, by cross-validation.

A held-out fold of a small table is too small to measure a retention: its bins hold a few rows each.
Each fold's quantizer is therefore measured on its training rows and on all rows. The ratio is the
effect of one fold of new rows, and its `n_folds`-th power that of a table of new rows.
"""

import contextlib
import dataclasses
import functools
import warnings

import equinox as eqx
import jax
import jax.core
import numpy as np

from scorequant_jax._base.errors import RefusalError, ScoreQuantError, ScoreQuantWarning
from scorequant_jax._base.fingerprint import compute_fingerprint
from scorequant_jax._base.progress import show_progress
from scorequant_jax._kernels.padding import is_in_host_memory
from scorequant_jax._stats.folds import assign_folds, estimate_copy_count
from scorequant_jax.reports.information import InformationReport
from scorequant_jax.sources.streams.batches import get_weights
from scorequant_jax.tasks.pipeline import FitRequest, run_fit

_N_FOLDS = 10  # with 5, the error for a profiled criterion is half as large again
_NEGLIGIBLE_OPTIMISM = (
    0.005  # below this bound on the optimism, the training retention is the estimate
)
_MAX_AUTOMATIC_ROWS = 50_000  # printing a larger fit runs no cross-validation
_LOSSLESS_RETENTION = 1 - 1e-5  # here a sample has no sampling error either
_DIGEST_ROWS = 256  # enough to detect that a buffer was reused or rescaled
NO_ROWS_MESSAGE = (
    "estimate_retention() needs the training rows, which only the result of an eager "
    "fit_quantizer call on one host has. Pass new events to evaluate_scores instead."
)


def get_retention(report: InformationReport) -> float:
    """Return the profiled retention if `report` has one, and else the geometric mean."""
    return float((report.profiled or report).geometric_mean_retention)


class RetentionEstimator:
    """Relates a training `report` to new events, for bins that have `n_inputs` parameters each.

    The *optimism* is a rough upper bound on the excess of the training retention. It counts the
    free parameters per effective, distinct row.
    """

    def __init__(self, report: InformationReport, n_inputs: int):
        self.training_retention, self._request, self._digest = get_retention(report), None, None
        self._error = float((report.profiled or report).retention_error)
        inverse_sizes = 1 / np.asarray(report.bin_effective_sample_sizes, np.float64).clip(1)
        self._optimism = self.training_retention * n_inputs * float(inverse_sizes.mean())
        if self._error == 0 and self.training_retention < _LOSSLESS_RETENTION:  # quadrature
            self._optimism = 0.0

    @property
    def may_overfit(self) -> bool:
        """Whether the training retention could be too high by more than its sampling error."""
        return self._optimism > max(self._error, _NEGLIGIBLE_OPTIMISM)

    def keep_request(self, request: FitRequest) -> None:
        """Store the fit's arguments, if the estimate needs them and the rows are on this host."""
        sample = request.sample
        is_small = len(sample.scores) <= _MAX_AUTOMATIC_ROWS
        if not getattr(sample.scores, "is_fully_addressable", True):
            return
        if (
            self._optimism
            and not self.may_overfit
            and (is_small or is_in_host_memory(sample.scores))
        ):
            self._optimism *= estimate_copy_count(sample._list_matrices())
        if self._optimism > _NEGLIGIBLE_OPTIMISM:
            # The caller may modify the rows. A large table is not copied, but checked later.
            sample = jax.tree.map(np.array, sample) if is_small else sample
            self._request = request._replace(sample=sample)
            self._digest = _compute_digest(self._request)

    @functools.cached_property
    def estimate(self) -> float:
        """The expected retention on new events."""
        if self._optimism <= _NEGLIGIBLE_OPTIMISM:
            return self.training_retention
        if self._request is None:
            raise RefusalError(NO_ROWS_MESSAGE)
        with jax.core.eval_context():
            if _compute_digest(self._request) != self._digest:
                raise RefusalError(
                    "estimate_retention() must repeat the fit, but its rows, or what its criterion "
                    "or config computes, have changed. Call it before the change."
                )
            sample = jax.tree.map(np.asarray, self._request.sample)
            return self.training_retention * _cross_validate(self._request._replace(sample=sample))

    @functools.cached_property
    def automatic_estimate(self) -> float | None:
        """`estimate`, if it could differ from the training retention and is cheap, or None."""
        is_cheap = self._request and len(self._request.sample.scores) <= _MAX_AUTOMATIC_ROWS
        with contextlib.suppress(RefusalError):
            return self.estimate if self.may_overfit and is_cheap else None
        return None

    def list_metrics(self) -> list[tuple[str, str]]:
        """Return the row that leads a summary, if the estimate differs by more than the error."""
        estimate = self.automatic_estimate
        if estimate is None or self.training_retention - estimate <= self._error:
            return []
        return [("retention on new events (estimated)", f"{estimate:.3f}")]

    def list_notes(self) -> list[str]:
        """Return a note for a summary, if the fit may overfit and has no automatic estimate."""
        note = "new events may retain less than the training rows. Measure held-out events"
        return [note] if self.may_overfit and self.automatic_estimate is None else []


def _compute_digest(request: FitRequest) -> tuple[str, ...]:
    """Digest the user's code, and a regular subset of each array that can be modified."""
    sample, step = request.sample, len(request.sample.scores) // _DIGEST_ROWS + 1
    arrays = [leaf[::step] for leaf in jax.tree.leaves(sample) if isinstance(leaf, np.ndarray)]
    criterion = request.criterion._resolve(None, sample.scores.shape[1])
    solver = request.config._resolve(request.n_bins, sample._n_routing_columns)
    return compute_fingerprint(arrays), criterion._code_digest, solver._code_digest


def _cross_validate(request: FitRequest) -> float:
    """Return the expected retention on new events, as a fraction of the training retention."""
    is_weighted = np.asarray(get_weights(request.sample)) != 0
    folds = assign_folds(is_weighted, _N_FOLDS, 0, request.sample._list_matrices())
    ratios, errors = [], []
    with (
        show_progress("cross-validating", "folds", _N_FOLDS) as advance,
        warnings.catch_warnings(action="ignore", category=ScoreQuantWarning),
    ):
        for fold in np.unique(folds[is_weighted]):
            try:
                ratios.append(_evaluate_fold(request, folds, fold))
            except ScoreQuantError as error:  # as when the fold holds a bin's only row
                errors.append(error)
            advance(1, "")
    if len(errors) >= len(ratios):
        raise RefusalError(
            f"the retention on new events cannot be estimated, because {len(errors)} of the "
            f"fits on 90% of the rows failed. The first error was: {errors[0]}"
        )
    return min(float(np.mean(ratios)), 1.0) ** _N_FOLDS


def _evaluate_fold(request: FitRequest, folds: np.ndarray, fold: int) -> float:
    """Fit without `fold`. Return the retention on all rows over that on the training rows."""
    sample, criterion, is_training = request.sample, request.criterion, folds != fold
    # Priors and minimums refer to the whole table, so they shrink with it.
    fraction = float(is_training[folds >= 0].mean())
    if criterion.prior is not None:
        criterion = eqx.tree_at(
            lambda c: c.prior, criterion, fraction * np.asarray(criterion.prior)
        )
    constraints = jax.tree.map(lambda minimum: fraction * minimum, request.constraints)
    training = jax.tree.map(lambda array: array[is_training], sample)
    refit = request._replace(sample=training, criterion=criterion, constraints=constraints)
    # An initial quantizer may have been fitted on the held-out rows.
    _, quantizer, report, _ = run_fit(refit._replace(initial_quantizer=None))
    quantizer = dataclasses.replace(quantizer, criterion=request.criterion)
    retention = get_retention(sample._evaluate(quantizer, sample))
    return retention / get_retention(report) if get_retention(report) else 1.0
