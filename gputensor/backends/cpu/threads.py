"""Running large work on several threads, with the same bits for any number of them."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gputensor.backends.cpu.arrays import BLOCK
from gputensor.core.concurrency import uninterrupted
from gputensor.core.dtypes import Array
from gputensor.core.layout import Shape, ceil_div

# Holding BLAS to one thread while we call it, and giving it back to the user's NumPy afterwards.
#
# Its own threads make the bits of a product depend on their number. They also spin after each
# product on the cores that the next op needs, and on a busy machine are slower than one.

Result = TypeVar("Result")

_lock = threading.Lock()
_callers: set[int] = set()
_shared_counts: dict[Any, int] = {}  # to restore, of libraries with one count for all threads


def with_serial_blas(work: Callable[..., Result], *arguments: Any) -> Result:
    """Calls may nest, and come from several threads: the last to end restores the count."""
    caller = threading.get_ident()
    if caller in _callers:
        return work(*arguments)
    own_counts: dict[Any, int] = {}
    try:
        with _lock:
            _callers.add(caller)
            for library in _libraries():
                if (count := library.get_num_threads()) not in (1, None):
                    (own_counts if _counts_by_thread(library) else _shared_counts)[library] = count
                    _set_count(library, 1)
        return work(*arguments)
    finally:
        with _lock:
            _callers.discard(caller)
            for counts in (own_counts,) if _callers else (own_counts, _shared_counts):
                for library, count in counts.items():
                    _set_count(library, count)
                counts.clear()  # only now, so that after Ctrl-C the next call restores them


def _counts_by_thread(library: Any) -> bool:
    return library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp"


def _set_count(library: Any, count: int) -> None:
    library.set_num_threads(count)
    if hasattr(library, "clear_controlling_thread"):  # or threadpoolctl would ignore other threads
        library.clear_controlling_thread()


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    libraries: list[Any] = ThreadpoolController().select(user_api="blas").lib_controllers
    return libraries


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.Lock()
    _callers.intersection_update([threading.get_ident()])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


# Sharing large work among threads. NumPy lets go of the GIL inside each call on a large array.

Item = TypeVar("Item")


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


class _ThreadPool:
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


_pool = _ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pool.dismiss,
        after_in_parent=_pool.in_use.release,
        after_in_child=_pool.in_use.release,
    )


# Cutting large work into blocks, for the cache and the threads, by its shape alone.

Index: TypeAlias = tuple[int | slice, ...]

# Elements that a thread takes at once. With fewer, threads spend their time passing the GIL.
SHARE = 4 * BLOCK
# The same for work of a single quick pass, which has no use for the cache.
SINGLE_PASS_SHARE = 4 * SHARE


def cut(size: int, most: int) -> list[slice]:
    """The fewest slices of up to `most`, of about one length."""
    length = ceil_div(size, ceil_div(size, most)) if size else 1
    return [slice(start, min(start + length, size)) for start in range(0, size, length)]


def blocks(shape: Shape, most: int = BLOCK) -> Iterator[Index]:
    dim, inner = len(shape) - 1, 1
    while dim and inner * shape[dim] <= most:
        inner *= shape[dim]
        dim -= 1
    return product(*map(range, shape[:dim]), cut(shape[dim], most // inner))


def by_rows(work: Callable[..., Result], *arrays: Array) -> list[Result]:
    """Call `work` with the same whole rows of each array. Rows lie along the first's last dim."""
    *leading, columns = arrays[0].shape
    if arrays[0].size <= SHARE or not leading:
        return [work(*arrays)]
    indexes = blocks(tuple(leading), max(SHARE // columns, 1))
    return in_parallel(lambda index: work(*[array[index] for array in arrays]), indexes)


def in_memory_order(array: Array) -> list[int]:
    """The dims, from the outermost in memory to the innermost."""
    return sorted(range(array.ndim), key=lambda dim: -array.strides[dim])
