"""Running sums and sorting, which both work on lines."""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import strided_offset, widen

# Running sums along lines, a line being the elements that differ only in the summed dim.
#
# A program takes LINES lines and walks one segment of them, STEPS elements at a time. With one
# segment, x is read once and the result written once. Lines too few to fill the GPU are cut into
# segments, and `sum_segments` reads x once more to find where each starts.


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


# A stable sort of lines: a bitonic network within a block, then passes that merge pairs of runs.
#
# What is sorted is (key, index) pairs. No two are equal, so any correct sort of them is stable.
# The network is a run-time loop, which keeps compiling quick and serves every length.


@triton.jit
def sort_key(x: tl.tensor, KEY: tl.constexpr) -> tl.tensor:
    """A signed int that orders as x does, with all NaNs greatest and both zeros equal."""
    if x.dtype.is_floating():
        x = widen(x)
        bits = x.to(KEY, bitcast=True)
        magnitude = bits & KEY.get_int_max_value()
        key = tl.where(x != x, KEY.get_int_max_value(), tl.where(bits < 0, -magnitude, magnitude))
    elif x.dtype == tl.uint32:
        key = x.to(KEY, bitcast=True) ^ KEY.get_int_min_value()
    else:
        key = x.to(KEY)
    return key


@triton.jit
def exchange(key: tl.tensor, index: tl.tensor, lane: tl.tensor, flip: tl.tensor) -> tl.tuple:
    """Put the pairs of `lane` and `lane ^ flip` in order."""
    partner = lane ^ flip
    other_key, other_index = tl.gather(key, partner, 0), tl.gather(index, partner, 0)
    lesser = tl.where(other_key == key, other_index < index, other_key < key)
    swap = lesser == (lane < partner)
    return tl.where(swap, other_key, key), tl.where(swap, other_index, index)


@triton.jit
def merge_bitonic(key: tl.tensor, index: tl.tensor, lane: tl.tensor, width: tl.tensor) -> tl.tuple:
    """Sort each `width` lanes, whose pairs rise and then fall, or are a rotation of that."""
    while width > 1:
        width >>= 1
        key, index = exchange(key, index, lane, width)
    return key, index


@triton.jit
def sort_blocks(
    x: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    length: tl.tensor,
    run_bits: tl.tensor,
    descending: tl.tensor,
    x_stride: tl.tensor,
    order_stride: tl.tensor,
    line_count: tl.tensor,
    line_sizes: tl.tuple,
    x_strides: tl.tuple,
    order_strides: tl.tuple,
    BLOCK: tl.constexpr,
    KEY: tl.constexpr,
) -> None:
    """Sort each run of 2**run_bits elements. `keys`, if wanted, is laid out as `order` is."""
    # x is read once. Each of the network's steps, 66 for a run of 2048, stays in shared memory.
    lane = tl.arange(0, BLOCK)
    run_length = 1 << run_bits
    lines = BLOCK >> run_bits
    program, groups = tl.program_id(0), tl.cdiv(line_count.to(tl.int64), lines)
    line, start = program % groups * lines + (lane >> run_bits), program // groups * BLOCK
    index = lane & (run_length - 1)
    step = start + index
    live = (line < line_count) & (step < length)
    x += strided_offset(line, line_sizes, x_strides)
    key = sort_key(tl.load(x + step * x_stride, live, other=0), KEY) ^ -descending
    key = tl.where(live, key, KEY.get_int_max_value())
    width = tl.full((), 1, tl.int32)
    while width < run_length:
        key, index = exchange(key, index, lane, 2 * width - 1)
        key, index = merge_bitonic(key, index, lane, width)
        width *= 2
    write = strided_offset(line, line_sizes, order_strides) + step * order_stride
    tl.store(order + write, start + index, live)
    if keys is not None:
        tl.store(keys + write, key, live)


@triton.jit
def count_from_left(
    left: tl.tensor,
    left_length: tl.tensor,
    right_length: tl.tensor,
    merged: tl.tensor,
    PROBES: tl.constexpr,
) -> tl.tensor:
    """How many of the first `merged` keys come from the left run, which the right one follows."""
    low, high = tl.maximum(merged - right_length, 0), tl.minimum(merged, left_length)
    while tl.max(high - low) > 0:
        gap = tl.cdiv(high - low, PROBES)
        probe = low[:, None] + gap[:, None] * tl.arange(0, PROBES)[None, :]
        live = probe < high[:, None]
        left_key = tl.load(left + probe, live, other=0)
        right_key = tl.load(left + left_length + merged[:, None] - 1 - probe, live, other=0)
        taken = tl.sum((live & (left_key <= right_key)).to(tl.int32), 1)
        high = tl.minimum(high, low + taken * gap)
        low = tl.where(taken > 0, low + (taken - 1) * gap + 1, low)
    return low


@triton.jit
def merge_runs(
    run_keys: tl.tensor,
    run_order: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    length: tl.tensor,
    run_length: tl.tensor,
    order_stride: tl.tensor,
    line_count: tl.tensor,
    line_sizes: tl.tuple,
    order_strides: tl.tuple,
    BLOCK: tl.constexpr,
    PROBES: tl.constexpr,
) -> None:
    """Merge neighbouring runs of contiguous lines. A program makes one block of the result."""
    # A search finds the stretch of each run that lands in this block. So a pass reads and writes
    # each pair once, coalesced: 16 bytes an element for 32-bit keys.
    program = tl.program_id(0).to(tl.int64)
    line, start = program % line_count, program // line_count * BLOCK
    left = start - start % (2 * run_length.to(tl.int64))
    left_length = tl.minimum(length - left, run_length)
    right_length = tl.minimum(length - left - left_length, run_length)
    run_keys += line * length + left
    run_order += line * length + left
    size = tl.minimum(length - start, BLOCK)
    bound = tl.arange(0, 2)
    merged = start - left + bound * size
    cuts = count_from_left(run_keys, left_length, right_length, merged, PROBES)
    left_begin, left_end = tl.min(cuts), tl.max(cuts)
    right_begin = left_length + start - left - left_begin
    # The left stretch rises from the first lane, the right one from the last; padding lies between.
    lane = tl.arange(0, BLOCK)
    from_left = lane < left_end - left_begin
    live = from_left | (BLOCK - 1 - lane < size - (left_end - left_begin))
    read = tl.where(from_left, left_begin + lane, right_begin + (BLOCK - 1 - lane))
    key = tl.load(run_keys + read, live, other=run_keys.dtype.element_ty.get_int_max_value())
    index = tl.load(run_order + read, live, other=run_order.dtype.element_ty.get_int_max_value())
    key, index = merge_bitonic(key, index, lane, tl.full((), BLOCK, tl.int32))
    write = strided_offset(line, line_sizes, order_strides) + (start + lane) * order_stride
    tl.store(order + write, index, lane < size)
    if keys is not None:
        tl.store(keys + write, key, lane < size)
