"""The configs for determinant criteria: Hartigan's method, and Lloyd's in a Mahalanobis metric."""

import abc
import dataclasses
from typing import Any, ClassVar

import equinox as eqx

from scorequant_jax.criteria.base import Family
from scorequant_jax.solvers import base
from scorequant_jax.solvers.base import Config, make_count_converter
from scorequant_jax.solvers.exchange.halving import MAX_DEFAULT_CANDIDATES
from scorequant_jax.solvers.exchange.solver import ExchangeSolver

_MAX_CANDIDATES = 4096


class _ExchangeConfig(Config):
    _partition_families: ClassVar[tuple[Family, ...]] = (Family.D, Family.PROFILED_D)
    _quantizer_families: ClassVar[tuple[Family, ...]] = (Family.D,)

    _: dataclasses.KW_ONLY
    initializer_restarts: int | None = eqx.field(
        default=None,
        static=True,
        converter=make_count_converter("initializer_restarts", 1, _MAX_CANDIDATES),
    )
    gain_tolerance: float | None = eqx.field(default=None, converter=base.validate_tolerance)
    max_iter: int | None = eqx.field(default=None, converter=make_count_converter("max_iter", 0))

    @abc.abstractmethod
    def _get_step_limits(self) -> tuple[Any, Any]:
        """Return the max number of all steps and of Lloyd steps. None means no limit."""

    def _resolve(self, n_bins: int, n_columns: int) -> ExchangeSolver:
        steps, lloyd_steps = (base.NO_LIMIT if n is None else n for n in self._get_step_limits())
        n_candidates = self.initializer_restarts or 0
        capacity = (
            MAX_DEFAULT_CANDIDATES if n_candidates <= MAX_DEFAULT_CANDIDATES else _MAX_CANDIDATES
        )
        tolerance = 0.0 if self.gain_tolerance is None else self.gain_tolerance
        return ExchangeSolver(steps, lloyd_steps, n_candidates, capacity, tolerance)


class DExchangeConfig(_ExchangeConfig):
    """Hartigan's method: move rows between bins by their exact gains until no gain is positive.

    Initial centers come from k-means++, and successive halving selects the best initialization.
    It supports `DOptimality` and, in `optimize_partition`, `ProfiledDOptimality`. Weights must be
    nonnegative. All arguments are keyword-only.

    Attributes:
        seed: The random seed. Ignored if the fit receives a `key`.
        solver_restarts: The number of independent restarts. The best result is returned.
        initializer_restarts: The number of initializations in each restart, at most 4096. The
            default is 8 to 64, depending on the row count, and fewer for over 256 bins.
        gain_tolerance: Gains in the objective up to this value are ignored for a row that is in
            its nearest bin. By default only gains within rounding error are ignored.
        max_iter: The max number of steps, each a batch of moves. By default there is no limit.

    Raises:
        ContractError: If an argument is out of range.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> result = sq.optimize_partition(scores, n_bins=6, config=sq.DExchangeConfig(seed=0))
        >>> result.labels.shape
        (400,)
    """

    def _get_step_limits(self) -> tuple[Any, Any]:
        return self.max_iter, 0


class MahalanobisLloydConfig(_ExchangeConfig):
    """Lloyd's method in the metric of the inverse binned information, then Hartigan's method.

    Lloyd steps run while they increase the objective. The initialization, the supported criteria
    and the final exchange are those of `DExchangeConfig`. All arguments are keyword-only.

    Attributes:
        seed: The random seed. Ignored if the fit receives a `key`.
        solver_restarts: The number of independent restarts. The best result is returned.
        initializer_restarts: The number of initializations in each restart, at most 4096. The
            default is 8 to 64, depending on the row count, and fewer for over 256 bins.
        gain_tolerance: Gains in the objective up to this value are ignored for a row that is in
            its nearest bin. By default only gains within rounding error are ignored.
        max_iter: The max number of Lloyd steps, or None for no limit. The exchange steps that
            follow have no limit.

    Raises:
        ContractError: If an argument is out of range.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> config = sq.MahalanobisLloydConfig(max_iter=20)
        >>> sq.optimize_partition(scores, n_bins=6, config=config).labels.shape
        (400,)
    """

    max_iter: int | None = eqx.field(
        default=100, kw_only=True, converter=make_count_converter("max_iter", 0)
    )

    def _get_step_limits(self) -> tuple[Any, Any]:
        return None, self.max_iter
