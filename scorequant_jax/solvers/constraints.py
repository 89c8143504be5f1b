"""Lower bounds on the contents of every bin of a quantizer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int

from scorequant_jax._base import inputs
from scorequant_jax._base.errors import ArgumentError, ContractError, RefusalError
from scorequant_jax._kernels.layout import Sharded
from scorequant_jax._kernels.table import Table, pad_array
from scorequant_jax.sources.processes import Processes

type ProcessName = Any
"""A value of `ScoreSample.processes`, such as a string or an integer."""


class ConstraintArrays(NamedTuple):
    """`BinConstraints` as arrays, for a solver.

    Attributes:
        values: `min_weight`, `min_effective_count`, then each value of `min_yields`.
        codes: The process code of each key of `min_yields`.
        row_codes: The process code of each row, or None if `min_yields` is empty.
    """

    values: Float[Array, " 2+p"]
    codes: Int[np.ndarray, " p"]
    row_codes: Sharded[Int[Array, " capacity"]] | None


def _as_groups(minima: Any) -> dict[tuple[ProcessName, ...], float]:
    """Return `minima` with a tuple of processes as each key."""
    if not isinstance(minima, Mapping):
        raise ArgumentError(
            'min_effective_counts must map processes to counts, as in {("ttbar", "wjets"): 25}; '
            f"got {minima!r}."
        )
    return {
        tuple(key) if isinstance(key, tuple | frozenset) else (key,): minimum
        for key, minimum in minima.items()
    }


class BinConstraints(eqx.Module):
    """Lower bounds that every bin of a fitted quantizer satisfies on the training rows.

    Pass it as `constraints` to `fit_quantizer` or `analysis.optimize_binning`. All arguments are
    keyword-only.

    Attributes:
        min_weight: The minimum total weight of a bin.
        min_effective_count: The minimum effective sample size of a bin, `(Σw)² / Σw²`.
        min_yields: Maps a process name to that process's minimum total weight in a bin. It
            requires a `ScoreSample` with `processes`.
        min_effective_counts: Maps a process, or a tuple of processes, to their minimum effective
            sample size in a bin. Only `analysis.optimize_binning` supports it.

    Raises:
        ArgumentError: If `min_yields` or `min_effective_counts` is not a mapping.
        ContractError: If a bound is not a finite, nonnegative scalar.

    Examples:
        >>> import scorequant_jax as sq
        >>> constraints = sq.BinConstraints(min_effective_count=10, min_yields={"background": 1})
        >>> constraints.min_yields
        {'background': 1}
    """

    min_weight: float
    min_effective_count: float
    min_yields: Mapping[ProcessName, float]
    min_effective_counts: Mapping[tuple[ProcessName, ...], float]

    # Handwritten, because Equinox's constructor sorts the keys, which may mix strings and tuples.
    def __init__(
        self,
        *,
        min_weight: float = 0.0,
        min_effective_count: float = 0.0,
        min_yields: Mapping[ProcessName, float] | None = None,
        min_effective_counts: Mapping[ProcessName, float] | None = None,
    ):
        self.min_weight, self.min_effective_count = min_weight, min_effective_count
        self.min_yields = {} if min_yields is None else min_yields
        self.min_effective_counts = _as_groups(
            {} if min_effective_counts is None else min_effective_counts
        )

    def __check_init__(self):
        if not isinstance(self.min_yields, Mapping):
            raise ArgumentError(
                'min_yields must map processes to yields, as in {"background": 1}; '
                f"got {self.min_yields!r}."
            )
        values = self._stack_values(np.float64)
        if values.ndim != 1 or not (
            isinstance(values, Tracer) or (np.isfinite(values) & (values >= 0)).all()
        ):
            raise ContractError(f"Each minimum must be a finite scalar >= 0; got {self}.")

    def _to_arrays(self, table: Table, processes: Processes | None) -> ConstraintArrays:
        """Convert the constraints to arrays with the dtype and layout of `table`."""
        if self.min_effective_counts:
            raise RefusalError(
                "fit_quantizer does not support min_effective_counts. Use "
                "sq.analysis.optimize_binning, or min_effective_count for all processes together."
            )
        values = jnp.asarray(self._stack_values(table.dtype))
        if not self.min_yields:
            return ConstraintArrays(values, np.zeros(0, np.int32), None)
        if processes is None:
            raise ContractError("min_yields requires processes. Pass ScoreSample(..., processes=).")
        codes = np.array([processes.code(name) for name in self.min_yields], np.int32)
        return ConstraintArrays(values, codes, pad_array(processes.codes, table.layout))

    def _stack_values(self, dtype: Any) -> Any:
        values = [self.min_weight, self.min_effective_count, *self.min_yields.values()]
        values += self.min_effective_counts.values()
        if any(isinstance(value, Tracer) for value in values):
            return jnp.array(values, jax.dtypes.canonicalize_dtype(dtype))
        return inputs.as_floats(values, "constraints", dtype)
