"""The exact optimum for scores of rank one, by dynamic programming over sorted rows."""

import dataclasses
from functools import partial
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._kernels.blocks import write_slice
from scorequant_jax._kernels.linalg import safe_divide, sum_columns
from scorequant_jax._kernels.prng import Seed
from scorequant_jax._stats.preparation import fit_whitening
from scorequant_jax._stats.whitening import Whitening
from scorequant_jax.criteria.base import Family
from scorequant_jax.solvers import base
from scorequant_jax.solvers.base import Problem, Solution, Solver
from scorequant_jax.solvers.common.geometry import Geometry
from scorequant_jax.solvers.scalar.backpointers import Backpointers
from scorequant_jax.solvers.scalar.prefix_sums import SortedRows, sum_intervals
from scorequant_jax.solvers.scalar.recurrence import add_bin, get_padded_length
from scorequant_jax.solvers.scalar.windows import compute_cut_windows
from scorequant_jax.solvers.trace import Trace

# A sort has a static length, and an eager table may fill only a quarter of its capacity.
_SORTED_FRACTIONS = 0.375, 0.5, 0.75, 1


class ScalarDPState(NamedTuple):
    """The state of the dynamic program during a sweep.

    Attributes:
        best: For each position in the next window, the maximum information that the bins added so
            far in the sweep retain from the rows before that position.
    """

    rows: SortedRows
    best: Float[Array, " positions"]
    backpointers: Backpointers


class ScalarDPConfig(Solver[ScalarDPState]):
    """Find the globally optimal bins for scores of rank one, in `O(K N log N)` time.

    Runs divide-and-conquer dynamic programming over the `N` sorted rows. The `K` bins are
    intervals; for one column, the quantizer's `cut_points` are their boundaries. The criterion
    must be `DOptimality`, and weights must be nonnegative.

    Attributes:
        seed: Has no effect, because the solver is deterministic.
        solver_restarts: Number of runs of the whole solver. Every run gives the same result.

    Raises:
        ContractError: If `seed` or `solver_restarts` is not an integer in its valid range.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> sample = sq.ScoreSample(scores[:, :1])
        >>> result = sq.fit_quantizer(sample, n_bins=6, config=sq.ScalarDPConfig())
        >>> result.quantizer.cut_points.shape
        (5,)
    """

    _quantizer_families: ClassVar[tuple[Family, ...]] = (Family.D,)

    def _check_problem(self, problem: Problem) -> StatusRecord:
        """Require scores of rank one and nonnegative weights."""
        rank = _get_whitening_without_prior(problem).rank
        status = problem.reject_negative_weights().status_record
        status = status.fail_if(rank > 1, Status.NOT_SCALAR, rank)
        return base.check_enough_bins(dataclasses.replace(problem, status_record=status))

    def _init_state(self, problem: Problem, seed: Seed, restart: Int[Array, ""]) -> ScalarDPState:
        """Sort the rows and bound the position of each cut."""
        rows = _sort_rows(problem)
        length = get_padded_length(rows)
        windows = compute_cut_windows(rows, problem.n_bins, problem.bin_capacity)
        backpointers = Backpointers.from_windows(
            windows, problem.n_bins, length, ~problem.status_record.is_ok
        )
        return ScalarDPState(rows, jnp.zeros(length, rows.values.dtype), backpointers)

    def _step(self, problem: Problem, state: ScalarDPState) -> ScalarDPState:
        """Add one bin."""
        best, records = add_bin(*state)
        return ScalarDPState(state.rows, best, state.backpointers.advance_bin(records))

    def _is_done(self, state: ScalarDPState) -> Bool[Array, ""]:
        """Return whether every cut is known."""
        return state.backpointers.known.all()

    def _finalize(self, problem: Problem, state: ScalarDPState) -> Solution:
        """Build the nearest-center quantizer of the bin means, which gives the optimal bins."""
        prefix_sums = state.rows.sum_prefixes(state.backpointers.windows[:, 1])
        weights, sums = sum_intervals(prefix_sums[:-1], prefix_sums[1:])
        means = safe_divide(sums, weights)
        whitening = _get_whitening_without_prior(problem)
        axis = whitening.kept.astype(sums.dtype)
        value = jnp.log((means * sums).sum() / whitening.total_weight + (whitening.shift**2).sum())
        objective = value + (axis * whitening.log_norms).sum()
        if problem.criterion.prior is not None:
            full = whitening.unwhiten_information(jnp.diag(axis))
            objective = problem.criterion.value(jnp.exp(value) * full, full)
        n_distinct, n_bins = state.rows.count_distinct(), problem.n_bins
        return Solution(
            value=value,
            labels=None,
            geometry=Geometry.from_centers(whitening, means[:, None] * axis[None], axis[:, None]),
            stable=jnp.bool_(True),
            n_steps=n_bins,
            trace=Trace(objective[None]),
            status_record=problem.status_record.fail_if(
                n_distinct < n_bins, Status.TOO_FEW_ROWS, n_distinct, n_bins
            ),
        )


def _get_whitening_without_prior(problem: Problem) -> Whitening:
    """Return the whitening of the scores alone: a prior changes the objective, but not the cuts."""
    if problem.criterion.prior is None:
        return problem.whitening.mask_dropped()
    return fit_whitening(problem.table, problem.whitening.order)[0].mask_dropped()


def _sort_rows(problem: Problem) -> SortedRows:
    """Gather and sort the whitened scores of all devices. Rows of weight 0 sort last, as `inf`."""
    table, whitening = problem.table, _get_whitening_without_prior(problem)

    def compute_keys(block: Array) -> Array:
        columns, weights = whitening.read_block(table, block)
        return jnp.where(weights > 0, sum_columns(columns), jnp.inf)

    def sort_prefix(length: int, arrays: list[Array]) -> list[Array]:
        prefixes = table.backend.sort(*(array[:length] for array in arrays))
        return [
            write_slice(array, 0, prefix) for array, prefix in zip(arrays, prefixes, strict=True)
        ]

    arrays = [table.map_blocks(compute_keys, jnp.inf)]
    if table.weights is not None:
        arrays.append(
            table.map_blocks(lambda block: table.read_weights(block) / whitening.weight_unit)
        )
    arrays = table.layout.all_gather(arrays)
    fractions = _SORTED_FRACTIONS if table.layout.max_shared_rows else (1,)
    lengths = np.int32([fraction * table.capacity for fraction in fractions])
    index = (table.n_rows > lengths[:-1]).sum(dtype=jnp.int32)
    values, *weights = lax.switch(
        index, [partial(sort_prefix, n) for n in lengths.tolist()], arrays
    )
    return SortedRows.from_values(
        table.backend,
        values,
        next(iter(weights), None),
        whitening.n_weighted,
        whitening.total_weight,
    )
