"""The same events, scored at several values of the parameters."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import Names
from scorequant_jax._base.errors import ArgumentError, ContractError, RefusalError
from scorequant_jax._base.tracing import is_traced
from scorequant_jax._base.typing import TableLike
from scorequant_jax.providers.base import ScoreProvider
from scorequant_jax.sources.samples import ScoreSample, Source


class MultiReferenceSample(Source):
    """Events with scores and weights at several *reference points* of the parameters.

    A score is local, so bins for one point can be poor at another. With this source,
    `fit_quantizer` maximizes the lowest retention, and returns a `MultiReferenceResult`.

    Args:
        references: A `ScoreSample` for each point, with the same events in the same order and the
            same columns.
        routing_scores: `[N, m]` or `[N]` features that the quantizer takes. Defaults to the
            scores of all references, side by side.

    Raises:
        ContractError: If there is no reference, the references differ in shape or column names, or
            one has `routing_scores` of its own.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> x = np.random.default_rng(0).uniform(-0.9, 0.9, 2000)  # with the weight 1 + c x
        >>> references = [sq.ScoreSample(x / (1 + c * x), 1 + c * x) for c in (-1, 0, 1)]
        >>> source = sq.MultiReferenceSample(references, routing_scores=x)
        >>> result = sq.fit_quantizer(source, n_bins=6)
        >>> bool(result.retentions.min() > 0.9)
        True
    """

    references: tuple[ScoreSample, ...]
    routing_scores: Float[Array, "n m"]
    routing_names: Names = eqx.field(static=True)

    def __init__(self, references: Sequence[ScoreSample], routing_scores: TableLike | None = None):
        is_valid = isinstance(references, Sequence) and len(references)
        if not (is_valid and all(isinstance(sample, ScoreSample) for sample in references)):
            raise ArgumentError("references must be a list of at least one ScoreSample.")
        self.references, first = tuple(references), references[0]
        for index, sample in enumerate(references):
            layout = sample.scores.shape, sample.parameter_names
            if layout != (expected := (first.scores.shape, first.parameter_names)):
                raise ContractError(
                    f"references[{index}] must have the shape and the column names of "
                    f"references[0], {expected}; got {layout}."
                )
            if sample.routing_scores is not None:
                raise ContractError(
                    f"references[{index}] has routing_scores. Pass them to MultiReferenceSample."
                )
        if routing_scores is None:
            routing_scores = (jnp if is_traced() else np).hstack([x.scores for x in references])
        routing = inputs.as_routing_matrix(routing_scores, first.scores)
        self.routing_scores, self.routing_names = routing

    def _to_sample(self, provider: ScoreProvider | None) -> ScoreSample:
        raise RefusalError(
            "a MultiReferenceSample can only be the source of fit_quantizer, or its validation if "
            "the source is one too. Pass one of its references."
        )
