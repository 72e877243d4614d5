"""Plans for gathering and scattering rows."""

from dataclasses import replace
from math import inf, prod
from typing import Any, NamedTuple

import triton.language as tl

from gputensor.backends.cuda.launch import VECTOR_BYTES, Operand
from gputensor.backends.cuda.plan import Plan, index_type, plans, reads, updates, writes
from gputensor.backends.cuda.planners.sort import plan_sort
from gputensor.backends.cuda.planners.tiling import merge_dims
from gputensor.core.dtypes import Kind, i8, i16, i32, i64
from gputensor.core.errors import bad_index
from gputensor.core.layout import Shape, ceil_div, coalesce, row_major
from gputensor.core.primitives import Gather, Scatter
from gputensor.triton_kernels.indexing import add_runs, find_places, gather_rows, put_rows

# Gather, and the description of rows that it shares with Scatter.

BLOCK = 1024
WARPS = 8

_SIGNED = {dtype.size_in_bytes: dtype for dtype in (i8, i16, i32, i64)}


class RowLayout(NamedTuple):
    """A table (*lead, *rest) and a batch (n, *rest) of its rows, counted in vectors.

    The rest dims become columns, numbered in the memory order of the tensor that is written.
    There, `inner` columns lie closer together than two rows do.
    """

    vector: int
    lead: tuple[int, Shape, Shape]  # the count of rows, their sizes and their strides
    batch_stride: int
    inner: int
    column_sizes: Shape
    table_strides: Shape
    batch_strides: Shape

    @property
    def columns(self) -> int:
        return prod(self.column_sizes)

    def scatter_arguments(self) -> dict[str, Any]:
        walk = self.batch_stride, self.columns, self.inner, self.column_sizes
        return {"layout": (*walk, self.batch_strides, self.table_strides), "VECTOR": self.vector}


def row_layout(table: Operand, lead_rank: int, batch: Operand, *, writes_table: bool) -> RowLayout:
    lead_sizes, (lead_strides,) = merge_dims(table.shape[:lead_rank], table.strides[:lead_rank])
    batch_stride = batch.strides[0] if batch.shape[0] > 1 else 0

    rest = batch.shape[1:], table.strides[lead_rank:], batch.strides[1:]
    written_rest = rest[1] if writes_table else rest[2]
    dims = sorted(range(len(written_rest)), key=lambda dim: -written_rest[dim])
    sizes, (table_strides, batch_strides) = coalesce(*(tuple(of[d] for d in dims) for of in rest))

    vector = VECTOR_BYTES // table.dtype.size_in_bytes
    steps = sizes[-1], batch_stride, *lead_strides, *table_strides[:-1], *batch_strides[:-1]
    dense = table_strides[-1] == batch_strides[-1] == 1
    if not (dense and table.aligned and batch.aligned) or any(step % vector for step in steps):
        vector = 1
    sizes = (*sizes[:-1], sizes[-1] // vector)

    def in_vectors(strides: Shape) -> Shape:
        return (*(stride // vector for stride in strides[:-1]), strides[-1])

    row_gap = (min(lead_strides) if writes_table else batch_stride) or inf
    gaps = table_strides if writes_table else batch_strides
    return RowLayout(
        vector,
        (prod(lead_sizes), lead_sizes, tuple(stride // vector for stride in lead_strides)),
        batch_stride // vector,
        prod(size for size, gap in zip(sizes, gaps) if gap < row_gap),
        sizes,
        in_vectors(table_strides),
        in_vectors(batch_strides),
    )


def as_signed(operand: Operand) -> Operand:
    """The same bits as signed ints, so that dtypes of one size share a compiled kernel."""
    return replace(operand, dtype=_SIGNED[operand.dtype.size_in_bytes])


@plans(Gather)
def plan_gather(plan: Plan, primitive: Gather, x: Operand, rows: Operand, out: Operand) -> None:
    layout = row_layout(x, primitive.lead_rank, out, writes_table=False)
    (count,), walk = rows.shape, (layout.columns, layout.inner, layout.column_sizes)
    record, site = plan.fault_site(bad_index, primitive.op)
    plan.launch(
        gather_rows,
        ceil_div(count * layout.columns, BLOCK),
        warps=WARPS,
        x=reads(as_signed(x)),
        rows=reads(rows),
        out=writes(as_signed(out)),
        record=record,
        site=site,
        count=count,
        rows_stride=rows.strides[0],
        out_stride=layout.batch_stride,
        lead=layout.lead,
        layout=(*walk, layout.table_strides, layout.batch_strides),
        BLOCK=BLOCK,
        VECTOR=layout.vector,
        INDEX=index_type(x, rows, out),
    )


# Scatter: check the rows, sort them if they may repeat, then write each from one owner.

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
        lead=layout.lead,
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
        ACCUMULATE=primitive.accumulate,
        BLOCK=BLOCK,
        **layout.scatter_arguments(),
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
        BLOCK=ADD_BLOCK,
        **layout.scatter_arguments(),
    )
    if chunks > 1:
        dense = row_major(layout.column_sizes).strides
        layout = layout._replace(batch_stride=layout.columns, batch_strides=dense)
        _plan_sums(plan, layout, partials, partial_places, None, target)
