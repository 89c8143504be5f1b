"""The exceptions and warnings of the library."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scorequant_jax._base.status import Status


class ScoreQuantError(Exception):
    """The base class of the exceptions that this library defines.

    Attributes:
        status: The `Status` that a traced call would have returned instead of raising. None if the
            error has no status code, such as an invalid shape or option.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> scores[37, 2] = np.nan
        >>> try:
        ...     sq.fisher_information(scores)
        ... except sq.ScoreQuantError as error:
        ...     print(error.status.name)
        BAD_SCORE
    """

    status: Status | None = None
    _names_file = False  # whether the message starts with the path of the file at fault


class ContractError(ScoreQuantError, ValueError):
    """An argument has an invalid type, shape or value. This is also a `ValueError`.

    Examples:
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> scores[37, 2] = np.nan
        >>> try:
        ...     sq.fisher_information(scores)
        ... except sq.ContractError as error:
        ...     print(error)
        scores[37, 2] is not finite (NaN or inf). Replace the value or set weights[37] = 0.
    """


class ArgumentError(ContractError, TypeError):
    """An argument has the wrong type. This is also a `TypeError`."""


class RefusalError(ScoreQuantError, ValueError):
    """The input is valid, but a guarantee would not hold for it. This is also a `ValueError`.

    Examples:
        Two bins cannot retain information about three parameters.

        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> try:
        ...     sq.optimize_partition(scores, n_bins=2)
        ... except sq.RefusalError as error:
        ...     print(error.status.name)
        TOO_FEW_BINS
    """


class ScoreQuantWarning(UserWarning):
    """A result is correct, but easy to misinterpret.

    Examples:
        With `n_bins` equal to the rank, the information in the last direction is sampling noise.

        >>> import warnings
        >>> import numpy as np
        >>> import scorequant_jax as sq
        >>> scores = np.random.default_rng(0).normal(size=(400, 3))
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     result = sq.optimize_partition(scores, n_bins=3)
        >>> any(warning.category is sq.ScoreQuantWarning for warning in caught)
        True
    """
