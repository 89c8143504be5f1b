"""How much an objective on the training rows overstates that on an independent sample."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from scorequant_jax.solvers.joint.frame import Affine
from scorequant_jax.solvers.joint.limits import Sums
from scorequant_jax.solvers.joint.training import Channel, sum_channels

N_FOLDS = 5

type FoldTerms = Float[np.ndarray, "folds leaves t"]


def draw_folds(n_rows: int, rng: np.random.Generator) -> Int[np.ndarray, " n"]:
    """Return a random fold for each row."""
    return rng.permutation(n_rows) % N_FOLDS


def drop_fold(terms: FoldTerms, fold: int) -> FoldTerms:
    """Return the other folds, scaled to the yield of all."""
    return N_FOLDS / (N_FOLDS - 1) * np.delete(terms, fold, axis=0)


class Fit(NamedTuple):
    """Bins, and their leaves with the terms of all folds and with those from `drop_fold`."""

    affines: Sequence[Affine]
    channels: Sequence[Channel]
    subset: Sequence[Channel]


def estimate_optimism(
    measure: Callable[[Sums], np.ndarray | float], pairs: Iterable[tuple[Fit, Fit]]
) -> np.ndarray:
    """Estimate by cross-validation how much `measure` drops on an independent sample.

    One fold is too small to evaluate bins on. Each refit is therefore evaluated on its training
    folds and on all folds, and the difference is the effect of one fold of new rows. Part of it is
    due only to the noise of fewer rows. The same difference for the full fit measures that part.

    Args:
        measure: A smooth function of the sums of all bins: a number or a vector.
        pairs: For each fold, the bins that were fitted without it, and those of all folds.
    """

    def compute_drop(fit: Fit) -> np.ndarray | float:
        before, after = (sum_channels(x, fit.affines) for x in (fit.subset, fit.channels))
        return measure(before) - measure(after)

    drops = [compute_drop(refit) - compute_drop(full) for refit, full in pairs]
    # `N_FOLDS` drops give the optimism of a refit, which is inversely proportional to its rows.
    return np.maximum((N_FOLDS - 1) * np.array(drops or [0]).mean(0), 0)
