"""Bounds on the position of each optimal cut, computed from a small number of row groups.

Cutting only between groups gives a lower bound on the optimum. Moving each group's weight to its
two endpoints, with the mean preserved, gives an upper bound on any quantizer's objective. A cut is
pruned from a group where that upper bound is below the lower bound. Both bounds are accurate to
second order in the group width.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from scorequant_jax._kernels import blocks
from scorequant_jax._kernels.blocks import NO_INDEX, take
from scorequant_jax._kernels.linalg import get_epsilon, safe_divide
from scorequant_jax.solvers.common.intervals import maximize_intervals
from scorequant_jax.solvers.scalar import prefix_sums
from scorequant_jax.solvers.scalar.prefix_sums import SortedRows, sum_intervals

_ROW_COST_RATIO = 128  # weighs the cost of searching the windows against that of the bounds
_MAX_GROUPS = 2048  # bounds the memory of the `[n_groups, n_groups]` table of gains
_MAX_TABLE_SIZE = 2**21  # bounds the memory of the `[n_bins, n_groups]` tables of objectives
_TOLERANCE_ULPS = 8  # times `sqrt(n_bins)`, so that rounding errors do not prune an optimal cut


def compute_cut_windows(
    rows: SortedRows, n_bins: Int[Array, ""], bin_capacity: int
) -> Int[Array, "k+1 2"]:
    """Return `(first, last)` with `first < x <= last` for each bin's start `x`.

    From `n_bins` on, `x` is `n_rows`.
    """
    values, n_rows = rows.values, rows.n_rows
    edges = _find_group_edges(rows, _count_groups(len(values) // 2, bin_capacity))
    points, edge_sums = take(values, jnp.minimum(edges, n_rows - 1)), rows.sum_prefixes(edges)
    weight, total = sum_intervals(edge_sums[:-1], edge_sums[1:])
    right_weight = jnp.clip(safe_divide(total - weight * points[:-1], jnp.diff(points)), 0, weight)
    spread = jnp.pad(weight - right_weight, (0, 1)) + jnp.pad(right_weight, (1, 0))

    spread = jnp.stack([spread, spread * points])
    tables = jnp.pad(jnp.stack([weight, total]), ((0, 0), (0, 1))), spread, spread[:, ::-1]
    grouped, forward, backward = lax.map(
        lambda terms: maximize_intervals(
            rows.backend, _compute_gains(terms, rows.grid), n_bins, bin_capacity
        ),
        jnp.stack(tables),
    )
    cuts = lax.iota(jnp.int32, bin_capacity + 1)
    upper = (forward + take(backward, jnp.maximum(n_bins - cuts, 0))[:, ::-1])[:, 1:-1]
    lower = jnp.minimum(take(grouped, n_bins)[-1], upper.max(1, keepdims=True))
    feasible = upper >= lower * (
        1 - _TOLERANCE_ULPS * bin_capacity**0.5 * get_epsilon(values.dtype)
    )
    first = jnp.where(feasible, edges[None, :-1], NO_INDEX).min(1)
    last = jnp.where(feasible, edges[None, 1:], 0).max(1)
    known = jnp.where(cuts == 0, 0, n_rows)
    is_known = ((cuts == 0) | (cuts >= n_bins))[:, None]
    return jnp.where(is_known, jnp.stack([known - 1, known], 1), jnp.stack([first, last], 1))


def _count_groups(n_rows: int, n_bins: int) -> int:
    """Return the `M` that balances the bounds' cost, `K M²`, against the search's, `K² N / M`."""
    n_groups = int((_ROW_COST_RATIO * n_bins * n_rows) ** (1 / 3))
    return min(n_groups, _MAX_GROUPS, _MAX_TABLE_SIZE // n_bins)


def _find_group_edges(rows: SortedRows, n_groups: int) -> Int[Array, " groups+1"]:
    """Return edges that equalize each group's weight times width, which sets the bounds' gap."""
    n_rows = rows.n_rows

    def compute_sizes(block: Array) -> Array:
        index = rows.get_indices(block)
        below, above = (
            take(rows.values, jnp.clip(index + step, 0, n_rows - 1)) for step in (-1, 1)
        )
        return jnp.sqrt(rows.take_weights(index) * (above - below)).astype(jnp.float32)

    def accumulate_block(block: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sums = carry[1] + blocks.cumsum(jnp.minimum(compute_sizes(block), max_size))
        return blocks.put(carry[0], (block,), sums), sums[-1]

    sizes = blocks.sum_blocks(compute_sizes, rows.n_used_blocks)
    max_size = sizes.sum() / n_groups
    initial = (
        jnp.full_like(rows.values, jnp.inf, jnp.float32).reshape(-1, len(sizes)),
        jnp.float32(0),
    )
    totals, total = blocks.fori_loop(rows.n_used_blocks, accumulate_block, initial)
    levels = total * lax.iota(jnp.float32, n_groups)[1:] / n_groups
    inner = lax.cummax(jnp.searchsorted(totals.ravel(), levels).astype(jnp.int32))
    return jnp.concatenate([jnp.zeros(1, jnp.int32), jnp.minimum(inner, n_rows), n_rows[None]])


def _compute_gains(terms: Float[Array, "2 p"], grid: Array) -> Float[Array, "p+1 p+1"]:
    """Return the information of every interval of the points `[w, w x]`; 0 for an empty one."""
    sums = prefix_sums.accumulate_terms(prefix_sums.split_terms(terms[0], terms[1], grid))
    index = lax.iota(jnp.int32, len(sums))
    weight, total = sum_intervals(sums[:, None], sums[None])
    return jnp.where(index[:, None] <= index[None], total * safe_divide(total, weight), -jnp.inf)
