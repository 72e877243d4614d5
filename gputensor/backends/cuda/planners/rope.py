"""Rotary position embedding: one launch over the pairs, in the order that the result lies in."""

from itertools import count
from math import prod

from gputensor.backends.cuda.launch import Argument, CallScalar, Const, Int, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, writes
from gputensor.backends.cuda.planners import tiling
from gputensor.core.errors import bad_index
from gputensor.core.layout import ceil_div, narrow
from gputensor.core.primitives import Placement, Rope, RotateAndScatter
from gputensor.triton_kernels import rope as kernels

_BLOCK = 1024


@plans(Rope)
def plan_rope(plan: Plan, _: Rope, *operands: Operand) -> None:
    plan_rotate_and_scatter(plan, RotateAndScatter("rope", (Placement(True, False),)), *operands)


@plans(RotateAndScatter)
def plan_rotate_and_scatter(plan: Plan, primitive: RotateAndScatter, *operands: Operand) -> None:
    inputs, targets = iter(operands), operands[-len(primitive.parts) :]
    index = next(inputs) if any(part.scattered for part in primitive.parts) else None
    parts: list[Argument] = []
    row, programs, beyond, directions = None, 0, 0, count()
    for (rotated, scattered), target in zip(primitive.parts, targets):
        x = next(inputs)
        sources = (_half(x, 0), _half(x, 1), next(inputs), next(inputs)) if rotated else (x,)
        results = (_half(target, 0), _half(target, 1)) if rotated else (target,)
        shape = sources[0].shape
        steps = [tensor.strides[-len(shape) :] for tensor in (*results, *sources)]
        sizes, all_strides = tiling.memory_order(shape, *steps)
        row_stride, touched = (target.strides[0], prod(sizes)) if scattered else (0, None)
        lengths = [
            tiling.vector_length(x.dtype, sizes[-1], row_stride, *each) for each in all_strides
        ]
        pointers = [writes(result, touched) for result in results]
        tensors = tuple(
            zip((*pointers, *map(reads, sources)), map(tiling.hint_strides, all_strides, lengths))
        )
        parts.append(
            (
                Int(programs),
                Int(prod(sizes), max(lengths)),
                tiling.hint_sizes(sizes, max(lengths)),
                tensors[len(results) :],
                tensors[: len(results)],
                Const(rotated),
                CallScalar(next(directions), x.dtype._compute) if rotated else Const(0),
                Const(scattered),
                Int(row_stride, lengths[0]) if scattered else Const(0),
            )
        )
        if index and scattered:
            row = reads(index), target.shape[0], *plan.fault_site(bad_index, primitive.op)
        programs += ceil_div(prod(sizes), _BLOCK)
        beyond = max(beyond, *(tiling.overhang(_BLOCK, sizes, strides) for strides in all_strides))
    index_type = tiling.tile_index_type(beyond, *operands)
    plan.launch(kernels.rope, programs, parts=tuple(parts), row=row, BLOCK=_BLOCK, INDEX=index_type)


def _half(x: Operand, which: int) -> Operand:
    pairs = x.shape[-1] // 2
    return x.viewed(narrow(x.layout, len(x.shape) - 1, which * pairs, pairs))
