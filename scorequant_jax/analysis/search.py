"""The search for the bins of all channels of an analysis.

The candidates are the optimal intervals of each channel's discriminant, and bins that are trained
from several starts. Cross-validation chooses between the two, and corrects the error.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from scorequant_jax._base.errors import RefusalError
from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax.analysis import compression
from scorequant_jax.analysis.compression import CompressedChannel, FixedChannel, LeafSums
from scorequant_jax.analysis.denoising import draw_derivatives
from scorequant_jax.analysis.intervals import optimize_edges
from scorequant_jax.analysis.terms import Terms
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.solvers.joint import training
from scorequant_jax.solvers.joint.frame import Affine, Vector, find_quantile_edges
from scorequant_jax.solvers.joint.limits import Limit, Sums
from scorequant_jax.solvers.joint.optimism import N_FOLDS, Fit, estimate_optimism
from scorequant_jax.solvers.joint.training import Channel

_TRAINING_STEPS = 120
_NOISE_DRAWS = 64  # simulated repetitions of the shifted and alternative samples


class _Start(NamedTuple):
    """Intervals of the discriminant, for a `fraction` of the bins. Training splits them."""

    fraction: float
    has_equal_masses: bool


_STARTS = _Start(1, False), _Start(1, True), _Start(0.7, False), _Start(0.4, False)


class Search:
    """The fit of the channels whose entry in `bins` is a count and not a quantizer."""

    def __init__(self, terms: Terms, bins: Mapping[str, int | Quantizer], seed: int):
        self._terms, self._seed, self._fitted = terms, seed, dict[str, CompressedChannel]()
        blocks, fixed = list(terms.list_blocks(np.random.default_rng(seed))), []
        for code, (name, value) in enumerate(bins.items()):
            own = compression.select_channel(blocks, code)
            if isinstance(value, Quantizer):
                fixed.append(FixedChannel(own, terms, value))
            elif not own[0].values[:, 0].any():
                raise RefusalError(f"channel {name!r} has no event with a nominal weight.")
            else:
                self._fitted[name] = CompressedChannel(own, terms, value)
                _check_feasible(name, self._fitted[name])
        self._parts = [*self._fitted.values(), *fixed]
        self._channels = [part.denoise() for part in self._parts]
        self._fold_parts = [[x.refit_frame(fold) for x in self._parts] for fold in range(N_FOLDS)]

    def run(self) -> tuple[dict[str, Boundaries], float]:
        """Return the bins, and the ratio of their error on an independent sample to that here."""
        if not self._fitted:
            return {}, 1.0
        intervals = self._fit(self._parts, self._channels, None)
        assert intervals is not None
        best, trained = intervals, []
        expected = self._average_noise(intervals) - self._cross_validate(intervals, None)
        for start in _STARTS if any(channel.is_trainable for channel in self._channels) else ():
            if (affines := self._fit(self._parts, self._channels, start)) is not None:
                repaired = self._repair(affines, intervals)
                value = self._measure(training.sum_channels(self._channels, repaired))
                trained.append((value, start, affines, repaired))
        if trained:
            _, start, affines, repaired = max(trained, key=lambda item: item[0])
            value = self._average_noise(repaired) - self._cross_validate(affines, start)
            best, expected = (repaired, value) if value > expected else (best, expected)
        pairs = zip(self._fitted.items(), best, strict=False)
        boundaries = {name: part.build_boundaries(affine) for (name, part), affine in pairs}
        return boundaries, math.exp((self._measure(self._sum_events(best).sum(0)) - expected) / 2)

    def _measure(self, sums: Sums) -> float:
        return self._terms.measure(sums)[0]

    def _fit(
        self, parts: Sequence[LeafSums], channels: Sequence[Channel], start: _Start | None
    ) -> list[Affine] | None:
        """Train from `start`, or return the optimal intervals if it is None."""
        fraction = 1 if start is None else start.fraction
        counts = [math.ceil(x.n_bins * (fraction if x.is_trainable else 1)) for x in channels]
        if (all_cuts := self._optimize_cuts(parts, channels, counts)) is None:
            return None
        affines = []
        for channel, cuts, count in zip(channels, all_cuts, counts, strict=True):
            if start is None or not channel.is_trainable:
                affines.append(training.build_intervals(cuts, channel.positions.shape[1]))
                continue
            if start.has_equal_masses:
                cuts = find_quantile_edges(channel.positions[:, 1], channel.masses, count)
            affines.append(training.build_soft_intervals(channel, cuts))
        if start is None:
            return affines
        rng = np.random.default_rng(self._seed)
        return training.train_bins(self._terms.measure, channels, affines, _TRAINING_STEPS, rng)

    def _optimize_cuts(
        self, parts: Sequence[LeafSums], channels: Sequence[Channel], counts: list[int]
    ) -> list[Vector] | None:
        """Return the best cuts on each discriminant, or None if they cannot meet the limits."""
        axes = [part.build_axis(x) for part, x in zip(parts, channels, strict=True)]
        if any(n not in axis.list_feasible_counts(n) for axis, n in zip(axes, counts, strict=True)):
            return None
        edges = optimize_edges(axes, counts, self._terms.profile)
        return [part.edges[x[1:-1] - 1] for part, x in zip(parts, edges, strict=True)]

    def _repair(self, affines: Sequence[Affine], intervals: Sequence[Affine]) -> list[Affine]:
        """Return bins that meet the limits on the events. Where repair fails, use `intervals`."""
        result = list(intervals)
        for index, part in enumerate(self._fitted.values()):
            if part.leaves.is_trainable:
                repaired, cuts = part.repair(affines[index]), -np.diff(intervals[index][:, 0])
                fallback = training.build_soft_intervals(part.leaves, cuts)
                result[index] = fallback if repaired is None else repaired
        return result

    def _sum_events(self, affines: Sequence[Affine]) -> Sums:
        """Return the sums by fold and bin."""
        return np.hstack([part.sum_events(x) for part, x in zip(self._parts, affines, strict=True)])

    def _average_noise(self, affines: Sequence[Affine]) -> float:
        """Return the mean objective over repetitions of the shifted and alternative samples."""
        folds, rng = self._sum_events(affines), np.random.default_rng(self._seed)
        smooth = training.sum_channels(_harden(self._channels), affines)
        draws = np.repeat(
            folds.sum(0)[None], _NOISE_DRAWS if self._terms.magnitude_columns else 1, 0
        )
        scales = np.sqrt(self._terms.compute_variances(draws[0]))
        for column in self._terms.magnitude_columns:
            noisy, fitted = folds[..., column] / scales, smooth[:, column] / scales
            draws[..., column] = scales * draw_derivatives(noisy, fitted, len(draws), rng)
        return float(np.mean([self._measure(sums) for sums in draws]))

    def _cross_validate(self, affines: Sequence[Affine], start: _Start | None) -> float:
        """Return the optimism of the fit from `start`."""
        pairs, prepare = [], list if start else _harden
        for fold, parts in enumerate(self._fold_parts):
            subset = [part.denoise(fold) for part in parts]
            # If tight limits fail on fewer events, the refit needs only positive yields.
            relaxed = [c._replace(limits=[x._replace(minimum=0) for x in c.limits]) for c in subset]
            if refitted := self._fit(parts, subset, start) or self._fit(parts, relaxed, start):
                refit = Fit(refitted, prepare([x.denoise() for x in parts]), prepare(subset))
                control = prepare([part.denoise(fold) for part in self._parts])
                pairs.append((refit, Fit(affines, prepare(self._channels), control)))
        return float(estimate_optimism(self._measure, pairs))


def _harden(channels: Sequence[Channel]) -> list[Channel]:
    return [channel._replace(is_trainable=False) for channel in channels]


def _check_feasible(name: str, part: CompressedChannel) -> None:
    """Raise unless intervals of the discriminant can meet the limits. Name those that they miss."""
    leaves, n_bins = part.leaves, part.leaves.n_bins

    def list_counts(limits: Sequence[Limit]) -> list[int]:
        return part.build_axis(leaves._replace(limits=limits)).list_feasible_counts(n_bins)

    if n_bins in (counts := list_counts(leaves.limits)):
        return
    if len(part.edges) + 1 < n_bins:
        raise RefusalError(
            f"channel {name!r} has only {len(part.edges) + 1} distinct outputs for {n_bins=}."
        )
    unmet = [limit for limit in leaves.limits if n_bins not in list_counts([limit])]
    needs = dict.fromkeys(
        x.description if x.minimum else "a positive yield" for x in unmet or leaves.limits
    )
    advice = f"At most {counts[-1]} bins can" if counts else "Not even one bin can"
    raise RefusalError(
        f"in channel {name!r}, {n_bins} bins cannot each have {' and '.join(needs)}. "
        f"{advice}. Lower n_bins or the constraints, or simulate more events."
    )
