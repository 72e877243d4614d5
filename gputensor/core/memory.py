"""The count of bytes that a device's tensors hold."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType

_MOST_UNREAD = 64


@dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """Bytes on one device: held by tensors now, the most they ever held, and taken from the system.

    `reserved_bytes` includes the freed blocks that a GPU keeps for reuse.
    """

    allocated_bytes: int
    peak_bytes: int
    reserved_bytes: int


class Ledger:
    """Counts bytes from when they are taken until they are given back."""

    __slots__ = ("_freed", "_held", "_note_freed", "peak")

    def __init__(self) -> None:
        self.peak = 0
        self._held = 0
        self._freed: list[int] = []
        self._note_freed = self._freed.append

    def take(self, nbytes: int) -> Callable[[], None]:
        """Gives a finalizer that returns them. One written in Python could swallow a Ctrl-C."""
        self._held += nbytes
        # Until `held` takes off what was freed, `_held` is an upper bound.
        if (self._held > self.peak or len(self._freed) > _MOST_UNREAD) and self.held() > self.peak:
            self.peak = self._held
        return MethodType(self._note_freed, nbytes)

    def held(self) -> int:
        while self._freed:
            try:
                freed = self._freed.pop()
            except IndexError:  # another thread took the last one
                break
            self._held -= freed
        return self._held
