"""Gathers the gradients of slices that tile a tensor, as after `chunk`, `split` or `unbind`."""

from collections.abc import Sequence

from gputensor.core.graph import Patch
from gputensor.core.layout import (
    Layout,
    Shape,
    coalesce,
    dense_in_order,
    narrow,
    reshape,
    row_major,
)
from gputensor.core.record import Record, alias
from gputensor.ops import functions
from gputensor.ops.checks import result_of
from gputensor.ops.writes import store


def joined_slices(patches: Sequence[Patch], shape: Shape) -> Record | None:
    """The whole gradient by plain copies, if the patches cut one dim into pieces. None is empty."""
    if len({patch.values.dtype for patch in patches}) != 1:
        return None
    patches = sorted(patches, key=lambda patch: patch.region.offset)
    for dim in range(len(shape)):
        if pieces := _pieces_along(dim, patches, shape):
            whole = _laid_out_like(pieces, shape)
            start = 0
            for piece in pieces:
                part = alias(whole, narrow(whole._layout, dim, start, piece.shape[dim]))
                store("backward", functions.copy, (part,), piece)
                start += piece.shape[dim]
            return whole
    return None


def _pieces_along(dim: int, patches: Sequence[Patch], shape: Shape) -> list[Record] | None:
    """The patches' values in the whole's rank, if they follow one another along all of `dim`."""
    pieces, start = [], 0
    for values, region in patches:
        length = region.shape[dim] if len(region.shape) == len(shape) else 1
        expected = narrow(row_major(shape), dim, start, length)
        if _elements(region) != _elements(expected):
            return None
        if (layout := reshape(values._layout, expected.shape)) is None:
            return None
        pieces.append(alias(values, layout))
        start += length
    return pieces if start == shape[dim] else None


def _elements(layout: Layout) -> object:
    return coalesce(layout.shape, layout.strides), layout.offset


def _laid_out_like(pieces: Sequence[Record], shape: Shape) -> Record:
    """With the pieces' order of dims: attention's then reach their projection with no transpose."""
    first = pieces[0]
    strides, dims = first._layout.strides, range(len(shape))
    # A dim of size 1, or a broadcast one, says nothing of order, and keeps its place.
    ordered = [d for d in dims if first.shape[d] > 1 and strides[d]]
    outermost = iter(sorted(ordered, key=lambda d: -strides[d]))
    order = [next(outermost) if d in ordered else d for d in dims]
    dense = result_of("backward", shape, first.dtype, *pieces)
    whole: Record = alias(dense, dense_in_order(shape, order))
    return whole
