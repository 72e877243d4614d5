"""Finds accesses whose order a GPU would not fix.

Programs run one after another, and each access leaves a stamp on its cells of memory: the epoch in
the high bits and the lane in the low ones. An epoch ends with a barrier or with its program. So a
stamp tells whether it is another program's, is behind a barrier, or is another lane's.
"""

import enum
from functools import cache

import numpy as np

from gputensor.backends.cuda.emulator.values import Array, Violation

_EPOCH = 1 << 22  # more than the lanes of all block sizes together; Triton's largest is 2**20
_SEVERAL_LANES = 0

_PAGE_BITS = 10
_PAGE = 1 << _PAGE_BITS
_UNPAGED_CELLS = 1 << 18


class Touch(enum.StrEnum):
    LOAD = "load"
    STORE = "store"
    ATOMIC = "atomic"


class Clock:
    """The first stamps of the running program and of its current epoch."""

    def __init__(self) -> None:
        self.program = self.epoch = 0

    def start_program(self) -> None:
        self.program = self.epoch = self.epoch + _EPOCH

    def acquire(self) -> None:
        """The program may have taken a lock, which would order it after all the earlier ones."""
        self.program = 0

    def pass_barrier(self) -> None:
        self.epoch += _EPOCH


@cache
def lane_numbers(count: int) -> Array:
    """Blocks of different sizes are dealt to threads differently, so they share no number."""
    return np.arange(count, 2 * count)


class Shadow:
    """The stamps on a range of addresses. A large range gets its pages as they are touched."""

    def __init__(self, start: int, end: int, cell_bytes: int, clock: Clock) -> None:
        self._start, self._cell_bytes, self._clock = start, cell_bytes, clock
        self._stamps: dict[Touch, Array] = {}
        self._capacity = (end - start) // cell_bytes
        self._page_table: Array | None = None
        if self._capacity > _UNPAGED_CELLS:
            self._page_table = np.zeros((self._capacity >> _PAGE_BITS) + 1, np.int64)
            self._pages = 1  # page 0 means none
            self._capacity = _PAGE

    def record(self, touch: Touch, addresses: Array, width: int, lanes: Array, name: str) -> None:
        """Stamp an access of `width` bytes per lane, or raise if it races with an earlier one."""
        if width < self._cell_bytes:
            self._split_cells(self._cell_bytes // width)
        cells = (addresses - self._start) >> (self._cell_bytes.bit_length() - 1)
        if (per_lane := width // self._cell_bytes) > 1:
            cells, lanes = (cells[:, None] + np.arange(per_lane)).ravel(), lanes.repeat(per_lane)
        if self._page_table is not None:
            cells = self._paged(cells, self._page_table)
        mine = lanes + self._clock.epoch
        for earlier, stamps in self._stamps.items():
            if earlier is not touch or touch is Touch.STORE:
                self._check(stamps[cells], mine, f"this {touch} through {name}", earlier)
        if touch not in self._stamps:
            self._stamps[touch] = np.zeros(self._capacity, np.int64)
        stamps = self._stamps[touch]
        if touch is not Touch.STORE:
            self._stamp_shared(stamps, cells, mine)
            return
        stamps[cells] = mine
        if (stamps[cells] != mine).any():
            raise Violation(f"race: two lanes of this store through {name} hit one address")

    def _check(self, seen: Array, mine: Array, access: str, earlier: Touch) -> None:
        if not seen.any():
            return
        if ((seen > 0) & (seen < self._clock.program)).any():
            raise Violation(f"race: {access} meets another program's {earlier} at one address")
        if ((seen >= self._clock.epoch) & (seen != mine)).any():
            raise Violation(
                f"race: {access} meets another lane's {earlier} at one address, "
                "with no tl.debug_barrier() between them"
            )

    def _stamp_shared(self, stamps: Array, cells: Array, mine: Array) -> None:
        """Many may load a cell, or update it atomically. Keep the stamp that forbids the most."""
        several = self._clock.epoch + _SEVERAL_LANES
        seen = stamps[cells]
        if seen.any():
            mine = np.where((seen >= self._clock.epoch) & (seen != mine), several, mine)
            mine = np.where((seen > 0) & (seen < self._clock.program), seen, mine)
        stamps[cells] = mine
        stamps[cells[stamps[cells] != mine]] = several

    def _paged(self, cells: Array, table: Array) -> Array:
        pages = cells >> _PAGE_BITS
        new = np.unique(pages[table[pages] == 0])
        table[new] = np.arange(self._pages, self._pages + new.size)
        self._pages += new.size
        if self._pages * _PAGE > self._capacity:
            growth = 2 * self._pages * _PAGE - self._capacity
            self._capacity += growth
            self._stamps = {touch: np.pad(old, (0, growth)) for touch, old in self._stamps.items()}
        paged: Array = table[pages] << _PAGE_BITS | cells & (_PAGE - 1)
        return paged

    def _split_cells(self, parts: int) -> None:
        """Follow a kernel that has cast its pointer to a narrower type."""
        self._cell_bytes //= parts
        self._capacity *= parts
        self._stamps = {touch: old.repeat(parts) for touch, old in self._stamps.items()}
        if self._page_table is not None:
            old = self._page_table[:, None]
            self._page_table = np.where(old > 0, old * parts + np.arange(parts), 0).ravel()
            self._pages *= parts


class TmaOrder:
    """The TMA works beside a program's threads, and no barrier orders it with their stores.

    So in one launch, nothing may touch what it stored, and it may not touch what they stored.
    """

    def __init__(self, start: int, end: int, cell_bytes: int) -> None:
        self._start, self._cell_bytes = start, cell_bytes
        self._stored = [np.zeros((end - start) // cell_bytes, bool) for _by_tma in (False, True)]

    def record(self, touch: Touch, addresses: Array, by_tma: bool, name: str) -> None:
        cells = (addresses - self._start) // self._cell_bytes
        if self._stored[True][cells].any():
            raise Violation(
                f"race: this {touch} through {name} meets a descriptor's store, which may not "
                "have landed before the launch ends"
            )
        if by_tma and self._stored[False][cells].any():
            raise Violation(
                f"race: this descriptor's {touch} through {name} meets a store by pointer in the "
                "same launch, and no barrier orders the two"
            )
        if touch is Touch.STORE:
            self._stored[by_tma][cells] = True
