"""Casts, device moves, copies, whole-tensor writes, and narrowing to a kind."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

from gputensor.core import dtypes
from gputensor.core.device import Device, DeviceLike
from gputensor.core.dtypes import AnyDType, DType, DTypeLike, Kind, Scalar, as_dtype
from gputensor.core.errors import DTypeError, KindError
from gputensor.core.tensor import AnyKind, Bools, Floats, Ints, TensorImpl, published
from gputensor.ops.checks import ShapeLike, as_operand, check_choice, check_tensor, dtype_of_kind
from gputensor.ops.host import move, to_device
from gputensor.ops.indexing import views
from gputensor.ops.indexing.writes import assign, copy_into
from gputensor.ops.pointwise.elementwise import cast, contiguous, copy, detach, filled
from gputensor.tensors import pickling
from gputensor.tensors.host_data import Buffer, decode_bytes
from gputensor.tensors.interop.exporting import Sharing

T = TypeVar("T")
CONTIGUOUS = "contiguous_format"  # the one memory format


class Converting(Sharing, Generic[AnyKind, Floats, Ints, Bools]):
    __slots__ = ()

    @overload
    def cast(self, dtype: DType[T]) -> T: ...
    @overload
    def cast(self, dtype: DTypeLike) -> AnyKind: ...
    def cast(self, dtype: DTypeLike) -> Any:
        """In another dtype; or this very tensor, if it has that one.

        Float to Float is differentiable. Float to Int truncates and saturates, and NaN gives 0.
        Int to Int wraps. To Bool, whatever is not 0 is true.
        """
        return cast(self, as_dtype(dtype))

    def cast_float(self, dtype: DTypeLike = dtypes.f32) -> Floats:
        """`cast` to a Float dtype."""
        out: Floats = cast(self, dtype_of_kind("cast_float", dtype, Kind.FLOAT))
        return out

    def cast_int(self, dtype: DTypeLike = dtypes.i64) -> Ints:
        """`cast` to an Int dtype."""
        out: Ints = cast(self, dtype_of_kind("cast_int", dtype, Kind.INT))
        return out

    def cast_bool(self, dtype: DTypeLike = dtypes.bool_) -> Bools:
        """Where x is not 0."""
        out: Bools = cast(self, dtype_of_kind("cast_bool", dtype, Kind.BOOL))
        return out

    def to_device(self, device: DeviceLike) -> Self:
        """This very tensor if it is there; else a contiguous copy that is a leaf.

        It keeps `requires_grad`. Backward raises if the original should have had its gradient: use
        `to` for that, or `detach()` first.
        """
        return to_device(self, device)

    def cpu(self) -> Self:
        """`to_device("cpu")`."""
        return to_device(self, "cpu")

    def cuda(self, index: int | None = None) -> Self:
        """`to_device` for a GPU: the numbered one, else the one it is on, else `"cuda"`."""
        index = self.device.index if index is None else index
        return to_device(self, "cuda" if index is None else f"cuda:{index}")

    @overload
    def to(self, target: DType[T], /, *, non_blocking: bool = ..., copy: bool = ...) -> T: ...
    @overload
    def to(self, target: Device, /, *, non_blocking: bool = ..., copy: bool = ...) -> Self: ...
    @overload
    def to(
        self,
        target: DeviceLike | DTypeLike | TensorImpl,
        /,
        *,
        non_blocking: bool = ...,
        copy: bool = ...,
    ) -> Any: ...
    @overload
    def to(
        self,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        *,
        non_blocking: bool = ...,
        copy: bool = ...,
    ) -> Any: ...
    def to(
        self,
        device: Any = None,
        dtype: DTypeLike | None = None,
        *,
        non_blocking: bool = False,
        copy: bool = False,
    ) -> Any:
        """A differentiable move, `cast`, or both. A dtype, or a tensor to match, may stand alone.

        `copy` rules out this very tensor as the result. `non_blocking` permits a move not to wait.
        """
        if dtype is None and isinstance(device, TensorImpl):
            device, dtype = device.device, device.dtype
        elif dtype is None and names_a_dtype(device):
            device, dtype = None, device
        moved = self if dtype is None else cast(self, as_dtype(dtype))
        moved = moved if device is None else move(moved, device)
        return self.copy() if copy and moved is self else moved

    @property
    def data(self) -> Self:
        """`detach()`. To replace a tensor's values, use `data.copy_(values)`."""
        return detach(self)

    @data.setter
    def data(self, value: Self) -> None:
        # `x.data -= y` has written already, and assigns the same elements back.
        is_tensor = isinstance(value, TensorImpl)
        if not (is_tensor and value._storage is self._storage and value._layout == self._layout):
            raise KindError("data: a tensor keeps its storage; write with x.data.copy_(values)")

    def detach(self) -> Self:
        """The same memory, outside the graph."""
        return detach(self)

    def copy(self) -> Self:
        """A contiguous copy, which is differentiable."""
        return copy(self)

    def clone(self, *, memory_format: str = CONTIGUOUS) -> Self:
        """`copy`."""
        check_choice("clone", "memory_format", memory_format, (CONTIGUOUS,))
        return copy(self)

    def contiguous(self, memory_format: str = CONTIGUOUS) -> Self:
        """This very tensor if it is contiguous, else a copy."""
        if memory_format is not CONTIGUOUS:
            check_choice("contiguous", "memory_format", memory_format, (CONTIGUOUS,))
        return contiguous(self)

    def zeros_like(self) -> Self:
        """Zeros with this tensor's shape, dtype and device."""
        return filled(self, 0)

    def ones_like(self) -> Self:
        """Ones with this tensor's shape, dtype and device."""
        return filled(self, 1)

    def copy_(self, src: Self) -> Self:
        """Write `src` over this tensor, broadcasting it. A meta tensor gets storage this way."""
        return copy_into(self, src)

    def fill_(self, value: Scalar) -> Self:
        """Write one number everywhere."""
        return assign("fill_", self, as_operand("fill_", self, value))

    def zero_(self) -> Self:
        """Write zero everywhere."""
        return assign("zero_", self, 0)

    @staticmethod
    def from_bytes(
        data: Buffer, dtype: DTypeLike, shape: ShapeLike, device: DeviceLike | None = None
    ) -> AnyKind:
        """A tensor from little-endian values in row-major order. The length must match."""
        out: AnyKind = decode_bytes(data, as_dtype(dtype), shape, device)
        return out

    def __copy__(self) -> Self:
        return views.reshape(self, self.shape, "view")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        leaf: Self = copy(detach(self))
        leaf._requires_grad = self._requires_grad
        return leaf

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce(self)


def names_a_dtype(target: object) -> bool:
    """Whether the one argument of `to` is a dtype. Any other text is taken for a device."""
    if isinstance(target, str):
        return any(target in (dtype.name, dtype._long_name) for dtype in dtypes.ALL_DTYPES)
    return not (target is None or isinstance(target, Device | int))


# Narrowing a tensor whose kind is known only at run time. Nothing here casts.


def _is_dtype(dtype: AnyDType) -> Callable[[TensorImpl], bool]:
    def method(self: TensorImpl) -> bool:
        return self._dtype is dtype

    return published(method, __name__, f"Narrowing.is_{dtype}", f"Whether the dtype is {dtype}.")


def _as_dtype(dtype: AnyDType) -> Any:
    def method(self: TensorImpl) -> TensorImpl | None:
        return self if self._dtype is dtype else None

    doc = f"This tensor if its dtype is {dtype}, else None."
    return published(method, __name__, f"Narrowing.as_{dtype}", doc)


def _if_kind(x: Any, kind: Kind) -> Any | None:
    return x if x.dtype.kind is kind else None


def _into(x: Any, kind: Kind) -> Any:
    check_tensor(f"into_{kind}", x, kind, "the tensor")
    return x


class Narrowing(TensorImpl, Generic[AnyKind, Floats, Ints, Bools]):
    __slots__ = ()

    def as_float(self) -> Floats | None:
        """This tensor if it is Float, else None."""
        return _if_kind(self, Kind.FLOAT)

    def into_float(self) -> Floats:
        """This tensor if it is Float, else KindError."""
        out: Floats = _into(self, Kind.FLOAT)
        return out

    def as_int(self) -> Ints | None:
        """This tensor if it is Int, else None."""
        return _if_kind(self, Kind.INT)

    def into_int(self) -> Ints:
        """This tensor if it is Int, else KindError."""
        out: Ints = _into(self, Kind.INT)
        return out

    def as_bool(self) -> Bools | None:
        """This tensor if it is Bool, else None."""
        return _if_kind(self, Kind.BOOL)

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

    as_f32: Callable[[], Floats | None] = _as_dtype(dtypes.f32)
    as_f64: Callable[[], Floats | None] = _as_dtype(dtypes.f64)
    as_bf16: Callable[[], Floats | None] = _as_dtype(dtypes.bf16)
    as_f16: Callable[[], Floats | None] = _as_dtype(dtypes.f16)
    as_i64: Callable[[], Ints | None] = _as_dtype(dtypes.i64)
    as_i32: Callable[[], Ints | None] = _as_dtype(dtypes.i32)
    as_i16: Callable[[], Ints | None] = _as_dtype(dtypes.i16)
    as_i8: Callable[[], Ints | None] = _as_dtype(dtypes.i8)
    as_u32: Callable[[], Ints | None] = _as_dtype(dtypes.u32)
    as_u16: Callable[[], Ints | None] = _as_dtype(dtypes.u16)
    as_u8: Callable[[], Ints | None] = _as_dtype(dtypes.u8)

    is_f32 = _is_dtype(dtypes.f32)
    is_f64 = _is_dtype(dtypes.f64)
    is_bf16 = _is_dtype(dtypes.bf16)
    is_f16 = _is_dtype(dtypes.f16)
    is_i64 = _is_dtype(dtypes.i64)
    is_i32 = _is_dtype(dtypes.i32)
    is_i16 = _is_dtype(dtypes.i16)
    is_i8 = _is_dtype(dtypes.i8)
    is_u32 = _is_dtype(dtypes.u32)
    is_u16 = _is_dtype(dtypes.u16)
    is_u8 = _is_dtype(dtypes.u8)
    is_bool = _is_dtype(dtypes.bool_)
