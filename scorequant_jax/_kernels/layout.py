"""Where an array's rows are: on which backend, and split over which devices."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jax.export import is_symbolic_dim
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from scorequant_jax._base.fork import check_not_forked
from scorequant_jax._base.tracing import is_traced
from scorequant_jax._kernels.backend import Backend
from scorequant_jax._kernels.cpu import CpuBackend

_ACCELERATOR_BLOCK_ROWS = 2**20  # a pass over this many takes longer than its kernels' launches
_ACCELERATOR_BLOCK_ENTRIES = 2**24  # bounds the temporary arrays of a wide table
_MAX_SHARED_ENTRIES = 2**27  # bounds the padding of a wide table
_EXTRA_COPIES = 4  # kernels copy routing scores and responsibilities, padding included


def get_platform(array: Any) -> str:
    """Return the platform that computes on `array`: its device's, or else the default one."""
    if isinstance(array, jax.Array) and not isinstance(array, Tracer):
        return next(iter(array.devices())).platform
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device)


def select_backend(rows: Any) -> Backend:
    """Return the backend for the platform of `[..., d]` rows."""
    if get_platform(rows) == "cpu":
        return CpuBackend()
    width = 1 << (rows.shape[-1] - 1).bit_length()
    return Backend(min(_ACCELERATOR_BLOCK_ROWS, _ACCELERATOR_BLOCK_ENTRIES // width))


class ShardedModule:
    """A pytree whose non-scalar arrays are split over the devices along their first axis.

    Only this type makes a kernel's argument or result sharded. All else is replicated. Its
    subclasses are plain dataclasses, which are quicker to create than Equinox modules.
    """


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Sharded[Value](ShardedModule):
    """Marks `value` as sharded."""

    value: Value


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """A table's backend, and the `axes` of the `mesh`, if any, over which its rows are sharded.

    Inside a kernel each device sees its local rows. The collectives are no-ops without `axes`.

    Attributes:
        max_shared_rows: The largest of the backend's shared capacities that a table may take. It is
            0 for a traced or sharded table, which is padded tightly.
    """

    backend: Backend
    mesh: Any = None
    axes: tuple[str, ...] = ()
    max_shared_rows: int = 0

    @classmethod
    def from_array(cls, rows: Any, extra_width: int = 0) -> Layout:
        """Return the layout of `[..., d]` rows, with `extra_width` more columns in other arrays."""
        check_not_forked()
        backend, axes = select_backend(rows), ()
        sharding: Any = getattr(
            jax.typeof(rows) if isinstance(rows, Tracer) else rows, "sharding", None
        )
        if isinstance(sharding, NamedSharding) and rows.ndim >= 2:
            axes = (
                sharding.spec[0]
                if any(sharding.spec[:1])
                else _infer_auto_axes(rows, sharding.mesh)
            )
        if not axes:
            limit = (
                0
                if is_traced()
                else _MAX_SHARED_ENTRIES // (rows.shape[-1] + _EXTRA_COPIES * extra_width)
            )
            return cls(backend, max_shared_rows=limit)
        return cls(backend, sharding.mesh, (axes,) if isinstance(axes, str) else tuple(axes))

    def get_capacity(self, n_rows: int) -> int:
        """Return the padded length of a shard of `n_rows` rows."""
        shared = self.backend.list_shared_capacities()
        sizes = (size for size in shared if n_rows <= size <= self.max_shared_rows)
        return next(sizes, None) or self.backend.get_capacity(n_rows)

    @property
    def n_devices(self) -> int:
        """The number of shards."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def device(self) -> Int[Array, ""]:
        """Inside a kernel, the index of the local shard."""
        return lax.axis_index(self.axes) if self.axes else jnp.int32(0)

    def sum[Tree](self, tree: Tree) -> Tree:
        """Return the sum over the devices."""
        return lax.psum(tree, self.axes) if self.axes else tree

    def max[Tree](self, tree: Tree) -> Tree:
        """Return the maximum over the devices."""
        return lax.pmax(tree, self.axes) if self.axes else tree

    def min[Tree](self, tree: Tree) -> Tree:
        """Return the minimum over the devices."""
        return lax.pmin(tree, self.axes) if self.axes else tree

    def any(self, flags: Array) -> Array:
        """Return the logical or over the devices."""
        return self.max(flags.astype(jnp.int32)) > 0 if self.axes else flags

    def all_gather[Tree](self, tree: Tree) -> Tree:
        """Return every device's arrays, concatenated."""
        return lax.all_gather(tree, self.axes, tiled=True) if self.axes else tree

    def stack_local[Tree](self, tree: Tree) -> Sharded[Tree]:
        """Add a device axis, so that values which differ by device can leave a kernel."""
        return Sharded(jax.tree.map(lambda leaf: leaf[None], tree) if self.axes else tree)

    def unstack_local[Tree](self, tree: Sharded[Tree]) -> Tree:
        """Invert `stack_local`."""
        return jax.tree.map(lambda leaf: leaf[0], tree.value) if self.axes else tree.value

    def shard(self, rows: Any) -> Sharded[Array]:
        """Split an array with one entry per row over the mesh."""
        is_concrete = isinstance(self.mesh, jax.sharding.Mesh)
        if not is_concrete and self.mesh.are_all_axes_auto:
            return Sharded(rows)  # `shard_map` splits it
        move = jax.device_put if is_concrete else jax.sharding.reshard
        return Sharded(move(rows, NamedSharding(self.mesh, PartitionSpec(self.axes))))


def _infer_auto_axes(rows: Any, mesh: Any) -> tuple[str, ...]:
    """Return the automatic axes of `mesh` over which to split traced `rows`.

    A tracer shows its mesh, but not how automatic axes split it. Splitting rows that are replicated
    needs no communication, so this takes as many leading axes as divide the row count.
    """
    if not isinstance(rows, Tracer) or not mesh.are_all_axes_auto or is_symbolic_dim(rows.shape[0]):
        return ()
    if not isinstance(lax.iota(jnp.int32, 1), Tracer):
        return ()  # outside `jit`, `grad` and `vmap` run each kernel without the mesh's devices
    n_axes = len(mesh.axis_names)
    while len(rows) % (n_devices := math.prod(mesh.axis_sizes[:n_axes])):
        n_axes -= 1
    return mesh.axis_names[:n_axes] if n_devices > 1 else ()


def map_over_devices(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `kernel` to run under `shard_map` if a `Layout` among its arguments has a mesh."""

    @functools.wraps(kernel)
    def call(*args: Any, **kwargs: Any) -> Any:
        nodes = jax.tree.leaves((args, kwargs), is_leaf=lambda node: isinstance(node, Layout))
        layout = next((node for node in nodes if isinstance(node, Layout)), None)
        if layout is None or set(layout.axes) <= set(jax.sharding.get_abstract_mesh().manual_axes):
            return kernel(*args, **kwargs)
        arrays, static = eqx.partition((args, kwargs), eqx.is_array)

        def run_locally(*parts: Any) -> tuple[Any, Any]:
            local_args, local_kwargs = eqx.combine(*parts, static)
            return _partition_sharded(kernel(*local_args, **local_kwargs))

        specs = PartitionSpec(layout.axes), PartitionSpec()
        mapped = jax.shard_map(
            run_locally, mesh=layout.mesh, in_specs=specs, out_specs=specs, check_vma=False
        )
        return eqx.combine(*mapped(*_partition_sharded(arrays)))

    return call


def _partition_sharded(tree: Any) -> tuple[Any, Any]:
    """Return the sharded leaves of `tree` and the replicated ones."""

    def is_sharded(node: Any) -> bool:
        return isinstance(node, ShardedModule)

    def get_mask(node: Any) -> Any:
        return is_sharded(node) and jax.tree.map(lambda leaf: leaf.ndim > 0, node)

    return eqx.partition(tree, jax.tree.map(get_mask, tree, is_leaf=is_sharded))
