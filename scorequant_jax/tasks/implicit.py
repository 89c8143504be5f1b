"""The derivative of a fitted quantizer's boundaries, by the implicit function theorem.

At an optimum, moving the rows at a face into the other bin gains nothing on average. The functions
here return boundaries whose derivative keeps that condition true. Only the derivative is used.
docs/mathematics.md derives it.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.layout import Sharded
from scorequant_jax._kernels.linalg import (
    compute_gram,
    dot,
    get_diagonal,
    get_epsilon,
    orthogonalize_gram,
    safe_divide,
)
from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax._kernels.table import Table, validate_table
from scorequant_jax._stats.information import Information, compute_count_variance
from scorequant_jax._stats.moments import compute_binned_information
from scorequant_jax.criteria.base import Criterion, whiten_for_criterion
from scorequant_jax.quantizers.faces import (
    Faces,
    FaceValues,
    Margins,
    compute_margins,
    get_variation,
    read_rows,
    select_bandwidths,
)

_NULL_EPSILONS = 100  # a smaller relative eigenvalue of a Gram matrix is rounding error
_MIN_NULL_RATIO = 1e-10  # the same limit in float64
_DAMPING = 0.5  # times `1 / sqrt(n_rows)`, the sampling error of a relative curvature
_REACHES = 4.0, 2.0, 1.0  # the candidates for `_Windows.reaches`
_MIN_DISTANCE, _MAX_DISTANCE = 1e-3, 1e3  # in face widths; keep inverse distances in range

type Vector = Float[Array, " n"]
type Step = Float[Array, " p"]


class _Chart(NamedTuple):
    """Coordinates for small changes of a quantizer, which move with its rows.

    A step shifts each cut in units of its face's width or, without cuts, adds a linear function of
    `features` to each logit. A step of 0 follows the rows, which is exact for an affine map.

    Attributes:
        boundaries: The boundaries at a step of 0.
        features: The standardized rows, and a column of ones.
        to_affine: The slopes on the rows and, in its last column, the offset of each feature.
    """

    faces: Faces
    rows: Float[Array, "n m"]
    boundaries: Boundaries
    features: Float[Array, "n m+1"]
    to_affine: Float[Array, "m+1 m+1"]

    @classmethod
    def from_table(cls, boundaries: Boundaries, table: Table, padded: Sharded[Array]) -> _Chart:
        """Regress the motion of the rows near the faces on their position."""
        (rows, weights, labels), layout = read_rows(table, padded), table.layout
        boundaries = jax.tree.map(lambda leaf: leaf.astype(rows.dtype), boundaries)
        margins = compute_margins(boundaries, lax.stop_gradient(rows), labels)
        faces = Faces.from_margins(layout, margins, labels, weights)
        masses, motion = faces.mask_distant(margins), get_variation(rows)
        shares = safe_divide(masses, layout.sum(masses.sum()))
        centered = lax.stop_gradient(rows) - boundaries.origin[None]
        mean = layout.sum(dot(shares, centered))
        axes = _find_axes(faces, jnp.where(shares[:, None] > 0, centered - mean[None], 0), shares)
        features = _pad_ones(dot(centered - mean[None], axes))
        to_affine = jnp.column_stack([axes.T, -dot(mean, axes)])
        to_affine = jnp.vstack([to_affine, _pad_ones(jnp.zeros_like(mean)[None])])

        drift = layout.sum(dot(features.T * shares[None], motion))
        features += jnp.pad(dot(motion - dot(features, drift), axes), ((0, 0), (0, 1)))
        boundaries = _add_affine(boundaries, -dot(dot(boundaries.slopes, drift.T), to_affine))
        if boundaries.cuts is not None:  # one drift per cut, as their scales can differ widely
            sums, totals = faces.sum_sides(masses * motion[:, 0]), faces.sum_sides(masses)
            drifts = jnp.diagonal(safe_divide(sums + sums.T, totals + totals.T), 1)
            boundaries = boundaries._replace(cuts=boundaries.cuts + drifts)
        return cls(faces, rows, boundaries, features, to_affine)

    def create_zero_step(self) -> Step:
        """Return the step of `boundaries`."""
        _, slopes, offsets, cuts = self.boundaries
        return jnp.zeros_like(jnp.append(slopes, offsets) if cuts is None else cuts)

    def move(self, step: Step) -> Boundaries:
        """Return the boundaries at `step`."""
        origin, slopes, _, cuts = self.boundaries
        if cuts is None:
            return _add_affine(self.boundaries, dot(step.reshape(len(slopes), -1), self.to_affine))
        cuts += step * jnp.diagonal(self.faces.widths, 1)
        offsets = jnp.pad(jnp.cumsum(jnp.diff(slopes[:, 0]) * (origin - cuts)), (1, 0))
        return Boundaries(origin, slopes, offsets, cuts)

    def pull_back(self, cotangents: Margins) -> Step:
        """Return the gradient by a step of the sum of `cotangents` times the rows' margins."""
        faces = self.faces
        if self.boundaries.cuts is not None:
            return jnp.diagonal(faces.sum_faces(cotangents, -1) * faces.widths, 1)
        one_hot = jax.nn.one_hot(faces.labels, cotangents.shape[1], dtype=cotangents.dtype)
        by_logit = one_hot * cotangents.sum(1, keepdims=True) - cotangents
        return faces.layout.sum(dot(by_logit.T, self.features)).ravel()


@jit_kernel()
def follow_rows(boundaries: Boundaries, routing: Table, labels: Sharded[Array]) -> Boundaries:
    """Return boundaries that move with the rows. The criterion is flat in any further change."""
    return _Chart.from_table(boundaries, routing, labels).boundaries


@jit_kernel(static_argnames="is_nearest_center")
def follow_optimum(
    boundaries: Boundaries,
    routing: Table,
    labels: Sharded[Array],
    table: Table,
    criterion: Criterion,
    is_nearest_center: bool,
) -> Boundaries:
    """Return boundaries that stay optimal as `routing`, `table` and `criterion` change.

    Faces that do not meet leave more gauge than a common shift and scale of the logits. If
    `is_nearest_center`, it is fixed as in a refit, whose logits are the criterion's gains.
    """
    chart = _Chart.from_table(boundaries, routing, labels)
    gains = _Gains.from_table(table, labels, criterion)
    fixed = lax.stop_gradient((chart, gains))
    windows, zeros = _Windows.from_gains(*fixed), chart.create_zero_step()
    inverse = _invert_jacobian(partial(_compute_residual, *fixed, windows), zeros, table)
    residual = _compute_residual(chart, gains, windows, zeros)[0]
    moved = chart.move(-dot(inverse, get_variation(residual)))
    return gains.build_boundaries(chart, moved) if is_nearest_center else moved


class _Gains(NamedTuple):
    """The criterion as a function of the bins' sums of `terms`, which are `[w s, w, w²]`."""

    terms: Float[Array, "n d+2"]
    information: Information
    criterion: Criterion

    @classmethod
    def from_table(cls, table: Table, labels: Sharded[Array], criterion: Criterion) -> _Gains:
        """Whiten the scores of `table`."""
        whitening = whiten_for_criterion(table, criterion)[0].mask_dropped()
        scores, weights, _ = read_rows(table, labels)
        scaled = (scores - whitening.origin[None]) * whitening.scale[None]
        rows = dot(scaled, whitening.matrix) + whitening.shift[None]
        weights /= whitening.weight_unit
        full = table.layout.sum(compute_gram(rows, weights)) / whitening.total_weight
        terms = weights[:, None] * jnp.column_stack([_pad_ones(rows), weights])
        return cls(terms, Information.from_whitened(full, full, whitening), criterion)

    @property
    def weights(self) -> Vector:
        """The signed weights."""
        return self.terms[:, -2]

    def compute(self, faces: Faces, margins: Margins) -> Margins:
        """Return what the criterion gains from each row being in its bin and not in each other."""
        values = dot(self.terms, self._differentiate(faces, margins).T)
        return jnp.take_along_axis(values, faces.labels[:, None], 1) - values

    def build_boundaries(self, chart: _Chart, boundaries: Boundaries) -> Boundaries:
        """Return the gains at `boundaries` as logits, with the same origin and scale."""
        faces, whitening = chart.faces, self.information.whitening
        margins = compute_margins(boundaries, chart.rows, faces.labels)
        gradient = self._differentiate(faces, margins)
        slopes, offsets = gradient[:, :-2], gradient[:, -2] + dot(gradient[:, :-2], whitening.shift)
        slopes = whitening.unwhiten_boundaries(slopes, offsets).slopes
        offsets += dot(slopes, boundaries.origin - whitening.origin)
        logits = Boundaries(boundaries.origin, slopes, offsets)
        old, new = (
            faces.layout.sum(dot(faces.masses, faces.take_nearest(x)))
            for x in (margins, compute_margins(logits, chart.rows, faces.labels))
        )
        scale = lax.stop_gradient(safe_divide(old, new))
        return Boundaries(boundaries.origin, scale * slopes, scale * offsets)

    def _differentiate(self, faces: Faces, margins: Margins) -> Float[Array, "k d+2"]:
        """Return the gradient of the criterion by the bins' sums."""
        whitening, mc_uncertainty = self.information.whitening, self.criterion.mc_uncertainty

        def measure(sums: Array) -> Array:
            variances = compute_count_variance(sums[:, -2], sums[:, -1], whitening, mc_uncertainty)
            binned = compute_binned_information(sums[:, :-2], variances) / whitening.total_weight
            return self.criterion.training_measure(self.information.with_binned(binned))

        return jax.grad(measure)(faces.layout.sum(dot(faces.assign(margins).T, self.terms)))


class _Windows(NamedTuple):
    """The weights of the rows in each face's regression.

    They are continuous, and sum to 1 over the faces of a bin unless `reaches` cuts them off. Their
    sampling errors then cancel in the smooth changes of a quantizer, which have least curvature.

    Attributes:
        reaches: Each face's largest margin with a nonzero weight, in units of its width.
        scales: The factors that make each face's total weight proportional to its density.
    """

    reaches: FaceValues
    scales: FaceValues

    @classmethod
    def from_gains(cls, chart: _Chart, gains: _Gains) -> _Windows:
        """Choose the longest reaches over which the gains are linear in the margin."""
        faces = chart.faces
        margins = compute_margins(chart.boundaries, chart.rows, faces.labels)
        values, ones = gains.compute(faces, margins), jnp.ones_like(faces.widths)

        def estimate_intercepts(reach: Array) -> tuple[FaceValues, FaceValues]:
            windows = cls(reach * ones, ones).compute(faces, margins)
            residuals, _ = _regress(faces, windows, margins, values, gains.weights)
            residuals = safe_divide(residuals, faces.sum_faces(windows * masses)[faces.labels])
            return faces.sum_faces(residuals, -1), faces.sum_faces(residuals**2)

        masses, near = faces.masses[:, None], faces.sum_sides(faces.mask_distant(margins))
        reaches = select_bandwidths(estimate_intercepts, jnp.asarray(_REACHES, margins.dtype))
        totals = faces.sum_faces(cls(reaches, ones).compute(faces, margins) * masses)
        return cls(reaches, safe_divide(near + near.T, faces.widths * totals))

    def compute(self, faces: Faces, margins: Margins) -> Margins:
        """Return each row's weight for each face of its bin, by inverse squared distance."""
        widths, reaches, scales = (x[faces.labels] for x in (faces.widths, *self))
        distances = safe_divide(faces.normalize(margins), widths).clip(
            -_MAX_DISTANCE, _MAX_DISTANCE
        )
        proximities = jnp.where(widths > 0, 1 / (distances**2 + _MIN_DISTANCE**2), 0)
        shares = safe_divide(proximities, proximities.sum(1, keepdims=True))
        return scales * shares * jnp.maximum(1 - (distances / reaches) ** 2, 0)


def _regress(
    faces: Faces, windows: Margins, margins: Margins, values: Margins, weights: Vector
) -> tuple[Margins, Margins]:
    """Fit `values` by a multiple of `weights * margins` per face. Return residuals and the fit."""
    loads = weights[:, None] * margins
    cross, squares = (faces.sum_faces(windows * margins * x) for x in (values, loads))
    fitted = safe_divide(cross, squares)[faces.labels] * loads
    return windows * (values - fitted), fitted


def _compute_residual(
    chart: _Chart, gains: _Gains, windows: _Windows, step: Step
) -> tuple[Step, Step]:
    """Return the gradient of the criterion by `step`, and the same for gains that are frozen.

    The gains at a face come from a local linear regression on the margin. The frozen gains are the
    fitted values, so their Jacobian is the curvature at fixed bin sums.
    """
    faces = chart.faces
    margins = compute_margins(chart.move(step), chart.rows, faces.labels)
    regress = partial(_regress, faces, windows.compute(faces, margins), margins)
    residuals, fitted = regress(gains.compute(faces, margins), gains.weights)
    frozen, _ = regress(lax.stop_gradient(jnp.abs(fitted)), faces.masses)
    return chart.pull_back(residuals), chart.pull_back(frozen)


def _invert_jacobian(
    compute_residual: Callable[[Step], tuple[Step, Step]], zeros: Step, table: Table
) -> Float[Array, "p p"]:
    """Invert the Jacobian of the residual on the steps that move a face.

    The other steps are the gauge. Directions whose curvature is below its sampling error, as for a
    rotation of isotropic scores, are damped.
    """
    _, push_forward = jax.linearize(compute_residual, zeros)
    identity = jnp.eye(len(zeros), dtype=zeros.dtype) + zeros[None]
    columns, curvature = lax.map(push_forward, identity)
    values, vectors = jnp.linalg.eigh(-curvature)
    moves_face = values > _get_null_ratio(values) * values.max()
    basis = vectors * jnp.where(moves_face, lax.rsqrt(jnp.where(moves_face, values, 1)), 0)[None]
    left, sizes, right = jnp.linalg.svd(dot(basis.T, dot(columns.T, basis)))
    n_rows = validate_table(table)[0].n_weighted.astype(sizes.dtype)
    inverse_sizes = sizes**3 / (sizes**4 + _DAMPING**4 / n_rows**2)
    return dot(dot(basis, right.T) * inverse_sizes[None], dot(basis, left).T)


def _find_axes(faces: Faces, deviations: Float[Array, "n m"], shares: Vector) -> Array:
    """Return the map that gives `deviations` unit covariance, and drops collinear columns."""
    sizes = faces.layout.max(jnp.abs(deviations).max(0))
    gram = faces.layout.sum(compute_gram(safe_divide(deviations, sizes[None]), shares))
    basis = orthogonalize_gram(gram, _get_null_ratio(gram) * get_diagonal(gram))
    return safe_divide(basis.axes, sizes[:, None])


def _get_null_ratio(array: Array) -> float:
    return max(_NULL_EPSILONS * get_epsilon(array.dtype), _MIN_NULL_RATIO)


def _pad_ones(rows: Float[Array, "n m"]) -> Float[Array, "n m+1"]:
    return jnp.pad(rows, ((0, 0), (0, 1)), constant_values=1)


def _add_affine(boundaries: Boundaries, change: Float[Array, "k m+1"]) -> Boundaries:
    slopes, offsets = boundaries.slopes + change[:, :-1], boundaries.offsets + change[:, -1]
    return boundaries._replace(slopes=slopes, offsets=offsets)
