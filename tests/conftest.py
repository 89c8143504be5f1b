import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

from scorequant_jax._kernels import program_keys

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # pytest workers share a GPU
jax.config.update("jax_compilation_cache_dir", str(ROOT / ".cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="module", autouse=True)
def _free_programs():
    """Clear JAX's caches after each module, to stay below Linux's limit of 65,530 memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture
def retrace(monkeypatch):
    """Trace each new program, even if it is on disk, so that patched constants take effect."""
    monkeypatch.setattr(program_keys, "compute_call_key", lambda call, device: None)


@pytest.fixture
def no_dry_run(monkeypatch):
    """Compile a fit's programs as it calls them, so that a patched kernel sees real calls only."""
    monkeypatch.setattr("scorequant_jax.tasks.pipeline.compile_in_parallel", lambda *_: None)


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def base():
    """Standard normal scores of shape (400, 3). With `n_bins=6` the retention is about 0.61."""
    return np.random.default_rng(0).normal(size=(400, 3))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"the directory of real data and counterexamples is missing: {SHARED}")
    return SHARED


@pytest.fixture
def counterexamples(shared):
    cases = json.loads((shared / "cases" / "counterexamples.json").read_text())
    return {case["name"]: case for case in cases}
