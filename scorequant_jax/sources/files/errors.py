"""Errors that name the file at fault. Operating system errors, like a missing file, propagate."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from scorequant_jax._base.errors import ContractError, ScoreQuantError

MAX_LOADED_BYTES = 8 * 2**30  # of content that is held in memory at once


@contextlib.contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prefix `location` to any `ScoreQuantError` in the block that does not name a file yet."""
    try:
        yield
    except ScoreQuantError as error:
        if not error._names_file:
            error.args, error._names_file = (f"{location}: {error}",), True
        raise


@contextlib.contextmanager
def explain_read_errors(format_name: str) -> Iterator[None]:
    """Raise a library's failure in the block as a `ContractError` about a corrupt file."""
    try:
        yield
    except ScoreQuantError, MemoryError:
        raise
    except Exception as error:  # each codec has its own exceptions
        if getattr(error, "errno", None):  # pyarrow reports corrupt pages as OSError without errno
            raise
        detail = " ".join(str(error).split())[:200]
        raise ContractError(f"not a valid {format_name} file ({detail})") from None


def create_format_error(format_name: str) -> ContractError:
    """Return the error for a file in a format that has no reader."""
    return ContractError(
        f"{format_name} is not supported. The formats are CSV, Parquet, Feather, ROOT, .npy and "
        ".npz, and the extension selects one"
    )


def check_regular_file(path: Path) -> None:
    """Raise unless `path` is a regular file. A pipe could not be read twice."""
    path.stat()
    if not path.is_file():
        raise ContractError("not a regular file")


def check_loaded_size(n_bytes: int) -> None:
    """Raise if content of `n_bytes` is too large to load."""
    if n_bytes > MAX_LOADED_BYTES:
        raise ContractError(
            f"loading needs {n_bytes:,} bytes or more; the limit is {MAX_LOADED_BYTES >> 30} GiB"
        )
