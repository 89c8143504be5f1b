"""Criteria on the log determinant, which measures the volume of the confidence region."""

import dataclasses
import numbers
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from scorequant_jax._base.columns import Names, get_column_index, validate_column
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.typing import ColumnKeys, JsonDict, PriorLike
from scorequant_jax._stats.information import Information
from scorequant_jax.criteria.base import Criterion, Family, WhitenedCriterion


class DOptimality(WhitenedCriterion):
    """The default criterion: `log det I_q`, where `I_q` is the binned information.

    Use it when all parameters are of interest. Maximizing it maximizes the geometric mean
    retention. Its value is `-inf` if the bins have no information in some direction of the scores.

    Attributes:
        prior: A `[d, d]` information matrix, or a mapping from column to Gaussian sigma.
            It is added to the binned and unbinned information. See `Criterion`.
        mc_uncertainty: Whether to count each bin's Monte Carlo error. See `Criterion`.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> result = sq.fit_quantizer(sq.ScoreSample(scores), n_bins=6, criterion=sq.DOptimality())
        >>> log_det = np.linalg.slogdet(result.train_report.fisher_binned).logabsdet
        >>> bool(np.isclose(result.objective, log_det))
        True
    """

    _family: ClassVar[Family] = Family.D
    _penalizes_singularity: ClassVar[bool] = True

    def measure(self, information: Information) -> Float[Array, ""]:
        """Compute the log determinant of the binned information.

        Args:
            information: The whitened binned and unbinned information, prior included.

        Returns:
            A scalar, or `-inf` if the binned information has a lower rank than the unbinned.

        Examples:
            `value` whitens its arguments and calls this method.

            >>> import numpy as np
            >>> import scorequant_jax as sq
            >>> round(float(sq.DOptimality().value(np.diag([0.2, 0.8]), np.eye(2))), 1)
            -1.8
        """
        return information.compute_log_determinant()


class ProfiledDOptimality(WhitenedCriterion):
    """`log det` of the binned information on `interest`, with the other parameters profiled out.

    Its value is `-inf` if the bins have no information in some direction of the scores, so a
    solver never leaves a nuisance parameter unidentified.

    Args:
        interest: The parameters of interest: one column index or name, or several.
        prior: A `[d, d]` information matrix, or a mapping from column to Gaussian sigma.
            It is added to the binned and unbinned information. See `Criterion`.
        mc_uncertainty: Whether to count each bin's Monte Carlo error. See `Criterion`.

    Raises:
        ContractError: If `interest` is empty or repeats a column.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> labels = (scores > 0) @ np.array([1, 2, 4])  # one bin per octant
        >>> criterion = sq.ProfiledDOptimality(0)
        >>> sq.information_report(scores, labels, criterion=criterion).profiled.nuisance
        (1, 2)
        >>> criterion.to_dict()["interest"]
        [0]
    """

    _family: ClassVar[Family] = Family.PROFILED_D
    interest: tuple[int | str, ...] = eqx.field(static=True)

    def __init__(
        self, interest: ColumnKeys, *, prior: PriorLike | None = None, mc_uncertainty: bool = False
    ):
        columns: Any = (interest,) if isinstance(interest, str | numbers.Number) else interest
        self.interest = tuple(validate_column("a column of interest", column) for column in columns)
        self.prior, self.mc_uncertainty = prior, mc_uncertainty
        if not self.interest or len(set(self.interest)) < len(self.interest):
            raise ContractError(f"interest={interest!r} must list one or more distinct columns.")

    def measure(self, information: Information) -> Float[Array, ""]:
        """Compute the log determinant of the Schur complement of the nuisance block.

        Args:
            information: The whitened binned and unbinned information, prior included.

        Returns:
            A scalar, or `-inf` if the binned information has a lower rank than the unbinned.

        Examples:
            `value` whitens its arguments and calls this method.

            >>> import numpy as np
            >>> import scorequant_jax as sq
            >>> round(float(sq.ProfiledDOptimality(0).value(np.diag([0.2, 0.8]), np.eye(2))), 1)
            -1.6
        """
        return information.compute_log_determinant(self._count_nuisance(len(information.full)))

    def _resolve(self, names: Names, n_columns: int) -> Self:
        """Return a copy with column names replaced by column indices."""
        interest = [get_column_index(column, names, n_columns) for column in self.interest]
        indexed = dataclasses.replace(self, interest=interest)
        return super(ProfiledDOptimality, indexed)._resolve(names, n_columns)

    def to_dict(self) -> JsonDict:
        """Convert the criterion to JSON-compatible values.

        Returns:
            The entries of `Criterion.to_dict`, and `interest` as a list.
        """
        return super().to_dict() | {"interest": list(self.interest)}

    def _as_kernel_argument(self, n_columns: int) -> Criterion:
        if type(self) is not ProfiledDOptimality:  # a subclass may read `interest`
            return self
        order = np.array(self._get_column_order(n_columns), np.int32)
        options = {"prior": self.prior, "mc_uncertainty": self.mc_uncertainty}
        return _ProfiledInOrder(order, self._count_nuisance(n_columns), **options)

    def _get_column_order(self, n_columns: int) -> tuple[int, ...]:
        """Return the nuisance columns, followed by the columns of interest."""
        interest = tuple(map(int, self.interest))
        return tuple(column for column in range(n_columns) if column not in interest) + interest

    def _count_nuisance(self, n_columns: int) -> int:
        """Return the number of parameters that are profiled out."""
        return n_columns - len(self.interest)


class _ProfiledInOrder(WhitenedCriterion):
    """The form of `ProfiledDOptimality` in kernels: all choices of `interest` share a program."""

    _family: ClassVar[Family] = Family.PROFILED_D
    order: Int[np.ndarray, " d"]
    n_nuisance: int = eqx.field(static=True)

    def measure(self, information: Information) -> Float[Array, ""]:
        return information.compute_log_determinant(self.n_nuisance)

    def _get_column_order(self, n_columns: int) -> Any:
        return self.order

    def _count_nuisance(self, n_columns: int) -> int:
        return self.n_nuisance
