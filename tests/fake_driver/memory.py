"""Device and pinned memory, both of which are host memory here."""

import bisect
from dataclasses import dataclass

import numpy as np

from tests.fake_driver.errors import Failure, Misuse, Status

PINNED = -1  # in place of a device's number
_ALIGNMENT = 512
_POISON = 0xFF  # NaN as any float


@dataclass(eq=False)
class Block:
    start: int
    end: int
    device: int
    freed: bool = False


class Blocks:
    """Ranges of addresses that do not overlap. A new one replaces those that it meets."""

    def __init__(self):
        self._blocks = []

    def add(self, block):
        first = bisect.bisect_right(self._blocks, block.start, key=lambda each: each.end)
        last = bisect.bisect_left(self._blocks, block.end, key=lambda each: each.start)
        self._blocks[first:last] = [block]
        return block

    def find(self, address):
        at = bisect.bisect_right(self._blocks, address, key=lambda each: each.end)
        found = self._blocks[at : at + 1]
        return found[0] if found and found[0].start <= address else None


class Memory:
    def __init__(self, device_count, capacity):
        self.capacity = capacity
        self.used = dict.fromkeys([*range(device_count), PINNED], 0)
        self.allocations = Blocks()
        self.loans = Blocks()  # the parts of allocations that CuPy's pool has handed out
        self._buffers = []  # never released, so that no address is ever valid twice

    def check_room(self, nbytes, device):
        if device != PINNED and self.used[device] + nbytes > self.capacity:
            raise Failure(Status.OUT_OF_MEMORY)

    def allocate(self, nbytes, device):
        self.check_room(nbytes, device)
        self.used[device] += nbytes
        self._buffers.append(np.full(nbytes + _ALIGNMENT, _POISON, np.uint8))
        start = -(-self._buffers[-1].ctypes.data // _ALIGNMENT) * _ALIGNMENT
        return self.allocations.add(Block(start, start + nbytes, device)).start

    def free(self, block):
        block.freed = True
        self.used[block.device] -= block.end - block.start

    def is_pinned(self, address):
        block = self.allocations.find(address)
        return block is not None and block.device == PINNED

    def check(self, start, end, device):
        """Return the allocation that holds these bytes, if work on `device` may be given them."""
        allocation = self.allocations.find(start)
        if allocation is None:
            raise Misuse(f"{start:#x} is not allocated")
        if allocation.device != device:
            raise Misuse(f"a buffer of device {allocation.device} is used on device {device}")
        for block in filter(None, (allocation, self.loans.find(start))):
            if block.freed:
                raise Misuse("a buffer is used after it was freed")
            if end > block.end:
                raise Misuse(f"an access runs {end - block.end} bytes past its buffer")
        return allocation
