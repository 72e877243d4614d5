"""Pooling and upsampling. A result is channels-last in memory if the input is."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from gputensor.core.dtypes import Kind, f64
from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.core.primitives import Slide
from gputensor.ops.checks import as_count, as_scalar, as_size, check_choice, check_tensor, has_dims
from gputensor.ops.nn import pooling as ops
from gputensor.tensors import FloatTensor

Sizes: TypeAlias = int | Sequence[int]

_LARGEST = 2**28  # kernels count taps and padding in i32


def max_pool1d(
    input: FloatTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> FloatTensor:
    """`max_pool2d` along the last dim of ([batch,] channels, length)."""
    pooling = _pooling("max_pool1d", 1, kernel_size, stride, padding, dilation, ceil_mode)
    return _as_images(pooling.op, 1, input, lambda x: ops.max_pool(x, pooling))


def max_pool2d(
    input: FloatTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> FloatTensor:
    """The maximum of each window of ([batch,] channels, height, width), or NaN if it holds one.

    `stride` defaults to `kernel_size`, and the padding is never chosen. With `ceil_mode`, a last
    window may hang over the edge. Of equal maxima, the first in row-major order gets the gradient.
    """
    pooling = _pooling("max_pool2d", 2, kernel_size, stride, padding, dilation, ceil_mode)
    return _as_images(pooling.op, 2, input, lambda x: ops.max_pool(x, pooling))


def avg_pool1d(
    input: FloatTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> FloatTensor:
    """`avg_pool2d` along the last dim of ([batch,] channels, length)."""
    pooling = _pooling("avg_pool1d", 1, kernel_size, stride, padding, 1, ceil_mode)
    average = partial(ops.average_pool, pooling=pooling, counts_padding=count_include_pad)
    return _as_images(pooling.op, 1, input, average)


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
    pooling = _pooling("avg_pool2d", 2, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override is not None:
        divisor_override = as_count(pooling.op, "divisor_override", divisor_override, 1)
    options = pooling, count_include_pad, divisor_override
    return _as_images(pooling.op, 2, input, lambda x: ops.average_pool(x, *options))


def adaptive_avg_pool1d(input: FloatTensor, output_size: Sizes) -> FloatTensor:
    """`adaptive_avg_pool2d` along the last dim of ([batch,] channels, length)."""
    op = "adaptive_avg_pool1d"
    sizes = (1, *as_sizes(op, "output_size", output_size, 1))
    return _as_images(op, 1, input, lambda x: ops.adaptive_average(x, sizes))


def adaptive_avg_pool2d(input: FloatTensor, output_size: int | Sequence[int | None]) -> FloatTensor:
    """Means that bring ([batch,] channels, height, width) to these sizes. None keeps a size.

    Of n results along a size s, number i averages from floor(i s / n) up to ceil((i + 1) s / n).
    """
    op = "adaptive_avg_pool2d"

    def average(x: FloatTensor) -> FloatTensor:
        pairs = zip(for_each_dim(op, "output_size", output_size, 2), x.shape[2:])
        sizes = [size if wanted is None else wanted for wanted, size in pairs]
        return ops.adaptive_average(x, as_sizes(op, "output_size", sizes, 2))

    return _as_images(op, 2, input, average)


def interpolate(
    input: FloatTensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
) -> FloatTensor:
    """Resize (batch, channels, *spatial) to `size`, or to floor(its sizes * `scale_factor`).

    The only `mode` is "nearest": along each dim, result i is element floor(i / scale). As in
    PyTorch, a small image's size that is just kept or doubled has the scale 1 or 2.
    """
    op = "interpolate"
    check_tensor(op, input, Kind.FLOAT)
    check_resizing(op, size, scale_factor, mode)
    before = input.shape[2:]
    if not before or 0 in before:
        raise ShapeError(
            f"{op}: needs shape (batch, channels, *spatial) with no empty spatial dim, "
            f"not {input.shape}"
        )
    if size is not None:
        sizes = as_sizes(op, "size", size, len(before))
        return ops.nearest(input, sizes, None)
    given = for_each_dim(op, "scale_factor", scale_factor, len(before))
    factors = [as_scalar(op, f64, factor) for factor in given]
    if not all(1 <= old * factor < math.inf for old, factor in zip(before, factors)):
        raise ShapeError(
            f"{op}: scale_factor {scale_factor} gives no sizes for shape {input.shape}"
        )
    sizes = tuple(math.floor(old * factor) for old, factor in zip(before, factors))
    return ops.nearest(input, sizes, factors)


def check_resizing(op: str, size: object, scale_factor: object, mode: str) -> None:
    check_choice(op, "mode", mode, ("nearest",))
    if (size is None) == (scale_factor is None):
        raise ArgumentError(f"{op}: needs either size or scale_factor, and not both")


def _pooling(
    op: str,
    dims: int,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> ops.Pooling:
    options = (
        as_sizes(op, "kernel_size", kernel_size, dims),
        as_sizes(op, "stride", kernel_size if stride is None else stride, dims),
        as_sizes(op, "padding", padding, dims, least=0),
        as_sizes(op, "dilation", dilation, dims),
    )
    *_, down, across = Slide(1, 1, 0, 1), *map(Slide, *options)
    if any(slide.padding > slide.taps // 2 for slide in (down, across)):
        raise ShapeError(f"{op}: padding {padding} is more than half of kernel_size {kernel_size}")
    if max(down.span * across.span, down.stride, across.stride) > _LARGEST:
        raise ShapeError(f"{op}: a window may span, and a stride pass, at most {_LARGEST} elements")
    return ops.Pooling(op, down, across, bool(ceil_mode))


def _as_images(
    op: str, dims: int, x: FloatTensor, pool: Callable[[FloatTensor], FloatTensor]
) -> FloatTensor:
    """Run `pool` on x as (batch, channels, height, width)."""
    check_tensor(op, x, Kind.FLOAT)
    if x.rank not in (dims + 1, dims + 2) or 0 in x.shape[-dims:]:
        spatial = "height, width" if dims == 2 else "length"
        raise ShapeError(
            f"{op}: needs shape ([batch,] channels, {spatial}) with no empty {spatial}, "
            f"not {x.shape}"
        )
    if x.rank == 4:
        return pool(x)
    lead = x.shape[:-dims]
    out = pool(x.reshape((*(1, *lead)[-2:], *(1, *x.shape[-dims:])[-2:])))
    return out.reshape((*lead, *out.shape[-dims:]))


def for_each_dim(op: str, what: str, value: Any, dims: int) -> tuple[Any, ...]:
    """One value, alone or in a sequence, stands for all the dims."""
    values = tuple(value) if isinstance(value, tuple | list) or has_dims(value) else (value,)
    if len(values) not in (1, dims):
        each = f", or {dims} of them" if dims > 1 else ""
        raise ShapeError(f"{op}: {what} must be one number{each}, not {value}")
    return values * (dims // len(values))


def as_sizes(op: str, what: str, value: Any, dims: int, least: int = 1) -> tuple[int, ...]:
    return tuple([as_size(op, what, size, least) for size in for_each_dim(op, what, value, dims)])
