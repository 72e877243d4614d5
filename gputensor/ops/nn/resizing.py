"""Giving the spatial dims of (batch, channels, *spatial) new sizes: by averages, or by repeats."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

from gputensor.core.dtypes import f32, i64
from gputensor.core.layout import Shape, ceil_div, check_limits
from gputensor.core.tensor import TensorImpl
from gputensor.ops.checks import R
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import index_select
from gputensor.ops.indexing.patterns import positions
from gputensor.ops.indexing.views import channels_to_end, channels_to_front, is_channels_last
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, cast, contiguous, copy, generate, upcast
from gputensor.ops.pointwise.expression import Expr, pick, position
from gputensor.ops.reductions import reduce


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
