"""Convolutions. They share how each pixel of the result finds the source's pixels that it reads.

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


# Convolutions as matrix products, whose matrix of windows is gathered as it is loaded.
#
# That matrix has a row for each pixel of the result, and a column for each tap and channel of a
# group, with channels running fastest. `ins` and `outs` count a group's channels in memory, which
# are whole 16-byte vectors. So each vector lies within one pixel, is inside the image or outside it
# as a whole, and goes to shared memory by one asynchronous copy. Neighbouring taps read the same
# pixels again, from the L2 cache.


@triton.jit
def convolve(
    source: tl.tuple,
    weight: tl.tensor,
    bias: tl.tuple,
    out: tl.tuple,
    grid: tl.tuple,
    walks: tl.tuple,
    phasings: tl.tuple,
    groups: tl.tensor,
    ins: tl.tensor,
    outs: tl.tensor,
    filters: tl.tensor,
    PRECISION: tl.constexpr,
    COMPUTE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_M pixels by BLOCK_N channels of a convolution, plain or transposed.

    `weight` is a contiguous (groups, filters, tap rows, tap columns, ins), and `filters` is `outs`
    without its padding. `bias` is None or (pointer, stride).
    """
    number, tiles_n = tl.program_id(0).to(INDEX), tl.cdiv(outs, BLOCK_N)
    column = number % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    group = number // tiles_n % groups
    tile_m, own_walks, places = enter_phase(number // tiles_n // groups, walks, phasings)
    pixel = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    place = locate_pixels(pixel, grid)
    corners = window_corners(source, place, own_walks)
    filter_starts = weight + (group * filters + column) * walks[0][3] * walks[1][3] * ins

    tap_columns = tl.maximum(own_walks[1][3], 1)
    depth = own_walks[0][3].to(INDEX) * own_walks[1][3] * ins
    total = tl.zeros((BLOCK_M, BLOCK_N), COMPUTE)
    for step in range(tl.cdiv(depth, BLOCK_K)):
        entry = step * BLOCK_K + tl.arange(0, BLOCK_K).to(INDEX)
        tap, channel = _tap_and_channel(entry[None, :], ins, tap_columns)
        inside = (pixel < grid[0]) & (entry < depth)[None, :]
        windows = load_taps(source, corners, own_walks, tap, group * ins + channel, inside)
        offset = entry[:, None]
        if phasings is not None:
            tap, channel = _tap_and_channel(offset, ins, tap_columns)
            offset = tap_number(tap, places, walks[1][3]) * ins + channel
        factors = tl.load(filter_starts + offset, (entry < depth)[:, None] & (column < filters), 0)
        total = tl.dot(windows, factors, total, input_precision=PRECISION, out_dtype=COMPUTE)

    if bias is not None:
        offsets = tl.load(bias[0] + (group * filters + column) * bias[1], column < filters, 0)
        total += offsets.to(COMPUTE)
    inside = (pixel < grid[0]) & (column < outs)
    store_pixels(out, place, places, group * outs + column, total, inside)


@triton.jit
def correlate(
    source: tl.tuple,
    features: tl.tuple,
    out: tl.tensor,
    grid: tl.tuple,
    walks: tl.tuple,
    groups: tl.tensor,
    ins: tl.tensor,
    outs: tl.tensor,
    filters: tl.tensor,
    steps: tl.tensor,
    PRECISION: tl.constexpr,
    COMPUTE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_M filters by BLOCK_N of their entries in a weight's gradient.

    A weight has few tiles, so the pixels are cut into splits of `steps` blocks, and `out` is a
    contiguous (splits, groups, filters, tap rows, tap columns, ins) of partial sums. The programs
    of one split run together, and share its pixels in the cache.
    """
    number, depth = tl.program_id(0).to(INDEX), walks[0][3].to(INDEX) * walks[1][3] * ins
    tiles_m, tiles_n = tl.cdiv(filters, BLOCK_M), tl.cdiv(depth, BLOCK_N)
    entry = number % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row = number // tiles_n % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    matrix = number // tiles_n // tiles_m
    group, start = matrix % groups, matrix // groups * steps * BLOCK_K
    tap, channel = _tap_and_channel(entry, ins, walks[1][3])

    total = tl.zeros((BLOCK_M, BLOCK_N), COMPUTE)
    for step in range(tl.minimum(steps, tl.cdiv(grid[0] - start, BLOCK_K))):
        pixel = start + step * BLOCK_K + tl.arange(0, BLOCK_K)
        offsets = group * outs + row + pixel[None, :] * features[3]
        factors = tl.load(features[0] + offsets, (row < outs) & (pixel < grid[0])[None, :], 0)
        corners = window_corners(source, locate_pixels(pixel[:, None], grid), walks)
        inside = (pixel < grid[0])[:, None] & (entry < depth)
        windows = load_taps(source, corners, walks, tap, group * ins + channel, inside)
        total = tl.dot(factors, windows, total, input_precision=PRECISION, out_dtype=COMPUTE)
    inside = (row < filters) & (entry < depth)
    tl.store(out + (matrix * filters + row) * depth + entry, total, inside)


@triton.jit
def _tap_and_channel(entry: tl.tensor, ins: tl.tensor, tap_columns: tl.tensor) -> tl.tuple:
    tap = entry // ins
    return (tap // tap_columns, tap % tap_columns), entry % ins


# Convolutions whose groups have too few channels for tensor cores, as depthwise ones do.
#
# A tile runs across the groups, so that its loads coalesce, and memory sets the speed. `channels`
# is the result's, over all groups. `widths` is a group's (ins, outs), or None if both are 1. A
# weight is a contiguous (tap rows, tap columns, ins, channels).


@triton.jit
def convolve_thin(
    source: tl.tuple,
    weight: tl.tensor,
    bias: tl.tuple,
    out: tl.tuple,
    grid: tl.tuple,
    walks: tl.tuple,
    phasings: tl.tuple,
    channels: tl.tensor,
    widths: tl.tuple,
    COMPUTE: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    number, blocks = tl.program_id(0).to(INDEX), tl.cdiv(channels, CHANNELS)
    channel = number % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    tile, own_walks, places = enter_phase(number // blocks, walks, phasings)
    pixel = tile * PIXELS + tl.arange(0, PIXELS)[:, None]
    place = locate_pixels(pixel, grid)
    corners = window_corners(source, place, own_walks)
    inside = (pixel < grid[0]) & (channel < channels)

    total = tl.zeros((PIXELS, CHANNELS), COMPUTE)
    entry, tap_columns = tl.zeros((), INDEX), own_walks[1][3]
    for _ in range(own_walks[0][3].to(INDEX) * tap_columns * _ins(widths)):
        tap, member, read = _locate_entry(entry, tap_columns, channel, widths)
        values = load_taps(source, corners, own_walks, tap, read, inside)
        line = tap_number(tap, places, walks[1][3]) * _ins(widths) + member
        factors = tl.load(weight + line * channels + channel, channel < channels, 0)
        total += values.to(COMPUTE) * factors.to(COMPUTE)
        entry += 1
    if bias is not None:
        total += tl.load(bias[0] + channel * bias[1], channel < channels, 0).to(COMPUTE)
    store_pixels(out, place, places, channel, total, inside)


@triton.jit
def correlate_thin(
    source: tl.tuple,
    features: tl.tuple,
    out: tl.tensor,
    grid: tl.tuple,
    walks: tl.tuple,
    channels: tl.tensor,
    widths: tl.tuple,
    steps: tl.tensor,
    COMPUTE: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One entry of some filters' gradients, over `steps` tiles. `out` has a weight per split."""
    number, blocks = tl.program_id(0).to(INDEX), tl.cdiv(channels, CHANNELS)
    channel = number % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    line, depth = number // blocks, walks[0][3].to(INDEX) * walks[1][3] * _ins(widths)
    tap, _, read = _locate_entry(line % depth, walks[1][3], channel, widths)
    start = line // depth * steps * PIXELS

    terms = tl.zeros((PIXELS, CHANNELS), COMPUTE)
    for step in range(tl.minimum(steps, tl.cdiv(grid[0] - start, PIXELS))):
        pixel = start + step * PIXELS + tl.arange(0, PIXELS)[:, None]
        inside = (pixel < grid[0]) & (channel < channels)
        corners = window_corners(source, locate_pixels(pixel, grid), walks)
        values = load_taps(source, corners, walks, tap, read, inside)
        factors = tl.load(features[0] + (pixel * features[3] + channel), inside, 0)
        terms += values.to(COMPUTE) * factors.to(COMPUTE)
    total = tl.sum(terms, 0, keep_dims=True)
    tl.store(out + line * channels + channel, total, channel < channels)


@triton.jit
def _ins(widths: tl.tuple) -> tl.tensor:
    if widths is None:
        return 1
    else:
        return widths[0]


@triton.jit
def _locate_entry(
    entry: tl.tensor, tap_columns: tl.tensor, channel: tl.tensor, widths: tl.tuple
) -> tl.tuple:
    """An entry's tap, its channel within a group, and the source's channel for each result's."""
    tap, member = entry // _ins(widths), entry % _ins(widths)
    if widths is not None:
        channel = channel // widths[1] * widths[0] + member
    return (tap // tap_columns, tap % tap_columns), member, channel
