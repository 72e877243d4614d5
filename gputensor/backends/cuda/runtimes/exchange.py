"""Passes GPU memory between our stream and other libraries' streams."""

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import cupy
import numpy as np
from cupy.cuda import runtime

from gputensor.core.device import Device, StandIn
from gputensor.core.errors import DeviceError
from gputensor.core.layout import Shape
from gputensor.core.tensor import Storage

T = TypeVar("T")

_NO_ORDER_WANTED = -1  # DLPack's, in place of a stream


class Exchange:
    def __init__(self, device: Device) -> None:
        if isinstance(device, StandIn):
            raise DeviceError("a dry run cannot use a real GPU's memory; make the tensor in it")
        self._device = device
        backend: Any = device._backend
        self._backend, self._runtime = backend, backend.runtime
        self._call: Callable[..., Any] = self._runtime.context.call
        self.stream: int = self._runtime.stream.ptr

    def raise_pending_fault(self) -> None:
        """This does wait, but only after work that can fault."""
        self._backend._raise_fault()

    def with_stream(self, function: Callable[[int], T]) -> T:
        """Call it with our stream, and with this GPU selected, as PyTorch demands."""
        result: T = self._call(function, self.stream)
        return result

    def wait_for(self, stream: int | None) -> None:
        if stream is not None:
            self._call(_order, stream, self.stream)

    def hold_up(self, stream: int | None) -> None:
        """Start its later work after ours. If the stream is not known, the host must wait."""
        if stream is None:
            self._runtime.synchronize()
        else:
            self._call(_order, self.stream, stream)

    def cupys_stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self._device.index).ptr)

    def to_dlpack(self, array: Any, stream: int | None, max_version: Any) -> Any:
        if stream != _NO_ORDER_WANTED:
            self.hold_up(runtime.streamLegacy if stream is None else stream)
        return self._call(
            partial(array.__dlpack__, stream=_NO_ORDER_WANTED, max_version=max_version)
        )

    def view(self, storage: Storage, dtype: Any, shape: Shape, offset: int, strides: Shape) -> Any:
        """A CuPy array that keeps the storage alive."""
        pointer = self._pointer(storage._address, storage.nbytes, storage) + offset
        return self._call(cupy.ndarray, shape, dtype, pointer, None if 0 in shape else strides)

    def borrow(self, address: int, nbytes: int, owner: object) -> Storage:
        array = self._call(cupy.ndarray, (nbytes,), np.uint8, self._pointer(address, nbytes, owner))
        storage = Storage.borrow(self._device, array, address, nbytes)
        weakref.finalize(storage, self._give_back, owner).atexit = False
        return storage

    def _give_back(self, owner: object) -> None:
        with contextlib.suppress(DeviceError):  # after a fork or a crash, nothing is queued
            self._runtime.keep_until_done(owner)

    def _pointer(self, address: int, nbytes: int, owner: object) -> Any:
        memory = cupy.cuda.UnownedMemory(address, nbytes, owner, self._device.index)
        return cupy.cuda.MemoryPointer(memory, 0)


def index_of_gpu_at(address: int) -> int:
    index: int = cupy.cuda.UnownedMemory(address, 1, None).device_id
    if index < 0:
        raise DeviceError(f"asarray: the array's memory, at {address:#x}, is on no GPU")
    return index


def _order(first: int, then: int) -> None:
    """What is queued on `then` from now on starts after all that `first` holds."""
    if first != then:
        event = cupy.cuda.Event(disable_timing=True)
        runtime.eventRecord(event.ptr, first)
        runtime.streamWaitEvent(then, event.ptr)
