"""Max and average pooling over the last two dims of (batch, channels, height, width)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gputensor.core.dtypes import AnyDType, i32, u8
from gputensor.core.errors import ShapeError
from gputensor.core.graph import tracked
from gputensor.core.layout import Shape, TensorSpec, spec_of
from gputensor.core.primitives import Primitive, Slide, WindowMax, WindowSpread, WindowSum
from gputensor.core.tensor import TensorImpl
from gputensor.ops.bind import bind
from gputensor.ops.checks import R
from gputensor.ops.indexing import views
from gputensor.ops.indexing.views import channels_to_end, channels_to_front, is_channels_last
from gputensor.ops.op import Op
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, generate
from gputensor.ops.pointwise.expression import Expr, position


class Pooling(NamedTuple):
    """An op's checked options. With `ceil_mode`, a last window may hang over the padding."""

    op: str
    down: Slide
    across: Slide
    ceil_mode: bool
    divisor: int = 1

    def pooled_shape(self, planes: TensorImpl) -> Shape:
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


def _as_images(planes: R, like: TensorImpl) -> R:
    if is_channels_last(like):
        return channels_to_front(planes)
    return views.reshape(planes, (*like.shape[:2], *planes.shape[1:3]))


def max_pool(x: R, pooling: Pooling) -> R:
    out: R = bind(MaxPool(pooling.op, pooling), _as_planes(x))
    return _as_images(out, x)


class MaxPool(Op):
    """Its residual, if it is recorded, is the tap that each window chose."""

    name: str
    pooling: Pooling
    has_residuals = True

    def infer(self, x: TensorImpl) -> tuple[TensorSpec, TensorSpec | None]:
        shape, taps = (
            self.pooling.pooled_shape(x),
            self.pooling.down.taps * self.pooling.across.taps,
        )
        choices = spec_of(shape, u8 if taps < 256 else i32) if tracked(x) else None
        return spec_of(shape, x.dtype), choices

    def primitive(self, x: TensorImpl) -> Primitive:
        return WindowMax(self.pooling.down, self.pooling.across, tracked(x))

    def save(self, out: Sequence[TensorImpl], x: TensorImpl) -> Sequence[Any]:
        return spec_of(x.shape, x.dtype), out[1]

    def vjp(
        self, grad: TensorImpl, needed: Sequence[bool], form: TensorSpec, choices: TensorImpl
    ) -> tuple[TensorImpl]:
        return (bind(SumPool(self.name, self.pooling, True, form), grad, choices),)


class SumPool(Op):
    """One of two linear maps, each of which is the other's gradient. `choices` may be None."""

    name: str
    pooling: Pooling
    transposed: bool
    form: TensorSpec

    def infer(self, x: TensorImpl, choices: Any) -> TensorSpec:
        return self.form

    def primitive(self, x: TensorImpl, choices: Any) -> Primitive:
        kind, pooling = WindowSpread if self.transposed else WindowSum, self.pooling
        return kind(pooling.down, pooling.across, choices is not None, pooling.divisor)

    def save(self, out: TensorImpl, x: TensorImpl, choices: Any) -> Sequence[Any]:
        return spec_of(x.shape, x.dtype), choices

    def vjp(
        self, grad: TensorImpl, needed: Sequence[bool], form: TensorSpec, choices: Any
    ) -> tuple[TensorImpl]:
        return (bind(SumPool(self.name, self.pooling, not self.transposed, form), grad, choices),)


def _sums(x: R, pooling: Pooling, dtype: AnyDType) -> R:
    form = spec_of(pooling.pooled_shape(x), dtype)
    out: R = bind(SumPool(pooling.op, pooling, False, form), x, None)
    return out


def _taps_within(taps: Expr, stride: Expr, padding: Expr, low: Expr, high: Expr) -> Expr:
    start = position * stride - padding
    return functions.minimum(start + taps, high) - functions.maximum(start, low)


def _average(total: Expr, rows: Expr, columns: Expr) -> Expr:
    return total / (rows * columns)


def average_pool(x: R, pooling: Pooling, counts_padding: bool, divisor: int | None = None) -> R:
    planes = _as_planes(x)
    shape = pooling.pooled_shape(planes)

    def counts(slide: Slide, dim: int) -> TensorImpl | int:
        taps, stride, padding, _ = slide
        margin = padding if counts_padding else 0
        high = planes.shape[dim] + margin
        if margin == padding and (shape[dim] - 1) * stride - padding + taps <= high:
            return taps
        along = (shape[dim], 1, 1)[: 4 - dim]
        scalars = taps, stride, padding, -margin, high
        out: TensorImpl | int = generate(
            _taps_within, along, i32, x.device, *scalars, meta=x.is_meta
        )
        return out

    rows, columns = (divisor, 1) if divisor else map(counts, (pooling.down, pooling.across), (1, 2))
    if isinstance(rows, int) and isinstance(columns, int):
        pooling = pooling._replace(divisor=rows * columns)
        return _as_images(_sums(planes, pooling, x.dtype), x)
    totals = _sums(planes, pooling, x.dtype._compute)
    out: R = apply(_average, totals, rows, columns, dtype=x.dtype)  # type: ignore[assignment]
    return _as_images(out, x)
