"""Successive halving over initializations: each level runs fewer candidates on finer leaves."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._kernels.blocks import max_with_index, put, reduce_any, take
from scorequant_jax._kernels.linalg import get_epsilon
from scorequant_jax.solvers.common.bins import Bins

_N_LEVELS = 4  # each has 4 times the leaves of the previous one, and about 1/4 of the candidates
_MIN_FIRST_DEPTH, _MAX_DEPTH = 10, 15  # the range of leaf counts in which a candidate is cheap
_MIN_DEPTH = 9  # for tiny tables, where 512 leaves already separate most rows
_MIN_LEAVES_PER_BIN = 16  # fewer leaves cannot resolve a bin's boundary
_MIN_CANDIDATES, MAX_DEFAULT_CANDIDATES = 8, 64  # with one candidate per 512 rows
# A candidate costs `n_bins**2`, and the optima of hundreds of bins differ little.
_CANDIDATE_BUDGET = MAX_DEFAULT_CANDIDATES * 256**2
_SMALL_ROWS, _MIN_SMALL_CANDIDATES = 2048, 12  # small tables have more local optima
# Up to these row counts all candidates run to convergence. Profiling adds local optima.
_EXHAUSTIVE_ROWS, _EXHAUSTIVE_PROFILED_ROWS, _EXHAUSTIVE_CANDIDATES = 64, 256, 32


class HalvingSchedule(NamedTuple):
    """The levels of successive halving. They depend on the weighted rows only, not on padding.

    Attributes:
        depths: The tree depth of the leaves at each level.
        candidate_counts: The number of candidates at each level; 0 after the last level.
        is_exhaustive: Whether the table is small enough to run every candidate to convergence.
    """

    depths: Int[Array, " levels"]
    candidate_counts: Int[Array, " levels"]
    is_exhaustive: Bool[Array, ""]

    @classmethod
    def from_size(
        cls,
        n_rows: Int[Array, ""],
        bin_capacity: int,
        n_candidates: Int[Array, ""],
        *,
        profiled: bool,
    ) -> HalvingSchedule:
        """Build a schedule whose candidate counts and depths grow with `n_rows`.

        `n_candidates` is the count at the first level, or 0 for the default.
        """
        level, log_rows = lax.iota(jnp.int32, _N_LEVELS + 1), 31 - lax.clz(n_rows)
        first = jnp.clip(log_rows + 2, _MIN_DEPTH, _get_first_depth(bin_capacity))
        last = jnp.maximum(first, jnp.minimum(log_rows - 1, _MAX_DEPTH))
        exhaustive = n_rows <= (_EXHAUSTIVE_PROFILED_ROWS if profiled else _EXHAUSTIVE_ROWS)
        n_min = jnp.where(n_rows <= _SMALL_ROWS, jnp.int32(_MIN_SMALL_CANDIDATES), _MIN_CANDIDATES)
        n_default = jnp.clip(n_rows >> 9, n_min, MAX_DEFAULT_CANDIDATES)
        n_default = jnp.minimum(n_default, max(_CANDIDATE_BUDGET // bin_capacity**2, 2))
        n_default = jnp.where(exhaustive, _EXHAUSTIVE_CANDIDATES, n_default)
        n_first = jnp.where(n_candidates > 0, n_candidates, n_default)
        counts = jnp.where(level == 0, n_first, jnp.maximum(_count_survivors(n_first, level), 2))
        is_used = (level == 0) | (~exhaustive & ((level == 1) | (first + 2 * level - 2 < last)))
        depths = jnp.minimum(first + 2 * level, last)
        return cls(depths, jnp.where(is_used, counts, 0).astype(jnp.int32), exhaustive)


def get_depth_bounds(capacity: int, bin_capacity: int) -> tuple[int, int]:
    """Return static upper bounds on a schedule's first and last depths, for array shapes."""
    first = min(_get_first_depth(bin_capacity), capacity.bit_length() + 1)
    return first, max(first, min(capacity.bit_length() - 2, _MAX_DEPTH))


def _count_survivors(n_first: Any, level: Any) -> Any:
    return (3 * n_first) >> (2 * level + 1)


def _is_duplicate(objectives: Array, others: Array) -> Array:
    return jnp.abs(objectives - others) <= 16 * get_epsilon(objectives.dtype)


def _get_first_depth(n_bins: int) -> int:
    return max(_MIN_FIRST_DEPTH, (_MIN_LEAVES_PER_BIN * n_bins - 1).bit_length())


class SuccessiveHalving(NamedTuple):
    """The state of successive halving.

    Attributes:
        bins: Each candidate's bins after its last descent.
        objectives: Each candidate's log retention after that descent.
        levels: The level of that descent, or -1 before the first.
        level: The current level.
        iteration: The number of candidates evaluated at `level`.
        next_index: The index of the next candidate to evaluate.
    """

    bins: Bins
    objectives: Float[Array, " candidates"]
    levels: Int[Array, " candidates"]
    level: Int[Array, ""]
    iteration: Int[Array, ""]
    next_index: Int[Array, ""]

    @classmethod
    def from_centers(cls, centers: Float[Array, "candidates k d"]) -> SuccessiveHalving:
        """Return the initial state, in which every bin has weight 0."""
        bins, zero = Bins(jnp.zeros_like(centers[..., 0]), centers), jnp.int32(0)
        levels = jnp.full(len(centers), -1, jnp.int32)
        return cls(bins, jnp.zeros_like(levels, centers.dtype), levels, zero, zero, zero)

    @property
    def next_candidate(self) -> Bins:
        """The bins of the next candidate or, after the last level, of the best candidate."""
        return Bins(*(take(array, self.next_index) for array in self.bins))

    def record_result(
        self, schedule: HalvingSchedule, bins: Bins, objective: Float[Array, ""]
    ) -> tuple[SuccessiveHalving, Bool[Array, ""]]:
        """Store the result of `next_candidate`. Also return whether it is the best of its level.

        A candidate that repeats another's objective is eliminated, so that distinct optima advance.
        """
        previous = jnp.where(self.levels == self.level, self.objectives, -jnp.inf)
        objective = jnp.fmax(objective, np.finfo(objective.dtype).min)
        duplicate = reduce_any(_is_duplicate(previous, objective))
        objective = jnp.where(duplicate, -jnp.inf, objective)
        is_current = lax.iota(jnp.int32, len(self.objectives)) == self.next_index
        objectives = jnp.where(is_current, objective, self.objectives)
        levels = jnp.where(is_current, self.level, self.levels)

        is_queued = (levels == self.level - 1) & (objectives > -jnp.inf)
        pending = (self.level == 0) | reduce_any(is_queued)
        same_level = pending & (self.iteration + 1 < take(schedule.candidate_counts, self.level))
        level = jnp.where(same_level, self.level, self.level + 1)
        iteration = jnp.where(same_level, self.iteration + 1, 0)
        queue = jnp.where(levels == level - 1, objectives, -jnp.inf)
        next_index = jnp.where(level == 0, iteration, max_with_index(queue)[1])
        pairs = zip(self.bins, bins, strict=True)
        all_bins = Bins(*(put(array, (self.next_index,), value) for array, value in pairs))
        state = SuccessiveHalving(all_bins, objectives, levels, level, iteration, next_index)
        return state, objective > max_with_index(previous)[0]


type LevelResult = tuple[Bins, Float[Array, "*candidates"], Int[Array, "*candidates leaves"]]
"""The bins after a descent, their log retention, and each leaf's bin."""


def halve_in_batches(
    run_level: Callable[[int, int, Bins], LevelResult],
    candidates: Bins,
    n_candidates: Int[Array, ""],
    depth_bounds: tuple[int, int],
) -> LevelResult:
    """Run successive halving with all candidates of a level together. Return the best one.

    `run_level(level, max_depth, candidates)` runs a descent for each candidate.
    """
    (first, last), n_first = depth_bounds, len(candidates.weights)
    is_active, n_levels = (
        lax.iota(jnp.int32, n_first) < n_candidates,
        max((last - first + 3) // 2, 2),
    )
    objectives = labels = None
    for level in range(n_levels):
        bins, objectives, labels = run_level(level, min(first + 2 * level, last), candidates)
        objectives = jnp.where(
            is_active, jnp.fmax(objectives, np.finfo(objectives.dtype).min), -jnp.inf
        )
        objectives, order = lax.top_k(objectives, len(objectives))
        is_duplicate = _is_duplicate(
            objectives, jnp.pad(objectives[:-1], (1, 0), constant_values=jnp.inf)
        )
        count = min(max(_count_survivors(n_first, level + 1), 2), len(order))
        objectives, ranks = lax.top_k(jnp.where(is_duplicate, -jnp.inf, objectives), count)
        candidates, labels = jax.tree.map(partial(take, index=take(order, ranks)), (bins, labels))
        is_active = objectives > -jnp.inf
    return jax.tree.map(lambda stack: stack[0], (candidates, objectives, labels))
