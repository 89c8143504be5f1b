"""The additive quantities of each event, from whose sums a binning's error and limits follow."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from scorequant_jax.analysis.events import Events, Sample
from scorequant_jax.analysis.profiling import Profile
from scorequant_jax.solvers.constraints import BinConstraints
from scorequant_jax.solvers.joint.limits import Limit, Sums
from scorequant_jax.solvers.joint.optimism import draw_folds

DEFAULT_BACKGROUND_COUNT = 25.0  # a relative simulation error of 20%
_MIN_BACKGROUND_COUNT = 4.0  # a yield that is 2 standard errors above 0
_BACKGROUND_COLUMN = 2
_VARIANCE_FLOOR = 1e-12  # relative to the largest bin; prevents division by 0 in an empty bin


class Block(NamedTuple):
    """The `values` that the rows of `sample` add to `columns` of the terms."""

    sample: Sample
    folds: Int[np.ndarray, " n"]
    columns: list[int]
    values: Float[np.ndarray, "n c"]


class Terms:
    """The layout of the terms, and the functions of their sums.

    The first `n_yield_columns` hold `w` and `w²` for all processes, for the background, and for
    each constrained group. The derivatives of `w` follow, and then sums of `|w|`.

    Attributes:
        magnitude_columns: Maps the column of each derivative that is a difference of samples, and
            so is noisy, to the column with the `|w|` of the processes that it affects.
    """

    def __init__(
        self, events: Events, interest: str, constraints: BinConstraints, mc_uncertainty: bool
    ):
        simulation, names = events.simulation, events.parameter_names
        self._events, self._constraints, self._mc_uncertainty = events, constraints, mc_uncertainty
        prior = np.array([name not in simulation._factors for name in names], float)
        self.profile = Profile(prior, names.index(interest))
        everything = np.ones(len(simulation.processes.names or ()), bool)
        is_background = simulation._factors.get(interest, ~everything) == 0
        self._groups = [everything, is_background if is_background.any() else everything]
        self._limits = [Limit(f"min_weight={constraints.min_weight:g}", constraints.min_weight, 0)]
        if minimum := constraints.min_effective_count:
            self._limits.append(Limit(f"min_effective_count={minimum:g}", minimum, 0, 1))
        for process, minimum in constraints.min_yields.items():
            self._add_limit(f"min_yields[{process!r}]", [process], minimum, False)
        for group, minimum in constraints.min_effective_counts.items():
            self._add_limit(f"min_effective_counts[{group!r}]", group, minimum, True)
        self.n_yield_columns = 2 * len(self._groups)
        self.derivative_columns = slice(self.n_yield_columns, self.n_yield_columns + len(names))
        affected = {}  # the one process that each parameter affects, or None
        for effect in events.effects:
            is_shared = effect.name in affected or effect.name in simulation.parameter_names
            affected[effect.name] = None if is_shared else effect.process
        self._affected = list(dict.fromkeys(affected.values()))
        self.magnitude_columns = {
            self._get_column(name): self.derivative_columns.stop + self._affected.index(process)
            for name, process in affected.items()
        }
        self.n_columns = self.derivative_columns.stop + len(self._affected)

    def list_blocks(self, rng: np.random.Generator) -> Iterator[Block]:
        """Yield the nominal block and then the others. All copies of an event share a fold."""
        events, nominal = self._events, self._events.nominal
        folds, weights = draw_folds(len(events.simulation.weights), rng), nominal.weights
        values = np.zeros((self.n_columns, len(weights)))
        for index, group in enumerate(self._groups):
            values[2 * index] = weights * group[nominal.processes]
            values[2 * index + 1] = values[2 * index] ** 2
        for name in events.simulation.parameter_names:
            values[self._get_column(name)] = events.simulation._differentiate(name)[nominal.events]
        for column, process in enumerate(self._affected, self.derivative_columns.stop):
            values[column] = np.abs(weights) * _select_process(nominal, process)
        for name, _, down, process in events.effects:
            if down is None:
                values[self._get_column(name)] -= weights * _select_process(nominal, process)
        yield Block(nominal, folds[nominal.events], list(range(self.n_columns)), values.T)
        for name, up, down, process in events.effects:
            for sample, factor in [(up, 1.0)] if down is None else [(up, 0.5), (down, -0.5)]:
                is_paired = process is None
                own = folds[sample.events] if is_paired else draw_folds(len(sample.events), rng)
                yield Block(sample, own, [self._get_column(name)], factor * sample.weights[:, None])

    def list_limits(self, totals: Float[np.ndarray, " t"], n_bins: int) -> list[Limit]:
        """Return the user's limits and the background's, for a channel with the sums `totals`."""
        limit = Limit("", 0, _BACKGROUND_COLUMN, _BACKGROUND_COLUMN + 1)
        if not totals[_BACKGROUND_COLUMN + 1] or n_bins == 1:
            return self._limits
        share = float(limit.compute_values(totals)) / (2 * n_bins)
        default = np.clip(share, _MIN_BACKGROUND_COUNT, DEFAULT_BACKGROUND_COUNT)
        minimum = min([float(default), *self._constraints.min_effective_counts.values()])
        description = f"an effective background count of {minimum:.3g}"
        return [*self._limits, limit._replace(description=description, minimum=minimum)]

    def compute_variances(self, sums: Sums) -> np.ndarray:
        """Return the variance of each bin's count, which is positive."""
        variances = sums[..., 0].clip(0) + self._mc_uncertainty * sums[..., 1]
        return variances + _VARIANCE_FLOOR * variances.max(initial=0) + np.finfo(float).tiny

    def standardize(self, sums: Sums, derivatives: np.ndarray) -> np.ndarray:
        """Divide `[..., 1, d]` derivatives by the standard deviation of their bin's count."""
        return derivatives / np.sqrt(self.compute_variances(sums))[..., None, None]

    def measure(self, sums: Sums) -> tuple[float, Sums]:
        """Return the log of the profiled information, and its gradient by the envelope theorem."""
        variances, derivatives = self.compute_variances(sums), sums[:, self.derivative_columns]
        factors = derivatives / np.sqrt(variances)[:, None]
        variance, direction = self.profile.compute_direction(factors)
        scores, gradient = derivatives @ direction / variances, np.zeros_like(sums)
        gradient[:, 0] = -variance * scores**2
        gradient[:, 1] = self._mc_uncertainty * gradient[:, 0]
        gradient[:, self.derivative_columns] = np.outer(2 * variance * scores, direction)
        return -float(np.log(variance)), gradient

    def _get_column(self, parameter: str) -> int:
        return self.derivative_columns.start + self._events.parameter_names.index(parameter)

    def _add_limit(
        self, argument: str, processes: Iterable[Hashable], minimum: float, is_count: bool
    ) -> None:
        codes = [self._events.simulation.processes.code(process) for process in processes]
        if minimum:
            column = 2 * len(self._groups)
            self._groups.append(np.isin(np.arange(len(self._groups[0])), codes))
            square_column = column + 1 if is_count else None
            self._limits.append(Limit(f"{argument}={minimum:g}", minimum, column, square_column))


def _select_process(sample: Sample, process: int | None) -> Bool[np.ndarray, " n"] | bool:
    return process is None or sample.processes == process
