"""Brings a convolution's tensors into the one layout that its kernels take, and back.

Those that are in it already, as channels-last images with enough channels are, are not copied.
"""

from math import gcd, prod
from typing import Any, NamedTuple

from gputensor.backends.cuda.launch import VECTOR_BYTES, Argument, Int, Operand, Pointer
from gputensor.backends.cuda.plan import Plan, reads, writes
from gputensor.backends.cuda.planners.elementwise import plan_copy
from gputensor.backends.cuda.planners.tiling import merge_dims, overhang, tile_index_type
from gputensor.core import layout
from gputensor.core.primitives import Axis
from gputensor.triton_kernels.matmul import pad_rows

_PADDING_ELEMENTS = 2048


def vector_of(x: Operand) -> int:
    return VECTOR_BYTES // x.dtype.size_in_bytes


def in_groups(x: Operand, dim: int, groups: int) -> Operand:
    """With one dim split in two: the groups, and their members."""
    shape, strides, offset = x.layout
    members = shape[dim] // groups
    shape = (*shape[:dim], groups, members, *shape[dim + 1 :])
    return x.viewed(
        layout.Layout(shape, (*strides[:dim], members * strides[dim], *strides[dim:]), offset)
    )


def permuted(x: Operand, *order: int) -> Operand:
    return x.viewed(layout.permute(x.layout, order))


def as_pixels(image: Operand, groups: int) -> Operand:
    """(images, rows, columns, groups, channels of a group)."""
    return permuted(in_groups(image, 1, groups), 0, 3, 4, 1, 2)


def packed(plan: Plan, x: Operand, multiple: int) -> Operand:
    """Aligned and contiguous, with zeros that make the last size a multiple."""
    copy = room_for(plan, x, multiple)
    if copy.shape != x.shape:
        _plan_padding(plan, x, copy)
    elif copy is not x:
        plan_copy(plan, x, copy)
    return copy


def room_for(plan: Plan, x: Operand, multiple: int) -> Operand:
    """`x` if it is packed, and otherwise scratch that is."""
    if x.aligned and layout.is_contiguous(x.layout) and x.shape[-1] % multiple == 0:
        return x
    return plan.scratch((*x.shape[:-1], layout.rounded_up(x.shape[-1], multiple)), x.dtype)


def unpack(plan: Plan, room: Operand, out: Operand) -> None:
    if room is not out:
        plan_copy(plan, without_padding(room, out.shape), out)


def without_padding(x: Operand, shape: layout.Shape) -> Operand:
    return x.viewed(layout.narrow(x.layout, len(x.shape) - 1, 0, shape[-1]))


def _plan_padding(plan: Plan, x: Operand, copy: Operand) -> None:
    sizes, (strides,) = merge_dims(x.shape[:-1], x.strides[:-1])
    width, vector = copy.shape[-1], vector_of(x)
    columns = vector if width <= 2 * vector else 4 * vector
    rows = _PADDING_ELEMENTS // columns
    beyond = overhang(rows, sizes, strides) + rows * width + 2 * columns * x.strides[-1]
    plan.launch(
        pad_rows,
        layout.ceil_div(prod(sizes), rows) * layout.ceil_div(width, columns),
        x=(reads(x), strides, x.strides[-1]),
        out=writes(copy),
        row_sizes=sizes,
        rows=prod(sizes),
        columns=x.shape[-1],
        width=Int(width, vector),
        ROWS=rows,
        COLUMNS=columns,
        INDEX=tile_index_type(beyond, x, copy),
    )


# The arguments that `triton_kernels.convolution_windows` describes.

_NARROW_BITS = 30  # of a pixel's number, wherever indices are i32
_PIECE_ELEMENTS = 2**29


class WindowAxis(NamedTuple):
    stride: int
    dilation: int
    shift: int
    taps: int
    spread: int
    size: int  # of the result

    @property
    def phases(self) -> int:
        return min(self.spread, self.size)

    @property
    def length(self) -> int:
        """Of the longest phase."""
        return layout.ceil_div(self.size, self.spread)

    @property
    def phasing(self) -> layout.Shape:
        shared = gcd(self.spread, self.dilation)
        period = self.spread // shared
        return self.phases, self.spread, shared, period, pow(-self.dilation // shared, -1, period)

    @property
    def pairs(self) -> int:
        """How many pairs of a result pixel and a tap are multiplied."""
        if self.spread == 1:
            return self.size * self.taps
        firsts = ((-tap * self.dilation - self.shift) % self.spread for tap in range(self.taps))
        return sum(len(range(first, self.size, self.spread)) for first in firsts)

    def reach(self, taps_beyond: int) -> int:
        """A bound on the positions that a kernel computes, masked ones included."""
        taps = self.taps + taps_beyond + self.spread  # a phase's first may be past the last
        window = taps * (abs(self.dilation) + self.spread)
        return self.size * self.stride + window + abs(self.shift)


class ImageWindows(NamedTuple):
    """Those of `source` for each pixel of `result`. Both are packed, as from `as_pixels`."""

    source: Operand
    result: Operand
    walks: tuple[WindowAxis, ...]

    @property
    def taps(self) -> int:
        return prod(walk.taps for walk in self.walks)

    @property
    def phases(self) -> int:
        return prod(walk.phases for walk in self.walks)

    @property
    def pixels(self) -> int:
        """Of the largest phase."""
        return self.result.shape[0] * prod(walk.length for walk in self.walks)

    @property
    def pairs(self) -> int:
        return self.result.shape[0] * prod(walk.pairs for walk in self.walks)

    @property
    def phasings(self) -> tuple[layout.Shape, ...] | None:
        is_spread = any(walk.spread > 1 for walk in self.walks)
        return tuple(walk.phasing for walk in self.walks) if is_spread else None

    def pieces(self) -> list["ImageWindows"]:
        """A huge batch in runs of images, for i32 indices: i64 ones are slow, and spill."""
        batch, images = self.result.shape[0], (self.source, self.result)
        most = max(_PIECE_ELEMENTS // max(prod(x.shape[1:]) for x in images), 1)
        length, pieces = layout.ceil_div(batch, layout.ceil_div(batch, most)), []
        for first in range(0, batch, length):
            count = min(length, batch - first)
            source, result = (x.viewed(layout.narrow(x.layout, 0, first, count)) for x in images)
            pieces.append(ImageWindows(source, result, self.walks))
        return pieces

    def arguments(self, tile: layout.Shape, weight: Operand, beyond: int) -> dict[str, Any]:
        """A tile has at most so many (pixels or channels, taps). Other offsets reach `beyond`."""
        block, taps = tile
        down, across = self.walks
        images = self.result.shape[0] + layout.ceil_div(block, down.length * across.length)
        for image in self.source, self.result:
            _, height, width, *channels = image.shape
            lines = images * height + down.reach(taps)
            beyond = max(beyond, (lines * width + across.reach(0) + block) * prod(channels))
        return {
            "source": image_argument(reads(self.source)),
            "grid": (self.pixels, divisor_of(down.length), divisor_of(across.length)),
            "walks": tuple(walk[:4] for walk in self.walks),
            "INDEX": tile_index_type(max(beyond, self.pixels), self.source, self.result, weight),
        }


def windows_of(
    axes: tuple[Axis, ...], kernel: layout.Shape, source: Operand, result: Operand, transposed: bool
) -> ImageWindows:
    walks = tuple(
        WindowAxis(1, -dilation, padding, taps, stride, size)
        if transposed
        else WindowAxis(stride, dilation, -padding, taps, 1, size)
        for (stride, dilation, padding), taps, size in zip(axes, kernel, result.shape[1:])
    )
    return ImageWindows(source, result, walks)


def image_argument(pointer: Pointer) -> Argument:
    _, height, width, *channels = pointer.operand.shape
    return pointer, Int(height), Int(width), channel_count(pointer.operand, prod(channels))


def channel_count(x: Operand, count: int) -> Int:
    return Int(count, 1 if count % vector_of(x) else vector_of(x))


def divisor_of(value: int) -> layout.Shape:
    """Rounding the reciprocal up adds less than 1 / value to any narrow quotient."""
    shift = _NARROW_BITS + (value - 1).bit_length()
    return value, layout.ceil_div(2**shift, value), shift
