"""The arguments that `triton_kernels.convolution_windows` describes."""

from math import gcd, prod
from typing import Any, NamedTuple

from gputensor.backends.cuda.launch import Argument, Int, Operand, Pointer
from gputensor.backends.cuda.plan import reads
from gputensor.backends.cuda.planners.convolution_operands import vector_of
from gputensor.backends.cuda.planners.tiling import tile_index_type
from gputensor.core.fused.convolution import Axis
from gputensor.core.layout import Shape, narrow
from gputensor.core.rounding import ceil_div

_NARROW_BITS = 30  # of a pixel's number, wherever indices are i32
_PIECE_ELEMENTS = 2**29


class Walk(NamedTuple):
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
        return ceil_div(self.size, self.spread)

    @property
    def phasing(self) -> Shape:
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


class Windows(NamedTuple):
    """Those of `source` for each pixel of `result`. Both are packed, as from `as_pixels`."""

    source: Operand
    result: Operand
    walks: tuple[Walk, ...]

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
    def phasings(self) -> tuple[Shape, ...] | None:
        is_spread = any(walk.spread > 1 for walk in self.walks)
        return tuple(walk.phasing for walk in self.walks) if is_spread else None

    def pieces(self) -> list["Windows"]:
        """A huge batch in runs of images, for i32 indices: i64 ones are slow, and spill."""
        batch, images = self.result.shape[0], (self.source, self.result)
        most = max(_PIECE_ELEMENTS // max(prod(x.shape[1:]) for x in images), 1)
        length, pieces = ceil_div(batch, ceil_div(batch, most)), []
        for first in range(0, batch, length):
            count = min(length, batch - first)
            source, result = (x.viewed(narrow(x.layout, 0, first, count)) for x in images)
            pieces.append(Windows(source, result, self.walks))
        return pieces

    def arguments(self, tile: Shape, weight: Operand, beyond: int) -> dict[str, Any]:
        """A tile has at most so many (pixels or channels, taps). Other offsets reach `beyond`."""
        block, taps = tile
        down, across = self.walks
        images = self.result.shape[0] + ceil_div(block, down.length * across.length)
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
    axes: tuple[Axis, ...], kernel: Shape, source: Operand, result: Operand, transposed: bool
) -> Windows:
    walks = tuple(
        Walk(1, -dilation, padding, taps, stride, size)
        if transposed
        else Walk(stride, dilation, -padding, taps, 1, size)
        for (stride, dilation, padding), taps, size in zip(axes, kernel, result.shape[1:])
    )
    return Windows(source, result, walks)


def image_argument(pointer: Pointer) -> Argument:
    _, height, width, *channels = pointer.operand.shape
    return pointer, Int(height), Int(width), channel_count(pointer.operand, prod(channels))


def channel_count(x: Operand, count: int) -> Int:
    return Int(count, 1 if count % vector_of(x) else vector_of(x))


def divisor_of(value: int) -> Shape:
    """Rounding the reciprocal up adds less than 1 / value to any narrow quotient."""
    shift = _NARROW_BITS + (value - 1).bit_length()
    return value, ceil_div(2**shift, value), shift
