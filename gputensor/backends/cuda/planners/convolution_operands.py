"""Brings a convolution's tensors into the one layout that its kernels take, and back.

Those that are in it already, as channels-last images with enough channels are, are not copied.
"""

from math import prod

from gputensor.backends.cuda.launch import VECTOR_BYTES, Int, Operand
from gputensor.backends.cuda.plan import Plan, reads, writes
from gputensor.backends.cuda.planners.elementwise import plan_map
from gputensor.backends.cuda.planners.tiling import merge_dims, overhang, tile_index_type
from gputensor.core.layout import Layout, Shape, is_contiguous, narrow, permute
from gputensor.core.primitives import map_of
from gputensor.core.program import Load
from gputensor.core.rounding import ceil_div, rounded_up
from gputensor.triton_kernels.matmul import pad_rows

_PADDING_ELEMENTS = 2048


def vector_of(x: Operand) -> int:
    return VECTOR_BYTES // x.dtype.size_in_bytes


def in_groups(x: Operand, dim: int, groups: int) -> Operand:
    """With one dim split in two: the groups, and their members."""
    shape, strides, offset = x.layout
    members = shape[dim] // groups
    shape = (*shape[:dim], groups, members, *shape[dim + 1 :])
    return x.viewed(Layout(shape, (*strides[:dim], members * strides[dim], *strides[dim:]), offset))


def permuted(x: Operand, *order: int) -> Operand:
    return x.viewed(permute(x.layout, order))


def as_pixels(image: Operand, groups: int) -> Operand:
    """(images, rows, columns, groups, channels of a group)."""
    return permuted(in_groups(image, 1, groups), 0, 3, 4, 1, 2)


def packed(plan: Plan, x: Operand, multiple: int) -> Operand:
    """Aligned and contiguous, with zeros that make the last size a multiple."""
    copy = room_for(plan, x, multiple)
    if copy.shape != x.shape:
        _plan_padding(plan, x, copy)
    elif copy is not x:
        _plan_copy(plan, x, copy)
    return copy


def room_for(plan: Plan, x: Operand, multiple: int) -> Operand:
    """`x` if it is packed, and otherwise scratch that is."""
    if x.aligned and is_contiguous(x.layout) and x.shape[-1] % multiple == 0:
        return x
    return plan.scratch((*x.shape[:-1], rounded_up(x.shape[-1], multiple)), x.dtype)


def unpack(plan: Plan, room: Operand, out: Operand) -> None:
    if room is not out:
        _plan_copy(plan, without_padding(room, out.shape), out)


def without_padding(x: Operand, shape: Shape) -> Operand:
    return x.viewed(narrow(x.layout, len(x.shape) - 1, 0, shape[-1]))


def _plan_copy(plan: Plan, source: Operand, target: Operand) -> None:
    plan_map(plan, map_of("copy", (Load(0, source.dtype._compute),), (0,)), source, target)


def _plan_padding(plan: Plan, x: Operand, copy: Operand) -> None:
    sizes, (strides,) = merge_dims(x.shape[:-1], x.strides[:-1])
    width, vector = copy.shape[-1], vector_of(x)
    columns = vector if width <= 2 * vector else 4 * vector
    rows = _PADDING_ELEMENTS // columns
    beyond = overhang(rows, sizes, strides) + rows * width + 2 * columns * x.strides[-1]
    plan.launch(
        pad_rows,
        ceil_div(prod(sizes), rows) * ceil_div(width, columns),
        x=(reads(x), strides, x.strides[-1]),
        out=writes(copy),
        row_sizes=sizes,
        rows=prod(sizes),
        columns=x.shape[-1],
        width=Int(width, vector),
        ROWS=rows,
        COLUMNS=columns,
        INDEX=tile_index_type(beyond, x, copy),
    )
