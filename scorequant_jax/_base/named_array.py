"""An array with column names, for tables that no DataFrame can hold."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float


class NamedArray(eqx.Module):
    """The JAX array `values` and the names of its `columns`, which are matched like a DataFrame's.

    It is a pytree, so the names survive `jit`. Indexing and other attributes are those of `values`.
    """

    values: Float[Array, "... d"]
    columns: tuple[str, ...] = eqx.field(static=True)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "values":
            raise AttributeError(name)
        return getattr(self.values, name)

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Array]:
        return iter(self.values)

    def __getitem__(self, index: Any) -> Any:
        """Index `values`. A selection of rows keeps the names."""
        values = self.values[index]
        is_row_selection = self.values.ndim == 2 and not isinstance(index, tuple)
        return type(self)(values, self.columns) if is_row_selection else values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.values, dtype, copy=copy)
