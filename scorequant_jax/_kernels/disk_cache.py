"""A private, size-bounded directory of checksummed entries. Every failure counts as a miss."""

import contextlib
import hashlib
import os
import stat
from pathlib import Path
from typing import Any

import jax
import platformdirs

from scorequant_jax._base.files import write_atomically

MAX_BYTES = 2**29  # the 512 MiB limit that the manual states
_SUFFIX = ".program"


def get_cache_root() -> Path | None:
    """Return the directory that JAX's settings select, or None if they disable the cache."""
    config: Any = jax.config
    directory = config.jax_compilation_cache_dir or platformdirs.user_cache_dir("scorequant-jax")
    is_local = "://" not in str(directory)
    return Path(directory) if config.jax_enable_compilation_cache and is_local else None


def read_entry(key: str) -> bytes | None:
    """Return the content of `key`, if it is intact and only this user could have written it."""
    with contextlib.suppress(OSError):
        path = _get_directory() / (key + _SUFFIX)
        with path.open("rb") as file:
            check_private(os.fstat(file.fileno()))
            checksum, content = file.read(hashlib.sha256().digest_size), file.read()
        if checksum == _compute_checksum(key, content):
            with contextlib.suppress(OSError):
                os.utime(path)  # eviction removes the least recently used entries
            return content
    return None


def write_entry(key: str, content: bytes) -> None:
    """Store `content` under `key`, and evict entries down to `MAX_BYTES`."""
    with contextlib.suppress(OSError):
        directory = _get_directory(create=True)
        (path := directory / (key + _SUFFIX)).unlink(missing_ok=True)  # its mode must not be kept
        with write_atomically(path) as temporary_path:
            temporary_path.touch(0o600)
            temporary_path.write_bytes(_compute_checksum(key, content) + content)
        entries = [(path.stat(), path) for path in directory.glob(f"*{_SUFFIX}")]
        n_bytes = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            if (n_bytes := n_bytes + status.st_size) > MAX_BYTES:
                path.unlink(missing_ok=True)


def _get_directory(create: bool = False) -> Path:
    if (root := get_cache_root()) is None:
        raise FileNotFoundError("the cache is disabled")
    directory = root / "programs"
    if create:
        root.mkdir(0o700, parents=True, exist_ok=True)
        directory.mkdir(0o700, exist_ok=True)
    check_private(directory.stat())
    return directory


def check_private(status: os.stat_result) -> None:
    """Raise unless only this user can write to the file. Entries hold executable code."""
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if os.name == "posix" and (is_shared or status.st_uid != os.geteuid()):
        raise PermissionError("another user can write to the cache")


def _compute_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
