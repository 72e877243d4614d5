"""The protocols by which other libraries take a tensor's memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gputensor.core.device import StandIn
from gputensor.core.dtypes import Array, bf16
from gputensor.core.errors import MetaTensorError
from gputensor.core.grad_mode import mode
from gputensor.core.tensor import TensorImpl, alias
from gputensor.core.tracing import tracing
from gputensor.ops.host import to_numpy
from gputensor.ops.pointwise.elementwise import copy as copy_of
from gputensor.tensors.interop import foreign
from gputensor.tensors.interop.foreign import SharingError, exchange_with, host_bytes


class Sharing(TensorImpl):
    __slots__ = ()

    def cupy(self) -> Any:
        """A CuPy array over this GPU tensor's memory, ready for CuPy's current stream.

        Backward and optimizers do not notice writes to it.
        """
        array = _unordered_cupy("cupy", self)
        exchange = exchange_with(self.device)
        exchange.hold_up(exchange.cupys_stream())
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A copy, unless `copy=False` asks for the memory of a tensor on the CPU."""
        if copy is False:
            return np.asarray(to_shared_numpy("asarray", self), dtype, copy=False)
        return np.asarray(to_numpy("numpy", self), dtype)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        op, to_host = "__dlpack__", dl_device is not None and dl_device[0] == foreign.CPU
        _check_exportable(op, self)
        if not to_host and dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise SharingError(
                f"{op}: the tensor is on {self.device}; move it with to_device first"
            )
        if to_host or self.device.type == "cpu":
            if stream not in (None, -1):
                raise SharingError(f"{op}: the host has no streams, and got stream={stream!r}")
            is_copied = copy or (copy is None and self.device.type != "cpu")
            array = to_numpy(op, self) if is_copied else to_shared_numpy(op, self)
            bits = array.view(np.uint16) if self.dtype is bf16 else array
            capsule = bits.__dlpack__(max_version=max_version)
            if self.dtype is bf16:
                foreign.look_inside(capsule)[0].code = bf16._dlpack_code
        else:
            if stream is not None and not (isinstance(stream, int) and stream >= -1):
                raise SharingError(
                    f"{op}: stream must be None, -1 or a CUDA stream, not {stream!r}"
                )
            is_copied = bool(copy)
            array = _unordered_cupy(op, copy_of(alias(self)) if copy else self)
            capsule = exchange_with(self.device).to_dlpack(array, stream, max_version)
        if is_copied:
            foreign.mark_as_copied(capsule)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.device.type == "cpu":
            return foreign.CPU, 0
        _check_on_a_gpu("__dlpack__", self)
        return foreign.CUDA, self.device.index or 0

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # The interface has no name for bf16, and CuPy refuses its null pointer for an empty array.
        if self.dtype is bf16 or 0 in self.shape or not can_lend_on_a_gpu(self):
            raise AttributeError("__cuda_array_interface__")
        offset, strides = _place_in_bytes(self)
        address = _lend("__cuda_array_interface__", self) + offset
        return {
            "version": 3,
            "data": (address, False),
            "typestr": self.dtype._numpy.str,
            "shape": self.shape,
            "strides": strides,
            "stream": exchange_with(self.device).stream,
        }

    @property
    def __cupy_get_ndarray__(self) -> Callable[[], Any]:
        """Without this, `cupy.asarray` would take bf16 by way of the host."""
        if not can_lend_on_a_gpu(self):
            raise AttributeError("__cupy_get_ndarray__")
        return self.cupy


def to_shared_numpy(op: str, x: TensorImpl) -> Array:
    if x.device.type != "cpu":
        raise SharingError(f"{op}: a tensor on {x.device} reaches the host only as a copy")
    origin = _lend(op, x)
    if 0 in x.shape:
        return np.empty(x.shape, x.dtype._numpy)
    data = host_bytes(origin, x._storage.nbytes, x._storage)
    return np.ndarray(x.shape, x.dtype._numpy, data, *_place_in_bytes(x))


def can_lend_on_a_gpu(x: TensorImpl) -> bool:
    return _is_on_a_gpu(x) and not (x.is_meta or (x._requires_grad and mode.enabled))


def _unordered_cupy(op: str, x: TensorImpl) -> Any:
    _check_on_a_gpu(op, x)
    _lend(op, x)
    return exchange_with(x.device).view(x._storage, x.dtype._numpy, x.shape, *_place_in_bytes(x))


def _is_on_a_gpu(x: TensorImpl) -> bool:
    return x.device.type == "cuda" and not isinstance(x.device, StandIn)


def _check_on_a_gpu(op: str, x: TensorImpl) -> None:
    if not _is_on_a_gpu(x):
        raise SharingError(
            f"{op}: a tensor on {x.device} has no GPU memory to share; use cuda(), or numpy()"
        )


def _check_exportable(op: str, x: TensorImpl) -> None:
    if tracing.tracer is not None:
        tracing.tracer.refuse_read()
    if x.is_meta:
        raise MetaTensorError(f"{op}: a meta tensor (shape {x.shape}) has no memory to share")
    if x._requires_grad and mode.enabled:
        raise SharingError(
            f"{op}: this tensor requires grad, and no gradient passes through another library; "
            "share its detach(), or wrap the work in gt.custom_op"
        )


def _lend(op: str, x: TensorImpl) -> int:
    """The address of x's storage, by which it will be known if it comes back."""
    _check_exportable(op, x)
    storage = x._storage
    if x.device.type == "cpu":
        origin: int = storage._bytes().ctypes.data
    else:
        origin = storage._address
        exchange_with(x.device).raise_pending_fault()
    addresses = range(origin, origin + storage.nbytes)
    with foreign.lock:
        if addresses and not foreign.claims_on(x.device, addresses):
            foreign.claim(storage, x.dtype, origin, addresses)
    return origin


def _place_in_bytes(x: TensorImpl) -> tuple[int, tuple[int, ...]]:
    size, (_, strides, offset) = x.dtype.size_in_bytes, x._layout
    return offset * size, tuple(stride * size for stride in strides)
