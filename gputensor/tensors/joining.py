"""Functions of several tensors' shapes: stacking, broadcasting and grids."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar, overload

from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.core.layout import Shape
from gputensor.ops import checks
from gputensor.ops.checks import ShapeLike
from gputensor.ops.indexing import joining
from gputensor.ops.precision import promoted
from gputensor.tensors.kinds import Tensor
from gputensor.tensors.spelling import also_named

T = TypeVar("T", bound=Tensor)


@also_named(axis="dim")
def cat(tensors: Sequence[T], dim: int = 0) -> T:
    """Tensors joined along a dim that they have, in new storage. Shape (0,) joins with any."""
    joining.alike("cat", tensors)
    kept = [x for x in promoted(*tensors) if x._layout.shape != (0,)]
    return joining.cat(kept or tensors, dim)


concat = concatenate = cat


@also_named(axis="dim")
def stack(tensors: Sequence[T], dim: int = 0) -> T:
    """Tensors of one shape joined along a new dim, in new storage."""
    return joining.stack(tensors, dim)


def _with_rank(x: T, rank: int) -> T:
    if x.rank >= rank:
        return x
    matrix = (1,) * (min(rank, 2) - x.rank) + x.shape
    return x.reshape((*matrix, 1) if rank == 3 else matrix)


def _joined(op: str, tensors: Sequence[T], rank: int, dim: int) -> T:
    joining.alike(op, tensors)
    return joining.cat([_with_rank(x, rank) for x in tensors], dim, op)


def hstack(tensors: Sequence[T]) -> T:
    """`cat` along dim 1, or along the only dim of vectors."""
    return _joined("hstack", tensors, 1, int(joining.alike("hstack", tensors).rank > 1))


def vstack(tensors: Sequence[T]) -> T:
    """`cat` along dim 0, with vectors as rows."""
    return _joined("vstack", tensors, 2, 0)


def dstack(tensors: Sequence[T]) -> T:
    """`cat` along dim 2, after `atleast_3d`."""
    return _joined("dstack", tensors, 3, 2)


def column_stack(tensors: Sequence[T]) -> T:
    """`cat` along dim 1, with vectors as columns."""
    joining.alike("column_stack", tensors)
    columns = [x if x.rank > 1 else x.reshape(x.numel(), 1) for x in tensors]
    return joining.cat(columns, 1, "column_stack")


def block_diag(*tensors: T) -> T:
    """A matrix of zeros, with these matrices along its diagonal."""
    joining.alike("block_diag", tensors)
    blocks = [_with_rank(x, 2) for x in tensors]
    if any(x.rank > 2 for x in blocks):
        raise ShapeError(f"block_diag: needs matrices, not shapes {[x.shape for x in tensors]}")
    rows, left, width = [], 0, sum(x.shape[1] for x in blocks)
    for x in blocks:
        rows.append(x.pad([(0, 0), (left, width - left - x.shape[1])]))
        left += x.shape[1]
    return joining.cat(rows, 0, "block_diag")


def _listed(op: str, tensors: tuple[Any, ...]) -> Sequence[Any]:
    """Tensors given as one list, or as separate arguments."""
    items = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors
    for item in items:
        checks.check_tensor(op, item, what="each item")
    return items


def _at_least(rank: int, tensors: tuple[Any, ...]) -> Any:
    results = tuple(_with_rank(x, rank) for x in _listed(f"atleast_{rank}d", tensors))
    return results[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else results


@overload
def atleast_1d(x: T, /) -> T: ...
@overload
def atleast_1d(*tensors: T | Sequence[T]) -> tuple[T, ...]: ...
def atleast_1d(*tensors: Any) -> Any:
    """Each tensor, as a vector if its rank is 0."""
    return _at_least(1, tensors)


@overload
def atleast_2d(x: T, /) -> T: ...
@overload
def atleast_2d(*tensors: T | Sequence[T]) -> tuple[T, ...]: ...
def atleast_2d(*tensors: Any) -> Any:
    """Each tensor, as one row if its rank is below 2."""
    return _at_least(2, tensors)


@overload
def atleast_3d(x: T, /) -> T: ...
@overload
def atleast_3d(*tensors: T | Sequence[T]) -> tuple[T, ...]: ...
def atleast_3d(*tensors: Any) -> Any:
    """`atleast_2d`, and then a last dim of size 1 if the rank is below 3."""
    return _at_least(3, tensors)


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """The shape that all of them broadcast to, or ShapeError."""
    op = "broadcast_shapes"
    common = functools.partial(checks.broadcast_shapes, op)
    return functools.reduce(common, [checks.as_shape(op, shape) for shape in shapes], ())


def broadcast_tensors(*tensors: T) -> tuple[T, ...]:
    """Views of the tensors in the shape that they broadcast to."""
    items = _listed("broadcast_tensors", tensors)
    shape = broadcast_shapes(*[x.shape for x in items])
    return tuple(x.broadcast_as(shape) for x in items)


def meshgrid(*tensors: T | Sequence[T], indexing: str | None = None) -> tuple[T, ...]:
    """Views of each vector along its own dim of one grid. "xy" swaps the first two dims."""
    vectors = _listed("meshgrid", tensors)
    checks.check_choice("meshgrid", "indexing", indexing or "ij", ("ij", "xy"))
    if not vectors:
        raise ArgumentError("meshgrid: needs at least one tensor")
    if any(x.rank > 1 for x in vectors):
        raise ShapeError(f"meshgrid: needs vectors, not shapes {[x.shape for x in vectors]}")
    last = len(vectors) - 1
    lines = [x.reshape((x.numel(), *[1] * (last - dim))) for dim, x in enumerate(vectors)]
    grids = broadcast_tensors(*lines)
    return tuple(x.transpose(0, 1) for x in grids) if indexing == "xy" and last else grids


def cartesian_prod(*tensors: T) -> T:
    """Every choice of one element from each vector, one a row."""
    columns: list[T] = [grid.flatten() for grid in meshgrid(*tensors)]
    return columns[0] if len(columns) == 1 else joining.stack(columns, 1)
