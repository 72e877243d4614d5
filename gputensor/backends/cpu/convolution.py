"""Convolutions through BLAS: the windows of one block of pixels at a time become a matrix.

Everything here is seen channels-last, so that a row of a window is one run of memory.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd, prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gputensor.backends.cpu.arrays import computes
from gputensor.core.backend import Array
from gputensor.core.fused.convolution import (
    Axis,
    Convolution,
    ConvolutionWeightGradient,
    TransposedConvolution,
)
from gputensor.core.layout import Shape

# A block's matrix fits the cache, unless it would then have too few rows to be worth BLAS's copy
# of the weights.
_BLOCK_ELEMENTS = 2**18
_FEWEST_PIXELS = 512
_MOST_ELEMENTS = 2**22

Block = tuple[slice, ...]  # of the images, their rows and their columns


@computes(Convolution)
def convolution(primitive: Convolution, image: Array, weight: Array, *rest: Array) -> None:
    axes, groups, _ = primitive.geometry
    *bias, features = rest
    taps = _in_groups(weight, groups).transpose(0, 3, 4, 2, 1)
    _correlate(_pixels(image), taps, bias, _pixels(features), axes)


@computes(TransposedConvolution)
def transposed_convolution(
    primitive: TransposedConvolution, features: Array, weight: Array, *rest: Array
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


@computes(ConvolutionWeightGradient)
def weight_gradient(
    primitive: ConvolutionWeightGradient, image: Array, features: Array, weight: Array
) -> None:
    axes, groups, _ = primitive.geometry
    image, features, out = _pixels(image), _pixels(features), _in_groups(weight, groups)
    _, outs, ins, *kernel = out.shape
    total: Array | None = None
    for block in _blocks(features, image.shape[3], kernel, axes):
        windows = _windows(image, block, kernel, axes)
        factors = np.ascontiguousarray(features[block], windows.dtype)
        if outs == ins == 1:
            part = np.einsum("npqrsg,npqg->rsg", windows, factors).transpose(2, 0, 1)
        else:
            part = factors.reshape(-1, groups, outs).transpose(1, 2, 0) @ _unfolded(windows, groups)
        total = part if total is None else np.add(total, part, out=total)
    assert total is not None
    out[...] = total.reshape(groups, outs, *kernel, ins).transpose(0, 1, 4, 2, 3)


def _pixels(x: Array) -> Array:
    return x.transpose(0, 2, 3, 1)


def _in_groups(weight: Array, groups: int) -> Array:
    return weight.reshape(groups, -1, *weight.shape[1:])


def _compute_type(x: Array) -> type:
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
    for block in _blocks(out, source.shape[3], kernel, axes):
        windows, target = _windows(source, block, kernel, axes), out[block]
        in_place = target.flags.c_contiguous and target.dtype == compute
        sums = target if in_place else np.empty(target.shape, compute)
        if outs == ins == 1:
            np.einsum("npqrsg,rsg->npqg", windows, factors, out=sums)
        else:
            by_group = sums.reshape(-1, groups, outs).swapaxes(0, 1)
            np.matmul(_unfolded(windows, groups), factors, out=by_group)
        if bias:
            sums += bias[0].astype(compute, copy=False)
        if not in_place:
            target[...] = sums


def _blocks(out: Array, ins: int, kernel: Sequence[int], axes: Sequence[Axis]) -> Iterator[Block]:
    """Blocks of about one size that cover `out`, which has a pixel for each window."""
    *sizes, outs = out.shape
    per_pixel = max(ins * prod(kernel), ins * axes[0].stride * axes[1].stride, outs)
    room = max(_BLOCK_ELEMENTS, min(_FEWEST_PIXELS * per_pixel, _MOST_ELEMENTS)) // per_pixel
    cuts = []
    for size in reversed(sizes):
        count = -(-size // max(room, 1))
        cuts.append([slice(size * i // count, size * (i + 1) // count) for i in range(count)])
        room //= size
    return product(*reversed(cuts))


def _windows(source: Array, block: Block, kernel: Sequence[int], axes: Sequence[Axis]) -> Array:
    """(images, rows, columns, tap rows, tap columns, channels), as a view of a padded copy."""
    source = source[block[0]]
    counts: Shape = tuple(cut.stop - cut.start for cut in block)
    lengths, taken, placed = [], [], []
    for cut, count, size, taps, axis in zip(block[1:], counts[1:], source.shape[1:], kernel, axes):
        start = cut.start * axis.stride - axis.padding
        length = (count - 1) * axis.stride + (taps - 1) * axis.dilation + 1
        first = max(start, 0)
        last = max(min(start + length, size), first)
        lengths.append(length)
        taken.append(slice(first, last))
        placed.append(slice(first - start, last - start))
    padded = np.zeros((counts[0], *lengths, source.shape[3]), _compute_type(source))
    padded[:, placed[0], placed[1]] = source[:, taken[0], taken[1]]
    image, *steps, channel = padded.strides
    strides = [step * axis.stride for step, axis in zip(steps, axes)]
    strides += [step * axis.dilation for step, axis in zip(steps, axes)]
    return as_strided(padded, (*counts, *kernel, source.shape[3]), (image, *strides, channel))


def _unfolded(windows: Array, groups: int) -> Array:
    """(groups, pixels, taps * channels of a group)."""
    by_group = np.moveaxis(windows.reshape(*windows.shape[:5], groups, -1), 5, 0)
    return np.ascontiguousarray(by_group).reshape(groups, prod(windows.shape[:3]), -1)
