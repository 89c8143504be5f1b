"""Tasks in threads, and their cancellation."""

import threading
from concurrent.futures import CancelledError

import pytest

from scorequant_jax._kernels import threads


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(threads.os, "process_cpu_count", lambda: 2)


@pytest.mark.parametrize("max_threads", [1, 3])
def test_indices_before_first_request_are_not_computed(max_threads):
    computed = []

    def compute_square(index):
        computed.append(index)
        return index**2

    with threads.prefetch_results(compute_square, 5, max_threads) as get_result:
        assert [get_result(index) for index in (2, 3, 4)] == [4, 9, 16]
    assert sorted(computed) == [2, 3, 4]


def test_interrupt_cancels_running_task():
    has_started, was_cancelled = threading.Event(), threading.Event()

    def run_task(index):
        if index == 0:
            has_started.wait()
            raise KeyboardInterrupt
        has_started.set()
        with pytest.raises(CancelledError):
            while True:
                threads.raise_if_cancelled()
        was_cancelled.set()

    with pytest.raises(KeyboardInterrupt), threads.prefetch_results(run_task, 2, 2) as get:
        get(0)
    assert was_cancelled.is_set()


def test_next_item_is_read_in_calling_thread_during_computation():
    is_read, reader_threads = [threading.Event() for _ in range(4)], set()

    def read_items():
        for index in range(4):
            reader_threads.add(threading.current_thread())
            is_read[index].set()
            yield index

    def compute(index):
        assert is_read[min(index + 1, 3)].wait(10)
        return -index

    assert list(threads.map_while_reading(compute, read_items())) == [0, -1, -2, -3]
    assert reader_threads == {threading.current_thread()}
