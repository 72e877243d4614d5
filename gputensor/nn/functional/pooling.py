"""Pooling. In two dims, a result is channels-last in memory if the input is.

A max pool with `return_indices` also gives each maximum's place in its flattened channel.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from gputensor.core.dtypes import Kind, f64
from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.core.layout import ceil_div
from gputensor.core.primitives import Slide
from gputensor.nn.functional.resizing import interpolate as interpolate  # pickles name it here
from gputensor.nn.functional.windows import (
    Sizes,
    as_sizes,
    as_slides,
    check_planes,
    counting,
    for_each_dim,
    tap_places,
)
from gputensor.ops.checks import as_int, as_scalar, check_same_shape, check_tensor
from gputensor.ops.indexing.gathering import Axis, put, row_numbers
from gputensor.ops.indexing.views import flatten
from gputensor.ops.nn import pooling as ops
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.elementwise import apply, filled, upcast
from gputensor.ops.pointwise.expression import Expr, pick
from gputensor.tensors import FloatTensor, IntTensor

OutputSizes: TypeAlias = int | Sequence[int | None]
Maxima: TypeAlias = FloatTensor | Any  # with return_indices, (maxima, indices)

_LARGEST = 2**28  # kernels count taps and padding in i32
_STILL = Slide(1, 1, 0, 1)


def max_pool1d(
    input: FloatTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """`max_pool2d` along the last dim of ([batch,] channels, length)."""
    return max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: FloatTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """The maximum of each window of ([batch,] channels, height, width), or NaN if it holds one.

    `stride` defaults to `kernel_size`, and the padding is never chosen. With `ceil_mode`, a last
    window may hang over the edge. Of equal maxima, the first in row-major order gets the gradient.
    """
    return max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool3d(
    input: FloatTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """`max_pool2d` for ([batch,] channels, depth, height, width)."""
    return max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool(
    dims: int,
    x: FloatTensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    return_indices: bool,
) -> Maxima:
    op = f"max_pool{dims}d"
    slides = _slides(op, dims, kernel_size, stride, padding, dilation)
    check_planes(op, dims, x)
    out = _pooled(op, x, slides, ceil_mode, ops.max_pool)
    if not return_indices:
        return out
    windows = [
        apply(_tap_inside, tap_places(slide, count, x) - slide.padding, slide.dilation, size - 1).T
        for slide, size, count in zip(slides, x.shape[-dims:], out.shape[-dims:])
    ]
    return out, _places_of_maxima(x, windows)


def _tap_inside(place: Expr, dilation: Expr, last: Expr) -> Expr:
    """A tap in the padding moves to the nearest one of its window that is not."""
    early, late = fn.mod(place, dilation), last - fn.mod(last - place, dilation)
    return fn.minimum(fn.maximum(pick(place < 0, early, pick(place > last, late, place)), 0), last)


def _places_of_maxima(x: FloatTensor, windows: Sequence[IntTensor]) -> IntTensor:
    """`windows` has, for each of the last dims, (count, taps) places along it."""
    x = x.detach()
    places = counting(x.shape[-len(windows) :], x).broadcast_as(x.shape)
    # From the last dim back, so that the first of equal maxima in row-major order wins.
    for dim, taps in zip(range(x.rank - 1, 0, -1), windows[::-1]):
        near = x.index_select(taps.flatten(), dim)
        near = near.reshape((*x.shape[:dim], *taps.shape, *x.shape[dim + 1 :]))
        firsts = counting((taps.shape[0], *[1] * (x.rank - dim - 1)), x) * taps.shape[1]
        chosen = taps.flatten()[firsts + near.argmax(dim + 1)]
        x, places = x.gather(chosen, dim), places.gather(chosen, dim)
    return places


def avg_pool1d(
    input: FloatTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> FloatTensor:
    """`avg_pool2d` along the last dim of ([batch,] channels, length)."""
    return avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: FloatTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> FloatTensor:
    """The mean of each window, with the shapes and options of `max_pool2d`.

    The padding is zeros, which count unless `count_include_pad` is false. Each window's sum is
    divided by `divisor_override` instead, if that is given.
    """
    window = kernel_size, stride, padding, ceil_mode
    return avg_pool(2, input, *window, count_include_pad, divisor_override)


def avg_pool3d(
    input: FloatTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> FloatTensor:
    """`avg_pool2d` for ([batch,] channels, depth, height, width)."""
    window = kernel_size, stride, padding, ceil_mode
    return avg_pool(3, input, *window, count_include_pad, divisor_override)


def avg_pool(
    dims: int,
    x: FloatTensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> FloatTensor:
    op = f"avg_pool{dims}d"
    slides = _slides(op, dims, kernel_size, stride, padding, 1)
    check_planes(op, dims, x)
    if divisor is not None and not (divisor := as_int(op, "divisor_override", divisor)):
        raise ArgumentError(f"{op}: divisor_override must not be 0")
    average = partial(ops.average_pool, counts_padding=counts_padding)
    if dims < 3 and (divisor is None or divisor > 0):
        return _pooled(op, x, slides, ceil_mode, partial(average, divisor=divisor))
    out = _pooled(op, upcast(x), slides, ceil_mode, partial(average, divisor=divisor and 1))
    return (out / divisor if divisor else out).cast_float(x.dtype)


def lp_pool1d(
    input: FloatTensor,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> FloatTensor:
    """`lp_pool2d` along the last dim of ([batch,] channels, length)."""
    return lp_pool(1, input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool2d(
    input: FloatTensor,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> FloatTensor:
    """(Σ xᵖ)^(1/p) over each window of `avg_pool2d`, with p = `norm_type`."""
    return lp_pool(2, input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool3d(
    input: FloatTensor,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> FloatTensor:
    """`lp_pool2d` for ([batch,] channels, depth, height, width)."""
    return lp_pool(3, input, norm_type, kernel_size, stride, ceil_mode)


def _root(mean: Expr, taps: Expr, p: Expr) -> Expr:
    is_zero = fn.abs_(mean) <= 0  # where the slope would be infinite
    return pick(is_zero, 0, fn.power(pick(is_zero, 1, mean) * taps, 1 / p))


def lp_pool(
    dims: int, x: FloatTensor, p: float, kernel_size: Sizes, stride: Sizes | None, ceil_mode: bool
) -> FloatTensor:
    op = f"lp_pool{dims}d"
    check_planes(op, dims, x)
    if not 0 < (p := as_scalar(op, f64, p)) < math.inf:
        raise ArgumentError(f"{op}: norm_type must be finite and above 0; for inf use a max pool")
    taps = math.prod(as_sizes(op, "kernel_size", kernel_size, dims))
    means = avg_pool(dims, upcast(x) ** p, kernel_size, stride, 0, ceil_mode, True, None)
    return apply(_root, means, taps, p, dtype=x.dtype)


def adaptive_avg_pool1d(input: FloatTensor, output_size: OutputSizes) -> FloatTensor:
    """`adaptive_avg_pool2d` along the last dim of ([batch,] channels, length)."""
    return adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: FloatTensor, output_size: OutputSizes) -> FloatTensor:
    """Means that bring ([batch,] channels, height, width) to these sizes. None keeps a size.

    Of n results along a size s, number i averages from floor(i s / n) up to ceil((i + 1) s / n).
    """
    return adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: FloatTensor, output_size: OutputSizes) -> FloatTensor:
    """`adaptive_avg_pool2d` for ([batch,] channels, depth, height, width)."""
    return adaptive_avg_pool(3, input, output_size)


def adaptive_avg_pool(dims: int, x: FloatTensor, output_size: OutputSizes) -> FloatTensor:
    sizes = _output_sizes(f"adaptive_avg_pool{dims}d", dims, x, output_size)
    if x.rank == dims + 2:
        return ops.adaptive_average(x, sizes)
    return ops.adaptive_average(x.unsqueeze(0), sizes).squeeze(0)


def adaptive_max_pool1d(
    input: FloatTensor, output_size: OutputSizes, return_indices: bool = False
) -> Maxima:
    """The maximum of each window of `adaptive_avg_pool1d`."""
    return adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(
    input: FloatTensor, output_size: OutputSizes, return_indices: bool = False
) -> Maxima:
    """The maximum of each window of `adaptive_avg_pool2d`."""
    return adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(
    input: FloatTensor, output_size: OutputSizes, return_indices: bool = False
) -> Maxima:
    """The maximum of each window of `adaptive_avg_pool3d`."""
    return adaptive_max_pool(3, input, output_size, return_indices)


def adaptive_max_pool(
    dims: int, x: FloatTensor, output_size: OutputSizes, return_indices: bool
) -> Maxima:
    sizes = _output_sizes(f"adaptive_max_pool{dims}d", dims, x, output_size)
    windows = []
    for size, count in zip(x.shape[-dims:], sizes):
        number, taps = counting((count, 1), x), counting((ceil_div(size, count) + 1,), x)
        last = ((number + 1) * size - 1) // count
        windows.append((number * size // count + taps).broadcast_minimum(last))
    places = _places_of_maxima(x, windows)
    out = x.flatten(-dims).gather(places.flatten(-dims), -1).reshape(places.shape)
    return (out, places) if return_indices else out


def max_unpool1d(
    input: FloatTensor,
    indices: IntTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> FloatTensor:
    """`max_unpool2d` for the results of `max_pool1d`."""
    return max_unpool(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: FloatTensor,
    indices: IntTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> FloatTensor:
    """Zeros, with the maxima of `max_pool2d` back at their `indices`. A later repeat wins."""
    return max_unpool(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: FloatTensor,
    indices: IntTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> FloatTensor:
    """`max_unpool2d` for the results of `max_pool3d`."""
    return max_unpool(3, input, indices, kernel_size, stride, padding, output_size)


def max_unpool(
    dims: int,
    x: FloatTensor,
    indices: IntTensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    output_size: Sequence[int] | None,
) -> FloatTensor:
    op = f"max_unpool{dims}d"
    check_planes(op, dims, x)
    check_tensor(op, indices, Kind.INT, "indices")
    check_same_shape(op, x, indices, "pass both results of the max pool")
    slides = as_slides(op, dims, kernel_size, stride, padding, 1)
    if output_size is None:
        pairs = zip(x.shape[-dims:], slides)
        output_size = [(count - 1) * s.stride + s.taps - 2 * s.padding for count, s in pairs]
    elif len(output_size) == x.rank:
        output_size = output_size[-dims:]
    sizes, lead = as_sizes(op, "output_size", output_size, dims), x.shape[:-dims]
    counts = math.prod(lead), math.prod(sizes)
    rows = flatten(row_numbers(op, [counting((*lead, *[1] * dims), x), indices], counts))
    # As in PyTorch, every repeat of an index gets the gradient, not only the one that won.
    axis = Axis(op, 0)
    zeros, values = filled(x, 0, (math.prod(counts),)), x.flatten()
    out = put(axis, zeros, rows, values.detach(), accumulate=False)
    if x.requires_grad:
        nothing = apply(_without_value, values, values.detach())
        out = put(axis, out, rows, nothing, accumulate=True)
    return out.reshape((*lead, *sizes))


def _without_value(x: Expr, same: Expr) -> Expr:
    return pick(fn.isfinite(same), x - same, 0)


def _output_sizes(op: str, dims: int, x: FloatTensor, wanted: OutputSizes) -> tuple[int, ...]:
    check_planes(op, dims, x)
    pairs = zip(for_each_dim(op, "output_size", wanted, dims), x.shape[-dims:])
    return as_sizes(op, "output_size", [old if new is None else new for new, old in pairs], dims)


def _slides(
    op: str, dims: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> list[Slide]:
    slides = as_slides(op, dims, kernel_size, stride, padding, dilation)
    if any(slide.padding > slide.taps // 2 for slide in slides):
        raise ShapeError(f"{op}: padding {padding} is more than half of kernel_size {kernel_size}")
    if max(math.prod(s.span for s in slides), *(s.stride for s in slides)) > _LARGEST:
        raise ShapeError(f"{op}: a window may span, and a stride pass, at most {_LARGEST} elements")
    return slides


def _pooled(
    op: str,
    x: FloatTensor,
    slides: Sequence[Slide],
    ceil_mode: bool,
    pool: Callable[[FloatTensor, ops.Pooling], FloatTensor],
) -> FloatTensor:
    """Runs `pool` on x as (batch, channels, height, width). A volume's depth takes a second run."""
    dims, (*_, down, across) = len(slides), (_STILL, *slides)
    pooling, lead = ops.Pooling(op, down, across, bool(ceil_mode)), x.shape[:-dims]
    if dims == 2 and x.rank == 4:
        return pool(x, pooling)
    if dims < 3:
        out = pool(x.reshape((*(1, *lead)[-2:], *(1, *x.shape[-dims:])[-2:])), pooling)
        return out.reshape((*lead, *out.shape[-dims:]))
    planes = pool(x.reshape((math.prod(lead), *x.shape[-3:])).contiguous(), pooling)
    columns = planes.flatten(2).unsqueeze(1)
    out = pool(columns, pooling._replace(down=slides[0], across=_STILL))
    return out.reshape((*lead, out.shape[2], *planes.shape[2:]))
