"""Moments that are averaged over minibatches, and their losses."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import validate_integer
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.typing import TableLike, VectorLike
from scorequant_jax._kernels.linalg import safe_divide
from scorequant_jax.criteria.base import Criterion
from scorequant_jax.nn import objective
from scorequant_jax.nn.frozen import is_float_array
from scorequant_jax.nn.loss import evaluate_loss
from scorequant_jax.nn.objective import Moments


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _PaddedColumns:
    """A matrix that gets columns of zeros up to `width`, also on unflattening.

    `eqx.tree_deserialise_leaves` therefore reads a file that has only the first columns.
    """

    leaf: Any
    width: int = jax.tree.static()

    def __post_init__(self) -> None:
        if is_float_array(self.leaf) and self.leaf.ndim == 2 and self.leaf.shape[1] < self.width:
            self.leaf = jnp.pad(self.leaf, ((0, 0), (0, self.width - self.leaf.shape[1])))


class RunningMoments(eqx.Module):
    """Exponential moving averages of the bin moments, for training on small batches.

    Averaging reduces the upward bias of a small batch's information. Carry this state from step to
    step, separately from the trained parameters.

    Args:
        n_parameters: The number of score columns.
        n_bins: The number of bins.
        decay: The decay per batch, in `[0, 1)`. The average spans about `1 / (1 - decay)` batches.
        axis_name: The `shard_map` or `vmap` axis over which each batch is distributed, if any.

    Attributes:
        mass: The decayed batch count, which normalizes the averages.

    Raises:
        ContractError: If `n_parameters`, `n_bins` or `decay` is out of range.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
        >>> layer = sq.nn.SoftQuantizer(3, 6, key=jax.random.key(0))
        >>> running = sq.nn.RunningMoments(3, 6)
        >>> for batch in np.split(scores, 4):
        ...     loss, running = running.loss(batch, layer(batch))
        >>> loss.shape, round(float(running.shares.sum()), 1)
        ((), 1.0)
    """

    _sums: _PaddedColumns  # `Moments.sums`
    _factors: _PaddedColumns  # `Moments.factor`, then `Moments.negative_factor`
    mass: Float[Array, ""]
    decay: float = eqx.field(static=True)
    axis_name: Hashable | None = eqx.field(static=True)

    def __init__(
        self,
        n_parameters: int,
        n_bins: int,
        *,
        decay: float = 0.9,
        axis_name: Hashable | None = None,
    ):
        if not 0 <= decay < 1:
            raise ContractError(f"decay must satisfy 0 <= decay < 1; got {decay!r}.")
        size = validate_integer("n_parameters", n_parameters, 1, inputs.MAX_COLUMNS)
        self._sums = _PaddedColumns(jnp.zeros((inputs.validate_n_bins(n_bins), size + 3)), size + 3)
        self._factors = _PaddedColumns(jnp.zeros((size, 2 * size)), 2 * size)
        self.mass, self.decay, self.axis_name = jnp.zeros(()), float(decay), axis_name

    @property
    def sums(self) -> Float[Array, "k d+1"]:
        """Each bin's sums of `weight * score` and of `weight`, averaged over batches."""
        return self._sums.leaf[..., :-2]

    @property
    def factor(self) -> Float[Array, "d d"]:
        """A square root of the unbinned information under `abs(weights)`, averaged over batches."""
        return self._factors.leaf[..., : self._factors.width // 2]

    @property
    def shares(self) -> Float[Array, " k"]:
        """Each bin's fraction of the averaged weight. It stays near 0 for a dead bin."""
        return safe_divide(self.sums[..., -1], self.sums[..., -1].sum(-1, keepdims=True))

    def loss(
        self,
        scores: TableLike,
        responsibilities: TableLike,
        weights: VectorLike | None = None,
        *,
        mask: Bool[ArrayLike, "..."] | None = None,
        criterion: Criterion | None = None,
        total_weight: Float[ArrayLike, ""] | None = None,
    ) -> tuple[Float[Array, ""], Self]:
        """Add a batch to the averages, and compute `information_loss` at the updated moments.

        The gradient treats the averaged moments as if they came from this batch alone, so its
        magnitude does not depend on `decay`.

        Args:
            scores: `[..., d]` scores that measure the information.
            responsibilities: `[..., K]` nonnegative bin responsibilities. Each row sums to 1.
            weights: `[...]` row weights, of either sign. Defaults to 1. A row of weight 0 is
                ignored, even if it is NaN.
            mask: `[...]` booleans. A row whose entry is false is ignored, even if it is NaN.
            criterion: Defaults to `DOptimality()`.
            total_weight: The sum of the weights of the whole data set, to which the information is
                scaled. A `prior` needs it, unless `weights` already sum to the expected count.

        Returns:
            The loss and the updated state. In a traced call, a batch with invalid values yields
            NaN and the unchanged state, and averages for which an eager call is refused yield NaN
            with a zero gradient. A batch whose rows are all ignored yields the loss of the
            unchanged state (0 for an initial state), with a zero gradient.

        Raises:
            ContractError: If a shape or, in an eager call, a value is invalid.
            RefusalError: If, in an eager call, negative weights leave the averages with no
                positive total, or with indefinite information.
        """
        rows, options = (scores, responsibilities, weights, mask), (criterion, total_weight)
        return evaluate_loss(objective.measure_objective, self, rows, *options, self.axis_name)

    def retention_loss(
        self,
        scores: TableLike,
        responsibilities: TableLike,
        weights: VectorLike | None = None,
        *,
        mask: Bool[ArrayLike, "..."] | None = None,
        criterion: Criterion | None = None,
        total_weight: Float[ArrayLike, ""] | None = None,
    ) -> tuple[Float[Array, ""], Self]:
        """Add a batch to the averages, and compute `retention_loss` at the updated moments.

        Args:
            scores: `[..., d]` scores that measure the information.
            responsibilities: `[..., K]` nonnegative bin responsibilities. Each row sums to 1.
            weights: `[...]` row weights, of either sign. Defaults to 1. A row of weight 0 is
                ignored, even if it is NaN.
            mask: `[...]` booleans. A row whose entry is false is ignored, even if it is NaN.
            criterion: Supplies `prior`, `mc_uncertainty` and any parameters of interest.
            total_weight: The sum of the weights of the whole data set, to which the information is
                scaled. A `prior` needs it, unless `weights` already sum to the expected count.

        Returns:
            The loss and the updated state, as for `loss`.

        Raises:
            ScoreQuantError: As for `loss`.
        """
        rows, options = (scores, responsibilities, weights, mask), (criterion, total_weight)
        return evaluate_loss(objective.measure_log_retention, self, rows, *options, self.axis_name)

    def _get_moments(self, dtype: np.dtype) -> Moments:
        sums, factors = self._sums.leaf.astype(dtype), self._factors.leaf.astype(dtype)
        return Moments(sums, *jnp.split(factors, 2, axis=1))

    def _add_batch(self, moments: Moments) -> Self:
        """Add one batch's `moments` to the averages, in the dtype of the state."""
        mass = self.decay * self.mass + 1
        moments = jax.tree.map(lambda leaf: leaf.astype(mass.dtype), moments)
        sums, *factors = self._get_moments(mass.dtype).blend(moments, 1 / mass)
        return jax.tree.unflatten(jax.tree.structure(self), (sums, jnp.hstack(factors), mass))
