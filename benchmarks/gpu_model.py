"""What each call costs on an H100, on a machine without a GPU: `gpu_model.py [WORD ...]`.

It needs `pip install "jax[cuda13]"`, and runs the cases whose names contain a word. XLA compiles a
case for an H100, which needs no device. The case also runs once on the CPU, with the accelerator's
schedule, to count the iterations of each data-dependent loop. `hlo_cost` then weights the compiled
kernels by those counts.

The counts are facts about the program. The time is a roofline model that ignores atomic contention
and poor occupancy, and takes a library call for one kernel. It is not a measurement.
"""

import collections
import contextlib
import itertools
import os
import sys
from unittest import mock

os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # there is no driver to check

import jax
import jax.numpy as jnp
import numpy as np
from harness import print_header, print_row
from hlo_cost import estimate_cost, parse_hlo
from jax import lax
from jax.experimental import topologies

import scorequant_jax as sq
from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.backend import Backend

H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 } dnn_version_info { major: 9 minor: 7 } gpu_device_info {
cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
device_memory_size: 84929347584 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
shared_memory_per_core: 233472 registers_per_block_limit: 65536 registers_per_core_limit: 65536
block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535 }
"""


@contextlib.contextmanager
def label_loops(counts=None):
    """Number each `while_loop` in tracing order, and add its iterations to `counts` if given."""
    while_loop, fori_loop, indices = lax.while_loop, lax.fori_loop, itertools.count()

    def labelled_while_loop(condition, body, initial):
        index = next(indices)

        def counted_body(carry):
            if counts is not None:
                jax.debug.callback(lambda: counts.update([index]))
            return body(carry)

        with jax.named_scope(f"loop{index}_"):
            return while_loop(condition, counted_body, initial)

    def labelled_fori_loop(lower, upper, body, initial, **options):
        if not any(isinstance(bound, jax.core.Tracer) for bound in (lower, upper)):
            return fori_loop(lower, upper, body, initial, **options)
        start = jnp.asarray(lower, jnp.result_type(lower, upper)), initial
        return labelled_while_loop(lambda c: c[0] < upper, lambda c: (c[0] + 1, body(*c)), start)[1]

    def select_cuda_branch(*arguments, default=None, **branches):
        return branches.get("cuda", default)(*arguments)

    jax.clear_caches()
    patches = dict(
        while_loop=labelled_while_loop,
        fori_loop=labelled_fori_loop,
        platform_dependent=select_cuda_branch,
    )
    with (
        mock.patch.multiple(lax, **patches),
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
    ):
        yield


def scatter_segments(backend, sums, rows, labels):
    """Stand in for `Backend.segment_add` while counting loops: masked sums are slow on a CPU."""
    return blocks.scatter_add(sums, labels, rows)


def model_function(function, array):
    """Run `function(array)` on the CPU, compile it for an H100, and return a row of the table."""
    counts = collections.Counter()
    with label_loops(counts), mock.patch.object(Backend, "segment_add", scatter_segments):
        result = jax.block_until_ready(jax.jit(lambda x: function(x))(array))
        jax.effects_barrier()
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])
    with label_loops():
        argument = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        compiled = jax.jit(lambda x: function(x)).lower(argument).compile()
    totals, seconds_by_loop = estimate_cost(parse_hlo(compiled.as_text()), counts)
    return (
        *(f"{totals[name]:,.0f}" for name in ("launches", "round_trips", "uncounted_loops")),
        f"{1e3 * sum(seconds_by_loop.values()):.3g}",
        f"{compiled.memory_analysis().temp_size_in_bytes / 1e6:,.0f}",
        f"{np.mean(jax.tree.leaves(result)[0]):.5f}",
    )


def make_partition(n_bins):
    """Return a function from scores to the retention of their partition."""
    return lambda x: sq.optimize_partition(x, n_bins=n_bins).train_report.geometric_mean_retention


def make_fit(n_bins, **options):
    """Return a function from scores to the objective of their quantizer."""
    return lambda x: sq.fit_quantizer(sq.ScoreSample(x), n_bins=n_bins, **options).objective


def make_binned_call(function, n_bins):
    """Return a function that calls `function` on scores and cyclic labels."""
    return lambda x: function(x, lax.iota(jnp.int32, len(x)) % n_bins, n_bins=n_bins)


def make_prediction(n_bins):
    """Return a function from scores to their labels under a random quantizer."""
    key = jax.random.key(0)
    return lambda x: sq.nn.SoftQuantizer(x.shape[1], n_bins, key=key).harden().predict_scores(x)


def compute_retention_error(*arguments, n_bins):
    """Return the field of a report that needs all of its passes."""
    return sq.information_report(*arguments, n_bins=n_bins).retention_error


TRACE, PROFILED = sq.NormalizedTrace(), sq.ProfiledDOptimality(0)
# Each function, and the shape of its float32 Gaussian input.
CASES = {
    "predict 2^22 x 8, K=64": (make_prediction(64), (2**22, 8)),
    "cell_moments 2^20 x 8, K=64": (make_binned_call(sq.cell_moments, 64), (2**20, 8)),
    "report 2^20 x 8, K=64": (make_binned_call(compute_retention_error, 64), (2**20, 8)),
    "exchange 20,000 x 3, K=8": (make_partition(8), (20_000, 3)),
    "exchange 2^20 x 3, K=8": (make_partition(8), (2**20, 3)),
    "k-means 2^20 x 8, K=64": (make_fit(64, criterion=TRACE), (2**20, 8)),
    "soft, profiled, 100,000 x 4, K=10": (make_fit(10, criterion=PROFILED), (100_000, 4)),
    "scalar 2^20, K=32": (make_fit(32, config=sq.ScalarDPConfig()), (2**20, 1)),
    "vmap over 32 of 2,000 x 3, K=6": (jax.vmap(make_partition(6)), (32, 2000, 3)),
    "wide predict 2^18 x 64, K=1,024": (make_prediction(1024), (2**18, 64)),
    "wide report 2^18 x 64, K=1,024": (
        make_binned_call(compute_retention_error, 1024),
        (2**18, 64),
    ),
    "wide k-means 16,384 x 64, K=1,024": (make_fit(1024, criterion=TRACE), (2**14, 64)),
}

if __name__ == "__main__":
    print_header(
        "case | launches | round trips | uncounted loops | modeled ms | temporary MB | result"
    )
    for name, (function, shape) in CASES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            scores = np.random.default_rng(0).standard_normal(shape, np.float32)
            print_row(name, *model_function(function, scores))
