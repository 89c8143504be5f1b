"""`fit_quantizer` as a scikit-learn estimator."""

from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from scorequant_jax._base.inputs import as_frame
from scorequant_jax._base.typing import TableLike, VectorLike
from scorequant_jax.criteria.base import Criterion
from scorequant_jax.solvers.base import Config
from scorequant_jax.solvers.constraints import BinConstraints
from scorequant_jax.sources.samples import ScoreSample
from scorequant_jax.tasks.api import fit_quantizer

_DEFAULT_N_BINS = 8  # the default n_clusters of scikit-learn's KMeans


class ScoreQuantizer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that bins rows of scores with `fit_quantizer`.

    Args:
        n_bins: The number of bins. Defaults to `max(8, n_features + 1)`, limited to the number of
            distinct rows.
        criterion: The criterion to maximize. Defaults to `DOptimality()`.
        config: The solver settings. Defaults to the best solver for `criterion`.
        constraints: Lower limits on the contents of each bin.
        random_state: A seed or `RandomState` that overrides the seed of `config`.

    Attributes:
        result_: The result of `fit_quantizer`.
        quantizer_: The fitted quantizer.
        labels_: The bin index of each training row.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> estimator = sq.ScoreQuantizer(n_bins=6).fit(scores)
        >>> estimator.predict(scores).shape, estimator.transform(scores).shape
        ((400,), (400, 6))
        >>> round(estimator.score(scores), 1)
        0.6
        >>> bool((estimator.fit_predict(scores) == estimator.predict(scores)).all())
        True
    """

    def __init__(
        self,
        n_bins: int | None = None,
        *,
        criterion: Criterion | None = None,
        config: Config | None = None,
        constraints: BinConstraints | None = None,
        random_state: int | np.random.RandomState | None = None,
    ):
        self.n_bins = n_bins
        self.criterion = criterion
        self.config = config
        self.constraints = constraints
        self.random_state = random_state

    def fit(self, X: TableLike, y: None = None, sample_weight: VectorLike | None = None) -> Self:
        """Fit the quantizer.

        Args:
            X: `[N, d]` scores.
            y: Ignored.
            sample_weight: `[N]` row weights. Defaults to 1.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If the input is invalid, or `fit_quantizer` refuses it.
        """
        scores = self._validate_scores(X, reset=True)
        names = getattr(self, "feature_names_in_", None)
        sample = ScoreSample(scores, sample_weight, parameter_names=names)
        self.result_ = fit_quantizer(
            sample,
            n_bins=_get_default_n_bins(sample) if self.n_bins is None else self.n_bins,
            criterion=self.criterion,
            config=self.config,
            constraints=self.constraints,
            key=None if self.random_state is None else _make_key(self.random_state),
        )
        self.quantizer_, self.labels_ = self.result_.quantizer, np.asarray(self.result_.labels)
        self._n_features_out = self.result_.n_bins
        return self

    def predict(self, X: TableLike) -> Int[np.ndarray, " n"]:
        """Assign each row to a bin.

        Args:
            X: `[N, d]` scores.

        Returns:
            `[N]` bin indices.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` is invalid, or its columns differ from those of the fit.
        """
        check_is_fitted(self)
        return np.asarray(self.quantizer_.predict_scores(self._validate_scores(X)))

    def fit_predict(
        self, X: TableLike, y: None = None, sample_weight: VectorLike | None = None
    ) -> Int[np.ndarray, " n"]:
        """Fit the quantizer, and return the training labels.

        Args:
            X: `[N, d]` scores.
            y: Ignored.
            sample_weight: `[N]` row weights. Defaults to 1.

        Returns:
            `[N]` bin indices.

        Raises:
            ValueError: If the input is invalid, or `fit_quantizer` refuses it.
        """
        return self.fit(X, sample_weight=sample_weight).labels_

    def transform(self, X: TableLike) -> Float[np.ndarray, "n k"]:
        """One-hot encode the bin of each row.

        Args:
            X: `[N, d]` scores.

        Returns:
            `[N, n_bins]` indicators in float64.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` is invalid, or its columns differ from those of the fit.
        """
        return (self.predict(X)[:, None] == np.arange(self._n_features_out)).astype(np.float64)

    def score(self, X: TableLike, y: None = None, sample_weight: VectorLike | None = None) -> float:
        """Measure the fraction of the Fisher information of `X` that the bins retain.

        Args:
            X: `[N, d]` scores.
            y: Ignored.
            sample_weight: `[N]` row weights. Defaults to 1.

        Returns:
            The geometric mean retention. It is the profiled retention for a profiled criterion.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` is invalid, or its columns differ from those of the fit.
        """
        check_is_fitted(self)
        report = self.quantizer_.evaluate_scores(self._validate_scores(X), sample_weight)
        return float((report.profiled or report).geometric_mean_retention)

    def _validate_scores(self, X: Any, reset: bool = False) -> Any:
        # Finiteness is checked later, because a row of weight 0 may contain NaN or inf.
        options: Any = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}
        return validate_data(
            self, as_frame(X), reset=reset, ensure_min_samples=1 + reset, **options
        )


def _make_key(random_state: Any) -> Any:
    return jax.random.key(check_random_state(random_state).randint(2**31 - 1))


def _get_default_n_bins(sample: ScoreSample) -> int:
    rows = pd.DataFrame(np.asarray(sample.scores))
    rows = rows if sample.weights is None else rows[np.asarray(sample.weights) != 0]
    return min(max(_DEFAULT_N_BINS, rows.shape[1] + 1), max(1, len(rows.drop_duplicates())))
