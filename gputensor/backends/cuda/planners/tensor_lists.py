"""Plans work on many tensors: their addresses go into a table, and one launch reads it."""

from collections.abc import Sequence
from math import prod
from typing import Any

from gputensor.backends.cuda.codegen import KernelForm, TableForm, table_kernel
from gputensor.backends.cuda.launch import VECTOR_BYTES, Address, Int, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, triton_type, updates, writes
from gputensor.backends.cuda.planners.elementwise import plan_map, scalar_arguments
from gputensor.core.dtypes import AnyDType, i64
from gputensor.core.fused.tensor_lists import GlobalNorm, MapEach
from gputensor.core.layout import Layout, is_contiguous
from gputensor.core.rounding import ceil_div, rounded_up
from gputensor.triton_kernels import tensor_lists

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


@plans(MapEach)
def plan_map_each(plan: Plan, primitive: MapEach, *operands: Operand) -> None:
    each, height, in_place = primitive.map, primitive.rows, primitive.in_place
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
    form = KernelForm(each.program, (*single, *[True] * len(shared)), each.guarded)
    plan.launch(
        table_kernel(TableForm(form, tuple(x.dtype for x in rows[0]), width, in_place)),
        blocks,
        indirect=[access(x) for row in rows for access, x in zip(accesses, row)],
        fma=False,
        table=reads(table),
        rows=len(rows),
        BLOCK=MAP_BLOCK,
        **scalar_arguments(each.program),
        **arguments,
    )


@plans(GlobalNorm)
def plan_global_norm(plan: Plan, _: GlobalNorm, *operands: Operand) -> None:
    *tensors, out = operands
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
        )
        done += blocks
    plan.launch(
        tensor_lists.root_of_sum,
        1,
        warps=8,
        sums=reads(sums),
        count=done,
        out=writes(out),
        BLOCK=4096,
    )
