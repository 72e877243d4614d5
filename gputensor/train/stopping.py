"""How a signal ends a run between two steps."""

import signal
import threading
import time
from signal import Signals
from types import FrameType
from typing import Any, Self

# A wrapper such as `timeout` passes on the Ctrl-C that its child has just had from the terminal.
_ECHO_SECONDS = 1.0
# A closed terminal, and the warnings that schedulers send ahead of a time limit.
_ALSO_ENDING = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


class Stopped(KeyboardInterrupt):
    """A `signal` ended the run after `step`. If the run has a folder, that step has been saved.

    Like Ctrl-C itself, it passes through `except Exception`.
    """

    def __init__(self, message: str, signal: Signals, step: int) -> None:
        super().__init__(message)
        self.signal, self.step = signal, step


class StopRequest:
    """Inside `with`, the first signal is only noted in `signal`. A second Ctrl-C interrupts.

    The blocks may be nested.
    """

    def __init__(self) -> None:
        self.signal: Signals | None = None
        self._noted_at = 0.0
        self._handlers: list[dict[Signals, Any]] = []  # those from before each block

    def __enter__(self) -> Self:
        if not self._handlers:
            self.signal = None
        others = (getattr(signal, name) for name in _ALSO_ENDING if hasattr(signal, name))
        # Under nohup, a closed terminal must not stop the run.
        ending = [number for number in others if signal.getsignal(number) is signal.SIG_DFL]
        numbers = [signal.SIGINT, signal.SIGTERM, *ending]
        if threading.current_thread() is not threading.main_thread():  # which alone gets signals
            numbers = []
        self._handlers.append({number: signal.signal(number, self._note) for number in numbers})
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.pop().items():
            signal.signal(number, handler)

    def adopt(self, number: Signals | None) -> None:
        """Take a signal that another rank has had for this one's own."""
        if number and self.signal is None:
            self._note(number, None)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal, self._noted_at = Signals(number), time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._noted_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
