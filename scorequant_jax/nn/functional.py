"""Trainable bins as pure functions of plain arrays, for any neural network library.

The logits of a row `x` are `(weight * scale) @ (x - origin) + bias`. Train `weight` and `bias`.
The optional `origin` and `scale` are constants that standardize the features.
"""

from collections.abc import Hashable, Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import validate_integer
from scorequant_jax._base.errors import ArgumentError, ContractError
from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._base.tracing import is_concrete_scalar, is_traced
from scorequant_jax._base.typing import TableLike, VectorLike
from scorequant_jax._kernels.linalg import dot
from scorequant_jax.criteria.base import Criterion, validate_criterion
from scorequant_jax.criteria.determinant import DOptimality
from scorequant_jax.nn.revival import split_for_dead_bins
from scorequant_jax.providers.base import validate_optional_names
from scorequant_jax.quantizers.quantizer import Quantizer

Mode = Literal["soft", "straight_through", "gumbel"]

type Weight = Float[Array, "k d"]
type Bias = Float[Array, " k"]
type FeatureVector = Float[Array, " d"]


def init_bins(n_features: int, n_bins: int, *, key: PRNGKeyArray) -> tuple[Weight, Bias]:
    """Draw random bins that suit features of about unit scale.

    Args:
        n_features: The number of input features.
        n_bins: The number of bins.
        key: A JAX PRNG key.

    Returns:
        `weight` of shape `[n_bins, n_features]`, and `bias` of shape `[n_bins]`.

    Raises:
        ContractError: If `n_features` or `n_bins` is not a positive integer.

    Examples:
        >>> import jax
        >>> import scorequant_jax as sq
        >>> weight, bias = sq.nn.init_bins(3, 6, key=jax.random.key(0))
        >>> weight.shape, bias.shape
        ((6, 3), (6,))
    """
    shape = inputs.validate_n_bins(n_bins), validate_integer("n_features", n_features, 1)
    # Nearest-center logits for random centers, so that every bin has a nonempty region.
    centers = jax.random.normal(key, shape) * min(1, 2 / shape[1]) ** 0.5
    return 2 * centers, -(centers**2).sum(1)


def extract_bins(rule: Quantizer) -> tuple[Weight, Bias, FeatureVector, FeatureVector]:
    """Convert a quantizer to trainable arrays with the same logits.

    Args:
        rule: The quantizer to copy.

    Returns:
        `weight`, `bias`, `origin` and `scale`. Each column of `weight` has a largest magnitude
        from 1 to 2, so that one learning rate suits all features. `weight` and `bias` carry the
        derivative of `rule`.

    Raises:
        ContractError: If `rule` is not a `Quantizer`.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> result = sq.fit_quantizer(sq.ScoreSample(scores), n_bins=6)
        >>> weight, bias, origin, scale = sq.nn.extract_bins(result.quantizer)
        >>> shares = sq.nn.assign_bins(weight, bias, scores, origin=origin, scale=scale)
        >>> np.array_equal(shares.argmax(1), result.labels)
        True
    """
    if not isinstance(rule, Quantizer):
        raise ArgumentError(
            f"rule must be a Quantizer; got {type(rule).__name__}. "
            "Pass result.quantizer, or result.compile_quantizer() for a partition."
        )
    origin, slopes, offsets = map(jnp.asarray, (rule.origin, rule.slopes, rule.offsets))
    # `scale` is a power of two, so `slopes / scale * scale` is exact.
    exponents = jnp.frexp(lax.stop_gradient(jnp.abs(slopes).max(0)))[1] - 1
    scale, fixed_origin = jnp.ldexp(jnp.ones_like(origin), exponents), lax.stop_gradient(origin)
    return slopes / scale[None], offsets - dot(slopes, origin - fixed_origin), fixed_origin, scale


def assign_bins(
    weight: Weight,
    bias: Bias,
    features: TableLike,
    *,
    origin: FeatureVector | None = None,
    scale: FeatureVector | None = None,
    temperature: Float[ArrayLike, ""] = 1.0,
    mode: Mode = "soft",
    key: PRNGKeyArray | None = None,
) -> Float[Array, "... k"]:
    """Compute bin responsibilities, in float32 or, for float64 features, in float64.

    Args:
        weight: `[n_bins, n_features]` slopes, in units of `scale`.
        bias: `[n_bins]` logits at `origin`.
        features: `[n_features]` or `[..., n_features]`.
        origin: `[n_features]`, subtracted from the features. Defaults to 0.
        scale: `[n_features]`, the multiplier of each column of `weight`. Defaults to 1.
        temperature: The divisor of the logits. The output approaches one-hot as it nears 0.
        mode: `"soft"` is the softmax. `"straight_through"` is the one-hot argmax with the gradient
            of the softmax. `"gumbel"` is a Gumbel-softmax sample.
        key: The PRNG key of the Gumbel noise. Other modes ignore it.

    Returns:
        `[..., n_bins]` responsibilities. A non-finite row yields NaN and contributes no gradient,
        so it can serve as padding of weight 0.

    Raises:
        ContractError: If an array has the wrong shape, `temperature` is not positive, `mode` is
            invalid, or `mode="gumbel"` has no `key`.

    Examples:
        >>> import jax
        >>> import scorequant_jax as sq
        >>> weight, bias = sq.nn.init_bins(3, 6, key=jax.random.key(0))
        >>> sq.nn.assign_bins(weight, bias, jax.numpy.ones((400, 3)), temperature=0.5).shape
        (400, 6)
    """
    validate_mode(mode)
    if is_concrete_scalar(temperature) and not float(np.asarray(temperature)) > 0:
        raise ContractError(f"temperature must be positive; got {temperature!r}.")
    rows = _as_rows(features, weight)
    weight, bias, origin, scale = _as_parameters(rows.dtype, weight, bias, origin, scale)
    rows, is_finite = _center_rows(rows, origin)
    logits = dot(rows, (weight * scale[None]).T)
    logits += jnp.broadcast_to(bias, logits.shape)
    if mode == "gumbel":
        if key is None:
            raise ContractError('mode="gumbel" requires a key. To evaluate, pass mode="soft".')
        logits += jax.random.gumbel(key, logits.shape, logits.dtype)
    responsibilities = jax.nn.softmax(logits / jnp.asarray(temperature, logits.dtype))
    if mode == "straight_through":
        one_hot = jax.nn.one_hot(logits.argmax(-1), len(bias), dtype=logits.dtype)
        responsibilities = one_hot + (responsibilities - lax.stop_gradient(responsibilities))
    return jnp.where(is_finite, responsibilities, jnp.nan)


def harden_bins(
    weight: Weight,
    bias: Bias,
    *,
    origin: FeatureVector | None = None,
    scale: FeatureVector | None = None,
    criterion: Criterion | None = None,
    parameter_names: Sequence[str] | None = None,
    score_names: Sequence[str] | None = None,
) -> Quantizer:
    """Convert trained bins to a hard quantizer.

    Args:
        weight: `[n_bins, n_features]` slopes, in units of `scale`.
        bias: `[n_bins]` logits at `origin`.
        origin: `[n_features]`, subtracted from the features. Defaults to 0.
        scale: `[n_features]`, the multiplier of each column of `weight`. Defaults to 1.
        criterion: The criterion that the quantizer's reports use, and that its file stores.
        parameter_names: The feature names, used to select the columns of a DataFrame.
        score_names: The names of the score columns, if the features are not the scores. The
            quantizer is then routed, and `criterion` refers to these columns.

    Returns:
        The quantizer that assigns each row to the bin with the highest responsibility.

    Raises:
        ContractError: If an array has the wrong shape, or `criterion` does not fit `score_names`.
        RefusalError: If training diverged and the parameters are not finite. A traced call sets
            the quantizer's `status` instead.
        TypeError: If `criterion` is not a `Criterion`.

    Examples:
        >>> import jax
        >>> import scorequant_jax as sq
        >>> weight, bias = sq.nn.init_bins(3, 6, key=jax.random.key(0))
        >>> sq.nn.harden_bins(weight, bias, criterion=sq.ProfiledDOptimality(0)).criterion.interest
        (0,)
    """
    dtype = np.dtype(np.float64 if jnp.result_type(weight) == np.float64 else np.float32)
    weight, bias, origin, scale = _as_parameters(dtype, weight, bias, origin, scale)
    names, score_names = map(validate_optional_names, (parameter_names, score_names))
    if names is not None and len(names) != len(origin):
        raise ContractError(f"got {len(names)} parameter_names for {len(origin)} features.")
    if criterion is not None:
        criterion = validate_criterion(criterion, DOptimality())
        criterion = criterion._resolve(score_names, len(score_names)) if score_names else criterion
    affine = origin, weight * scale[None], bias
    is_finite = jnp.stack([jnp.isfinite(part).all() for part in affine]).all()
    status_record = StatusRecord.create_ok().fail_if(~is_finite, Status.BAD_RULE)
    quantizer = Quantizer(
        *affine,
        criterion=criterion,
        status_record=status_record,
        parameter_names=names,
        routed=score_names is not None,
        score_names=score_names,
    )
    if is_traced():
        return status_record.mask_if_failed(quantizer)
    quantizer.raise_for_status()
    return quantizer


def revive_bins(
    weight: Weight,
    bias: Bias,
    features: TableLike,
    weights: VectorLike | None = None,
    *,
    origin: FeatureVector | None = None,
    scale: FeatureVector | None = None,
    min_share: float = 0.0,
    axis_name: Hashable | None = None,
) -> tuple[Weight, Bias]:
    """Reinitialize each dead bin by splitting the bin with the largest scatter.

    Args:
        weight: `[n_bins, n_features]` slopes, in units of `scale`.
        bias: `[n_bins]` logits at `origin`.
        features: `[..., n_features]`. Pass enough rows that a rare bin is not mistaken for a dead
            one.
        weights: One weight per row, of which the absolute value counts. Defaults to 1.
        origin: `[n_features]`, subtracted from the features. Defaults to 0.
        scale: `[n_features]`, the multiplier of each column of `weight`. Defaults to 1.
        min_share: A bin is dead if hard assignment gives it at most this weight fraction.
        axis_name: The `shard_map` or `vmap` axis over which the rows are distributed, if any.
            Every replica then gets the bins that the rows of all shards give.

    Returns:
        The updated `weight` and `bias`.

    Raises:
        ContractError: If an array has the wrong shape.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
        >>> weight, bias = sq.nn.init_bins(3, 6, key=jax.random.key(0))
        >>> weight, bias = sq.nn.revive_bins(weight, bias.at[0].set(-100), scores)
        >>> np.unique(sq.nn.assign_bins(weight, bias, scores).argmax(1)).size
        6
    """
    rows = _as_rows(features, weight)
    slopes, offsets, origin, scale = _as_parameters(rows.dtype, weight, bias, origin, scale)
    rows, is_finite = _center_rows(rows.reshape(-1, len(origin)), origin)
    flat = None if weights is None else inputs.as_weights(jnp.asarray(weights).ravel(), rows)
    masses = jnp.where(is_finite[:, 0], 1 if flat is None else abs(flat), 0).astype(rows.dtype)
    slopes, offsets = split_for_dead_bins(
        slopes, offsets, rows * scale[None], masses, min_share, axis_name=axis_name
    )
    return slopes.astype(jnp.result_type(weight)), offsets.astype(jnp.result_type(bias))


def validate_mode(mode: Mode) -> Mode:
    """Return `mode`, or raise `ContractError` if it is not a `Mode`."""
    if mode not in get_args(Mode):
        raise ContractError(f"mode must be one of {get_args(Mode)}; got {mode!r}.")
    return mode


def _get_feature_count(weight: Weight) -> int:
    if jnp.ndim(weight) != 2:
        raise ContractError(
            f"weight must have shape [n_bins, n_features]; got {jnp.shape(weight)}."
        )
    return jnp.shape(weight)[1]


def _as_rows(features: TableLike, weight: Weight) -> Float[Array, "... d"]:
    rows, n_features = jnp.asarray(inputs.as_named_scores(features)[0]), _get_feature_count(weight)
    if n_features == 1 and rows.shape[-1:] != (1,):
        rows = rows[..., None]
    if rows.shape[-1:] != (n_features,):
        raise ContractError(f"expected {n_features} features; got shape {rows.shape}.")
    return rows


def _as_parameters(
    dtype: np.dtype,
    weight: Weight,
    bias: Bias,
    origin: FeatureVector | None,
    scale: FeatureVector | None,
) -> tuple[Weight, Bias, FeatureVector, FeatureVector]:
    """Fill in the defaults, check the shapes, and convert to `dtype`."""
    n_features = _get_feature_count(weight)
    weight, bias = jnp.asarray(weight, dtype), jnp.asarray(bias, dtype)
    origin = jnp.zeros(n_features, dtype) if origin is None else jnp.asarray(origin, dtype)
    scale = jnp.ones(n_features, dtype) if scale is None else jnp.asarray(scale, dtype)
    for name, array, axis in [("bias", bias, 0), ("origin", origin, 1), ("scale", scale, 1)]:
        if array.shape != (weight.shape[axis],):
            raise ContractError(
                f"{name} must have shape [{weight.shape[axis]}] for weight.shape={weight.shape}; "
                f"got {array.shape}."
            )
    return weight, bias, origin, scale


def _center_rows(rows: Float[Array, "... d"], origin: FeatureVector) -> tuple[Array, Array]:
    """Return `rows - origin` with non-finite rows set to 0, and the finite-row mask."""
    is_finite = jnp.isfinite(rows).all(-1, keepdims=True)
    return jnp.where(is_finite, rows - jnp.broadcast_to(origin, rows.shape), 0), is_finite
