"""Lower limits on the contents of bins: their test, their penalty, and their repair on the rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from scorequant_jax.solvers.joint.frame import Affine
from scorequant_jax.solvers.joint.tree import Positions, sum_by_label

_MARGIN = 1.05  # training exceeds each minimum, since hardening moves some rows
_PENALTY = 1.0  # per squared relative violation, on an objective that is a logarithm
_MAX_REPAIR_STEPS = 200
_INITIAL_REPAIR_STEP, _REPAIR_STEP_GROWTH = 0.02, 1.3  # in units of the softmax temperature

type Sums = Float[np.ndarray, "*bins t"]


class Limit(NamedTuple):
    """A minimum of each bin's yield or, with a `square_column`, of its effective count.

    The yield must be positive even if `minimum` is 0. Error messages name it by `description`.
    """

    description: str
    minimum: float
    yield_column: int
    square_column: int | None = None

    def compute_values(self, sums: Sums) -> Float[np.ndarray, "*bins"]:
        """Return the limited quantity, which has the sign of the yield."""
        yields = sums[..., self.yield_column]
        if self.square_column is None:
            return yields
        squares = sums[..., self.square_column]
        return yields * np.abs(yields) / np.where(squares > 0, squares, np.inf)


def find_feasible_bins(limits: Sequence[Limit], sums: Sums) -> Bool[np.ndarray, "*bins"]:
    """Mask the bins that satisfy all `limits`."""
    is_feasible = np.ones(sums.shape[:-1], bool)
    for limit in limits:
        values = limit.compute_values(sums)
        is_feasible &= (values >= limit.minimum) & (values > 0)
    return is_feasible


def compute_penalty(limits: Sequence[Limit], sums: Sums) -> tuple[float, Sums]:
    """Return the quadratic penalty on the violations of `limits`, and its gradient."""
    penalty, gradient = 0.0, np.zeros_like(sums)
    for limit in limits:
        if (
            not limit.minimum
            or (values := limit.compute_values(sums)).min() >= _MARGIN * limit.minimum
        ):
            continue
        violations = (_MARGIN - values / limit.minimum).clip(0)
        penalty += _PENALTY * float(violations @ violations)
        slopes = -2 * _PENALTY * violations / limit.minimum
        if limit.square_column is not None:
            squares = sums[:, limit.square_column]
            slopes /= np.where(squares > 0, squares, np.inf)
            gradient[:, limit.square_column] -= slopes * values
            slopes *= 2 * np.abs(sums[:, limit.yield_column])
        gradient[:, limit.yield_column] += slopes
    return penalty, gradient


def repair_bins(
    limits: Sequence[Limit], affine: Affine, positions: Positions, terms: Float[np.ndarray, "n t"]
) -> Affine | None:
    """Raise the offsets of infeasible bins until all are feasible. Return None if that fails."""
    affine, steps = affine.copy(), np.full(len(affine), _INITIAL_REPAIR_STEP)
    for _ in range(_MAX_REPAIR_STEPS):
        sums = sum_by_label((positions @ affine.T).argmax(1), terms, len(affine))
        if (is_feasible := find_feasible_bins(limits, sums)).all():
            return affine
        affine[:, 0] += np.where(is_feasible, 0, steps)
        steps = np.where(is_feasible, _INITIAL_REPAIR_STEP, _REPAIR_STEP_GROWTH * steps)
    return None
