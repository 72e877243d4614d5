"""Rotary position embedding: one launch over the pairs, in the order that the result lies in."""

from math import prod

from gputensor.backends.cuda.launch import CallScalar, Int, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, writes
from gputensor.backends.cuda.planners.tiling import (
    hint_sizes,
    hint_strides,
    memory_order,
    overhang,
    tile_index_type,
    vector_length,
)
from gputensor.core.fused.rope import Rope
from gputensor.core.layout import narrow
from gputensor.core.rounding import ceil_div
from gputensor.triton_kernels import rope as kernels

_BLOCK = 1024


@plans(Rope)
def plan_rope(
    plan: Plan, primitive: Rope, x: Operand, cos: Operand, sin: Operand, out: Operand
) -> None:
    pointers = {
        "out_low": writes(_half(out, 0)),
        "out_high": writes(_half(out, 1)),
        "low": reads(_half(x, 0)),
        "high": reads(_half(x, 1)),
        "cos": reads(cos),
        "sin": reads(sin),
    }
    sizes, all_strides = memory_order(cos.shape, *(p.operand.strides for p in pointers.values()))
    lengths = [vector_length(x.dtype, sizes[-1], *strides) for strides in all_strides]
    beyond = max(overhang(_BLOCK, sizes, strides) for strides in all_strides)
    plan.launch(
        kernels.rope,
        ceil_div(prod(sizes), _BLOCK),
        count=Int(prod(sizes), max(lengths)),
        sizes=hint_sizes(sizes, max(lengths)),
        direction=CallScalar(0, x.dtype._compute),
        BLOCK=_BLOCK,
        INDEX=tile_index_type(beyond, x, cos, sin, out),
        **{
            name: (pointer, hint_strides(strides, length))
            for (name, pointer), strides, length in zip(pointers.items(), all_strides, lengths)
        },  # type: ignore[arg-type]
    )


def _half(x: Operand, which: int) -> Operand:
    pairs = x.shape[-1] // 2
    return x.viewed(narrow(x.layout, len(x.shape) - 1, which * pairs, pairs))
