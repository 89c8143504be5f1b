"""The bins with the highest minimum of the retentions at several reference points."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from scorequant_jax._base.errors import ContractError, RefusalError
from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax._stats.moments import MIN_SIGNED_COUNT
from scorequant_jax.solvers.constraints import BinConstraints
from scorequant_jax.solvers.joint import training
from scorequant_jax.solvers.joint.frame import Affine, Rows, Vector, find_quantile_edges, fit_frame
from scorequant_jax.solvers.joint.limits import Limit, Sums, repair_bins
from scorequant_jax.solvers.joint.optimism import (
    N_FOLDS,
    Fit,
    draw_folds,
    drop_fold,
    estimate_optimism,
)
from scorequant_jax.solvers.joint.tree import Tree, sum_by_label

_MAX_DIMENSION = 6
_MIN_SLABS, _SCALAR_SLABS, _MAX_LEAVES = 16, 1024, 4096
_START_FRACTIONS = 0.25, 0.5, 0.25, 1.0  # of the bins that start as intervals; the rest are splits
_SOFTMIN_TEMPERATURE = 0.003  # of the logarithm of the retention
_NUISANCE_WEIGHT = 0.02  # keeps the nuisance information away from 0, where noise dominates it
_INITIAL_NUISANCE_WEIGHTS = 1.0, 0.15  # a profiled fit starts from D-optimal bins
_RIDGE = 1e-9  # keeps the objective finite while there are too few bins
_MIN_EIGENVALUE = 1e-10  # of the correlation matrix; smaller ones are rounding error


class Reference(NamedTuple):
    """A reference point, in coordinates whose unbinned information, with `prior`, is the identity.

    Attributes:
        terms: Each row's `w` and `w²`, and then `w` times its scores, nuisance coordinates first.
    """

    terms: Float[np.ndarray, "n 2+d"]
    prior: Float[np.ndarray, "d d"]
    n_nuisance: int

    @classmethod
    def from_scores(
        cls, scores: Rows, weights: Vector, prior: Rows, is_interest: Bool[np.ndarray, " d"]
    ) -> Reference:
        """Whiten the nuisance scores, and then what they leave of the scores of interest."""
        full = (scores.T * weights) @ scores + prior
        scales = np.diag(np.where(np.diagonal(full), np.abs(np.diagonal(full)), 1) ** -0.5)
        nuisance = _whiten(scales[:, ~is_interest], full)
        remainder = scales[:, is_interest] - nuisance @ (nuisance.T @ full @ scales[:, is_interest])
        basis = np.hstack([nuisance, interest := _whiten(remainder, full)])
        if not interest.size:
            raise RefusalError("its scores have no information on the parameters of interest.")
        terms = np.column_stack([weights, weights**2, weights[:, None] * (scores @ basis)])
        return cls(terms, basis.T @ prior @ basis, nuisance.shape[1])

    def measure(
        self, sums: Sums, mc_uncertainty: bool, nuisance_weight: float = _NUISANCE_WEIGHT
    ) -> tuple[float, Sums]:
        """Return the logarithm of the retention, and its gradient.

        The log determinant of the nuisance information is added, times `nuisance_weight`.
        """
        variances = sums[:, 0].clip(0) + mc_uncertainty * sums[:, 1]
        means = sums[:, 2:] / (variances + 1e-12 * variances.max() + np.finfo(float).tiny)[:, None]
        binned = means.T @ sums[:, 2:] + self.prior + _RIDGE * np.eye(len(self.prior))
        value, metric = np.linalg.slogdet(binned)[1], np.linalg.inv(binned)
        if n_nuisance := self.n_nuisance:
            block = binned[:n_nuisance, :n_nuisance]
            value -= (1 - nuisance_weight) * np.linalg.slogdet(block)[1]
            metric[:n_nuisance, :n_nuisance] -= (1 - nuisance_weight) * np.linalg.inv(block)
        slopes = -np.vecdot(means @ metric, means)
        gradient = np.column_stack([slopes, mc_uncertainty * slopes, 2 * means @ metric])
        return value / (len(binned) - n_nuisance), gradient / (len(binned) - n_nuisance)


class Options(NamedTuple):
    """The settings of `maximize_lowest_retention`."""

    n_bins: int
    constraints: BinConstraints
    mc_uncertainty: bool
    n_starts: int
    n_steps: int
    seed: Sequence[int]


class Outcome(NamedTuple):
    """The best bins.

    Attributes:
        history: The best objective after each start: a smooth minimum of the log retentions.
        soft_excess: How much the objective of the softmax bins exceeds that of the hard ones.
        optimism: How much each log retention drops on an independent sample.
    """

    boundaries: Boundaries
    history: Vector
    soft_excess: float
    optimism: Vector


def maximize_lowest_retention(
    references: Sequence[Reference], rows: Rows, options: Options
) -> Outcome:
    """Train bins that are affine in `rows` from several starts, and return the best."""
    n_bins, terms = options.n_bins, np.hstack([reference.terms for reference in references])
    offsets = np.cumsum([0, *(reference.terms.shape[1] for reference in references)]).tolist()
    limits = [
        x for pair in zip(references, offsets, strict=False) for x in _list_limits(*pair, options)
    ]

    def measure_each(
        sums: Sums, nuisance_weight: float = _NUISANCE_WEIGHT
    ) -> tuple[Vector, Sequence[Sums]]:
        pairs = zip(references, np.split(sums, offsets[1:-1], axis=1), strict=True)
        values, gradients = zip(
            *(x.measure(y, options.mc_uncertainty, nuisance_weight) for x, y in pairs), strict=True
        )
        return np.array(values), gradients

    def measure(sums: Sums, nuisance_weight: float = _NUISANCE_WEIGHT) -> tuple[float, Sums]:
        values, gradients = measure_each(sums, nuisance_weight)
        lowest = -_SOFTMIN_TEMPERATURE * np.logaddexp.reduce(-values / _SOFTMIN_TEMPERATURE)
        shares = np.exp((lowest - values) / _SOFTMIN_TEMPERATURE)
        return float(lowest), np.hstack([x * y for x, y in zip(shares, gradients, strict=True)])

    magnitudes = np.abs(terms[:, offsets[:-1]])
    weights = (magnitudes / magnitudes.sum(0)).mean(1)
    information = np.mean([_compute_row_information(x.terms) for x in references], 0)
    masses = weights + information / (information.sum() or 1)
    targets = [x.terms[:, 2:] / np.abs(x.terms[:, 0]).sum() ** 0.5 for x in references]
    frame = fit_frame(
        rows, masses, weights, np.column_stack([0 * weights, *targets]), _MAX_DIMENSION
    )
    positions = frame.transform(rows)
    n_axes = positions.shape[1] - 1
    n_slabs = max(_MIN_SLABS, n_bins) if n_axes > 1 else _SCALAR_SLABS
    depth = (_MAX_LEAVES // n_slabs).bit_length() - 1 if n_axes > 1 else 0
    tree = Tree.fit(
        positions, masses, n_slabs, [1 + (level + 1) % n_axes for level in range(depth)]
    )
    n_leaves, kept = len(tree.masses), tree.masses > 0
    folds = draw_folds(len(rows), np.random.default_rng(options.seed))
    sums = sum_by_label(folds * n_leaves + tree.assign_leaves(positions), terms, N_FOLDS * n_leaves)
    fold_terms = sums.reshape(N_FOLDS, n_leaves, -1)[:, kept]
    leaves = training.Channel(
        tree.positions[kept], tree.masses[kept], fold_terms.sum(0), limits, n_bins, True
    )

    def train(channel: training.Channel, start: int) -> list[Affine]:
        fraction = _START_FRACTIONS[start % len(_START_FRACTIONS)] if n_axes > 1 else 1
        values, rng = channel.positions[:, 1], np.random.default_rng([start, *options.seed])
        tilt = np.exp(rng.normal(size=len(values)).cumsum() / len(values) ** 0.5 * bool(start))
        cuts = find_quantile_edges(values, tilt * channel.masses, math.ceil(fraction * n_bins))
        affines = [training.build_soft_intervals(channel, cuts)]
        for weight in _INITIAL_NUISANCE_WEIGHTS if references[0].n_nuisance else ():
            relaxed = partial(measure, nuisance_weight=weight)
            affines = training.train_bins(relaxed, [channel], affines, options.n_steps // 3, rng)
            affines = [affines[0] / math.prod(training.SHARPENING)]
        return training.train_bins(measure, [channel], affines, options.n_steps, rng)

    def harden(affine: Affine) -> tuple[float, Affine | None]:
        if (
            len(affine) < n_bins
            or (repaired := repair_bins(limits, affine, positions, terms)) is None
        ):
            return -math.inf, None
        return measure(sum_by_label((positions @ repaired.T).argmax(1), terms, n_bins))[0], repaired

    candidates = [train(leaves, start)[0] for start in range(options.n_starts)]
    # Intervals of equal weight meet the constraints most easily.
    candidates.append(
        training.build_intervals(find_quantile_edges(positions[:, 1], weights, n_bins), n_axes + 1)
    )
    values, hardened = zip(*map(harden, candidates), strict=True)
    if (affine := hardened[best := int(np.argmax(values))]) is None:
        needs = dict.fromkeys(x.description if x.minimum else "a positive weight" for x in limits)
        raise RefusalError(
            f"no {n_bins} bins were found that each have {' and '.join(needs)} at every reference. "
            "Lower n_bins or the constraints."
        )
    optimism, soft_excess = np.zeros(len(references)), 0.0
    if best < options.n_starts:
        soft_excess = measure(leaves.sum_bins(affine))[0] - values[best]
        pairs = []
        for fold in range(N_FOLDS):
            subset = leaves._replace(terms=drop_fold(fold_terms, fold).sum(0))
            full = Fit([candidates[best]], [leaves], [subset])
            pairs.append((full._replace(affines=train(subset, best)), full))
        optimism = estimate_optimism(lambda sums: measure_each(sums)[0], pairs)
    boundaries = frame.build_boundaries(affine[np.argsort(affine[:, 1])])
    history = np.maximum.accumulate(values)
    return Outcome(boundaries, history[np.isfinite(history)], soft_excess, optimism)


def _whiten(basis: Rows, information: Rows) -> Rows:
    """Return orthonormal combinations of the columns of `basis`, without the dependent ones."""
    values, vectors = np.linalg.eigh(basis.T @ information @ basis)
    if (values < -_MIN_EIGENVALUE).any():
        raise ContractError("its signed weights make its information matrix indefinite.")
    return basis @ vectors[:, values > _MIN_EIGENVALUE] / np.sqrt(values[values > _MIN_EIGENVALUE])


def _compute_row_information(terms: Rows) -> Vector:
    return (terms[:, 2:] ** 2).sum(1) / np.where(terms[:, 0], np.abs(terms[:, 0]), 1)


def _list_limits(reference: Reference, column: int, options: Options) -> list[Limit]:
    weight, count = options.constraints.min_weight, options.constraints.min_effective_count
    weights, squares = reference.terms[:, :2].T
    if (weights < 0).any():
        share = weights.sum() ** 2 / squares.sum() / (2 * options.n_bins)
        count = max(count, min(MIN_SIGNED_COUNT, share))
    return [
        Limit(f"min_weight={weight:g}", weight, column),
        Limit(f"min_effective_count={count:g}", count, column, column + 1),
    ]
