"""Functions that make a tensor like another, and that describe dtypes."""

from typing import Any, NamedTuple, TypeVar, Unpack, overload

import numpy as np

from gputensor.core import dtypes
from gputensor.core.device import DeviceLike
from gputensor.core.dtypes import DType, DTypeLike, Kind, Scalar
from gputensor.ops.checks import check_tensor, dtype_of_kind
from gputensor.tensors.interop.importing import asarray
from gputensor.tensors.kinds import FloatTensor, Tensor
from gputensor.tensors.making import Options, a_number, made_like

T = TypeVar("T", bound=Tensor)


def _like(op: str, x: Tensor, value: Scalar | None, *options: Any) -> Any:
    check_tensor(op, x)
    return made_like(op, x, x.shape, value, *options)


@overload
def zeros_like(x: Tensor, *, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def zeros_like(x: T, **options: Unpack[Options]) -> T: ...
def zeros_like(
    x: Tensor,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """Zeros in x's shape, with its dtype and device unless they are given."""
    return _like("zeros_like", x, 0, dtype, device, requires_grad)


@overload
def ones_like(x: Tensor, *, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def ones_like(x: T, **options: Unpack[Options]) -> T: ...
def ones_like(
    x: Tensor,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """Ones in x's shape, with its dtype and device unless they are given."""
    return _like("ones_like", x, 1, dtype, device, requires_grad)


@overload
def empty_like(x: Tensor, *, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def empty_like(x: T, **options: Unpack[Options]) -> T: ...
def empty_like(
    x: Tensor,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """`gt.empty` with x's shape, dtype and device. It is contiguous, whatever x is."""
    return _like("empty_like", x, None, dtype, device, requires_grad)


@overload
def full_like(x: Tensor, fill_value: Scalar, *, dtype: DType[T], **o: Unpack[Options]) -> T: ...
@overload
def full_like(x: T, fill_value: Scalar, **options: Unpack[Options]) -> T: ...
def full_like(
    x: Tensor,
    fill_value: Scalar,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """One value in x's shape, with its dtype and device unless they are given."""
    return _like("full_like", x, a_number("full_like", fill_value), dtype, device, requires_grad)


def as_tensor(
    data: object, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Any:
    """`x.to(device, dtype)` of a tensor, and `gt.asarray` of anything else."""
    if isinstance(data, Tensor):
        return data.to(device, dtype)
    return asarray(data, dtype=dtype, device=device)


def from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """A tensor on the CPU that shares the array's memory, or an error if it cannot."""
    return asarray(array, copy=False)


def is_tensor(value: object) -> bool:
    """Whether this is a tensor of gputensor's."""
    return isinstance(value, Tensor)


def get_default_dtype() -> DType[FloatTensor]:
    """The dtype that Python floats give, which is always f32."""
    return dtypes.f32


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    tiny: float
    smallest_normal: float
    resolution: float
    dtype: DType[Any]


class IntInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType[Any]


def finfo(dtype: DTypeLike = dtypes.f32) -> FloatInfo:
    """A Float's `bits`, `eps`, `max`, `min`, `resolution` and `tiny`, its least normal number."""
    import ml_dtypes  # slow to import

    chosen = dtype_of_kind("finfo", dtype, Kind.FLOAT)
    found = ml_dtypes.finfo(chosen._numpy)  # type: ignore[no-untyped-call]
    eps, most, tiny = (float(value) for value in (found.eps, found.max, found.tiny))
    return FloatInfo(
        found.bits, eps, most, -most, tiny, tiny, 10.0 ** -int(found.precision), chosen
    )


def iinfo(dtype: DTypeLike) -> IntInfo:
    """An Int dtype's `bits`, `max` and `min`."""
    chosen = dtype_of_kind("iinfo", dtype, Kind.INT)
    return IntInfo(8 * chosen.size_in_bytes, chosen._int_range[-1], chosen._int_range[0], chosen)
