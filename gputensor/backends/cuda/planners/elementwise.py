"""Plans for elementwise programs, over one set of tensors or over lists of them."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from gputensor.backends.cuda.codegen import KernelSpec, TableSpec, elementwise_kernel, table_kernel
from gputensor.backends.cuda.launch import VECTOR_BYTES, Address, CallScalar, Const, Int, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, triton_type, updates, writes
from gputensor.backends.cuda.planners.tiling import tile_index_type
from gputensor.backends.cuda.time_model import instructions_of
from gputensor.core import primitives as prims
from gputensor.core.dtypes import AnyDType, bool_, i64, u8
from gputensor.core.layout import (
    Layout,
    Shape,
    broadcast,
    ceil_div,
    coalesce,
    is_contiguous,
    narrow,
    permute,
    rounded_up,
)
from gputensor.core.program import Argument, Check, Load, LoweredExpr, Position
from gputensor.triton_kernels import tensor_lists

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


@plans(prims.Pointwise)
def plan_map(plan: Plan, primitive: prims.Pointwise, *operands: Operand) -> None:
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


def plan_copy(plan: Plan, source: Operand, target: Operand) -> None:
    plan_map(
        plan, prims.pointwise_of("copy", (Load(0, source.dtype._compute),), (0,)), source, target
    )


def scalar_arguments(program: LoweredExpr, first: int = 0) -> dict[str, Any]:
    return {
        f"scalar{number}": CallScalar(first + step.index, u8 if step.dtype is bool_ else step.dtype)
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


def _launch(
    plan: Plan, primitive: prims.Pointwise, operands: Sequence[Operand], tile: Shape = ()
) -> None:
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
    block = BLOCK * (2 if prims.drops(program) else 1)  # a Philox block to a thread
    if tile:
        programs = prod(outer) * prod(map(ceil_div, inner, tile))
    else:
        programs, arguments["count"] = ceil_div(count, block), hinted(count)
    beyond = max(sum(map(prod, zip(tile, x.strides[-2:]))) for x in operands)
    plan.launch(
        elementwise_kernel(KernelSpec(program, single, primitive.guarded, bool(tile))),
        programs,
        warps=8 if tile else 4,
        fma=False,  # so that joining ops changes no bits, and each device rounds alike
        clocks=instructions_of(program).clocks(count / min(programs, plan.gpu.multiprocessors)),
        sizes=(*outer, *map(hinted, inner)),
        BLOCK=tile or block,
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


# Plans work on many tensors: their addresses go into a table, and one launch reads it.

# A kernel may take 4 KB of arguments on every driver. It always takes this many, of 8 bytes each,
# so that there is one variant; it skips the chunks that are only padding.
_ENTRIES, _CHUNK = 504, 12

# Sixteen elements to a thread, and for the norm, which only reads, thirty-two. That keeps enough
# bytes in flight to hide the look-ups in the table.
MAP_BLOCK = 2048
NORM_BLOCK = 8192


def _plan_table(plan: Plan, rows: Sequence[Sequence[Operand]], block: int) -> tuple[Operand, int]:
    """Write the table of these rows, and count their blocks."""
    entries: list[Int | Address] = []
    blocks = 0
    for row in rows:
        count = prod(max(operand.shape for operand in row))  # some may have rank 0
        entries.append(Int(blocks * block + count, always_wide=True))
        blocks += ceil_div(count, block)
    entries += [Address(operand) for column in zip(*rows) for operand in column]

    length = rounded_up(len(entries), _CHUNK)
    table = plan.scratch((length,), i64)
    entries += [Int(0, always_wide=True)] * _ENTRIES
    for start in range(0, length, _ENTRIES):
        count = min(_ENTRIES, length - start)
        plan.launch(
            tensor_lists.write_table,
            1,
            warps=1,
            table=writes(table.viewed(Layout((count,), (1,), start))),
            count=count,
            entries=tuple(entries[start : start + _ENTRIES]),
            CHUNK=_CHUNK,
        )
    return table, blocks


@plans(prims.PointwiseEach)
def plan_map_each(plan: Plan, primitive: prims.PointwiseEach, *operands: Operand) -> None:
    each, height, in_place = primitive.pointwise, primitive.rows, primitive.in_place
    outputs_start = len(operands) - height * len(each.program.results)
    shared = operands[outputs_start - primitive.shared : outputs_start]
    inputs, outputs = operands[: outputs_start - len(shared)], operands[outputs_start:]
    width = len(inputs) // height
    single = [
        column >= in_place and not any(x.shape for x in inputs[column * height :][:height])
        for column in range(width)
    ]

    rows = []
    for row in range(height):
        read, written = inputs[row::height], outputs[row::height]
        blockwise = [x for x, one in zip(read, single) if not one] + list(written)
        shape = written[0].shape
        if all(x.aligned and x.shape == shape and is_contiguous(x.layout) for x in blockwise):
            rows.append((*read, *written[in_place:]))
        else:
            plan_map(plan, each, *read, *shared, *written)
    if not rows:
        return

    table, blocks = _plan_table(plan, rows, MAP_BLOCK)
    accesses = [updates] * in_place + [reads] * (width - in_place)
    accesses += [writes] * (len(rows[0]) - width)
    arguments: dict[str, Any] = {f"in{i}": reads(x) for i, x in enumerate(shared, width)}
    if each.guarded:
        arguments["faults"] = reads(plan.fault_record)
    spec = KernelSpec(each.program, (*single, *[True] * len(shared)), each.guarded)
    plan.launch(
        table_kernel(TableSpec(spec, tuple(x.dtype for x in rows[0]), width, in_place)),
        blocks,
        indirect=[access(x) for row in rows for access, x in zip(accesses, row)],
        fma=False,
        table=reads(table),
        rows=len(rows),
        BLOCK=MAP_BLOCK,
        **scalar_arguments(each.program),
        **arguments,
    )


@plans(prims.GlobalNorm)
def plan_global_norm(plan: Plan, primitive: prims.GlobalNorm, *operands: Operand) -> None:
    *tensors, out = operands[:-1] if primitive.clips else operands
    limit, shift = prims.NORM_LIMITS[out.dtype.size_in_bytes]
    alike: dict[tuple[AnyDType, bool], list[Operand]] = {}
    for x in tensors:
        alike.setdefault((x.dtype, x.aligned), []).append(x)
    sums = plan.scratch((sum(ceil_div(prod(x.shape), NORM_BLOCK) for x in tensors),), out.dtype)
    done = 0
    for (dtype, aligned), batch in alike.items():
        table, blocks = _plan_table(plan, [(x,) for x in batch], NORM_BLOCK)
        plan.launch(
            tensor_lists.sum_squares,
            blocks,
            warps=8,
            indirect=[reads(x) for x in batch],
            table=reads(table),
            rows=len(batch),
            sums=writes(sums.viewed(Layout((blocks,), (1,), done))),
            DTYPE=triton_type(dtype),
            ALIGNMENT=VECTOR_BYTES if aligned else 1,
            BLOCK=NORM_BLOCK,
            LIMIT=limit,
            SHIFT=shift,
        )
        done += blocks
    plan.launch(
        tensor_lists.root_of_sum,
        1,
        warps=8,
        sums=reads(sums),
        count=done,
        out=writes(out),
        factor=writes(operands[-1]) if primitive.clips else None,
        max_norm=CallScalar(0, out.dtype) if primitive.clips else None,
        BLOCK=4096,
        LIMIT=limit,
        SHIFT=shift,
    )
