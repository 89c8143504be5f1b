"""The `report` command."""

import dataclasses
from pathlib import Path

from scorequant_jax._base.errors import ContractError
from scorequant_jax.cli.output import format_json
from scorequant_jax.cli.readers.samples import SampleReader
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.sources.files.errors import prefix_errors
from scorequant_jax.sources.files.tables import TableFiles


def run_report(
    quantizer_path: Path,
    tables: list[Path],
    *,
    as_json: bool,
    stream: bool | None,
    columns: list[str] | None,
    weights: str | None,
) -> str:
    """Return the formatted information report of a saved quantizer on `tables`."""
    quantizer = Quantizer.load(quantizer_path)
    names, routing = quantizer.parameter_names, ()
    if quantizer.routed:
        names, routing = quantizer.score_names, names
        if routing is None:
            raise ContractError(
                f"{quantizer_path} bins on unnamed routing scores, which cannot be matched to a "
                "table's columns. Fit it on named columns, or compute the report in Python"
            )
    table = TableFiles(tables)
    with prefix_errors(table):
        reader = SampleReader.match_names(table, names, columns, weights, routing)
        source = reader.read_source(stream)
        report = source._evaluate(quantizer, source._draw_sample(1))
    report = dataclasses.replace(report, parameter_names=report.parameter_names or reader.columns)
    sizes = {"n_rows": reader.n_rows, "n_bins": quantizer.n_bins}
    if as_json:
        return format_json(sizes | report.to_dict())
    return f"{reader.n_rows:,} rows in {quantizer.n_bins} bins\n\n{report}"
