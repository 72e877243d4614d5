"""Constants whose elements follow from their position: ranges, identities and triangles."""

import math
from typing import Any

from gputensor.core.device import Device
from gputensor.core.dtypes import AnyDType, Kind, bool_, f64, i64
from gputensor.core.errors import ArgumentError, KindError, ShapeError
from gputensor.core.layout import Layout, Shape
from gputensor.core.tensor import TensorImpl
from gputensor.ops.checks import R, as_int, as_scalar, as_shape, as_size, out_of_range
from gputensor.ops.indexing.writes import embed_in_zeros
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, generate
from gputensor.ops.pointwise.expression import Expr, pick, position


def _position() -> Expr:
    return position


def positions(shape: Shape, like: TensorImpl) -> TensorImpl:
    """Each element's row-major number, on the device of `like`."""
    out: TensorImpl = generate(_position, shape, i64, like.device, meta=like.is_meta)
    return out


def _arange(start: Expr, step: Expr) -> Expr:
    return start + position * step


def arange(start: Any, end: Any, step: Any, dtype: AnyDType, device: Device) -> Any:
    if dtype.kind is Kind.BOOL:
        raise KindError("arange: needs a Float or Int dtype, not bool")
    working: AnyDType = i64 if dtype.kind is Kind.INT else f64
    start, end, step = (as_scalar("arange", working, n, False) for n in (start, end, step))
    if step == 0 or not all(abs(n) < math.inf for n in (start, end, step)):
        raise ArgumentError(f"arange: cannot count from {start} to {end} in steps of {step}")
    steps = -((start - end) // step) if working is i64 else (end - start) / step
    (count,) = as_shape("arange", math.ceil(min(max(steps, 0), 2**63)))
    if working is i64:
        for bound in (start, start + (count - 1) * step) if count else ():
            if bound not in dtype._int_range:
                raise out_of_range("arange", bound, dtype)
        step = (step + 2**63) % 2**64 - 2**63  # Ints wrap, so this is the same step
    return generate(_arange, (count,), dtype, device, start, step, working=working)


def _linspace(start: Expr, stop: Expr, step: Expr, last: Expr) -> Expr:
    """Each half counts from its own end, so both ends are exact."""
    return pick(2 * position <= last, start + position * step, stop - (last - position) * step)


def linspace(start: Any, stop: Any, n: Any, dtype: AnyDType, device: Device) -> Any:
    start, stop = as_scalar("linspace", f64, start), as_scalar("linspace", f64, stop)
    last = as_size("linspace", "n", n) - 1
    step = (stop - start) / max(last, 1)
    return generate(_linspace, (last + 1,), dtype, device, start, stop, step, last, working=f64)


def _band(columns: Expr, lowest: Expr, highest: Expr) -> Expr:
    diagonal = functions.mod(position, columns) - functions.trunc_div(position, columns)
    return (diagonal >= lowest) & (diagonal <= highest)


def band(
    shape: tuple[int, int],
    lowest: float,
    highest: float,
    dtype: AnyDType,
    device: Device,
    meta: bool = False,
) -> Any:
    """Ones from diagonal `lowest` through `highest`, counted upwards from the main one."""
    rows, columns = shape
    limits = (int(min(max(limit, -rows), columns)) for limit in (lowest, highest))
    return generate(_band, shape, dtype, device, columns, *limits, working=i64, meta=meta)


def triangle(op: str, x: R, k: int) -> R:
    """`tril` or `triu` of each matrix."""
    if len(x.shape) < 2:
        raise ShapeError(f"{op}: needs at least two dims, not shape {x.shape}")
    k = as_int(op, "k", k)
    lowest, highest = (-math.inf, k) if op == "tril" else (k, math.inf)
    kept: R = band((x.shape[-2], x.shape[-1]), lowest, highest, bool_, x.device, x.is_meta)
    return apply(pick, kept, x, 0, working=x.dtype)


def diagonal_matrix(values: TensorImpl) -> Any:
    if len(values.shape) != 1:
        raise ShapeError(
            f"diag: needs a list of values, not shape {values.shape}; "
            "for the diagonal of a matrix use gt.einsum('ii->i', x)"
        )
    (n,) = values.shape
    return embed_in_zeros(values, Layout((n,), (n + 1,), 0), (n, n))
