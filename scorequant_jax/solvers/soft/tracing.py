"""The jaxpr of a user's optimizer and schedules, from which their digest is computed."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jaxtyping import Array

from scorequant_jax.solvers.soft.training import TrainingOptions, update_parameters


def trace_options(options: TrainingOptions, shape: tuple[int, int], dtype: np.dtype) -> Jaxpr:
    """Trace the temperature, and one update of parameters of `shape`, for any numeric settings."""

    def run_step(options: TrainingOptions, params: Array, step: Array) -> Any:
        optimizer = options.create_optimizer()
        update = update_parameters(
            optimizer, params, optimizer.init(params), params.sum(), 2 * params, lambda x: x.sum()
        )
        return update, options.compute_temperature(step)

    with jax.numpy_dtype_promotion("standard"):  # as in training
        return jax.make_jaxpr(run_step)(options, jax.ShapeDtypeStruct(shape, dtype), np.int32(0))
