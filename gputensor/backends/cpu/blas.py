"""Holding BLAS to one thread while we call it, and giving it back to the user's NumPy afterwards.

Its own threads make the bits of a product depend on their number. They also spin after each
product on the cores that the next op needs, and on a busy machine are slower than one.
"""

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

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
