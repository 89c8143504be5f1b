"""`SoftQuantizer`, the trainable form of a quantizer."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import Names
from scorequant_jax._base.tracing import use_precision
from scorequant_jax._base.typing import TableLike, VectorLike
from scorequant_jax.criteria.base import Criterion, Family, validate_criterion
from scorequant_jax.criteria.trace import NormalizedTrace
from scorequant_jax.nn import functional
from scorequant_jax.nn.frozen import FrozenVector
from scorequant_jax.nn.functional import Mode, validate_mode
from scorequant_jax.nn.inference import InferenceFlag
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.sources.samples import ScoreSample
from scorequant_jax.tasks.api import fit_quantizer


class SoftQuantizer(eqx.Module):
    """An Equinox layer that maps features to bin responsibilities: a softmax of affine logits.

    It computes in float32, or in float64 for float64 features, even if the activations are in
    half precision. For other libraries, `assign_bins` is the same map on plain arrays.

    Args:
        n_features: The number of input features: scores, or the output of another layer.
        n_bins: The number of bins.
        key: The PRNG key for the random initial bins, which suit features of about unit scale.
        mode: The default output of a call. `"soft"` is the softmax. `"straight_through"` is the
            one-hot argmax with the gradient of the softmax. `"gumbel"` is a Gumbel-softmax sample,
            or the softmax after `eqx.nn.inference_mode`.
        parameter_names: The feature names, used to select the columns of a DataFrame.

    Attributes:
        weight: `[n_bins, n_features]` slopes in units of `scale`, so that one learning rate suits
            all features.
        bias: `[n_bins]` logits at `origin`.

    Raises:
        ContractError: If `n_features`, `n_bins` or `mode` is invalid.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
        >>> layer = sq.nn.SoftQuantizer(3, 6, key=jax.random.key(0))
        >>> layer(scores, temperature=0.5).shape
        (400, 6)
        >>> layer = layer.revive(scores)
        >>> layer.harden().predict_scores(scores).shape
        (400,)
    """

    weight: Float[Array, "k d"]
    bias: Float[Array, " k"]
    _origin: FrozenVector
    _scale: FrozenVector
    mode: Mode = eqx.field(static=True)
    parameter_names: Names = eqx.field(static=True)
    _inference_flag: InferenceFlag

    def __init__(
        self,
        n_features: int,
        n_bins: int,
        *,
        key: PRNGKeyArray,
        mode: Mode = "soft",
        parameter_names: Names = None,
    ):
        self.weight, self.bias = functional.init_bins(n_features, n_bins, key=key)
        self._origin = FrozenVector(jnp.zeros_like(self.weight[0]), self.n_features)
        self._scale = FrozenVector(jnp.ones_like(self.weight[0]), self.n_features)
        self.mode, self.parameter_names = validate_mode(mode), parameter_names
        self._inference_flag = InferenceFlag()

    @classmethod
    def from_quantizer(cls, rule: Quantizer, *, mode: Mode = "soft") -> Self:
        """Create a layer with the same logits as a quantizer.

        Args:
            rule: The quantizer to copy.
            mode: The default output mode of the layer.

        Returns:
            A layer whose `harden()` assigns the same bins as `rule`.

        Raises:
            ContractError: If `rule` is not a `Quantizer`, or `mode` is invalid.

        Examples:
            >>> import numpy as np
            >>> import scorequant_jax as sq
            >>> scores = np.random.default_rng(0).normal(size=(400, 3))
            >>> result = sq.fit_quantizer(sq.ScoreSample(scores), n_bins=6)
            >>> layer = sq.nn.SoftQuantizer.from_quantizer(result.quantizer)
            >>> layer.n_features, layer.n_bins
            (3, 6)
        """
        arrays = functional.extract_bins(rule)
        options = {"key": jax.random.key(0), "mode": mode, "parameter_names": rule.parameter_names}
        layer = eqx.filter_eval_shape(cls, rule.input_dim, rule.n_bins, **options)
        return eqx.tree_at(jax.tree.leaves, layer, list(arrays))

    @classmethod
    def from_data(
        cls,
        features: TableLike,
        n_bins: int,
        weights: VectorLike | None = None,
        *,
        key: PRNGKeyArray,
        criterion: Criterion | None = None,
        mode: Mode = "soft",
    ) -> Self:
        """Create a layer from a quantizer that is fitted to `features`.

        Args:
            features: `[N, d]` training features.
            n_bins: The number of bins.
            weights: `[N]` row weights. Defaults to 1. k-means uses their absolute values.
            key: The PRNG key of the fit.
            criterion: The criterion of the fit. Defaults to `NormalizedTrace()`, which is k-means.
            mode: The default output mode of the layer.

        Returns:
            A layer with the logits of the fitted quantizer.

        Raises:
            ContractError: If an argument is invalid.
            RefusalError: If `fit_quantizer` cannot fit `n_bins` bins for `criterion`.

        Examples:
            >>> import jax
            >>> import numpy as np
            >>> import scorequant_jax as sq
            >>> scores = np.random.default_rng(0).normal(size=(400, 3))
            >>> sq.nn.SoftQuantizer.from_data(scores, 6, key=jax.random.key(0)).weight.shape
            (6, 3)
        """
        criterion = validate_criterion(criterion, NormalizedTrace())
        sample = ScoreSample(features, weights)
        if criterion._family is Family.TRACE and sample.weights is not None:
            with use_precision(sample.weights.dtype):  # k-means takes no signed weights
                sample = sample._replace_arrays(sample.scores, abs(sample.weights), None)
        result = fit_quantizer(sample, n_bins=n_bins, criterion=criterion, key=key)
        return cls.from_quantizer(result.quantizer, mode=mode)

    @property
    def n_bins(self) -> int:
        """The number of bins."""
        return self.weight.shape[-2]

    @property
    def n_features(self) -> int:
        """The number of input features."""
        return self.weight.shape[-1]

    @property
    def origin(self) -> Float[Array, " d"]:
        """The offset that is subtracted from the features. Training does not change it."""
        return self._origin.get_value()

    @property
    def scale(self) -> Float[Array, " d"]:
        """The multiplier of each feature's `weight`. Training does not change it."""
        return self._scale.get_value()

    def __call__(
        self,
        features: TableLike,
        *,
        temperature: Float[ArrayLike, ""] = 1.0,
        key: PRNGKeyArray | None = None,
        mode: Mode | None = None,
    ) -> Float[Array, "... k"]:
        """Compute the bin responsibilities of one row or of a batch.

        Args:
            features: `[n_features]` or `[..., n_features]`.
            temperature: The divisor of the logits. The output approaches one-hot as it nears 0.
            key: The PRNG key of the Gumbel noise. Other modes and inference mode ignore it.
            mode: Overrides `self.mode`.

        Returns:
            `[..., n_bins]` responsibilities. A non-finite row yields NaN and contributes no
            gradient, so it can serve as padding of weight 0.

        Raises:
            ContractError: If `features` has the wrong shape, `temperature` is not positive, `mode`
                is invalid, or `mode="gumbel"` has no `key` outside inference mode.
        """
        mode = mode or self.mode
        return functional.assign_bins(
            self.weight,
            self.bias,
            self._select_features(features),
            origin=self.origin,
            scale=self.scale,
            temperature=temperature,
            mode="soft" if mode == "gumbel" and self._inference_flag.inference else mode,
            key=key,
        )

    def harden(
        self, criterion: Criterion | None = None, *, score_names: Sequence[str] | None = None
    ) -> Quantizer:
        """Convert the layer to a hard quantizer.

        Args:
            criterion: The criterion that the quantizer's reports use, and that its file stores.
            score_names: The names of the score columns, if the layer's input is not the scores.
                The quantizer is then routed, and `criterion` refers to these columns.

        Returns:
            The quantizer that assigns each row to the bin with the highest responsibility.

        Raises:
            ContractError: If `criterion` does not fit `score_names`.
            RefusalError: If training diverged and the parameters are not finite. A traced call
                sets the quantizer's `status` instead.
        """
        return functional.harden_bins(
            self.weight,
            self.bias,
            origin=self.origin,
            scale=self.scale,
            criterion=criterion,
            parameter_names=self.parameter_names,
            score_names=score_names,
        )

    def revive(
        self,
        features: TableLike,
        weights: VectorLike | None = None,
        *,
        min_share: float = 0.0,
        axis_name: Hashable | None = None,
    ) -> Self:
        """Reinitialize each dead bin by splitting the bin with the largest scatter.

        Args:
            features: `[..., n_features]`. Pass enough rows that a rare bin is not mistaken for a
                dead one.
            weights: One weight per row, of which the absolute value counts. Defaults to 1.
            min_share: A bin is dead if hard assignment gives it at most this weight fraction.
            axis_name: The `shard_map` or `vmap` axis over which the rows are distributed, if any.
                Every replica then gets the layer that the rows of all shards give.

        Returns:
            A copy of the layer with updated `weight` and `bias`.

        Raises:
            ContractError: If `features` or `weights` has the wrong shape.
        """
        updated = functional.revive_bins(
            self.weight,
            self.bias,
            self._select_features(features),
            weights,
            origin=self.origin,
            scale=self.scale,
            min_share=min_share,
            axis_name=axis_name,
        )
        return eqx.tree_at(lambda layer: (layer.weight, layer.bias), self, updated)

    def _select_features(self, features: TableLike) -> Any:
        return inputs.as_named_scores(features, self.parameter_names)[0]
