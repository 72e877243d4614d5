"""`gt.asarray` and `gt.from_dlpack`: when to share an array's memory, and when to copy."""

import sys
from typing import Any, TypeVar, overload

import numpy as np

from gputensor.core.device import Device, DeviceLike, usable_device
from gputensor.core.dtypes import AnyDType, DType, DTypeLike, as_dtype
from gputensor.core.errors import AutogradError, KindError, TraceError
from gputensor.core.graph import saving
from gputensor.core.record import Record
from gputensor.core.tracing import traced_by, tracing
from gputensor.ops import elementwise
from gputensor.ops.checks import describe
from gputensor.ops.host import to_device, to_numpy
from gputensor.tensors.host_data import from_data
from gputensor.tensors.interop.borrowing import gpu_copy, host_view, obstacle, shared
from gputensor.tensors.interop.errors import SharingError
from gputensor.tensors.interop.foreign import Foreign, is_array, locate
from gputensor.tensors.kinds import Tensor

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
    tensor: Tensor = _converted("from_dlpack", a, None, device, copy)
    return tensor


def _converted(op: str, a: Any, dtype: Any, device: Any, copy: bool | None) -> Any:
    dtype = None if dtype is None else as_dtype(dtype)
    device = None if device is None else usable_device(device)

    def allow_a_copy(reason: str | None) -> None:
        if reason and copy is False:
            raise SharingError(f"{op}: cannot share memory, as {reason}; leave out copy=False")

    if isinstance(a, Record):
        allow_a_copy(_mismatch(a, dtype, device))
        moved = _moved(a, dtype, device)
        return elementwise.copy(a) if copy and moved is a else moved
    if not is_array(a):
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
    found = locate(op, a)
    reason = _mismatch(found, dtype, device) or obstacle(found)
    if saving.defer:
        reason = "gt.checkpoint could not tell if it changed before the second run"
    if not (copy or reason) and (x := shared(found)) is not None:
        return x
    allow_a_copy(reason or "a tensor in use overlaps it in part, or in another dtype")
    return _copied(op, found, dtype, device or found.device)


def _is_plain(array: Any) -> bool:
    """u64 is no dtype of ours, but `gt.tensor` can convert it to one."""
    return not np.ma.is_masked(array) and array.dtype.isnative and array.dtype != np.uint64


def _mismatch(x: Record | Foreign, dtype: AnyDType | None, device: Device | None) -> str | None:
    if dtype is not None and dtype is not x.dtype:
        return f"its dtype is {x.dtype}, not {dtype}"
    if device is not None and device is not x.device:
        return f"it is on {x.device}, not on {device}"
    return None


def _moved(x: Record, dtype: AnyDType | None, device: Device | None) -> Record:
    x = x if dtype is None else elementwise.cast(x, dtype)
    return x if device is None or device is x.device else to_device(x, device)


def _copied(op: str, found: Foreign, dtype: AnyDType | None, device: Device) -> Any:
    if found.device.type == "cpu":
        return from_data(op, host_view(found), dtype, device)
    if not (saving.defer or tracing.tracer):
        return _moved(gpu_copy(found), dtype, device)
    with traced_by(None):  # two runs of a function are compared by what they bring from the host
        values = to_numpy(op, gpu_copy(found))
    return from_data(op, values, dtype, device)
