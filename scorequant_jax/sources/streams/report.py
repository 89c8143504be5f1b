"""The exact report on a stream, from the sums of its batches."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from scorequant_jax._base import inputs
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.status import StatusRecord
from scorequant_jax._base.tracing import convert_like_input, use_precision
from scorequant_jax._kernels.blocks import NO_INDEX
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.layout import Sharded
from scorequant_jax._kernels.padding import get_bin_capacity
from scorequant_jax._kernels.table import Table, pad_array
from scorequant_jax._kernels.threads import map_while_reading
from scorequant_jax._stats.information import TableSums, sum_table
from scorequant_jax._stats.whitening import Whitening
from scorequant_jax.criteria.base import Criterion, whiten_for_criterion
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.reports import build
from scorequant_jax.reports.information import InformationReport
from scorequant_jax.reports.uncertainty import sum_influences
from scorequant_jax.sources.samples import ScoreSample

type _Totals = tuple[TableSums, Whitening, Criterion]


def build_stream_report(
    iter_batches: Callable[[], Iterable[ScoreSample]],
    coreset: ScoreSample,
    quantizer: Quantizer,
    training_report: InformationReport | None,
) -> InformationReport:
    """Report on all rows in two passes. `coreset` only sets the coordinates of the sums."""
    scores, _, context = coreset._align_columns(quantizer)

    def sum_batches(kernel: Callable[..., Any], *args: Any) -> tuple[Any, int]:
        def sum_batch(batch: ScoreSample) -> tuple[Any, int]:
            batch_scores, routing, _ = batch._align_columns(quantizer)
            with use_precision(scores.dtype):
                batch_scores = inputs.as_floats(batch_scores, "scores", scores.dtype)
                table = Table.from_arrays(
                    batch_scores, inputs.as_weights(batch.weights, batch_scores)
                )
                labels = pad_array(quantizer._predict_labels(routing), table.layout)
                return jax.device_get(kernel(table, labels, *args)), len(routing)

        total, n_rows, sums = None, 0, None
        for sums, n_batch_rows in map_while_reading(sum_batch, iter_batches()):
            n_rows += n_batch_rows
            term = jax.tree.map(lambda leaf: leaf.astype(np.float64), sums)
            total = term if total is None else jax.tree.map(np.add, total, term)
        return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), total, sums), n_rows

    criterion, n_bins = context.criterion._as_kernel_argument(scores.shape[1]), quantizer.n_bins
    with use_precision(scores.dtype):
        whitening, status = whiten_for_criterion(
            Table.from_arrays(scores, coreset.weights), criterion
        )
        status.raise_if_failed(context.names)
        (sums, signed), n_rows = sum_batches(_sum_moments, whitening, get_bin_capacity(n_bins))
        totals = sums, dataclasses.replace(whitening, signed=signed), criterion
        influences, n_second = sum_batches(_sum_influences, totals)
        if n_second != n_rows:
            raise ContractError(f"the stream gave {n_rows} rows in one pass, then {n_second}.")
        output = _compute_metrics(totals, influences, status)
        metrics, status = convert_like_input(output, like=scores)
        metrics = build.truncate_bins(metrics, n_bins)
    return build.build_report(metrics, status, context._replace(training_report=training_report))


@jit_kernel(static_argnames="n_bins")
def _sum_moments(table: Table, labels: Sharded[Array], whitening: Whitening, n_bins: int) -> Any:
    sums = sum_table(table, whitening, partial(table.read, labels.value), n_bins)
    return sums, table.find_negative_weight() != NO_INDEX


@jit_kernel()
def _sum_influences(table: Table, labels: Sharded[Array], totals: _Totals) -> Array:
    sums, whitening, criterion = totals
    information = sums.compute_information(whitening, criterion.mc_uncertainty)
    return sum_influences(table, labels.value, sums, information, criterion)


@jit_kernel()
def _compute_metrics(totals: _Totals, influences: Array, status: StatusRecord) -> Any:
    sums, whitening, criterion = totals
    information = sums.compute_information(whitening, criterion.mc_uncertainty)
    return build.compute_metrics(
        build.BinStatistics(sums, information, influences), criterion, status
    )
