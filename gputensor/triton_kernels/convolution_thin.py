"""Convolutions whose groups have too few channels for tensor cores, as depthwise ones do.

A tile runs across the groups, so that its loads coalesce, and memory sets the speed. `channels` is
the result's, over all groups. `widths` is a group's (ins, outs), or None if both are 1. A weight is
a contiguous (tap rows, tap columns, ins, channels). `convolution_windows` explains the rest.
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
