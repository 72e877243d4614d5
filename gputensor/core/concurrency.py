"""Keeps state whole among threads, and when a fork or a Ctrl-C comes in the middle of a change."""

from __future__ import annotations

# The public `signal` turns each handler into an enum member, which takes longer than a launch.
import _signal  # type: ignore[import-not-found]
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from signal import SIGINT, default_int_handler
from typing import Any, TypeVar

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


@contextmanager
def setting(state: object, **values: object) -> Iterator[None]:
    """Give some attributes, such as a thread's, other values for a block."""
    outer = {name: getattr(state, name) for name in values}
    try:
        vars(state).update(values)
        yield
    finally:
        vars(state).update(outer)


def new_lock() -> threading.RLock:
    """One that a forked child can take, though it lacks the thread that held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _free_in_child() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):  # it is free, or this thread's to release
            lock.release()
        else:
            lock._at_fork_reinit()  # as `logging` and `threading` do


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)


T = TypeVar("T")


class _Waiting:
    """The handler that stands in for Python's own."""

    pending = False

    def __call__(self, *_: object) -> None:
        self.pending = not self.pending
        if not self.pending:
            self.withdraw()  # as this may be raised in the middle of the last withdrawal
            raise KeyboardInterrupt

    def withdraw(self) -> None:
        if _signal.getsignal(SIGINT) is self:
            _signal.signal(SIGINT, default_int_handler)


def uninterrupted(work: Callable[[], T]) -> T:
    """Raise a first Ctrl-C only after `work`. A second ends it, as it may be waiting for ever.

    A program's own handler is left alone.
    """
    if _signal.getsignal(SIGINT) is not default_int_handler:
        return work()
    waiting = _Waiting()
    try:
        try:  # noqa: SIM105 (`suppress` takes as long as the rest)
            _signal.signal(SIGINT, waiting)
        except ValueError:  # not the main thread, which `threading` may mistake when embedded
            pass
        return work()
    finally:
        waiting.withdraw()
        if waiting.pending:
            raise KeyboardInterrupt
