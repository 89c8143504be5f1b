"""The config of the soft solver."""

import dataclasses
import math
import numbers
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
from jax.tree_util import Partial

from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.tracing import is_traced
from scorequant_jax.criteria.base import Family
from scorequant_jax.solvers.base import Config, make_count_converter
from scorequant_jax.solvers.soft.solver import SoftSolver
from scorequant_jax.solvers.soft.tracing import trace_options
from scorequant_jax.solvers.soft.training import Schedule, TrainingOptions

if TYPE_CHECKING:
    import optax

_MIN_STEP_CAPACITY = 2**14  # all shorter runs share one program


def _wrap_schedule(setting: Any) -> Any:
    """Make a function a pytree without leaves, so that its config can be an argument of `jit`."""
    return Partial(setting) if callable(setting) and not isinstance(setting, Partial) else setting


class SoftVoronoiConfig(Config):
    """Train a softmax quantizer on the criterion by gradient descent, then harden it.

    Training starts from a hard solver's quantizer (the warm start) and from k-means++
    initializations. Every initialization is evaluated before and after training, and the candidate
    with the best hard objective on the table and no empty bin is returned. With nonnegative
    weights, its objective is never below the warm start's. A profiled or custom criterion is
    averaged over the table's sampling noise, in training and in selection, so that the quantizer
    generalizes to new events.

    This is the only solver that supports routing scores, `mc_uncertainty` and constraints, which
    it enforces with an augmented Lagrangian. With routing scores or signed weights, it also shrinks
    the information of bins that have few effective events or whose weights nearly cancel. With
    routing scores or constraints, the optimal intervals of the best column and of a linear
    discriminant are candidates too. It supports at most 1,024 bins.

    Attributes:
        seed: Random seed. Ignored if the fit receives a `key`.
        solver_restarts: Number of runs of the whole solver. The best result is returned.
        initializer_restarts: Number of initializations to train. Defaults to 1 for plain
            `DOptimality`, whose warm start is already nearly optimal, and to 6 otherwise. It is 12
            for a table with far outliers and routing scores, constraints or signed weights.
        max_iter: Number of gradient steps per initialization.
        learning_rate: Initial learning rate of the default optimizer, or a function of the step
            index, such as an optax schedule, which replaces the cosine decay.
        optimizer: An optax transformation. An update of 1 moves a boundary by about one bin width.
            It receives the extra arguments `value`, `grad` and `value_fn`, and is
            refused if it needs others. Defaults to Adam with a cosine decay from `learning_rate`.
        temperature: Softmax temperature, as a number or a function of the step index, in units of
            the squared distance between neighboring centers. Defaults to a geometric decay from
            0.3 to 0.025. A value below 1e-6, as at the end of a schedule, counts as 1e-6.

    Raises:
        ContractError: If `learning_rate` or a numeric `temperature` is not positive and finite, or
            an integer option is outside its valid range.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> result = sq.fit_quantizer(
        ...     sq.ScoreSample(scores),
        ...     n_bins=6,
        ...     criterion=sq.ProfiledDOptimality(0),
        ...     config=sq.SoftVoronoiConfig(max_iter=50),
        ... )
        >>> result.quantizer.slopes.shape
        (6, 3)
    """

    _quantizer_families: ClassVar = (Family.D, Family.PROFILED_D, Family.GENERAL)
    _supports_inference_options: ClassVar[bool] = True
    _max_bins: ClassVar[int] = 1024  # a step costs `n_bins * n_leaves`, and both grow together

    _: dataclasses.KW_ONLY
    initializer_restarts: int | None = eqx.field(
        default=None, static=True, converter=make_count_converter("initializer_restarts", 1)
    )
    max_iter: int = eqx.field(
        default=300, static=True, converter=make_count_converter("max_iter", 1, 10**7)
    )
    learning_rate: float | Schedule = eqx.field(default=0.05, converter=_wrap_schedule)
    optimizer: "optax.GradientTransformation | None" = eqx.field(default=None, static=True)
    temperature: float | Schedule | None = eqx.field(default=None, static=True)

    def __check_init__(self):
        for name in ("learning_rate", "temperature"):
            value = getattr(self, name)
            if isinstance(value, int | float) and not 0 < value < math.inf:
                raise ContractError(f"{name} must be positive and finite; got {name}={value!r}.")

    def _resolve(self, n_bins: int, n_columns: int) -> SoftSolver:
        rate, rate_schedule = _split_schedule(self.learning_rate)
        temperature, temperature_schedule = _split_schedule(self.temperature)
        capacity = max(_MIN_STEP_CAPACITY, 1 << (self.max_iter - 1).bit_length())
        user_code = self.optimizer, rate_schedule, temperature_schedule
        options = TrainingOptions(
            self.max_iter, rate, temperature, self.max_iter if is_traced() else capacity, *user_code
        )
        solver = SoftSolver(options, self.initializer_restarts or 0)
        if all(part is None for part in user_code):
            return solver
        return solver._with_code_digest(partial(trace_options, options, (n_bins, n_columns + 1)))


def _split_schedule(setting: Any) -> tuple[Any, Any]:
    """Return a number, which is 0 if `setting` is not one, and a schedule or None."""
    if isinstance(setting, Partial) and not (setting.args or setting.keywords):
        return 0.0, setting.func
    if setting is None or callable(setting):
        return 0.0, setting
    return float(setting) if isinstance(setting, numbers.Real) else setting, None
