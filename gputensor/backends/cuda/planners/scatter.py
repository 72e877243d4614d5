"""Scatter: check the rows, sort them if they may repeat, then write each from one owner."""

from math import prod

import triton.language as tl

from gputensor.backends.cuda.launch import Operand
from gputensor.backends.cuda.plan import Plan, index_type, plans, reads, updates, writes
from gputensor.backends.cuda.planners.gather import BLOCK, WARPS, RowLayout, as_signed, row_layout
from gputensor.backends.cuda.planners.sort import plan_sort
from gputensor.core.dtypes import Kind, i32, i64
from gputensor.core.errors import bad_index
from gputensor.core.layout import row_major
from gputensor.core.primitives import Scatter
from gputensor.core.rounding import ceil_div
from gputensor.triton_kernels.scatter import add_runs, find_places, put_rows

# A lane adds this many entries in turn and leaves two, so each launch has an eighth of the last's.
CHUNK_LENGTH = 16
ADD_BLOCK = 512


@plans(Scatter)
def plan_scatter(
    plan: Plan, primitive: Scatter, rows: Operand, source: Operand, target: Operand
) -> None:
    assert source.dtype is target.dtype, "rows are moved as bits, so the op must convert them"
    if not (primitive.accumulate and target.dtype.kind is Kind.FLOAT):
        source, target = as_signed(source), as_signed(target)
    layout = row_layout(target, primitive.lead_rank, source, writes_table=True)
    (count,) = rows.shape
    places = plan.scratch((count,), i32 if index_type(source, target) == tl.int32 else i64)
    record, site = plan.fault_site(bad_index, primitive.op)
    plan.launch(
        find_places,
        ceil_div(count, BLOCK),
        warps=WARPS,
        rows=reads(rows),
        places=writes(places),
        record=record,
        site=site,
        count=count,
        rows_stride=rows.strides[0],
        row_count=prod(layout.lead_sizes),
        lead_sizes=layout.lead_sizes,
        lead_strides=layout.lead_strides,
        BLOCK=BLOCK,
    )
    order = None
    if not primitive.unique:
        unsorted = places
        places, order = plan.scratch((count,), places.dtype), plan.scratch((count,), places.dtype)
        plan_sort(plan, unsorted, 0, order, keys=places)
        if primitive.accumulate:
            _plan_sums(plan, layout, source, places, order, target)
            return
    plan.launch(
        put_rows,
        ceil_div(count * layout.columns, BLOCK),
        warps=WARPS,
        source=reads(source),
        places=reads(places),
        order=order and reads(order),
        target=updates(target),
        record=reads(plan.fault_record),
        count=count,
        source_stride=layout.batch_stride,
        columns=layout.columns,
        inner=layout.inner,
        column_sizes=layout.column_sizes,
        source_strides=layout.batch_strides,
        target_strides=layout.table_strides,
        ACCUMULATE=primitive.accumulate,
        BLOCK=BLOCK,
        VECTOR=layout.vector,
    )


def _plan_sums(
    plan: Plan,
    layout: RowLayout,
    source: Operand,
    places: Operand,
    order: Operand | None,
    target: Operand,
) -> None:
    (count,) = places.shape
    chunks = ceil_div(count, CHUNK_LENGTH)
    # A lone chunk finishes every run, so it needs no room for partial sums.
    partial_shape = (2 * chunks, layout.columns if chunks > 1 else 1, layout.vector)
    partials = plan.scratch(partial_shape, target.dtype._compute)
    partial_places = plan.scratch((2 * chunks,), places.dtype)
    plan.launch(
        add_runs,
        ceil_div(chunks * layout.columns, ADD_BLOCK),
        warps=WARPS,
        source=reads(source),
        places=reads(places),
        order=order and reads(order),
        target=updates(target),
        partials=writes(partials),
        partial_places=writes(partial_places),
        record=reads(plan.fault_record),
        count=count,
        chunk_length=min(count, CHUNK_LENGTH),
        source_stride=layout.batch_stride,
        columns=layout.columns,
        inner=layout.inner,
        column_sizes=layout.column_sizes,
        source_strides=layout.batch_strides,
        target_strides=layout.table_strides,
        BLOCK=ADD_BLOCK,
        VECTOR=layout.vector,
    )
    if chunks > 1:
        dense = row_major(layout.column_sizes).strides
        layout = layout._replace(batch_stride=layout.columns, batch_strides=dense)
        _plan_sums(plan, layout, partials, partial_places, None, target)
