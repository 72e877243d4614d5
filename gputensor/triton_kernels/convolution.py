"""Convolutions as matrix products, whose matrix of windows is gathered as it is loaded.

That matrix has a row for each pixel of the result, and a column for each tap and channel of a
group, with channels running fastest. `ins` and `outs` count a group's channels in memory, which
are whole 16-byte vectors. So each vector lies within one pixel, is inside the image or outside it
as a whole, and goes to shared memory by one asynchronous copy. Neighbouring taps read the same
pixels again, from the L2 cache. `convolution_windows` explains the other arguments.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.convolution_windows import (
    enter_phase,
    load_taps,
    locate_pixels,
    store_pixels,
    tap_number,
    window_corners,
)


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
