"""Sharing large work among threads. NumPy lets go of the GIL inside each call on a large array."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from gputensor.backends.cpu.blas import with_serial_blas
from gputensor.core.interrupts import uninterrupted

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def thread_count() -> int:
    """OMP_NUM_THREADS, or else the number of CPUs that this process may use."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(asked) if asked.isdecimal() and int(asked) else cpus


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`[work(item) for item in items]`, shared among this thread and the pool's.

    An item should take 100 µs or more, in few NumPy calls. Cut the work by its size and never by
    `thread_count`, so that any count gives the same bits. Meanwhile BLAS has one thread, and
    NumPy gives no warnings. A call that finds the pool in use does all of its work itself.
    """
    return with_serial_blas(_share, work, list(items))


def _share(work: Callable[[Item], Result], items: list[Item]) -> list[Result]:
    if len(items) > 1 and thread_count() > 1 and not _pool.in_use.locked():
        with _pool.in_use:
            return _pool.run(work, items)
    return [work(item) for item in items]


class _Pool:
    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._workers: list[tuple[threading.Thread, threading.Lock]] = []

    def run(self, work: Callable[[Item], Result], items: list[Item]) -> list[Result]:
        pending = deque(enumerate(items))
        results: list[Any] = [None] * len(items)
        errors: dict[int, Exception] = {}

        @np.errstate(all="ignore")
        def job() -> None:
            while True:
                try:
                    number, item = pending.popleft()
                except IndexError:
                    return
                try:
                    results[number] = with_serial_blas(work, item)
                except Exception as error:
                    errors[number] = error
                    pending.clear()

        try:
            for _ in range(self._hire(min(len(items), thread_count()) - 1)):
                self._jobs.put(job)
            job()
            self._wait()
        finally:  # after Ctrl-C too, nothing may still be writing
            pending.clear()
            self._wait()
        if errors:
            raise errors[min(errors)]
        return results

    def _wait(self) -> None:
        """For the workers that have begun. One that wakes late finds nothing left to do."""
        for _, busy in self._workers:
            with busy:
                pass

    def _hire(self, wanted: int) -> int:
        with suppress(RuntimeError):  # the system has no more threads, or Python is exiting
            while len(self._workers) < wanted:
                uninterrupted(self._add_worker)  # nobody would wait for one that is not listed
        return min(wanted, len(self._workers))

    def _add_worker(self) -> None:
        busy = threading.Lock()
        worker = threading.Thread(None, self._serve, "gputensor", [busy], daemon=True)
        worker.start()
        self._workers.append((worker, busy))

    def _serve(self, busy: threading.Lock) -> None:
        while job := self._jobs.get():
            with busy:
                job()
                del job  # and with it the arrays that it holds

    def dismiss(self) -> None:
        """Before a fork, since a child has no threads. Both processes hire anew."""
        self.in_use.acquire()
        for _ in self._workers:
            self._jobs.put(None)
        while self._workers:
            self._workers.pop()[0].join()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pool.dismiss,
        after_in_parent=_pool.in_use.release,
        after_in_child=_pool.in_use.release,
    )
