"""The bytes behind tensors."""

import itertools
from typing import Any

from gputensor.core.device import Device
from gputensor.core.errors import OutOfMemoryError
from gputensor.core.tracing import tracing

storage_serials = itertools.count()


class Storage:
    """`nbytes` bytes on a `device`. Tensors that share memory have the same Storage object."""

    __slots__ = ("__weakref__", "_address", "_array", "_serial", "_version", "device", "nbytes")

    def __init__(self, device: Device, nbytes: int, meta: bool = False) -> None:
        self.device = device
        self.nbytes = nbytes
        self._serial = next(storage_serials)
        self._version = 0  # raised by every write, so that a graph can tell that it happened
        self._array: Any = None  # CuPy's on a GPU, NumPy's on the host, None when meta
        self._address = 0
        if not meta:
            self._allocate()

    @classmethod
    def borrow(cls, device: Device, array: Any, address: int, nbytes: int) -> "Storage":
        """Memory that someone else owns and counts. `array` is its bytes, and keeps it alive."""
        storage = cls(device, nbytes, meta=True)
        storage._array, storage._address = array, address
        return storage

    def _bytes(self) -> Any:
        """The memory as a 1-D uint8 array, which keeps it alive: CuPy's on a GPU, else NumPy's."""
        return self._array

    def _allocate(self) -> None:
        if tracing.tracer is not None:
            tracing.tracer.adopt(self)
            return
        device = self.device
        try:
            self._array, self._address = device._backend.allocate(self.nbytes)
        except MemoryError:
            raise OutOfMemoryError(
                f"{device} has no room for {self.nbytes:,} more bytes, with "
                f"{device._ledger.held():,} held by tensors; use a smaller batch, bf16 or "
                "gt.checkpoint, and gt.no_grad() where no gradient is needed"
            ) from None
        device._ledger.add(self, self.nbytes)

    def __repr__(self) -> str:
        return f"Storage({self.nbytes} bytes, {'meta' if self._array is None else self.device})"
