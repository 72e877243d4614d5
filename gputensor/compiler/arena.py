"""Packs buffers into one block of memory, sharing it between those that are never alive at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gputensor.core.calls import BUFFER_ALIGNMENT
from gputensor.core.device import Device
from gputensor.core.storage import Storage


class Lifetime(NamedTuple):
    """`nbytes` that are needed from call number `first` through `last`."""

    nbytes: int
    first: int
    last: int


def packed(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each one's offset, and the total. The largest go first, each into the lowest gap it fits."""
    nbytes, firsts, lasts = np.array(lifetimes, np.int64).reshape(-1, 3).T
    sizes = -(-nbytes // BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT
    offsets, placed = np.zeros_like(sizes), np.zeros(len(sizes), bool)
    for n in np.argsort(-sizes, stable=True)[: np.count_nonzero(sizes)]:
        rivals = np.flatnonzero(placed & (firsts <= lasts[n]) & (lasts >= firsts[n]))
        rivals = rivals[np.argsort(offsets[rivals])]
        gap_starts = np.maximum.accumulate(np.append(0, offsets[rivals] + sizes[rivals]))
        fits = np.append(offsets[rivals] - gap_starts[:-1] >= sizes[n], True)
        offsets[n], placed[n] = gap_starts[fits.argmax()], True
    return offsets.tolist(), int((offsets + sizes).max(initial=0))


class Arena:
    """The temporary memory that all the traces of one function share. It only grows."""

    def __init__(self) -> None:
        self._storages: dict[Device, Storage] = {}

    def holding(self, nbytes: int, device: Device) -> Storage:
        if device not in self._storages or self._storages[device].nbytes < nbytes:
            self._storages.pop(device, None)  # first, so that both are never held at once
            self._storages[device] = Storage(device, nbytes)
        return self._storages[device]
