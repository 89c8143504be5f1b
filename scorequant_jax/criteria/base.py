"""The `Criterion` base classes."""

import abc
import enum
from functools import partial
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from scorequant_jax._base.columns import Names
from scorequant_jax._base.errors import ContractError
from scorequant_jax._base.inputs import as_floats
from scorequant_jax._base.status import Status, StatusRecord
from scorequant_jax._base.tracing import convert_like_input, use_precision
from scorequant_jax._base.typing import JsonDict
from scorequant_jax._base.user_code import UserCodeModule
from scorequant_jax._kernels.compilation import jit_kernel
from scorequant_jax._kernels.table import Table
from scorequant_jax._stats.information import Information
from scorequant_jax._stats.preparation import fit_whitening
from scorequant_jax._stats.priors import PartialPrior, as_prior, factor_prior, resolve_prior
from scorequant_jax._stats.whitening import Whitening
from scorequant_jax.criteria.tracing import is_custom, trace_criterion

type Prior = Any
"""A `PriorLike` or None when passed in. A criterion stores it converted to arrays."""


class Family(enum.Enum):
    """The groups of criteria that a solver can support. The values appear in error messages."""

    D = "DOptimality"
    PROFILED_D = "ProfiledDOptimality"
    TRACE = "NormalizedTrace"
    GENERAL = "AOptimality, EOptimality or a custom Criterion"


class Criterion(UserCodeModule):
    """Base class of objectives on the binned Fisher information. Larger values are better.

    A subclass defines `value`. `fit_quantizer` optimizes it with `SoftVoronoiConfig`. A criterion
    is an Equinox module, so its array fields can change without recompilation.

    Attributes:
        prior: A `[d, d]` information matrix, or a mapping from column to Gaussian sigma. It is
            added to the binned and unbinned information, so the weights must be expected counts.
        mc_uncertainty: Whether to count each bin's Monte Carlo error, as a likelihood fit with one
            nuisance parameter per bin does. The weights must then be expected counts.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> class FirstParameter(sq.Criterion):
        ...     def value(self, binned, full):
        ...         return binned[0, 0] / full[0, 0]
        >>> float(FirstParameter().value(np.diag([1.0, 3.0]), 4 * np.eye(2)))
        0.25
        >>> FirstParameter().to_dict()
        {'name': 'FirstParameter', 'prior': None, 'mc_uncertainty': False}
    """

    prior: Prior = eqx.field(default=None, kw_only=True, converter=as_prior)
    mc_uncertainty: bool = eqx.field(default=False, static=True, kw_only=True, converter=bool)

    _family: ClassVar[Family] = Family.GENERAL
    # Whether the objective penalizes near-singular binned information. If it does not, sampling
    # noise can dominate its value.
    _penalizes_singularity: ClassVar[bool] = False

    @abc.abstractmethod
    def value(
        self, binned: Float[ArrayLike, "d d"], full: Float[ArrayLike, "d d"]
    ) -> Float[Array, ""]:
        """Compute the objective. It must be differentiable and traceable by JAX.

        Args:
            binned: The binned information, in the units of the scores. The library adds `prior`
                before it calls this method.
            full: The unbinned information, in the same units, also with `prior` added.

        Returns:
            A scalar. Larger is better.
        """

    def measure(self, information: Information) -> Float[Array, ""]:
        """Compute the objective from whitened information. Solvers and reports call this method.

        The default converts both matrices back to the units of the scores and calls `value`.

        Args:
            information: The whitened binned and unbinned information, prior included.

        Returns:
            A scalar. Larger is better.

        Examples:
            >>> import numpy as np
            >>> import scorequant_jax as sq
            >>> class DoubledTrace(sq.NormalizedTrace):
            ...     def measure(self, information):
            ...         return 2 * super().measure(information)
            >>> round(float(DoubledTrace().value(np.diag([0.2, 0.8]), np.eye(2))), 1)
            1.0
        """
        restore = information.whitening.unwhiten_information
        return self.value(restore(information.binned), restore(information.full))

    def training_measure(self, information: Information) -> Float[Array, ""]:
        """Compute the objective that the soft solver maximizes by gradient ascent.

        The default is `measure`. Override it with a smooth surrogate if `measure` is not smooth.

        Args:
            information: The whitened binned and unbinned information, prior included.

        Returns:
            A scalar. Larger is better.

        Examples:
            >>> import scorequant_jax as sq
            >>> class MeanSurrogate(sq.EOptimality):
            ...     def training_measure(self, information):
            ...         return information.compute_retained_eigenvalues().mean()
        """
        return self.measure(information)

    def _resolve(self, names: Names, n_columns: int) -> Self:
        """Return a copy with column indices for names, and with the digest of any user's code."""
        resolved = self
        if self.prior is not None:
            prior = resolve_prior(self.prior, names, n_columns)
            resolved = eqx.tree_at(lambda c: c.prior, self, prior)
        if not is_custom(type(self)):
            return resolved
        return resolved._with_code_digest(partial(trace_criterion, resolved, n_columns))

    def to_dict(self) -> JsonDict:
        """Convert the criterion to JSON-compatible values.

        Returns:
            The class name under `"name"`, and the options `prior` and `mc_uncertainty`.
        """
        prior = self.prior
        if isinstance(prior, PartialPrior):
            prior = {"columns": list(prior.columns), "information": prior.information.tolist()}
        elif prior is not None:
            prior = prior.tolist()
        return {"name": type(self).__name__, "prior": prior, "mc_uncertainty": self.mc_uncertainty}

    def _as_kernel_argument(self, n_columns: int) -> Criterion:
        """Return an equivalent of this resolved criterion whose choice of columns is not static."""
        return self

    def _get_column_order(self, n_columns: int) -> Any:
        """Return the column order for whitening: nuisance parameters first."""
        return tuple(range(n_columns))

    def _count_nuisance(self, n_columns: int) -> int:
        """Return the number of parameters that are profiled out."""
        return 0

    def _get_interest_mask(self, n_columns: int) -> np.ndarray:
        """Return a mask of the whitened coordinates that contribute to the objective."""
        return np.arange(n_columns) >= self._count_nuisance(n_columns)


class WhitenedCriterion(Criterion):
    """Base class of criteria that define `measure`, so that units do not affect their precision."""

    @abc.abstractmethod
    def measure(self, information: Information) -> Float[Array, ""]:
        """Compute the objective from whitened information.

        Args:
            information: The whitened binned and unbinned information, prior included.

        Returns:
            A scalar. Larger is better.
        """

    def value(
        self, binned: Float[ArrayLike, "d d"], full: Float[ArrayLike, "d d"]
    ) -> Float[Array, ""]:
        """Add `prior` to both matrices and compute the objective on the range of `full`.

        Args:
            binned: The `[d, d]` binned information, without the prior.
            full: The `[d, d]` unbinned information, without the prior.

        Returns:
            A scalar. Larger is better. NaN if either matrix is not finite.

        Raises:
            ContractError: If `binned` and `full` are not square matrices of one shape.

        Examples:
            >>> import numpy as np
            >>> import scorequant_jax as sq
            >>> criterion = sq.NormalizedTrace(prior=np.eye(2))
            >>> round(float(criterion.value(np.zeros((2, 2)), np.eye(2))), 1)
            0.5
        """
        binned_array = as_floats(binned, "binned")
        full_array = as_floats(full, "full", binned_array.dtype)
        shape = binned_array.shape
        if len(shape) != 2 or not shape == shape[::-1] == full_array.shape:
            raise ContractError(
                "binned and full must be square matrices of one shape; "
                f"got binned.shape={shape}, full.shape={full_array.shape}."
            )
        with use_precision(binned_array.dtype):
            criterion = self._resolve(None, shape[0])._as_kernel_argument(shape[0])
            value = _compute_value(criterion, binned_array, full_array)
        return convert_like_input(value, like=binned_array)


@jit_kernel()
def _compute_value(criterion: Criterion, binned: Array, full: Array) -> Array:
    order = criterion._get_column_order(len(full))
    if criterion.prior is not None:
        prior = criterion.prior.astype(full.dtype)
        prior = jnp.where(factor_prior(lax.stop_gradient(prior))[1], prior, jnp.nan)
        binned, full = binned + prior, full + prior
    value = criterion.measure(Information.from_matrices(binned, full, order))
    is_finite = jnp.isfinite(binned).all() & jnp.isfinite(full).all()
    return jnp.where(is_finite, value, jnp.nan)


@jit_kernel()
def whiten_for_criterion(table: Table, criterion: Criterion) -> tuple[Whitening, StatusRecord]:
    """Validate and whiten `table`. The status fails if a parameter of interest is unidentified."""
    order = criterion._get_column_order(table.n_columns)
    whitening, status = fit_whitening(table, order, criterion.prior)
    if criterion._family is not Family.PROFILED_D:
        return whitening, status
    n_nuisance = criterion._count_nuisance(table.n_columns)
    column = jnp.where(whitening.kept[n_nuisance:], -1, whitening.order[n_nuisance:]).max()
    return whitening, status.fail_if(column >= 0, Status.INTEREST_UNIDENTIFIED, second=column)


def validate_criterion(criterion: Any, default: Criterion) -> Criterion:
    """Return `criterion` after checking its type, or `default` if it is None."""
    if criterion is not None and not isinstance(criterion, Criterion):
        raise TypeError(f"criterion must be an instance such as DOptimality(); got {criterion!r}.")
    return default if criterion is None else criterion
