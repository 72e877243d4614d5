"""Indexing by tensors, all of which comes down to two ops: `Take` and `Put`.

A 1-D Int tensor picks from an axis: `rank` neighbouring dims from `dim` on, treated as one.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from math import prod
from typing import Any, NamedTuple

from gputensor.core import layout as layouts
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import Kind, i64
from gputensor.core.errors import IndexRangeError, KindError, ShapeError, bad_index
from gputensor.core.grad_mode import mode
from gputensor.core.graph import RowsGrad, record_vjp, tracked
from gputensor.core.layout import Shape, TensorSpec, check_limits, spec_of
from gputensor.core.primitives import Gather, Scatter
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops import checks
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, check_same_device
from gputensor.ops.indexing import views
from gputensor.ops.indexing.joining import positions
from gputensor.ops.indexing.writes import assign, begin_write
from gputensor.ops.op import InPlace, Op, Operands, ShapePreserving
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, copy, copy_for, filled, generate
from gputensor.ops.pointwise.expression import Expr, checked, eq, pick, position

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


def _in_front(x: TensorImpl, dim: int, count: int) -> TensorImpl:
    order = [*range(dim, dim + count), *range(dim), *range(dim + count, len(x.shape))]
    return alias(x, layouts.permute(x._layout, order))


class Take(Op):
    """The gradient of `padding_row`, if there is one, is zero."""

    axis: Axis
    padding_row: int | None = None

    @cached_property
    def name(self) -> str:
        return self.axis.op

    def infer(self, x: TensorImpl, rows: TensorImpl) -> TensorSpec:
        return spec_of(self.axis.resized(x.shape, *rows.shape), x.dtype)

    def primitive(self, x: TensorImpl, rows: TensorImpl) -> Gather | None:
        return None if 0 in x.shape else Gather(self.name, self.axis.rank)

    def operands(self, out: TensorImpl, x: TensorImpl, rows: TensorImpl) -> Operands:
        _, dim, rank, _ = self.axis
        return (_in_front(x, dim, rank), rows), (_in_front(out, dim, 1),), ()

    def forward(self, x: TensorImpl, rows: TensorImpl) -> TensorImpl:
        out = self.allocate(self.infer(x, rows), (x, rows))
        row_numbers(self.name, [rows], [self.axis.size(x.shape)])
        return filled(out, 0)

    def save(self, out: TensorImpl, x: TensorImpl, rows: TensorImpl) -> Sequence[Any]:
        return x.shape, rows

    def vjp(
        self, grad: TensorImpl, needed: Sequence[bool], shape: Shape, rows: TensorImpl
    ) -> tuple[Any]:
        axis = self.axis
        if self.padding_row is not None:
            table = put(axis, views.broadcast_as(filled(grad, 0, ()), shape), rows, grad, True)
            padding = layouts.narrow(table._layout, axis.dim, self.padding_row, 1)
            return (assign(self.name, table, 0, padding),)
        if mode.enabled or grad.is_meta or rows.is_meta:
            return (bind(Put(axis, True), filled(grad, 0, shape), rows, grad),)
        return (RowsGrad(grad, lambda whole: put_in_place(axis, whole, rows, grad, True)),)


class Put(InPlace):
    """Adds the rows of a source to x at `rows`, or writes them there.

    It is `recorded` only for an x that nothing else has seen yet.
    """

    axis: Axis
    accumulate: bool
    recorded: bool = True

    @cached_property
    def name(self) -> str:
        return self.axis.op

    def write(self, x: TensorImpl, rows: TensorImpl, source: TensorImpl) -> TensorImpl:
        (op, dim, rank, unique), recorded = self.axis, self.recorded and tracked(x, source)
        safe_rows, safe_source = begin_write(op, (x,), (rows, source))
        if 0 in x.shape:
            row_numbers(op, [rows], [self.axis.size(x.shape)])
        elif rows.shape[0]:
            inputs = safe_rows, _in_front(safe_source, dim, 1)
            dispatch(Scatter(op, rank, self.accumulate, unique), inputs, (_in_front(x, dim, rank),))
        if recorded:
            record_vjp(op, x, (x, rows, source), self.vjp, rows)
        return x

    def vjp(
        self, grad: TensorImpl, needed: Sequence[bool], rows: TensorImpl
    ) -> Sequence[TensorImpl | None]:
        axis, taken = self.axis, take(self.axis, grad, rows)
        if self.accumulate:
            return grad, None, taken
        old = put(axis, grad, rows, filled(taken, 0), accumulate=False) if needed[0] else None
        if not axis.unique:
            last = _is_last_write(axis, grad.shape, rows)
            trailing = (1,) * (len(taken.shape) - axis.dim - 1)
            taken = apply(pick, views.reshape(last, (*rows.shape, *trailing)), taken, 0)
        return old, None, taken


def take(axis: Axis, x: R, rows: TensorImpl, padding_row: int | None = None) -> R:
    out: R = bind(Take(axis, padding_row), x, rows)
    return out


def put(axis: Axis, x: R, rows: TensorImpl, source: TensorImpl, accumulate: bool) -> R:
    """A copy of x, with the rows of `source` added at `rows` or written there."""
    out: R = bind(Put(axis, accumulate), copy_for(x, rows, source), rows, source)
    return out


def put_in_place(
    axis: Axis, x: TensorImpl, rows: TensorImpl, source: TensorImpl, accumulate: bool
) -> None:
    """Unseen by the graph."""
    bind(Put(axis, accumulate, False), x, rows, source)


def _is_last_write(axis: Axis, shape: Shape, rows: TensorImpl) -> TensorImpl:
    flat, order = Axis(axis.op, 0), positions(rows.shape, rows)
    writers = bind(Put(flat, False), filled(order, 0, (axis.size(shape),)), rows, order)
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


def row_numbers(op: str, indices: Sequence[TensorImpl], sizes: Sequence[int]) -> TensorImpl:
    """The row-major numbers of coordinates, which broadcast. Each is checked against its size."""
    rows: TensorImpl | int = 0
    for index, size in zip(indices, sizes):
        check_same_device(op, indices[0], index)
        rows = apply(_next_dim(op), rows, index, size, working=i64)
    assert isinstance(rows, TensorImpl)
    return rows


def checked_dim(op: str, x: TensorImpl, indices: TensorImpl, dim: int, rank: int) -> int:
    checks.check_tensor(op, indices, Kind.INT, "indices")
    if len(indices.shape) != rank:
        raise ShapeError(
            f"{op}: for shape {x.shape} the indices must have rank {rank}, "
            f"not shape {indices.shape}"
        )
    return checks.as_dim(op, x, dim)


def index_select(x: R, indices: TensorImpl, dim: int) -> R:
    checks.check_tensor("index_select", indices, Kind.INT, "indices")
    whole, rows = views.with_dims(x), views.with_dims(indices)
    out = take(Axis("index_select", checked_dim("index_select", whole, rows, dim, 1)), whole, rows)
    return out if x.shape else views.reshape(out, ())


def index_add(x: R, indices: TensorImpl, source: TensorImpl, dim: int) -> R:
    axis = Axis("index_add", checked_dim("index_add", x, indices, dim, 1))
    _check_source(axis.op, x, source, axis.resized(x.shape, *indices.shape))
    return put(axis, x, indices, source, accumulate=True)


def _check_source(op: str, x: TensorImpl, source: TensorImpl, shape: tuple[int, ...]) -> None:
    checks.check_same_dtype(op, x, source)
    if x.dtype.kind is Kind.BOOL:
        raise KindError(f"{op}: Bools do not add; convert them with cast_int(), or assign x[i] = v")
    if source.shape != shape:
        raise ShapeError(f"{op}: src must have shape {shape} for these indices, not {source.shape}")


@cache
def _element_along_dim(op: str) -> Callable[..., Expr]:
    def formula(index: Expr, size: Expr, inner: Expr, per_outer: Expr) -> Expr:
        outer, within = functions.trunc_div(position, per_outer), functions.mod(position, inner)
        return checked_row(index, size, lambda i: (outer * size + i) * inner + within)

    formula.__name__ = op
    return formula


def elements(op: str, x: R, indices: TensorImpl, dim: int) -> tuple[R, TensorImpl, Shape]:
    """The part of x that the indices cover, the row-major number in it that each names, and
    their shape. Rank 0 counts as shape (1,).
    """
    checks.check_tensor(op, indices, Kind.INT, "indices")
    x, indices = views.with_dims(x), views.with_dims(indices)
    if 0 in indices.shape:
        checks.as_dim(op, x, dim)
        return x, views.flatten(indices), indices.shape
    dim = checked_dim(op, x, indices, dim, len(x.shape))
    for other, (size, wanted) in enumerate(zip(x.shape, indices.shape)):
        if other != dim and wanted > size:
            raise ShapeError(
                f"{op}: indices of shape {indices.shape} exceed shape {x.shape} in dim {other}"
            )
    for other, wanted in enumerate(indices.shape):
        if other != dim and wanted < x.shape[other]:
            x = views.narrow(x, other, 0, wanted)
    inner, per_outer = prod(indices.shape[dim + 1 :]), prod(indices.shape[dim:])
    rows = apply(_element_along_dim(op), indices, x.shape[dim], inner, per_outer, working=i64)
    return x, views.flatten(rows), indices.shape


def gather(x: R, indices: TensorImpl, dim: int, unique: bool = False) -> R:
    part, rows, _ = elements("gather", x, indices, dim)
    return views.reshape(
        take(Axis("gather", 0, len(part.shape), unique), part, rows), indices.shape
    )


def _reversed_position(last: Expr) -> Expr:
    return last - position


def flip(x: R, dim: checks.Dims) -> R:
    return bind(Flip(checks.as_dims("flip", x, dim)), x)


class Flip(ShapePreserving):
    name = "flip"
    dims: tuple[int, ...]

    def forward(self, x: TensorImpl) -> TensorImpl:
        for dim in self.dims:
            size = x.shape[dim]
            rows = generate(_reversed_position, (size,), i64, x.device, size - 1, meta=x.is_meta)
            x = take(Axis("flip", dim), x, rows)
        return x if self.dims else copy(x)

    def vjp(self, grad: TensorImpl, needed: Sequence[bool]) -> tuple[TensorImpl]:
        return (bind(self, grad),)


_OP = "embedding"
_ROWS = Axis(_OP, 0)


def embedding(ids: TensorImpl, weight: R, padding_idx: int | None) -> R:
    checks.check_tensor(_OP, ids, Kind.INT, "the input (the ids, which come before the weight)")
    checks.check_tensor(_OP, weight, Kind.FLOAT, "the weight")
    checks.check_same_device(_OP, weight, ids)
    if len(weight.shape) != 2:
        raise ShapeError(f"{_OP}: the weight must have shape (ids, width), not {weight.shape}")
    count, width = weight.shape
    padding_row = as_padding_row(_OP, padding_idx, count)
    check_limits(shape := (*ids.shape, width))
    rows = views.flatten(apply(_embedding, ids, count, working=i64))
    return views.reshape(take(_ROWS, weight, rows, padding_row), shape)


def as_padding_row(op: str, padding_idx: int | None, count: int) -> int | None:
    if padding_idx is None:
        return None
    if not -count <= (row := checks.as_int(op, "padding_idx", padding_idx)) < count:
        raise IndexRangeError(f"{op}: padding_idx {row} is out of range for {count} rows")
    return row % count


def _bad_id(op: str, index: int, count: int) -> IndexRangeError:
    return IndexRangeError(
        f"{op}: index {index} is out of range for a table of {count} rows; "
        "ids count from 0, and do not wrap"
    )


def _embedding(index: Expr, count: Expr) -> Expr:
    bad = (index < 0) | (index >= count)
    return checked(pick(bad, BAD_ROW, index), bad, _bad_id, index, count)
