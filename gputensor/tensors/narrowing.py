"""Narrowing a tensor whose kind is known only at run time. Nothing here casts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar, overload

from gputensor.core import dtypes
from gputensor.core.dtypes import DType, DTypeLike, as_dtype
from gputensor.core.errors import DTypeError
from gputensor.core.record import Record
from gputensor.ops.checks import check_tensor

if TYPE_CHECKING:
    from gputensor.tensors import BoolTensor, FloatTensor, IntTensor, Tensor

T = TypeVar("T")


def _if_dtype(x: Any, dtype: DType[T]) -> T | None:
    return x if x.dtype is dtype else None


def _if_kind(x: Any, example: DType[T]) -> T | None:
    return x if x.dtype.kind is example.kind else None


def _into(x: Any, example: DType[T]) -> T:
    check_tensor(f"into_{example.kind}", x, example.kind, "the tensor")
    narrowed: T = x
    return narrowed


class Narrowing(Record):
    __slots__ = ()

    def as_float(self) -> FloatTensor | None:
        """This tensor if it is Float, else None."""
        return _if_kind(self, dtypes.f32)

    def into_float(self) -> FloatTensor:
        """This tensor if it is Float, else KindError."""
        return _into(self, dtypes.f32)

    def as_int(self) -> IntTensor | None:
        """This tensor if it is Int, else None."""
        return _if_kind(self, dtypes.i64)

    def into_int(self) -> IntTensor:
        """This tensor if it is Int, else KindError."""
        return _into(self, dtypes.i64)

    def as_bool(self) -> BoolTensor | None:
        """This tensor if it is Bool, else None."""
        return _if_kind(self, dtypes.bool_)

    def into_bool(self) -> BoolTensor:
        """This tensor if it is Bool, else KindError."""
        return _into(self, dtypes.bool_)

    @overload
    def as_tensor(self, dtype: DType[T]) -> T: ...
    @overload
    def as_tensor(self, dtype: DTypeLike) -> Tensor: ...
    def as_tensor(self, dtype: DTypeLike) -> Any:
        """This tensor if it has the dtype, else DTypeError."""
        if self._dtype is not (dtype := as_dtype(dtype)):
            raise DTypeError(
                f"as_tensor: the tensor is {self.dtype}, not {dtype}; use cast({dtype!r})"
            )
        return self

    def is_f32(self) -> bool:
        """Whether the dtype is f32."""
        return self._dtype is dtypes.f32

    def as_f32(self) -> FloatTensor | None:
        """This tensor if its dtype is f32, else None."""
        return _if_dtype(self, dtypes.f32)

    def is_f64(self) -> bool:
        """Whether the dtype is f64."""
        return self._dtype is dtypes.f64

    def as_f64(self) -> FloatTensor | None:
        """This tensor if its dtype is f64, else None."""
        return _if_dtype(self, dtypes.f64)

    def is_bf16(self) -> bool:
        """Whether the dtype is bf16."""
        return self._dtype is dtypes.bf16

    def as_bf16(self) -> FloatTensor | None:
        """This tensor if its dtype is bf16, else None."""
        return _if_dtype(self, dtypes.bf16)

    def is_f16(self) -> bool:
        """Whether the dtype is f16."""
        return self._dtype is dtypes.f16

    def as_f16(self) -> FloatTensor | None:
        """This tensor if its dtype is f16, else None."""
        return _if_dtype(self, dtypes.f16)

    def is_i64(self) -> bool:
        """Whether the dtype is i64."""
        return self._dtype is dtypes.i64

    def as_i64(self) -> IntTensor | None:
        """This tensor if its dtype is i64, else None."""
        return _if_dtype(self, dtypes.i64)

    def is_i32(self) -> bool:
        """Whether the dtype is i32."""
        return self._dtype is dtypes.i32

    def as_i32(self) -> IntTensor | None:
        """This tensor if its dtype is i32, else None."""
        return _if_dtype(self, dtypes.i32)

    def is_i16(self) -> bool:
        """Whether the dtype is i16."""
        return self._dtype is dtypes.i16

    def as_i16(self) -> IntTensor | None:
        """This tensor if its dtype is i16, else None."""
        return _if_dtype(self, dtypes.i16)

    def is_i8(self) -> bool:
        """Whether the dtype is i8."""
        return self._dtype is dtypes.i8

    def as_i8(self) -> IntTensor | None:
        """This tensor if its dtype is i8, else None."""
        return _if_dtype(self, dtypes.i8)

    def is_u32(self) -> bool:
        """Whether the dtype is u32."""
        return self._dtype is dtypes.u32

    def as_u32(self) -> IntTensor | None:
        """This tensor if its dtype is u32, else None."""
        return _if_dtype(self, dtypes.u32)

    def is_u16(self) -> bool:
        """Whether the dtype is u16."""
        return self._dtype is dtypes.u16

    def as_u16(self) -> IntTensor | None:
        """This tensor if its dtype is u16, else None."""
        return _if_dtype(self, dtypes.u16)

    def is_u8(self) -> bool:
        """Whether the dtype is u8."""
        return self._dtype is dtypes.u8

    def as_u8(self) -> IntTensor | None:
        """This tensor if its dtype is u8, else None."""
        return _if_dtype(self, dtypes.u8)

    def is_bool(self) -> bool:
        """Whether the dtype is bool."""
        return self._dtype is dtypes.bool_
