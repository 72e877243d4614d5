"""Makes tensors from Python values, from other libraries' arrays and from bytes."""

import sys
from itertools import chain
from math import prod
from typing import Any, TypeAlias

import numpy as np

from gputensor.core.device import Device, DeviceLike, usable_device
from gputensor.core.dispatch import download, upload
from gputensor.core.dtypes import AnyDType, Array, Kind, as_dtype, bf16, f32, f64, i64
from gputensor.core.errors import (
    FormatError,
    IntRangeError,
    KindError,
    OutOfMemoryError,
    ShapeError,
)
from gputensor.core.layout import MAX_PIECES, MAX_RANK, check_limits
from gputensor.core.tensor import TensorImpl, alias
from gputensor.core.tracing import traced_by
from gputensor.ops.checks import ShapeLike, as_shape, describe, out_of_range
from gputensor.ops.host import to_device
from gputensor.ops.pointwise.elementwise import cast, copy

Buffer: TypeAlias = bytes | bytearray | memoryview


def from_data(op: str, data: Any, dtype: AnyDType | None, device: Device) -> Any:
    """A copy of `data`. It is converted on the host, so only the result takes device memory."""
    if isinstance(data, TensorImpl):
        converted = alias(data) if dtype is None else cast(alias(data), dtype)
        return copy(converted) if data.device is device else to_device(converted, device)
    array = _foreign_array(data)
    if array is None:
        array, dtype = _python_values(op, data, dtype)
    if array.dtype == np.uint64 and dtype is not None:
        array = array.copy()  # which fails at once for a huge broadcast, as a search would not
        array = _narrowed(op, array, i64) if dtype.kind is Kind.INT else array.astype(np.float64)
    if dtype is None or as_dtype(array.dtype) is dtype:
        return upload(array, device)
    with traced_by(None):
        array = download(cast(upload(array, Device("cpu")), dtype))
    return upload(array, device)


def _foreign_array(data: Any) -> Array | None:
    # A library that is not loaded cannot have made the data, so none needs importing here.
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    array: Array
    if torch and isinstance(data, torch.Tensor):
        if data.dtype is torch.bfloat16:
            array = data.view(torch.int16).numpy(force=True).view(bf16._numpy)
        else:
            array = data.numpy(force=True)
    elif cupy and isinstance(data, cupy.ndarray):
        array = data.get()
    elif hasattr(data, "__array__"):
        if np.ma.is_masked(data):
            raise KindError("tensor: a masked array has gaps; fill them with its filled() method")
        array = np.asarray(data)
    else:
        return None
    return array


def _python_values(op: str, data: Any, dtype: AnyDType | None) -> tuple[Array, AnyDType]:
    _check_room(op, data)
    held = _types_within(data)
    if any(issubclass(t, TensorImpl) for t in held):  # NumPy would read each, and drop its gradient
        raise KindError(f"{op}: got a list of tensors; join them with gt.stack")
    try:
        array = np.array(data)
    except ValueError as error:
        raise ShapeError(f"{op}: the nested lists must be of equal lengths ({error})") from None
    inferred = array.dtype
    default_float = f64 if np.float64 in held else f32
    if inferred.kind == "O" or inferred == np.uint64 or (inferred.kind == "f" and _huge(array)):
        # NumPy may have met ints beyond i64, and turned them into something else.
        exact = np.array(data, object)
        types = {type(value) for value in exact.flat}
        if not all(issubclass(t, int | float | np.number | np.bool_) for t in types):
            raise KindError(f"{op}: needs numbers, and {describe(data)} holds something else")
        only_ints = all(issubclass(t, int | np.integer) for t in types)
        dtype = dtype or (i64 if only_ints else default_float)
        if dtype.kind is Kind.INT:
            return _narrowed(op, exact, dtype), dtype
        try:
            return exact.astype(np.float64), dtype
        except OverflowError:
            raise IntRangeError(f"{op}: an int is too large for any Float dtype") from None
    if inferred.kind in "USc":
        raise KindError(
            f"{op}: needs real numbers, not {'complex ones' if inferred.kind == 'c' else 'text'}"
        )
    dtype = dtype or (default_float if inferred == np.float64 else as_dtype(inferred))
    return _narrowed(op, array, dtype) if dtype.kind is Kind.INT else array, dtype


def _check_room(op: str, data: Any) -> None:
    """A range, or a list that repeats one row, may stand for more numbers than can be walked."""
    shape: list[int] = []
    while isinstance(data, list | tuple | range) and data and len(shape) < MAX_RANK:
        shape.append((data[-1] - data[0]) // data.step + 1 if type(data) is range else len(data))
        data = data[0]
    if prod(shape) > MAX_PIECES:
        check_limits(tuple(shape))
        try:
            np.empty(shape)  # which is never touched
        except MemoryError:
            raise OutOfMemoryError(f"{op}: the host has no room for shape {tuple(shape)}") from None


def _types_within(data: Any) -> set[type]:
    """The types of whatever lies inside nested lists and tuples; of an array, its elements'."""
    found: set[type] = set()
    level = [data]
    for _ in range(MAX_RANK + 1):  # a list may hold itself
        types = set(map(type, level))
        nested = {t for t in types if issubclass(t, list | tuple)}
        found |= types - nested
        arrays = {t for t in types if hasattr(t, "__array__")}
        if arrays := {t for t in arrays if not issubclass(t, np.generic | TensorImpl)}:
            found |= {np.asarray(item).dtype.type for item in level if type(item) in arrays}
        if not nested:
            break
        level = list(chain.from_iterable(item for item in level if type(item) in nested))
    return found


def _huge(array: Array) -> bool:
    return bool((np.abs(array[np.isfinite(array)]) >= np.float64(2**53)).any())


def _narrowed(op: str, array: Array, dtype: AnyDType) -> Array:
    """Values that the user wrote out must fit: wrapping them would hide a mistake."""
    limits = dtype._int_range
    for extreme in (array.min(), array.max()) if array.size else ():
        number = extreme.item() if isinstance(extreme, np.generic) else extreme
        if not limits.start - 1 < number < limits.stop:
            raise out_of_range(op, number, dtype)
    return array.astype(dtype._numpy)


def decode_bytes(data: Buffer, dtype: AnyDType, sizes: ShapeLike, device: DeviceLike | None) -> Any:
    shape, size = as_shape("from_bytes", sizes), dtype.size_in_bytes
    try:
        raw = np.frombuffer(data, np.uint8)
    except (TypeError, ValueError, BufferError):
        raise KindError(f"from_bytes: needs contiguous bytes, not {describe(data)}") from None
    if raw.size != prod(shape) * size:
        raise FormatError(
            f"from_bytes: shape {shape} of {dtype} takes {prod(shape) * size} bytes, not {raw.size}"
        )
    native = raw.view(f"<u{size}").astype(f"u{size}", copy=False)
    return upload(native.view(dtype._numpy).reshape(shape), usable_device(device))
