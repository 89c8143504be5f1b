"""A JSON file of completed trials, from which an interrupted search resumes."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from scorequant_jax._base.checkpoint import CheckpointFile
from scorequant_jax._base.typing import JsonDict, PathLike

_FORMAT, _VERSION = "scorequant-jax checkpoint", 1
_MAX_BYTES = 2**28  # A larger file is rejected unread, to bound the memory of parsing.

type TrialRecords = list[JsonDict]


class SearchCheckpoint:
    """A cache of trial results, persisted to `path` unless it is None.

    `job` holds the data and settings of the search. A file with another fingerprint is rejected.
    """

    def __init__(self, path: PathLike | None, job: Any):
        self._file = None if path is None else CheckpointFile(path, job)
        self._trials = _read_trials(self._file) if self._file and self._file.n_bytes else {}

    def get_or_compute(self, key: Any, compute: Callable[[], TrialRecords]) -> TrialRecords:
        """Return the records of trial `key`. On a cache miss, call `compute` and save them."""
        json_key = json.dumps(key)
        if json_key not in self._trials:
            self._trials[json_key] = compute()
            if self._file is not None:
                content = {"format": _FORMAT, "version": _VERSION, "job": self._file.fingerprint}
                content |= {"trials": self._trials, "checksum": _compute_checksum(self._trials)}
                self._file.write(lambda stream: stream.write(json.dumps(content).encode()))
        return self._trials[json_key]


def _read_trials(file: CheckpointFile) -> dict[str, TrialRecords]:
    try:
        content = json.loads(file.path.read_bytes()) if file.n_bytes <= _MAX_BYTES else None
    except ValueError, RecursionError:
        content = None
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise file.create_error()
    if content.get("version") != _VERSION:
        raise file.create_error(f"is from a newer release; this one reads version {_VERSION}")
    if content.get("checksum") != _compute_checksum(content.get("trials")):
        raise file.create_error("is corrupt: its checksum does not match its trials")
    file.check_job(content.get("job"))
    return content["trials"]


def _compute_checksum(trials: Any) -> str:
    return hashlib.sha256(json.dumps(trials, sort_keys=True).encode()).hexdigest()
