"""Narrowing a tensor whose kind is known only at run time. Nothing here casts."""

from __future__ import annotations

from typing import Any, Generic, TypeVar, overload

from gputensor.core import dtypes
from gputensor.core.dtypes import AnyDType, DType, DTypeLike, Kind, as_dtype
from gputensor.core.errors import DTypeError
from gputensor.core.tensor import AnyKind, Bools, Floats, Ints, TensorImpl
from gputensor.ops.checks import check_tensor

T = TypeVar("T")


def _if_dtype(x: Any, dtype: AnyDType) -> Any:
    return x if x.dtype is dtype else None


def _if_kind(x: Any, kind: Kind) -> Any:
    return x if x.dtype.kind is kind else None


def _into(x: Any, kind: Kind) -> Any:
    check_tensor(f"into_{kind}", x, kind, "the tensor")
    return x


class Narrowing(TensorImpl, Generic[AnyKind, Floats, Ints, Bools]):
    __slots__ = ()

    def as_float(self) -> Floats | None:
        """This tensor if it is Float, else None."""
        out: Floats | None = _if_kind(self, Kind.FLOAT)
        return out

    def into_float(self) -> Floats:
        """This tensor if it is Float, else KindError."""
        out: Floats = _into(self, Kind.FLOAT)
        return out

    def as_int(self) -> Ints | None:
        """This tensor if it is Int, else None."""
        out: Ints | None = _if_kind(self, Kind.INT)
        return out

    def into_int(self) -> Ints:
        """This tensor if it is Int, else KindError."""
        out: Ints = _into(self, Kind.INT)
        return out

    def as_bool(self) -> Bools | None:
        """This tensor if it is Bool, else None."""
        out: Bools | None = _if_kind(self, Kind.BOOL)
        return out

    def into_bool(self) -> Bools:
        """This tensor if it is Bool, else KindError."""
        out: Bools = _into(self, Kind.BOOL)
        return out

    @overload
    def as_tensor(self, dtype: DType[T]) -> T: ...
    @overload
    def as_tensor(self, dtype: DTypeLike) -> AnyKind: ...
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

    def as_f32(self) -> Floats | None:
        """This tensor if its dtype is f32, else None."""
        out: Floats | None = _if_dtype(self, dtypes.f32)
        return out

    def is_f64(self) -> bool:
        """Whether the dtype is f64."""
        return self._dtype is dtypes.f64

    def as_f64(self) -> Floats | None:
        """This tensor if its dtype is f64, else None."""
        out: Floats | None = _if_dtype(self, dtypes.f64)
        return out

    def is_bf16(self) -> bool:
        """Whether the dtype is bf16."""
        return self._dtype is dtypes.bf16

    def as_bf16(self) -> Floats | None:
        """This tensor if its dtype is bf16, else None."""
        out: Floats | None = _if_dtype(self, dtypes.bf16)
        return out

    def is_f16(self) -> bool:
        """Whether the dtype is f16."""
        return self._dtype is dtypes.f16

    def as_f16(self) -> Floats | None:
        """This tensor if its dtype is f16, else None."""
        out: Floats | None = _if_dtype(self, dtypes.f16)
        return out

    def is_i64(self) -> bool:
        """Whether the dtype is i64."""
        return self._dtype is dtypes.i64

    def as_i64(self) -> Ints | None:
        """This tensor if its dtype is i64, else None."""
        out: Ints | None = _if_dtype(self, dtypes.i64)
        return out

    def is_i32(self) -> bool:
        """Whether the dtype is i32."""
        return self._dtype is dtypes.i32

    def as_i32(self) -> Ints | None:
        """This tensor if its dtype is i32, else None."""
        out: Ints | None = _if_dtype(self, dtypes.i32)
        return out

    def is_i16(self) -> bool:
        """Whether the dtype is i16."""
        return self._dtype is dtypes.i16

    def as_i16(self) -> Ints | None:
        """This tensor if its dtype is i16, else None."""
        out: Ints | None = _if_dtype(self, dtypes.i16)
        return out

    def is_i8(self) -> bool:
        """Whether the dtype is i8."""
        return self._dtype is dtypes.i8

    def as_i8(self) -> Ints | None:
        """This tensor if its dtype is i8, else None."""
        out: Ints | None = _if_dtype(self, dtypes.i8)
        return out

    def is_u32(self) -> bool:
        """Whether the dtype is u32."""
        return self._dtype is dtypes.u32

    def as_u32(self) -> Ints | None:
        """This tensor if its dtype is u32, else None."""
        out: Ints | None = _if_dtype(self, dtypes.u32)
        return out

    def is_u16(self) -> bool:
        """Whether the dtype is u16."""
        return self._dtype is dtypes.u16

    def as_u16(self) -> Ints | None:
        """This tensor if its dtype is u16, else None."""
        out: Ints | None = _if_dtype(self, dtypes.u16)
        return out

    def is_u8(self) -> bool:
        """Whether the dtype is u8."""
        return self._dtype is dtypes.u8

    def as_u8(self) -> Ints | None:
        """This tensor if its dtype is u8, else None."""
        out: Ints | None = _if_dtype(self, dtypes.u8)
        return out

    def is_bool(self) -> bool:
        """Whether the dtype is bool."""
        return self._dtype is dtypes.bool_
