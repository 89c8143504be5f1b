"""The jaxpr of a user's criterion, from which its digest is computed."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jaxtyping import Array

from scorequant_jax._stats.information import Information

if TYPE_CHECKING:
    from scorequant_jax.criteria.base import Criterion


def is_custom(definition: Any) -> bool:
    """Return whether a class or function is defined outside this library."""
    return not str(definition.__module__).startswith("scorequant_jax.")


def trace_criterion(criterion: Criterion, n_columns: int, dtype: np.dtype) -> Jaxpr:
    """Trace the methods that kernels call. As in a kernel, the array fields are arguments."""

    def measure(criterion: Any, information: Information) -> tuple[Array, Array | None]:
        has_surrogate = is_custom(type(criterion).training_measure)
        surrogate = criterion.training_measure(information) if has_surrogate else None
        return criterion.measure(information), surrogate

    order = criterion._get_column_order(n_columns)
    return jax.make_jaxpr(measure)(criterion, _get_abstract_information(order, dtype))


@functools.lru_cache
def _get_abstract_information(order: tuple[int, ...], dtype: np.dtype) -> Information:
    matrix = jax.ShapeDtypeStruct((len(order), len(order)), dtype)
    return jax.eval_shape(lambda full: Information.from_matrices(full, full, order), matrix)
