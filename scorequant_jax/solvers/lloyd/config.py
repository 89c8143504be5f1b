"""The config of the k-means solver."""

import dataclasses
from typing import ClassVar

import equinox as eqx

from scorequant_jax.criteria.base import Family
from scorequant_jax.solvers import base
from scorequant_jax.solvers.base import Config, make_count_converter
from scorequant_jax.solvers.lloyd.solver import MAX_DEFAULT_INITS, KMeansSolver


class KMeansConfig(Config):
    """k-means on whitened scores by Lloyd's method, which maximizes `NormalizedTrace`.

    Each greedy k-means++ initialization is optimized on a coreset and evaluated on the full table,
    where the best one continues. Empty bins are relocated. Weights must be nonnegative. All
    arguments are keyword-only.

    Attributes:
        seed: The random seed. Ignored if the fit receives a `key`.
        solver_restarts: The number of independent restarts. The best result is returned.
        initializer_restarts: The number of initializations in each restart. The default is 3, or
            1 if `n_bins >= 512`, and up to 32 on small tables.
        gain_tolerance: On a large table, stop when further steps are expected to add less than
            this to the mean retention. None continues while the gain of a step is positive.
        max_iter: The max number of steps on the full table. By default there is no limit.

    Raises:
        ContractError: If an argument is out of range.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> options = {"criterion": sq.NormalizedTrace(), "config": sq.KMeansConfig()}
        >>> result = sq.fit_quantizer(sq.ScoreSample(scores), n_bins=6, **options)
        >>> round(float(result.objective), 1)
        0.6
    """

    _quantizer_families: ClassVar[tuple[Family, ...]] = (Family.TRACE,)

    _: dataclasses.KW_ONLY
    initializer_restarts: int | None = eqx.field(
        default=None, static=True, converter=make_count_converter("initializer_restarts", 1)
    )
    gain_tolerance: float | None = eqx.field(default=1e-4, converter=base.validate_tolerance)
    max_iter: int | None = eqx.field(default=None, converter=make_count_converter("max_iter", 0))

    def _resolve(self, n_bins: int, n_columns: int) -> KMeansSolver:
        tolerance = 0.0 if self.gain_tolerance is None else self.gain_tolerance
        max_iter = base.NO_LIMIT if self.max_iter is None else self.max_iter
        n_inits = self.initializer_restarts or 0
        return KMeansSolver(
            tolerance, max_iter, n_inits, max(MAX_DEFAULT_INITS, 1 << (n_inits - 1).bit_length())
        )
