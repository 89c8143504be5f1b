"""A workaround for jaxlib's cache of converted NumPy arrays.

jaxlib keys that cache by the array's identity alone, and keeps an entry while any traced program
refers to it. An array that was traced with x64 disabled therefore stays float32 with x64 enabled,
and the reverse, although its abstract value follows the setting. The mismatch gives lowering errors
or wrong values. A view has a new identity, but the arrays that a user's function closes over can be
replaced by views only where JAX converts them.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from jax._src import dtypes

# This is private in JAX. A release without it gets no workaround.
_canonicalize_value: Any = getattr(dtypes, "canonicalize_value", None)


class CacheBypass:
    """A reentrant context in which conversions neither read nor write the cache.

    Other threads also convert views meanwhile, which gives them the same values.
    """

    def __init__(self, is_traced: Callable[[], bool]):
        self._is_traced, self._lock, self._depth = is_traced, threading.Lock(), 0

    def _canonicalize_view(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and not hasattr(value, "aval"):
            # A traced array becomes a program's constant, which must not alias the user's memory.
            value = value.copy() if self._is_traced() else value.view()
        return _canonicalize_value(value)

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            dtypes.canonicalize_value = self._canonicalize_view

    def __exit__(self, *exception_info: Any) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                dtypes.canonicalize_value = _canonicalize_value
