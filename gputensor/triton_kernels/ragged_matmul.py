"""Matrix products over groups whose ends are in device memory, as in a mixture of experts.

The tiles and their order within a group are those of `matmul`. The grid has room for any grouping:
each program reads the ends to find its tile, and one that has none stops.

A matrix is as in `matmul`, with a batch stride only if it is a stack, and `ends` is (pointer,
stride). `fault` is the record and the site for `report_fault`.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import report_fault
from gputensor.triton_kernels.matmul import locate_tile

SEARCHED_GROUPS = tl.constexpr(256)  # at once


@triton.jit
def ragged_matmul(
    a: tl.tuple,
    b: tl.tuple,
    ends: tl.tuple,
    a_rows: tl.tuple,
    out_rows: tl.tensor,
    out: tl.tensor,
    fault: tl.tuple,
    groups: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    PRECISION: tl.constexpr,
    COMPUTE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Groups of rows, each times its own matrix of `b`.

    `a_rows` is None, or (table, divisor), whose quotient says which row of `a` to read. `out_rows`
    is None, or a table of where to write. The rows past the last end form one more group, which
    takes no steps and so stores zeros. If an end is bad, that group has all the rows.
    """
    tiles_n = ((n - 1) // BLOCK_N + 1).to(tl.int32)
    row_tile = tl.program_id(0) // tiles_n
    group, first_tile, failed = _find_group(ends, fault, groups, m, row_tile, BLOCK_M)
    start, end, _ = _bounds(ends, group, groups, m)
    start, end = tl.where(failed, 0, start).to(INDEX), end.to(INDEX)
    if (row_tile - first_tile).to(tl.int64) * BLOCK_M < end - start:
        number = tl.program_id(0) - first_tile * tiles_n
        tile = locate_tile(number, end - start, n, BLOCK_M, BLOCK_N, INDEX)
        row = start + tile[1] * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        column = tile[2] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        if a_rows is None:
            source = row
        else:
            source = tl.load(a_rows[0] + row, row < end, 0).to(INDEX) // a_rows[1]
        total = _product(
            (a[0], source * a[2], row < end),
            (b[0] + group.to(tl.int64) * b[1][0], column * b[3], column < n),
            a[3],
            b[2],
            k,
            tl.where(group < groups, tl.cdiv(k, BLOCK_K), 0),
            PRECISION,
            COMPUTE,
            BLOCK_K,
            INDEX,
        )
        target = row if out_rows is None else tl.load(out_rows + row, row < end, 0).to(INDEX)
        tl.store(out + target * n + column, total, (row < end) & (column < n))


@triton.jit
def ragged_inner_matmul(
    a: tl.tuple,
    b: tl.tuple,
    ends: tl.tuple,
    out: tl.tensor,
    fault: tl.tuple,
    groups: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    PRECISION: tl.constexpr,
    COMPUTE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A whole product for each group, over its part of K. One with a bad end counts as empty."""
    group, tile_m, tile_n = locate_tile(tl.program_id(0), m, n, BLOCK_M, BLOCK_N, INDEX)
    start, end, failed = _bounds(ends, group, groups, k)
    if failed:
        report_fault(fault[0], fault[1], failed[None], end, k)
    start, end = tl.where(failed, 0, start).to(INDEX), tl.where(failed, 0, end).to(INDEX)
    row = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = _product(
        (a[0] + start * a[3], row * a[2], row < m),
        (b[0] + start * b[2], column * b[3], column < n),
        a[3],
        b[2],
        end - start,
        tl.cdiv(end - start, BLOCK_K),
        PRECISION,
        COMPUTE,
        BLOCK_K,
        INDEX,
    )
    matrix = out + group.to(tl.int64) * m * n
    tl.store(matrix + (row * n + column), total, (row < m) & (column < n))


@triton.jit
def _product(
    a: tl.tuple,
    b: tl.tuple,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    k: tl.tensor,
    steps: tl.tensor,
    PRECISION: tl.constexpr,
    COMPUTE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tensor:
    """A factor is (pointer, offsets of the tile's rows or columns, which of them exist).

    The strides are along K.
    """
    depth = tl.arange(0, BLOCK_K).to(INDEX)
    a_offsets = a[1] + depth[None, :] * a_stride
    b_offsets = b[1] + depth[:, None] * b_stride
    total = tl.zeros((a[1].shape[0], b[1].shape[1]), COMPUTE)
    for step in range(steps):
        first = tl.cast(step, INDEX) * BLOCK_K
        inside = depth < k - first
        a_tile = tl.load(a[0] + first * a_stride + a_offsets, a[2] & inside[None, :], 0)
        b_tile = tl.load(b[0] + first * b_stride + b_offsets, b[2] & inside[:, None], 0)
        total = tl.dot(a_tile, b_tile, total, input_precision=PRECISION, out_dtype=COMPUTE)
    return total


@triton.jit
def _bounds(ends: tl.tuple, group: tl.tensor, groups: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The start and end of one group or a block of them, and whether that end is bad.

    Group number `groups` is the rest of the dim, and later ones are empty.
    """
    place = ends[0] + group.to(tl.int64) * ends[1]
    start = tl.load(place - ends[1], (group > 0) & (group <= groups), 0).to(tl.int64)
    start = tl.maximum(start, 0)
    end = tl.load(place, group < groups, 0).to(tl.int64)
    failed = (group < groups) & ((end < start) | (end > size))
    return start, tl.where(group == groups, size.to(tl.int64), end), failed


@triton.jit
def _find_group(
    ends: tl.tuple,
    fault: tl.tuple,
    groups: tl.tensor,
    m: tl.tensor,
    row_tile: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """The group that has this row of tiles, the number of its first, and whether any end is bad."""
    group, first_tile, failed = tl.zeros((), tl.int32), tl.zeros((), tl.int32), False
    for first in range(0, groups + 1, SEARCHED_GROUPS):
        start, end, bad = _bounds(ends, first + tl.arange(0, SEARCHED_GROUPS), groups, m)
        if tl.max(bad.to(tl.int32)) != 0:
            report_fault(fault[0], fault[1], bad, end, m)
            failed = True
        elif group == first:
            tiles = tl.cdiv(end - start, BLOCK_M).to(tl.int32)
            reached = first_tile + tl.cumsum(tiles, 0)
            group += tl.sum((reached <= row_tile).to(tl.int32))
            first_tile = tl.max(tl.where(reached <= row_tile, reached, first_tile))
    return tl.where(failed, groups, group), tl.where(failed, 0, first_tile), failed
