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
from gputensor.tensors.interop import foreign as capsules
from gputensor.tensors.interop import registry
from gputensor.tensors.interop.foreign import SharingError, exchange_with, host_bytes


class Sharing(TensorImpl):
    __slots__ = ()

    def cupy(self) -> Any:
        """A CuPy array over this GPU tensor's memory, ready for CuPy's current stream.

        Backward and optimizers do not notice writes to it.
        """
        return to_cupy(self)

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
        return to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return cuda_array_interface(self)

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


def to_cupy(x: TensorImpl) -> Any:
    array = _unordered_cupy("cupy", x)
    exchange = exchange_with(x.device)
    exchange.hold_up(exchange.cupys_stream())
    return array


def dlpack_device(x: TensorImpl) -> tuple[int, int]:
    if x.device.type == "cpu":
        return capsules.CPU, 0
    _check_on_a_gpu("__dlpack__", x)
    return capsules.CUDA, x.device.index or 0


def to_dlpack(
    x: TensorImpl,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    op, to_host = "__dlpack__", dl_device is not None and dl_device[0] == capsules.CPU
    _check_exportable(op, x)
    if not to_host and dl_device is not None and tuple(dl_device) != dlpack_device(x):
        raise SharingError(f"{op}: the tensor is on {x.device}; move it with to_device first")
    if to_host or x.device.type == "cpu":
        if stream not in (None, -1):
            raise SharingError(f"{op}: the host has no streams, and got stream={stream!r}")
        is_copied = copy or (copy is None and x.device.type != "cpu")
        array = to_numpy(op, x) if is_copied else to_shared_numpy(op, x)
        bits = array.view(np.uint16) if x.dtype is bf16 else array
        capsule = bits.__dlpack__(max_version=max_version)
        if x.dtype is bf16:
            capsules.look_inside(capsule)[0].mark_as_bf16()
    else:
        if stream is not None and not (isinstance(stream, int) and stream >= -1):
            raise SharingError(f"{op}: stream must be None, -1 or a CUDA stream, not {stream!r}")
        is_copied = bool(copy)
        array = _unordered_cupy(op, copy_of(alias(x)) if copy else x)
        capsule = exchange_with(x.device).to_dlpack(array, stream, max_version)
    if is_copied:
        capsules.mark_as_copied(capsule)
    return capsule


def can_lend_on_a_gpu(x: TensorImpl) -> bool:
    return _is_on_a_gpu(x) and not (x.is_meta or (x._requires_grad and mode.enabled))


def cuda_array_interface(x: TensorImpl) -> dict[str, Any]:
    # The interface has no name for bf16, and CuPy refuses its null pointer for an empty array.
    if x.dtype is bf16 or 0 in x.shape or not can_lend_on_a_gpu(x):
        raise AttributeError("__cuda_array_interface__")
    offset, strides = _place_in_bytes(x)
    address = _lend("__cuda_array_interface__", x) + offset
    return {
        "version": 3,
        "data": (address, False),
        "typestr": x.dtype._numpy.str,
        "shape": x.shape,
        "strides": strides,
        "stream": exchange_with(x.device).stream,
    }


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
    with registry.lock:
        if addresses and not registry.claims_on(x.device, addresses):
            registry.claim(storage, x.dtype, origin, addresses)
    return origin


def _place_in_bytes(x: TensorImpl) -> tuple[int, tuple[int, ...]]:
    size, (_, strides, offset) = x.dtype.size_in_bytes, x._layout
    return offset * size, tuple(stride * size for stride in strides)
