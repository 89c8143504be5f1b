"""Truth-level scores and templates, from the per-event records of a simulation."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from scorequant_jax._base import inputs
from scorequant_jax._base.columns import validate_names
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.provenance import ScoreProvenance
from scorequant_jax._base.typing import ColumnKeys, TableLike, VectorLike
from scorequant_jax.analysis.channels import encode_channels, expand_by_channel
from scorequant_jax.analysis.templates import Templates
from scorequant_jax.criteria.determinant import ProfiledDOptimality
from scorequant_jax.sources.processes import Processes, ProcessLabels
from scorequant_jax.sources.samples import ScoreSample
from scorequant_jax.tasks.results import FitResult

_SIGNS = np.array([1, -1])

type Variation = VectorLike | tuple[VectorLike, VectorLike]
"""Event weights at +1 sigma, or a pair of event weights at +1 and -1 sigma."""

type Rate = float | tuple[float, float]
"""A relative uncertainty, or the pair of relative changes at +1 and -1 sigma."""


class Simulation:
    """Simulated events, and the dependence of their weights on each parameter.

    One description provides both the scores to fit the bins on and the templates of the final
    likelihood fit.

    Args:
        processes: `[N]` process labels: names or integers.
        weights: `[N]` expected event counts. They may be negative.
        channels: `[N]` channel labels: names or integers. Defaults to one channel, `"bins"`.
        factors: Free parameters with nominal value 1. Maps each to the process or processes that
            it multiplies.
        rates: Constrained parameters with nominal value 0. Maps each to the relative uncertainty
            of some processes: `{"norm": {"background": 0.1}}` scales by `exp(0.1 * norm)`. An
            asymmetric `(0.2, -0.1)` scales by 1.2 at +1 and by 0.9 at -1.
        variations: Constrained parameters with nominal value 0. Maps each to the event weights at
            +1 and -1, as `(up, down)`. A single array is `up`, with `down = 2 * weights - up`.
            A name in both `rates` and `variations` is one parameter with both effects.

    Raises:
        ContractError: If there is no parameter, a factor's name is repeated, a process is
            unknown, or an array has the wrong shape or a non-finite value.

    Examples:
        >>> import scorequant_jax as sq
        >>> processes, weights = ["signal", "background", "background"], [1.0, 4.0, 2.0]
        >>> simulation = sq.Simulation(processes, weights, factors={"mu": "signal"})
        >>> simulation.scores.tolist()
        [[1.0], [0.0], [0.0]]
        >>> simulation.sample([0.9, 0.1, 0.8]).routing_scores.shape
        (3, 1)
        >>> type(simulation.criterion("mu")).__name__
        'ProfiledDOptimality'
        >>> simulation.templates([1, 0, 1]).yields.tolist()
        [[0.0, 1.0], [4.0, 2.0]]
    """

    def __init__(
        self,
        processes: ProcessLabels,
        weights: VectorLike,
        *,
        channels: ProcessLabels | None = None,
        factors: Mapping[str, Hashable | Iterable[Hashable]] | None = None,
        rates: Mapping[str, Mapping[str, Rate] | Mapping[int, Rate]] | None = None,
        variations: Mapping[str, Variation] | None = None,
    ):
        self.weights = validate_vector(weights, "weights", None)
        self.processes = Processes.from_labels(np.asanyarray(processes), len(self.weights))
        factors, rates, variations = factors or {}, rates or {}, variations or {}
        if repeated := [name for name in factors if name in rates or name in variations]:
            raise ContractError(
                f"{repeated[0]!r} is repeated: a free factor cannot also be in rates or variations."
            )
        self.parameter_names = validate_names([*factors, *{**rates, **variations}])
        if not self.parameter_names:
            raise ContractError('at least one parameter is required, as in factors={"mu": "sig"}.')
        self._factors = {str(k): self._parse_factor(k, v) for k, v in factors.items()}
        logarithms = {str(k): self._parse_rate(k, v) for k, v in rates.items()}
        self._rates = {name: (up - down) / 2 for name, (up, down) in logarithms.items()}
        self._rate_asymmetries = {name: (up + down) / 2 for name, (up, down) in logarithms.items()}
        self._variations = {str(k): self._parse_variation(k, v) for k, v in variations.items()}
        self._is_active = self.weights != 0
        for up, down in self._variations.values():
            self._is_active |= (up != 0) | (down != 0)
        self._channel_codes, self.channel_names = encode_channels(
            channels, "channels", self._is_active, None
        )
        self._mc_uncertainty_choices: set[bool] = set()  # of the criteria that were created

    @property
    def scores(self) -> Float[np.ndarray, "n d"]:
        """Each event's `d log(weight) / d parameter`, in the order of `parameter_names`."""
        is_zero = self.weights == 0
        columns = {name: np.zeros(len(is_zero)) for name in self.parameter_names}
        for name, slopes in (self._factors | self._rates).items():
            columns[name] += slopes[self.processes.codes]
        for name, (up, down) in self._variations.items():
            if (invalid := np.flatnonzero(is_zero & ((up != 0) | (down != 0)))).size:
                raise ContractError(
                    f"weights[{invalid[0]}] is 0 but variations[{name!r}] is not, so the score is "
                    "undefined. sq.analysis.optimize_binning needs no scores."
                )
            columns[name] += (up - down) / (2 * np.where(is_zero, 1, self.weights))
        return np.column_stack(list(columns.values()))

    @property
    def prior(self) -> dict[str, float]:
        """The Gaussian sigma of each constrained parameter, which is always 1."""
        return dict.fromkeys([*self._rates, *self._variations], 1.0)

    def sample(self, routing_scores: TableLike) -> ScoreSample:
        """Create the source to fit a quantizer on.

        Args:
            routing_scores: `[N, m]` or `[N]` features from which the quantizer assigns bins, such
                as a classifier's output.

        Returns:
            A sample with the truth-level scores, weights and processes of the events.

        Raises:
            ContractError: If `routing_scores` does not have one row per event.
        """
        return ScoreSample(
            self.scores,
            self.weights,
            routing_scores=routing_scores,
            processes=self.processes,
            parameter_names=self.parameter_names,
            provenance=ScoreProvenance("exact", "truth-level, from a simulation"),
        )

    def criterion(
        self, interest: ColumnKeys, *, mc_uncertainty: bool = False
    ) -> ProfiledDOptimality:
        """Create the criterion that matches the final likelihood fit.

        Args:
            interest: The parameters of interest, by name or index. The others are profiled.
            mc_uncertainty: Whether to include the statistical uncertainty of the simulation. It
                becomes the default of `templates(...).to_pyhf`.

        Returns:
            A profiled criterion with `self.prior` as its prior.
        """
        self._mc_uncertainty_choices.add(bool(mc_uncertainty))
        return ProfiledDOptimality(interest, prior=self.prior, mc_uncertainty=mc_uncertainty)

    def templates(
        self, labels: VectorLike | FitResult, n_bins: int | Mapping[str, int] | None = None
    ) -> Templates:
        """Histogram the events of each process.

        Args:
            labels: `[N]` bin indices within each event's channel, or the result of a fit to these
                events, which also supplies `n_bins` and `mc_uncertainty`. The label of an event
                whose nominal and varied weights are 0 is ignored.
            n_bins: The number of bins, for all channels or by channel. Defaults to each channel's
                largest label plus 1.

        Returns:
            The nominal and varied histograms.

        Raises:
            ContractError: If `labels` is not `N` integers in `[0, n_bins)`.
        """
        choices = self._mc_uncertainty_choices or {False}
        if isinstance(labels, FitResult):
            choices, n_bins = {labels.criterion.mc_uncertainty}, n_bins or labels.n_bins
            labels = labels.labels
        labels = np.asarray(inputs.as_labels(labels, len(self.weights), "labels"))
        mask, channels = self._is_active, self._channel_codes
        counts = expand_by_channel(n_bins, "n_bins", self.channel_names)
        for code, (name, count) in enumerate(counts.items()):
            default = int(labels[mask & (channels == code)].max(initial=0)) + 1
            counts[name] = inputs.validate_n_bins(default if count is None else count)
        offsets = np.cumsum([0, *counts.values()])
        limits, n_total = np.diff(offsets)[channels], offsets[-1]
        if (invalid := np.flatnonzero(mask & ((labels < 0) | (labels >= limits)))).size:
            row = invalid[0]
            raise ContractError(f"labels[{row}] is out of range for n_bins={limits[row]}.")
        names = validate_names(self.processes.names or ())
        indices = (self.processes.codes * n_total + offsets[channels] + labels)[mask]

        def sum_by_bin(weights: np.ndarray) -> np.ndarray:
            return np.bincount(indices, weights[mask], len(names) * n_total).reshape(-1, n_total)

        return Templates(
            processes=names,
            yields=sum_by_bin(self.weights),
            variances=sum_by_bin(self.weights**2),
            factors=self._factors,
            rates=self._rates,
            variations={
                name: (sum_by_bin(up), sum_by_bin(down))
                for name, (up, down) in self._variations.items()
            },
            mc_uncertainty=None if len(choices) > 1 else True in choices,
            channels=counts,
            rate_asymmetries=self._rate_asymmetries,
        )

    def _differentiate(self, name: str) -> Float[np.ndarray, " n"]:
        """Return each event's `d weight / d name`, which exists even for a weight of 0."""
        slopes = (self._factors | self._rates).get(name)
        up, down = self._variations.get(name, (0, 0))
        return (up - down) / 2 + self.weights * (
            0 if slopes is None else slopes[self.processes.codes]
        )

    def _parse_factor(self, name: str, labels: Any) -> np.ndarray:
        labels = [labels] if np.isscalar(labels) else labels
        return self._parse_slopes(name, dict.fromkeys(labels, 1))

    def _parse_rate(self, name: str, values: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the logarithm of each process's factor at +1 and at -1."""
        if not isinstance(values, Mapping):
            return (slopes := self._parse_slopes(name, values)), -slopes
        ups, downs = {}, {}
        for process, size in values.items():
            argument, is_pair = f"rates[{name!r}][{process!r}]", np.ndim(size) > 0
            changes = validate_vector(np.atleast_1d(size), argument, 1 + is_pair)
            if is_pair and (changes.prod() > 0 or changes.min() <= -1):
                raise ContractError(
                    f"{argument} must be relative changes (up, down) of opposite signs and above "
                    f"-1, as in (0.2, -0.1); got {size!r}. For other effects, use variations."
                )
            ups[process], downs[process] = np.log1p(changes) if is_pair else changes[0] * _SIGNS
        return self._parse_slopes(name, ups), self._parse_slopes(name, downs)

    def _parse_slopes(self, name: str, values: Mapping[Any, float]) -> np.ndarray:
        """Return `d log(weight) / d name` for each process, from a `{process: slope}` mapping."""
        if not isinstance(values, Mapping) or not values:
            raise ContractError(f"{name!r} must name the processes it affects; got {values!r}.")
        slopes = np.zeros(len(self.processes.names or ()))
        sizes = validate_vector(list(values.values()), f"rates[{name!r}]", len(values))
        slopes[[self.processes.code(process) for process in values]] = sizes
        return slopes

    def _parse_variation(self, name: str, variation: Any) -> tuple[np.ndarray, np.ndarray]:
        argument, n_rows = f"variations[{name!r}]", len(self.weights)
        if not hasattr(variation, "__len__") or np.ndim(next(iter(variation), 0)) == 0:
            variation = (up := validate_vector(variation, argument, n_rows)), 2 * self.weights - up
        if len(variation) != 2:
            raise ContractError(f"{argument} must be one array or a pair (up, down).")
        up, down = (validate_vector(part, argument, n_rows) for part in variation)
        return up, down


def validate_vector(values: Any, argument: str, length: int | None) -> Float[np.ndarray, " n"]:
    """Return `values` as a finite float64 vector, of `length` if that is not None."""
    values = np.asarray(inputs.as_array(values, argument), np.float64)
    if values.shape != (length or max(values.size, 1),):
        raise ContractError(f"{argument} must have shape ({length or 'N'},); got {values.shape}.")
    if (invalid := np.flatnonzero(~np.isfinite(values))).size:
        raise ContractError(f"{argument}[{invalid[0]}] is not finite.")
    return values
