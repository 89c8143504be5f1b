"""Cached properties for Equinox modules."""

import functools
from collections.abc import Callable
from typing import Any


class MemoMixin:
    """Stores cached values outside `__dict__`, whose size is part of a module's pytree structure.

    The values belong to one instance: copies, pickles and transformed pytrees start without them.
    """

    __slots__ = ("_memo",)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


def memoize[Owner: MemoMixin, Value](compute: Callable[[Owner], Value]) -> Callable[[Owner], Value]:
    """Cache a method that has no arguments. Apply `property` to the result."""

    @functools.wraps(compute)
    def get_value(self: Any) -> Value:
        if not hasattr(self, "_memo"):
            object.__setattr__(self, "_memo", {})
        if compute not in self._memo:
            self._memo[compute] = compute(self)
        return self._memo[compute]

    return get_value
