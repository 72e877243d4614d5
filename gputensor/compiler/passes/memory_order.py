"""Stores the temporaries round a convolution channels-last, the order that a GPU's kernels take.

Elementwise ops give row-major results, so each convolution would copy its input and its output.
But nobody sees a temporary. Where its elements lie as (images, channels, pixels), they may as well
lie as (images, pixels, channels), if strides can express every view of it that a call takes.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from gputensor.compiler.passes.chains import users_of
from gputensor.core import primitives as prims
from gputensor.core.backend import BufferView, Call
from gputensor.core.collectives import Collective
from gputensor.core.layout import Layout, is_contiguous, permute, row_major

_INNER, _OUTER, _IMAGE = range(3)


class _View(NamedTuple):
    """A tensor, with its dims that count channels and those that count pixels."""

    ref: BufferView
    channel_dims: Sequence[int]
    pixel_dims: Sequence[int]


class _Images(NamedTuple):
    """A buffer as a stack of (outer, inner) matrices. With `channels_last`, channels are inner."""

    outer: int
    inner: int
    channels_last: bool

    def digit(self, stride: int) -> int:
        """Which of the three a step of this many elements moves along."""
        return _INNER if stride % self.inner else _OUTER if stride % prod(self[:2]) else _IMAGE

    def transposed(self, layout: Layout) -> Layout | None:
        """The same view once each matrix is transposed, unless some dim runs over an edge."""
        start, offset = divmod(layout.offset, prod(self[:2]))
        row, column = reach = list(divmod(offset, self.inner))
        strides = []
        for size, stride in zip(layout.shape, layout.strides):
            digit = self.digit(stride)
            if digit == _INNER:
                reach[1] += (size - 1) * stride
                stride *= self.outer
            elif digit == _OUTER:
                stride //= self.inner
                reach[0] += (size - 1) * stride
            strides.append(stride)
        moved = Layout(
            layout.shape, tuple(strides), start * prod(self[:2]) + column * self.outer + row
        )
        return moved if reach[0] < self.outer and reach[1] < self.inner else None


def with_channels_last(
    calls: Sequence[Call], visible: Collection[int], sizes: Sequence[int]
) -> list[Call]:
    places = users_of(call.inputs + call.outputs for call in calls)
    users = {buffer: [calls[place] for place in each] for buffer, each in places.items()}
    known = _found(calls, users, sizes)
    chosen = {
        buffer: images
        for buffer, images in known.items()
        if not (images.channels_last or buffer in visible or _has_two_dtypes(buffer, users[buffer]))
    }
    # A pooling takes all its tensors in one order, so one buffer that stays may hold back others.
    while stuck := [b for b in chosen if not all(_allows(call, b, chosen) for call in users[b])]:
        for buffer in stuck:
            del chosen[buffer]
    return [_rewritten(call, chosen) for call in calls] if chosen else list(calls)


def _found(
    calls: Sequence[Call], users: dict[int, list[Call]], sizes: Sequence[int]
) -> dict[int, _Images]:
    """The convolutions' images, and all that elementwise ops, sums and poolings join to them."""
    known: dict[int, _Images] = {}
    waiting = [_View(ref, (1,), (2, 3)) for call in calls for ref in _images_of(call)]
    while waiting:
        view = waiting.pop()
        if (buffer := view.ref.buffer) not in known and (images := _inferred(view, sizes[buffer])):
            known[buffer] = images
            for call in users[buffer]:
                waiting += _neighbours(call, buffer, images)
    return known


def _images_of(call: Call) -> tuple[BufferView, ...]:
    if isinstance(call.primitive, prims.Convolution | prims.TransposedConvolution):
        return call.inputs[0], call.outputs[0]
    return call.inputs if isinstance(call.primitive, prims.ConvolutionWeightGradient) else ()


def _inferred(view: _View, nbytes: int) -> _Images | None:
    """The matrices of its buffer. The view's other dims count images."""
    ref, channel_dims, pixel_dims = view
    shape, strides, _ = ref.layout
    moving = {dim for dim, size in enumerate(shape) if size > 1 and strides[dim]}
    channel, pixel = (
        min((strides[dim] for dim in moving.intersection(dims)), default=0)
        for dims in (channel_dims, pixel_dims)
    )
    elements = nbytes // ref.dtype.size_in_bytes
    image = min((strides[dim] for dim in moving - {*channel_dims, *pixel_dims}), default=elements)
    inner = max(channel, pixel)
    if not (channel and pixel) or image <= inner or image % inner or elements % image:
        return None
    return _Images(image // inner, inner, channel < pixel)


def _neighbours(call: Call, buffer: int, images: _Images) -> Iterator[_View]:
    refs = call.inputs + call.outputs
    if isinstance(call.primitive, prims.Windows) and not images.channels_last:
        for ref in refs:
            planes, *rest = ref.layout.shape
            if is_contiguous(ref.layout) and planes % images.outer == 0:
                split = row_major((planes // images.outer, images.outer, prod(rest)))
                yield _View(ref._replace(layout=split), (1,), (2,))
    elif isinstance(call.primitive, prims.Pointwise | prims.Reduce):
        shape, strides, _ = next(ref for ref in refs if ref.buffer == buffer).layout
        # Counted from the end, as broadcasting does. A dim that repeats is taken for pixels.
        digits = {
            dim - len(shape): images.digit(stride) if stride and size > 1 else None
            for dim, (size, stride) in enumerate(zip(shape, strides))
        }
        of_channels = _INNER if images.channels_last else _OUTER
        first = min((dim for dim, digit in digits.items() if digit in (_INNER, _OUTER)), default=0)
        channels = [dim for dim, digit in digits.items() if digit == of_channels]
        pixels = [
            d for d, digit in digits.items() if d >= first and digit not in (of_channels, _IMAGE)
        ]
        for ref in refs:
            rank = len(ref.layout.shape)
            yield _View(ref, [rank + dim for dim in channels], [rank + dim for dim in pixels])


def _has_two_dtypes(buffer: int, calls: Sequence[Call]) -> bool:
    refs = (ref for call in calls for ref in call.inputs + call.outputs if ref.buffer == buffer)
    return len({ref.dtype for ref in refs}) > 1


def _allows(call: Call, buffer: int, chosen: dict[int, _Images]) -> bool:
    primitive, refs, images = call.primitive, call.inputs + call.outputs, chosen[buffer]
    if isinstance(primitive, prims.Windows):
        return all(_is_planes(ref, images.outer, chosen) for ref in refs)
    own = [ref for ref in refs if ref.buffer == buffer]
    if isinstance(primitive, Collective | prims.GlobalNorm | prims.UserKernel):
        return False
    if not all(images.transposed(ref.layout) for ref in own):
        return False
    if isinstance(primitive, prims.Pointwise) or all(ref.buffer != buffer for ref in call.outputs):
        return True
    if isinstance(primitive, prims.Reduce):
        return primitive.reduction in ("sum", "mean", "max", "min")
    _, channels, *pixels = (*call.outputs[0].layout.shape, 1, 1)
    is_image = isinstance(primitive, prims.Convolution | prims.TransposedConvolution)
    return is_image and (channels, prod(pixels)) == images[:2]


def _is_planes(ref: BufferView, channels: int, chosen: dict[int, _Images]) -> bool:
    """Whether it is (images * channels, height, width, 1), in a buffer that is to be transposed."""
    (planes, height, width, inner), offset = ref.layout.shape, ref.layout.offset
    is_whole = is_contiguous(ref.layout) and (inner, offset, planes % channels) == (1, 0, 0)
    return is_whole and chosen.get(ref.buffer) == (channels, height * width, False)


def _rewritten(call: Call, chosen: dict[int, _Images]) -> Call:
    def moved(ref: BufferView) -> BufferView:
        if not (images := chosen.get(ref.buffer)):
            return ref
        if isinstance(call.primitive, prims.Windows):
            planes, height, width, _ = ref.layout.shape
            return ref._replace(
                layout=row_major((planes // images.outer, height, width, images.outer))
            )
        layout = images.transposed(ref.layout)
        assert layout
        return ref._replace(layout=layout)

    inputs, outputs = tuple(map(moved, call.inputs)), tuple(map(moved, call.outputs))
    if not isinstance(call.primitive, prims.Reduce) or outputs == call.outputs:
        return call._replace(inputs=inputs, outputs=outputs)
    # A reduction's result is contiguous, so its dims are taken in their new order.
    (x,), (out,) = inputs, outputs
    order = sorted(range(len(out.layout.shape)), key=lambda dim: -out.layout.strides[dim])
    x, out = (ref._replace(layout=permute(ref.layout, order)) for ref in (x, out))
    out = out._replace(layout=row_major(out.layout.shape)._replace(offset=out.layout.offset))
    dims = tuple(sorted(map(order.index, call.primitive.dims)))
    return Call(replace(call.primitive, dims=dims), (x,), (out,))
