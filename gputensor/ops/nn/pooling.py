"""Pooling and resizing the spatial dims of (batch, channels, *spatial)."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from gputensor.core.dtypes import AnyDType, f32, i32, i64, u8
from gputensor.core.errors import ShapeError
from gputensor.core.graph import tracked
from gputensor.core.layout import Shape, TensorSpec, ceil_div, check_limits, spec_of
from gputensor.core.primitives import Primitive, Slide, WindowMax, WindowSpread, WindowSum
from gputensor.core.tensor import TensorImpl
from gputensor.ops.bind import bind
from gputensor.ops.checks import R
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import index_select
from gputensor.ops.indexing.joining import positions
from gputensor.ops.indexing.views import channels_to_end, channels_to_front, is_channels_last
from gputensor.ops.op import Op
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, cast, contiguous, copy, generate, upcast
from gputensor.ops.pointwise.expression import Expr, pick, position
from gputensor.ops.reductions import reduce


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
        shape = self.pooling.pooled_shape(x)
        taps = self.pooling.down.taps * self.pooling.across.taps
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


# Giving those dims any new sizes: by averages, or by repeats.


def _in_memory_order(x: R, sizes: Shape, resize: Callable[[R, int], R]) -> R:
    """`resize` gets a view of x and the first of its spatial dims."""
    check_limits((*x.shape[:2], *sizes))  # before the first dim is resized
    return channels_to_front(resize(channels_to_end(x), 1)) if is_channels_last(x) else resize(x, 2)


def _replaced(shape: Shape, first: int, count: int, sizes: Sequence[int]) -> Shape:
    return (*shape[:first], *sizes, *shape[first + count :])


def adaptive_average(x: R, sizes: Shape) -> R:
    """Of n results along a size s, number i averages floor(i s / n) to ceil((i + 1) s / n)."""

    def resize(x: R, first: int) -> R:
        pairs = list(zip(x.shape[first:], sizes))
        if all(wanted and size % wanted == 0 for size, wanted in pairs):
            split = [*chain(*((wanted, size // wanted) for size, wanted in pairs))]
            windows = views.reshape(x, _replaced(x.shape, first, len(sizes), split))
            return reduce("mean", windows, range(first + 1, first + len(split), 2))
        wide = upcast(x)
        for dim, wanted in enumerate(sizes, first):
            wide = _uneven_average(wide, dim, wanted)
        out: R = cast(wide, x.dtype)
        return out

    return _in_memory_order(x, sizes, resize)


def _bounds(window: Expr, size: Expr, count: Expr) -> tuple[Expr, Expr]:
    divide = functions.trunc_div
    return divide(window * size, count), divide((window + 1) * size + count - 1, count)


def _window_length(size: Expr, count: Expr) -> Expr:
    start, end = _bounds(position, size, count)
    return end - start


def _window_element(size: Expr, count: Expr, longest: Expr) -> Expr:
    start, end = _bounds(functions.trunc_div(position, longest), size, count)
    return functions.minimum(start + functions.mod(position, longest), end - 1)


def _share_of_average(value: Expr, tap: Expr, length: Expr) -> Expr:
    return pick(tap < length, value / length, 0)


def _uneven_average(x: R, dim: int, count: int) -> R:
    """Gathers every window at the longest's length, and leaves out the surplus."""
    size, ones = x.shape[dim], (1,) * (len(x.shape) - dim - 1)
    longest = ceil_div(size, count or 1) + 1
    table = partial(generate, meta=x.is_meta)
    elements = table(_window_element, (count * longest,), i64, x.device, size, count, longest)
    gathered = index_select(x, elements, dim)
    windows = views.reshape(gathered, _replaced(x.shape, dim, 1, (count, longest)))
    taps = positions((longest, *ones), x)
    lengths = table(_window_length, (count, 1, *ones), i64, x.device, size, count)
    shares: R = apply(_share_of_average, windows, taps, lengths)  # type: ignore[assignment]
    return reduce("sum", shares, dim + 1)


def _nearest_place(step: Expr) -> Expr:
    return position * step


def _nearest_source(place: Expr, last: Expr) -> Expr:
    return functions.minimum(functions.floor(place), last)


def nearest(x: R, sizes: Shape, factors: Sequence[float] | None) -> R:
    """Along each dim, result i is element floor(i / factor), rounded as on PyTorch's CPU.

    That has a kernel of its own for small images, which always works in f32, and ignores a factor
    where it keeps or doubles a size.
    """
    is_small = len(sizes) == 2 and sum(sizes) <= 128
    working = f32 if is_small else x.dtype._compute
    steps = [old / new for old, new in zip(x.shape[2:], sizes)]
    for dim, factor in enumerate(factors or ()):
        if not (is_small and steps[dim] in (1, 0.5)):
            steps[dim] = 1 / factor

    def resize(x: R, first: int) -> R:
        before, count = x.shape[first : first + len(sizes)], len(sizes)
        times = [wanted // size for size, wanted in zip(before, sizes)]
        each = list(zip(before, sizes, steps, times))
        if all(size * n == wanted and step == 1 / n for size, wanted, step, n in each):
            single, repeated = (
                _replaced(x.shape, first, count, [*chain(*zip(before, repeats))])
                for repeats in ([1] * count, times)
            )
            whole = copy(views.broadcast_as(views.reshape(x, single), repeated))
            return views.reshape(whole, _replaced(x.shape, first, count, sizes))
        wide = upcast(x) if x._requires_grad else x  # so that its gradient is rounded once
        for dim, (size, wanted, step, _) in enumerate(each, first):
            places: TensorImpl = generate(
                _nearest_place, (wanted,), f32, x.device, step, working=working, meta=x.is_meta
            )
            wide = index_select(wide, apply(_nearest_source, places, size - 1, dtype=i64), dim)
        out: R = contiguous(cast(wide, x.dtype))
        return out

    return _in_memory_order(x, sizes, resize)
