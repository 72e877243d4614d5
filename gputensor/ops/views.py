"""Ops that give another layout over the same storage."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

from gputensor.core import layout as layouts
from gputensor.core.errors import IndexRangeError, ShapeError
from gputensor.core.graph import Patch, Rule, link, tracked
from gputensor.core.layout import Layout, Shape, row_major
from gputensor.core.record import Record, new_record
from gputensor.core.rounding import ceil_div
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
    check_length,
)
from gputensor.ops.elementwise import copy


def view_as(op: str, x: R, layout: Layout, rule: Rule, setting: object) -> R:
    """A view of x, whose gradient is `rule(grad, needed, setting)`. The setting is no tensor."""
    view: R = new_record(x._storage, layout, x._dtype)
    view._base = x if x._base is None else x._base
    view._recorded_writes = x._recorded_writes
    if tracked(x):
        link(op, view, (x,), rule, (setting,))
    return view


def carve(op: str, x: R, choose: Callable[[Layout], Layout]) -> R:
    """The view that `choose` makes of any layout of x's shape. It takes no element twice."""
    region = choose(row_major(x._layout.shape)) if x._requires_grad else None
    return view_as(op, x, choose(x._layout), as_patch, region)


def as_patch(grad: Record, needed: Sequence[bool], region: Layout) -> tuple[Patch]:
    return (Patch(grad, region),)


def reshape(x: R, sizes: ShapeLike, op: str = "reshape", may_copy: bool = True) -> R:
    before = x._layout
    shape, layout = _reshaped(op, before, as_ints(op, "a size", sizes))
    if layout is None:
        if not may_copy:
            raise ShapeError(
                f"{op}: shape {before.shape} with strides {before.strides} cannot be seen as "
                f"{shape} without a copy; use reshape"
            )
        x, layout = copy(x), row_major(shape)
    return view_as(op, x, layout, _reshape_back, before.shape)


def in_shape(x: R, shape: Shape) -> R:
    """`reshape` that gives x itself, and adds no node, if it has that shape."""
    return x if x._layout.shape == shape else reshape(x, shape)


@lru_cache(maxsize=4096)
def _reshaped(op: str, layout: Layout, shape: Shape) -> tuple[Shape, Layout | None]:
    count, known = prod(layout.shape), prod([size for size in shape if size != -1])
    if shape.count(-1) == 1 and known > 0 and count % known == 0:
        shape = tuple([count // known if size == -1 else size for size in shape])
    if prod(shape) != count or min(shape, default=0) < 0:
        raise ShapeError(
            f"{op}: shape {layout.shape} has {count} elements, which do not fill shape {shape}; "
            "the sizes must multiply to that, and one of them may be -1"
        )
    return shape, layouts.reshape(layout, shape)


def _reshape_back(grad: Record, needed: Sequence[bool], shape: Shape) -> tuple[Record]:
    return (reshape(grad, shape),)


def permute(x: R, dims: Sequence[int], op: str = "permute") -> R:
    order = tuple([as_dim(op, x, dim) for dim in dims])
    if not len(order) == len(set(order)) == len(x._layout.shape):
        raise ShapeError(f"{op}: {tuple(dims)} must name each dim of shape {x.shape} once")
    layout, inverse = _permuted(x._layout, order)
    return view_as(op, x, layout, _permute_back, inverse)


def transpose(x: R, a: int = -2, b: int = -1) -> R:
    layout, order = _transposed(x._layout, as_dim("transpose", x, a), as_dim("transpose", x, b))
    return view_as("transpose", x, layout, _permute_back, order)


@lru_cache(maxsize=4096)
def _permuted(layout: Layout, order: Shape) -> tuple[Layout, Shape]:
    """With the order that undoes it."""
    return layouts.permute(layout, order), tuple(sorted(range(len(order)), key=order.__getitem__))


@lru_cache(maxsize=4096)
def _transposed(layout: Layout, a: int, b: int) -> tuple[Layout, Shape]:
    order = list(range(len(layout.shape)))
    order[a], order[b] = b, a
    return _permuted(layout, tuple(order))


def _permute_back(grad: Record, needed: Sequence[bool], order: Shape) -> tuple[Record]:
    layout, inverse = _permuted(grad._layout, order)
    return (view_as("permute", grad, layout, _permute_back, inverse),)


def broadcast_as(x: R, sizes: ShapeLike, op: str = "broadcast_as") -> R:
    shape = as_shape(op, sizes)
    check_broadcasts_to(op, x.shape, shape)
    return view_as(op, x, layouts.broadcast(x._layout, shape), _passed_on, None)


def _passed_on(grad: Record, needed: Sequence[bool], _: None) -> tuple[Record]:
    return (grad,)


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
        check_length(op, sizes)
        lengths = [as_count(op, "a size", size) for size in sizes]
        if sum(lengths) != total:
            raise ShapeError(f"{op}: sizes {lengths} do not add up to dim {dim} of shape {x.shape}")
    else:
        size = as_count(op, "the size", sizes, 1)
        check_length(op, starts := range(0, total or 1, size))
        lengths = [min(size, total - start) for start in starts]
    pieces, start = [], 0
    for length in lengths:
        pieces.append(slice_(op, x, dim, start, start + length))
        start += length
    return tuple(pieces)


def chunk(x: R, chunks: int, dim: int) -> tuple[R, ...]:
    total = x.shape[as_dim("chunk", x, dim)]
    return split(x, ceil_div(total, as_count("chunk", "chunks", chunks, 1)) or 1, dim, "chunk")


def slices(op: str, x: R, dim: int) -> tuple[R, ...]:
    """One view for each index of a dim, which stays at size 1."""
    return split(x, 1, dim, op) if x.shape[as_dim(op, x, dim)] else ()
