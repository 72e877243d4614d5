"""PyTorch's short casts. They have a class of their own, in which `float` and `int` are methods."""

from __future__ import annotations

from typing import Any, Generic, TypeVar, overload

from gputensor.core import dtypes
from gputensor.core.dtypes import DType, DTypeLike, as_dtype
from gputensor.core.tensor import AnyKind, Bools, Floats, Ints, TensorImpl
from gputensor.ops.checks import R, check_tensor
from gputensor.ops.host import move
from gputensor.ops.pointwise.elementwise import cast

T = TypeVar("T")


class Casting(TensorImpl, Generic[AnyKind, Floats, Ints, Bools]):
    __slots__ = ()

    @overload
    def type(self, dtype: DType[T]) -> T: ...
    @overload
    def type(self, dtype: DTypeLike) -> AnyKind: ...
    def type(self, dtype: DTypeLike) -> Any:
        """`cast`."""
        return cast(self, as_dtype(dtype))

    def type_as(self, other: R) -> R:
        """In the dtype of another tensor, and on its device."""
        check_tensor("type_as", other)
        out: R = cast(self, other.dtype)
        return out if out.device is other.device else move(out, other.device)

    def float(self) -> Floats:
        """`cast` to f32."""
        out: Floats = cast(self, dtypes.f32)
        return out

    def double(self) -> Floats:
        """`cast` to f64."""
        out: Floats = cast(self, dtypes.f64)
        return out

    def half(self) -> Floats:
        """`cast` to f16."""
        out: Floats = cast(self, dtypes.f16)
        return out

    def bfloat16(self) -> Floats:
        """`cast` to bf16."""
        out: Floats = cast(self, dtypes.bf16)
        return out

    def long(self) -> Ints:
        """`cast` to i64."""
        out: Ints = cast(self, dtypes.i64)
        return out

    def int(self) -> Ints:
        """`cast` to i32."""
        out: Ints = cast(self, dtypes.i32)
        return out

    def short(self) -> Ints:
        """`cast` to i16."""
        out: Ints = cast(self, dtypes.i16)
        return out

    def char(self) -> Ints:
        """`cast` to i8."""
        out: Ints = cast(self, dtypes.i8)
        return out

    def byte(self) -> Ints:
        """`cast` to u8."""
        out: Ints = cast(self, dtypes.u8)
        return out

    def bool(self) -> Bools:
        """Where x is not 0."""
        out: Bools = cast(self, dtypes.bool_)
        return out
