"""Locks that a forked child can take, though it lacks the threads that held them."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.RLock:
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
