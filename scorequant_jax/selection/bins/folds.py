"""K-fold cross-validation of retention, with the same folds for every candidate."""

import functools
import warnings
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from scorequant_jax._base.columns import validate_integer
from scorequant_jax._base.errors import ContractError, ScoreQuantWarning
from scorequant_jax._base.fingerprint import compute_fingerprint
from scorequant_jax._base.typing import PathLike
from scorequant_jax._stats.folds import assign_folds
from scorequant_jax._stats.moments import CellMoments
from scorequant_jax.criteria.base import Criterion, Family
from scorequant_jax.criteria.determinant import DOptimality
from scorequant_jax.providers.base import ScoreProvider
from scorequant_jax.reports.fisher import cell_moments, fisher_information
from scorequant_jax.selection.checkpoint import SearchCheckpoint, TrialRecords
from scorequant_jax.solvers.base import Config
from scorequant_jax.sources.samples import ScoreSample, Source, validate_source
from scorequant_jax.tasks.api import fit_quantizer
from scorequant_jax.tasks.results import FitResult

type SolverConfig = Config
"""A solver's config, such as `DExchangeConfig()`."""


class CrossValidator:
    """A random split of the rows of `source` into `n_folds` folds, and the fits on them.

    Copies of a row share a fold.
    A fold is held out by setting its weights to 0, so all fits have one shape and compile once.
    The quadrature nodes of an `IntegrationSource` are not a random sample, so they are not split.
    `settings` holds the remaining arguments of the search, for the checkpoint's fingerprint.
    """

    def __init__(
        self,
        source: Source,
        provider: ScoreProvider | None,
        n_folds: int,
        seed: int,
        checkpoint: PathLike | None,
        criterion: Criterion,
        settings: tuple[Any, ...],
    ):
        validate_source(source, "source")._check_options(criterion)
        sample = source._to_sample(provider)
        # Raise on invalid data here, so that it is not recorded as the failure of a candidate.
        fisher_information(sample.scores, sample.weights)
        weights = np.ones(len(sample.scores)) if sample.weights is None else sample.weights
        self._weights = weights = np.asarray(weights)
        self.sample, self._criterion = _replace_weights(sample, weights), criterion
        self._is_quadrature = source._is_quadrature
        n_folds = 1 if self._is_quadrature else validate_integer("n_folds", n_folds, 2, 1000)
        self.n_folds, rows = n_folds, np.flatnonzero(weights)
        if len(rows) < 2 * n_folds:
            raise ContractError(
                f"{n_folds=} requires at least {2 * n_folds} rows of nonzero weight; "
                f"source has {len(rows)}."
            )
        self.n_train_rows = len(rows) * max(n_folds - 1, 1) // n_folds
        seed = validate_integer("seed", seed, 0, 2**32 - 1)
        routing = () if sample.routing_scores is None else (sample.routing_scores,)
        row_folds = assign_folds(weights != 0, n_folds, seed)
        self._fold_indices = assign_folds(weights != 0, n_folds, seed, sample._list_matrices())
        # Format 1 identifies a job by folds that ignore copies. Other differences go in trial keys.
        job = sample.scores, weights, *routing, row_folds, (criterion, *settings)
        self._checkpoint = SearchCheckpoint(checkpoint, job)
        is_regrouped = not np.array_equal(row_folds, self._fold_indices)
        self._folds_digest = compute_fingerprint(self._fold_indices) if is_regrouped else ""

    def evaluate_folds(
        self, name: str | int, n_bins: int, config: SolverConfig | None
    ) -> pd.DataFrame:
        """Return one row per fold, with the held-out `retention` and the `train_retention`.

        `name` identifies the candidate in the checkpoint. A trial is computed again if the folds,
        or what the user's code computes, differ from those of the stored one.
        """
        records, sample = [], self.sample
        criterion = self._criterion._resolve(sample.parameter_names, sample.scores.shape[1])
        digests = [self._folds_digest, criterion._code_digest]
        if isinstance(config, Config):
            digests.append(config._resolve(n_bins, sample._n_routing_columns)._code_digest)
        for fold in range(self.n_folds):
            evaluate = functools.partial(self._evaluate_fold, fold, n_bins, config)
            key = name, fold, *filter(None, digests)
            records += self._checkpoint.get_or_compute(key, evaluate)
        return pd.DataFrame(records)

    def _evaluate_fold(self, fold: int, n_bins: int, config: SolverConfig | None) -> TrialRecords:
        criterion, is_test = self._criterion, self._fold_indices == fold
        train_weights = self._weights * (~is_test | self._is_quadrature)
        test_weights = self._weights * (is_test | self._is_quadrature)
        sample = _replace_weights(self.sample, train_weights * self._compute_scale(train_weights))
        with warnings.catch_warnings(action="ignore", category=ScoreQuantWarning):
            fit = fit_quantizer(sample, n_bins=n_bins, criterion=criterion, config=config)
        scores, labels = np.asarray(self.sample.scores, np.float64), np.asarray(fit.labels)
        train_moments = cell_moments(scores, labels, train_weights, n_bins=n_bins)

        def estimate_retention(weights: np.ndarray, n_folds: int) -> float:
            moments = cell_moments(scores, labels, weights, n_bins=n_bins)
            binned = _estimate_binned_information(train_moments, moments, n_folds, criterion)
            full, scale = fisher_information(scores, weights), self._compute_scale(weights)
            return _compute_retention(scale * binned, scale * full, fit)

        retention = estimate_retention(test_weights, self.n_folds)
        return [{"retention": retention, "train_retention": estimate_retention(train_weights, 1)}]

    def _compute_scale(self, weights: np.ndarray) -> float:
        """Return the factor that scales `weights` to the total weight of the sample.

        A prior's strength is relative to the total weight. Without a prior, the factor is 1.
        """
        return 1 if self._criterion.prior is None else self._weights.sum() / weights.sum()


def compute_standard_error(values: pd.Series) -> float:
    """Return the standard error of a mean over folds, or 0 for the single fold of quadrature."""
    return values.std() / len(values) ** 0.5 if len(values) > 1 else 0.0


def _replace_weights(sample: ScoreSample, weights: np.ndarray) -> ScoreSample:
    weights = weights.astype(sample.scores.dtype)
    return sample._replace_arrays(sample.scores, weights, sample.routing_scores)


def _estimate_binned_information(
    train: CellMoments, test: CellMoments, n_folds: int, criterion: Criterion
) -> Float[Array, "d d"]:
    """Estimate the binned Fisher information of the `test` fold without small-sample bias.

    The variance of `test.means` biases the estimate upward. Using `train.means` instead biases it
    downward by their variance, which is `n_folds - 1` times smaller. This blend cancels the two.
    """
    means, errors, weights = test.means, train.means - test.means, test.weights.clip(0)
    if criterion.mc_uncertainty:
        weights = weights**2 / np.where(weights > 0, weights + test.squared_weights, 1)
    return (means.T * weights) @ means - (1 - 1 / n_folds) * (errors.T * weights) @ errors


def _compute_retention(
    binned: Float[Array, "d d"], full: Float[Array, "d d"], fit: FitResult
) -> float:
    """Return the arithmetic, profiled or geometric mean retention, according to `fit.criterion`."""
    criterion, profiled = fit.criterion, fit.train_report.profiled
    if criterion._family is Family.TRACE:
        return float(criterion.value(binned, full))
    rank = len(profiled.interest) if profiled else int(fit.train_report.effective_rank)
    criterion = criterion if profiled else DOptimality(prior=criterion.prior)
    return float(np.exp((criterion.value(binned, full) - criterion.value(full, full)) / rank))
