"""The CPU backend's thread pool."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from gputensor.backends.cpu.threads import in_parallel, thread_count

pytestmark = pytest.mark.usefixtures("three_threads")


def on_all_threads(work):
    """What `work()` gives on each of three threads, which must be running at once."""
    barrier = threading.Barrier(3, timeout=60)
    return in_parallel(lambda _: (barrier.wait(), work())[1], range(3))


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]}


@pytest.mark.parametrize(("asked", "count"), [("5", 5), ("4,2", 4), ("", 7), ("0", 7), ("x", 7)])
def test_the_count_follows_omp_num_threads_or_else_the_usable_cpus(monkeypatch, asked, count):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(7)), raising=False)
    thread_count.cache_clear()
    assert thread_count() == count


def test_results_come_in_order_and_work_may_nest():
    rows = in_parallel(lambda n: in_parallel(lambda m: n * m, range(4)), range(50))
    assert rows == np.outer(range(50), range(4)).tolist()


def test_workers_give_no_numpy_warnings():
    assert on_all_threads(lambda: np.float32(1) / np.float32(0)) == [np.inf] * 3


def test_blas_has_one_thread_meanwhile_and_its_own_count_afterwards():
    before = blas_threads()
    assert all(counts <= {1} for counts in on_all_threads(blas_threads))
    assert in_parallel(lambda _: blas_threads(), [0])[0] <= {1}
    assert blas_threads() == before


def test_blas_keeps_one_thread_until_the_last_caller_ends():
    before, began, other_ended = blas_threads(), threading.Event(), threading.Event()

    def outlast(_):
        began.set()
        other_ended.wait(60)
        return blas_threads()

    with ThreadPoolExecutor(1) as caller:
        [later] = in_parallel(
            lambda _: (caller.submit(in_parallel, outlast, [0]), began.wait(60))[0], [0]
        )
        other_ended.set()
    assert later.result()[0] <= {1}
    assert blas_threads() == before


def test_any_thread_can_hold_blas_to_one():
    in_parallel(abs, [0])
    with ThreadPoolExecutor(1) as caller:
        assert caller.submit(in_parallel, lambda _: blas_threads(), [0]).result()[0] <= {1}


def test_the_earliest_error_is_raised_and_the_pool_lives_on():
    def work(number):
        if number >= 10:
            raise MemoryError(number)

    with pytest.raises(MemoryError, match=r"^10$"):
        in_parallel(work, range(100))
    assert len(set(on_all_threads(threading.get_ident))) == 3


def test_ctrl_c_waits_for_the_items_that_have_begun():
    barrier, interrupted, finished = threading.Barrier(3, timeout=60), threading.Event(), []

    def work(number):
        if number < 3:
            barrier.wait()
        if threading.current_thread() is threading.main_thread():
            threading.Timer(0.1, interrupted.set).start()
            signal.raise_signal(signal.SIGINT)
        interrupted.wait()
        finished.append(number)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            in_parallel(work, range(100))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert sum(number < 3 for number in finished) == 2
    assert len(set(on_all_threads(threading.get_ident))) == 3


def test_several_threads_may_call_at_once():
    def total(n):
        return sum(in_parallel(lambda m: np.full(10_000, n * m).sum(), range(20)))

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(total, range(40))) == [n * 1_900_000 for n in range(40)]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")  # pytest's own threads
def test_both_sides_of_a_fork_have_working_pools():
    on_all_threads(threading.get_ident)
    if not (child := os.fork()):
        count = 0
        try:
            count = len(set(on_all_threads(threading.get_ident)))
        finally:
            os._exit(count)
    assert len(set(on_all_threads(threading.get_ident))) == 3
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
