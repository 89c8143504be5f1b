"""Dimensionality reduction of a candidate's embeddings."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from scorequant_jax._base.columns import validate_names
from scorequant_jax._base.errors import ArgumentError, ContractError
from scorequant_jax.selection.clustering.geometry import Points
from scorequant_jax.selection.clustering.metrics import validate_points

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

type ReducerLike = BaseEstimator | type | Callable[[int], object]
"""An estimator or class with `n_components`, or a function from a dimension to a transformer."""

UNREDUCED = "none"
"""The reducer name of a candidate that is clustered in all its columns."""


def count_columns(table: Any) -> int:
    """Return the column count of `table`. A vector is one column."""
    return np.shape(table)[1] if np.ndim(table) > 1 else 1


def resolve_dimensions(n_columns: int, dimensions: Sequence[int | None]) -> list[int]:
    """Clip `dimensions` to `n_columns` and deduplicate. None means all columns."""
    return list(dict.fromkeys(min(dimension or n_columns, n_columns) for dimension in dimensions))


def resolve_reducers(reducer: Any) -> dict[str | None, ReducerLike | None]:
    """Return the validated reducers by name. A single reducer has the name None."""
    reducers: dict[str | None, Any] = {None: reducer}
    if isinstance(reducer, Mapping):
        reducers = dict(zip(validate_names(reducer), reducer.values(), strict=True))
        if not reducers or UNREDUCED in reducers:
            raise ContractError(
                f"reducer must have at least one name, and none may be {UNREDUCED!r}; "
                f"got {list(reducers)}."
            )
    for value in reducers.values():
        _check_reducer(value)
    return reducers


def _check_reducer(reducer: ReducerLike | None) -> None:
    if not (reducer is None or callable(reducer) or "n_components" in _get_parameters(reducer)):
        raise ArgumentError(
            "reducer must be a scikit-learn style estimator with n_components, or a function "
            f"from a dimension to an object with fit_transform; got {type(reducer).__name__}."
        )


def create_reducer(reducer: ReducerLike | None, dimension: int, seed: int) -> Any:
    """Create an unfitted reducer to `dimension` columns.

    Each unset `random_state` becomes `seed`, including those of nested estimators.
    """
    from sklearn.base import clone
    from sklearn.decomposition import PCA

    reducer = PCA if reducer is None else reducer
    if not callable(reducer):
        model: Any = cast(Any, clone(reducer)).set_params(n_components=dimension)
    elif "n_components" in inspect.signature(reducer, annotation_format=Format.STRING).parameters:
        model = cast(Any, reducer)(n_components=dimension)
    else:
        model = reducer(dimension)
    for name, value in _get_parameters(model).items():
        if name.split("__")[-1] == "random_state" and value is None:
            model.set_params(**{name: seed})
    return model


def reduce_points(points: Points, dimension: int, reducer: ReducerLike | None, seed: int) -> Points:
    """Fit a new reducer on `points`, and return their embedding in `dimension` columns."""
    embedding = validate_points(create_reducer(reducer, dimension, seed).fit_transform(points))
    if embedding.shape != (expected := (len(points), dimension)):
        raise ContractError(f"reducer must return shape {expected}; got {embedding.shape}.")
    return embedding


def _get_parameters(model: Any) -> dict[str, Any]:
    return model.get_params() if hasattr(model, "get_params") else {}
