"""Functions that make ranges and square matrices. The keywords are those of `creation`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar, Unpack, overload

from gputensor.core.device import DeviceLike, usable_device
from gputensor.core.dtypes import DType, DTypeLike, Kind, f32
from gputensor.core.errors import KindError
from gputensor.ops.checks import as_size, describe, dtype_of_kind, dtype_of_numbers
from gputensor.ops.indexing import joining
from gputensor.tensors.creation import Options, as_leaf, dtype_or, tensor
from gputensor.tensors.kinds import BoolTensor, FloatTensor, IntTensor, Tensor

T = TypeVar("T", bound=Tensor)


@overload
def arange(
    start: int,
    end: int | None = None,
    step: int = 1,
    *,
    dtype: None = None,
    **options: Unpack[Options],
) -> IntTensor: ...
@overload
def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: None = None,
    **options: Unpack[Options],
) -> FloatTensor: ...
@overload
def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DType[T],
    **options: Unpack[Options],
) -> T: ...
@overload
def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike,
    **options: Unpack[Options],
) -> Tensor: ...
def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """From `start` up to but not including `end`; `arange(end)` starts at 0. Ints give i64."""
    if end is None:
        start, end = 0, start
    chosen = dtype_or(dtype_of_numbers(start, end, step, 0), dtype)
    made = joining.arange(start, end, step, chosen, usable_device(device))
    return as_leaf("arange", made, requires_grad)


def linspace(
    start: float,
    stop: float,
    n: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> FloatTensor:
    """n evenly spaced Floats, with both ends."""
    chosen = dtype_of_kind("linspace", dtype_or(f32, dtype), Kind.FLOAT)
    made = joining.linspace(start, stop, n, chosen, usable_device(device))
    out: FloatTensor = as_leaf("linspace", made, requires_grad)
    return out


def _square(
    op: str,
    n: int,
    diagonals: tuple[float, float],
    dtype: DTypeLike | None,
    device: DeviceLike | None,
    requires_grad: bool,
) -> Any:
    if isinstance(n, Tensor) and n.shape and op != "eye":
        raise KindError(f"{op}: makes a matrix of ones from its size; for a tensor use x.{op}()")
    n = as_size(op, "n", n)
    made = joining.band((n, n), *diagonals, dtype_or(f32, dtype), usable_device(device))
    return as_leaf(op, made, requires_grad)


def _gap(op: str, diagonal: bool) -> int:
    if not isinstance(diagonal, bool):
        raise KindError(
            f"{op}: diagonal must be True or False, not {describe(diagonal)}; "
            f"for an offset use gt.ones((n, n)).{op}(k)"
        )
    return 0 if diagonal else 1


@overload
def eye(n: int, *, dtype: None = None, **options: Unpack[Options]) -> FloatTensor: ...
@overload
def eye(n: int, *, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def eye(n: int, *, dtype: DTypeLike, **options: Unpack[Options]) -> Tensor: ...
def eye(
    n: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """The n × n identity matrix."""
    return _square("eye", n, (0, 0), dtype, device, requires_grad)


@overload
def tril(
    n: int, diagonal: bool = True, *, dtype: None = None, **options: Unpack[Options]
) -> FloatTensor: ...
@overload
def tril(n: int, diagonal: bool = True, *, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def tril(
    n: int, diagonal: bool = True, *, dtype: DTypeLike, **options: Unpack[Options]
) -> Tensor: ...
def tril(
    n: int,
    diagonal: bool = True,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """An n × n matrix with ones below the main diagonal, and on it if `diagonal` is true."""
    return _square("tril", n, (-math.inf, -_gap("tril", diagonal)), dtype, device, requires_grad)


@overload
def triu(
    n: int, diagonal: bool = True, *, dtype: None = None, **options: Unpack[Options]
) -> FloatTensor: ...
@overload
def triu(n: int, diagonal: bool = True, *, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def triu(
    n: int, diagonal: bool = True, *, dtype: DTypeLike, **options: Unpack[Options]
) -> Tensor: ...
def triu(
    n: int,
    diagonal: bool = True,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """An n × n matrix with ones above the main diagonal, and on it if `diagonal` is true."""
    return _square("triu", n, (_gap("triu", diagonal), math.inf), dtype, device, requires_grad)


@overload
def diag(values: T, *, dtype: None = None, **options: Unpack[Options]) -> T: ...
@overload
def diag(
    values: Sequence[bool], *, dtype: None = None, **options: Unpack[Options]
) -> BoolTensor: ...
@overload
def diag(values: Sequence[int], *, dtype: None = None, **options: Unpack[Options]) -> IntTensor: ...
@overload
def diag(
    values: Sequence[float], *, dtype: None = None, **options: Unpack[Options]
) -> FloatTensor: ...
@overload
def diag(values: object, *, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def diag(
    values: object, *, dtype: DTypeLike | None = None, **options: Unpack[Options]
) -> Tensor: ...
def diag(
    values: object,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """A square matrix with these values on its diagonal. From a tensor it is differentiable."""
    if isinstance(values, Tensor):
        made = joining.diagonal_matrix(values.to(device, dtype))
    else:
        made = joining.diagonal_matrix(tensor(values, dtype=dtype, device=device))
    return made if made._node else as_leaf("diag", made, requires_grad)
