"""Finds where another library's array lies. On a GPU, our stream then waits for its stream."""

import bisect
import ctypes
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gputensor.core.concurrency import new_lock
from gputensor.core.device import Device, usable_device
from gputensor.core.dtypes import ALL_DTYPES, AnyDType, Array, Bytes, as_dtype, bf16
from gputensor.core.errors import DeviceError, DTypeError, Error
from gputensor.core.layout import Shape, check_limits, row_major
from gputensor.core.tensor import Storage, shared_storages


class SharingError(Error, ValueError, BufferError):
    """Memory cannot be shared. NumPy's protocols ask for one of its bases, and DLPack the other."""


CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
VERSION = (1, 0)

_DTYPES = {(dtype._dlpack_code, 8 * dtype.size_in_bytes): dtype for dtype in ALL_DTYPES}
_READ_ONLY, _IS_COPIED = 1, 2

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Description(ctypes.Structure):
    """DLTensor. It is valid while its capsule lives."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    def dtype(self) -> AnyDType | None:
        return _DTYPES.get((self.code, self.bits)) if self.lanes == 1 else None


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("description", Description),
    )


def look_inside(capsule: Any) -> tuple[Description, bool]:
    """The description, and whether the memory is read-only.

    The capsule is not marked as used, so it still owns the memory and frees it when it dies.
    """
    if _is_named(capsule, b"dltensor"):
        return Description.from_address(_address_in(capsule, b"dltensor")), False
    if not _is_named(capsule, b"dltensor_versioned"):
        raise BufferError(f"__dlpack__ gave {capsule!r}, not an unused DLPack capsule")
    whole = _Versioned.from_address(_address_in(capsule, b"dltensor_versioned"))
    if whole.major != VERSION[0]:
        raise BufferError(f"__dlpack__ gave DLPack {whole.major}, and {VERSION[0]} was asked for")
    return whole.description, bool(whole.flags & _READ_ONLY)


def mark_as_copied(capsule: Any) -> None:
    """So that its consumer need not copy again. Only a versioned capsule has room to say it."""
    if _is_named(capsule, b"dltensor_versioned"):
        _Versioned.from_address(_address_in(capsule, b"dltensor_versioned")).flags |= _IS_COPIED


if TYPE_CHECKING:
    from gputensor.backends.cuda.runtimes.exchange import Exchange


class Foreign(NamedTuple):
    device: Device
    dtype: AnyDType
    address: int  # of the first element
    shape: Shape
    strides: Shape  # in bytes, and of either sign
    owner: object
    is_read_only: bool = False
    surroundings: range = range(0)  # the addresses of the array that this is a view of
    stream: int | None = None  # the one that its library is using, where that can be known

    @property
    def addresses(self) -> range:
        steps = [(size - 1) * stride for size, stride in zip(self.shape, self.strides)]
        last = self.address + sum(step for step in steps if step > 0)
        first = self.address + sum(step for step in steps if step < 0)
        return range(first, last + self.dtype.size_in_bytes)


def locate(op: str, data: Any) -> Foreign:
    # A library that is not loaded cannot have made the data, so none needs importing here.
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if isinstance(data, np.ndarray):
        return _in_numpy(data)
    if cupy and isinstance(data, cupy.ndarray):
        return _in_cupy(data)
    if not hasattr(data, "__dlpack__"):
        return _behind_cuda_interface(data)
    found = _behind_dlpack(op, data)
    if torch and isinstance(data, torch.Tensor):
        whole = data.untyped_storage()
        start = whole.data_ptr()
        stream = torch.cuda.current_stream(data.device).cuda_stream if data.is_cuda else None
        return found._replace(surroundings=range(start, start + whole.nbytes()), stream=stream)
    return found


def host_bytes(address: int, nbytes: int, owner: object) -> Bytes:
    """An array over this memory that keeps `owner` alive."""
    interface = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def exchange_with(device: Device) -> "Exchange":
    from gputensor.backends.cuda.runtimes.exchange import Exchange  # which imports CuPy

    return Exchange(device)


def _in_numpy(array: Array) -> Foreign:
    found = _found(Device("cpu"), as_dtype(array.dtype), array.ctypes.data, array, array.strides)
    whole = array
    while isinstance(whole.base, np.ndarray) and whole.base.dtype == array.dtype:
        whole = whole.base
    around = _found(found.device, found.dtype, whole.ctypes.data, whole, whole.strides)
    return found._replace(is_read_only=not array.flags.writeable, surroundings=around.addresses)


def _in_cupy(array: Any) -> Foreign:
    """Not by DLPack, which would round a stride that is no whole number of elements."""
    device, dtype = _gpu(array.data.device_id), as_dtype(array.dtype)
    exchange = exchange_with(device)
    exchange.wait_for(stream := exchange.cupys_stream())
    found = _found(device, dtype, array.data.ptr, array, array.strides)
    whole = array.base if getattr(array.base, "dtype", None) == array.dtype else array
    around = _found(device, dtype, whole.data.ptr, whole, whole.strides)
    return found._replace(surroundings=around.addresses, stream=stream)


def _behind_cuda_interface(data: Any) -> Foreign:
    interface = data.__cuda_array_interface__
    (address, is_read_only), element = interface["data"], np.dtype(interface["typestr"])
    if interface.get("mask") is not None or not element.isnative:
        raise DTypeError("asarray: a GPU array must have no mask, and little-endian elements")
    is_bf16 = element.kind == "V" and str(getattr(data, "dtype", "")) == "bfloat16"
    device = usable_device("cuda") if not address else _gpu_at(address)
    exchange_with(device).wait_for(stream := interface.get("stream"))
    dtype, shape = bf16 if is_bf16 else as_dtype(element), interface["shape"]
    found = _found(device, dtype, address, data, interface.get("strides"), shape)
    return found._replace(is_read_only=is_read_only, stream=stream)


def _behind_dlpack(op: str, data: Any) -> Foreign:
    kind, index = data.__dlpack_device__()
    if kind in (CPU, PINNED):
        device, capsule = Device("cpu"), _capsule_of(data, None)
    elif kind in (CUDA, MANAGED):
        device = _gpu(index)
        capsule = exchange_with(device).with_stream(lambda stream: _capsule_of(data, stream))
    else:
        raise DeviceError(f"{op}: needs an array on the CPU or a CUDA GPU, not on {kind!r}")
    inside, is_read_only = look_inside(capsule)
    dtype = inside.dtype()
    if dtype is None:
        raise DTypeError(f"{op}: no dtype here matches {getattr(data, 'dtype', 'this array')}")
    strides = None
    if inside.strides:
        strides = [stride * dtype.size_in_bytes for stride in inside.strides[: inside.rank]]
    address, shape = inside.data + inside.byte_offset, inside.shape[: inside.rank]
    found = _found(device, dtype, address, capsule, strides, shape)
    return found._replace(is_read_only=is_read_only)


def _capsule_of(data: Any, stream: int | None) -> Any:
    try:
        return data.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError:  # from before DLPack 1.0
        return data.__dlpack__(stream=stream)


def _found(
    device: Device,
    dtype: AnyDType,
    address: int,
    owner: Any,
    strides: Sequence[int] | None,
    sizes: Sequence[int] | None = None,
) -> Foreign:
    shape = tuple(map(int, owner.shape if sizes is None else sizes))
    check_limits(shape)
    dense = [stride * dtype.size_in_bytes for stride in row_major(shape).strides]
    # A dim of size 1 may have any stride.
    kept = zip(shape, dense if strides is None else strides, dense)
    plain = tuple(int(given) if size > 1 else usual for size, given, usual in kept)
    return Foreign(device, dtype, address, shape, plain, owner)


def _gpu(index: int) -> Device:
    return usable_device(f"cuda:{index}")


def _gpu_at(address: int) -> Device:
    from gputensor.backends.cuda.runtimes.exchange import index_of_gpu_at

    return _gpu(index_of_gpu_at(address))


# Which storage each piece of shared memory belongs to.
#
# Ops tell that two tensors overlap, and backward that one has changed, by their Storage. So no two
# storages may cover the same byte, however often it passes between libraries.


class Claim(NamedTuple):
    addresses: range
    origin: int  # of the storage's first byte
    dtype: AnyDType  # offsets count elements, so a storage has only one
    storage: Callable[[], Storage | None]


_START, _STOP = attrgetter("addresses.start"), attrgetter("addresses.stop")

# A storage may die in the middle of a search, so the dead are removed only here, under the lock.
lock = new_lock()
_claims: defaultdict[Device, list[Claim]] = defaultdict(list)  # in order, and disjoint
_sweep_at: dict[Device, int] = {}


def claims_on(device: Device, addresses: range) -> list[tuple[Claim, Storage]]:
    met = _claims[device][_meeting(device, addresses)]
    return [(each, storage) for each in met if (storage := each.storage()) is not None]


def claim(storage: Storage, dtype: AnyDType, origin: int, addresses: range) -> None:
    """No other live storage may have a claim on these addresses."""
    shared_storages.add(storage)
    device = storage.device
    claims = _claims[device]
    claims[_meeting(device, addresses)] = [Claim(addresses, origin, dtype, weakref.ref(storage))]
    if len(claims) > _sweep_at.get(device, 0):
        claims[:] = [each for each in claims if each.storage() is not None]
        _sweep_at[device] = 2 * len(claims)


def covers(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def _meeting(device: Device, addresses: range) -> slice:
    claims = _claims[device]
    first = bisect.bisect_right(claims, addresses.start, key=_STOP)
    return slice(first, bisect.bisect_left(claims, addresses.stop, key=_START))
