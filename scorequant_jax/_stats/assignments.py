"""The validation of labels and responsibilities."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._kernels.blocks import NO_INDEX
from scorequant_jax._kernels.table import Table

type Assignments = Int[Array, " n"] | Float[Array, "n k"]

_TOLERANCE_EPSILONS = 2.5  # the rounding error of a softmax in half precision: 0.02 in bfloat16
_MIN_TOLERANCE = 1e-4  # that of a sum over many bins in float32, even if it is cast to float64


def is_valid_responsibility(rows: Float[Array, "n k"], *, normalized: bool) -> Bool[Array, " n"]:
    """Return which rows are finite and nonnegative and, if `normalized`, sum to 1.

    The tolerance follows `rows.dtype`, so pass the rows before promoting them.
    """
    tolerance = max(_TOLERANCE_EPSILONS * float(jnp.finfo(rows.dtype).eps), _MIN_TOLERANCE)
    rows = rows.astype(jnp.float32) if rows.itemsize < 4 else rows
    is_valid = ((rows > -tolerance) & (rows < jnp.inf)).all(1)
    if normalized:
        is_valid &= jnp.abs(rows.sum(1) - 1) < tolerance
    return is_valid


def promote_assignments(assignments: Assignments, table: Table) -> Assignments:
    """Return responsibilities in the table's dtype. Labels are unchanged."""
    return assignments if assignments.ndim == 1 else assignments.astype(table.dtype)


def check_assignments(
    table: Table,
    assignments: Assignments,
    n_bins: Int[Array, ""] | int,
    status: StatusRecord,
    *,
    normalized: bool = True,
) -> StatusRecord:
    """Record the first weighted row with an invalid label or invalid responsibilities."""
    table, assignments = lax.stop_gradient((table, assignments))

    def flag_block(block: Array) -> Array:
        values = table.read(assignments, block)
        if values.ndim == 1:
            is_valid = (values >= 0) & (values < n_bins)
        else:
            is_valid = is_valid_responsibility(values, normalized=normalized)
        return ~is_valid & (table.read_weights(block) != 0)

    row = table.find_first_row(flag_block)
    failure = Status.BAD_LABEL if assignments.ndim == 1 else Status.BAD_RESPONSIBILITY
    return status.fail_if(row != NO_INDEX, failure, row, n_bins)
