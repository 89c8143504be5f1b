"""The history of a solver's objective."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int

from scorequant_jax._base.display import Display
from scorequant_jax._base.errors import ContractError

if TYPE_CHECKING:
    import pandas as pd


class Trace(NamedTuple):
    """The history of a solver's objective. It prints as a summary.

    Attributes:
        objective: For a hard solver, the objective after each pass over the table. For a soft
            solver, the soft objective at each step of the best initialization.
        temperatures: For a soft solver, the temperature at each step.
        hard_steps: For a soft solver, up to 16 step counts at which the quantizer is hardened.
        hard_objective: The hardened quantizer's objective at each of `hard_steps`, evaluated on
            the compressed training table.
    """

    objective: Float[Array, " steps"]
    temperatures: Float[Array, " steps"] | None = None
    hard_steps: Int[Array, " samples"] | None = None
    hard_objective: Float[Array, " samples"] | None = None

    def to_frame(self) -> "pd.DataFrame":
        """Tabulate the history.

        Returns:
            A DataFrame with one row per `step`, counted from 1, and the column `objective`. A soft
            solver adds `temperature`, and `hard_objective`, which is NaN except at `hard_steps`.

        Raises:
            ContractError: If the trace is traced or batched.
        """
        import pandas as pd  # imported lazily: it is slow to import and rarely needed

        if not self._is_single():
            raise ContractError("to_frame() takes one trace: call it outside jit, not on a batch.")
        objective = self._get_objective()
        steps = pd.RangeIndex(1, len(objective) + 1, name="step")
        frame = pd.DataFrame({"objective": objective}, steps)
        if self.temperatures is not None:
            frame["temperature"] = np.asarray(self.temperatures)
        if self.hard_objective is not None:
            hard = pd.Series(np.asarray(self.hard_objective), np.asarray(self.hard_steps))
            frame["hard_objective"] = hard[~hard.index.duplicated()]  # a failed fit has steps of -1
        return frame

    def __repr__(self) -> str:
        if self._is_single():
            return self._build_display().to_text()
        return f"Trace({', '.join(f'{name}={item!r}' for name, item in self._asdict().items())})"

    def _repr_html_(self) -> str | None:
        return self._build_display().to_html() if self._is_single() else None

    def _is_single(self) -> bool:
        """Return whether this is one concrete history, and not a tracer or a batch."""
        is_traced = any(isinstance(item, Tracer) for item in self)
        return not is_traced and getattr(self.objective, "ndim", None) == 1

    def _get_objective(self) -> np.ndarray:
        """Return `objective`, without the NaN padding of a hard solver in a traced call."""
        objective = np.asarray(self.objective)
        return objective[~np.isnan(objective)] if self.temperatures is None else objective

    def _build_display(self) -> Display:
        objective = self._get_objective()
        series = [
            ("objective", objective),
            ("temperature", self.temperatures),
            ("hard objective", self.hard_objective),
        ]
        metrics = [
            (name, f"{values[0]:.6g} to {values[-1]:.6g}")
            for name, values in series
            if values is not None and len(values)
        ]
        return Display(
            f"A trace of {len(objective):,} step{'s' * (len(objective) != 1)}", metrics, [], []
        )
