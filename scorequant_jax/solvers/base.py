"""The solver interface, and the argument checks that solvers share."""

import abc
import dataclasses
import enum
import math
import numbers
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._base.columns import validate_integer
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.inputs import MAX_BINS
from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._base.tracing import is_traced
from scorequant_jax._base.typing import JsonDict
from scorequant_jax._base.user_code import UserCodeModule
from scorequant_jax._kernels.blocks import NO_INDEX
from scorequant_jax._kernels.layout import Sharded
from scorequant_jax._kernels.linalg import get_epsilon, orthogonalize_gram
from scorequant_jax._kernels.prng import Seed
from scorequant_jax._kernels.table import Table
from scorequant_jax._stats.whitening import Whitening
from scorequant_jax.criteria.base import Criterion, Family
from scorequant_jax.solvers.common.geometry import Geometry
from scorequant_jax.solvers.constraints import ConstraintArrays
from scorequant_jax.solvers.routing import Routing
from scorequant_jax.solvers.trace import Trace

NO_LIMIT = 2**31 - 1  # on a number of steps
HISTORY_LENGTH = 256  # objective values that a hard solver records; the shape must be static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """A validated, whitened table and the fit's settings. No gradient passes into a solver.

    Attributes:
        n_bins: The number of bins, as an array, so that another value compiles nothing.
        bin_capacity: The length of each array over the bins. Bins from `n_bins` on are padding,
            which holds no rows. The pipeline discards what a solution says of them.
        warm_start: The user's initial quantizer, or that of `Solver._get_warm_start`, if any.
        routing: The quantizer's input, if it differs from the table's scores.
        constraints: The lower bounds that every bin must satisfy, if any.
    """

    table: Table
    whitening: Whitening
    criterion: Criterion
    initial_labels: Sharded[Int[Array, " capacity"]] | None
    status_record: StatusRecord
    n_bins: Int[Array, ""]
    bin_capacity: int = jax.tree.static()
    warm_start: Geometry | None = None
    routing: Routing | None = None
    constraints: ConstraintArrays | None = None

    @property
    def effective_routing(self) -> Routing:
        """The quantizer's input: `routing` if set, otherwise the table's scores."""
        return self.routing or Routing.from_scores(self.table, self.whitening, self.criterion)

    @property
    def bin_mask(self) -> Bool[Array, " k"]:
        """Whether each bin is in use, and not padding."""
        return jnp.arange(self.bin_capacity, dtype=jnp.int32) < self.n_bins

    def mask_offsets(self, offsets: Float[Array, " k"]) -> Float[Array, " k"]:
        """Return `offsets` with `-inf` for the padding bins, so that no row falls into one."""
        return jnp.where(self.bin_mask, offsets, -jnp.inf)

    def reject_negative_weights(self) -> Problem:
        """Return the problem, with status `NEGATIVE_WEIGHT` if any weight is negative."""
        row = self.table.find_negative_weight(when=self.whitening.signed)
        record = self.status_record.fail_if(row != NO_INDEX, Status.NEGATIVE_WEIGHT, row)
        return dataclasses.replace(self, status_record=record)


class Termination(enum.IntEnum):
    """Why a solver stopped."""

    CONVERGED = 0
    MAX_ITER = 1
    MAX_ROUNDS = 2
    NOT_FINITE = 3

    @property
    def reason(self) -> str | None:
        """Why the solver did not converge and what to do about it, or None if it converged."""
        return {
            Termination.MAX_ITER: "it stopped at max_iter. Increase max_iter, or pass None",
            Termination.MAX_ROUNDS: "it stopped at its limit on rounds. Pass float64 scores",
            Termination.NOT_FINITE: (
                "the objective or the parameters became NaN or infinite in training, so the result "
                "may be untrained. Check optimizer, learning_rate, temperature and the criterion"
            ),
        }.get(self)

    def select_if(self, condition: Array, otherwise: Array | int = CONVERGED) -> Int[Array, ""]:
        """Return this code if `condition` is true, and else `otherwise`."""
        return jnp.where(condition, jnp.int32(self.value), otherwise)


class Solution(NamedTuple):
    """The result of one solver restart.

    Attributes:
        value: The objective by which restarts are compared. Higher is better.
        labels: The solver's label for each row, or None if it keeps no labels.
        geometry: The fitted bins. For free labels, they are those of the nearest center.
        stable: Whether an exact scan shows that no move has a positive gain.
        n_steps: The number of steps on the full table.
        trace: The objective's history, padded with NaN.
        status_record: The problem's status, or the solver's failure.
        soft_retention: For a soft solver, the retention before hardening.
        termination: The `Termination` code.
    """

    value: Float[Array, ""]
    labels: Sharded[Int[Array, " capacity"]] | None
    geometry: Geometry
    stable: Bool[Array, ""]
    n_steps: Int[Array, ""]
    trace: Trace
    status_record: StatusRecord
    soft_retention: Float[Array, ""] | None = None
    termination: Int[Array, ""] | Any = np.int32(Termination.CONVERGED)


class Config(UserCodeModule):
    """The base class of the solvers' settings.

    Attributes:
        seed: The random seed. Ignored if the fit receives a `key`.
        solver_restarts: The number of independent restarts. The best result is returned.
    """

    _partition_families: ClassVar[tuple[Family, ...]] = ()
    _quantizer_families: ClassVar[tuple[Family, ...]] = ()
    # Whether the solver supports `Problem.routing`, `Problem.constraints` and `mc_uncertainty`.
    _supports_inference_options: ClassVar[bool] = False
    _max_bins: ClassVar[int] = MAX_BINS

    _: dataclasses.KW_ONLY
    seed: int = eqx.field(
        default=0,
        static=True,
        converter=lambda value: validate_integer("seed", value, 0, 2**64 - 1),
    )
    solver_restarts: int = eqx.field(
        default=1,
        static=True,
        converter=lambda value: validate_integer("solver_restarts", value, 1),
    )

    def to_dict(self) -> JsonDict:
        """Return the settings as JSON-serializable values.

        Returns:
            The class name under `"name"`, and each field. An optimizer or a schedule is
            converted with `repr`.

        Examples:
            >>> import scorequant_jax as sq
            >>> settings = sq.KMeansConfig(max_iter=50).to_dict()
            >>> settings["name"], settings["max_iter"]
            ('KMeansConfig', 50)
        """
        settings = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.init
        }
        return {"name": type(self).__name__} | {
            name: value if isinstance(value, int | float | None) else repr(value)
            for name, value in settings.items()
        }

    @abc.abstractmethod
    def _resolve(self, n_bins: int, n_columns: int) -> Solver:
        """Return the solver that kernels receive, for `n_columns` routing columns.

        It has the digest of any user's code. Its numeric settings are leaves, and are not None
        where a number means the same, so that changing them compiles nothing.
        """


class Solver[State = Any](Config):
    """An algorithm with its settings. A simple one is its own config.

    The driver calls `_init_state`, then `_step` until `_is_done`, then `_finalize`.
    """

    def _resolve(self, n_bins: int, n_columns: int) -> Self:
        return self

    def _check_problem(self, problem: Problem) -> StatusRecord:
        """Return `problem.status_record`, failed if this solver cannot solve the problem."""
        return problem.status_record

    def _get_warm_start(self, problem: Problem) -> tuple[Config, Criterion] | None:
        """Return the config and criterion that produce `problem.warm_start`, or None."""
        return None

    @abc.abstractmethod
    def _init_state(self, problem: Problem, seed: Seed, restart: Int[Array, ""]) -> State:
        """Return the initial state. It must satisfy `_is_done` if the problem is invalid."""

    @abc.abstractmethod
    def _step(self, problem: Problem, state: State) -> State:
        """Advance `state` by a bounded amount of work: about one pass over the table."""

    @abc.abstractmethod
    def _is_done(self, state: State) -> Bool[Array, ""]:
        """Return whether `state` is terminal."""

    @abc.abstractmethod
    def _finalize(self, problem: Problem, state: State) -> Solution:
        """Build the solution from a terminal `state`."""

    def _truncate_trace(self, trace: Trace) -> Trace:
        """Outside a kernel, remove the padding of `trace`. By default that is NaN."""
        if is_traced() or trace.temperatures is not None:  # an annealed run takes all its steps
            return trace
        objective: Any = trace.objective
        return Trace(objective[~np.isnan(objective)])


def get_singular_threshold(dtype: np.dtype) -> float:
    """Return the ratio of a pivot to its diagonal entry below which the pivot is singular."""
    return get_epsilon(dtype) ** (2 / 3)


def check_enough_bins(problem: Problem) -> StatusRecord:
    """Fail unless `n_bins > rank - n_known`, where the mean and prior span `n_known` directions."""
    whitening = problem.whitening
    mean, floor = whitening.mask_dropped().shift, 4 * get_singular_threshold(problem.table.dtype)
    if whitening.prior is None:
        n_known = ((mean**2).sum() >= floor).astype(jnp.int32)
    else:
        known = whitening.prior + mean[:, None] * mean[None]
        n_known = orthogonalize_gram(known, jnp.full_like(mean, floor)).kept.sum(dtype=jnp.int32)
    min_bins = whitening.rank + 1 - n_known
    too_few = problem.n_bins < min_bins
    return problem.status_record.fail_if(too_few, Status.TOO_FEW_BINS, min_bins, whitening.rank)


def check_filled_bins(
    status: StatusRecord, sizes: Array, n_bins: Int[Array, ""], *, when: Array | bool = True
) -> StatusRecord:
    """Fail with `TOO_FEW_ROWS` if `when` is true and fewer than `n_bins` `sizes` are positive."""
    n_filled = (sizes > 0).sum(dtype=jnp.int32)
    return status.fail_if(when & (n_filled < n_bins), Status.TOO_FEW_ROWS, n_filled, n_bins)


def make_count_converter(name: str, minimum: int, maximum: int = 2**31 - 1) -> Any:
    """Return a field converter that accepts None, a tracer, or an integer within the bounds."""

    def convert_count(value: Any) -> Any:
        skip = value is None or isinstance(value, Tracer)
        return value if skip else validate_integer(name, value, minimum, maximum)

    return convert_count


def validate_tolerance(value: Any) -> Any:
    """Validate `gain_tolerance`: None, a tracer, or a finite number >= 0."""
    if value is None or isinstance(value, Tracer):
        return value
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ContractError(f"gain_tolerance must be None or a finite number >= 0; got {value!r}.")
    return float(value)
