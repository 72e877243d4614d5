"""Which pixels of a source image each pixel of a convolution's result reads.

An image is (pointer, height, width, pitch): channels-last, with `pitch` elements from each pixel
to the next. A *walk* is (stride, dilation, shift, taps), one for the rows and one for the columns:
tap t of result pixel p reads the source at `p * stride + t * dilation + shift`.

A transposed convolution divides that by its own stride, the *spread*, and most taps fall between
two pixels. But result pixels a spread apart, which make up a *phase*, meet the same taps. So a
program keeps to one phase, and visits only those. `phasings` is None if there is just one phase,
and otherwise has (phases, spread, shared, period, inverse) for each axis: `shared` is
gcd(spread, dilation), and a phase's taps are `period = spread / shared` apart.

`grid` is (pixels, height, width), of one phase over the whole batch.
"""

import triton
import triton.language as tl


@triton.jit
def enter_phase(number: tl.tensor, walks: tl.tuple, phasings: tl.tuple) -> tl.tuple:
    """What is left of a program's number, and for each axis its phase's walk and its places.

    Places are (first pixel, spread, first tap, period).
    """
    if phasings is None:
        down, across = (walks[0], (0, 1, 0, 1)), (walks[1], (0, 1, 0, 1))
    else:
        across = _phase(number % phasings[1][0], walks[1], phasings[1])
        number = number // phasings[1][0]
        down = _phase(number % phasings[0][0], walks[0], phasings[0])
        number = number // phasings[0][0]
    return number, (down[0], across[0]), (down[1], across[1])


@triton.jit
def _phase(pixel: tl.tensor, walk: tl.tuple, phasing: tl.tuple) -> tl.tuple:
    stride, dilation, shift, taps = walk
    _, spread, shared, period, inverse = phasing
    lead = pixel + shift
    first = lead // shared % period * inverse % period  # it makes the division below exact
    count = tl.where(lead % shared == 0, (taps - first + period - 1) // period, 0)
    start = (lead + first * dilation) // spread
    return (stride, dilation // shared, start, count), (pixel, spread, first, period)


@triton.jit
def locate_pixels(pixel: tl.tensor, grid: tl.tuple) -> tl.tuple:
    """The image, row and column of each numbered pixel."""
    _, height, width = grid
    line = _quotient(pixel, width)
    image = _quotient(line, height)
    return image, line - image * height[0], pixel - line * width[0]


@triton.jit
def _quotient(x: tl.tensor, divisor: tl.tuple) -> tl.tensor:
    """A GPU has no instruction to divide, so a divisor comes with a reciprocal for x < 2**30."""
    value, reciprocal, shift = divisor
    if x.dtype == tl.int64:
        return x // value
    else:
        return (x.to(tl.int64) * reciprocal >> shift).to(tl.int32)


@triton.jit
def window_corners(source: tl.tuple, place: tl.tuple, walks: tl.tuple) -> tl.tuple:
    """The row, column and offset in the source of the first tap of each located pixel."""
    image, row, column = place
    row = row * walks[0][0] + walks[0][2]
    column = column * walks[1][0] + walks[1][2]
    return row, column, ((image * source[1] + row) * source[2] + column) * source[3]


@triton.jit
def load_taps(
    source: tl.tuple,
    corners: tl.tuple,
    walks: tl.tuple,
    tap: tl.tuple,
    channel: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """What windows hold at a (row, column) `tap` and a channel: zero outside the image."""
    pointer, height, width, pitch = source
    down, across = tap[0] * walks[0][1], tap[1] * walks[1][1]
    row, column = corners[0] + down, corners[1] + across
    inside = inside & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return tl.load(pointer + (corners[2] + ((down * width + across) * pitch + channel)), inside, 0)


@triton.jit
def tap_number(tap: tl.tuple, places: tl.tuple, kernel_width: tl.tensor) -> tl.tensor:
    """Where a tap of a phase lies among all the taps."""
    row = places[0][2] + tap[0] * places[0][3]
    return row * kernel_width + places[1][2] + tap[1] * places[1][3]


@triton.jit
def store_pixels(
    out: tl.tuple,
    place: tl.tuple,
    places: tl.tuple,
    channel: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
) -> None:
    pointer, height, width, pitch = out
    row = places[0][0] + place[1] * places[0][1]
    column = places[1][0] + place[2] * places[1][1]
    offset = ((place[0] * height + row) * width + column) * pitch
    tl.store(pointer + (offset + channel), values, inside & (row < height) & (column < width))
