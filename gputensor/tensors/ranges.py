"""Functions that make ranges and square matrices. The keywords are those of `creation`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar, Unpack, overload

from gputensor.core.device import DeviceLike, usable_device
from gputensor.core.dtypes import AnyDType, DType, DTypeLike, Kind, f32, f64, i64
from gputensor.core.errors import ArgumentError, KindError
from gputensor.ops import checks
from gputensor.ops.checks import as_size, describe, dtype_of_kind, dtype_of_numbers
from gputensor.ops.indexing import joining
from gputensor.ops.pointwise.elementwise import generate
from gputensor.ops.pointwise.expression import Expr, pick, position
from gputensor.tensors.creation import tensor, trues
from gputensor.tensors.kinds import BoolTensor, FloatTensor, IntTensor, Tensor
from gputensor.tensors.making import Options, as_leaf, dtype_or
from gputensor.tensors.spelling import also_named

T = TypeVar("T", bound=Tensor)


def _arange(start: Expr, step: Expr) -> Expr:
    return start + position * step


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
    if chosen.kind is Kind.BOOL:
        raise KindError("arange: needs a Float or Int dtype, not bool")
    working: AnyDType = i64 if chosen.kind is Kind.INT else f64
    start, end, step = (checks.as_scalar("arange", working, n, False) for n in (start, end, step))
    if step == 0 or not all(abs(n) < math.inf for n in (start, end, step)):
        raise ArgumentError(f"arange: cannot count from {start} to {end} in steps of {step}")
    steps = -((start - end) // step) if working is i64 else (end - start) / step
    (count,) = checks.as_shape("arange", math.ceil(min(max(steps, 0), 2**63)))
    if working is i64:
        for bound in (start, start + (count - 1) * step) if count else ():
            if bound not in chosen._int_range:
                raise checks.out_of_range("arange", bound, chosen)
        step = (step + 2**63) % 2**64 - 2**63  # Ints wrap, so this is the same step
    made = generate(_arange, (count,), chosen, usable_device(device), start, step, working=working)
    return as_leaf("arange", made, requires_grad)


def _linspace(start: Expr, stop: Expr, step: Expr, last: Expr) -> Expr:
    """Each half counts from its own end, so both ends are exact."""
    return pick(2 * position <= last, start + position * step, stop - (last - position) * step)


@also_named(end="stop", steps="n")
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
    start, stop = (checks.as_scalar("linspace", f64, end) for end in (start, stop))
    last = as_size("linspace", "n", n) - 1
    numbers = start, stop, (stop - start) / max(last, 1), last
    made = generate(_linspace, (last + 1,), chosen, usable_device(device), *numbers, working=f64)
    out: FloatTensor = as_leaf("linspace", made, requires_grad)
    return out


def _square(
    op: str,
    n: int,
    diagonals: tuple[float, float],
    dtype: DTypeLike | None,
    device: DeviceLike | None,
    requires_grad: bool,
    m: int | None = None,
) -> Any:
    shape = as_size(op, "n", n), as_size(op, "m", n if m is None else m)
    made = joining.band(shape, *diagonals, dtype_or(f32, dtype), usable_device(device))
    return as_leaf(op, made, requires_grad)


def _moved(op: str, x: Tensor, dtype: Any, device: Any, requires_grad: bool) -> Any:
    made = x.to(device, dtype)
    return made if made._node else as_leaf(op, made, requires_grad)


def _gap(op: str, diagonal: bool) -> int:
    if not isinstance(diagonal, bool):
        raise KindError(
            f"{op}: diagonal must be True or False, not {describe(diagonal)}; "
            f"for an offset use gt.ones((n, n)).{op}(k)"
        )
    return 0 if diagonal else 1


@overload
def eye(
    n: int, m: int | None = None, *, dtype: None = None, **options: Unpack[Options]
) -> FloatTensor: ...
@overload
def eye(n: int, m: int | None = None, *, dtype: DType[T], **options: Unpack[Options]) -> T: ...
@overload
def eye(
    n: int, m: int | None = None, *, dtype: DTypeLike, **options: Unpack[Options]
) -> Tensor: ...
def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """An n × n, or n × m, matrix with ones on its diagonal."""
    return _square("eye", n, (0, 0), dtype, device, requires_grad, m)


@overload
def tril(n: T, diagonal: int = 0) -> T: ...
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
    n: Any,
    diagonal: Any = True,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """An n × n matrix with ones below the main diagonal, and on it if `diagonal` is true.

    Of a tensor, it is `x.tril(diagonal)`, from the main diagonal by default.
    """
    if isinstance(n, Tensor) and n.shape:
        return _moved(
            "tril", n.tril(0 if diagonal is True else diagonal), dtype, device, requires_grad
        )
    return _square("tril", n, (-math.inf, -_gap("tril", diagonal)), dtype, device, requires_grad)


@overload
def triu(n: T, diagonal: int = 0) -> T: ...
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
    n: Any,
    diagonal: Any = True,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """An n × n matrix with ones above the main diagonal, and on it if `diagonal` is true.

    Of a tensor, it is `x.triu(diagonal)`, from the main diagonal by default.
    """
    if isinstance(n, Tensor) and n.shape:
        return _moved(
            "triu", n.triu(0 if diagonal is True else diagonal), dtype, device, requires_grad
        )
    return _square("triu", n, (_gap("triu", diagonal), math.inf), dtype, device, requires_grad)


@overload
def diag(values: T, diagonal: int = 0, *, dtype: None = None, **options: Unpack[Options]) -> T: ...
@overload
def diag(
    values: Sequence[bool], diagonal: int = 0, *, dtype: None = None, **options: Unpack[Options]
) -> BoolTensor: ...
@overload
def diag(
    values: Sequence[int], diagonal: int = 0, *, dtype: None = None, **options: Unpack[Options]
) -> IntTensor: ...
@overload
def diag(
    values: Sequence[float], diagonal: int = 0, *, dtype: None = None, **options: Unpack[Options]
) -> FloatTensor: ...
@overload
def diag(
    values: object, diagonal: int = 0, *, dtype: DType[T], **options: Unpack[Options]
) -> T: ...
@overload
def diag(
    values: object, diagonal: int = 0, *, dtype: DTypeLike | None = None, **options: Unpack[Options]
) -> Tensor: ...
def diag(
    values: object,
    diagonal: int = 0,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """A matrix with these values on a diagonal, or a matrix's diagonal. It is differentiable."""
    x = values if isinstance(values, Tensor) else tensor(values, dtype=dtype, device=device)
    return _moved("diag", x.diag(diagonal), dtype, device, requires_grad)


def tril_indices(
    row: int, col: int, offset: int = 0, *, dtype: DTypeLike = i64, device: DeviceLike | None = None
) -> IntTensor:
    """The rows, then the columns, of a matrix's lower triangle. It waits for the device."""
    return trues((row, col), device=device).tril(offset).nonzero().T.cast_int(dtype)


def triu_indices(
    row: int, col: int, offset: int = 0, *, dtype: DTypeLike = i64, device: DeviceLike | None = None
) -> IntTensor:
    """The rows, then the columns, of a matrix's upper triangle. It waits for the device."""
    return trues((row, col), device=device).triu(offset).nonzero().T.cast_int(dtype)
