"""Ops that give another layout over the same storage."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

from gputensor.core import layout as layouts
from gputensor.core.errors import IndexRangeError, ShapeError
from gputensor.core.graph import SliceGrad
from gputensor.core.layout import Layout, Shape, ceil_div, is_contiguous, row_major
from gputensor.core.tensor import TensorImpl
from gputensor.ops import checks
from gputensor.ops.bind import bind
from gputensor.ops.checks import R
from gputensor.ops.op import View
from gputensor.ops.pointwise.elementwise import copy


class Slice(View):
    """A view that takes no element twice. `region` is the same view of a row-major input."""

    name: str
    view: Layout
    region: Layout

    def layout(self, x: TensorImpl) -> Layout:
        return self.view

    def vjp(self, grad: TensorImpl, needed: Sequence[bool]) -> tuple[SliceGrad]:
        return (SliceGrad(grad, self.region),)


class Reshape(View):
    name: str
    shape: Shape

    def layout(self, x: TensorImpl) -> Layout:
        shape, layout = _reshaped(self.name, x._layout, self.shape)
        if layout is None:
            raise ShapeError(
                f"{self.name}: shape {x.shape} with strides {x._layout.strides} cannot be seen as "
                f"{shape} without a copy; use reshape"
            )
        return layout

    def save(self, out: TensorImpl, x: TensorImpl) -> tuple[Shape]:
        return (x.shape,)

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], shape: Shape) -> tuple[TensorImpl]:
        return (reshape(grad, shape),)


class Permute(View):
    name: str
    order: tuple[int, ...]

    def layout(self, x: TensorImpl) -> Layout:
        if sorted(self.order) != list(range(len(x.shape))):
            raise ShapeError(
                f"{self.name}: {self.order} must name each dim of shape {x.shape} once"
            )
        return layouts.permute(x._layout, self.order)

    def vjp(self, grad: TensorImpl, needed: Sequence[bool]) -> tuple[TensorImpl]:
        inverse = tuple(map(self.order.index, range(len(self.order))))
        return (bind(Permute("permute", inverse), grad),)


class Broadcast(View):
    name: str
    shape: Shape

    def layout(self, x: TensorImpl) -> Layout:
        checks.check_broadcasts_to(self.name, x.shape, self.shape)
        return layouts.broadcast(x._layout, self.shape)

    def vjp(self, grad: TensorImpl, needed: Sequence[bool]) -> tuple[TensorImpl]:
        return (grad,)


def select(op: str, x: R, choose: Callable[[Layout], Layout]) -> R:
    """The `Slice` that `choose` makes of any layout of x's shape."""
    view, whole = choose(x._layout), row_major(x._layout.shape)
    return bind(Slice(op, view, view if x._layout == whole else choose(whole)), x)


def reshape(x: R, sizes: checks.ShapeLike, op: str = "reshape", may_copy: bool = True) -> R:
    shape, layout = _reshaped(op, x._layout, checks.as_ints(op, "a size", sizes))
    return bind(Reshape(op, shape), copy(x) if layout is None and may_copy else x)


def in_shape(x: R, shape: Shape) -> R:
    """`reshape` that gives x itself, and adds no node, if it has that shape."""
    return x if x._layout.shape == shape else reshape(x, shape)


def with_dims(x: R) -> R:
    """x, or at rank 0 a vector of its one element."""
    return x if x._layout.shape else reshape(x, (1,))


def fitted_shape(op: str, old: Shape, sizes: checks.ShapeLike) -> Shape:
    """The sizes, with any -1 worked out, if they hold as many elements as the old shape."""
    return _reshaped(op, row_major(old), checks.as_ints(op, "a size", sizes))[0]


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


def permute(x: R, dims: Sequence[int], op: str = "permute") -> R:
    return bind(Permute(op, tuple([checks.as_dim(op, x, dim) for dim in dims])), x)


def transpose(x: R, a: int = -2, b: int = -1) -> R:
    if not x._layout.shape and a in (0, -1) and b in (0, -1):
        return permute(x, (), "transpose")
    a, b = checks.as_dim("transpose", x, a), checks.as_dim("transpose", x, b)
    return bind(_swap(len(x._layout.shape), a, b), x)


@lru_cache(maxsize=4096)
def _swap(rank: int, a: int, b: int) -> Permute:
    order = list(range(rank))
    order[a], order[b] = b, a
    return Permute("transpose", tuple(order))


def broadcast_as(x: R, sizes: checks.ShapeLike, op: str = "broadcast_as") -> R:
    return bind(Broadcast(op, checks.as_shape(op, sizes)), x)


def expand(x: R, sizes: checks.ShapeLike) -> R:
    shape = list(checks.as_ints("expand", "a size", sizes))
    for back in range(-min(len(shape), len(x.shape)), 0):
        if shape[back] == -1:
            shape[back] = x.shape[back]
    return broadcast_as(x, shape, "expand")


def slice_(op: str, x: R, dim: int, start: int, end: int, step: int = 1) -> R:
    dim, step = checks.as_dim(op, x, dim), checks.as_count(op, "step", step, 1)
    size = x.shape[dim]
    given = checks.as_int(op, "start", start), checks.as_int(op, "end", end)
    first, stop = (bound + size if bound < 0 else bound for bound in given)
    if not 0 <= first <= stop <= size:
        raise IndexRangeError(
            f"{op}: {start} to {end} is not a range within dim {dim} of shape {x.shape}"
        )
    length = len(range(first, stop, step))
    return select(op, x, lambda layout: layouts.narrow(layout, dim, first, length, step))


def narrow(x: R, dim: int, start: int, length: int) -> R:
    start, size = checks.as_int("narrow", "start", start), x.shape[checks.as_dim("narrow", x, dim)]
    start += size if -size <= start < 0 else 0
    return slice_("narrow", x, dim, start, start + checks.as_size("narrow", "length", length))


def diagonal_of(op: str, x: TensorImpl, offset: int, a: int, b: int) -> Callable[[Layout], Layout]:
    """What `select` needs for a diagonal of dims a and b, as the last dim."""
    a, b, up = checks.as_dim(op, x, a), checks.as_dim(op, x, b), checks.as_int(op, "offset", offset)
    if a == b:
        raise ShapeError(f"{op}: needs two different dims of shape {x.shape}, not {a} twice")
    row, column = max(-up, 0), max(up, 0)
    length = max(min(x.shape[a] - row, x.shape[b] - column), 0)
    others = [dim for dim in range(len(x.shape)) if dim not in (a, b)]
    shape = (*[x.shape[dim] for dim in others], length)

    def choose(layout: Layout) -> Layout:
        _, strides, start = layout
        start += 0 if 0 in shape else row * strides[a] + column * strides[b]
        return Layout(shape, (*[strides[dim] for dim in others], strides[a] + strides[b]), start)

    return choose


def squeeze(x: R, dims: Any = None) -> R:
    ones = [dim for dim, size in enumerate(x.shape) if size == 1]
    dropped = ones if dims is None else checks.as_dims("squeeze", x, dims)
    if not set(dropped) <= set(ones):
        raise ShapeError(
            f"squeeze: dim {dims} of shape {x.shape} does not have size 1; "
            "gt.squeeze(x, dim) leaves such a dim as it is"
        )
    return reshape(x, [size for dim, size in enumerate(x.shape) if dim not in dropped], "squeeze")


def unsqueeze(x: R, dim: int, op: str = "unsqueeze") -> R:
    dim = checks.as_dim(op, x, dim, len(x.shape) + 1)
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]), op)


def flatten(x: R, start_dim: int = 0, end_dim: int = -1) -> R:
    shape = x.shape or (1,)
    first, last = (checks.as_dim("flatten", x, dim, len(shape)) for dim in (start_dim, end_dim))
    if first > last:
        raise ShapeError(f"flatten: dim {start_dim} comes after dim {end_dim} in shape {x.shape}")
    merged = prod(shape[first : last + 1])
    return reshape(x, (*shape[:first], merged, *shape[last + 1 :]), "flatten")


def split(x: R, sizes: int | Sequence[int], dim: int, op: str = "split") -> tuple[R, ...]:
    total = x.shape[checks.as_dim(op, x, dim)]
    if isinstance(sizes, Sequence):
        checks.check_length(op, sizes)
        lengths = [checks.as_size(op, "a size", size) for size in sizes]
        if sum(lengths) != total:
            raise ShapeError(f"{op}: sizes {lengths} do not add up to dim {dim} of shape {x.shape}")
    else:
        size = checks.as_size(op, "the size", sizes, 1)
        checks.check_length(op, starts := range(0, total or 1, size))
        lengths = [min(size, total - start) for start in starts]
    pieces, start = [], 0
    for length in lengths:
        pieces.append(slice_(op, x, dim, start, start + length))
        start += length
    return tuple(pieces)


def chunk(x: R, chunks: int, dim: int) -> tuple[R, ...]:
    total = x.shape[checks.as_dim("chunk", x, dim)]
    chunks = checks.as_count("chunk", "chunks", chunks, 1)
    if not total:
        checks.check_length("chunk", range(chunks))
    return split(x, ceil_div(total, chunks) or [0] * chunks, dim, "chunk")


def slices(op: str, x: R, dim: int) -> tuple[R, ...]:
    """One view for each index of a dim, which stays at size 1."""
    return split(x, 1, dim, op) if x.shape[checks.as_dim(op, x, dim)] else ()


# Tensors of shape (batch, channels, *spatial), whose channels may lie last in memory.
#
# Elementwise ops give row-major results, so an op keeps that order by working on a permuted view.


def is_channels_last(x: TensorImpl) -> bool:
    shape, strides, _ = x._layout
    if len(shape) < 3 or shape[1] == 1 or is_contiguous(x._layout):
        return False
    return all(0 < strides[1] < step for size, step in zip(shape[2:], strides[2:]) if size > 1)


def channels_to_end(x: R) -> R:
    return permute(x, (0, *range(2, len(x.shape)), 1))


def channels_to_front(x: R) -> R:
    return permute(x, (0, -1, *range(1, len(x.shape) - 1)))
