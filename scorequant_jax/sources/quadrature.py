"""A source that integrates a density over a box by Gauss-Legendre quadrature."""

import functools
from typing import ClassVar

import equinox as eqx
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import validate_integer
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.tracing import call_in_precision, use_precision
from scorequant_jax.providers.base import BatchFunction, ScoreProvider, as_pytree
from scorequant_jax.sources.samples import ObservationSample, ScoreSample, Source


class GaussLegendreConfig(eqx.Module):
    """Settings of tensor-product Gauss-Legendre quadrature.

    Attributes:
        order: The number of nodes per axis, from 1 to 4096.
        max_points: The limit on the total node count, `order ** n_axes`.

    Raises:
        ContractError: If `order` or `max_points` is not an integer within its range.

    Examples:
        >>> import scorequant_jax as sq
        >>> config = sq.GaussLegendreConfig(order=8)
        >>> box = sq.IntegrationSource([[0, 1]] * 2, density=lambda x: x[:, 0], quadrature=config)
        >>> box.materialize().observations.shape
        (64, 2)
    """

    order: int = eqx.field(
        default=16, static=True, converter=lambda order: validate_integer("order", order, 1, 4096)
    )
    max_points: int = eqx.field(
        default=10_000_000, static=True, converter=lambda n: validate_integer("max_points", n, 1)
    )

    def _get_nodes(self, n_axes: int) -> tuple[Float[np.ndarray, "n m"], Float[np.ndarray, " n"]]:
        """Return the nodes and weights on the unit cube of dimension `n_axes`."""
        nodes, weights = np.polynomial.legendre.leggauss(self.order)
        grid = np.meshgrid(*[(nodes + 1) / 2] * n_axes, indexing="ij", copy=False)
        product = functools.reduce(np.multiply.outer, [weights / 2] * n_axes)
        return np.stack(grid, axis=-1).reshape(-1, n_axes), product.ravel()


class IntegrationSource(Source):
    """A density on a box, discretized at quadrature nodes. A provider computes their scores.

    Attributes:
        bounds: `[m, 2]`: the lower and upper bound of each of 1 to 30 axes.
        density: Maps points `[N, m]` to values `[N]`. It is not normalized, so an intensity
            yields expected counts.
        quadrature: The quadrature settings. The node spacing limits the resolution of the bin
            boundaries.

    Raises:
        ContractError: If `bounds` is invalid, `density` is not callable, or the node count
            exceeds `quadrature.max_points`.

    Examples:
        >>> import scorequant_jax as sq
        >>> source = sq.IntegrationSource([[0.0, 2.0]], density=lambda x: 3 * x[:, 0] ** 2)
        >>> round(float(source.materialize().weights.sum()), 1)
        8.0
    """

    _is_quadrature: ClassVar[bool] = True

    bounds: Float[Array, "m 2"] = eqx.field(converter=lambda b: inputs.as_floats(b, "bounds"))
    density: BatchFunction = eqx.field(kw_only=True, converter=as_pytree)
    quadrature: GaussLegendreConfig = eqx.field(kw_only=True, default_factory=GaussLegendreConfig)

    def __check_init__(self):
        shape, order, limit = self.bounds.shape, self.quadrature.order, self.quadrature.max_points
        if len(shape) != 2 or shape[1] != 2 or not 0 < shape[0] <= 30:
            raise ContractError(f"bounds must have shape (m, 2) with 1 <= m <= 30; got {shape}.")
        if not isinstance(self.bounds, Tracer):
            lower, upper = np.asarray(self.bounds).T
            if not (np.isfinite(upper - lower) & (lower < upper)).all():
                raise ContractError(f"bounds must be finite with lower < upper; got {self.bounds}.")
        if order ** shape[0] > limit:
            raise ContractError(
                f"order={order} on {shape[0]} axes exceeds max_points={limit:,} nodes. "
                "Reduce order, or use an ObservationSample."
            )

    def materialize(self) -> ObservationSample:
        """Evaluate the density at the quadrature nodes.

        Returns:
            The nodes as observations, each weighted by its quadrature weight times the density.

        Raises:
            ContractError: If `density` does not return one finite, nonnegative value per node.
        """
        unit_nodes, unit_weights = (
            part.astype(self.bounds.dtype) for part in self.quadrature._get_nodes(len(self.bounds))
        )
        with use_precision(self.bounds.dtype):
            lower, widths = self.bounds[:, 0], self.bounds[:, 1] - self.bounds[:, 0]
            nodes = lower[None] + widths[None] * unit_nodes
        values = call_in_precision(lambda: self.density(nodes), self.bounds.dtype)
        with use_precision(self.bounds.dtype):
            density = inputs.as_floats(values, "density").reshape(-1)
            if density.shape != unit_weights.shape:
                raise ContractError(f"density must return {len(nodes)} values; got {density.size}.")
            if not isinstance(density, Tracer):
                density = np.asarray(density)
                if (invalid := density[~np.isfinite(density) | (density < 0)]).size:
                    raise ContractError(f"density must be finite and >= 0; got {invalid[0]}.")
            weights = density * (widths.prod() * unit_weights).astype(density.dtype)
        return ObservationSample(nodes, weights)

    def _to_sample(self, provider: ScoreProvider | None) -> ScoreSample:
        return self.materialize()._to_sample(provider)
