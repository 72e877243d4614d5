"""Ops that give another layout over the same storage."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from gputensor.core import layout as layouts
from gputensor.core.errors import IndexRangeError, ShapeError
from gputensor.core.graph import Patch, attach, tracked
from gputensor.core.layout import Layout, Shape, row_major
from gputensor.core.record import new_record
from gputensor.ops.checks import (
    R,
    ShapeLike,
    as_count,
    as_dim,
    as_dims,
    as_int,
    as_ints,
    as_shape,
    check_broadcasts_to,
)
from gputensor.ops.elementwise import copy


def _view(x: R, layout: Layout) -> R:
    view: R = new_record(x._storage, layout, x._dtype)
    view._base = x if x._base is None else x._base
    view._recorded_writes = x._recorded_writes
    return view


def carve(op: str, x: R, choose: Callable[[Layout], Layout]) -> R:
    """The view that `choose` makes of any layout of x's shape. It takes no element twice."""
    out = _view(x, choose(x._layout))
    if tracked(x):
        region = choose(row_major(x.shape))
        attach(op, out, (x,), lambda grad, _: (Patch(grad, region),))
    return out


def _resolved(op: str, x: R, sizes: ShapeLike) -> Shape:
    shape, count = as_ints(op, "a size", sizes), prod(x._layout.shape)
    known = prod([size for size in shape if size != -1])
    if shape.count(-1) == 1 and known > 0 and count % known == 0:
        shape = tuple([count // known if size == -1 else size for size in shape])
    if prod(shape) != count or min(shape, default=0) < 0:
        raise ShapeError(
            f"{op}: shape {x.shape} has {count} elements, which do not fill shape {shape}; "
            "the sizes must multiply to that, and one of them may be -1"
        )
    return shape


def reshape(x: R, sizes: ShapeLike, op: str = "reshape", may_copy: bool = True) -> R:
    shape, before = _resolved(op, x, sizes), x._layout.shape
    layout = layouts.reshape(x._layout, shape)
    if layout is None:
        if not may_copy:
            raise ShapeError(
                f"{op}: shape {before} with strides {x._layout.strides} cannot be seen as "
                f"{shape} without a copy; use reshape"
            )
        x, layout = copy(x), row_major(shape)
    out = _view(x, layout)
    if tracked(x):
        attach(op, out, (x,), lambda grad, _: (reshape(grad, before),))
    return out


def permute(x: R, dims: Sequence[int], op: str = "permute") -> R:
    order = [as_dim(op, x, dim) for dim in dims]
    if sorted(order) != list(range(len(x.shape))):
        raise ShapeError(f"{op}: {tuple(dims)} must name each dim of shape {x.shape} once")
    out = _view(x, layouts.permute(x._layout, order))
    if tracked(x):
        inverse = sorted(range(len(order)), key=order.__getitem__)
        attach(op, out, (x,), lambda grad, _: (permute(grad, inverse),))
    return out


def transpose(x: R, a: int = -2, b: int = -1) -> R:
    a, b = as_dim("transpose", x, a), as_dim("transpose", x, b)
    order = list(range(len(x.shape)))
    order[a], order[b] = b, a
    return permute(x, order, "transpose")


def broadcast_as(x: R, sizes: ShapeLike, op: str = "broadcast_as") -> R:
    shape = as_shape(op, sizes)
    check_broadcasts_to(op, x.shape, shape)
    out = _view(x, layouts.broadcast(x._layout, shape))
    if tracked(x):
        attach(op, out, (x,), lambda grad, _: (grad,))
    return out


def expand(x: R, sizes: ShapeLike) -> R:
    shape = list(as_ints("expand", "a size", sizes))
    for back in range(-min(len(shape), len(x.shape)), 0):
        if shape[back] == -1:
            shape[back] = x.shape[back]
    return broadcast_as(x, shape, "expand")


def slice_(op: str, x: R, dim: int, start: int, end: int, step: int = 1) -> R:
    dim, step = as_dim(op, x, dim), as_count(op, "step", step, 1)
    size = x.shape[dim]
    given = as_int(op, "start", start), as_int(op, "end", end)
    first, stop = (bound + size if bound < 0 else bound for bound in given)
    if not 0 <= first <= stop <= size:
        raise IndexRangeError(
            f"{op}: {start} to {end} is not a range within dim {dim} of shape {x.shape}"
        )
    length = len(range(first, stop, step))
    return carve(op, x, lambda layout: layouts.narrow(layout, dim, first, length, step))


def narrow(x: R, dim: int, start: int, length: int) -> R:
    start, size = as_int("narrow", "start", start), x.shape[as_dim("narrow", x, dim)]
    start += size if -size <= start < 0 else 0
    return slice_("narrow", x, dim, start, start + as_count("narrow", "length", length))


def squeeze(x: R, dims: Any = None) -> R:
    ones = [dim for dim, size in enumerate(x.shape) if size == 1]
    dropped = ones if dims is None else as_dims("squeeze", x, dims)
    if not set(dropped) <= set(ones):
        raise ShapeError(f"squeeze: dim {dims} of shape {x.shape} does not have size 1")
    return reshape(x, [size for dim, size in enumerate(x.shape) if dim not in dropped], "squeeze")


def unsqueeze(x: R, dim: int, op: str = "unsqueeze") -> R:
    dim = as_dim(op, x, dim, len(x.shape) + 1)
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]), op)


def flatten(x: R, start_dim: int = 0, end_dim: int = -1) -> R:
    shape = x.shape or (1,)
    first, last = (as_dim("flatten", x, dim, len(shape)) for dim in (start_dim, end_dim))
    if first > last:
        raise ShapeError(f"flatten: dim {start_dim} comes after dim {end_dim} in shape {x.shape}")
    merged = prod(shape[first : last + 1])
    return reshape(x, (*shape[:first], merged, *shape[last + 1 :]), "flatten")


def split(x: R, sizes: int | Sequence[int], dim: int, op: str = "split") -> tuple[R, ...]:
    total = x.shape[as_dim(op, x, dim)]
    if isinstance(sizes, Sequence):
        lengths = [as_count(op, "a size", size) for size in sizes]
        if sum(lengths) != total:
            raise ShapeError(f"{op}: sizes {lengths} do not add up to dim {dim} of shape {x.shape}")
    else:
        size = as_count(op, "the size", sizes, 1)
        lengths = [min(size, total - start) for start in range(0, total or 1, size)]
    pieces, start = [], 0
    for length in lengths:
        pieces.append(slice_(op, x, dim, start, start + length))
        start += length
    return tuple(pieces)


def chunk(x: R, chunks: int, dim: int) -> tuple[R, ...]:
    total = x.shape[as_dim("chunk", x, dim)]
    return split(x, -(-total // as_count("chunk", "chunks", chunks, 1)) or 1, dim, "chunk")


def slices(op: str, x: R, dim: int) -> tuple[R, ...]:
    """One view for each index of a dim, which stays at size 1."""
    return split(x, [1] * x.shape[as_dim(op, x, dim)], dim, op)
