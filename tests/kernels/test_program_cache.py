"""Programs on disk: hits, the changes that must miss, and directories that cannot be trusted."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from tasks.test_transforms import FakeStderr

import scorequant_jax as sq
from scorequant_jax._base import progress
from scorequant_jax._kernels import disk_cache, program_keys
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.padding import allocate_aligned

BINNED, FULL = np.diag([2.0, 5.0]).astype("f4"), 8 * np.eye(2, dtype="f4")
TRACED, COMPILED = {"jaxpr_trace"}, {"jaxpr_trace", "backend_compile"}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "get_cache_root", lambda: tmp_path)
    yield tmp_path
    jax.clear_caches()


def list_entries(root):
    return sorted(root.glob("programs/*.program"))


def run_cold(call=lambda: sq.NormalizedTrace().value(BINNED, FULL)):
    """Return the result of `call` with empty in-memory caches, and the stages that it needed."""
    stages = set()

    def record_stage(event, duration, **_):
        stages.add(event.rpartition("/")[2].removesuffix("_duration"))

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(record_stage)
    try:
        return call(), stages & COMPILED
    finally:
        jax.monitoring.unregister_event_duration_listener(record_stage)


def test_hit_skips_tracing_and_keeps_result_types(root):
    rows = jnp.ones((5, 2))
    (expected, first), (actual, second) = (
        run_cold(lambda: sq.NormalizedTrace().value(*map(jax.device_put, (BINNED, FULL))))
        for _ in range(2)
    )
    assert (first, second) == (COMPILED, set())
    assert actual == expected == 7 / 16 and jax.typeof(actual) == jax.typeof(expected)
    assert_allclose(jax.lax.fori_loop(0, 2, lambda _, x: x + rows.sum(), actual), 20 + 7 / 16)
    assert all(
        path.stat().st_mode & 0o077 == 0 for path in [root / "programs", *list_entries(root)]
    )


def test_changed_source_is_traced_again(root, monkeypatch):
    run_cold()
    monkeypatch.setattr(program_keys, "_SOURCE_DIGEST", "edited")
    monkeypatch.setattr(program_keys, "_compute_source_digest", lambda: "edited")
    assert run_cold()[1] == TRACED  # the module is the same, so its executable is reused
    assert run_cold()[1] == set()


def test_source_digest_covers_every_file(tmp_path, monkeypatch):
    package = shutil.copytree(Path(sq.__file__).parent, tmp_path / "scorequant_jax")
    monkeypatch.setattr(program_keys, "__file__", str(package / "_kernels" / "program_keys.py"))
    assert program_keys._compute_source_digest() == program_keys._SOURCE_DIGEST
    with (package / "solvers" / "soft" / "training.py").open("a") as file:
        file.write("_PENALTY = 1\n")
    assert program_keys._compute_source_digest() != program_keys._SOURCE_DIGEST


def test_source_edited_after_import_stores_nothing(root, monkeypatch):
    monkeypatch.setattr(program_keys, "_compute_source_digest", lambda: "edited")
    assert run_cold()[0] == 7 / 16 and list_entries(root) == []


@pytest.mark.parametrize("change", ["version", "hardware", "flags", "setting", "device"])
def test_changed_environment_compiles_again(root, monkeypatch, change):
    run_cold()
    monkeypatch.setattr(
        program_keys, "_describe_platform", program_keys._describe_platform.__wrapped__
    )
    assert run_cold()[1] == set()
    topology = SimpleNamespace(fingerprint=lambda: 0)
    if change == "version":
        monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    elif change == "hardware":
        client = SimpleNamespace(get_topology_for_devices=lambda devices: topology)
        monkeypatch.setattr(program_keys, "xla_client", client)
    elif change == "flags":
        monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    device = jax.devices("cpu")[1] if change == "device" else None
    precision = "bfloat16" if change == "setting" else None
    with jax.default_device(device), jax.default_matmul_precision(precision):
        assert run_cold() == (7 / 16, COMPILED)


@pytest.mark.parametrize("size", [1, 5000], ids=["embedded", "hoisted"])
def test_changed_user_code_is_never_stale(root, size):
    state = SimpleNamespace()

    class Scaled(sq.NormalizedTrace):
        def measure(self, information):
            return (super().measure(information) * state.factors).mean()

    @jit_kernel()
    def scale(value):
        return (value * state.factors).mean()

    for factor in (1, 3, 1):
        state.factors = np.linspace(0.5, 1.5, size + 1, dtype="f4") * factor
        value, stages = run_cold(lambda: Scaled().value(BINNED, FULL))
        assert_allclose(value, factor * 7 / 16, rtol=1e-5)
        assert_allclose(run_cold(lambda: scale(np.float32(2)))[0], 2 * factor, rtol=1e-5)
    assert stages == (TRACED if size == 1 else COMPILED)


def test_program_does_not_alias_user_constant():
    state = SimpleNamespace(factors=allocate_aligned((509,), np.dtype("f4")))

    class Scaled(sq.NormalizedTrace):
        def measure(self, information):
            return (super().measure(information) * state.factors).mean()

    state.factors[:] = 1
    assert_allclose(Scaled().value(BINNED, FULL), 7 / 16, rtol=1e-5)
    state.factors *= 2
    state.factors = np.ones(509, "f4")
    assert_allclose(Scaled().value(BINNED, FULL), 7 / 16, rtol=1e-5)


def test_python_callback_is_not_stored(root):
    @jit_kernel()
    def negate(value):
        return jax.pure_callback(np.negative, value, value)

    assert negate(np.float32(2)) == -2 and list_entries(root) == []


@pytest.mark.parametrize("damage", ["truncated", "flipped", "swapped", "shared", "empty"])
def test_damaged_entry_costs_one_compilation(root, damage):
    run_cold()
    contents = [path.read_bytes() for path in list_entries(root)]
    for path, content, other in zip(list_entries(root), contents, contents[::-1], strict=True):
        flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
        options = {"truncated": content[:-1], "flipped": flipped, "swapped": other, "empty": b""}
        path.write_bytes(options.get(damage, content))
        path.chmod(0o666 if damage == "shared" else 0o600)
    assert [run_cold(), run_cold()] == [(7 / 16, COMPILED), (7 / 16, set())]


@pytest.mark.filterwarnings("ignore:Error writing persistent compilation cache")
@pytest.mark.parametrize("fault", ["shared", "foreign", "full", "file"])
def test_unusable_directory_costs_only_compilation(root, monkeypatch, fault):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    if fault == "full":
        monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    elif fault == "file":
        (root / "programs").touch()
    else:
        run_cold()
        (root / "programs").chmod(0o777 if fault == "shared" else 0o700)
        user_id = os.geteuid() + (fault == "foreign")
        monkeypatch.setattr(os, "geteuid", lambda: user_id)
    assert [run_cold(), run_cold()] == [(7 / 16, COMPILED)] * 2


def test_least_recently_used_entries_are_evicted(root, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3500)
    for age, key in enumerate("abc"):
        disk_cache.write_entry(key, bytes(1000))
        os.utime(root / "programs" / f"{key}.program", (age, age))
    assert disk_cache.read_entry("a") == bytes(1000)
    disk_cache.write_entry("d", bytes(1000))
    assert [path.stem for path in list_entries(root)] == ["a", "c", "d"]


def test_concurrent_writers_never_give_partial_entry(root):
    def write_and_read(index):
        disk_cache.write_entry("key", bytes([index]) * 100_000)
        return disk_cache.read_entry("key")

    with ThreadPoolExecutor(4) as pool:
        contents = list(filter(None, pool.map(write_and_read, range(40))))
    assert contents and all(content == content[:1] * 100_000 for content in contents)


PROGRAM = """
import jax, numpy as np, scorequant_jax as sq
settings = dict(jax.config.values)
print(sq.EOptimality().value(np.diag([2.0, 5.0]), 8 * np.eye(2)))  # calls LAPACK
assert jax.config.values == settings
"""


def test_later_process_loads_programs_under_documented_settings(tmp_path):
    def run_program(**variables):
        environment = {name: value for name, value in os.environ.items() if "JAX_" not in name}
        environment |= {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
        environment |= {"JAX_LOG_COMPILES": "1", "JAX_PLATFORMS": "cpu"} | variables
        options = {"env": environment, "capture_output": True, "text": True, "check": True}
        process = subprocess.run([sys.executable, "-c", PROGRAM], **options)
        assert float(process.stdout) == pytest.approx(0.25)
        return "Finished tracing" in process.stderr

    assert run_program(JAX_ENABLE_COMPILATION_CACHE="false") and not any(tmp_path.iterdir())
    assert [run_program(), run_program()] == [True, False]
    moved = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "moved")}
    moved |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert run_program(**moved)
    shutil.rmtree(tmp_path / "moved" / "programs")  # JAX's own entries must not be stored again
    assert [run_program(**moved), run_program(**moved)] == [True, False]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_compilation_shows_status_on_terminal(root, monkeypatch, is_terminal):
    @jit_kernel()
    def wait_for_status(value):
        deadline = time.monotonic() + (10 if is_terminal else 0.1)
        while not stderr.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        return value

    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stderr := FakeStderr(is_terminal))
    wait_for_status(np.float32(1))
    assert ("compiling" in stderr.getvalue()) == is_terminal
