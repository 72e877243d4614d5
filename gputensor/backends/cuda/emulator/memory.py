"""The emulator's heap, and checked access to the memory that a launch has declared."""

import bisect
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import gcd
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl

from gputensor.backends.cuda.emulator.races import Clock, Shadow, TmaOrder, Touch, lane_numbers
from gputensor.backends.cuda.emulator.values import (
    NUMPY_TYPES,
    POISON_BYTE,
    Array,
    Handle,
    Violation,
)
from gputensor.backends.cuda.launch import VECTOR_BYTES, Access, Pointer
from gputensor.core.concurrency import new_lock
from gputensor.core.layout import Shape, span

# Host memory that stands in for a GPU's.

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


# The memory that a launch has declared, and checked access to it.

_NEEDED = {
    Touch.LOAD: Access.READ,
    Touch.STORE: Access.WRITE,
    Touch.ATOMIC: Access.READ | Access.WRITE,
}


class MemoryRegion:
    """One pointer argument's elements, at their address in this call."""

    def __init__(self, name: str, pointer: Pointer, slot_address: int) -> None:
        operand = pointer.operand
        self.name = f"`{name}`"
        self.pointer = pointer
        self.width = operand.dtype.size_in_bytes
        self.start = slot_address + operand.byte_offset
        self.end = self.start + span(operand.layout) * self.width
        self.shadow: Shadow | None = None
        self.ordering: TmaOrder | None = None
        self._is_element = _element_test(operand.shape, operand.strides)
        self._views: dict[np.dtype[Any], Array] = {}
        if operand.aligned and self.start % VECTOR_BYTES:
            raise Violation(f"false hint: {self.name} is not aligned to {VECTOR_BYTES} bytes")

    def covers(self, addresses: Array, width: int) -> Array:
        """For each address, whether the `width` bytes from it belong to the operand's elements."""
        inside: Array = (addresses >= self.start) & (addresses <= self.end - width)
        if self._is_element is not None:
            for part in range(0, width, self.width):
                inside &= self._is_element(
                    np.where(inside, (addresses + (part - self.start)) // self.width, 0)
                )
        return inside

    def reach(
        self, touch: Touch, addresses: Array, dtype: np.dtype[Any], lanes: Array, by_tma: bool
    ) -> Any:
        """Check an access to covered addresses. Returns a view of memory and indices into it."""
        if _NEEDED[touch] not in self.pointer.access:
            declared = "read" if self.pointer.access is Access.READ else "write"
            raise Violation(f"{touch} through {self.name}, which is declared {declared}-only")
        width = dtype.itemsize
        if np.bitwise_or.reduce(addresses) % width:
            raise Violation(f"misaligned {touch} of {width} bytes through {self.name}")
        if self.shadow is not None:
            self.shadow.record(touch, addresses, width, lanes, self.name)
        if self.ordering is not None:
            self.ordering.record(touch, addresses, by_tma, self.name)
        first = self.start + -self.start % width
        if dtype not in self._views:
            self._views[dtype] = _host_bytes(first, (self.end - first) // width * width).view(dtype)
        return self._views[dtype], (addresses - first) >> (width.bit_length() - 1)

    def poison(self) -> None:
        _host_bytes(self.start, self.end - self.start).fill(POISON_BYTE)


def _host_bytes(address: int, count: int) -> Array:
    interface = {"data": (address, False), "shape": (count,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@lru_cache(maxsize=1024)
def _element_test(shape: Shape, strides: Shape) -> Callable[[Array], Array] | None:
    """Tells the offsets in a layout's span that are elements from its gaps. None if it has none."""
    dims = sorted((stride, size) for size, stride in zip(shape, strides) if size > 1 and stride)
    extent, has_gaps, nested = 1, False, True
    for stride, size in dims:
        has_gaps |= stride > extent
        nested &= stride >= extent
        extent += (size - 1) * stride
    if not has_gaps or 0 in shape:
        return None
    if not nested:
        marks = np.zeros(extent, bool)
        np.lib.stride_tricks.as_strided(marks, shape, strides)[...] = True
        return marks.take

    def is_element(offsets: Array) -> Array:
        found = np.ones(offsets.shape, bool)
        for stride, size in reversed(dims):
            index, offsets = np.divmod(offsets, stride)
            found &= index < size
        found &= offsets == 0
        return found

    return is_element


class TrackedPointer(tl.pointer_type):  # type: ignore[misc]
    """The type in a pointer's handle. Ops pass it on, so it tells where the pointer came from."""

    def __init__(self, element: tl.dtype, regions: tuple[MemoryRegion, ...]) -> None:
        super().__init__(element)
        self.regions = regions
        self.pointee = NUMPY_TYPES[element.name]


def watch_for_races(regions: Sequence[MemoryRegion], clock: Clock, has_descriptors: bool) -> None:
    """Give each group of overlapping regions one shadow, unless nothing writes to it."""
    groups: list[list[MemoryRegion]] = []
    end = 0
    for region in sorted(regions, key=lambda region: region.start):
        if not groups or region.start >= end:
            groups.append([])
        groups[-1].append(region)
        end = max(end, region.end)
    for group in groups:
        if any(Access.WRITE in region.pointer.access for region in group):
            ends, widths = zip(*((region.end, region.width) for region in group))
            cells = group[0].start, max(ends), gcd(*widths)
            shadow = Shadow(*cells, clock)
            ordering = TmaOrder(*cells) if has_descriptors else None
            for region in group:
                region.shadow, region.ordering = shadow, ordering


def accesses(
    touch: Touch, pointers: Handle, mask: Array | None, by_tma: bool = False
) -> Iterator[tuple[Any, Array, Any]]:
    """Check an access. Yields, for each region: its memory, indices into it, and the flat lanes."""
    regions, dtype = pointers.dtype.regions, pointers.dtype.pointee
    addresses = pointers.data.ravel().view(np.int64)
    numbers = lane_numbers(addresses.size)
    lanes: Any = slice(None)
    if mask is not None and not mask.all():
        lanes = mask.ravel().nonzero()[0]
        if not lanes.size:
            return
    candidates = regions
    if len(regions) > 1:  # a table's pointers may lead into any of hundreds
        low, high = int(addresses[lanes].min()), int(addresses[lanes].max())
        candidates = [region for region in regions if region.start <= high and low < region.end]
    for region in candidates:
        active = addresses[lanes]
        covered = region.covers(active, dtype.itemsize)
        if covered.all():
            yield *region.reach(touch, active, dtype, numbers[lanes], by_tma), lanes
            return
        if covered.any():
            lanes = np.arange(addresses.size)[lanes]
            here, lanes = lanes[covered], lanes[~covered]
            yield *region.reach(touch, addresses[here], dtype, numbers[here], by_tma), here
    raise Violation(f"out-of-bounds {touch} {_describe_stray(int(addresses[lanes][0]), regions)}")


def _describe_stray(address: int, regions: Sequence[MemoryRegion]) -> str:
    if not regions:
        return "through a pointer made from an int, in a launch that declares nothing `indirect`"
    nearest = min(regions, key=lambda region: max(region.start - address, address - region.end + 1))
    operand = nearest.pointer.operand
    return (
        f"at element offset {(address - nearest.start) // nearest.width} of {nearest.name}, "
        f"which has shape {operand.shape} and strides {operand.strides}"
    )


# Tensor descriptors, with the rules of the tensor memory accelerator (TMA) that serves them.
#
# A GPU checks none of these for a descriptor that a kernel makes. It faults, or reads elsewhere.

_STRIDE_LIMIT = 2**40  # bytes


class Descriptor:
    """A block may be over the TMA's 256 elements a side, since Triton cuts it into several."""

    def __init__(
        self,
        base: Handle,
        shape: Sequence[Handle],
        strides: Sequence[Handle],
        block_shape: Sequence[int],
        padding: Any,
    ) -> None:
        self.base, self.block_shape = base, tuple(block_shape)
        self.dtype: np.dtype[Any] = base.dtype.pointee
        self.name = "a tensor descriptor of " + " or ".join(r.name for r in base.dtype.regions)
        self._shape = _numbers(shape)
        self._steps = [stride * self.dtype.itemsize for stride in _numbers(strides)]
        self.padding = np.array(np.nan if padding.name == "PAD_NAN" else 0, self.dtype)

        if base.data.item() % VECTOR_BYTES:
            raise Violation(f"{self.name} does not start at a multiple of {VECTOR_BYTES} bytes")
        if min(self._shape) < 1:
            raise Violation(f"{self.name} has the shape {self._shape}; each size must be positive")
        for step in self._steps[:-1]:
            if step % VECTOR_BYTES or not 0 <= step < _STRIDE_LIMIT:
                raise Violation(
                    f"{self.name} has a stride of {step} bytes; each but the last must be a "
                    f"multiple of {VECTOR_BYTES}, from 0 up to 2**40"
                )

    @property
    def ends_raggedly(self) -> bool:
        return self._shape[-1] * self.dtype.itemsize % VECTOR_BYTES != 0

    def to_load(self, corner: Sequence[Handle]) -> tuple[Handle, Array]:
        """The addresses of a block, and which of them lie inside the shape."""
        return self._block(_numbers(corner), self._shape)

    def to_store(self, corner: Sequence[Handle]) -> tuple[Handle, Array]:
        """The TMA stores 16 bytes at a time, even where the last dim ends sooner."""
        starts, (*outer, length) = _numbers(corner), self._shape
        if min(starts) < 0:
            raise Violation(f"a store through {self.name} starts at {starts}, before the tensor")
        return self._block(starts, [*outer, length + -length % (VECTOR_BYTES // self._steps[-1])])

    def _block(self, starts: list[int], shape: list[int]) -> tuple[Handle, Array]:
        if starts[-1] * self.dtype.itemsize % VECTOR_BYTES:
            raise Violation(
                f"a block of {self.name} starts at {starts}; in the last dim that must be a "
                f"multiple of {VECTOR_BYTES} bytes"
            )
        addresses: Array = self.base.data.view(np.int64)
        inside = np.ones(1, bool)
        ranges = (np.arange(start, start + size) for start, size in zip(starts, self.block_shape))
        for index, size, step in zip(np.ix_(*ranges), shape, self._steps):
            addresses = addresses + index * step
            inside = inside & ((index >= 0) & (index < size))
        return Handle(addresses.view(np.uint64), self.base.dtype), inside.ravel()


def _numbers(scalars: Sequence[Handle]) -> list[int]:
    return [scalar.data.item() for scalar in scalars]
