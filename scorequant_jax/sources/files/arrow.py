"""Parquet and Feather files, which pyarrow reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import ipc, parquet

from scorequant_jax._base.columns import validate_names
from scorequant_jax.sources.files.errors import explain_read_errors
from scorequant_jax.sources.files.parts import Chunk, Part, get_chunk_rows

_BUFFER_BYTES = 2**20  # buffered reads avoid holding a whole row group in memory


def open_parquet(path: Path) -> Part:
    """Read the metadata of a Parquet file."""

    def read_batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
        with (
            explain_read_errors("Parquet"),
            parquet.ParquetFile(path, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file,
        ):
            yield from file.iter_batches(get_chunk_rows(len(columns)), columns=columns)

    with explain_read_errors("Parquet"), parquet.ParquetFile(path) as file:
        return _create_part(file.schema_arrow, file.metadata.num_rows, read_batches)


def open_feather(path: Path) -> Part:
    """Read the metadata of a Feather file, which is Arrow's IPC file format."""
    from pyarrow import dataset  # slow to import

    with explain_read_errors("Feather (version 2)"):
        content = dataset.dataset(path, format="ipc")
        schema, n_rows = content.schema, content.count_rows()

    def read_batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
        options = ipc.IpcReadOptions(included_fields=[schema.get_field_index(x) for x in columns])
        with explain_read_errors("Feather (version 2)"), pa.memory_map(str(path)) as source:
            file, length = ipc.open_file(source, options=options), get_chunk_rows(len(columns))
            for batch in map(file.get_batch, range(file.num_record_batches)):
                batch.validate(full=True)  # the format has no checksum
                yield from (batch.slice(start, length) for start in range(0, len(batch), length))

    return _create_part(schema, n_rows, read_batches)


def _create_part(
    schema: pa.Schema, n_rows: int, read_batches: Callable[[list[str]], Iterable[pa.RecordBatch]]
) -> Part:
    """Describe a file, in which a named index of pandas counts as an auxiliary column."""
    levels = (schema.pandas_metadata or {}).get("index_columns", [])
    stored = [name for name in schema.names if not name.startswith("__index_level_")]
    ranges = {  # a RangeIndex is stored only as metadata
        str(level["name"]): level
        for level in levels
        if isinstance(level, dict) and level["name"] is not None
        if str(level["name"]) not in stored
    }

    def read(columns: Sequence[str] | None) -> Iterator[Chunk]:
        columns, first_row = columns or [*stored, *ranges], 0
        validate_names(name for name in stored if name in columns)
        for batch in read_batches([name for name in columns if name not in ranges] or stored):
            # The pandas metadata would restore extension dtypes, which lack some NumPy operations.
            frame = batch.to_pandas(ignore_metadata=True, split_blocks=True)
            for name in ranges.keys() & columns:
                rows = first_row + np.arange(len(frame))
                frame[name] = ranges[name]["start"] + ranges[name]["step"] * rows
            yield Chunk.from_frame(frame, first_row)
            first_row += len(frame)

    auxiliary = [*(name for name in stored if name in levels), *ranges]
    nested = [field.name for field in schema if pa.types.is_nested(field.type)]
    return Part([*stored, *ranges], n_rows, read, auxiliary, nested)
