"""The losses of soft bin assignments, and the validation of their arguments."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import Names
from scorequant_jax._base.errors import ContractError, RefusalError
from scorequant_jax._base.tracing import (
    convert_like_input,
    is_concrete_scalar,
    is_traced,
    use_precision,
)
from scorequant_jax._base.typing import TableLike, VectorLike
from scorequant_jax._kernels.blocks import select
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax.criteria.base import Criterion, validate_criterion
from scorequant_jax.criteria.determinant import DOptimality
from scorequant_jax.nn import objective
from scorequant_jax.nn.objective import Batch, Measure
from scorequant_jax.reports.fisher import information_report

if TYPE_CHECKING:
    from scorequant_jax.nn.running import RunningMoments


def information_loss(
    scores: TableLike,
    responsibilities: TableLike,
    weights: VectorLike | None = None,
    *,
    mask: Bool[ArrayLike, "..."] | None = None,
    criterion: Criterion | None = None,
    total_weight: Float[ArrayLike, ""] | None = None,
    axis_name: Hashable | None = None,
) -> Float[Array, ""]:
    """Compute the negated objective of one batch of soft bin assignments.

    The loss stays finite when the binned information is singular, and a bin gains nothing from
    signed weights that nearly cancel. A small batch overestimates the information, so use
    `RunningMoments` to train on small batches.

    Args:
        scores: `[..., d]` scores that measure the information. They need not be the layer's input.
        responsibilities: `[..., K]` nonnegative bin responsibilities. Each row sums to 1.
        weights: `[...]` row weights, of either sign. Defaults to 1. A row of weight 0 is ignored,
            even if it is NaN.
        mask: `[...]` booleans. A row whose entry is false is ignored, even if it is NaN.
        criterion: Defaults to `DOptimality()`.
        total_weight: The sum of the weights of the whole data set, to which the information is
            scaled. A `prior` needs it, unless `weights` already sum to the expected count.
        axis_name: The `shard_map` or `vmap` axis over which the batch is distributed, if any.

    Returns:
        A scalar to minimize. It is 0, with a zero gradient, if all rows are ignored. In a traced
        call it is NaN instead of an error about values.

    Raises:
        ContractError: If a shape or a value is invalid.
        RefusalError: If negative weights leave no positive total, or indefinite information.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
        >>> layer = sq.nn.SoftQuantizer(3, 6, key=jax.random.key(0))
        >>> gradient = jax.grad(lambda layer: sq.nn.information_loss(scores, layer(scores)))(layer)
        >>> gradient.weight.shape
        (6, 3)
    """
    rows, options = (scores, responsibilities, weights, mask), (criterion, total_weight, axis_name)
    return evaluate_loss(objective.measure_objective, None, rows, *options)[0]


def retention_loss(
    scores: TableLike,
    responsibilities: TableLike,
    weights: VectorLike | None = None,
    *,
    mask: Bool[ArrayLike, "..."] | None = None,
    criterion: Criterion | None = None,
    total_weight: Float[ArrayLike, ""] | None = None,
    axis_name: Hashable | None = None,
) -> Float[Array, ""]:
    """Compute `-log(retention)` of one batch. Use it if the scores themselves are trained.

    The retention is the geometric mean, profiled if `criterion` is. Unlike `information_loss`
    under a determinant criterion, this loss does not reward larger scores.

    Args:
        scores: `[..., d]` scores that measure the information. They need not be the layer's input.
        responsibilities: `[..., K]` nonnegative bin responsibilities. Each row sums to 1.
        weights: `[...]` row weights, of either sign. Defaults to 1. A row of weight 0 is ignored,
            even if it is NaN.
        mask: `[...]` booleans. A row whose entry is false is ignored, even if it is NaN.
        criterion: Supplies `prior`, `mc_uncertainty` and any parameters of interest.
        total_weight: The sum of the weights of the whole data set, to which the information is
            scaled. A `prior` needs it, unless `weights` already sum to the expected count.
        axis_name: The `shard_map` or `vmap` axis over which the batch is distributed, if any.

    Returns:
        A scalar to minimize. It is 0, with a zero gradient, if all rows are ignored. In a traced
        call it is NaN instead of an error about values.

    Raises:
        ContractError: If a shape or a value is invalid.
        RefusalError: If negative weights leave no positive total, or indefinite information.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
        >>> shares = sq.nn.SoftQuantizer(3, 6, key=jax.random.key(0))(scores)
        >>> losses = [sq.nn.retention_loss(factor * scores, shares) for factor in (1, 100)]
        >>> bool(np.isclose(*losses))
        True
    """
    rows, options = (scores, responsibilities, weights, mask), (criterion, total_weight, axis_name)
    return evaluate_loss(objective.measure_log_retention, None, rows, *options)[0]


def evaluate_loss(
    measure: Measure,
    running: "RunningMoments | None",
    rows: tuple[Any, Any, Any, Any],
    criterion: Criterion | None,
    total_weight: Any,
    axis_name: Hashable | None,
) -> tuple[Any, Any]:
    """Validate the arguments, and return the loss and the updated `running` (or None)."""
    scores, names, assignments, weights = _flatten_rows(*rows)
    criterion = validate_criterion(criterion, DOptimality())._resolve(names, scores.shape[1])
    with use_precision(scores.dtype):
        n_bins = None if running is None else len(running._sums.leaf)
        assignments = inputs.as_responsibilities(assignments, scores, n_bins)
        if running is not None and (size := len(running._factors.leaf)) != scores.shape[1]:
            raise ContractError(f"scores has {scores.shape[1]} columns, but n_parameters={size}.")
        total_weight = _validate_total_weight(total_weight, scores.dtype)
        argument = criterion._as_kernel_argument(scores.shape[1])
        arguments = running, scores, assignments, weights, argument, total_weight
        loss, updated = _compute_loss(
            jax.tree_util.Partial(measure), *arguments, axis_name=axis_name
        )
    loss = convert_like_input(loss, like=scores)
    if not is_traced() and loss != loss:
        _raise_cause(rows[0] if names else scores, assignments, weights, criterion)
    return loss, updated


def _flatten_rows(
    scores: Any, assignments: Any, weights: Any, mask: Any
) -> tuple[Any, Names, Any, Any]:
    """Merge the batch axes, which `assignments` defines. A masked row gets the weight 0."""
    scores, names = inputs.as_named_scores(scores)
    assignments = inputs.as_array(assignments, "responsibilities")
    with use_precision(scores.dtype):
        shape = assignments.shape[:-1]
        if len(shape) > 1:
            if shape not in (scores.shape, scores.shape[:-1]):
                raise ContractError(
                    "scores and responsibilities must have the same batch axes; got "
                    f"scores.shape={scores.shape}, responsibilities.shape={assignments.shape}."
                )
            scores, assignments = (x.reshape(math.prod(shape), -1) for x in (scores, assignments))
        scores = inputs.as_score_matrix(scores)[0]
        shape = shape if len(shape) > 1 else scores.shape[:1]
        if weights is not None:
            weights = inputs.as_floats(weights, "weights", scores.dtype)
            weights = _flatten_vector(weights, "weights", shape)
        if mask is not None:
            mask = _flatten_vector(inputs.as_array(mask, "mask"), "mask", shape)
            if mask.dtype != bool:
                raise ContractError(f"mask must be boolean; got dtype={mask.dtype}.")
            weights = jnp.where(mask, np.ones((), scores.dtype) if weights is None else weights, 0)
    return scores, names, assignments, weights


def _flatten_vector(array: Any, name: str, shape: tuple[int, ...]) -> Any:
    if array.shape != shape:
        raise ContractError(
            f"{name} must have one entry for each row of scores, in the shape {shape}; "
            f"got {name}.shape={array.shape}."
        )
    return array.reshape(-1)


def _validate_total_weight(total_weight: Any, dtype: np.dtype) -> Any:
    if total_weight is None:
        return None
    total = inputs.as_floats(total_weight, "total_weight", dtype)
    if total.ndim or (is_concrete_scalar(total) and not 0 < float(total) < math.inf):
        raise ContractError(f"total_weight must be a positive finite scalar; got {total_weight!r}.")
    return total


def _raise_cause(scores: Any, assignments: Any, weights: Any, criterion: Criterion) -> None:
    """Raise the error that explains a NaN loss."""
    if weights is not None and (total := float(np.asarray(weights).sum())) <= 0:
        raise RefusalError(
            f"negative weights leave a total weight of {total:g}, so the information is undefined. "
            "Use a larger batch."
        )
    information_report(scores, assignments, weights, criterion=criterion)


@jit_kernel(static_argnames="axis_name")
def _compute_loss(
    measure: Measure,
    running: "RunningMoments | None",
    scores: Float[Array, "n d"],
    assignments: Float[Array, "n k"],
    weights: Float[Array, " n"] | None,
    criterion: Criterion,
    total_weight: Float[Array, ""] | None,
    axis_name: Hashable | None,
) -> tuple[Float[Array, ""], "RunningMoments | None"]:
    batch = Batch.from_rows(scores, weights, axis_name)
    moments = batch.compute_moments(assignments)
    if running is None:
        return objective.compute_loss(measure, criterion, moments, batch, total_weight)[0], None
    running = lax.stop_gradient(running)
    updated = select(batch.has_weight, running._add_batch(lax.stop_gradient(moments)), running)
    averages = updated._get_moments(scores.dtype)
    averages = averages._replace(sums=objective.attach_gradient(moments.sums, averages.sums))
    loss, is_valid = objective.compute_loss(measure, criterion, averages, batch, total_weight)
    return loss, select(is_valid, updated, running)
