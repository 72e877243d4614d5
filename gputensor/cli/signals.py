"""Lets Ctrl-C and SIGTERM wait for the end of a step."""

from __future__ import annotations

import signal
import time
from types import FrameType
from typing import Self

# A wrapper such as `timeout` passes on the Ctrl-C that its child has just had from the terminal.
_ECHO_SECONDS = 1.0


class StopRequest:
    """Inside `with`, the first signal is only noted in `signal`. A second Ctrl-C interrupts."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._noted_at = 0.0

    def __enter__(self) -> Self:
        self._handlers = {n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def adopt(self, number: signal.Signals | None) -> None:
        """Take a signal that another rank has had for this one's own."""
        if number and self.signal is None:
            self._note(number, None)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal, self._noted_at = signal.Signals(number), time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._noted_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
