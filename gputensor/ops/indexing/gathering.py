"""The named ops that select and add by index along one dim, and the lookup of embeddings."""

from collections.abc import Callable, Sequence
from functools import cache
from math import prod

from gputensor.core.dtypes import Kind, i64
from gputensor.core.errors import IndexRangeError, KindError, ShapeError
from gputensor.core.layout import TensorSpec, check_limits, spec_of
from gputensor.core.tensor import TensorImpl
from gputensor.ops import checks
from gputensor.ops.bind import bind
from gputensor.ops.checks import R
from gputensor.ops.indexing import views
from gputensor.ops.indexing.take_put import BAD_ROW, Axis, checked_row, put, take
from gputensor.ops.indexing.writes import assign
from gputensor.ops.op import Op
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, copy, copy_for, generate
from gputensor.ops.pointwise.expression import Expr, checked, pick, position


def _checked_dim(op: str, x: TensorImpl, indices: TensorImpl, dim: int, rank: int) -> int:
    if isinstance(indices, int):
        order = "indices, dim" if op in ("gather", "index_select") else "indices, src, dim"
        raise KindError(f"{op}: the dim comes last, as in {op}({order})")
    checks.check_tensor(op, indices, Kind.INT, "indices")
    if len(indices.shape) != rank:
        raise ShapeError(
            f"{op}: for shape {x.shape} the indices must have rank {rank}, "
            f"not shape {indices.shape}"
        )
    return checks.as_dim(op, x, dim)


def index_select(x: R, indices: TensorImpl, dim: int) -> R:
    return take(Axis("index_select", _checked_dim("index_select", x, indices, dim, 1)), x, indices)


def index_add(x: R, indices: TensorImpl, source: TensorImpl, dim: int) -> R:
    axis = Axis("index_add", _checked_dim("index_add", x, indices, dim, 1))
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


def _elements(op: str, x: R, indices: TensorImpl, dim: int) -> tuple[R, TensorImpl]:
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


def gather(x: R, indices: TensorImpl, dim: int, unique: bool = False) -> R:
    part, rows = _elements("gather", x, indices, dim)
    return views.reshape(take(Axis("gather", 0, len(x.shape), unique), part, rows), indices.shape)


def scatter_add(x: R, indices: TensorImpl, source: TensorImpl, dim: int) -> R:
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


def flip(x: R, dim: checks.Dims) -> R:
    out: R = bind(Flip(checks.as_dims("flip", x, dim)), x)
    return out


class Flip(Op):
    name = "flip"
    dims: tuple[int, ...]

    def infer(self, x: TensorImpl) -> TensorSpec:
        return spec_of(x.shape, x.dtype)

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
    if (
        padding_idx is not None
        and not -count <= checks.as_int(_OP, "padding_idx", padding_idx) < count
    ):
        raise IndexRangeError(f"{_OP}: padding_idx {padding_idx} is out of range for {count} rows")
    check_limits(shape := (*ids.shape, width))
    rows = views.flatten(apply(_embedding, ids, count, working=i64))
    padding_row = None if padding_idx is None else int(padding_idx) % count
    return views.reshape(take(_ROWS, weight, rows, padding_row), shape)


def _bad_id(op: str, index: int, count: int) -> IndexRangeError:
    return IndexRangeError(
        f"{op}: index {index} is out of range for a table of {count} rows; "
        "ids count from 0, and do not wrap"
    )


def _embedding(index: Expr, count: Expr) -> Expr:
    bad = (index < 0) | (index >= count)
    return checked(pick(bad, BAD_ROW, index), bad, _bad_id, index, count)
