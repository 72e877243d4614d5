"""Dropout: one launch, in which each thread computes one Philox block."""

from math import prod

from gputensor.backends.cuda.launch import CallScalar, Int, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, writes
from gputensor.backends.cuda.planners.tiling import (
    hint_sizes,
    hint_strides,
    merge_dims,
    overhang,
    tile_index_type,
    vector_length,
)
from gputensor.core.dtypes import i32
from gputensor.core.fused.dropout import WORDS_PER_BLOCK, Dropout
from gputensor.core.rounding import ceil_div
from gputensor.triton_kernels import dropout as kernels

_BLOCKS = 128
_ELEMENTS = _BLOCKS * WORDS_PER_BLOCK


@plans(Dropout)
def plan_dropout(plan: Plan, primitive: Dropout, x: Operand, ticket: Operand, out: Operand) -> None:
    sizes, (strides,) = merge_dims(x.shape, x.strides)
    length = vector_length(x.dtype, sizes[-1], *strides)
    plan.launch(
        kernels.dropout,
        ceil_div(prod(sizes), _ELEMENTS),
        x=reads(x),
        ticket=reads(ticket),
        out=writes(out),
        count=Int(prod(sizes), length),
        sizes=hint_sizes(sizes, length),
        strides=hint_strides(strides, length),
        threshold=CallScalar(0, i32),
        gain=CallScalar(1, x.dtype._compute),
        BLOCKS=_BLOCKS,
        INDEX=tile_index_type(overhang(_ELEMENTS, sizes, strides), x, out),
    )
