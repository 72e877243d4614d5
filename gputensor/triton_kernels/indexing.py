"""Copying chosen rows out of a tensor, and into one.

A lane moves one vector of VECTOR elements, and sizes and strides count vectors. Lanes follow the
output's order in memory, so stores are coalesced whether rows are wide, single or transposed.
`lead` is (how many rows the table has, their sizes, their strides).
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import report_fault, strided_offset, widen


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
    lead: tl.tuple,
    layout: tl.tuple,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    # Each byte of the output is read once and written once: 50 MB for 16384 bf16 rows of 768.
    # The 96 lanes of such a row load the same index, which the cache serves.
    columns, inner, column_sizes, x_strides, out_strides = layout
    entry, column, live = locate(count, columns, inner, BLOCK, INDEX)
    given = tl.load(rows + entry * rows_stride)
    row, valid = wrap_row(given, lead[0], INDEX)
    read = strided_offset(row, lead[1], lead[2])
    read += strided_offset(column, column_sizes, x_strides)
    values = tl.load(vectors(x, read, VECTOR), (live & valid)[:, None], other=0)
    write = entry * out_stride + strided_offset(column, column_sizes, out_strides)
    tl.store(vectors(out, write, VECTOR), values, live[:, None])
    report_fault(record, site, ~valid, given, lead[0])


# Writing or adding rows into a tensor, with one owner for each row and no atomics.
#
# An entry's `place` is the offset of its row in the target. Sorting by place, stably, brings
# repeats together in a run; `order` then names each entry's row of the source. Nothing is written
# while the fault record is set.

NOWHERE = tl.constexpr(-1)


@triton.jit
def find_places(
    rows: tl.tensor,
    places: tl.tensor,
    record: tl.tensor,
    site: tl.tensor,
    count: tl.tensor,
    rows_stride: tl.tensor,
    lead: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    given = tl.load(rows + entry * rows_stride, entry < count, other=0)
    row, valid = wrap_row(given, lead[0], places.dtype.element_ty)
    tl.store(places + entry, strided_offset(row, lead[1], lead[2]), entry < count)
    report_fault(record, site, ~valid & (entry < count), given, lead[0])


@triton.jit
def put_rows(
    source: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    target: tl.tensor,
    record: tl.tensor,
    count: tl.tensor,
    layout: tl.tuple,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Store or add the last entry of each run. Without `order`, no place is repeated."""
    # Only the rows that win are read and written; adding reads the target's rows as well.
    source_stride, columns, inner, column_sizes, source_strides, target_strides = layout
    if tl.load(record) == 0:
        entry, column, live = locate(count, columns, inner, BLOCK, places.dtype.element_ty)
        place = tl.load(places + entry)
        if order is not None:
            live &= place != tl.load(places + entry + 1, entry + 1 < count, other=NOWHERE)
            entry = tl.load(order + entry)
        read = entry * source_stride + strided_offset(column, column_sizes, source_strides)
        values = tl.load(vectors(source, read, VECTOR), live[:, None], other=0)
        row = vectors(target, place + strided_offset(column, column_sizes, target_strides), VECTOR)
        if ACCUMULATE:
            present = tl.load(row, live[:, None], other=0)
            values = tl.add(widen(present), widen(values), sanitize_overflow=False)
        tl.store(row, values, live[:, None])


@triton.jit
def add_runs(
    source: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    target: tl.tensor,
    partials: tl.tensor,
    partial_places: tl.tensor,
    record: tl.tensor,
    count: tl.tensor,
    chunk_length: tl.tensor,
    layout: tl.tuple,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Each lane sums the runs in one chunk of entries, so a long run is shared among many lanes.

    A run that lies within the chunk is stored. A chunk also makes two partial sums: of the run that
    came from the chunk before and ends here, and of the run that goes on. Those are the entries of
    the next launch, which has no `order`. The target's own value joins in the first launch only.
    """
    # The source is read once, and each row of the target that it names is read and written once.
    # Partial sums move only where a run crosses chunks: at worst 2 rows for each chunk.
    source_stride, columns, inner, column_sizes, source_strides, target_strides = layout
    if tl.load(record) == 0:
        chunks = (count - 1) // chunk_length + 1
        chunk, column, live = locate(chunks, columns, inner, BLOCK, places.dtype.element_ty)
        source_column = strided_offset(column, column_sizes, source_strides)
        target_column = strided_offset(column, column_sizes, target_strides)
        entry = chunk * chunk_length
        end = tl.where(live, count, 0)
        inherited = tl.load(places + entry - 1, live & (entry > 0), other=NOWHERE)
        place = tl.load(places + entry, live, other=NOWHERE)
        head_place = tl.where(place == inherited, place, NOWHERE)
        previous = inherited
        source_row = entry if order is None else tl.load(order + entry)
        # Minus zero is what adds nothing to every float.
        nothing = tl.zeros((BLOCK, VECTOR), partials.dtype.element_ty) * -1
        head, total = nothing, nothing
        for _ in range(chunk_length):
            # Indices are loaded a step ahead, so that a step waits for memory once.
            entry += 1
            following = tl.load(places + entry, entry < end, other=NOWHERE)
            read = vectors(source, source_row * source_stride + source_column, VECTOR)
            row = vectors(target, place + target_column, VECTOR)
            real = place != NOWHERE
            values = widen(tl.load(read, real[:, None], other=0))
            if order is None:
                source_row = entry
            else:
                source_row = tl.load(order + entry, entry < end, other=0)
                starts = (real & (place != previous))[:, None]
                total = tl.where(starts, widen(tl.load(row, starts, other=0)), total)
            total = tl.add(total, values, sanitize_overflow=False)
            ends, owned = place != following, place != inherited
            tl.store(row, total, (ends & owned & real)[:, None])
            head = tl.where((ends & ~owned)[:, None], total, head)
            total = tl.where(ends[:, None], nothing, total)
            previous, place = place, following
        tail_place = tl.where(place == previous, place, NOWHERE)
        write = 2 * chunk * columns + column
        tl.store(vectors(partials, write, VECTOR), head, (head_place != NOWHERE)[:, None])
        tl.store(
            vectors(partials, write + columns, VECTOR), total, (tail_place != NOWHERE)[:, None]
        )
        tl.store(partial_places + 2 * chunk, head_place, live & (column == 0))
        tl.store(partial_places + 2 * chunk + 1, tail_place, live & (column == 0))
