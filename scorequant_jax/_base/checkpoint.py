"""The file handling that the checkpoints of fits and of searches share."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from scorequant_jax._base.errors import ContractError, ScoreQuantWarning
from scorequant_jax._base.files import check_writable, write_atomically
from scorequant_jax._base.fingerprint import compute_fingerprint
from scorequant_jax._base.typing import PathLike


class CheckpointFile:
    """A writable `path`, and the fingerprint of the `job`: the data and settings of its run."""

    def __init__(self, path: PathLike, job: Any):
        self.path = Path(path)
        check_writable(self.path, "the checkpoint")
        self.fingerprint = compute_fingerprint(job)
        self.n_bytes = self.path.stat().st_size if self.path.exists() else 0
        self._has_warned = False

    def write(self, write_content: Callable[[BinaryIO], object]) -> None:
        """Replace the file atomically. A failure only warns, so that the run is not lost."""
        try:
            with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as stream:
                write_content(stream)
        except OSError as error:
            self._warn_once(f"cannot be written ({error}). The run continues without saving")

    def delete(self) -> None:
        """Delete the file, if it exists. A failure only warns."""
        try:
            self.path.unlink(missing_ok=True)
        except OSError as error:
            self._warn_once(f"cannot be deleted ({error})")

    def check_job(self, stored_fingerprint: Any) -> None:
        """Raise `ContractError` if the file belongs to another job."""
        if stored_fingerprint != self.fingerprint:
            raise self.create_error("was written for other data or settings")

    def create_error(self, reason: str = "is corrupt or is not a checkpoint") -> ContractError:
        """Return the error for a file that must be neither resumed nor overwritten."""
        return ContractError(f"checkpoint={self.path} {reason}. Pass another path or delete it.")

    def _warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"checkpoint={self.path} {reason}.", ScoreQuantWarning, stacklevel=3)
