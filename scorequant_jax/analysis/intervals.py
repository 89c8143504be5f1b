"""The merge of adjacent fine bins, in several channels, with the least error on one parameter.

The profiled information is the minimum, over the weights of the efficient score, of a sum over
bins. Dynamic programming maximizes that sum for averaged weights (the Frank-Wolfe method). A local
search then relocates one cut at a time, on the exact error.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._base.tracing import use_precision
from scorequant_jax._kernels.backend import Backend
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.padding import round_up_bins
from scorequant_jax.analysis.profiling import Profile
from scorequant_jax.solvers.common.intervals import backtrack_intervals, maximize_intervals

_FRANK_WOLFE_STEPS = 8
_MIN_IMPROVEMENT = 1e-9  # relative; smaller changes of the variance are rounding error
_MIN_POSITIONS = 64  # the positions are padded to a power of 2, so that channels share a program

type Edges = Int[np.ndarray, " k+1"]
"""The index of each merged bin's first fine bin, and then the number of fine bins."""


class Axis:
    """The fine bins of a channel, or of several channels that must be merged alike.

    Args:
        terms: Additive quantities of each fine bin.
        derivatives: The derivatives of each fine bin's yield in each channel.
        standardize: Maps the sums of `terms` and of `derivatives` to factors of the information.
        find_feasible: Maps the sums of `terms` to whether they may form a bin.
    """

    def __init__(
        self,
        terms: Float[np.ndarray, "bins *t"],
        derivatives: Float[np.ndarray, "bins channels d"],
        standardize: Callable[[np.ndarray, np.ndarray], np.ndarray],
        find_feasible: Callable[[np.ndarray], np.ndarray],
    ):
        self.n_fine_bins, self._standardize, self._find_feasible = (
            len(terms),
            standardize,
            find_feasible,
        )
        self._terms, self._derivatives = (
            np.cumulative_sum(x, axis=0, include_initial=True) for x in (terms, derivatives)
        )

    @functools.cached_property
    def is_feasible(self) -> Bool[np.ndarray, "bins+1 bins+1"]:
        """At `[start, end]`, whether these fine bins may form a bin."""
        return np.triu([self._find_feasible(self._terms - start) for start in self._terms], 1)

    def list_feasible_counts(self, max_count: int) -> list[int]:
        """Return the numbers of bins, up to `max_count`, for which a feasible merge exists."""
        is_reached, counts = np.arange(self.n_fine_bins + 1) == 0, []
        for count in range(1, min(max_count, self.n_fine_bins) + 1):
            is_reached = self.is_feasible[is_reached].any(0)
            counts += [count] * bool(is_reached[-1])
        return counts

    def compute_factors(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the `[..., channels, d]` factors of the intervals from `starts` to `ends`."""
        derivatives = self._derivatives[ends] - self._derivatives[starts]
        return self._standardize(self._terms[ends] - self._terms[starts], derivatives)

    def compute_gains(self, direction: Float[np.ndarray, " d"]) -> Float[np.ndarray, "n n"]:
        """Return each interval's information along `direction`, or -inf if it is infeasible."""
        projected, (starts, ends) = self._derivatives @ direction, np.nonzero(self.is_feasible)
        terms = self._terms[ends] - self._terms[starts]
        factors = self._standardize(terms, (projected[ends] - projected[starts])[..., None])
        gains = np.full(self.is_feasible.shape, -np.inf)
        gains[starts, ends] = (factors**2).sum((1, 2))
        return gains


def stack_factors(axes: Sequence[Axis], edges: Sequence[Edges]) -> Float[np.ndarray, "rows d"]:
    """Return the factors of all bins."""
    parts = [axis.compute_factors(x[:-1], x[1:]) for axis, x in zip(axes, edges, strict=True)]
    return np.vstack([part.reshape(-1, part.shape[-1]) for part in parts])


def optimize_edges(
    axes: Sequence[Axis], counts: Sequence[int], profile: Profile, n_random_starts: int = 0
) -> list[Edges]:
    """Merge each axis into its count of bins, which must be one of its feasible counts."""

    def solve(gains: Sequence[np.ndarray]) -> list[Edges]:
        return [_solve_intervals(*pair) for pair in zip(gains, counts, strict=True)]

    def compute_variance(edges: Sequence[Edges]) -> float:
        return profile.compute_direction(stack_factors(axes, edges))[0]

    starts, factors = [], np.zeros((0, len(profile.prior)))
    direction = (np.arange(len(profile.prior)) == profile.interest).astype(float)
    for step in range(1, _FRANK_WOLFE_STEPS + 1):
        starts.append(solve([axis.compute_gains(direction) for axis in axes]))
        factors = np.vstack([factors, step**0.5 * stack_factors(axes, starts[-1])])
        direction = profile.compute_direction(factors / (step * (step + 1) / 2) ** 0.5)[1]
    starts, rng = [min(starts, key=compute_variance)], np.random.default_rng(0)
    for _ in range(n_random_starts):
        masks = [axis.is_feasible for axis in axes]
        starts.append(solve([np.where(x, rng.random(x.shape), -np.inf) for x in masks]))
    distinct = {np.concatenate(edges).tobytes(): edges for edges in starts}.values()
    return min((_relocate_cuts(axes, edges, profile) for edges in distinct), key=compute_variance)


def _solve_intervals(gains: Float[np.ndarray, "n n"], n_bins: int) -> Edges:
    """Return the edges of the `n_bins` intervals with the maximum sum of `gains`."""
    last = len(gains) - 1
    if n_bins in (1, last):
        return np.arange(0, last + 1, last // n_bins)
    size = max(_MIN_POSITIONS, 1 << (last - 1).bit_length()) + 1
    padded: Any = np.full((size, size), -np.inf)
    padded[:last, :last], padded[:last, -1] = gains[:last, :last], gains[:last, last]
    with use_precision(np.float64):
        starts = _find_interval_starts(padded, np.int32(n_bins), round_up_bins(n_bins))
    return np.array([*np.asarray(starts)[:n_bins].tolist(), last])


@jit_kernel(static_argnames="bin_capacity")
def _find_interval_starts(gains: Float[Array, "n n"], n_bins: Any, bin_capacity: int) -> Array:
    best = maximize_intervals(Backend(len(gains)), gains, n_bins, bin_capacity)
    return backtrack_intervals(gains, best, n_bins)[0]


def _relocate_cuts(axes: Sequence[Axis], edges: list[Edges], profile: Profile) -> list[Edges]:
    """Move one cut at a time to its best position on its axis, until no move lowers the error."""
    covariance = profile.compute_covariance(stack_factors(axes, edges))
    has_improved, entry = True, (profile.interest, profile.interest)
    while has_improved:
        has_improved = False
        for index, axis in enumerate(axes):
            n_bins = len(edges[index]) - 1
            for cut in range(1, n_bins if n_bins < axis.n_fine_bins else 0):
                moved = _find_best_move(axis, edges[index], cut, covariance, profile.interest)
                if (moved == edges[index]).all():
                    continue
                trial = [*edges[:index], moved, *edges[index + 1 :]]
                updated = profile.compute_covariance(stack_factors(axes, trial))
                if updated[entry] < (1 - _MIN_IMPROVEMENT) * covariance[entry]:
                    edges, covariance, has_improved = trial, updated, True
    return edges


def _find_best_move(
    axis: Axis, edges: Edges, cut: int, covariance: np.ndarray, interest: int
) -> Edges:
    """Remove `edges[cut]`, and insert the best cut. The Woodbury identity gives the variances."""
    kept, (left, middle, right) = np.delete(edges, cut), edges[cut - 1 : cut + 2]
    positions = np.setdiff1d(np.arange(axis.n_fine_bins), kept)
    following = np.searchsorted(kept, positions)
    lower, upper = kept[following - 1], kept[following]
    is_allowed = axis.is_feasible[lower, positions] & axis.is_feasible[positions, upper]
    is_allowed &= axis.is_feasible[left, right] | (lower == left)
    positions, lower, upper = positions[is_allowed], lower[is_allowed], upper[is_allowed]
    added = [(left, right), (lower, positions), (positions, upper)]
    removed = [(left, middle), (middle, right), (lower, upper)]
    starts, ends = (
        np.stack(np.broadcast_arrays(*x), 1) for x in zip(*added, *removed, strict=True)
    )
    factors = axis.compute_factors(starts, ends).reshape(len(positions), -1, len(covariance))
    signs = np.repeat([1.0, -1.0], factors.shape[1] // 2)
    products = (factors.reshape(-1, len(covariance)) @ covariance).reshape(factors.shape)
    capacitance, column = np.diag(signs) + products @ factors.mT, products[..., interest]
    is_regular = np.linalg.det(capacitance) != 0
    capacitance[~is_regular] = np.eye(len(signs))
    reductions = np.vecdot(column, np.linalg.solve(capacitance, column[..., None])[..., 0])
    is_valid = is_regular & (reductions < covariance[interest, interest])
    return np.sort(np.append(kept, positions[np.where(is_valid, reductions, -np.inf).argmax()]))
