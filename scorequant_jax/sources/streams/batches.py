"""Validation of a stream's chunks, and their regrouping into fixed-size batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from scorequant_jax._base import inputs
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.records import count_rows, is_records
from scorequant_jax.sources.samples import ScoreSample

_BATCH_ENTRIES = 2**22  # rows times columns; bounds a batch at 32 MiB in float64


def iter_batches(chunks: Iterable[Any], **metadata: Any) -> Iterator[ScoreSample]:
    """Yield NumPy batches of a fixed size, so results and cost do not depend on the chunk sizes.

    `metadata` is passed to `ScoreSample` for chunks that are arrays or DataFrames.
    """
    first, pending, n_pending, n_rows = None, [], 0, 0
    is_one_table = hasattr(chunks, "shape") or is_records(chunks)
    for index, chunk in enumerate([chunks] if is_one_table else chunks):
        if not isinstance(chunk, ScoreSample):
            if isinstance(chunk, tuple):
                raise ContractError(f"chunks[{index}] is a tuple. Pass weights in a ScoreSample.")
            if count_rows(chunk) == 0:
                continue
            chunk = ScoreSample(chunk, **metadata)
        first = first or _copy_rows(chunk, 0, 0)
        chunk = _match_columns(chunk, first, index)
        if (n_rows := n_rows + len(chunk.scores)) > inputs.MAX_ROWS:
            raise ContractError(f"the stream exceeds the maximum of {inputs.MAX_ROWS:,} rows.")
        size, start = _BATCH_ENTRIES >> (count_columns(chunk) - 1).bit_length(), 0
        while start < len(chunk.scores):
            pending.append(_copy_rows(chunk, start, start + size - n_pending))
            start, n_pending = start + size - n_pending, n_pending + len(pending[-1].scores)
            if n_pending == size:
                yield concatenate_samples(pending)
                pending, n_pending = [], 0
    if first is None:
        raise ContractError("the stream has no rows.")
    if pending:
        yield concatenate_samples(pending)


def concatenate_samples(samples: list[ScoreSample]) -> ScoreSample:
    """Concatenate the rows of samples that have the same schema."""
    if len(samples) == 1:
        return samples[0]
    scores = np.concatenate([sample.scores for sample in samples])
    weights = routing = None
    if any(sample.weights is not None for sample in samples):
        weights = np.concatenate([get_weights(sample) for sample in samples])
    if samples[0].routing_scores is not None:
        routing = np.concatenate([np.asarray(sample.routing_scores) for sample in samples])
    return samples[0]._replace_arrays(scores, weights, routing)


def count_columns(sample: ScoreSample) -> int:
    """Return the total column count of `scores` and `routing_scores`."""
    return sum(part.shape[1] for part in (sample.scores, sample.routing_scores) if part is not None)


def get_weights(sample: ScoreSample) -> Any:
    """Return `sample.weights`, or ones if it is None."""
    ones = np.broadcast_to(np.ones((), sample.scores.dtype), len(sample.scores))
    return ones if sample.weights is None else sample.weights


def _copy_rows(sample: ScoreSample, start: int, stop: int) -> ScoreSample:
    """Copy rows `start:stop`, because a reader may reuse its buffer for the next chunk."""
    sample = eqx.tree_at(lambda s: s.processes, sample, None, is_leaf=lambda node: node is None)
    return jax.tree.map(lambda array: np.array(array[start:stop]), sample)


def _match_columns(chunk: ScoreSample, first: ScoreSample, index: int) -> ScoreSample:
    """Return chunk number `index` with its columns in the order of `first`."""
    actual, expected = _format_schema(chunk), _format_schema(first)
    if actual != expected:
        raise ContractError(f"chunks[{index}] has {actual}; the first chunk has {expected}.")
    scores = inputs.select_columns(chunk.scores, chunk.parameter_names, first.parameter_names)
    routing = inputs.select_columns(chunk.routing_scores, chunk.routing_names, first.routing_names)
    return first._replace_arrays(scores, chunk.weights, routing)


def _format_schema(sample: ScoreSample) -> str:
    def format_columns(matrix: Any, names: Any) -> str:
        return f"columns {sorted(names or range(matrix.shape[1]))}"

    schema = format_columns(sample.scores, sample.parameter_names)
    if sample.routing_scores is not None:
        schema += f", routed by {format_columns(sample.routing_scores, sample.routing_names)}"
    return schema
