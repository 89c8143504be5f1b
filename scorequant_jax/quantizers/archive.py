"""The zip container of quantizers and search results. `scorequant` 0.4 uses it too."""

import contextlib
import io
import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from scorequant_jax._base.columns import validate_integer
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.files import check_writable, write_atomically

MAX_BYTES = 256 * 2**20  # the largest quantizer (8,192 bins, 512 columns) takes 72 MiB
_MAX_MANIFEST_BYTES = 4 * 2**20  # bounds the cost of parsing untrusted JSON
_MANIFEST = "manifest.json"

# The exceptions that zipfile and its codecs raise on corrupt input.
_DECODE_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError


def write_archive(path: Path, manifest: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Write `manifest` and `arrays` to `path` atomically. Equal content gives identical bytes."""
    check_writable(path, "the quantizer file")
    text = json.dumps(manifest | {"arrays": list(arrays)}, indent=2, allow_nan=False)
    if len(text) > _MAX_MANIFEST_BYTES:
        raise ContractError(f"the names and metadata exceed {_MAX_MANIFEST_BYTES >> 20} MiB")
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), text)
        for name, array in arrays.items():
            is_large = array.nbytes > zipfile.ZIP64_LIMIT // 2
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=is_large) as member:
                np.save(member, array, allow_pickle=False)


@contextlib.contextmanager
def explain_load_errors(description: str) -> Iterator[None]:
    """Raise any error about an archive's content as a `ContractError` that names `description`."""
    try:
        yield
        return
    except KeyError as error:
        reason = f"its manifest has no valid entry for {error}"
    except ContractError as error:
        reason = str(error)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        reason = f"its content is inconsistent ({error})"
    raise ContractError(f"{description} cannot be loaded: {reason}") from None


class Archive:
    """A file's parsed `manifest`, with its arrays read on demand."""

    def __init__(self, path: Path, max_bytes: int | None = None):
        self._max_bytes = max_bytes = max_bytes or MAX_BYTES
        if path.stat().st_size > max_bytes:
            raise ContractError(f"its size exceeds the limit of {max_bytes >> 20} MiB")
        if not path.is_file():
            raise ContractError("it is not a regular file")
        content = io.BytesIO(path.read_bytes())
        try:
            self._zip = zipfile.ZipFile(content)
        except _DECODE_ERRORS as error:
            raise ContractError(f"it is truncated or not a zip archive ({error})") from None
        if sum(member.file_size for member in self._zip.infolist()) > max_bytes:
            raise ContractError(f"its uncompressed size exceeds the limit of {max_bytes >> 20} MiB")
        try:
            manifest = json.loads(self._read_member(_MANIFEST, _MAX_MANIFEST_BYTES))
            self.manifest: dict[str, Any] = {**manifest}
        except json.JSONDecodeError, UnicodeError, RecursionError, TypeError:
            raise ContractError("its manifest is not a JSON object") from None

    def check_format(self, name: str, max_version: int) -> None:
        """Raise unless the manifest has the format `name`, in a version up to `max_version`."""
        if self.manifest.get("format") != name:
            raise ContractError(f"its manifest does not have format={name!r}")
        version = validate_integer("format_version", self.manifest["format_version"], 1)
        if version > max_version:
            raise ContractError(
                f"it has format_version={version}, but this release reads up to {max_version}. "
                "Upgrade scorequant-jax"
            )

    def read_array(self, name: str) -> np.ndarray:
        """Read `name`.npy, which must be a finite float32 or float64 array."""
        stream = io.BytesIO(content := self._read_member(f"{name}.npy", self._max_bytes))
        try:
            np.lib.format.read_magic(stream)
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        except ValueError:
            raise ContractError(f"{name!r} is not a .npy array") from None
        if dtype.kind != "f" or dtype.itemsize not in (4, 8):
            raise ContractError(f"{name!r} has dtype {dtype}; expected float32 or float64")
        if math.prod(shape) * dtype.itemsize != len(content) - stream.tell():
            raise ContractError(f"the size of {name!r} does not match its header's shape={shape}")
        array = np.load(io.BytesIO(content)).astype(dtype.newbyteorder("="))
        if not np.isfinite(array).all():
            raise ContractError(f"{name!r} contains a value that is not finite")
        return array

    def _read_member(self, name: str, max_bytes: int) -> bytes:
        if name not in self._zip.namelist():
            raise ContractError(f"{name} is missing")
        member = self._zip.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ContractError(f"{name} must use the zip method STORED or DEFLATED")
        if member.file_size > max_bytes:
            raise ContractError(f"{name} exceeds the limit of {max_bytes >> 20} MiB")
        try:
            with self._zip.open(name) as stream:
                return stream.read(max_bytes + 1)
        except _DECODE_ERRORS as error:
            raise ContractError(f"{name} is corrupt ({error})") from None
