"""Gradient ascent of a measure of the bins' sums, for softmax bins in several channels."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from scorequant_jax.solvers.joint.frame import Affine, Vector
from scorequant_jax.solvers.joint.limits import Limit, Sums, compute_penalty
from scorequant_jax.solvers.joint.tree import sum_by_label

MAX_BINS = 256  # per channel; a step costs `n_bins * n_leaves`
_LEARNING_RATE = 0.15  # the change of a logit per step, at one standard deviation within its bin
_MOMENTUM, _VARIANCE_DECAY = 0.8, 0.95  # of Adam
SHARPENING = 1.0, 1.3, 1.3  # each stage of training multiplies the logits by its factor
_INTERVAL_LOGITS = 6.0  # how much the logit of a boundary changes over one interval
_MIN_WIDTH_RATIO = 1e-6  # bounds the ratio of two slopes, to keep the smaller one precise
_SPLIT_LOGITS = 3.0  # how much the logit of a new boundary changes per standard deviation
_MAX_SPLIT_ROUNDS, _STEPS_PER_SPLIT = 8, 15
_RANDOM_DIRECTIONS = 2  # candidates to split a bin, in addition to the coordinates
_MAX_SLOPE = 1e30  # keeps the gradient of an empty bin finite in float32
_MIN_LOGIT = -30.0  # avoids subnormal numbers, which are slow

type Measure = Callable[[Sums], tuple[float, Sums]]
"""Maps the sums of all channels' bins to a logarithmic objective and its gradient."""


class Channel(NamedTuple):
    """The leaves of one channel.

    Attributes:
        terms: Each leaf's sums, which the measure and `limits` read.
        is_trainable: If false, the bins stay hard and do not change.
    """

    positions: Float[np.ndarray, "leaves q"]
    masses: Float[np.ndarray, " leaves"]
    terms: Float[np.ndarray, "leaves t"]
    limits: Sequence[Limit]
    n_bins: int
    is_trainable: bool

    def compute_responsibilities(self, affine: Affine) -> Float[np.ndarray, "k leaves"]:
        """Return the softmax over the bins for each leaf, in float32."""
        logits = affine @ self.positions.T
        logits -= logits.max(0)
        logits = logits.astype(np.float32)
        np.exp(np.maximum(logits, _MIN_LOGIT, out=logits), out=logits)
        logits *= 1 / logits.sum(0)
        return logits

    def sum_bins(self, affine: Affine) -> Sums:
        """Return the sums of `terms` in each bin."""
        if self.is_trainable:
            return self.compute_responsibilities(affine) @ self.terms
        return sum_by_label((self.positions @ affine.T).argmax(1), self.terms, len(affine))

    def compute_local_bases(self, affine: Affine) -> Float[np.ndarray, "k q q"]:
        """Return for each bin the affine functions that are orthonormal on it. The first is 1."""
        masses = self.compute_responsibilities(affine) * self.masses
        masses /= masses.sum(1, keepdims=True)
        means = masses @ self.positions[:, 1:]
        centered = self.positions[None, :, 1:] - means[:, None]
        covariances = (centered.mT * masses[:, None]) @ centered
        ridges = 1e-3 * np.diagonal(covariances, axis1=1, axis2=2) + 1e-12 * (1 + means**2)
        factors = np.linalg.cholesky(covariances + ridges[:, None] * np.eye(means.shape[1]))
        bases = np.tile(np.eye(affine.shape[1]), (len(affine), 1, 1))
        bases[:, 1:, 1:] = np.linalg.inv(factors)
        bases[:, 1:, 0] = -np.matvec(bases[:, 1:, 1:], means)
        return bases


def build_intervals(cuts: Vector, n_coordinates: int, slopes: Vector | float = 1.0) -> Affine:
    """Return the intervals of coordinate 1. `slopes` are those of the logit of each boundary."""
    steps = np.zeros((len(cuts) + 1, n_coordinates))
    steps[1:, 0], steps[1:, 1] = -cuts * slopes, slopes
    return steps.cumsum(0)


def build_soft_intervals(channel: Channel, cuts: Vector) -> Affine:
    """Return intervals whose boundaries are blurred in proportion to the adjacent widths."""
    n_coordinates, values = channel.positions.shape[1], channel.positions[:, 1]
    if not (channel.is_trainable and len(cuts)):
        return build_intervals(cuts, n_coordinates)
    labels = np.searchsorted(cuts, values)
    masses = np.bincount(labels, channel.masses, len(cuts) + 1) + np.finfo(float).tiny
    means = np.bincount(labels, channel.masses * values, len(cuts) + 1) / masses
    widths = 2 * np.sqrt(np.abs((cuts - means[:-1]) * (means[1:] - cuts)))
    widths = widths.clip(_MIN_WIDTH_RATIO * widths.max() or 1)
    return build_intervals(cuts, n_coordinates, _INTERVAL_LOGITS / widths)


def sum_channels(channels: Sequence[Channel], affines: Sequence[Affine]) -> Sums:
    """Return the sums of the bins of all channels."""
    return np.vstack([x.sum_bins(affine) for x, affine in zip(channels, affines, strict=True)])


def _evaluate_sums(measure: Measure, channels: Sequence[Channel], sums: Sequence[Sums]) -> float:
    """Return `measure` minus the penalties of the trainable channels."""
    pairs = [(c.limits, part) for c, part in zip(channels, sums, strict=True) if c.is_trainable]
    return measure(np.vstack(sums))[0] - sum(compute_penalty(*pair)[0] for pair in pairs)


def train_bins(
    measure: Measure,
    channels: Sequence[Channel],
    affines: Sequence[Affine],
    n_steps: int,
    rng: np.random.Generator,
) -> list[Affine]:
    """Split the bins of `affines` until each channel has `n_bins`, and train them all."""
    affines = list(affines)
    for remaining_rounds in range(_MAX_SPLIT_ROUNDS, 0, -1):
        missing = [channel.n_bins - len(x) for channel, x in zip(channels, affines, strict=True)]
        if not any(missing):
            break
        affines = _run_adam(measure, channels, affines, _STEPS_PER_SPLIT)
        for index in np.flatnonzero(missing).tolist():
            n_splits = math.ceil(missing[index] / remaining_rounds)
            affines[index] = _split_bins(measure, channels, affines, index, n_splits, rng)
    for factor in SHARPENING:
        affines = [
            factor * x if c.is_trainable else x for c, x in zip(channels, affines, strict=True)
        ]
        affines = _run_adam(measure, channels, affines, math.ceil(n_steps / len(SHARPENING)))
    return affines


def _run_adam(
    measure: Measure, channels: Sequence[Channel], affines: Sequence[Affine], n_steps: int
) -> list[Affine]:
    """Run Adam in each bin's local basis, so that narrow and wide bins move at the same rate."""
    affines = list(affines)
    sums = [channel.sum_bins(affine) for channel, affine in zip(channels, affines, strict=True)]
    ends = np.cumsum([len(affine) for affine in affines])
    bases = {i: c.compute_local_bases(affines[i]) for i, c in enumerate(channels) if c.is_trainable}
    moments = {i: np.zeros((2, *affines[i].shape)) for i in bases}
    # The two large products run in float32, on terms that are scaled to at most 1.
    units = {i: np.abs(channels[i].terms).max(0) + np.finfo(float).tiny for i in bases}
    terms = {i: (channels[i].terms / units[i]).astype(np.float32) for i in bases}
    transposed = {i: np.ascontiguousarray(terms[i].T) for i in bases}
    for step in range(1, n_steps + 1):
        shares = {i: channels[i].compute_responsibilities(affines[i]) for i in bases}
        for i in bases:
            sums[i] = shares[i] @ terms[i] * units[i]
        gradients = np.split(measure(np.vstack(sums))[1], ends[:-1])
        rate = _LEARNING_RATE * min(1, 2 * (1 - (step - 1) / n_steps))
        rate *= math.sqrt(1 - _VARIANCE_DECAY**step) / (1 - _MOMENTUM**step)
        for i, basis in bases.items():
            channel, (mean, variance) = channels[i], moments[i]
            slopes = units[i] * (gradients[i] - compute_penalty(channel.limits, sums[i])[1])
            gains = slopes.clip(-_MAX_SLOPE, _MAX_SLOPE).astype(np.float32) @ transposed[i]
            gains -= np.einsum("kl,kl->l", gains, shares[i])
            gains *= shares[i]
            gradient = np.matvec(basis, gains @ channel.positions)
            mean += (1 - _MOMENTUM) * (gradient - mean)
            variance += (1 - _VARIANCE_DECAY) * (gradient**2 - variance)
            scale = np.sqrt(variance.mean(1, keepdims=True)) + 1e-12
            affines[i] = affines[i] + np.vecmat(rate * mean / scale, basis)
    return affines


def _split_bins(
    measure: Measure,
    channels: Sequence[Channel],
    affines: Sequence[Affine],
    index: int,
    n_splits: int,
    rng: np.random.Generator,
) -> Affine:
    """Halve the `n_splits` bins of channel `index` that gain most, each in its best direction."""
    channel, affine = channels[index], affines[index]
    sums = [c.sum_bins(x) for c, x in zip(channels, affines, strict=True)]
    own, shares, best = sums[index], channel.compute_responsibilities(affine), []
    for label, basis in enumerate(channel.compute_local_bases(affine)):
        random = rng.normal(size=(_RANDOM_DIRECTIONS, len(basis) - 1))
        random /= np.linalg.norm(random, axis=1, keepdims=True)
        normals = _SPLIT_LOGITS * np.vstack([basis[1:], random @ basis[1:]])
        values = []
        for half in (expit(normals @ channel.positions.T) * shares[label]) @ channel.terms:
            sums[index] = np.vstack([own[:label], own[label] - half, own[label + 1 :], half])
            values.append(_evaluate_sums(measure, channels, sums))
        best.append((max(values), normals[np.argmax(values)]))
    labels = np.argsort([-value for value, _ in best])[:n_splits]
    halves = np.array([best[label][1] for label in labels]) / 2
    affine = affine.copy()
    affine[labels, 0] -= _SPLIT_LOGITS / 2  # the two halves together keep about the same region
    added = affine[labels] + halves
    affine[labels] -= halves
    return np.vstack([affine, added])
