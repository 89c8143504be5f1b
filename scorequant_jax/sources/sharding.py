"""Row-wise sharding of a table across devices and hosts."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from scorequant_jax._base import inputs
from scorequant_jax._base.named_array import NamedArray
from scorequant_jax._base.tracing import is_traced, use_precision
from scorequant_jax._base.typing import TableLike, VectorLike
from scorequant_jax._kernels.padding import pad_rows


def shard_rows(
    scores: TableLike, weights: VectorLike | None = None, *, mesh: Mesh | None = None
) -> tuple[Float[Array, "n d"] | NamedArray, Float[Array, " n"] | None]:
    """Shard scores and weights by rows, padding with rows of weight 0 to equalize the shards.

    Under `jax.distributed`, every process calls this with its local rows; the row counts may
    differ, and may be 0. Each process's padding follows its rows.

    Args:
        scores: `[N, d]` or `[N]`.
        weights: `[N]` row weights. Defaults to 1.
        mesh: The device mesh. Rows are sharded over all of its axes. Defaults to the mesh of
            `jax.set_mesh`, or else to all devices.

    Returns:
        The sharded scores and weights. The weights are None if `weights` is None, no padding was
        needed and the mesh spans one process. The scores of a DataFrame are a `NamedArray`: a
        pytree of the JAX array `values` and the names `columns`, which the library matches by name.

    Raises:
        ContractError: If `scores` or `weights` has the wrong shape or is not numeric.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores, weights = sq.shard_rows(np.ones((401, 3)), np.ones(401))
        >>> len(scores) >= 401, int(np.asarray(weights).sum())
        (True, 401)
    """
    matrix, names = inputs.as_score_matrix(scores, min_rows=0)
    mesh = mesh or _get_default_mesh()
    sharding, n_local = NamedSharding(mesh, PartitionSpec(mesh.axis_names)), len(mesh.local_devices)
    shard_size = -(-len(matrix) // n_local)
    if mesh.is_multi_process:
        shard_size = int(np.max(multihost_utils.process_allgather(np.int32(shard_size))))
    padded_size = shard_size * n_local

    def shard_array(rows: Any) -> Array:
        rows = rows if len(rows) == padded_size else pad_rows(rows, padded_size)
        if not mesh.is_multi_process:
            return jax.device_put(rows, sharding)
        shape = shard_size * mesh.size, *rows.shape[1:]
        return jax.make_array_from_process_local_data(sharding, np.asarray(rows), shape)

    with use_precision(matrix.dtype):
        weights = inputs.as_weights(weights, matrix)
        if weights is None and (padded_size > len(matrix) or mesh.is_multi_process):
            weights = np.ones(len(matrix), matrix.dtype)
        sharded = shard_array(matrix) if names is None else NamedArray(shard_array(matrix), names)
        return sharded, None if weights is None else shard_array(weights)


def _get_default_mesh() -> Mesh:
    """Return the context's mesh, since JAX rejects arrays on any other, or one of all devices."""
    if is_traced() or (mesh := jax.sharding.get_mesh()).empty:
        return Mesh(np.array(jax.devices()), "rows")
    return mesh
