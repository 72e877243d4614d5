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

    def _cast(self, dtype: DType[T]) -> T:
        return cast(self, dtype)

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
        return self._cast(dtypes.f32)

    def double(self) -> Floats:
        """`cast` to f64."""
        return self._cast(dtypes.f64)

    def half(self) -> Floats:
        """`cast` to f16."""
        return self._cast(dtypes.f16)

    def bfloat16(self) -> Floats:
        """`cast` to bf16."""
        return self._cast(dtypes.bf16)

    def long(self) -> Ints:
        """`cast` to i64."""
        return self._cast(dtypes.i64)

    def int(self) -> Ints:
        """`cast` to i32."""
        return self._cast(dtypes.i32)

    def short(self) -> Ints:
        """`cast` to i16."""
        return self._cast(dtypes.i16)

    def char(self) -> Ints:
        """`cast` to i8."""
        return self._cast(dtypes.i8)

    def byte(self) -> Ints:
        """`cast` to u8."""
        return self._cast(dtypes.u8)

    def bool(self) -> Bools:
        """Where x is not 0."""
        return self._cast(dtypes.bool_)
