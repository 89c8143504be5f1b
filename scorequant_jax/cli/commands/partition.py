"""The `partition` command."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

import scorequant_jax as sq
from scorequant_jax.cli.fit_options import resolve_fit_options
from scorequant_jax.cli.jax_settings import shard_if_large
from scorequant_jax.cli.output import (
    check_label_path,
    check_outputs,
    expand_labels,
    format_json,
    save_figure,
    write_labels,
)
from scorequant_jax.cli.readers.samples import SampleReader
from scorequant_jax.sources.files.errors import prefix_errors
from scorequant_jax.sources.files.tables import TableFiles
from scorequant_jax.tasks.bounds import BoundProblem, add_ceiling


def run_partition(
    tables: list[Path],
    *,
    bins: int,
    out: Path | None,
    plot: Path | None,
    as_json: bool,
    columns: list[str] | None,
    weights: str | None,
    solver: str | None,
    **fit_options: Any,
) -> str:
    """Partition `tables`, write `out` and `plot` if set, and return the formatted report."""
    table = TableFiles(tables)
    check_outputs({"--out": out, "--plot": plot}, table.paths)
    check_label_path(out)
    if out is not None:
        table.check_row_order()
    reader = SampleReader(table, columns, weights)
    (sample, row_mask), names = reader.load_sample(), reader.columns
    criterion, config = resolve_fit_options(
        sample, names, solver=solver or "exchange", **fit_options
    )
    with prefix_errors(table):
        sharded = shard_if_large(sample)
        result = sq.optimize_partition(
            sharded.scores, n_bins=bins, weights=sharded.weights, criterion=criterion, config=config
        )
    report = add_ceiling(result.train_report, BoundProblem.from_sample(sample, criterion))
    report = dataclasses.replace(report, parameter_names=names)
    n_rows = len(sample.scores)
    labels = np.asarray(result.labels)[:n_rows]
    if out is not None:
        write_labels(out, expand_labels(labels, row_mask))
    if plot is not None:
        with save_figure(plot, 10, 8) as figure:
            unpadded = dataclasses.replace(result, labels=labels, train_report=report)
            sq.plotting.plot_summary(unpadded, sample.scores, sample.weights, figure=figure)

    if as_json:
        fields = {"n_rows": n_rows, "n_bins": bins, "exchange_stable": result.exchange_stable}
        return format_json(fields | {"converged": result.converged} | report.to_dict())
    stability = "exchange-stable" if result.exchange_stable else "not exchange-stable"
    notes = [f"Note: {note}." for note in result._list_notes()]
    return "\n\n".join([f"{n_rows:,} rows in {bins} bins, {stability}", *notes, str(report)])
