"""A vector that is serialized with a layer, but that no optimizer or penalty changes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from scorequant_jax._kernels.compilation import jit_kernel

# The entries of a set bit. They are too small to matter in a penalty or a gradient norm, and have
# no simple ratio, so that they never pass through 0 in the same step.
_MARKS = -1e-4 * np.array([1, np.e, np.pi**2])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class FrozenVector:
    """A vector of `size` floats, stored bit by bit in one leaf.

    An optimizer updates every float leaf, `jax.grad` rejects an integer leaf, and a static field is
    neither serialized nor traced. But the loss gives this leaf no gradient, so an optimizer applies
    the same function to each entry, and equal entries stay equal. The leaf starts with a reference
    entry of 0. A bit is set if any of its entries differs from the reference.

    A `leaf` of `size` floats is encoded. This also runs on unflattening, so
    `eqx.tree_deserialise_leaves` also reads a file that holds the plain vector.
    """

    leaf: Any
    size: int = jax.tree.static()

    def __post_init__(self) -> None:
        if is_float_array(self.leaf) and self.leaf.shape[-1] == self.size:
            self.leaf = _encode(self.leaf)

    def get_value(self) -> Float[Array, "... size"]:
        """Return the vector. Another kind of leaf, as in an optimizer's mask, is unchanged."""
        return _decode(self.leaf, self.size) if is_float_array(self.leaf) else self.leaf


def is_float_array(leaf: Any) -> bool:
    """Return whether `leaf` is a floating-point array with at least one axis."""
    is_array = isinstance(leaf, jax.Array | np.ndarray) and leaf.ndim > 0
    return is_array and jnp.issubdtype(leaf.dtype, jnp.floating)


@jit_kernel()
def _encode(vector: Float[Array, "... size"]) -> Float[Array, "... entries"]:
    floats = vector.astype(np.float64 if vector.dtype == np.float64 else np.float32)
    bits = jnp.unpackbits(lax.bitcast_convert_type(floats, np.uint8), axis=-1)
    is_set = bits.reshape(*vector.shape[:-1], -1) > 0
    copies = [jnp.where(is_set, float(mark), 0).astype(vector.dtype) for mark in _MARKS]
    return jnp.concatenate([jnp.zeros_like(vector[..., :1]), *copies], axis=-1)


@jit_kernel(static_argnames="size")
def _decode(leaf: Float[Array, "... entries"], size: int) -> Float[Array, "... size"]:
    words = lax.bitcast_convert_type(leaf, np.dtype(f"u{leaf.itemsize}"))  # -0.0 differs from 0.0
    differs = (words[..., 1:] != words[..., :1]).reshape(*leaf.shape[:-1], len(_MARKS), size, -1)
    octets = jnp.packbits(differs.any(-3), axis=-1)
    return lax.bitcast_convert_type(octets, np.dtype(f"f{octets.shape[-1]}"))
