"""The geometry of the bins that a solver returns, from which the pipeline builds a `Quantizer`."""

from typing import NamedTuple

from jaxtyping import Array, Float

from scorequant_jax._kernels.linalg import dot
from scorequant_jax._kernels.padding import truncate_rows
from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax._stats.whitening import Whitening


class Geometry(NamedTuple):
    """Boundaries and, for nearest-center bins, the centers and metric, in the user's units."""

    boundaries: Boundaries
    centers: Float[Array, "k d"] | None = None
    metric: Float[Array, "d d"] | None = None

    @classmethod
    def from_centers(cls, whitening: Whitening, centers: Array, axes: Array) -> Geometry:
        """Return the bins of the nearest whitened center, with distances measured along `axes`."""
        slopes, offsets = compute_voronoi_affine(dot(centers, axes))
        metric_factor = dot(whitening.matrix, axes) / whitening.units[:, None]
        return cls(
            whitening.unwhiten_boundaries(dot(slopes, axes.T), offsets),
            whitening.origin[None] + whitening.unwhiten_vectors(centers),
            dot(metric_factor, metric_factor.T),
        )

    def truncate_bins(self, n_bins: int) -> Geometry:
        """Return the geometry without the padding bins."""
        return Geometry(
            self.boundaries.truncate_bins(n_bins), truncate_rows(self.centers, n_bins), self.metric
        )


def compute_voronoi_affine(centers: Array, metric: Array | None = None) -> tuple[Array, Array]:
    """Return the slopes and offsets whose argmax is the nearest center, in a diagonal `metric`."""
    scaled = centers if metric is None else centers * metric[None]
    return 2 * scaled, -(scaled * centers).sum(1)
