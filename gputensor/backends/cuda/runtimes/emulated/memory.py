"""Host memory that stands in for a GPU's."""

import bisect
import weakref
from collections import deque

import numpy as np

from gputensor.backends.cuda.runtimes.emulated.values import POISON_BYTE, Array
from gputensor.core.locks import new_lock

ALIGNMENT = 512

# Freed blocks are held back for a while, or a stale address would soon name a live block again.
_QUARANTINE_BYTES = 16 << 20


class Heap:
    def __init__(self) -> None:
        self._lock = new_lock()  # the garbage collector may free a block at any point
        self._starts: list[int] = []
        self._ends: dict[int, int] = {}
        self._quarantine: deque[Array] = deque()
        self.quarantined_bytes = 0

    def allocate(self, nbytes: int) -> tuple[Array, int]:
        block = np.empty(nbytes + ALIGNMENT, np.uint8)
        block.fill(POISON_BYTE)
        unaligned = block.ctypes.data
        padding = -unaligned % ALIGNMENT
        array, start = block[padding : padding + nbytes], unaligned + padding
        with self._lock:
            self._ends[start] = start + nbytes
            bisect.insort(self._starts, start)
        weakref.finalize(array, self._free, block, start).atexit = False
        return array, start

    def holds(self, start: int, end: int) -> bool:
        """Whether these bytes lie in one live allocation."""
        with self._lock:
            position = bisect.bisect(self._starts, start)
            return position > 0 and end <= self._ends[self._starts[position - 1]]

    def shrink_quarantine(self, nbytes: int) -> None:
        with self._lock:
            while self.quarantined_bytes > nbytes:
                self.quarantined_bytes -= self._quarantine.popleft().nbytes

    def _free(self, block: Array, start: int) -> None:
        with self._lock:
            del self._starts[bisect.bisect_left(self._starts, start)]
            del self._ends[start]
            self._quarantine.append(block)
            self.quarantined_bytes += block.nbytes
            self.shrink_quarantine(_QUARANTINE_BYTES)
