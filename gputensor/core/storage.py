"""The bytes behind tensors."""

import itertools
from typing import Any, TypeAlias

from gputensor.core.device import Device
from gputensor.core.dtypes import Bytes
from gputensor.core.errors import OutOfMemoryError
from gputensor.core.layout import TensorSpec
from gputensor.core.tracing import tracing

storage_serials = itertools.count()


class Storage:
    """`nbytes` bytes on a `device`. Tensors that share memory have the same Storage object."""

    # `__del__` is a slot, so that each storage has its own finalizer: the counter's, or none.
    __slots__ = (
        "__del__",
        "__weakref__",
        "_address",
        "_array",
        "_form",
        "_serial",
        "_version",
        "device",
        "nbytes",
    )

    def __init__(
        self, device: Device, nbytes: int, meta: bool = False, form: TensorSpec | None = None
    ) -> None:
        self.device = device
        self.nbytes = nbytes
        self._form = form  # of the tensor that it was made for
        self._serial = next(storage_serials)
        self._version = 0  # raised by every write, so that a graph can tell that it happened
        self._array: Any = None  # holds the memory: NumPy's array or CuPy's block; None when meta
        self._address = 0
        if not meta:
            self._allocate()

    @classmethod
    def borrow(cls, device: Device, array: Any, address: int, nbytes: int) -> "Storage":
        """Memory that someone else owns and counts. `array` is its bytes, and keeps it alive."""
        storage = cls(device, nbytes, meta=True)
        storage._array, storage._address = array, address
        return storage

    def _bytes(self) -> Bytes:
        """Host memory as a 1-D uint8 array, which keeps it alive."""
        data: Bytes = self._array.reshape(-1).view("u1")
        return data

    def _allocate(self) -> None:
        if tracing.tracer is not None:
            tracing.tracer.adopt(self)
            return
        device = self.device
        backend = device._started or device._backend
        try:
            self._array, self._address = backend.allocate(self.nbytes, self._form)
        except MemoryError:
            raise no_room(device, self.nbytes) from None
        self.__del__ = device._memory.take(self.nbytes)

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """A copy must not give the original's bytes back to the memory counter."""
        return None, {name: getattr(self, name) for name in Storage.__slots__ if name[:2] != "__"}

    def __repr__(self) -> str:
        return f"Storage({self.nbytes} bytes, {'meta' if self._array is None else self.device})"


# Where a buffer is: a storage, and a number of bytes into it.
Place: TypeAlias = tuple[Storage, int]


def no_room(device: Device, nbytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{device} has no room for {nbytes:,} more bytes, with {device._memory.held():,} held by "
        "tensors; use a smaller batch, bf16 or gt.checkpoint, and gt.no_grad() where no gradient "
        "is needed"
    )
