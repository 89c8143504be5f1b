"""The status codes that replace exceptions in traced calls."""

import enum
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from scorequant_jax._base.errors import ContractError, RefusalError, ScoreQuantError


class Status(enum.IntEnum):
    """The codes in a result's `status` array, which a traced call returns instead of raising.

    Unless the status is `OK`, the result's floats are NaN and its labels are -1.

    Attributes:
        OK: Every check passed.
        BAD_WEIGHT: A weight is NaN or infinite.
        NEGATIVE_WEIGHT: A weight is negative, and the solver requires non-negative weights.
        NO_WEIGHT: All weights are 0.
        BAD_SCORE: A row with nonzero weight has a NaN or infinite score.
        NO_INFORMATION: All scores are 0.
        ILL_CONDITIONED: The dtype cannot resolve a direction of the scores.
        BAD_LABEL: A label is outside `[0, n_bins)`.
        BAD_RESPONSIBILITY: A row of responsibilities is not a probability distribution.
        INTEREST_UNIDENTIFIED: A column of interest is 0 or linearly dependent on other columns.
        TOO_FEW_BINS: `n_bins` is too small for a determinant criterion at the rank of the scores.
        TOO_FEW_ROWS: There are fewer than `n_bins` distinct rows with positive weight.
        SINGULAR: The binned information matrix is singular.
        UNSTABLE: The partition is not exchange-stable, so it has no equivalent quantizer.
        NO_FINITE_OBJECTIVE: No candidate quantizer has a finite objective and no empty bin.
        NOT_SCALAR: `ScalarDPConfig` received scores of rank greater than 1.
        BAD_RULE: A layer has NaN or infinite parameters.
        BAD_PRIOR: The prior is not a finite, symmetric, positive semidefinite matrix.
        INDEFINITE: Negative weights make the unbinned information matrix indefinite.
        CANCELLED_BIN: The signed weights in a bin sum to 0 or less.
        BAD_ROUTING: A row with nonzero weight has a NaN or infinite routing score.
        UNMET_CONSTRAINTS: No candidate quantizer satisfies the `BinConstraints`.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> scores[37, 2] = np.nan
        >>> evaluate = jax.jit(sq.information_report, static_argnames="n_bins")
        >>> report = evaluate(scores, np.arange(400) % 6, n_bins=6)
        >>> sq.Status(int(report.status)).name
        'BAD_SCORE'
    """

    OK = 0
    BAD_WEIGHT = 1
    NEGATIVE_WEIGHT = 2
    NO_WEIGHT = 3
    BAD_SCORE = 4
    NO_INFORMATION = 5
    ILL_CONDITIONED = 6
    BAD_LABEL = 7
    BAD_RESPONSIBILITY = 8
    INTEREST_UNIDENTIFIED = 9
    TOO_FEW_BINS = 10
    TOO_FEW_ROWS = 11
    SINGULAR = 12
    UNSTABLE = 13
    NO_FINITE_OBJECTIVE = 14
    NOT_SCALAR = 15
    BAD_RULE = 16
    BAD_PRIOR = 17
    INDEFINITE = 18
    CANCELLED_BIN = 19
    BAD_ROUTING = 20
    UNMET_CONSTRAINTS = 21

    def _create_error(
        self, first: int = 0, second: int = 0, names: tuple[str, ...] | None = None
    ) -> ScoreQuantError:
        """Return the exception of an eager call, from the two arguments of its message."""
        error_type = RefusalError if self in _REFUSAL_MESSAGES else ContractError
        template = (_CONTRACT_MESSAGES | _REFUSAL_MESSAGES)[self]
        column = repr(names[second]) if names and second < len(names) else second
        error = error_type(template.format(first=first, second=second, column=column))
        error.status = self
        return error


# The message template of each status, by exception type. `first` and `second` are the message
# arguments in a `StatusRecord`. `column` is the name of column `second`, or else its index.
_CONTRACT_MESSAGES = {
    Status.BAD_WEIGHT: (
        "weights[{first}] is not finite. Replace the value, or set it to 0 to exclude the row."
    ),
    Status.NEGATIVE_WEIGHT: (
        "weights[{first}] is negative, so this solver could cancel a bin's weight and report "
        "unbounded information. For signed weights, use fit_quantizer with SoftVoronoiConfig "
        "and any criterion except NormalizedTrace."
    ),
    Status.NO_WEIGHT: "all weights are 0, which leaves 0 rows. Set a weight above zero.",
    Status.BAD_SCORE: (
        "scores[{first}, {column}] is not finite (NaN or inf). "
        "Replace the value or set weights[{first}] = 0."
    ),
    Status.NO_INFORMATION: "all scores are 0 (rank 0) and carry no information.",
    Status.BAD_LABEL: (
        "the label of row {first} is outside the {second} bins. Use 0 <= label < n_bins={second}."
    ),
    Status.BAD_RESPONSIBILITY: (
        "row {first} of responsibilities must be finite, be non-negative and sum to 1."
    ),
    Status.TOO_FEW_ROWS: (
        "n_bins={second}, but there are only {first} distinct rows with positive weight at this "
        "precision. Use n_bins <= {first}."
    ),
    Status.NOT_SCALAR: (
        "ScalarDPConfig requires scores of rank 1; got rank {first}. Use DExchangeConfig."
    ),
    Status.BAD_PRIOR: (
        "prior must be symmetric, positive semidefinite and finite at this precision."
    ),
    Status.BAD_ROUTING: (
        "routing_scores[{first}] is not finite. Replace the values or set weights[{first}] = 0."
    ),
}
_REFUSAL_MESSAGES = {
    Status.ILL_CONDITIONED: (
        "scores[:, {column}] cannot be resolved at this precision, because a few very large scores "
        "or weights dominate the information matrix. Pass float64, or remove the outlier rows."
    ),
    Status.INTEREST_UNIDENTIFIED: (
        "column {column} is of interest, but it is 0 or a linear combination of other columns, so "
        "its profiled information is 0. Change interest, or drop the dependent columns."
    ),
    Status.TOO_FEW_BINS: (
        "a determinant criterion requires at least {first} bins for scores of rank {second} "
        "(the rank, plus 1 if the scores have zero mean). Use n_bins >= {first}."
    ),
    Status.SINGULAR: (
        "the binned information matrix is singular: the bin means do not span the scores. "
        "Increase n_bins, use other initial labels, or pass float64."
    ),
    Status.UNSTABLE: (
        "the partition is not exchange-stable, so no quantizer is guaranteed to reproduce its "
        "labels. Solve again with max_iter=None."
    ),
    Status.NO_FINITE_OBJECTIVE: (
        "no candidate quantizer has a finite objective and no empty bin. A criterion that requires "
        "full rank needs n_bins >= the rank of scores. Decrease n_bins if routing_scores has few "
        "distinct values or the background has few events."
    ),
    Status.BAD_RULE: (
        "the layer's parameters are not finite, so it defines no quantizer. Training has diverged."
    ),
    Status.INDEFINITE: (
        "negative weights make the unbinned information matrix indefinite, so retention is "
        "undefined. Simulate more events."
    ),
    Status.CANCELLED_BIN: (
        "the signed weights in bin {first} sum to 0 or less, so its information is undefined. "
        "Decrease n_bins, or fit the bins with SoftVoronoiConfig."
    ),
    Status.UNMET_CONSTRAINTS: (
        "the constraints cannot be met: no candidate quantizer satisfies them in all {first} bins. "
        "Decrease n_bins, especially if there are few distinct rows, or lower the minimums."
    ),
}


class StatusRecord(eqx.Module):
    """The first failed check, stored in an array so that traced code can return it.

    Attributes:
        record: `[status, first, second]`: the `Status` code and the two arguments of its message.
    """

    record: Int[Array, "3"] | Any  # a NumPy array in a result that was copied to the host

    @classmethod
    def create_ok(cls) -> Self:
        """Create a record whose status is `Status.OK`."""
        return cls(jnp.zeros(3, jnp.int32))

    @property
    def status(self) -> Int[Array, ""]:
        """The `Status` code."""
        return self.record[..., 0]

    @property
    def is_ok(self) -> Bool[Array, ""]:
        """Whether every check passed."""
        return self.status == Status.OK.value

    def fail_if(
        self, failed: ArrayLike, status: Status, first: ArrayLike = 0, second: ArrayLike = 0
    ) -> Self:
        """Return a record of `status` if `failed` is true. An earlier failure takes precedence."""
        index = jnp.arange(3)
        arguments = jnp.where(index == 1, *(jnp.asarray(n, jnp.int32) for n in (first, second)))
        record = jnp.where(index == 0, status.value, arguments)
        return type(self)(jnp.where(self.is_ok & failed, record, self.record))

    def mask_if_failed[Tree](self, tree: Tree) -> Tree:
        """Return `tree`, with floats set to NaN, integers to -1 and bools to False on failure."""

        def mask_leaf(leaf: Any) -> Any:
            if not eqx.is_array(leaf):
                return leaf
            is_ok = self.is_ok.reshape(self.is_ok.shape + (1,) * (leaf.ndim - self.is_ok.ndim))
            if leaf.dtype == bool:
                return leaf & is_ok
            return jnp.where(is_ok, leaf, jnp.nan if leaf.dtype.kind == "f" else -1)

        return jax.tree.map(mask_leaf, tree, is_leaf=lambda node: isinstance(node, StatusRecord))

    def raise_if_failed(self, names: tuple[str, ...] | None = None) -> None:
        """Raise the exception of the status, or of the first failed member of a batch."""
        for index, (code, *arguments) in enumerate(np.asarray(self.record).reshape(-1, 3).tolist()):
            if code != Status.OK:
                error = Status(code)._create_error(*arguments, names=names)
                if self.record.ndim > 1:
                    error.args = (f"batch member {index}: {error}",)
                raise error


class StatusMixin:
    """Adds `status` and `raise_for_status` to a result, because a traced call cannot raise."""

    status_record: StatusRecord
    parameter_names: tuple[str, ...] | None

    def __hash__(self) -> int:
        return id(self)  # `jax.jit(quantizer.predict_scores)` needs a hash; arrays are unhashable

    @property
    def status(self) -> Int[Array, ""]:
        """The `Status` code: `Status.OK` (0) on success. Under `vmap`, one code per member."""
        return self.status_record.status

    def raise_for_status(self) -> None:
        """Raise the exception that an eager call would have raised, unless `status` is `OK`.

        Call this outside `jit` and `vmap`. For a batch, it reports the first failed member.

        Raises:
            ContractError: If the traced call received invalid values.
            RefusalError: If a guarantee does not hold for the traced call's input.

        Examples:
            >>> import jax
            >>> import numpy as np
            >>> import scorequant_jax as sq
            >>> scores = np.random.default_rng(0).normal(size=(400, 3))
            >>> scores[37, 2] = np.nan
            >>> evaluate = jax.jit(sq.information_report, static_argnames="n_bins")
            >>> report = evaluate(scores, np.arange(400) % 6, n_bins=6)
            >>> try:
            ...     report.raise_for_status()
            ... except sq.ContractError as error:
            ...     print(error)
            scores[37, 2] is not finite (NaN or inf). Replace the value or set weights[37] = 0.
        """
        self.status_record.raise_if_failed(self.parameter_names)
