"""The compression of one channel's events into leaves."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax.analysis.denoising import Denoiser
from scorequant_jax.analysis.intervals import Axis
from scorequant_jax.analysis.terms import Block, Terms
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.solvers.joint.frame import Affine, Vector, fit_frame, is_simplex
from scorequant_jax.solvers.joint.limits import find_feasible_bins, repair_bins
from scorequant_jax.solvers.joint.optimism import N_FOLDS, FoldTerms, drop_fold
from scorequant_jax.solvers.joint.training import Channel
from scorequant_jax.solvers.joint.tree import Tree, sum_by_label

_MAX_DIMENSION = 4  # a few thousand leaves cannot resolve more directions
_MIN_SLABS, _MIN_SCALAR_SLABS, _SLABS_PER_BIN = 64, 256, 4
_MAX_LEAVES = 4096


def select_channel(blocks: Sequence[Block], code: int) -> list[Block]:
    """Return the rows of `blocks` that are in the channel `code`."""
    selected = []
    for sample, folds, columns, values in blocks:
        rows = np.flatnonzero(sample.channels == code)
        sample = sample._make(array[rows] for array in sample)
        selected.append(Block(sample, folds[rows], columns, values[rows]))
    return selected


def sum_blocks(blocks: Sequence[Block], labels: Sequence[np.ndarray], n_labels: int) -> FoldTerms:
    """Return the sums of the terms by fold and label. `labels` has an array for each block."""
    sums = np.zeros((N_FOLDS * n_labels, len(blocks[0].columns)))
    for block, own in zip(blocks, labels, strict=True):
        sums[:, block.columns] += sum_by_label(
            block.folds * n_labels + own, block.values, len(sums)
        )
    return sums.reshape(N_FOLDS, n_labels, -1)


def predict_rows(quantizer: Quantizer, rows: Float[np.ndarray, "n m"]) -> np.ndarray:
    """Return the bin of each row. There may be no rows."""
    return np.asarray(quantizer.predict_scores(rows)) if len(rows) else np.zeros(0, np.int32)


class LeafSums:
    """The sums of a channel's events by leaf.

    Attributes:
        leaves: The leaves, with the raw terms.
        fold_terms: Their terms by fold.
        edges: The boundaries of the slabs of leaves, on the discriminant.
    """

    leaves: Channel
    fold_terms: FoldTerms
    edges: Vector
    _terms: Terms
    _slabs: np.ndarray
    _denoisers: dict[int, Denoiser]

    def refit_frame(self, fold: int) -> LeafSums:
        """Return leaves whose coordinates were chosen without `fold`, if they can overfit."""
        return self

    def denoise(self, dropped_fold: int | None = None) -> Channel:
        """Return the leaves to train on."""
        fold_terms = (
            self.fold_terms if dropped_fold is None else drop_fold(self.fold_terms, dropped_fold)
        )
        sums = fold_terms.sum(0)
        for column, denoiser in self._denoisers.items():
            sums[:, column] = denoiser.filter(fold_terms[:, :, column])
        return self.leaves._replace(terms=sums)

    def build_axis(self, leaves: Channel) -> Axis:
        """Return the slabs of `leaves` as fine bins."""
        terms, sums = self._terms, sum_by_label(self._slabs, leaves.terms, len(self.edges) + 1)
        return Axis(
            sums[:, : terms.n_yield_columns],
            sums[:, None, terms.derivative_columns],
            terms.standardize,
            lambda sums: find_feasible_bins(leaves.limits, sums),
        )


class FixedChannel(LeafSums):
    """A channel with the bins of `quantizer`. Bin `i` is a leaf and a slab, at position `i`."""

    def __init__(self, blocks: Sequence[Block], terms: Terms, quantizer: Quantizer):
        labels = [predict_rows(quantizer, block.sample.outputs) for block in blocks]
        self.fold_terms, ones = (
            sum_blocks(blocks, labels, n_bins := quantizer.n_bins),
            np.ones(n_bins),
        )
        self._terms, self._slabs, self._denoisers = terms, np.arange(n_bins), {}
        self.edges, positions = self._slabs[1:] - 0.5, np.column_stack([ones, self._slabs])
        self.leaves = Channel(positions, ones, self.fold_terms.sum(0), [], n_bins, False)

    def sum_events(self, affine: Affine) -> FoldTerms:
        """Return the sums by fold and bin."""
        return self.fold_terms


class CompressedChannel(LeafSums):
    """A channel with `n_bins` bins to fit. `dropped_fold` does not influence its coordinates."""

    def __init__(self, blocks: Sequence[Block], terms: Terms, n_bins: int, dropped_fold: int = -1):
        self._blocks, self._terms = blocks, terms
        rows, values = blocks[0].sample.outputs, blocks[0].values
        weights, derivatives = values[:, 0], values[:, terms.derivative_columns]
        interest, magnitudes = terms.profile.interest, np.abs(weights)
        masses = _normalize(magnitudes) + _normalize(np.abs(derivatives[:, interest]))
        masses += 0.1 / len(masses)
        # A parameter counts by its effect on the yield, but for no more than a free one.
        norms = np.abs(derivatives).sum(0)
        scales = np.sqrt(norms**2 + terms.profile.prior * magnitudes.sum()) + np.finfo(float).tiny
        scales[interest] = 1  # it gives the discriminant, which needs the units of `weights`
        # The nominal rows hold only a part of a derivative that is a difference of samples.
        scales[[column - terms.n_yield_columns for column in terms.magnitude_columns]] = np.inf
        targets = np.roll(derivatives / scales, -interest, axis=1)
        are_probabilities = all(is_simplex(block.sample.outputs) for block in blocks)
        is_used = (blocks[0].folds != dropped_fold) | (len(rows) < N_FOLDS**2)
        arrays = rows[is_used], masses[is_used], weights[is_used], targets[is_used]
        self._frame = fit_frame(*arrays, _MAX_DIMENSION, are_probabilities)
        self._positions = [self._frame.transform(block.sample.outputs) for block in blocks]

        n_axes = self._frame.matrix.shape[1] - 1
        n_slabs = max(_MIN_SLABS if n_axes > 1 else _MIN_SCALAR_SLABS, _SLABS_PER_BIN * n_bins)
        depth = min(n_axes + 2, (_MAX_LEAVES // n_slabs).bit_length() - 1)
        axes = list(itertools.islice(itertools.cycle(range(2, n_axes + 1)), depth))
        tree = Tree.fit(self._positions[0], masses, n_slabs, axes)
        sums = sum_blocks(blocks, list(map(tree.assign_leaves, self._positions)), len(tree.masses))
        kept = np.flatnonzero(sums.any((0, 2)))
        self.edges, self._slabs, self.fold_terms = tree.edges, kept >> len(axes), sums[:, kept]
        totals = self.fold_terms.sum(0)
        limits = terms.list_limits(totals.sum(0), n_bins)
        is_trainable = n_axes > 1 and n_bins > 1
        self.leaves = Channel(
            tree.positions[kept], tree.masses[kept], totals, limits, n_bins, is_trainable
        )
        denoisers = {
            column: Denoiser(self.leaves.positions, self.leaves.masses, totals[:, column])
            for column in set(terms.magnitude_columns.values())
        }
        self._denoisers = {key: denoisers[x] for key, x in terms.magnitude_columns.items()}

    def refit_frame(self, fold: int) -> LeafSums:
        """Refit only if the frame drops directions. Training can turn the bins within the rest."""
        if len(self._frame.origin) <= _MAX_DIMENSION:
            return self
        return CompressedChannel(self._blocks, self._terms, self.leaves.n_bins, fold)

    def repair(self, affine: Affine) -> Affine | None:
        """Return bins near `affine` that satisfy the limits on the events, or None."""
        values = np.ascontiguousarray(self._blocks[0].values[:, : self._terms.n_yield_columns])
        return repair_bins(self.leaves.limits, affine, self._positions[0], values)

    def sum_events(self, affine: Affine) -> FoldTerms:
        """Return the sums by fold and bin, of the events and not of the leaves."""
        labels = [(positions @ affine.T).argmax(1) for positions in self._positions]
        return sum_blocks(self._blocks, labels, len(affine))

    def build_boundaries(self, affine: Affine) -> Boundaries:
        """Return the bins of `affine`, in ascending order of signal over background."""
        sums = self.sum_events(affine).sum(0)
        signal = sums[:, self._terms.derivative_columns][:, self._terms.profile.interest]
        order = np.argsort(signal / sums[:, 0], kind="stable")
        boundaries = self._frame.build_boundaries(affine[order])
        if len(self._frame.origin) > 1 or (np.diff(order) < 0).any():
            return boundaries
        return boundaries._replace(cuts=boundaries.compute_cut_points())


def _normalize(masses: np.ndarray) -> np.ndarray:
    return masses / (masses.sum() or 1)
