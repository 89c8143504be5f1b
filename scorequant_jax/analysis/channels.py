"""Channel labels, and arguments that have a value for each channel."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from scorequant_jax._base.columns import format_label, validate_names
from scorequant_jax._base.errors import ContractError

DEFAULT_CHANNEL = "bins"


def encode_channels(
    labels: Any, argument: str, is_active: Bool[np.ndarray, " n"], names: Sequence[str] | None
) -> tuple[Int[np.ndarray, " n"], tuple[str, ...]]:
    """Return each row's index into the channel names, and the names.

    `names` defaults to the sorted labels of the active rows. An inactive row may have any label,
    and gets -1 if that is not a channel. `labels` may be None if there is only one channel.
    """
    import pandas as pd  # deferred: slow to import

    if labels is None:
        if names is not None and len(names) > 1:
            raise ContractError(f"{argument} is required, because the channels are {list(names)}.")
        return np.zeros(len(is_active), np.intp), tuple(names or [DEFAULT_CHANNEL])
    labels = np.asarray(labels, object if isinstance(labels, list | tuple) else None)
    if labels.shape != is_active.shape:
        raise ContractError(f"{argument} must have shape {is_active.shape}; got {labels.shape}.")
    codes, distinct = pd.factorize(labels.astype(labels.dtype.newbyteorder("=")), sort=True)
    if (missing := np.flatnonzero(is_active & (codes < 0))).size:
        raise ContractError(f"{argument}[{missing[0]}] is missing. Label every event.")
    distinct = [format_label(label) for label in distinct.tolist()]
    used = [distinct[code] for code in np.unique(codes[is_active])]
    names = validate_names(used) if names is None else tuple(names)
    _check_known(used, argument, names)
    indices = [names.index(label) if label in names else -1 for label in distinct]
    return np.array([*indices, -1])[codes], names


def expand_by_channel(value: Any, argument: str, names: Sequence[str]) -> dict[str, Any]:
    """Return a value for each of `names`, from one value for all or from a complete mapping."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    values = {format_label(label): item for label, item in value.items()}
    _check_known(list(values), argument, names)
    if missing := [name for name in names if name not in values]:
        raise ContractError(f"{argument} has no entry for the channel {missing[0]!r}.")
    return {name: values[name] for name in names}


def _check_known(labels: Sequence[str], argument: str, names: Sequence[str]) -> None:
    if unknown := [label for label in labels if label not in names]:
        raise ContractError(
            f"{argument} has the unknown channel {unknown[0]!r}. The channels are {list(names)}."
        )
