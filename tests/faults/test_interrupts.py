"""A real SIGINT arrives at each point where Python looks for one: a call, or a return from C."""

import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

import gputensor as gt
from gputensor.backends.cpu import threads
from gputensor.core.concurrency import uninterrupted
from gputensor.core.dispatch import is_observed
from tests.faults.training import Run


@pytest.fixture(autouse=True)
def default_handler():
    """A job in the background starts with SIGINT ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


@pytest.fixture
def stride(request):
    return 1 if request.config.getoption("--full") else 61


def interrupted(work, point):
    """Whether `work` got as far as that point."""
    points = itertools.count()

    def watch(frame, event, _):
        # A generator that is being dropped is entered once more, and no signal is handled there.
        is_point = event == "c_return" or (event == "call" and not frame.f_code.co_flags & 0x20)
        if is_point and next(points) == point:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(watch)
        work()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(points) <= point, "the interrupt was swallowed"
    return False


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_is_taken_whole_or_not_at_all(compiled, stride):
    run = Run(compiled)
    for _ in range(4):
        run.rewind()
        before = run.state()
        run.step()
    after, outcomes = run.state(), set()
    for point in itertools.count(0, stride):
        run.rewind()
        if not interrupted(run.step, point):
            break
        assert run.state() in (before, after) and gt.is_grad_enabled(), point
        outcomes.add(run.state() == after)
    assert outcomes == {False, True} and run.state() == after


def test_backward_leaves_recording_on_and_the_next_one_right():
    x = gt.tensor([1.0, 2.0], requires_grad=True)
    for point in itertools.count():
        if not interrupted((x * x).sum().backward, point):
            break
        assert (x * x).sum().backward()[x].tolist() == [2, 4]
    assert point > 50


def test_backward_through_a_checkpoint_does_not_leave_the_generator_rewound():
    x = gt.ones(2, requires_grad=True)

    def loss():
        gt.manual_seed(0)
        return gt.checkpoint(lambda x: x * gt.rand((2,)), x).sum() + gt.rand(())

    loss()
    following = gt.rand(()).item()
    for point in itertools.count():
        if not interrupted(loss().backward, point):
            break
        assert gt.rand(()).item() == following and not is_observed(), point


def test_a_handler_that_is_set_meanwhile_stays():
    uninterrupted(lambda: signal.signal(signal.SIGINT, signal.SIG_IGN))
    assert signal.signal(signal.SIGINT, signal.default_int_handler) is signal.SIG_IGN


def test_a_thread_that_passes_for_the_main_one_can_step(monkeypatch):
    """Before Python 3.13 the first to import `threading` does, as in an embedded interpreter."""
    monkeypatch.setattr(threading, "main_thread", threading.current_thread)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(Run(compiled=False).step).result()


def test_a_second_interrupt_at_any_point_leaves_pythons_handler():
    """Setting a handler first runs the old one, if a signal is waiting."""

    def work():
        with suppress(KeyboardInterrupt):
            uninterrupted(partial(signal.raise_signal, signal.SIGINT))

    for point in range(30):
        points = itertools.count()

        def watch(frame, event, _, points=points, point=point):
            if event in ("call", "c_call") and next(points) == point:
                signal.raise_signal(signal.SIGINT)

        with suppress(KeyboardInterrupt):
            sys.setprofile(watch)
            work()
            sys.setprofile(None)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, point


def test_a_second_interrupt_does_not_wait():
    reached = []

    def work():
        for number in range(3):
            reached.append(number)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        uninterrupted(work)
    assert reached == [0, 1]


def test_a_step_that_fails_among_its_writes_says_so(monkeypatch):
    run = Run(compiled=False)
    monkeypatch.setattr(gt.optim.Muon, "_update", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="may have updated only some parameters"):
        run.step()


def test_the_pool_knows_a_worker_that_was_starting(monkeypatch):
    pool, start = threads._ThreadPool(), threading.Thread.start
    monkeypatch.setattr(
        threading.Thread, "start", lambda t: (start(t), signal.raise_signal(signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        pool._hire(1)
    assert len(pool._workers) == 1
    pool.dismiss()
