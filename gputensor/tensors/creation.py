"""Functions that make tensors.

Each takes `device` and, for Floats, `requires_grad`. The `dtype` picks the kind, for type checkers
too, which is what the overloads are for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, Unpack, overload

from gputensor.core import dtypes
from gputensor.core.device import Device, DeviceLike, default_device, usable_device
from gputensor.core.dtypes import AnyDType, DType, DTypeLike, Scalar, as_dtype
from gputensor.core.errors import ShapeError
from gputensor.core.tensor import TensorImpl, published
from gputensor.core.tensor import empty as unwritten
from gputensor.ops.checks import ShapeLike, as_shape, dtype_of_numbers
from gputensor.ops.indexing import views
from gputensor.tensors.host_data import Buffer, decode_bytes, from_data
from gputensor.tensors.kinds import BoolTensor, FloatTensor, IntTensor, Tensor
from gputensor.tensors.making import Options, as_leaf, constant, dtype_or
from gputensor.tensors.spelling import also_named

T = TypeVar("T", bound=Tensor)
T_co = TypeVar("T_co", covariant=True)
E = TypeVar("E")
E_contra = TypeVar("E_contra", contravariant=True)
Nested: TypeAlias = "E | Sequence[Nested[E]]"


@overload
def tensor(data: Nested[bool], *, dtype: None = None, **options: Unpack[Options]) -> BoolTensor: ...
@overload
def tensor(data: Nested[int], *, dtype: None = None, **options: Unpack[Options]) -> IntTensor: ...
@overload
def tensor(
    data: Nested[float], *, dtype: None = None, **options: Unpack[Options]
) -> FloatTensor: ...
@overload
def tensor(data: T, *, dtype: None = None, **options: Unpack[Options]) -> T: ...
@overload
def tensor(data: object, *, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def tensor(
    data: object, *, dtype: DTypeLike | None = None, **options: Unpack[Options]
) -> Tensor: ...
def tensor(
    data: object,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """A copy of a number, of nested lists, or of a NumPy, CuPy or PyTorch array.

    Python floats give f32 and ints i64. An array keeps its dtype, and a tensor its device too. The
    copy is outside any graph.
    """
    if device is None and isinstance(data, TensorImpl):
        device = data.device
    chosen = None if dtype is None else as_dtype(dtype)
    return as_leaf(
        "tensor", from_data("tensor", data, chosen, usable_device(device)), requires_grad
    )


@overload
def from_slice(
    values: Sequence[bool], shape: ShapeLike, *, dtype: None = None, **options: Unpack[Options]
) -> BoolTensor: ...
@overload
def from_slice(
    values: Sequence[int], shape: ShapeLike, *, dtype: None = None, **options: Unpack[Options]
) -> IntTensor: ...
@overload
def from_slice(
    values: Sequence[float], shape: ShapeLike, *, dtype: None = None, **options: Unpack[Options]
) -> FloatTensor: ...
@overload
def from_slice(
    values: object, shape: ShapeLike, *, dtype: DType[T], **options: Unpack[Options]
) -> T: ...
@overload
def from_slice(
    values: object, shape: ShapeLike, *, dtype: DTypeLike | None = None, **options: Unpack[Options]
) -> Tensor: ...
def from_slice(
    values: object,
    shape: ShapeLike,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """From a flat sequence in row-major order, whose length must match the shape."""
    sizes, flat = as_shape("from_slice", shape), tensor(values, dtype=dtype, device=device)
    if flat.shape != (math.prod(sizes),):
        raise ShapeError(
            f"from_slice: shape {sizes} takes a flat sequence of {math.prod(sizes)} values, "
            f"and this one has shape {flat.shape}"
        )
    return as_leaf("from_slice", views.reshape(flat, sizes), requires_grad)


class _FromFloats(Protocol):
    def __call__(
        self, values: Sequence[float], shape: ShapeLike, **options: Unpack[Options]
    ) -> FloatTensor: ...


class _FromValues(Protocol[E_contra, T_co]):
    def __call__(
        self, values: Sequence[E_contra], shape: ShapeLike, *, device: DeviceLike | None = None
    ) -> T_co: ...


def _from_vec(dtype: AnyDType) -> Any:
    def of_floats(
        values: Any, shape: ShapeLike, *, device: Any = None, requires_grad: bool = False
    ) -> Any:
        return from_slice(values, shape, dtype=dtype, device=device, requires_grad=requires_grad)

    def of_others(values: Any, shape: ShapeLike, *, device: Any = None) -> Any:
        return from_slice(values, shape, dtype=dtype, device=device)

    function = of_floats if dtype._is_float else of_others
    return published(function, __name__, f"from_vec_{dtype}", f"`from_slice` in {dtype}.")


from_vec_f32: _FromFloats = _from_vec(dtypes.f32)
from_vec_f64: _FromFloats = _from_vec(dtypes.f64)
from_vec_i64: _FromValues[int, IntTensor] = _from_vec(dtypes.i64)
from_vec_i32: _FromValues[int, IntTensor] = _from_vec(dtypes.i32)
from_vec_u32: _FromValues[int, IntTensor] = _from_vec(dtypes.u32)
from_vec_u8: _FromValues[int, IntTensor] = _from_vec(dtypes.u8)
from_vec_bool: _FromValues[bool, BoolTensor] = _from_vec(dtypes.bool_)


@overload
def from_bytes(
    data: Buffer, shape: ShapeLike, *, dtype: None = None, **options: Unpack[Options]
) -> FloatTensor: ...
@overload
def from_bytes(
    data: Buffer, shape: ShapeLike, *, dtype: DType[T], **options: Unpack[Options]
) -> T: ...
@overload
def from_bytes(
    data: Buffer, shape: ShapeLike, *, dtype: DTypeLike, **options: Unpack[Options]
) -> Tensor: ...
def from_bytes(
    data: Buffer,
    shape: ShapeLike,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """From little-endian values in row-major order, f32 by default. The length must match."""
    made = decode_bytes(data, dtype_or(dtypes.f32, dtype), shape, device)
    return as_leaf("from_bytes", made, requires_grad)


def _constant(
    op: str, shape: ShapeLike, value: Any, dtype: AnyDType, device: DeviceLike | None
) -> Any:
    return constant(op, shape, value, dtype, usable_device(device))


@overload
def zeros(
    shape: ShapeLike, *sizes: int, dtype: None = None, **options: Unpack[Options]
) -> FloatTensor: ...
@overload
def zeros(shape: ShapeLike, *sizes: int, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def zeros(
    shape: ShapeLike, *sizes: int, dtype: DTypeLike, **options: Unpack[Options]
) -> Tensor: ...
@also_named(size="shape")
def zeros(
    shape: Any,
    *sizes: int,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """Zeros, f32 by default."""
    shape = (shape, *sizes) if sizes else shape
    made = _constant("zeros", shape, 0, dtype_or(dtypes.f32, dtype), device)
    return as_leaf("zeros", made, requires_grad)


@overload
def empty(
    shape: ShapeLike, *sizes: int, dtype: None = None, **options: Unpack[Options]
) -> FloatTensor: ...
@overload
def empty(shape: ShapeLike, *sizes: int, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def empty(
    shape: ShapeLike, *sizes: int, dtype: DTypeLike, **options: Unpack[Options]
) -> Tensor: ...
@also_named(size="shape")
def empty(
    shape: Any,
    *sizes: int,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """A tensor for a kernel to fill. Until then it holds anything; on `emulated`, NaN or -1."""
    shape = (shape, *sizes) if sizes else shape
    made = unwritten(as_shape("empty", shape), dtype_or(dtypes.f32, dtype), usable_device(device))
    return as_leaf("empty", made, requires_grad)


@overload
def ones(
    shape: ShapeLike, *sizes: int, dtype: None = None, **options: Unpack[Options]
) -> FloatTensor: ...
@overload
def ones(shape: ShapeLike, *sizes: int, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def ones(shape: ShapeLike, *sizes: int, dtype: DTypeLike, **options: Unpack[Options]) -> Tensor: ...
@also_named(size="shape")
def ones(
    shape: Any,
    *sizes: int,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """Ones, f32 by default."""
    shape = (shape, *sizes) if sizes else shape
    made = _constant("ones", shape, 1, dtype_or(dtypes.f32, dtype), device)
    return as_leaf("ones", made, requires_grad)


@overload
def full(
    shape: ShapeLike, value: bool, *, dtype: None = None, **options: Unpack[Options]
) -> BoolTensor: ...
@overload
def full(
    shape: ShapeLike, value: int, *, dtype: None = None, **options: Unpack[Options]
) -> IntTensor: ...
@overload
def full(
    shape: ShapeLike, value: float, *, dtype: None = None, **options: Unpack[Options]
) -> FloatTensor: ...
@overload
def full(shape: ShapeLike, value: Scalar, *, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def full(
    shape: ShapeLike, value: Scalar, *, dtype: DTypeLike, **options: Unpack[Options]
) -> Tensor: ...
@also_named(size="shape", fill_value="value")
def full(
    shape: ShapeLike,
    value: Scalar,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """One value everywhere. By default a float gives f32, an int i64 and a bool Bool."""
    made = _constant("full", shape, value, dtype_or(dtype_of_numbers(value), dtype), device)
    return as_leaf("full", made, requires_grad)


def trues(shape: ShapeLike, *, device: DeviceLike | None = None) -> BoolTensor:
    """A mask that is true everywhere."""
    return full(shape, True, device=device)


def falses(shape: ShapeLike, *, device: DeviceLike | None = None) -> BoolTensor:
    """A mask that is false everywhere."""
    return full(shape, False, device=device)


@overload
def scalar(value: bool, *, dtype: None = None, **options: Unpack[Options]) -> BoolTensor: ...
@overload
def scalar(value: int, *, dtype: None = None, **options: Unpack[Options]) -> IntTensor: ...
@overload
def scalar(value: float, *, dtype: None = None, **options: Unpack[Options]) -> FloatTensor: ...
@overload
def scalar(value: Scalar, *, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def scalar(value: Scalar, *, dtype: DTypeLike, **options: Unpack[Options]) -> Tensor: ...
def scalar(
    value: Scalar,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """One value at shape (1,). `tensor(value)` has shape ()."""
    made = _constant("scalar", 1, value, dtype_or(dtype_of_numbers(value), dtype), device)
    return as_leaf("scalar", made, requires_grad)


@overload
def phantom(shape: ShapeLike, *, dtype: None = None, **options: Unpack[Options]) -> FloatTensor: ...
@overload
def phantom(shape: ShapeLike, *, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def phantom(shape: ShapeLike, *, dtype: DTypeLike, **options: Unpack[Options]) -> Tensor: ...
def phantom(
    shape: ShapeLike,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """A meta tensor: a shape and a dtype with no storage.

    Ops on it give meta results, reading it raises MetaTensorError, and `copy_` gives it storage.
    """
    place = default_device() if device is None else Device(device)
    made = unwritten(as_shape("phantom", shape), dtype_or(dtypes.f32, dtype), place, meta=True)
    return as_leaf("phantom", made, requires_grad)
