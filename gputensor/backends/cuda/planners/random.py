"""Random: one launch, in which each lane computes one Philox block."""

from math import prod

from gputensor.backends.cuda.launch import Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, writes
from gputensor.core.primitives import Random
from gputensor.core.rounding import ceil_div
from gputensor.triton_kernels.random import fill_random

BLOCK = 512
WARPS = 8
PHILOX_BYTES = 32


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
