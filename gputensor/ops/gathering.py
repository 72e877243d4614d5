"""The named ops that select and add by index along one dim."""

from collections.abc import Callable
from functools import cache
from math import prod

from gputensor.core.dtypes import Kind, i64
from gputensor.core.errors import KindError, ShapeError
from gputensor.core.graph import attach, tracked
from gputensor.core.record import Record, alias
from gputensor.ops import functions, views
from gputensor.ops.checks import Dims, R, as_dim, as_dims, check_same_dtype, check_tensor
from gputensor.ops.elementwise import apply, copy, copy_for, generate
from gputensor.ops.expression import Expr, position
from gputensor.ops.take_put import Axis, checked_row, put, take
from gputensor.ops.writes import assign


def _checked_dim(op: str, x: Record, indices: Record, dim: int, rank: int) -> int:
    if isinstance(indices, int):
        order = "indices, dim" if op in ("gather", "index_select") else "indices, src, dim"
        raise KindError(f"{op}: the dim comes last, as in {op}({order})")
    check_tensor(op, indices, Kind.INT, "indices")
    if len(indices.shape) != rank:
        raise ShapeError(
            f"{op}: for shape {x.shape} the indices must have rank {rank}, "
            f"not shape {indices.shape}"
        )
    return as_dim(op, x, dim)


def index_select(x: R, indices: Record, dim: int) -> R:
    return take(Axis("index_select", _checked_dim("index_select", x, indices, dim, 1)), x, indices)


def index_add(x: R, indices: Record, source: Record, dim: int) -> R:
    axis = Axis("index_add", _checked_dim("index_add", x, indices, dim, 1))
    _check_source(axis.op, x, source, axis.resized(x.shape, *indices.shape))
    return put(axis, x, indices, source, accumulate=True)


def _check_source(op: str, x: Record, source: Record, shape: tuple[int, ...]) -> None:
    check_same_dtype(op, x, source)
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


def _elements(op: str, x: R, indices: Record, dim: int) -> tuple[R, Record]:
    """The part of x that the indices cover, and the row-major number in it that each names."""
    dim = _checked_dim(op, x, indices, dim, len(x.shape))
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
    return x, views.flatten(rows)


def gather(x: R, indices: Record, dim: int, unique: bool = False) -> R:
    part, rows = _elements("gather", x, indices, dim)
    return views.reshape(take(Axis("gather", 0, len(x.shape), unique), part, rows), indices.shape)


def scatter_add(x: R, indices: Record, source: Record, dim: int) -> R:
    part, rows = _elements("scatter_add", x, indices, dim)
    _check_source("scatter_add", x, source, indices.shape)
    axis = Axis("scatter_add", 0, len(x.shape))
    added = put(axis, part, rows, views.flatten(source), accumulate=True)
    if part is x:
        return added
    out = copy_for(x, added)
    return assign("scatter_add", out, added, out._layout._replace(shape=part.shape))


def _reversed_position(last: Expr) -> Expr:
    return last - position


def flip(x: R, dim: Dims) -> R:
    dims = as_dims("flip", x, dim)
    out: R = alias(x) if dims else copy(alias(x))
    for d in dims:
        size = x.shape[d]
        rows = generate(_reversed_position, (size,), i64, x.device, size - 1, meta=x.is_meta)
        out = take(Axis("flip", d), out, rows)
    if tracked(x):
        attach("flip", out, (x,), lambda grad, _: (flip(grad, dims),))
    return out
