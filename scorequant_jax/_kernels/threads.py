"""Work in other threads, which stop soon after an error or Ctrl-C."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import jax

_MAX_THREADS = 8  # more are limited by the GIL, and each holds its own working arrays
_worker = threading.local()


def raise_if_cancelled() -> None:
    """In a task of `prefetch_results`, raise `CancelledError` if its result is no longer needed."""
    if hasattr(_worker, "cancelled") and _worker.cancelled.is_set():
        raise CancelledError


@contextlib.contextmanager
def prefetch_results[Result](
    compute: Callable[[int], Result], count: int, max_threads: int
) -> Iterator[Callable[[int], Result]]:
    """Yield a function that returns `compute(index)`, for increasing indices below `count`.

    With several threads, its first call starts that index and all later ones. A task must call
    `raise_if_cancelled` regularly, because leaving the context waits for it.
    """
    n_cores = os.process_cpu_count() or 1
    if min(n_cores, count, max_threads) == 1:
        yield compute
        return
    cancelled, futures = threading.Event(), dict[int, Future[Result]]()
    # One more thread than cores keeps them busy while another thread holds the GIL.
    n_threads = min(n_cores + 1, max_threads, _MAX_THREADS)
    pool = ThreadPoolExecutor(
        n_threads, initializer=lambda: setattr(_worker, "cancelled", cancelled)
    )

    def get_result(index: int) -> Result:
        if not futures:
            futures.update({later: pool.submit(compute, later) for later in range(index, count)})
        return futures[index].result()

    try:
        yield get_result
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def map_while_reading[Item, Result](
    compute: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield `compute(item)`, which runs in another thread while this one reads the next item.

    The reader stays in the calling thread, which a database connection, for one, requires.
    """
    device, uses_x64 = jax.default_device.value, jax.enable_x64.value  # both are thread-local

    def run(item: Item) -> Result:
        with jax.default_device(device), jax.enable_x64(uses_x64):
            return compute(item)

    with ThreadPoolExecutor(1) as pool:
        pending: list[Future[Result]] = []
        for item in items:
            pending.append(pool.submit(run, item))
            if len(pending) > 1:
                yield pending.pop(0).result()
        yield from (future.result() for future in pending)
