"""Solver checkpoints, from which an interrupted fit resumes."""

import time
import zipfile
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

import scorequant_jax
from scorequant_jax._base.checkpoint import CheckpointFile
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.tracing import is_traced
from scorequant_jax._base.typing import PathLike
from scorequant_jax._base.user_code import UserCodeModule
from scorequant_jax._kernels.layout import Layout

_FORMAT = "scorequant-jax fit checkpoint"
_MIN_INTERVAL_SECONDS = 2.0  # the min interval between writes, so that a short fit writes nothing
_MIN_INTERVAL_RATIO = 10  # of that interval to the last write's duration: at most 10% overhead


class SolverCheckpoint:
    """Stores each solver's best completed restart and the state of its current restart.

    If `path` is None, nothing is stored. The fit starts over if the user's code in `modules`
    computes something else than it did for the stored state.
    """

    def __init__(
        self, path: PathLike | None, job: Any, layout: Layout, modules: Iterable[UserCodeModule]
    ):
        self._file, self._arrays = None, {}
        if path is None:
            return
        if is_traced() or (layout.axes and jax.process_count() > 1):
            raise ContractError(
                "checkpoint requires an eager call on the devices of one process. "
                "Pass checkpoint=None under a JAX transformation or with multi-process sharding."
            )
        file = CheckpointFile(path, job)
        program = scorequant_jax.__version__, jax.__version__, layout.backend, layout.n_devices
        program += tuple(module._code_digest for module in modules)
        self._header = {"format": _FORMAT, "job": file.fingerprint, "program": repr(program)}
        self._file = file
        self._arrays = _read_arrays(file, self._header) if file.n_bytes else {}
        self._next_write = time.monotonic() + _MIN_INTERVAL_SECONDS

    @property
    def is_enabled(self) -> bool:
        """Whether there is a file to write."""
        return self._file is not None

    def load_state(self, solver: str, part: str, template: Callable[[], Any]) -> tuple[int, Any]:
        """Return the number of completed restarts, and the stored `part` or None.

        `part` is `"best"` or `"state"`. `template()` provides its structure and sharding.
        """
        n_done = int(self._arrays.get(f"{solver}.n_done", 0))
        if f"{solver}.{part}.0" not in self._arrays:
            return n_done, None
        leaves, structure = jax.tree.flatten(template())
        stored = [a for name, a in self._arrays.items() if name.startswith(f"{solver}.{part}.")]
        if [(a.shape, a.dtype) for a in stored] != [(a.shape, a.dtype) for a in leaves]:
            self._clear_solver(solver)  # another version of the solver wrote these arrays
            return 0, None
        # Copy the arrays, because the driver donates the state's buffers.
        pairs = zip(stored, leaves, strict=True)
        return n_done, structure.unflatten(jax.device_put(a.copy(), b.sharding) for a, b in pairs)

    def save_state_if_due(self, solver: str, state: Any) -> None:
        """Write the file with `state`, if the write interval has elapsed."""
        if self._file is None or (start := time.monotonic()) < self._next_write:
            return
        arrays: dict[str, Any] = self._header | self._arrays | _flatten(f"{solver}.state", state)
        self._file.write(lambda stream: np.savez(stream, **arrays))
        end = time.monotonic()
        self._next_write = end + max(_MIN_INTERVAL_SECONDS, _MIN_INTERVAL_RATIO * (end - start))

    def record_best(self, solver: str, n_done: int, best: Any) -> None:
        """Record the `best` solution of `n_done` restarts, to be stored by the next write."""
        if self._file is not None:
            self._clear_solver(solver)
            self._arrays |= {f"{solver}.n_done": n_done} | _flatten(f"{solver}.best", best)

    def discard(self) -> None:
        """Delete the file. Call this after the fit completes."""
        if self._file is not None:
            self._file.delete()

    def _clear_solver(self, solver: str) -> None:
        self._arrays = {k: v for k, v in self._arrays.items() if not k.startswith(f"{solver}.")}


def _flatten(prefix: str, tree: Any) -> dict[str, Any]:
    return {f"{prefix}.{index}": leaf for index, leaf in enumerate(jax.tree.leaves(tree))}


def _read_arrays(file: CheckpointFile, header: dict[str, str]) -> dict[str, Any]:
    """Return the stored arrays, or none if another program or device layout wrote them."""
    try:
        with file.path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as stored:
            stored_header = {name: str(stored[name]) for name in header}
            arrays = dict(stored) if stored_header == header else {}
    except KeyError, ValueError, EOFError, OSError, NotImplementedError, zipfile.BadZipFile:
        raise file.create_error() from None
    file.check_job(stored_header["job"])
    return arrays
