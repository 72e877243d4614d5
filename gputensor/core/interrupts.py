"""Lets Ctrl-C wait for writes that belong together."""

# The public `signal` turns each handler into an enum member, which takes longer than a launch.
import _signal  # type: ignore[import-not-found]
import ctypes
import os
from collections.abc import Callable
from signal import SIGINT, default_int_handler
from typing import TypeVar

T = TypeVar("T")

# Python cannot see a handler that C code has set, such as faulthandler's, and would drop it.
_sigaction = getattr(ctypes.pythonapi, "sigaction", lambda *_: 0)
_Action = ctypes.c_uint64 * 32  # room for any system's struct sigaction


class _Waiting:
    """The handler that stands in for Python's own."""

    pending = False

    def __init__(self) -> None:
        self._action = _Action()
        _sigaction(SIGINT, None, self._action)

    def __call__(self, *_: object) -> None:
        self.pending = not self.pending
        if not self.pending:
            self.withdraw()  # as this may be raised in the middle of the last withdrawal
            raise KeyboardInterrupt

    def withdraw(self) -> None:
        if _signal.getsignal(SIGINT) is self:
            try:
                _signal.signal(SIGINT, default_int_handler)
            finally:
                _sigaction(SIGINT, self._action, None)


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


def _withdraw_in_child() -> None:
    """It lacks the thread that would have done so."""
    if isinstance(handler := _signal.getsignal(SIGINT), _Waiting):
        handler.withdraw()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_withdraw_in_child)
