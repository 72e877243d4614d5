"""Max and average pooling over the last two dims of (batch, channels, height, width)."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import AnyDType, i32, u8
from gputensor.core.errors import ShapeError
from gputensor.core.fused.pooling import Slide, WindowMax, WindowSpread, WindowSum
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import Shape
from gputensor.core.record import Record
from gputensor.ops import functions, views
from gputensor.ops.channels import channels_to_end, channels_to_front, is_channels_last
from gputensor.ops.checks import R, result_of
from gputensor.ops.elementwise import apply, generate
from gputensor.ops.expression import Expr, position


class Pooling(NamedTuple):
    """An op's checked options. With `ceil_mode`, a last window may hang over the padding."""

    op: str
    down: Slide
    across: Slide
    ceil_mode: bool
    divisor: int = 1

    def pooled_shape(self, planes: Record) -> Shape:
        outer, height, width, inner = planes.shape
        return outer, self._count(self.down, height), self._count(self.across, width), inner

    def _count(self, slide: Slide, size: int) -> int:
        room = size + 2 * slide.padding - slide.span
        count = (room + (slide.stride - 1 if self.ceil_mode else 0)) // slide.stride + 1
        count -= (count - 1) * slide.stride >= size + slide.padding  # it must begin by the input
        if count < 1:
            raise ShapeError(
                f"{self.op}: a window that spans {slide.span} does not fit a size of {size} with "
                f"padding {slide.padding}"
            )
        return count


def _as_planes(x: R) -> R:
    """As (outer, height, width, inner), with the channels on the side where they lie in memory."""
    if is_channels_last(x):
        return channels_to_end(x)
    return views.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:], 1))


def _as_images(planes: R, like: Record) -> R:
    if is_channels_last(like):
        return channels_to_front(planes)
    return views.reshape(planes, (*like.shape[:2], *planes.shape[1:3]))


def max_pool(x: R, pooling: Pooling) -> R:
    op, down, across = pooling[:3]
    planes = _as_planes(x)
    out: R = result_of(op, pooling.pooled_shape(planes), x.dtype, x)
    if tracked(x):
        choices = result_of(op, out.shape, u8 if down.taps * across.taps < 256 else i32, x)
        dispatch(WindowMax(down, across, True), (planes,), (out, choices))
        rule = partial(_rule, pooling, WindowSpread, planes.shape, x.dtype)
        attach(op, out, (planes,), rule, choices)
    else:
        dispatch(WindowMax(down, across, False), (planes,), (out,))
    return _as_images(out, x)


def _linear(
    pooling: Pooling,
    kind: type[WindowSum | WindowSpread],
    shape: Shape,
    dtype: AnyDType,
    x: R,
    *choices: Record,
) -> R:
    """One of two linear maps, each of which is the other's gradient."""
    out: R = result_of(pooling.op, shape, dtype, x)
    windows = kind(pooling.down, pooling.across, bool(choices), pooling.divisor)
    dispatch(windows, (x, *choices), (out,))
    if tracked(x):
        other = WindowSpread if kind is WindowSum else WindowSum
        attach(pooling.op, out, (x,), partial(_rule, pooling, other, x.shape, x.dtype), *choices)
    return out


def _rule(
    pooling: Pooling,
    kind: type[WindowSum | WindowSpread],
    shape: Shape,
    dtype: AnyDType,
    grad: Record,
    needed: Sequence[bool],
    *choices: Record,
) -> tuple[Record]:
    return (_linear(pooling, kind, shape, dtype, grad, *choices),)


def _taps_within(taps: Expr, stride: Expr, padding: Expr, low: Expr, high: Expr) -> Expr:
    start = position * stride - padding
    return functions.minimum(start + taps, high) - functions.maximum(start, low)


def _average(total: Expr, rows: Expr, columns: Expr) -> Expr:
    return total / (rows * columns)


def average_pool(x: R, pooling: Pooling, counts_padding: bool, divisor: int | None = None) -> R:
    planes = _as_planes(x)
    shape = pooling.pooled_shape(planes)

    def counts(slide: Slide, dim: int) -> Record | int:
        taps, stride, padding, _ = slide
        margin = padding if counts_padding else 0
        high = planes.shape[dim] + margin
        if margin == padding and (shape[dim] - 1) * stride - padding + taps <= high:
            return taps
        along = (shape[dim], 1, 1)[: 4 - dim]
        scalars = taps, stride, padding, -margin, high
        return generate(_taps_within, along, i32, x.device, *scalars, meta=x.is_meta)

    rows, columns = (divisor, 1) if divisor else map(counts, (pooling.down, pooling.across), (1, 2))
    if isinstance(rows, int) and isinstance(columns, int):
        pooling = pooling._replace(divisor=rows * columns)
        return _as_images(_linear(pooling, WindowSum, shape, x.dtype, planes), x)
    totals = _linear(pooling, WindowSum, shape, x.dtype._compute, planes)
    out: R = apply(_average, totals, rows, columns, dtype=x.dtype)  # type: ignore[assignment]
    return _as_images(out, x)
