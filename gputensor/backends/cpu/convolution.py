"""Convolutions through BLAS: the windows of one block of pixels at a time become a matrix.

Everything here is seen channels-last, so that a row of a window is one run of memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import product
from math import gcd, prod
from operator import iadd

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gputensor.backends.cpu.arrays import computes
from gputensor.backends.cpu.matmul import matmul
from gputensor.backends.cpu.threads import cut, in_parallel
from gputensor.core import primitives as prims
from gputensor.core.dtypes import Array
from gputensor.core.layout import ceil_div
from gputensor.core.primitives import Axis

# A block's matrix fits the cache, unless it would then have too few rows to be worth BLAS's copy
# of the weights.
_BLOCK_ELEMENTS = 2**18
_FEWEST_PIXELS = 512
_MOST_ELEMENTS = 2**22

# A weight's gradient is summed in this many parts at most, each on one thread.
_MOST_PARTS = 32

Block = tuple[slice, ...]  # of the images, their rows and their columns


@computes(prims.Convolution)
def convolution(primitive: prims.Convolution, image: Array, weight: Array, *rest: Array) -> None:
    axes, groups, _ = primitive.geometry
    *bias, features = rest
    taps = _in_groups(weight, groups).transpose(0, 3, 4, 2, 1)
    _correlate(_pixels(image), taps, bias, _pixels(features), axes)


@computes(prims.TransposedConvolution)
def transposed_convolution(
    primitive: prims.TransposedConvolution, features: Array, weight: Array, *rest: Array
) -> None:
    axes, groups, _ = primitive.geometry
    *bias, image = rest
    taps = _in_groups(weight, groups).transpose(0, 3, 4, 1, 2)
    for phase in product(*map(_phases, axes, image.shape[2:], weight.shape[2:])):
        (rows, columns), (tap_rows, tap_columns), phase_axes = zip(*phase)
        out, used = _pixels(image)[:, rows, columns], taps[:, tap_rows, tap_columns]
        if used.size:
            _correlate(_pixels(features), used[:, ::-1, ::-1], bias, out, phase_axes)
        else:
            out[...] = bias[0] if bias else 0


@computes(prims.ConvolutionWeightGradient)
def weight_gradient(
    primitive: prims.ConvolutionWeightGradient, image: Array, features: Array, weight: Array
) -> None:
    axes, groups, _ = primitive.geometry
    image, features, out = _pixels(image), _pixels(features), _in_groups(weight, groups)
    _, outs, ins, *kernel = out.shape
    blocks = _blocks(features, image.shape[3], kernel)
    most_parts = min(ceil_div(_MOST_ELEMENTS, weight.size), _MOST_PARTS)
    parts = cut(len(blocks), ceil_div(len(blocks), most_parts))

    def of_block(block: Block) -> Array:
        windows = _windows(image, block, kernel, axes)
        factors = np.ascontiguousarray(features[block], windows.dtype)
        if outs == ins == 1:
            lines = factors.reshape(*factors.shape[:2], -1)
            by_column = np.einsum("nprsx,npx->rsx", _whole_lines(windows), lines)
            by_tap: Array = by_column.reshape(*kernel, -1, groups).sum(2)
            return by_tap.transpose(2, 0, 1)
        sums = np.empty((groups, outs, prod(kernel) * ins), windows.dtype)
        by_group = factors.reshape(-1, groups, outs).transpose(1, 2, 0)
        _multiply(by_group, _unfolded(windows, groups), sums, alone=len(parts) == 1)
        return sums

    total = _total(in_parallel(lambda part: _total(map(of_block, blocks[part])), parts))
    out[...] = total.reshape(groups, outs, *kernel, ins).transpose(0, 1, 4, 2, 3)


def _total(terms: Iterable[Array]) -> Array:
    total: Array = reduce(iadd, terms)
    return total


def _multiply(a: Array, b: Array, out: Array, alone: bool) -> None:
    """A product that has no others beside it is cut into tiles for the threads."""
    if alone:
        matmul(prims.Matmul(allow_tf32=False), a, b, out)
    else:
        np.matmul(a, b, out)


def _pixels(x: Array) -> Array:
    return x.transpose(0, 2, 3, 1)


def _in_groups(weight: Array, groups: int) -> Array:
    return weight.reshape(groups, -1, *weight.shape[1:])


def _compute_type(x: Array) -> type[np.floating]:
    return np.float64 if x.itemsize == 8 else np.float32


def _phases(axis: Axis, size: int, taps: int) -> Iterator[tuple[slice, slice, Axis]]:
    """Pixels a stride apart meet the same taps: a plain convolution, with those taps reversed."""
    stride, dilation, padding = axis
    shared = gcd(stride, dilation)
    period = stride // shared
    first_taps = {(tap * dilation - padding) % stride: tap for tap in range(min(period, taps))}
    for pixel in range(min(stride, size)):
        used = range(first_taps.get(pixel, taps), taps, period)
        before = (used[-1] * dilation - padding - pixel) // stride if used else 0
        phase = Axis(1, dilation // shared, before)
        yield slice(pixel, size, stride), slice(used.start, taps, period), phase


def _correlate(
    source: Array, taps: Array, bias: Sequence[Array], out: Array, axes: Sequence[Axis]
) -> None:
    """`taps` has shape (groups, rows, columns, in, out)."""
    groups, *kernel, ins, outs = taps.shape
    compute = _compute_type(source)
    if outs == ins == 1:
        factors = np.ascontiguousarray(taps[..., 0, 0].transpose(1, 2, 0), compute)
    elif taps.strides[3] < taps.strides[4]:  # BLAS transposes far faster than NumPy does
        factors = np.ascontiguousarray(np.moveaxis(taps, 4, 1), compute)
        factors = factors.reshape(groups, outs, -1).swapaxes(1, 2)
    else:
        factors = np.ascontiguousarray(taps, compute).reshape(groups, -1, outs)
    blocks = _blocks(out, source.shape[3], kernel)

    def fill(block: Block) -> None:
        windows, target = _windows(source, block, kernel, axes), out[block]
        in_place = target.flags.c_contiguous and target.dtype == compute
        sums = target if in_place else np.empty(target.shape, compute)
        if outs == ins == 1:
            lines, repeated = sums.reshape(*sums.shape[:2], -1), np.tile(factors, sums.shape[2])
            np.einsum("nprsx,rsx->npx", _whole_lines(windows), repeated, out=lines)
        else:
            by_group = sums.reshape(-1, groups, outs).swapaxes(0, 1)
            _multiply(_unfolded(windows, groups), factors, by_group, alone=len(blocks) == 1)
        if bias:
            sums += bias[0].astype(compute, copy=False)
        if not in_place:
            target[...] = sums

    in_parallel(fill, blocks)


def _blocks(out: Array, ins: int, kernel: Sequence[int]) -> list[Block]:
    """Blocks of about one size that cover `out`, which has a pixel for each window."""
    *sizes, outs = out.shape
    per_pixel = max(ins * prod(kernel), outs)
    room = max(_BLOCK_ELEMENTS, min(_FEWEST_PIXELS * per_pixel, _MOST_ELEMENTS)) // per_pixel
    cuts = []
    for size in reversed(sizes):
        cuts.append(cut(size, max(room, 1)))
        room //= size
    return list(product(*reversed(cuts)))


def _windows(source: Array, block: Block, kernel: Sequence[int], axes: Sequence[Axis]) -> Array:
    """(images, rows, columns, tap rows, tap columns, channels), with zeros outside the image."""
    source, dtype = source[block[0]], _compute_type(source)
    images, *sizes, channels = source.shape
    counts = [run.stop - run.start for run in block[1:]]
    starts = [run.start * axis.stride - axis.padding for run, axis in zip(block[1:], axes)]
    lengths = [
        (count - 1) * axis.stride + (taps - 1) * axis.dilation + 1
        for count, taps, axis in zip(counts, kernel, axes)
    ]
    shape = (images, *counts, *kernel, channels)
    if prod(lengths) > prod(shape[1:5]):  # the windows skip most of the pixels that they span
        windows = np.zeros(shape, dtype)
        for tap in product(*map(range, kernel)):
            firsts = [start + at * axis.dilation for start, at, axis in zip(starts, tap, axes)]
            placed, taken = zip(*map(_inside, firsts, [a.stride for a in axes], counts, sizes))
            windows[:, *placed, *tap] = source[:, *taken]
        return windows
    padded = np.zeros((images, *lengths, channels), dtype)
    placed, taken = zip(*map(_inside, starts, (1, 1), lengths, sizes))
    padded[:, *placed] = source[:, *taken]
    image, *steps, channel = padded.strides
    strides = [step * axis.stride for step, axis in zip(steps, axes)]
    strides += [step * axis.dilation for step, axis in zip(steps, axes)]
    return as_strided(padded, shape, (image, *strides, channel))


def _inside(start: int, step: int, count: int, size: int) -> tuple[slice, slice]:
    """Which of `count` evenly spaced positions lie in `range(size)`, and where."""
    first, stop = max(-(start // step), 0), min(-((start - size) // step), count)
    if stop <= first:
        return slice(0), slice(0)
    return slice(first, stop), slice(start + first * step, start + stop * step, step)


def _whole_lines(windows: Array) -> Array:
    """With columns and channels as one last dim, since einsum is slow on short ones."""
    lines = np.moveaxis(windows, 2, 4)
    return lines.reshape(*lines.shape[:4], -1)


def _unfolded(windows: Array, groups: int) -> Array:
    """(groups, pixels, taps * channels of a group)."""
    by_group = np.moveaxis(windows.reshape(*windows.shape[:5], groups, -1), 5, 0)
    return np.ascontiguousarray(by_group).reshape(groups, prod(windows.shape[:3]), -1)
