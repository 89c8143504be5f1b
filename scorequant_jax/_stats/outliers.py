"""Quantile fences, which separate sentinel values and extreme tails from the other rows."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from scorequant_jax._kernels.backend import Columns, Vector
from scorequant_jax._kernels.blocks import max_with_index

TAIL_MASS = 0.1  # the fences are derived from this quantile and its complement
FAR_OUTLIER_WIDTHS = 5  # 14 standard deviations of a normal distribution, and 13 of an exponential

type Quantiles = tuple[Float[Array, " d"], Float[Array, " d"]]


def compute_tail_quantiles(columns: Columns, masses: Vector) -> Quantiles:
    """Return each column's lower and upper quantile. A repeated value has the mass of one point.

    A sentinel such as -999 is therefore an outlier, however many points have it.
    """
    masses = jnp.broadcast_to(masses[None], columns.shape)
    values, masses = lax.sort((jnp.where(masses > 0, columns, jnp.inf), masses))
    previous = jnp.pad(values[:, :-1], ((0, 0), (1, 0)), constant_values=-jnp.inf)
    cumulative = jnp.cumsum(jnp.where(values > previous, masses, 0), axis=1)

    def get_quantile(level: float) -> Array:
        is_above = cumulative >= level * cumulative[:, -1:]
        return -max_with_index(jnp.where(is_above, -values, -jnp.inf).T)[0]

    return get_quantile(TAIL_MASS), get_quantile(1 - TAIL_MASS)


def find_outliers(columns: Columns, quantiles: Quantiles, n_widths: float) -> Bool[Array, "d n"]:
    """Mask the entries that lie over `n_widths` interquantile ranges outside a column's range."""
    lower, upper = (quantile[:, None] for quantile in quantiles)
    distances = jnp.maximum(lower - columns, columns - upper)
    return (upper > lower) & (distances > n_widths * (upper - lower))
