"""The count of bytes that a device's tensors hold."""

import weakref
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """Bytes on one device: held by tensors now, the most they ever held, and taken from the system.

    `reserved_bytes` includes the freed blocks that a GPU keeps for reuse.
    """

    allocated_bytes: int
    peak_bytes: int
    reserved_bytes: int


class Ledger:
    """Counts owners' bytes until they die.

    A death only appends to a list. A finalizer written in Python could swallow a Ctrl-C.
    """

    def __init__(self) -> None:
        self.peak = 0
        self._held = 0
        self._sizes: dict[weakref.ref[object], int] = {}
        self._dead: list[weakref.ref[object]] = []

    def add(self, owner: object, nbytes: int) -> None:
        self._sizes[weakref.ref(owner, self._dead.append)] = nbytes
        self._held += nbytes
        if self.held() > self.peak:
            self.peak = self._held

    def held(self) -> int:
        while self._dead:
            try:
                freed = self._sizes.pop(self._dead.pop())
            except IndexError:  # another thread took the last one
                break
            self._held -= freed
        return self._held
