"""`gt.asarray` and `gt.from_dlpack`: when to share an array's memory, and when to copy."""

import sys
from typing import Any, TypeVar, overload

import numpy as np

from gputensor.core.device import Device, DeviceLike, usable_device
from gputensor.core.dtypes import AnyDType, Array, DType, DTypeLike, as_dtype, u8
from gputensor.core.errors import AutogradError, KindError, TraceError
from gputensor.core.graph import saving
from gputensor.core.layout import Layout, row_major
from gputensor.core.tensor import Storage, TensorImpl, empty, new_tensor
from gputensor.core.tracing import traced_by, tracing
from gputensor.ops.checks import describe
from gputensor.ops.host import move, to_numpy
from gputensor.ops.indexing.gathering import flip
from gputensor.ops.pointwise import elementwise
from gputensor.ops.pointwise.elementwise import contiguous
from gputensor.tensors.host_data import from_data
from gputensor.tensors.interop import foreign
from gputensor.tensors.interop.foreign import Foreign, SharingError, exchange_with, host_bytes
from gputensor.tensors.kinds import Tensor

_ALIGNMENT = 16  # compiled code takes every storage to start at a multiple of this


def obstacle(found: Foreign) -> str | None:
    """Why no tensor can lie where this array does."""
    if 0 in found.shape:
        return None
    if found.is_read_only:
        return "it is read-only"
    if any(stride < 0 for stride in found.strides):
        return "it has a negative stride"
    return None if _is_aligned(found) else "its elements are misaligned"


def shared(found: Foreign) -> TensorImpl | None:
    """None if a tensor that is in use has some of these bytes, in a storage that cannot serve."""
    wanted, around = found.addresses, found.surroundings
    with foreign.lock:
        if rivals := foreign.claims_on(found.device, wanted):
            claim, storage = rivals[0]
            fits = claim.dtype is found.dtype and foreign.covers(claim.addresses, wanted)
            return _placed(found, storage, claim.origin) if fits else None
        # With the whole of the viewed array, the storage can serve its other views too.
        if foreign.covers(around, wanted) and not foreign.claims_on(found.device, around):
            wanted = around
        storage = _storage_over(found, wanted)
        foreign.claim(storage, found.dtype, storage._address, wanted)
    return _placed(found, storage, storage._address)


def host_view(found: Foreign) -> Array:
    start = found.addresses.start
    data = host_bytes(start, len(found.addresses), found.owner)
    return np.ndarray(found.shape, found.dtype._numpy, data, found.address - start, found.strides)


def gpu_copy(found: Foreign) -> Any:
    """A contiguous copy by our own kernels, whatever the array's strides and alignment."""
    shape, dtype, addresses = found.shape, found.dtype, found.addresses
    source = found._replace(address=addresses.start, strides=tuple(map(abs, found.strides)))
    if not _is_aligned(found):
        sizes, strides = (*shape, dtype.size_in_bytes), (*source.strides, 1)
        source = source._replace(dtype=u8, shape=sizes, strides=strides)
    storage = _storage_over(found, addresses)
    x = _placed(source, storage, storage._address)
    backwards = [dim for dim, stride in enumerate(found.strides) if stride < 0]
    copied = contiguous(flip(x, backwards))
    exchange_with(found.device).hold_up(found.stream)  # its library may refill the array at once
    return new_tensor(copied._storage, row_major(shape), dtype)


def _is_aligned(found: Foreign) -> bool:
    return not any(n % found.dtype.size_in_bytes for n in (found.address, *found.strides))


def _storage_over(found: Foreign, addresses: range) -> Storage:
    origin = addresses.start - addresses.start % _ALIGNMENT
    nbytes = addresses.stop - origin
    if found.device.type == "cpu":
        return Storage.borrow(found.device, host_bytes(origin, nbytes, found.owner), origin, nbytes)
    return exchange_with(found.device).borrow(origin, nbytes, found.owner)


def _placed(found: Foreign, storage: Storage, origin: int) -> TensorImpl:
    size = found.dtype.size_in_bytes
    strides = tuple(stride // size for stride in found.strides)
    layout = Layout(found.shape, strides, (found.address - origin) // size)
    out: TensorImpl = new_tensor(storage, layout, found.dtype)
    return out


T = TypeVar("T", bound=Tensor)


@overload
def asarray(
    a: T, /, *, dtype: None = None, device: DeviceLike | None = None, copy: bool | None = None
) -> T: ...
@overload
def asarray(
    a: object, /, *, dtype: DType[T], device: DeviceLike | None = None, copy: bool | None = None
) -> T: ...
@overload
def asarray(
    a: object,
    /,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    copy: bool | None = None,
) -> Tensor: ...
def asarray(
    a: object,
    /,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    copy: bool | None = None,
) -> Any:
    """A tensor that shares the memory of a NumPy, CuPy or PyTorch array, on the array's device.

    What cannot be shared is copied: lists, another `dtype` or `device`, read-only or misaligned
    memory, negative strides. `copy=False` raises ValueError instead, and `copy=True` always
    copies. Backward and optimizers do not notice writes that the other library makes.
    """
    return _converted("asarray", a, dtype, device, copy)


def from_dlpack(
    a: object, /, *, device: DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """`gt.asarray`, for an object that has `__dlpack__`."""
    if not hasattr(a, "__dlpack__"):
        raise KindError(
            f"from_dlpack: needs an array with __dlpack__, not {describe(a)}; "
            "pass the array itself, not a capsule made from it"
        )
    out: Tensor = _converted("from_dlpack", a, None, device, copy)
    return out


def _converted(op: str, a: Any, dtype: Any, device: Any, copy: bool | None) -> Any:
    dtype = None if dtype is None else as_dtype(dtype)
    device = None if device is None else usable_device(device)

    def allow_a_copy(reason: str | None) -> None:
        if reason and copy is False:
            raise SharingError(f"{op}: cannot share memory, as {reason}; leave out copy=False")

    if isinstance(a, TensorImpl):
        allow_a_copy(_mismatch(a, dtype, device))
        moved = _moved(a, dtype, device)
        return elementwise.copy(a) if copy and moved is a else moved
    if not (hasattr(a, "__dlpack__") or hasattr(a, "__cuda_array_interface__")):
        allow_a_copy(f"{describe(a)} is no array")
        return from_data(op, a, dtype, usable_device(device))
    if tracing.tracer is not None and not copy:
        raise TraceError(
            f"gt.compile: a replay could not repeat gt.{op}; call it outside and pass the tensor "
            "in, or pass copy=True for a constant"
        )
    if isinstance(a, np.ndarray) and not _is_plain(a):
        allow_a_copy(f"no tensor has its mask or its dtype, {a.dtype.str}")
        return from_data(op, a, dtype, device or Device("cpu"))
    if (torch := sys.modules.get("torch")) and isinstance(a, torch.Tensor):
        if a.requires_grad and not copy:
            raise AutogradError(f"{op}: no gradient would reach this PyTorch tensor; detach() it")
        allow_a_copy("PyTorch has yet to negate it" if a.is_neg() else None)
        a = a.detach().resolve_neg()
    found = foreign.locate(op, a)
    reason = _mismatch(found, dtype, device) or obstacle(found)
    if saving.defer:
        reason = "gt.checkpoint could not tell if it changed before the second run"
    if 0 in found.shape:  # which has no memory to share or to copy
        allow_a_copy(reason)
        return empty(found.shape, dtype or found.dtype, device or found.device)
    if not (copy or reason) and (x := shared(found)) is not None:
        return x
    allow_a_copy(reason or "a tensor in use overlaps it in part, or in another dtype")
    return _copied(op, found, dtype, device or found.device)


def _is_plain(array: Any) -> bool:
    """u64 is no dtype of ours, but `gt.tensor` can convert it to one."""
    return not np.ma.is_masked(array) and array.dtype.isnative and array.dtype != np.uint64


def _mismatch(x: TensorImpl | Foreign, dtype: AnyDType | None, device: Device | None) -> str | None:
    if dtype is not None and dtype is not x.dtype:
        return f"its dtype is {x.dtype}, not {dtype}"
    if device is not None and device is not x.device:
        return f"it is on {x.device}, not on {device}"
    return None


def _moved(x: TensorImpl, dtype: AnyDType | None, device: Device | None) -> TensorImpl:
    x = x if dtype is None else elementwise.cast(x, dtype)
    return x if device is None or device is x.device else move(x, device)


def _copied(op: str, found: Foreign, dtype: AnyDType | None, device: Device) -> Any:
    if found.device.type == "cpu":
        return from_data(op, host_view(found), dtype, device)
    if not (saving.defer or tracing.tracer):
        return _moved(gpu_copy(found), dtype, device)
    with traced_by(None):  # two runs of a function are compared by what they bring from the host
        values = to_numpy(op, gpu_copy(found))
    return from_data(op, values, dtype, device)
