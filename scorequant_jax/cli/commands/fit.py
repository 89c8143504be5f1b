"""The `fit` command."""

import dataclasses
from pathlib import Path
from typing import Any

import scorequant_jax as sq
from scorequant_jax._base.inputs import validate_n_bins
from scorequant_jax._base.serialization import to_builtin
from scorequant_jax.cli.fit_options import resolve_fit_options
from scorequant_jax.cli.jax_settings import shard_if_large
from scorequant_jax.cli.output import check_outputs, format_json, save_figure
from scorequant_jax.cli.readers.samples import SampleReader
from scorequant_jax.sources.files.csv_reader import CODECS
from scorequant_jax.sources.files.errors import prefix_errors
from scorequant_jax.sources.files.tables import READERS, TableFiles
from scorequant_jax.tasks.bounds import BoundProblem, add_ceiling


def run_fit(
    tables: list[Path],
    *,
    bins: int,
    out: Path,
    validation: list[Path] | None,
    stream: bool | None,
    plot: Path | None,
    as_json: bool,
    columns: list[str] | None,
    weights: str | None,
    routing: list[str] | None,
    min_weight: float,
    min_effective_count: float,
    **fit_options: Any,
) -> str:
    """Fit a quantizer to `tables`, save it to `out`, and return the formatted report."""
    table, held_out_table = TableFiles(tables), TableFiles(validation) if validation else None
    check_outputs({"--out": out, "--plot": plot}, TableFiles(tables + (validation or [])).paths)
    if out.suffix.lower() in {".csv", ".tsv", *READERS, *CODECS} - {".zip"}:
        raise sq.ContractError(f"--out {out} has a table suffix, but fit writes a quantizer (.sqz)")
    minima: dict[str, Any] = {"min_weight": min_weight, "min_effective_count": min_effective_count}
    constraints = sq.BinConstraints(**minima) if any(minima.values()) else None
    if constraints or fit_options["mc_uncertainty"]:
        if stream:
            raise sq.ContractError("--mc-uncertainty and the minima need all rows. Omit --stream")
        stream = False
    reader = SampleReader(table, columns, weights, routing or ())
    with prefix_errors(table):
        source = reader.read_source(stream)
        sample, names = source._draw_sample(validate_n_bins(bins)), reader.columns
        if isinstance(source, sq.ScoreStream):
            reader.check_coreset(sample)
    criterion, config = resolve_fit_options(sample, names, constraints=constraints, **fit_options)
    held_out = None
    if held_out_table:
        selection = (names, None) if sample.parameter_names else (None, columns)
        routing_names = sample.routing_names or routing or ()
        held_out = SampleReader.match_names(
            held_out_table, *selection, weights, routing_names, check_weights=not columns
        ).read_source(None if stream is False else stream)
    if isinstance(source, sq.ScoreStream):
        source, bound_problem = source._reuse_coreset(sample), None
    else:
        source, bound_problem = shard_if_large(sample), BoundProblem.from_sample(sample, criterion)
    with prefix_errors(table):
        kwargs = {"criterion": criterion, "config": config, "constraints": constraints}
        result = sq.fit_quantizer(source, n_bins=bins, validation=held_out, **kwargs)
    report = add_ceiling(result.train_report, bound_problem)
    report = dataclasses.replace(report, parameter_names=names)
    result.quantizer.save(out)
    if plot is not None:
        with save_figure(plot, 10, 8) as figure:
            rows = sample._get_routing_rows(result.quantizer)
            sq.plotting.plot_summary(result, rows, sample.weights, figure=figure)

    if as_json:
        fields = {"n_rows": reader.n_rows, "n_bins": bins}
        estimate = None if validation else result._estimator.automatic_estimate
        fields |= {"converged": result.converged, "estimated_retention": estimate}
        fields |= {"hardening_gap": to_builtin(result.hardening_gap)} | report.to_dict()
        return format_json(fields | {"validation": to_builtin(result.validation_report)})
    parts = [f"{reader.n_rows:,} rows in {bins} bins. Saved the quantizer to {out}"]
    parts += [f"{name.capitalize()}: {value}" for name, value in result._list_estimate()]
    parts += [f"Note: {note}." for note in result._list_notes()]
    parts += ["On the training rows", report]
    if result.validation_report is not None:
        parts += [f"Validation on {held_out_table}", result.validation_report]
    return "\n\n".join(map(str, parts))
