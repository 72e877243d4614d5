"""A matrix product's operands, in the forms that its kernels take."""

from math import prod
from typing import NamedTuple

from gputensor.backends.cuda.launch import VECTOR_BYTES, Argument, Int, Operand, Pointer
from gputensor.backends.cuda.plan import Plan, reads, writes
from gputensor.backends.cuda.planners.elementwise import plan_copy
from gputensor.backends.cuda.planners.tiling import (
    hint_stride,
    merge_dims,
    spacing,
    tile_index_type,
    vector_length,
)
from gputensor.core.layout import Layout, Shape, ceil_div, rounded_up
from gputensor.triton_kernels import matmul as kernels

_LINE_BYTES = 128
_PADDING_ROWS, _PADDING_COLUMNS = 8, 256

# The TMA's coordinates are i32, and those of a last split run past the end.
_DESCRIBED_SIZE_LIMIT = 2**30
_DESCRIBED_STRIDE_LIMIT = 2**40  # bytes


def simplified(a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """The operands with the fewest batch dims, at least one, and stride 0 at dims of size 1."""
    m, k = a.shape[-2:]
    # Merging m with the batch dims folds into it those that b is broadcast over: one tall product
    # wastes fewer rows of its tiles than many short ones.
    sizes, (a_strides, b_strides) = merge_dims(a.shape[:-1], a.strides[:-1], (*b.strides[:-2], 0))
    if m > 1 or b_strides[-1] == 0:
        m, row_stride = sizes[-1], a_strides[-1]
        sizes, (a_strides, b_strides) = merge_dims(sizes[:-1], a_strides[:-1], b_strides[:-1])
    else:
        row_stride = 0
    return (
        viewed(a, (*sizes, m, k), (*a_strides, row_stride, a.strides[-1])),
        viewed(b, (*sizes, *b.shape[-2:]), (*b_strides, *b.strides[-2:])),
    )


def viewed(x: Operand, shape: Shape, strides: Shape) -> Operand:
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides))
    return x.viewed(Layout(shape, strides, x.layout.offset))


def transposed(x: Operand) -> Operand:
    shape, strides = ((*values[:-2], values[-1], values[-2]) for values in (x.shape, x.strides))
    return viewed(x, shape, strides)


def is_transposed(x: Operand) -> bool:
    """Whether memory runs down the columns."""
    return spacing(x.strides[-2]) < spacing(x.strides[-1])


class Hints(NamedTuple):
    """The elements in one load down a matrix's rows, and along its columns. One of them is 1."""

    rows: int
    columns: int


def hints(x: Operand) -> Hints:
    rows, columns = (
        vector_length(x.dtype, x.shape[dim], *x.strides) if x.strides[dim] == 1 else 1
        for dim in (-2, -1)
    )
    return Hints(rows, columns)


def loads_wide(x: Operand) -> bool:
    return x.aligned and max(hints(x)) > 1


def matrix_argument(x: Operand) -> Argument:
    length = max(hints(x))
    *batch_strides, row_stride, column_stride = x.strides
    batch = tuple(Int(stride, length) for stride in batch_strides)
    return reads(x), batch, hint_stride(row_stride, length), hint_stride(column_stride, length)


def overhang(x: Operand, block_rows: int, block_columns: int) -> int:
    return block_rows * x.strides[-2] + block_columns * x.strides[-1]


def is_describable(x: Operand) -> bool:
    """Whether the TMA can load it. Its rows must start on 16 bytes, but may end anywhere."""
    if len(x.shape) != 3 or not x.aligned or max(x.shape) >= _DESCRIBED_SIZE_LIMIT:
        return False
    x = transposed(x) if is_transposed(x) else x
    steps = [stride * x.dtype.size_in_bytes for stride in x.strides[:2]]
    whole = all(step % VECTOR_BYTES == 0 and step < _DESCRIBED_STRIDE_LIMIT for step in steps)
    return whole and x.strides[2] == 1 and x.strides[1] >= x.shape[2]


def stack_argument(pointer: Pointer) -> Argument:
    """For a describable operand. A descriptor has no stride 0, so what repeats is one matrix."""
    x = pointer.operand
    matrix_stride, leading = x.strides[0], max(x.strides[1:])
    count = x.shape[0] if matrix_stride else 1
    strides = (Int(stride, always_wide=True) for stride in (matrix_stride or leading, leading))
    return pointer, Int(count), *strides


def padded(plan: Plan, x: Operand) -> Operand:
    """A copy whose lines are lengthened with zeros, so that it can be loaded 16 bytes at a time."""
    if is_transposed(x):
        return transposed(padded(plan, transposed(x)))
    *batch, rows, columns = x.shape
    distinct = [size if stride else 1 for size, stride in zip(batch, x.strides)]
    line = _LINE_BYTES // x.dtype.size_in_bytes
    width = rounded_up(columns, line)
    copy = plan.scratch((*distinct, rows, width), x.dtype)
    sizes, (strides,) = merge_dims((*distinct, rows), x.strides[:-1])
    beyond = _PADDING_ROWS * max(width, *strides) + (_PADDING_COLUMNS + line) * x.strides[-1]
    plan.launch(
        kernels.pad_rows,
        ceil_div(prod(sizes), _PADDING_ROWS) * ceil_div(width, _PADDING_COLUMNS),
        x=(reads(x), strides, x.strides[-1]),
        out=writes(copy),
        row_sizes=sizes,
        rows=prod(sizes),
        columns=columns,
        width=Int(width, VECTOR_BYTES),
        ROWS=_PADDING_ROWS,
        COLUMNS=_PADDING_COLUMNS,
        INDEX=tile_index_type(beyond, x, copy),
    )
    repeated = viewed(copy, copy.shape, copy.strides).strides
    return viewed(copy, (*batch, rows, width), repeated)


def turned(plan: Plan, x: Operand) -> Operand:
    """A copy whose rows run along memory."""
    *batch, rows, columns = x.shape
    distinct = (*(size if stride else 1 for size, stride in zip(batch, x.strides)), rows, columns)
    copy = plan.scratch(distinct, x.dtype)
    plan_copy(plan, viewed(x, distinct, x.strides), copy)
    return viewed(copy, x.shape, viewed(copy, distinct, copy.strides).strides)
