"""Lets Ctrl-C wait for writes that belong together."""

# The public `signal` turns each handler into an enum member, which takes longer than a launch.
import _signal  # type: ignore[import-not-found]
from collections.abc import Callable
from signal import SIGINT, default_int_handler
from typing import TypeVar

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
