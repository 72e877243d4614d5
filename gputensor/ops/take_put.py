"""Taking and putting rows: the two ops that all indexing by tensors comes down to.

A 1-D Int tensor picks from an axis: `rank` neighbouring dims from `dim` on, treated as one.
"""

from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from gputensor.core import layout as layouts
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import i64
from gputensor.core.errors import bad_index
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import Shape
from gputensor.core.primitives import Gather, Scatter
from gputensor.core.record import Record, alias
from gputensor.ops import views
from gputensor.ops.checks import R, check_same_device, result_of
from gputensor.ops.elementwise import apply, copy_for, filled
from gputensor.ops.expression import Expr, checked, eq, pick
from gputensor.ops.patterns import positions
from gputensor.ops.writes import begin_write

# Stands for a row whose index has been reported as bad. It is out of range of every tensor.
BAD_ROW = -(2**62)


class Axis(NamedTuple):
    """Where an op indexes. `unique` promises that no row is named twice."""

    op: str
    dim: int
    rank: int = 1
    unique: bool = False

    def size(self, shape: Shape) -> int:
        return prod(shape[self.dim : self.dim + self.rank])

    def resized(self, shape: Shape, *sizes: int) -> Shape:
        return (*shape[: self.dim], *sizes, *shape[self.dim + self.rank :])


def _in_front(x: Record, dim: int, count: int) -> Record:
    order = [*range(dim, dim + count), *range(dim), *range(dim + count, len(x.shape))]
    moved: Record = alias(x, layouts.permute(x._layout, order))
    return moved


def take(axis: Axis, x: R, rows: Record) -> R:
    shape = x.shape
    out: R = result_of(axis.op, axis.resized(shape, *rows.shape), x.dtype, x, rows)
    if 0 in shape:
        row_numbers(axis.op, [rows], [axis.size(shape)])
        out = filled(out, 0)
    else:
        inputs = (_in_front(x, axis.dim, axis.rank), rows)
        dispatch(Gather(axis.op, axis.rank), inputs, (_in_front(out, axis.dim, 1),))
    if tracked(x):

        def rule(grad: Record, needed: Sequence[bool], rows: Record) -> tuple[Record]:
            return (_put_into(axis, filled(grad, 0, shape), rows, grad, accumulate=True),)

        attach(axis.op, out, (x,), rule, rows)
    return out


def put(axis: Axis, x: R, rows: Record, source: Record, accumulate: bool) -> R:
    """A copy of x, with the rows of `source` added at `rows` or written there."""
    return _put_into(axis, copy_for(x, rows, source), rows, source, accumulate)


def put_in_place(axis: Axis, x: Record, rows: Record, source: Record, accumulate: bool) -> None:
    """Unseen by the graph."""
    rows, source = begin_write(axis.op, (x,), (rows, source))
    if 0 in x.shape:
        row_numbers(axis.op, [rows], [axis.size(x.shape)])
    elif rows.shape[0]:
        primitive = Scatter(axis.op, axis.rank, accumulate, axis.unique)
        inputs = (rows, _in_front(source, axis.dim, 1))
        dispatch(primitive, inputs, (_in_front(x, axis.dim, axis.rank),))


def _put_into(axis: Axis, fresh: R, rows: Record, source: Record, accumulate: bool) -> R:
    """Scatter into a tensor that nothing else has seen yet."""
    recorded = tracked(fresh, source)
    put_in_place(axis, fresh, rows, source, accumulate)

    def rule(grad: Record, needed: Sequence[bool], rows: Record) -> tuple[Record | None, ...]:
        taken = take(axis, grad, rows)
        if accumulate:
            return grad, taken
        old = put(axis, grad, rows, filled(taken, 0), accumulate=False) if needed[0] else None
        if not axis.unique:
            last = _is_last_write(axis, grad.shape, rows)
            trailing = (1,) * (len(taken.shape) - axis.dim - 1)
            taken = apply(pick, views.reshape(last, (*rows.shape, *trailing)), taken, 0)
        return old, taken

    if recorded:
        attach(axis.op, fresh, (fresh, source), rule, rows)
    return fresh


def _is_last_write(axis: Axis, shape: Shape, rows: Record) -> Record:
    flat, order = Axis(axis.op, 0), positions(rows.shape, rows)
    writers = _put_into(flat, filled(order, 0, (axis.size(shape),)), rows, order, accumulate=False)
    return apply(eq, take(flat, writers, rows), order)


def checked_row(index: Expr, size: Expr, row_of: Callable[[Expr], Expr]) -> Expr:
    """`row_of` the index counted from the front; or BAD_ROW and a fault, if it is out of range."""
    bad = (index < -size) | (index >= size)
    row = row_of(pick(index < 0, index + size, index))
    return checked(pick(bad, BAD_ROW, row), bad, bad_index, index, size)


@cache
def _next_dim(op: str) -> Callable[..., Expr]:
    def formula(rows: Expr, index: Expr, size: Expr) -> Expr:
        return checked_row(index, size, lambda i: pick(eq(rows, BAD_ROW), BAD_ROW, rows * size + i))

    formula.__name__ = op
    return formula


def row_numbers(op: str, indices: Sequence[Record], sizes: Sequence[int]) -> Record:
    """The row-major numbers of coordinates, which broadcast. Each is checked against its size."""
    rows: Record | int = 0
    for index, size in zip(indices, sizes):
        check_same_device(op, indices[0], index)
        rows = apply(_next_dim(op), rows, index, size, working=i64)
    assert isinstance(rows, Record)
    return rows
