"""Writes by index, made of `Take` and `Put`. Each gives a copy, or x itself if `in_place`."""

from math import prod
from typing import Any

from gputensor.core.dtypes import Kind, i64
from gputensor.core.errors import KindError, ShapeError
from gputensor.core.tensor import TensorImpl
from gputensor.ops import checks
from gputensor.ops.checks import R
from gputensor.ops.host import to_numpy
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import Axis, checked_dim, elements, put, put_in_place, take
from gputensor.ops.indexing.joining import cat
from gputensor.ops.indexing.writes import assign, write_is_recorded
from gputensor.ops.pointwise import arithmetic
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.elementwise import apply, cast, copy_for, detach, filled, upcast
from gputensor.ops.pointwise.expression import Expr, eq, pick, position
from gputensor.ops.precision import fitted
from gputensor.ops.reductions import argsort, cumsum

REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


def _corner(x: R, shape: tuple[int, ...]) -> R:
    for dim, size in enumerate(shape):
        if size != x.shape[dim]:
            x = views.narrow(x, dim, 0, size)
    return x


def _with_corner(op: str, x: R, corner: R, in_place: bool) -> R:
    if not in_place and prod(corner.shape) == prod(x.shape):
        return views.in_shape(corner, x.shape)
    out = x if in_place else copy_for(x, corner)
    if not x.shape:
        return assign(op, out, views.reshape(corner, ()))
    return assign(op, out, corner, out._layout._replace(shape=corner.shape))


def _write(
    axis: Axis, x: R, part: R, rows: TensorImpl, source: TensorImpl, add: bool, in_place: bool
) -> R:
    """`part` is the corner of x in which the rows count."""
    if add and x.dtype.kind is Kind.BOOL:
        raise KindError(
            f"{axis.op}: Bools do not add; convert them with cast_int(), or assign x[i] = v"
        )
    if in_place and not write_is_recorded(axis.op, x, (x, source)):
        put_in_place(axis, detach(part), rows, source, add)
        return x
    return _with_corner(axis.op, x, put(axis, part, rows, source, add), in_place)


def _source(op: str, x: TensorImpl, source: Any, shape: tuple[int, ...]) -> TensorImpl:
    """A tensor of x's dtype as it is, or a number repeated out to the shape."""
    if x.dtype.kind is Kind.BOOL and type(source) is int and source in (0, 1):
        source = bool(source)
    source = checks.as_operand(op, x, fitted(source, x))
    if isinstance(source, TensorImpl):
        return source
    return views.broadcast_as(filled(x, source, ()), shape)


def write_slices(
    op: str, x: R, indices: TensorImpl, source: Any, dim: int, add: bool, in_place: bool = False
) -> R:
    """Writes or adds where `index_select` would read."""
    checks.check_tensor(op, indices, Kind.INT, "indices")
    part, indices = views.with_dims(x), views.with_dims(indices)
    axis = Axis(op, checked_dim(op, part, indices, dim, 1))
    shape = axis.resized(part.shape, *indices.shape)
    source = _source(op, x, source, shape)
    if op.startswith("index_fill") and not source.shape:
        source = views.broadcast_as(source, shape)
    if (source := views.with_dims(source)).shape != shape:
        raise ShapeError(f"{op}: src must have shape {shape} for these indices, not {source.shape}")
    return _write(axis, x, part, indices, source, add, in_place)


def _scattered(
    op: str, x: R, indices: TensorImpl, source: Any, dim: int
) -> tuple[R, TensorImpl, TensorImpl]:
    """The corner of x that is written, the row-major numbers in it, and their values."""
    part, rows, shape = elements(op, x, indices, dim)
    source = views.with_dims(_source(op, x, source, shape))
    if 0 in shape:
        return part, rows, views.narrow(views.flatten(source), 0, 0, 0)
    if len(source.shape) != len(shape) or any(a < b for a, b in zip(source.shape, shape)):
        raise ShapeError(
            f"{op}: src must have shape {shape} for these indices, or a larger one of that rank, "
            f"not {source.shape}"
        )
    return part, rows, views.flatten(_corner(source, shape))


def scatter(
    op: str, x: R, indices: TensorImpl, source: Any, dim: int, add: bool, in_place: bool = False
) -> R:
    """Writes or adds where `gather` would read."""
    part, rows, values = _scattered(op, x, indices, source, dim)
    return _write(Axis(op, 0, len(part.shape)), x, part, rows, values, add, in_place)


def scatter_reduce(
    op: str,
    x: R,
    indices: TensorImpl,
    source: Any,
    dim: int,
    reduction: str,
    include_self: bool,
    in_place: bool = False,
) -> R:
    checks.check_choice(op, "reduce", reduction, REDUCTIONS)
    if x.dtype.kind is Kind.BOOL:
        raise KindError(f"{op}: needs numbers, not a mask; convert it with cast_int()")
    part, rows, values = _scattered(op, x, indices, source, dim)
    new: TensorImpl
    old, values, axis = upcast(views.flatten(part)), upcast(values), Axis(op, 0)
    counts = _added_up(axis, old, rows, filled(rows, 1))
    kept = apply(_is_kept, counts, int(include_self))
    if reduction in ("amax", "amin"):
        new = _extremes(axis, old, kept, rows, values, reduction == "amax")
    elif reduction == "prod":
        others = put(axis, filled(old, 1), *_running_products(axis, rows, values), False)
        new = apply(_times_kept, kept, old, others, working=old.dtype)
    else:
        new = put(axis, apply(pick, kept, old, 0, working=old.dtype), rows, values, True)
    if reduction == "mean":
        counts = apply(_count_with, counts, kept, working=i64)
        mean = _quotient if old.dtype._is_float else fn.int_floor_div
        new = apply(mean, new, counts, working=old.dtype if old.dtype._is_float else i64)
    return _with_corner(op, x, views.reshape(cast(new, x.dtype), part.shape), in_place)


def _added_up(axis: Axis, like: TensorImpl, rows: TensorImpl, values: R) -> R:
    return put(axis, filled(values, 0, like.shape), rows, values, True)


def _is_kept(count: Expr, include_self: Expr) -> Expr:
    return eq(count, 0) | (include_self > 0)


def _times_kept(kept: Expr, a: Expr, b: Expr) -> Expr:
    return pick(kept, a, 1) * b


def _count_with(count: Expr, one_more: Expr) -> Expr:
    return pick(one_more, count + 1, count)


def _quotient(total: Expr, count: Expr) -> Expr:
    return total / fn.maximum(count, 1)


def _running_products(
    axis: Axis, rows: TensorImpl, values: TensorImpl
) -> tuple[TensorImpl, TensorImpl]:
    """Sorted by row, so that the last of each row holds its product. It takes log₂ n passes."""
    order = argsort(rows, 0, False)
    rows, values = take(axis, rows, order), take(axis, values, order)
    count, reach = rows.shape[0], 1
    while reach < count:
        early, late = (views.narrow(rows, 0, start, count - reach) for start in (0, reach))
        a, b = (views.narrow(values, 0, start, count - reach) for start in (0, reach))
        joined = apply(_times_kept, apply(eq, early, late), a, b, working=values.dtype)
        values, reach = cat([views.narrow(values, 0, 0, reach), joined]), 2 * reach
    return rows, values


def _extremes(
    axis: Axis,
    old: TensorImpl,
    kept: TensorImpl,
    rows: TensorImpl,
    values: TensorImpl,
    greatest: bool,
) -> TensorImpl:
    # The last write wins, so the values go in sorted, with NaN last.
    fixed, is_float = detach(values), old.dtype._is_float
    negated = is_float and not greatest
    order = argsort(apply(_negative, fixed) if negated else fixed, 0, not (greatest or negated))
    best = put(axis, detach(old), take(axis, rows, order), take(axis, fixed, order), False)
    both = apply(fn.maximum if greatest else fn.minimum, best, detach(old))
    best = apply(pick, kept, both, best, working=old.dtype)
    if not is_float:
        return best
    # Ties share the gradient, through terms that add nothing to the value.
    own, tied = apply(_is_kept_tie, kept, old, best, working=old.dtype), take(axis, best, rows)
    tied = apply(eq, fixed, tied)
    shares = [
        apply(_share, mask, x, detach(x), working=old.dtype)
        for mask, x in ((own, old), (tied, values))
    ]
    counts = put(axis, cast(own, i64), rows, cast(tied, i64), True)
    total = put(axis, shares[0], rows, shares[1], True)
    return apply(_with_shares, best, total, counts, working=old.dtype)


def _negative(x: Expr) -> Expr:
    return -x


def _is_kept_tie(kept: Expr, x: Expr, best: Expr) -> Expr:
    return kept & eq(x, best)


def _share(tied: Expr, x: Expr, fixed: Expr) -> Expr:
    return pick(tied, x - pick(fn.isfinite(fixed), fixed, 0), 0)


def _with_shares(best: Expr, total: Expr, count: Expr) -> Expr:
    return best + _quotient(total, count)


def _source_row(mask: Expr, trues_so_far: Expr, size: Expr) -> Expr:
    # What is read for a false entry is dropped. Spread out, its gradient crowds no row.
    return pick(mask, trues_so_far - 1, fn.mod(position, size))


def masked_scatter(op: str, x: R, mask: TensorImpl, source: R) -> R:
    """It does not wait to count the mask: a source that is too short gives a bad index."""
    checks.check_tensor(op, mask, Kind.BOOL, "the mask")
    checks.check_same_dtype(op, x, source := fitted(source, x))
    shape = checks.broadcast_shapes(op, x.shape, mask.shape)
    flat, values = views.flatten(views.broadcast_as(mask, shape)), views.flatten(source)
    if values.shape[0]:
        rows = apply(_source_row, flat, cumsum(flat, 0), values.shape[0], working=i64)
    else:
        values, rows = cat([values, filled(values, 0, (1,))]), cast(flat, i64)
    taken = views.reshape(take(Axis(op, 0), values, rows), shape)
    out: R = arithmetic.pick(op, mask, taken, x)
    return out


def _end_of_run(times: Expr, end: Expr, total: Expr) -> Expr:
    return pick(times < 0, total + 1, end)  # out of range, so that it is reported


def repeat_each(x: R, times: TensorImpl, dim: int, total: int | None) -> R:
    """`repeat_interleave` with a count for each entry. Without their `total` it waits for it."""
    op = "repeat_interleave"
    checks.check_tensor(op, times, Kind.INT, "the counts")
    axis = Axis(op, checks.as_dim(op, x, dim))
    checks.check_broadcasts_to(op, times.shape, shape := (axis.size(x.shape),))
    times = views.broadcast_as(times, shape)
    if total is None:
        counts = to_numpy(op, times)
        checks.as_size(op, "a count", int(counts.min(initial=0)))
        total = int(counts.sum())
    total = checks.as_size(op, "output_size", total)
    ends = apply(_end_of_run, times, cumsum(times, 0), total, working=i64)
    ended = put(Axis(op, 0), filled(ends, 0, (total + 1,)), ends, filled(ends, 1), True)
    return take(axis, x, cumsum(views.narrow(ended, 0, 0, total), 0))
