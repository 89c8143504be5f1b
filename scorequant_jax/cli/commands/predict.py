"""The `predict` command."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from scorequant_jax._base.errors import ContractError
from scorequant_jax._kernels.threads import map_while_reading
from scorequant_jax.cli.output import (
    check_label_path,
    check_outputs,
    expand_labels,
    format_json,
    format_labels,
    write_labels,
)
from scorequant_jax.cli.readers.samples import SampleReader
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.sources.files.errors import prefix_errors
from scorequant_jax.sources.files.tables import TableFiles
from scorequant_jax.sources.samples import ScoreSample


def run_predict(
    quantizer_path: Path,
    tables: list[Path],
    *,
    out: Path | None,
    as_json: bool,
    columns: list[str] | None,
    weights: str | None,
) -> str | Iterator[str]:
    """Return the formatted labels of `tables`, or write them to `out` and return a summary."""
    table = TableFiles(tables)
    check_outputs({"--out": out}, [quantizer_path, *table.paths])
    check_label_path(out)
    table.check_row_order()
    quantizer = Quantizer.load(quantizer_path)
    with prefix_errors(table):
        names = quantizer.parameter_names
        reader = SampleReader.match_names(table, names, columns, weights, check_weights=False)
        if (n_columns := len(reader.columns)) != quantizer.input_dim:
            raise ContractError(
                f"got {n_columns} score columns, but the quantizer expects {quantizer.input_dim}. "
                "Select the columns with --columns"
            )
        labels = _predict_rows(quantizer, reader)
    sizes = {"n_rows": len(labels), "n_bins": quantizer.n_bins}
    if out is not None:
        write_labels(out, labels)
        return format_json(sizes) if as_json else f"Wrote {len(labels):,} labels to {out}"
    return format_json(sizes | {"labels": labels.tolist()}) if as_json else format_labels(labels)


def _predict_rows(quantizer: Quantizer, reader: SampleReader) -> np.ndarray:
    """Return every row's label, in a memory-mapped file, because they may exceed the memory."""

    def predict_chunk(item: tuple[ScoreSample | None, np.ndarray]) -> np.ndarray:
        sample, row_mask = item
        labels = () if sample is None else quantizer._predict_labels(sample.scores)
        return expand_labels(np.asarray(labels, np.int32), row_mask)

    with tempfile.TemporaryFile() as file:
        for labels in map_while_reading(predict_chunk, reader.iter_samples(skip_unscored=True)):
            file.write(labels.data)
        file.flush()
        return np.memmap(file, np.int32, "r")
