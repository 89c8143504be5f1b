"""Repeated rows. A copy has distance 0, which HDBSCAN would take for infinite density."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from scorequant_jax.selection.clustering.geometry import Indices, Points

_FRACTION_BITS = 32  # Differences below 2**-32 of a column's spread are rounding error.
_MAX_SCALE_ROWS = 4096  # Enough to estimate the spread to within a factor of 2.


class Copies(NamedTuple):
    """The first occurrence of each distinct row, in order, and each row's index among them."""

    first_rows: Indices
    inverse: Indices


def snap_points(points: Points) -> Points:
    """Round each column to a fine binary grid, which removes noise in the last bits."""
    sample = points[:: len(points) // _MAX_SCALE_ROWS + 1]
    spreads = np.median(np.abs(sample - np.median(sample, axis=0)), axis=0)
    steps = np.ldexp(1.0, np.frexp(spreads)[1] - _FRACTION_BITS)
    with np.errstate(all="ignore"):
        snapped = np.rint(points / steps) * steps
    return np.where((spreads > 0) & np.isfinite(snapped), snapped, points)


def list_row_keys(points: Points) -> list[bytes]:
    """Return a hashable key per row. Equal rows have equal keys."""
    return [row.tobytes() for row in points + 0.0]  # The sum turns -0.0 into 0.0.


def find_copies(points: Points) -> Copies:
    """Group the rows of `points` that are equal up to rounding error."""
    inverse = pd.factorize(np.array(list_row_keys(snap_points(points)), object))[0]
    return Copies(np.unique(inverse, return_index=True)[1], inverse)
