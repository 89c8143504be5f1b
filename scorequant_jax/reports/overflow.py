"""Information matrices beyond the range of float32, which an eager call returns in float64."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from scorequant_jax._base.tracing import is_traced
from scorequant_jax._stats.information import Information

_MAX_UNIT = 2.0**63  # its square is a quarter of the largest float32


def limit_units(information: Information) -> tuple[Information, Float[Array, " d"] | None]:
    """Divide the columns by factors that keep float32 matrices finite. Return those factors too."""
    whitening = information.whitening
    if whitening.scale.dtype != np.float32:
        return information, None
    roots = jnp.sqrt(whitening.weight_unit) / _MAX_UNIT * jnp.sqrt(whitening.total_weight)
    scale = jnp.maximum(whitening.scale, roots)
    limited = dataclasses.replace(whitening, scale=scale)
    return dataclasses.replace(information, whitening=limited), scale / whitening.scale


def restore_units(matrix: Any, factors: Any, columns: Any = slice(None)) -> Any:
    """Multiply a NumPy or JAX matrix on `columns` by the `factors` of `limit_units`."""
    if factors is None:
        return matrix
    if not is_traced():
        if (np.asarray(factors) == 1).all():
            return matrix
        matrix, factors = np.asarray(matrix, np.float64), np.asarray(factors, np.float64)
    return matrix * factors[columns][:, None] * factors[columns][None]
