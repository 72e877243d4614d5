"""Where a tensor's elements lie in its storage, and the arithmetic of views."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeAlias

from gputensor.core.dtypes import AnyDType
from gputensor.core.errors import ShapeError

Shape: TypeAlias = tuple[int, ...]

MAX_RANK = 32
MAX_ELEMENTS = 2**56
MAX_PIECES = 2**26  # of a split, or numbers in a list of sizes: each is a Python object


class Layout(NamedTuple):
    """A tensor's `shape`, with its `strides` and `offset` counted in elements."""

    shape: Shape
    strides: Shape
    offset: int


def check_limits(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} dims, and this shape has {len(shape)}")
    if (prod(shape) or prod(size or 1 for size in shape)) > MAX_ELEMENTS:
        raise ShapeError(f"shape {shape} is beyond the limit of 2**56 elements")


@lru_cache(maxsize=4096)
def row_major(shape: Shape) -> Layout:
    check_limits(shape)
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return Layout(shape, tuple(reversed(strides)), 0)


@lru_cache(maxsize=4096)
def is_contiguous(layout: Layout) -> bool:
    shape, strides, _ = layout
    dense = row_major(shape).strides
    return (
        strides == dense
        or 0 in shape
        or all(size == 1 or have == want for size, have, want in zip(shape, strides, dense))
    )


def span(layout: Layout) -> int:
    """The number of storage elements from the first that the layout reaches through the last."""
    if 0 in layout.shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides))


@lru_cache(maxsize=4096)
def overlaps_itself(layout: Layout) -> bool:
    """Whether two indices may name one element."""
    if 0 in layout.shape:
        return False
    reach = 1
    for stride, size in sorted(zip(layout.strides, layout.shape)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def may_overlap(a: Layout, b: Layout) -> bool:
    """Whether two layouts of one storage may share an element."""
    return a.offset < b.offset + span(b) and b.offset < a.offset + span(a)


def permute(layout: Layout, dims: Sequence[int]) -> Layout:
    shape, strides, offset = layout
    return Layout(tuple([shape[d] for d in dims]), tuple([strides[d] for d in dims]), offset)


def dense_in_order(shape: Shape, order: Sequence[int]) -> Layout:
    """A layout without gaps, whose dims lie in memory in this order, from the outermost."""
    in_memory = row_major(tuple([shape[dim] for dim in order]))
    return permute(in_memory, [order.index(dim) for dim in range(len(shape))])


def narrow(layout: Layout, dim: int, start: int, length: int, step: int = 1) -> Layout:
    shape, strides, offset = layout
    return Layout(
        (*shape[:dim], length, *shape[dim + 1 :]),
        (*strides[:dim], strides[dim] * (step if length > 1 else 1), *strides[dim + 1 :]),
        offset + (start * strides[dim] if length else 0),
    )


@lru_cache(maxsize=4096)
def broadcast(layout: Layout, shape: Shape) -> Layout:
    """The layout repeated out to `shape`, which it must broadcast to."""
    added = len(shape) - len(layout.shape)
    kept = zip(layout.shape, layout.strides, shape[added:])
    strides = [stride if size == wanted else 0 for size, stride, wanted in kept]
    return Layout(shape, (0,) * added + tuple(strides), layout.offset)


def reshape(layout: Layout, shape: Shape) -> Layout | None:
    """The same elements in row-major order under a new shape, if strides can express that."""
    if is_contiguous(layout):
        dense = row_major(shape)
        return dense._replace(offset=layout.offset) if layout.offset else dense
    check_limits(shape)
    run_sizes, (run_strides,) = coalesce(layout.shape, layout.strides)
    runs = list(zip(run_sizes, run_strides))
    strides: list[int] = []
    left, stride = 1, 1
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None  # this dim would straddle two evenly spaced runs
        strides.append(stride)
        left, stride = left // size, stride * size
    return Layout(shape, tuple(reversed(strides)), layout.offset)


def coalesce(shape: Shape, *all_strides: Shape) -> tuple[Shape, tuple[Shape, ...]]:
    """Drop dims of size 1 and merge neighbours that are evenly spaced under all the strides.

    Row-major order is kept, and at least one dim is left.
    """
    sizes: list[int] = []
    merged: list[Shape] = []
    for size, strides in zip(shape, zip(*all_strides)):
        if size == 1:
            continue
        if sizes and all(outer == inner * size for outer, inner in zip(merged[-1], strides)):
            sizes[-1] *= size
            merged[-1] = strides
        else:
            sizes.append(size)
            merged.append(strides)
    if not sizes:
        return (1,), ((1,),) * len(all_strides)
    return tuple(sizes), tuple(zip(*merged))


@lru_cache(maxsize=4096)
def common_shape(a: Shape, b: Shape) -> Shape | None:
    """The shape that both broadcast to by NumPy's rules, if there is one."""
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b))
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        return None
    return tuple(n if m == 1 else m for m, n in pairs)


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


@dataclass(frozen=True, eq=False, slots=True)
class TensorSpec:
    """A tensor without its values. `nbytes` is what it allocates, which for a view is 0."""

    shape: Shape
    layout: Layout
    dtype: AnyDType
    nbytes: int


@lru_cache(maxsize=4096)
def spec_of(shape: Shape, dtype: AnyDType) -> TensorSpec:
    return TensorSpec(shape, row_major(shape), dtype, prod(shape) * dtype.size_in_bytes)


def dense_spec(layout: Layout, dtype: AnyDType) -> TensorSpec:
    """Of a tensor that fills its storage, with its dims in any order."""
    return TensorSpec(layout.shape, layout, dtype, spec_of(layout.shape, dtype).nbytes)
