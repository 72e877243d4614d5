"""Copying chosen rows out of a tensor.

A lane moves one vector of VECTOR elements, and sizes and strides count vectors. Lanes follow the
output's order in memory, so stores are coalesced whether rows are wide, single or transposed.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import report_fault, strided_offset


@triton.jit
def locate(
    count: tl.tensor, columns: tl.tensor, inner: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr
) -> tl.tuple:
    """Each lane's entry and column, and whether it has any. Spare lanes repeat the last one.

    Lanes run through `inner` columns, then the `count` entries, then the next `inner` columns.
    """
    lane = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    last = count.to(INDEX) * columns - 1
    position = tl.minimum(lane, last)
    outer = position // inner
    return outer % count, outer // count * inner + position % inner, lane <= last


@triton.jit
def vectors(base: tl.tensor, offset: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """The (lanes, VECTOR) addresses of one vector for each lane."""
    return (base + offset * VECTOR)[:, None] + tl.arange(0, VECTOR)[None, :]


@triton.jit
def wrap_row(row: tl.tensor, row_count: tl.tensor, INDEX: tl.constexpr) -> tl.tuple:
    """The row counted from the start, or 0 if it is out of range, and whether it is in range."""
    row = row.to(tl.int64)  # the one type that holds every Int dtype's values
    row = tl.where(row < 0, row + row_count, row)
    valid = (row >= 0) & (row < row_count)
    return tl.where(valid, row, 0).to(INDEX), valid


@triton.jit
def gather_rows(
    x: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    record: tl.tensor,
    site: tl.tensor,
    count: tl.tensor,
    rows_stride: tl.tensor,
    out_stride: tl.tensor,
    row_count: tl.tensor,
    lead_sizes: tl.tuple,
    lead_strides: tl.tuple,
    columns: tl.tensor,
    inner: tl.tensor,
    column_sizes: tl.tuple,
    x_strides: tl.tuple,
    out_strides: tl.tuple,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    # Each byte of the output is read once and written once: 50 MB for 16384 bf16 rows of 768.
    # The 96 lanes of such a row load the same index, which the cache serves.
    entry, column, live = locate(count, columns, inner, BLOCK, INDEX)
    given = tl.load(rows + entry * rows_stride)
    row, valid = wrap_row(given, row_count, INDEX)
    read = strided_offset(row, lead_sizes, lead_strides)
    read += strided_offset(column, column_sizes, x_strides)
    values = tl.load(vectors(x, read, VECTOR), (live & valid)[:, None], other=0)
    write = entry * out_stride + strided_offset(column, column_sizes, out_strides)
    tl.store(vectors(out, write, VECTOR), values, live[:, None])
    report_fault(record, site, ~valid, given, row_count)
