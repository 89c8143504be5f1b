"""The events of an analysis: nominal, shifted and alternative samples, and their validation."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import Names
from scorequant_jax._base.errors import ArgumentError, ContractError
from scorequant_jax._base.typing import TableLike, VectorLike
from scorequant_jax.analysis.channels import encode_channels
from scorequant_jax.analysis.simulation import Simulation, validate_vector
from scorequant_jax.analysis.templates import Templates
from scorequant_jax.sources.processes import ProcessLabels

_MIN_ALIGNMENT_ROWS, _MAX_ALIGNMENT_ROWS = 100, 4000
_MIN_RANK_CORRELATION = 0.15  # of an event's shifted and nominal outputs; 0 if misaligned
_MAX_MISSING_EVENTS = 20  # expected in a channel; a count of 0 then has a probability of 2e-9


@dataclasses.dataclass(frozen=True, eq=False)
class ShiftedEvents:
    """The nominal events again, in the same order, after a systematic shift.

    Attributes:
        outputs: `[N, m]` or `[N]` shifted outputs. A row of weight 0 may be NaN.
        weights: `[N]` shifted weights, with 0 for an event that fails the selection. Defaults to
            the nominal weights.
        channels: `[N]` shifted channel labels. Defaults to the nominal channels.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> mass = np.array([118.0, 124.0, 131.0])
        >>> up, down = (sq.analysis.ShiftedEvents(mass * scale) for scale in (1.01, 0.99))
        >>> shifts = {"energy_scale": (up, down)}
    """

    outputs: TableLike
    weights: VectorLike | None = None
    channels: ProcessLabels | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class AlternativeSample:
    """An independent simulation of one process, such as that of another generator.

    It replaces the process in all channels at +1 sigma. At -1 sigma, the difference is mirrored.

    Attributes:
        process: The label of the process.
        outputs: `[M, m]` or `[M]` outputs of its events.
        weights: `[M]` expected event counts.
        channels: `[M]` channel labels. Required if the simulation has several channels.

    Examples:
        >>> import scorequant_jax as sq
        >>> sample = sq.analysis.AlternativeSample("ttbar", [0.2, 0.7], [1.5, 1.4])
        >>> alternatives = {"generator": sample}
    """

    process: Hashable
    outputs: TableLike
    weights: VectorLike
    channels: ProcessLabels | None = None


type Shifts = Mapping[str, ShiftedEvents | tuple[ShiftedEvents, ShiftedEvents]]
type Alternatives = Mapping[str, AlternativeSample]
type Predictor = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Sample(NamedTuple):
    """The rows of a sample that have an effect. `events` holds their indices in the input."""

    events: Int[np.ndarray, " n"]
    outputs: Float[np.ndarray, "n m"]
    weights: Float[np.ndarray, " n"]
    channels: Int[np.ndarray, " n"]
    processes: Int[np.ndarray, " n"]


class Effect(NamedTuple):
    """A shift or an alternative sample.

    Attributes:
        down: None if the difference of `up` from the nominal sample is mirrored.
        process: The code of the process that an independent `up` replaces, or None for a shift.
    """

    name: str
    up: Sample
    down: Sample | None = None
    process: int | None = None


class Events:
    """The validated input of `optimize_binning`. `output_names` selects a DataFrame's columns."""

    def __init__(
        self,
        simulation: Simulation,
        outputs: TableLike,
        shifts: Shifts | None,
        alternatives: Alternatives | None,
        output_names: Names = None,
    ):
        if not isinstance(simulation, Simulation):
            raise ArgumentError(
                f"simulation must be a Simulation; got {type(simulation).__name__}."
            )
        for argument, value in ("shifts", shifts), ("alternatives", alternatives):
            if not isinstance(value, Mapping | None):
                raise ArgumentError(f"{argument} must map parameter names to samples.")
        self.simulation = simulation
        outputs, self.output_names = read_outputs(outputs, "outputs", output_names)
        self.n_columns = outputs.shape[1]
        self.nominal = self._select_rows(
            "outputs",
            outputs,
            simulation.weights,
            simulation._channel_codes,
            simulation.processes.codes,
            simulation._is_active,
        )
        self.effects = [self._read_shift(str(k), v) for k, v in (shifts or {}).items()]
        self.effects += [self._read_alternative(str(k), v) for k, v in (alternatives or {}).items()]
        names = [effect.name for effect in self.effects]
        if repeated := [name for name in names if name in simulation._factors]:
            raise ContractError(f"{repeated[0]!r} is a free factor, so it cannot move events too.")
        self.parameter_names = tuple(dict.fromkeys([*simulation.parameter_names, *names]))

    @property
    def samples(self) -> list[Sample]:
        """The nominal sample, and those of all effects."""
        varied = [x for effect in self.effects for x in (effect.up, effect.down) if x is not None]
        return [self.nominal, *varied]

    def build_templates(
        self, predict: Predictor, bin_counts: Mapping[str, int], mc_uncertainty: bool
    ) -> Templates:
        """Histogram all samples. `predict(outputs, channel_codes)` gives the bins."""
        labels = np.zeros(len(self.simulation.weights), np.int32)
        labels[self.nominal.events] = predict(self.nominal.outputs, self.nominal.channels)
        templates = self.simulation.templates(labels, bin_counts)
        nominal, variations = templates.yields, dict(templates.variations)
        offsets = np.cumsum([0, *(bin_counts[x] for x in self.simulation.channel_names)])

        def compute_change(sample: Sample, process: int | None) -> np.ndarray:
            bins = offsets[sample.channels] + predict(sample.outputs, sample.channels)
            sums = np.bincount(sample.processes * offsets[-1] + bins, sample.weights, nominal.size)
            is_varied = (np.arange(len(nominal)) == process) | (process is None)
            return is_varied[:, None] * (sums.reshape(nominal.shape) - nominal)

        for name, up, down, process in self.effects:
            up_change = compute_change(up, process)
            down_change = -up_change if down is None else compute_change(down, process)
            high, low = variations.get(name, (nominal, nominal))
            variations[name] = high + up_change, low + down_change
        return dataclasses.replace(templates, variations=variations, mc_uncertainty=mc_uncertainty)

    def _read_shift(self, name: str, value: Any) -> Effect:
        argument = f"shifts[{name!r}]"
        if isinstance(value, ShiftedEvents):
            return Effect(name, self._read_shifted(argument, value))
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        if not (is_pair and all(isinstance(part, ShiftedEvents) for part in value)):
            raise ArgumentError(
                f"{argument} must be a ShiftedEvents, or a pair (up, down) of them."
            )
        up, down = (self._read_shifted(f"{argument}[{i}]", part) for i, part in enumerate(value))
        return Effect(name, up, down)

    def _read_shifted(self, argument: str, shifted: ShiftedEvents) -> Sample:
        simulation = self.simulation
        outputs = read_outputs(shifted.outputs, f"{argument}.outputs", self.output_names)[0]
        weights, channels = simulation.weights, simulation._channel_codes
        if shifted.weights is not None:
            weights = validate_vector(shifted.weights, f"{argument}.weights", len(weights))
        if shifted.channels is not None:
            names = simulation.channel_names
            channels = encode_channels(
                shifted.channels, f"{argument}.channels", weights != 0, names
            )[0]
        processes = simulation.processes.codes
        sample = self._select_rows(f"{argument}.outputs", outputs, weights, channels, processes)
        _check_alignment(argument, self.nominal, sample)
        return sample

    def _read_alternative(self, name: str, value: Any) -> Effect:
        argument, names = f"alternatives[{name!r}]", self.simulation.channel_names
        if not isinstance(value, AlternativeSample):
            raise ArgumentError(f"{argument} must be an AlternativeSample.")
        try:
            process = self.simulation.processes.code(value.process)
        except ContractError as error:
            raise ContractError(f"{argument} has an {error}") from None
        outputs = read_outputs(value.outputs, f"{argument}.outputs", self.output_names)[0]
        weights = validate_vector(value.weights, f"{argument}.weights", len(outputs))
        channels = encode_channels(value.channels, f"{argument}.channels", weights != 0, names)[0]
        processes = np.full(len(weights), process)
        sample = self._select_rows(f"{argument}.outputs", outputs, weights, channels, processes)
        _check_coverage(argument, self.nominal, sample, process, names)
        return Effect(name, sample, None, process)

    def _select_rows(
        self,
        argument: str,
        outputs: np.ndarray,
        weights: np.ndarray,
        channels: np.ndarray,
        processes: Any,
        is_active: np.ndarray | None = None,
    ) -> Sample:
        if outputs.shape != (expected := (len(weights), self.n_columns)):
            raise ContractError(
                f"{argument} must have shape {expected}, with a row for each event in the order of "
                f"the weights; got {outputs.shape}. Give an event that is not selected weight 0."
            )
        is_active = weights != 0 if is_active is None else is_active
        check_finite(outputs, argument, is_active)
        if (unlabeled := np.flatnonzero(is_active & (channels < 0))).size:
            raise ContractError(f"event {unlabeled[0]} of {argument} has a weight but no channel.")
        events = np.flatnonzero(is_active)
        return Sample(events, outputs[events], weights[events], channels[events], processes[events])


def read_outputs(data: Any, argument: str, names: Names) -> tuple[Float[np.ndarray, "n m"], Names]:
    """Return `data` as a float64 matrix, with a DataFrame's columns selected by `names`."""
    try:
        outputs, names = inputs.as_score_matrix(data, names, min_rows=0)
    except ContractError as error:
        raise ContractError(f"{argument} is invalid: {error}") from None
    return np.asarray(outputs, np.float64), names


def check_finite(outputs: np.ndarray, argument: str, is_active: np.ndarray | bool = True) -> None:
    """Raise if an active row of `outputs` is not finite."""
    if np.isfinite(outputs).all():
        return
    if (invalid := np.flatnonzero(is_active & ~np.isfinite(outputs).all(1))).size:
        raise ContractError(
            f"{argument}[{invalid[0]}] is not finite. Replace the value, or leave the event out."
        )


def _check_coverage(
    argument: str, nominal: Sample, alternative: Sample, process: int, names: Sequence[str]
) -> None:
    """Raise if `alternative` omits a channel, where it would be an uncertainty of 100%."""
    if not len(alternative.events):
        raise ContractError(f"{argument}.weights are all 0.")
    counts = np.bincount(nominal.channels[nominal.processes == process], minlength=len(names))
    expected = counts * min(1, len(alternative.events) / max(counts.sum(), 1))
    for code in np.flatnonzero(expected > _MAX_MISSING_EVENTS).tolist():
        if code not in alternative.channels:
            raise ContractError(
                f"{argument} has no event in channel {names[code]!r}, where the simulation has "
                f"{counts[code]} of this process. It replaces the process in all channels, so add "
                "the nominal events of any channel that it should not change."
            )


def _check_alignment(argument: str, nominal: Sample, shifted: Sample) -> None:
    """Raise if, within the processes, the shifted outputs are unrelated to the nominal ones."""
    import pandas as pd  # deferred: slow to import

    common = np.intersect1d(nominal.events, shifted.events, True, return_indices=True)[1:]
    if len(common[0]) < _MIN_ALIGNMENT_ROWS:
        return
    first, second = (rows[:: len(rows) // _MAX_ALIGNMENT_ROWS + 1] for rows in common)
    processes = nominal.processes[first]
    before, after = (
        (ranks - ranks.groupby(processes).transform("mean")).to_numpy()
        for x in (nominal.outputs[first], shifted.outputs[second])
        for ranks in [pd.DataFrame(x).rank()]
    )
    norms = np.sqrt((before**2).sum(0) * (after**2).sum(0))
    correlations = (before * after).sum(0)[norms > 0] / norms[norms > 0]
    if correlations.size and np.abs(correlations).mean() < _MIN_RANK_CORRELATION:
        raise ContractError(
            f"{argument} is misaligned: its outputs are uncorrelated with the nominal outputs of "
            "the same rows. Keep the order of the events, or use an AlternativeSample."
        )
