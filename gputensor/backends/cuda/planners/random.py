"""Plans for random numbers and dropout."""

from math import prod

from gputensor.backends.cuda.launch import CallScalar, Int, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, writes
from gputensor.backends.cuda.planners import tiling
from gputensor.core.dtypes import i32, i64
from gputensor.core.layout import ceil_div
from gputensor.core.primitives import WORDS_PER_BLOCK, Dropout, Random, RngKeys
from gputensor.triton_kernels import dropout as kernels
from gputensor.triton_kernels.random import draw_rng_keys, fill_random

# Random: one launch, in which each lane computes one Philox block.

BLOCK = 512
WARPS = 8
PHILOX_BYTES = 32
_MOST_KEYS = 48


@plans(Random)
def plan_random(plan: Plan, primitive: Random, state: Operand, out: Operand) -> None:
    count = prod(out.shape)
    plan.launch(
        fill_random,
        ceil_div(count * out.dtype.size_in_bytes, BLOCK * PHILOX_BYTES),
        warps=WARPS,
        state=reads(state),
        out=writes(out),
        state_stride=state.strides[0],
        count=count,
        DISTRIBUTION=primitive.distribution,
        BLOCK=BLOCK,
    )


@plans(RngKeys)
def plan_rng_keys(plan: Plan, _: RngKeys, state: Operand, *keys: Operand) -> None:
    for first in range(0, len(keys), _MOST_KEYS):
        batch = keys[first : first + _MOST_KEYS]
        spare = batch[-1:] * (_MOST_KEYS - len(batch))  # so that there is one variant
        plan.launch(
            draw_rng_keys,
            len(batch),
            warps=1,
            state=reads(state),
            rng_keys=tuple(map(writes, batch + spare)),
            first=first,
            salt=CallScalar(0, i64),
        )


# Dropout: one launch, in which each thread computes two Philox blocks.

_BLOCKS = 256
_ELEMENTS = _BLOCKS * WORDS_PER_BLOCK


@plans(Dropout)
def plan_dropout(
    plan: Plan, primitive: Dropout, x: Operand, rng_key: Operand, out: Operand
) -> None:
    sizes, (strides,) = tiling.merge_dims(x.shape, x.strides)
    length = tiling.vector_length(x.dtype, sizes[-1], *strides)
    plan.launch(
        kernels.dropout,
        ceil_div(prod(sizes), _ELEMENTS),
        x=reads(x),
        rng_key=reads(rng_key),
        out=writes(out),
        count=Int(prod(sizes), length),
        sizes=tiling.hint_sizes(sizes, length),
        strides=tiling.hint_strides(strides, length),
        threshold=CallScalar(0, i32),
        gain=CallScalar(1, x.dtype._compute),
        BLOCKS=_BLOCKS,
        INDEX=tiling.tile_index_type(tiling.overhang(_ELEMENTS, sizes, strides), x, out),
    )
