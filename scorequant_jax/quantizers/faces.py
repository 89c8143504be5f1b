"""A kernel estimate of the flow of rows across the faces between a quantizer's bins.

Hard labels are piecewise constant, but the bin contents of a distribution are smooth: they change
by the flux through each face. docs/mathematics.md derives the estimate.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from scorequant_jax._base import inputs
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.layout import Layout, Sharded
from scorequant_jax._kernels.linalg import dot, safe_divide
from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax._kernels.table import Table, pad_array, unpad_array

_WIDTH_FACTOR = 2.0  # times `mean(sqrt(margin))**2`; 8/9 of the range of uniform margins
_BANDWIDTH_RATIOS = 0.5 ** np.arange(6)  # the candidate bandwidths, relative to a face's width
_MAX_DISAGREEMENT = 3.0  # standard errors between the estimates at two bandwidths

type Margins = Float[Array, "n k"]
type FaceValues = Float[Array, "k k"]


def compute_margins(
    boundaries: Boundaries, rows: Float[Array, "n m"], labels: Int[Array, " n"]
) -> Margins:
    """Return by how much each row prefers its own bin to each other bin."""
    origin, slopes, offsets, cuts = jax.tree.map(lambda x: x.astype(rows.dtype), boundaries)
    bins = lax.iota(jnp.int32, len(offsets))[None]
    if cuts is not None:
        above, below = jnp.pad(cuts, (1, 0))[None] - rows, rows - jnp.pad(cuts, (0, 1))[None]
        return jnp.where(bins > labels[:, None], above, below)
    logits = dot(rows - origin[None], slopes.T) + offsets[None]
    return jnp.take_along_axis(logits, labels[:, None], 1) - logits


class Faces(NamedTuple):
    """The rows around each face between two bins. No field has a gradient.

    Attributes:
        neighbors: Each row's second-best bin. The row's face lies between that bin and its own.
        masses: `abs(weights)`, with a maximum of 1.
        widths: The margin up to which a face has rows on both sides, or 0 if there is no face.
        bandwidths: The support of each face's density estimate, at most `widths`.
    """

    layout: Layout
    labels: Int[Array, " n"]
    neighbors: Int[Array, " n"]
    masses: Float[Array, " n"]
    widths: FaceValues
    bandwidths: FaceValues

    @classmethod
    def from_margins(
        cls, layout: Layout, margins: Margins, labels: Int[Array, " n"], weights: Float[Array, " n"]
    ) -> Faces:
        """Find the faces, and choose their bandwidths."""
        margins, masses = lax.stop_gradient((jnp.maximum(margins, 0), jnp.abs(weights)))
        masses, n_bins = safe_divide(masses, layout.max(masses.max())), margins.shape[1]
        is_own = lax.iota(jnp.int32, n_bins)[None] == labels[:, None]
        neighbors = lax.argmin(jnp.where(is_own, jnp.inf, margins), 1, jnp.int32)
        zeros = jnp.zeros((n_bins, n_bins), margins.dtype)
        faces = cls(layout, labels, neighbors, masses, zeros, zeros)
        nearest = jnp.where(masses > 0, faces.take_nearest(margins), 0)
        roots = safe_divide(faces.sum_sides(masses * jnp.sqrt(nearest)), faces.sum_sides(masses))
        extents = layout.max(zeros.at[labels, neighbors].max(nearest))
        widths = jnp.minimum(_WIDTH_FACTOR * roots**2, extents)
        faces = faces._replace(widths=jnp.minimum(widths, widths.T))
        ratios = jnp.asarray(_BANDWIDTH_RATIOS, margins.dtype)
        ratios = select_bandwidths(partial(faces._estimate_densities, margins), ratios)
        return faces._replace(bandwidths=faces.widths * ratios)

    def take_nearest(self, margins: Margins) -> Float[Array, " n"]:
        """Return each row's margin to its face."""
        return jnp.take_along_axis(margins, self.neighbors[:, None], 1)[:, 0]

    def sum_sides(self, values: Float[Array, " n"]) -> FaceValues:
        """Sum `values` by the rows' bin and neighbor. Add the transpose for both sides."""
        zeros = jnp.zeros(self.widths.shape, values.dtype)
        return self.layout.sum(zeros.at[self.labels, self.neighbors].add(values))

    def sum_faces(self, values: Margins, sign: int = 1) -> FaceValues:
        """Sum each row's value for each face of its bin, plus `sign` times the other side's sum."""
        sums = self.layout.sum(jax.ops.segment_sum(values, self.labels, values.shape[1]))
        return sums + sign * sums.T

    def mask_distant(self, margins: Margins) -> Float[Array, " n"]:
        """Return `masses`, with 0 for the rows beyond the width of their face."""
        widths = self.widths[self.labels, self.neighbors]
        return jnp.where(self.take_nearest(margins) <= widths, self.masses, 0)

    def normalize(self, margins: Margins) -> Margins:
        """Return `margins`, without the derivative from a common factor on those of one face."""
        masses = self.mask_distant(margins)
        totals = self.sum_sides(masses * self.take_nearest(margins))
        means = safe_divide(totals, self.sum_sides(masses))
        growth = safe_divide(get_variation(means + means.T), lax.stop_gradient(means + means.T))
        return margins - lax.stop_gradient(margins) * growth[self.labels]

    def assign(self, margins: Margins) -> Float[Array, "n k"]:
        """Return one-hot responsibilities whose derivative is the flow across the faces."""
        bandwidths = self.bandwidths[self.labels]
        kernels = self._evaluate_kernels(lax.stop_gradient(margins), bandwidths)
        inflows = kernels * safe_divide(get_variation(self.normalize(margins)), bandwidths)
        one_hot = jax.nn.one_hot(self.labels, margins.shape[1], dtype=margins.dtype)
        return one_hot * (1 + inflows.sum(1, keepdims=True)) - inflows

    def _evaluate_kernels(self, margins: Margins, bandwidths: Margins) -> Margins:
        """Return each row's weight at each face of its bin, by a fourth-order Epanechnikov kernel.

        A face is the mean of two estimates, each from raising and lowering one bin's offset. Both
        move the rows whose own face it is. Only one moves the other rows of the two bins.
        """
        squares = jnp.where(margins < bandwidths, safe_divide(margins, bandwidths), 1) ** 2
        kernels = jnp.where(bandwidths > 0, 15 / 32 * (1 - squares) * (3 - 7 * squares), 0)
        is_nearest = lax.iota(jnp.int32, margins.shape[1])[None] == self.neighbors[:, None]
        return jnp.where(is_nearest, kernels, kernels / 2)

    def _estimate_densities(self, margins: Margins, ratio: Array) -> tuple[FaceValues, FaceValues]:
        """Return the faces' densities at a bandwidth of `ratio * widths`, and their variances."""
        kernels = self._evaluate_kernels(margins, ratio * self.widths[self.labels])
        terms = self.masses[:, None] * kernels / ratio
        return self.sum_faces(terms), self.sum_faces(terms**2)


def select_bandwidths(
    estimate: Callable[[Array], tuple[FaceValues, FaceValues]], candidates: Float[Array, " j"]
) -> FaceValues:
    """Return each face's largest candidate that agrees with all smaller ones (Lepski's method).

    `estimate(candidate)` returns each face's value and its variance.
    """
    values, variances = lax.map(estimate, candidates)
    ratios = (candidates[:, None] / candidates[None])[:, :, None, None]
    limits = _MAX_DISAGREEMENT**2 * jnp.maximum(variances[:, None] * ratios, variances[None])
    agrees = ((values[:, None] - values[None]) ** 2 <= limits) | (ratios <= 1)
    return jnp.where(agrees.all(1), candidates[:, None, None], 0).max(0)


def get_variation(array: Array) -> Array:
    """Return zeros that have the derivative of `array`."""
    return array - lax.stop_gradient(array)


def read_rows(table: Table, labels: Sharded[Array]) -> tuple[Array, Array, Array]:
    """Return the rows, weights and labels of a device, with 0 for the rows that have no effect."""
    weights = table.map_blocks(table.read_weights)
    is_valid = jnp.isfinite(table.scores).all(1) & (labels.value >= 0)
    rows = jnp.where(is_valid[:, None], table.scores, 0)
    return rows, jnp.where(is_valid, weights, 0), jnp.maximum(labels.value, 0)


def assign_with_flow(boundaries: Boundaries, rows: Any, weights: Any, labels: Any) -> Array:
    """Return `labels` as one-hot responsibilities, differentiable in `boundaries` and `rows`."""
    table = Table.from_arrays(rows, inputs.as_weights(weights, rows))
    responsibilities = _assign(boundaries, table, pad_array(labels, table.layout))
    return unpad_array(responsibilities, table.layout, len(rows))


@jit_kernel()
def _assign(boundaries: Boundaries, table: Table, padded_labels: Sharded[Array]) -> Sharded[Array]:
    rows, weights, labels = read_rows(table, padded_labels)
    margins = compute_margins(boundaries, rows, labels)
    return Sharded(Faces.from_margins(table.layout, margins, labels, weights).assign(margins))
