"""The `jit` of this library: sharding, a bounded cache of programs, and parallel compilation."""

import dataclasses
import functools
import inspect
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import jax
from jax.extend.backend import register_backend_cache

from scorequant_jax._base.fork import check_not_forked
from scorequant_jax._base.progress import show_status
from scorequant_jax._base.tracing import is_traced
from scorequant_jax._kernels.layout import map_over_devices
from scorequant_jax._kernels.program_keys import is_library_module
from scorequant_jax._kernels.programs import Program, get_placement, load_or_lower
from scorequant_jax._kernels.varying import call_per_device

# A fit's programs take over 1,000 memory mappings, and Linux allows a process about 65,000.
_MAX_CACHED_PROGRAMS = 24
_MAX_COMPILER_THREADS = 4  # each takes about 100 MB

_compiler_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("compiler_pool", default=None)


@dataclasses.dataclass
class _ProgramSlot:
    program: Program | None = None
    lock: Any = dataclasses.field(default_factory=threading.Lock)  # threads share one trace


def jit_kernel[**P, R](
    *, static_argnames: str | None = None, donate_argnames: str | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator like `jax.jit` that also maps over a table's devices.

    Each option names at most one argument. Eager calls keep their programs on disk.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        mapped, names = map_over_devices(function), list(inspect.signature(function).parameters)
        nested = jax.jit(mapped, static_argnames=static_argnames, donate_argnames=donate_argnames)
        get_slot = _create_cache(function.__name__)

        def build_program(arguments: dict[str, Any], static: dict[str, Any]) -> Program:
            paths, structure = jax.tree.flatten_with_path(arguments)
            leaves = [leaf for _, leaf in paths]

            def run(*leaves: Any) -> Any:
                return mapped(**structure.unflatten(leaves), **static)

            run.__name__ = function.__name__
            donated = [i for i, (path, _) in enumerate(paths) if path[0].key == donate_argnames]
            types = [(repr(jax.typeof(leaf)), get_placement(leaf) is None) for leaf in leaves]
            identity = function.__module__, function.__qualname__, structure, static, types
            call = identity if is_library_module(function.__module__) else None
            return load_or_lower(run, leaves, donated, call)

        def run_eagerly(*args: Any, **kwargs: Any) -> Any:
            arguments = dict(zip(names, args, strict=False)) | kwargs
            static = {name: arguments.pop(name) for name in arguments.keys() & {static_argnames}}
            leaves, structure = jax.tree.flatten(arguments)
            slot = get_slot(_get_signature(leaves, structure, *static.values()))
            if (pool := _compiler_pool.get()) is not None:
                with slot.lock:
                    slot.program = slot.program or build_program(arguments, static)
                pool.submit(slot.program.compile)  # the real call repeats a failure, and raises it
                return _make_abstract_result(slot.program, leaves)
            if slot.program is None or slot.program.executable is None:
                with show_status("compiling"), slot.lock:
                    slot.program = slot.program or build_program(arguments, static)
                    slot.program.compile()
            return slot.program.result_structure.unflatten(slot.program.executable(*leaves))

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            check_not_forked()
            run = functools.partial(call_per_device, nested) if is_traced() else run_eagerly
            if not (jax.debug_nans.value or jax.debug_infs.value or jax.config.jax_disable_jit):
                return run(*args, **kwargs)
            # Kernels use NaN and inf as padding and as bounds, and have loops of length 0.
            with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
                return run(*args, **kwargs)

        return call

    return decorate


def compile_in_parallel(function: Callable[..., Any], *args: Any) -> None:
    """Compile the kernels that an eager `function(*args)` calls, once for each type of `args`.

    This is a dry run, in which each kernel returns only the shapes of its results.
    """
    functions = _get_planned_functions(_get_signature(*jax.tree.flatten(args)))
    if function in functions:
        return
    pool = ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_COMPILER_THREADS))
    try:
        with show_status("compiling"), _compiler_pool.set(pool):
            function(*args)
            pool.shutdown()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    functions.add(function)


def is_dry_run() -> bool:
    """Return whether the call is inside `compile_in_parallel`, where results have no values."""
    return _compiler_pool.get() is not None


def _create_cache(name: str, create_entry: Callable[[], Any] = _ProgramSlot) -> Any:
    get_entry = functools.lru_cache(_MAX_CACHED_PROGRAMS)(lambda _signature: create_entry())
    register_backend_cache(get_entry, name)  # for `jax.clear_caches`
    return get_entry


_get_planned_functions = _create_cache("compile_in_parallel", set)


def _make_abstract_result(program: Program, arguments: list[Any]) -> Any:
    sharding = next(filter(None, map(get_placement, arguments)), None)
    return program.result_structure.unflatten(
        jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)
        for leaf in program.result_types
    )


def _get_signature(leaves: list[Any], *static: Any) -> Hashable:
    return *static, *map(_get_type, leaves), _get_context()


def _get_type(leaf: Any) -> Hashable:
    """Return what a program requires of an argument."""
    if not hasattr(leaf, "dtype"):
        return type(leaf)
    return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), get_placement(leaf)


def _get_context() -> Hashable:
    """Return the settings with which one call can compute different results."""
    settings = jax.enable_x64, jax.default_device, jax.default_matmul_precision
    return jax.sharding.get_abstract_mesh(), *(setting.value for setting in settings)
