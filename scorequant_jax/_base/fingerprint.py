"""A digest of data and settings, which identifies the job that a checkpoint belongs to."""

import dataclasses
import functools
import hashlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_MAX_DEPTH = 12  # ends the recursion on reference cycles. Stored digests depend on this value.

NOT_IN_FINGERPRINT = {"in_fingerprint": False}
"""The metadata of a dataclass field that `compute_fingerprint` ignores."""


def compute_fingerprint(job: Any) -> str:
    """Return the SHA-256 hex digest of `job`. Equal jobs have equal digests in any process."""
    digest = hashlib.sha256()
    for token in _iterate_tokens(job):
        digest.update(token.data if isinstance(token, np.ndarray) else f"{token!r};".encode())
    return digest.hexdigest()


def _iterate_tokens(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the values that identify `value`, recursively, without process-specific addresses."""
    if value is None or isinstance(value, str | bytes | int | float):
        yield value
    elif hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        yield array.shape, array.dtype.str
        yield array.tolist() if array.dtype == object else np.ravel(array).view(np.uint8)
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__)
        for child in _get_children(value) if depth < _MAX_DEPTH else ():
            yield from _iterate_tokens(child, depth + 1)


def _get_children(value: Any) -> Any:
    """Return the items, fields or captured variables of `value`."""
    if isinstance(value, type | types.ModuleType):
        return ()
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.FunctionType):  # optimizers and schedules store settings in closures
        code, closure = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        referenced = [value.__globals__.get(name) for name in code.co_names]
        constants = [item for item in referenced if isinstance(item, str | int | float)]
        return *closure, *constants, value.__defaults__, code.co_consts, code.co_names, code.co_code
    if hasattr(value, "get_params"):
        return value.get_params(deep=False).items()
    if dataclasses.is_dataclass(value):
        fields = (f for f in dataclasses.fields(value) if f.metadata.get("in_fingerprint", True))
        return [getattr(value, field.name) for field in fields]
    return getattr(value, "__dict__", {}).items()
