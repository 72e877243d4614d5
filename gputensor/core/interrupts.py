"""Lets Ctrl-C wait for writes that belong together."""

# The public `signal` turns each handler into an enum member, which takes longer than a launch.
import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from signal import SIGINT, default_int_handler
from typing import TypeVar

T = TypeVar("T")


def uninterrupted(work: Callable[[], T]) -> T:
    """Raise a first Ctrl-C only after `work`. A second ends it, as it may be waiting for ever.

    A program's own handler is left alone.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or _signal.getsignal(SIGINT) is not default_int_handler:
        return work()
    pending = False

    def note(*_: object) -> None:
        nonlocal pending
        pending = not pending
        if not pending:
            raise KeyboardInterrupt

    try:
        _signal.signal(SIGINT, note)
        return work()
    finally:
        _signal.signal(SIGINT, default_int_handler)
        if pending:
            raise KeyboardInterrupt
