"""Running sums along lines, a line being the elements that differ only in the summed dim.

A program takes LINES lines and walks one segment of them, STEPS elements at a time. With one
segment, x is read once and the result written once. Lines too few to fill the GPU are cut into
segments, and `sum_segments` reads x once more to find where each starts.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import strided_offset


@triton.jit
def own_lines(line_count: tl.tensor, LINES: tl.constexpr) -> tl.tuple:
    """This program's segment, and its lines as a (1, LINES) block."""
    program, groups = tl.program_id(0), tl.cdiv(line_count.to(tl.int64), LINES)
    return program // groups, program % groups * LINES + tl.arange(0, LINES)[None, :]


@triton.jit
def sum_steps(
    lines: tl.tensor,
    live: tl.tensor,
    stride: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    STEPS: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tensor:
    """The sum of elements `begin` to `end` of each line, given the lines' addresses."""
    sums = tl.zeros((STEPS, lines.shape[1]), SUM)
    for start in range(begin, end, STEPS):
        step = start + tl.arange(0, STEPS).to(tl.int64)[:, None]
        sums += tl.load(lines + step * stride, live & (step < end), other=0).to(SUM)
    return tl.sum(sums, 0, keep_dims=True)


@triton.jit
def sum_segments(
    x: tl.tensor,
    totals: tl.tensor,
    length: tl.tensor,
    segment_tiles: tl.tensor,
    x_stride: tl.tensor,
    line_count: tl.tensor,
    line_sizes: tl.tuple,
    x_strides: tl.tuple,
    STEPS: tl.constexpr,
    LINES: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    segment, line = own_lines(line_count, LINES)
    live = line < line_count
    begin = segment * segment_tiles * STEPS
    end = tl.minimum((segment + 1) * segment_tiles * STEPS, length)
    x += strided_offset(line, line_sizes, x_strides)
    total = sum_steps(x, live, x_stride, begin, end, STEPS, SUM)
    tl.store(totals + segment * line_count + line, total, live)


@triton.jit
def scan_segments(
    x: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    segment_tiles: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    line_count: tl.tensor,
    line_sizes: tl.tuple,
    x_strides: tl.tuple,
    out_strides: tl.tuple,
    STEPS: tl.constexpr,
    LINES: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    segment, line = own_lines(line_count, LINES)
    live = line < line_count
    begin = segment * segment_tiles * STEPS
    end = tl.minimum((segment + 1) * segment_tiles * STEPS, length)
    x += strided_offset(line, line_sizes, x_strides)
    out += strided_offset(line, line_sizes, out_strides)
    # There are some hundreds of totals at most, so adding them here beats a launch to scan them.
    carry = sum_steps(totals + line, live, line_count, segment * 0, segment, STEPS, SUM)
    for start in range(begin, end, STEPS):
        step = start + tl.arange(0, STEPS).to(tl.int64)[:, None]
        mask = live & (step < length)
        values = tl.load(x + step * x_stride, mask, other=0).to(SUM)
        tl.store(out + step * out_stride, carry + tl.cumsum(values, 0), mask)
        carry += tl.sum(values, 0, keep_dims=True)
