"""Plans an elementwise program as one generated kernel."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from gputensor.backends.cuda.codegen import KernelForm, elementwise_kernel
from gputensor.backends.cuda.launch import VECTOR_BYTES, CallScalar, Const, Int, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, writes
from gputensor.backends.cuda.planners.tiling import tile_index_type
from gputensor.core.dtypes import bool_, u8
from gputensor.core.layout import Layout, Shape, broadcast, coalesce, narrow, permute
from gputensor.core.primitives import Map
from gputensor.core.program import Argument, Check, Position, Program
from gputensor.core.rounding import ceil_div

# Eight elements to a thread: one 16-byte access for halves, two for f32.
BLOCK = 1024
_THREAD_ELEMENTS = 8

# A tile's side covers a cache line of halves, unless a short dim leaves the other more room.
_TILE_ELEMENTS = 4096
_SHORT_SIDES = (4, 16)
_SQUARE_SIDE = 64

# A smaller tensor stays in cache however it is walked, and is not worth another variant.
_FEWEST_TO_TILE = 2**16
# An odd length narrows every access. From this size, a launch for the odd end costs less.
_FEWEST_TO_PEEL = 2**21


@plans(Map)
def plan_map(plan: Plan, primitive: Map, *operands: Operand) -> None:
    numbered = any(isinstance(step, Position) for step in primitive.program.steps)
    operands = _merged(operands, in_memory_order=not numbered)
    sizes = operands[-1].shape
    ragged = sizes[-1] % _THREAD_ELEMENTS
    if numbered:  # positions count from the launch's first element, row by row
        _launch(plan, primitive, operands)
    elif ragged and len(sizes) == 1 and sizes[0] >= _FEWEST_TO_PEEL:
        whole = sizes[0] - sizes[0] % VECTOR_BYTES  # so that the end is aligned too
        for part in (0, whole), (whole, sizes[0] - whole):
            _launch(plan, primitive, [x.viewed(narrow(x.layout, 0, *part)) for x in operands])
    elif (dim := _crossing_dim(operands)) is not None:
        last = len(sizes) - 1
        order = *(other for other in range(last) if other != dim), dim, last
        crossed = [x.viewed(permute(x.layout, order)) for x in operands]
        _launch(plan, primitive, crossed, _tile(sizes[dim], sizes[last]))
    else:
        _launch(plan, primitive, operands)


def scalar_arguments(program: Program) -> dict[str, Any]:
    return {
        f"scalar{number}": CallScalar(step.index, u8 if step.dtype is bool_ else step.dtype)
        for number, step in enumerate(program.steps)
        if isinstance(step, Argument)
    }


def _merged(operands: Sequence[Operand], in_memory_order: bool) -> tuple[Operand, ...]:
    """The operands, broadcast to the last one's shape and seen with as few dims as may be."""
    shape, out_strides, _ = operands[-1].layout
    dims = list(range(len(shape)))
    if in_memory_order:
        dims.sort(key=lambda dim: -out_strides[dim])
    layouts = [permute(broadcast(x.layout, shape), tuple(dims)) for x in operands]
    sizes, all_strides = coalesce(layouts[-1].shape, *(layout.strides for layout in layouts))
    return tuple(
        x.viewed(Layout(sizes, strides, x.layout.offset))
        for x, strides in zip(operands, all_strides)
    )


def _crossing_dim(operands: Sequence[Operand]) -> int | None:
    """A dim other than the last along which some operand lies, if tiles should serve both."""
    sizes = operands[-1].shape
    for x in operands:
        if x.strides[-1] > 1 and 1 in x.strides and prod(sizes) >= _FEWEST_TO_TILE:
            dim = x.strides.index(1)
            if sizes[dim] * sizes[-1] > BLOCK:
                return dim
    return None


def _tile(rows: int, columns: int) -> Shape:
    side = next((side for side in _SHORT_SIDES if min(rows, columns) <= side), _SQUARE_SIDE)
    return (side, _TILE_ELEMENTS // side) if rows < columns else (_TILE_ELEMENTS // side, side)


def _launch(plan: Plan, primitive: Map, operands: Sequence[Operand], tile: Shape = ()) -> None:
    program, sizes = primitive.program, operands[-1].shape
    input_count = len(operands) - len(program.results)
    single = tuple(not any(x.strides) for x in operands[:input_count])
    hinted, vector_dims = _hinter(operands), len(tile) or 1

    arguments = scalar_arguments(program)
    for index, operand in enumerate(operands):
        is_input = index < input_count
        name = f"in{index}" if is_input else f"out{index - input_count}"
        arguments[name] = reads(operand) if is_input else writes(operand)
        if not (is_input and single[index]):
            arguments[f"{name}_strides"] = _stride_arguments(operand.strides, hinted, vector_dims)
    if primitive.guarded:
        arguments["faults"] = reads(plan.fault_record)
    for number, step in enumerate(program.steps):
        if isinstance(step, Check):
            arguments["faults"], arguments[f"site{number}"] = plan.fault_site(
                step.fault, program.name
            )

    count, outer, inner = prod(sizes), sizes[:-vector_dims], sizes[-vector_dims:]
    if tile:
        programs = prod(outer) * prod(map(ceil_div, inner, tile))
    else:
        programs, arguments["count"] = ceil_div(count, BLOCK), hinted(count)
    beyond = max(sum(map(prod, zip(tile, x.strides[-2:]))) for x in operands)
    plan.launch(
        elementwise_kernel(KernelForm(program, single, primitive.guarded, bool(tile))),
        programs,
        warps=8 if tile else 4,
        fma=False,  # so that joining ops changes no bits, and each device rounds alike
        sizes=(*outer, *map(hinted, inner)),
        BLOCK=tile or BLOCK,
        INDEX=tile_index_type(beyond, *operands),
        **arguments,
    )


def _hinter(operands: Sequence[Operand]) -> Callable[[int], Int]:
    """Hints what holds whole vectors. One block gains little, so there fewer sizes are hinted."""
    smallest = min(x.dtype.size_in_bytes for x in operands)
    vector = min(VECTOR_BYTES // smallest, _THREAD_ELEMENTS)
    needed = vector if prod(operands[-1].shape) > BLOCK else VECTOR_BYTES
    return lambda value: Int(value, 1 if value % needed else vector)


def _stride_arguments(
    strides: Shape, hinted: Callable[[int], Int], vector_dims: int
) -> tuple[Int | Const, ...]:
    """Hints are given only where they can widen accesses, since each one is another variant."""
    outer, inner = strides[:-vector_dims], strides[-vector_dims:]
    if 1 not in inner:
        return (*map(Int, outer), *(Int(stride) if stride else Const(0) for stride in inner))
    return (
        *map(hinted, outer),
        *(Const(1) if stride == 1 else hinted(stride) for stride in inner),
    )
