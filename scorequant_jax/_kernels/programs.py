"""The compiled program of an eager call, which is loaded from disk if possible.

The executable is stored under the key of its lowered module. A call without user code also stores
that key under its own, so that a later process skips tracing as well as compilation.
"""

import contextlib
import copyreg
import pickle
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jaxlib import lapack

from scorequant_jax._kernels import disk_cache, program_keys
from scorequant_jax._kernels.program_keys import COMPILER_OPTIONS

# JAX compares its default layout by identity, but pickles a copy. The results of a loaded program
# would then have types that equal no others. This pickles the layout by name.
_DEFAULT_LAYOUT = getattr(jax.typeof(0), "layout", None)
if type(_DEFAULT_LAYOUT).__name__ == "AutoLayoutSingleton":
    copyreg.pickle(type(_DEFAULT_LAYOUT), lambda _: "AutoLayout")


class Program:
    """An executable from leaves to leaves, which is built on first use, and its results' types."""

    def __init__(self, build: Callable[[], jax.stages.Compiled], structure: Any, types: Any):
        self.result_structure, self.result_types = structure, types
        self.executable: Any = None
        self._build, self._lock = build, threading.Lock()  # threads share one compilation

    def compile(self) -> None:
        """Set `executable`. Any thread may call this."""
        with self._lock:
            if self._build is not None:
                self.executable, self._build = self._build(), None


def load_or_lower(
    function: Callable[..., Any], leaves: Sequence[Any], donated: Sequence[int], call: Any
) -> Program:
    """Return the program of `function(*leaves)`. `call` identifies both the function and types."""
    device = _find_device(leaves) if disk_cache.get_cache_root() else None
    call_key = device and call and program_keys.compute_call_key(call, device)
    if call_key and (entry := disk_cache.read_entry(call_key)):
        module_key, skeleton = pickle.loads(entry)
        if stored := _load_executable(module_key, device):
            return Program(lambda: stored, jax.tree.structure(skeleton), stored.out_info)

    structures = []

    def run_flat(*leaves: Any) -> list[Any]:
        results, structure = jax.tree.flatten(function(*leaves))
        structures.append(structure)
        return results

    run_flat.__name__ = function.__name__
    lowered = jax.jit(run_flat, donate_argnums=donated, keep_unused=True).lower(*leaves)
    module_key = device and program_keys.compute_module_key(lowered, call_key, device)
    uses_x64 = jax.enable_x64.value  # the setting is local to this thread

    def build() -> jax.stages.Compiled:
        with jax.enable_x64(uses_x64):
            if not module_key:
                return lowered.compile(COMPILER_OPTIONS)
            executable = _load_executable(module_key, device) or _compile_and_store(
                lowered, module_key
            )
        if call_key:
            # The structure of an Equinox module does not survive pickling, but the module does.
            skeleton = structures[0].unflatten(range(structures[0].num_leaves))
            disk_cache.write_entry(call_key, pickle.dumps((module_key, skeleton)))
        return executable

    return Program(build, structures[0], lowered.out_info)


def get_placement(leaf: Any) -> jax.sharding.Sharding | None:
    """Return the sharding of a committed array, or None for a value that follows the others."""
    is_committed = getattr(leaf, "committed", isinstance(leaf, jax.ShapeDtypeStruct))
    return leaf.sharding if is_committed else None


def _find_device(leaves: Sequence[Any]) -> Any:
    """Return the device that runs a call on `leaves`, or None if the call uses a mesh."""
    shardings = set(filter(None, map(get_placement, leaves)))
    is_single = all(map(jax.sharding.is_single_device_sharding, shardings))
    if not is_single or not jax.sharding.get_abstract_mesh().empty or jax.process_count() > 1:
        return None
    if shardings:
        return next(iter(shardings.pop().device_set))
    default = jax.default_device.value
    return default if isinstance(default, jax.Device) else jax.devices(default)[0]


def _compile_and_store(lowered: jax.stages.Lowered, key: str) -> jax.stages.Compiled:
    # An executable from JAX's own persistent cache serializes without its machine code. Disabling a
    # pass that does not exist changes nothing but the key there, and so rules out a hit.
    executable = lowered.compile(COMPILER_OPTIONS | {"xla_disable_hlo_passes": uuid.uuid4().hex})
    with contextlib.suppress(ValueError, jax.errors.JaxRuntimeError):  # not every backend can
        disk_cache.write_entry(key, pickle.dumps(serialize_executable.serialize(executable)))
    return executable


def _load_executable(key: str, device: Any) -> jax.stages.Compiled | None:
    if (entry := disk_cache.read_entry(key)) is None:
        return None
    if b"lapack_" in entry:  # lowering would load LAPACK, without which the executable crashes
        lapack.prepare_lapack_call("geqrf_ffi", np.float32)
    with contextlib.suppress(ValueError, jax.errors.JaxRuntimeError):
        options = {"backend": device.client, "execution_devices": [device]}
        return serialize_executable.deserialize_and_load(*pickle.loads(entry), **options)
    return None
