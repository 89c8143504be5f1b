"""`optimize_binning`: fit the bins of all channels of an analysis together."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import get_column_index, validate_column, validate_integer
from scorequant_jax._base.errors import ArgumentError, ContractError, RefusalError
from scorequant_jax._base.typing import ColumnKey, TableLike, VectorLike
from scorequant_jax._kernels.prediction import Boundaries
from scorequant_jax.analysis.binning import AnalysisBinning, build_binning
from scorequant_jax.analysis.channels import expand_by_channel
from scorequant_jax.analysis.events import Alternatives, Events, Shifts
from scorequant_jax.analysis.search import Search
from scorequant_jax.analysis.simulation import Simulation, validate_vector
from scorequant_jax.analysis.storage import build_quantizer
from scorequant_jax.analysis.terms import Terms
from scorequant_jax.quantizers.quantizer import Quantizer
from scorequant_jax.solvers.constraints import BinConstraints
from scorequant_jax.solvers.joint.training import MAX_BINS, build_intervals

_TIE_MARGIN = 4 * np.finfo(np.float64).eps


@dataclasses.dataclass(frozen=True, eq=False)
class FixedBins:
    """Intervals of one output, for a channel whose bins are not to be fitted.

    Attributes:
        cut_points: The ascending boundaries between the bins. The outer bins are unbounded, and an
            output that equals a boundary goes to the lower bin.
        column: The name or index of the output.

    Examples:
        >>> import scorequant_jax as sq
        >>> n_bins = {"sr": 10, "cr": sq.analysis.FixedBins([0.3, 0.6], column=1)}
    """

    cut_points: VectorLike
    column: ColumnKey = 0


type Bins = int | FixedBins | Quantizer


def optimize_binning(
    simulation: Simulation,
    outputs: TableLike,
    *,
    interest: str,
    n_bins: Bins | Mapping[str, Bins] | Mapping[int, Bins],
    shifts: Shifts | None = None,
    alternatives: Alternatives | None = None,
    constraints: BinConstraints | None = None,
    mc_uncertainty: bool = True,
    seed: int = 0,
) -> AnalysisBinning:
    """Fit the bins of all channels, for the least error on one parameter in their combined fit.

    The fitted bins of each channel are in ascending order of signal over background. Each has an
    effective background count of at least 25. A channel with fewer than `50 * n_bins` effective
    background events needs only half of an equal share in each bin, but at least 4.

    Args:
        simulation: The events, their channels, and the parameters that change their weights.
        outputs: `[N, m]` or `[N]` values to bin on, such as a classifier's outputs: an array or a
            DataFrame. A row of weight 0 may be NaN.
        interest: The name of the parameter of interest. All others are profiled.
        n_bins: The number of bins, up to 256, for all channels or by channel. A `FixedBins` or a
            `Quantizer` instead of a number keeps those bins.
        shifts: Maps a constrained parameter to the `ShiftedEvents` at +1 and -1, as `(up, down)`.
            A single one is `up`, and is mirrored. The effects of one name add up.
        alternatives: Maps a constrained parameter to an `AlternativeSample`.
        constraints: Lower limits on every fitted bin. An entry of `min_effective_counts` that is
            below the default for the background lowers that default.
        mc_uncertainty: Whether the fit counts the simulation's statistical uncertainty.
        seed: The random seed.

    Returns:
        The bins, their templates and their sensitivity.

    Raises:
        ContractError: If an input has an invalid shape or value, a shift is misaligned, or a
            channel, process or parameter is unknown.
        RefusalError: If the constraints cannot be met, or `interest` cannot be measured.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> is_signal = np.arange(4000) < 2000
        >>> outputs = np.random.default_rng(0).normal(size=4000) + 2 * is_signal
        >>> processes, weights = np.where(is_signal, "s", "b"), np.where(is_signal, 0.02, 0.5)
        >>> up, down = (sq.analysis.ShiftedEvents(outputs + step) for step in (0.05, -0.05))
        >>> binning = sq.analysis.optimize_binning(
        ...     sq.Simulation(processes, weights, factors={"mu": "s"}),
        ...     outputs,
        ...     interest="mu",
        ...     n_bins=4,
        ...     shifts={"scale": (up, down)},
        ... )
        >>> round(binning.standard_error, 1), binning.predict_bins([-3.0, 5.0]).tolist()
        (0.4, [0, 3])
    """
    if not isinstance(constraints, BinConstraints | None):
        raise ArgumentError(f"constraints must be a BinConstraints; got {constraints!r}.")
    seed, events = (
        validate_integer("seed", seed, 0),
        Events(simulation, outputs, shifts, alternatives),
    )
    if interest not in (names := list(events.parameter_names)):
        raise ContractError(f"{interest=} is not one of the parameters {names}.")
    if not simulation.weights.any():
        raise ContractError("all weights of the simulation are 0.")
    bins = expand_by_channel(n_bins, "n_bins", simulation.channel_names)
    bins = {name: _validate_bins(f"n_bins[{name!r}]", x, events) for name, x in bins.items()}
    terms = Terms(events, interest, constraints or BinConstraints(), bool(mc_uncertainty))
    with threadpool_limits(1, "blas"):  # threads only slow down matrices this small
        fitted, error_inflation = Search(terms, bins, seed).run()
        quantizers = {
            name: x
            if isinstance(x, Quantizer)
            else build_quantizer(fitted[name], events.output_names)
            for name, x in bins.items()
        }
        binning = build_binning(events, interest, quantizers, bool(mc_uncertainty), error_inflation)
        if math.isinf(binning.template_error):
            raise RefusalError(
                f"the bins have no information on {interest=}: it changes no yield, or the free "
                "factors can mimic it. Use more bins, or constrain those factors as rates."
            )
    return binning


def _validate_bins(argument: str, value: Any, events: Events) -> int | Quantizer:
    """Return a number of bins, or a quantizer on all outputs in their order."""
    names, n_columns = events.output_names, events.n_columns
    if isinstance(value, FixedBins):
        cuts = validate_vector(value.cut_points, f"{argument}.cut_points", None)
        if (np.diff(cuts) <= 0).any():
            raise ContractError(f"{argument}.cut_points must be strictly ascending.")
        column = get_column_index(validate_column("column", value.column), names, n_columns)
        # With several columns, the bin is an argmax of sums. A margin above their rounding error
        # sends an output that equals a cut to the lower bin.
        magnitudes = np.abs(cuts).cumsum() + np.abs(cuts) * np.arange(1, len(cuts) + 1)
        offsets, slopes = build_intervals(cuts + _TIE_MARGIN * magnitudes, 2).T
        slopes = np.outer(slopes, np.arange(n_columns) == column)
        parts: Any = np.zeros(n_columns), slopes, offsets, cuts if n_columns == 1 else None
        return build_quantizer(Boundaries(*parts), names)
    if not isinstance(value, Quantizer):
        if np.ndim(value):
            raise ArgumentError(f"{argument} must be a number. Pass cut points as FixedBins(...).")
        return validate_integer(argument, value, 1, MAX_BINS)
    selection = np.eye(n_columns)
    if names and value.parameter_names:
        selection = inputs.select_columns(selection, names, value.parameter_names)
    if selection.shape[1] != value.input_dim:
        raise ContractError(
            f"{argument} takes {value.input_dim} columns, but outputs has {n_columns}."
        )
    origin, slopes, offsets, cuts = value._boundaries
    origin, slopes = selection @ np.asarray(origin), np.asarray(slopes) @ selection.T
    return build_quantizer(
        Boundaries(origin, slopes, offsets, cuts if n_columns == 1 else None), names
    )
