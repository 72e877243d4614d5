"""Kernels that work through many tensors in one launch, by way of a table in device memory.

The table is i64, of shape (1 + columns, rows). Think of the rows' elements laid end to end, each
row starting on a new block: line 0 holds where each row ends, and the other lines hold the
addresses of its tensors. One program takes one block.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels import common, scalar_math

# A mask allows 16-byte accesses only if it changes at multiples of this. So a block is taken as
# whole runs, then the few elements that are left.
RUN = tl.constexpr(16)


@triton.jit
def write_table(table: tl.tensor, count: tl.tensor, entries: tl.tuple, CHUNK: tl.constexpr) -> None:
    """Copy the first `count` of its own arguments, a multiple of CHUNK, to memory.

    A kernel cannot index its arguments at run time, and a CUDA graph cannot hold an upload.
    """
    for start in tl.static_range(0, len(entries), CHUNK):
        if start < count:
            for place in tl.static_range(start, start + CHUNK):
                tl.store(table + place, entries[place])


@triton.jit
def find_block(
    table: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row, the number of its first element there, and how many it has."""
    here = tl.program_id(0).to(tl.int64) * BLOCK
    low, high = rows * 0, rows - 1
    while low < high:
        middle = (low + high) // 2
        is_past = tl.load(table + middle) <= here
        low, high = tl.where(is_past, middle + 1, low), tl.where(is_past, high, middle)
    start = (tl.load(table + low - 1, low > 0, 0) + BLOCK - 1) // BLOCK * BLOCK
    return low, here - start, tl.minimum(tl.load(table + low) - here, BLOCK).to(tl.int32)


@triton.jit
def pointer_at(
    entry: tl.tensor, first: tl.tensor, DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """To element `first` of the tensor whose address the table holds at `entry`."""
    address = tl.load(entry) + first * (DTYPE.primitive_bitwidth // 8)
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), ALIGNMENT)


# Roots of blocks are stored times this, so that none overflows.
HEADROOM = tl.constexpr(2.0**-7)


@triton.jit
def _scale_for(total: tl.tensor, LIMIT: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """What brings values back into range, if the sum of their squares is out of it. Else 1."""
    one = tl.full((), 1, total.dtype)
    up = tl.where(total < tl.full((), 1 / LIMIT, total.dtype), tl.full((), SHIFT, total.dtype), one)
    down = tl.full((), 1 / SHIFT, total.dtype)
    return tl.where(total > tl.full((), LIMIT, total.dtype), down, up)


@triton.jit
def _block_squares(
    x: tl.tensor, count: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    whole = count // RUN * RUN
    position = tl.arange(0, BLOCK)
    values = common.widen(tl.load(x + position, position < whole, 0)).to(scale.dtype) * scale
    total = tl.sum(values * values)
    if whole < count:
        last = whole + tl.arange(0, RUN)
        rest = common.widen(tl.load(x + last, last < count, 0)).to(scale.dtype) * scale
        total += tl.sum(rest * rest)
    return total


@triton.jit
def sum_squares(
    table: tl.tensor,
    rows: tl.tensor,
    sums: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
) -> None:
    """Each program stores the root of its block's sum, so the order of the additions is fixed."""
    row, first, count = find_block(table, rows, BLOCK)
    x = pointer_at(table + rows + row, first, DTYPE, ALIGNMENT)
    total = _block_squares(x, count, tl.full((), 1, sums.dtype.element_ty), BLOCK)
    scale = _scale_for(total, LIMIT, SHIFT)
    unit = tl.full((), HEADROOM, total.dtype)
    if scale != 1:
        total = _block_squares(x, count, scale, BLOCK)
        down = tl.full((), HEADROOM / SHIFT, total.dtype)
        unit = tl.where(scale > 1, down, tl.full((), HEADROOM * SHIFT, total.dtype))
    tl.store(sums + tl.program_id(0), scalar_math.square_root(total) * unit)


@triton.jit
def _all_squares(
    roots: tl.tensor, count: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    totals = tl.zeros((BLOCK,), scale.dtype)
    for start in range(0, count, BLOCK):
        position = start + tl.arange(0, BLOCK)
        values = tl.load(roots + position, position < count, 0) * scale
        totals += values * values
    return tl.sum(totals)


@triton.jit
def root_of_sum(
    sums: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    factor: tl.tensor,
    max_norm: tl.tensor,
    BLOCK: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
) -> None:
    """The norm, from the blocks' roots; and unless `factor` is None, what clips it."""
    total = _all_squares(sums, count, tl.full((), 1, sums.dtype.element_ty), BLOCK)
    scale = _scale_for(total, LIMIT, SHIFT)
    if scale != 1:
        total = _all_squares(sums, count, scale, BLOCK)
    root = scalar_math.square_root(total) * (1 / HEADROOM)
    norm = scalar_math.divide(root, scale)
    tl.store(out, norm)
    if factor is not None:
        is_huge = scale < 1
        divisor = tl.where(is_huge, root, norm + tl.full((), 1e-6, norm.dtype))
        ratio = scalar_math.divide(max_norm, divisor) * tl.where(is_huge, scale, 1)
        tl.store(factor, tl.where(ratio > 1, 1, ratio))
