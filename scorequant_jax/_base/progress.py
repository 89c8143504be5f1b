"""A progress bar that appears only for long runs."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_DELAY_SECONDS = 2.0  # delay before the bar appears, so that short runs print nothing


@contextlib.contextmanager
def show_progress(
    description: str, unit: str, total: int | None = None
) -> Iterator[Callable[[int, str], None]]:
    """Yield `advance(count, postfix)`, which updates a bar in a terminal or a notebook."""
    start_time, bar, completed = time.perf_counter(), None, 0

    def advance(count: int, postfix: str) -> None:
        nonlocal bar, completed
        if bar is None and count and time.perf_counter() - start_time > _DELAY_SECONDS:
            bar = _create_bar(desc=description, unit=f" {unit}", total=total, initial=completed)
        completed += count
        if bar is not None:
            bar.set_postfix_str(postfix, refresh=False)
            bar.update(count)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()


@contextlib.contextmanager
def show_status(description: str) -> Iterator[None]:
    """Show `description` on the progress line during a long call that reports no progress."""
    bars = []
    options = {"desc": f"{description} ...", "bar_format": "{desc}"}
    timer = threading.Timer(_DELAY_SECONDS, lambda: bars.append(_create_bar(**options)))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        for bar in bars:
            bar.close()


def _create_bar(**options: Any) -> Any:
    from tqdm import tqdm  # lazy import: most runs finish before the bar appears

    # `disable=None` hides the bar unless stderr is a terminal, which a notebook's is not.
    return tqdm(leave=False, disable=False if "ipykernel" in sys.modules else None, **options)
