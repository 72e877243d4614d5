"""The bytes behind tensors."""

import itertools
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

from gputensor.core.backend import Bytes
from gputensor.core.device import Device
from gputensor.core.dtypes import AnyDType
from gputensor.core.errors import OutOfMemoryError
from gputensor.core.layout import Layout, Shape, row_major
from gputensor.core.tracing import tracing

storage_serials = itertools.count()


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    """A contiguous tensor that fills its storage."""

    shape: Shape
    layout: Layout
    dtype: AnyDType
    nbytes: int


@lru_cache(maxsize=4096)
def form_of(shape: Shape, dtype: AnyDType) -> Form:
    return Form(shape, row_major(shape), dtype, prod(shape) * dtype.size_in_bytes)


class Storage:
    """`nbytes` bytes on a `device`. Tensors that share memory have the same Storage object."""

    # `__del__` is a slot, so that each storage has its own finalizer: the ledger's, or none.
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
        self, device: Device, nbytes: int, meta: bool = False, form: Form | None = None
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
            raise OutOfMemoryError(
                f"{device} has no room for {self.nbytes:,} more bytes, with "
                f"{device._ledger.held():,} held by tensors; use a smaller batch, bf16 or "
                "gt.checkpoint, and gt.no_grad() where no gradient is needed"
            ) from None
        self.__del__ = device._ledger.take(self.nbytes)

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """A copy must not give the original's bytes back to the ledger."""
        return None, {name: getattr(self, name) for name in Storage.__slots__ if name[:2] != "__"}

    def __repr__(self) -> str:
        return f"Storage({self.nbytes} bytes, {'meta' if self._array is None else self.device})"
