"""Process-wide JAX settings, which the command line sets and the library must not."""

import contextlib
import os
from typing import Any

import jax

import scorequant_jax as sq
from scorequant_jax._kernels import disk_cache

_MIN_SHARDED_ROWS = 1_000_000  # smaller tables do not amortize the overhead of sharding
_MAX_CPU_DEVICES = 8  # bounds the per-device overhead on machines with many cores


def _enable_jax_cache() -> None:
    """Enable JAX's persistent cache, because the library's own holds no sharded programs."""
    config: Any = jax.config
    if config.jax_compilation_cache_dir is None and (directory := disk_cache.get_cache_root()):
        with contextlib.suppress(OSError):  # without a writable home, each run recompiles
            directory.mkdir(0o700, parents=True, exist_ok=True)
            disk_cache.check_private(directory.stat())
            if os.access(directory, os.W_OK):
                config.update("jax_compilation_cache_dir", str(directory))
                config.update("jax_compilation_cache_max_size", disk_cache.MAX_BYTES)
    config.update("jax_persistent_cache_min_compile_time_secs", 0)


def shard_if_large(sample: sq.ScoreSample) -> sq.ScoreSample:
    """Shard a large `sample` over several devices, because one CPU device uses only one core."""
    if len(sample.scores) < _MIN_SHARDED_ROWS or sample.routing_scores is not None:
        return sample
    _enable_jax_cache()
    with contextlib.suppress(RuntimeError):  # the device count is fixed once JAX is initialized
        jax.config.update("jax_num_cpu_devices", min(os.process_cpu_count() or 1, _MAX_CPU_DEVICES))
    return sample._replace_arrays(*sq.shard_rows(sample.scores, sample.weights), None)
