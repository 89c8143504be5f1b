"""The keys of stored programs. Each covers all that could change the program."""

import functools
import hashlib
import importlib.metadata
import io
import os
import pickle
import types
from pathlib import Path
from typing import Any

import jax
from jaxlib import xla_client

# Other backends ignore these, and JAX accepts them on an outermost `jit` only.
COMPILER_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # Moves fewer small kernels between cores.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
_PACKAGE = "scorequant_jax"
_LIBRARIES = "jax", "jaxlib", "equinox", "optax", "numpy"
# The settings that select where and whether programs are stored or logged, and not what they are.
_IGNORED_SETTINGS = "_cache", "_log_", "_logging_"


def compute_call_key(call: Any, device: Any) -> str | None:
    """Return a key that needs no tracing, or None if `call` refers to any code of the user."""
    stream = io.BytesIO()
    pickler = _LibraryPickler(stream)
    pickler.fast = True  # without a memo, the bytes do not depend on the identities of objects
    try:
        pickler.dump(call)
    except Exception:  # a user's object can raise anything from its pickling methods
        return None
    return _compute_key(device, _SOURCE_DIGEST, stream.getvalue())


def compute_module_key(
    lowered: jax.stages.Lowered, call_key: str | None, device: Any
) -> str | None:
    """Return the key of a lowered module, or None if no key would determine its program."""
    text = lowered.as_text()
    has_hidden_constants = "jax.const" in text  # JAX keeps large constants out of the text
    if "callback" in text or (has_hidden_constants and not call_key):
        return None
    if _compute_source_digest() != _SOURCE_DIGEST:  # lazy imports may have mixed two versions
        return None
    types = jax.tree.leaves((lowered.args_info, lowered.out_info))
    return _compute_key(device, text, types, COMPILER_OPTIONS, has_hidden_constants and call_key)


def is_library_module(name: str | None) -> bool:
    """Return whether the module `name` is code that every key covers."""
    return str(name).partition(".")[0] in (_PACKAGE, "builtins", *_LIBRARIES)


class _LibraryPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        is_code = isinstance(obj, type | types.FunctionType | types.BuiltinFunctionType)
        if is_code and not is_library_module(obj.__module__):
            raise pickle.PicklingError(f"{obj!r} is user code")
        return NotImplemented


def _compute_key(device: Any, *parts: Any) -> str:
    settings = {
        name: value
        for name, value in sorted(jax.config.values.items())
        if not any(word in name for word in _IGNORED_SETTINGS)
    }
    environment = _describe_platform(device), os.environ.get("XLA_FLAGS"), settings
    return hashlib.sha256(repr((environment, parts)).encode()).hexdigest()


@functools.cache
def _describe_platform(device: Any) -> tuple[Any, ...]:
    """Return the versions and the hardware. A CPU's topology lists its instruction sets."""
    topology = xla_client.get_topology_for_devices([device]).fingerprint()
    hardware = device.id, device.device_kind, topology, os.process_cpu_count()
    return *map(importlib.metadata.version, _LIBRARIES), device.client.platform_version, *hardware


def _compute_source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


_SOURCE_DIGEST = _compute_source_digest()
