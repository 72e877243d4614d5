import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gputensor as gt
from gputensor.backends.cuda import launch
from gputensor.backends.cuda.compiling.compiler import TRITON_LOCK
from tests.faults.training import Run

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def trained(run):
    for _ in range(5):
        run.step()
    return run.state()


def test_threads_train_side_by_side():
    runs = [Run(compiled) for compiled in (False, True) * 3]
    expected, interval = [trained(run) for run in runs[:2]], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(trained, runs[2:])) == expected * 2
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("inside", ["compiled", "Triton", "generator", "heap", "faults"])
def test_a_child_is_not_left_waiting_for_a_thread_that_it_lacks(inside):
    double, entered = gt.compile(lambda x: x + x), threading.Event()
    x = gt.ones(2, device="emulated")
    double(x)
    generator = gt.Generator(0)
    lock = {
        "compiled": double._arena.lock,
        "Triton": TRITON_LOCK,
        "generator": generator._lock,
        "heap": x.device._backend.runtime._heap._lock,
        "faults": launch._lock,
    }[inside]

    def stay_inside():
        with lock:
            entered.set()
            time.sleep(0.2)

    thread = threading.Thread(target=stay_inside)
    thread.start()
    entered.wait()
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            rows = gt.randint(0, 2, (2,), generator=generator, device="emulated")
            status = int(double(x).index_select(rows, 0).tolist() != [2, 2])
        finally:
            os._exit(status)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_child_can_call_a_compiled_function_that_a_thread_was_running():
    entered, forked = threading.Event(), threading.Event()

    @gt.compile
    def double(x):
        if not entered.is_set():
            entered.set()
            forked.wait()
        return x + x

    thread = threading.Thread(target=double, args=[gt.ones(2, device="cpu")])
    thread.start()
    entered.wait()
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            status = int(double(gt.ones(2)).tolist() != [2, 2])
        finally:
            os._exit(status)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
