"""Plans for the reductions of batch and group norm."""

from math import prod
from typing import Any

from gputensor.backends.cuda.launch import Operand
from gputensor.backends.cuda.plan import Plan, index_type, plans, reads, writes
from gputensor.backends.cuda.planners.reductions import Pass, plan_sum_of_parts
from gputensor.core.fused.moments import CenteredSums, Moments
from gputensor.core.layout import Layout, broadcast
from gputensor.core.rounding import ceil_div
from gputensor.triton_kernels import moments as kernels

# The parts are in cache, and there may be a thousand to each of a few rows.
_JOINED_ROWS, _JOINED_SPLITS = 8, 128


@plans(Moments)
def plan_moments(plan: Plan, primitive: Moments, x: Operand, *outputs: Operand) -> None:
    center = outputs[0]
    walk, rows = Pass(plan.gpu, primitive.dims, [x], center, x.dtype, "sum"), prod(center.shape)
    parts = [plan.scratch((walk.splits, rows), center.dtype) for _ in range(4 * (walk.splits > 1))]
    plan.launch(
        kernels.moments,
        walk.programs,
        x=walk.tensors[0],
        outputs=tuple(map(writes, parts or outputs)),
        out_strides=walk.out_strides,
        **_arguments(walk),
    )
    if parts:
        plan.launch(
            kernels.join_moments,
            ceil_div(rows, _JOINED_ROWS),
            parts=tuple(map(reads, parts)),
            outputs=tuple(map(writes, outputs)),
            rows=rows,
            splits=walk.splits,
            ROWS=_JOINED_ROWS,
            SPLITS=_JOINED_SPLITS,
            INDEX=index_type(x),
        )


@plans(CenteredSums)
def plan_centered_sums(
    plan: Plan, primitive: CenteredSums, grad: Operand, x: Operand, center: Operand, out: Operand
) -> None:
    first = out.viewed(Layout(out.shape[1:], out.strides[1:], out.layout.offset))
    inputs = [grad, x, center.viewed(broadcast(center.layout, x.shape))]
    walk = Pass(plan.gpu, primitive.dims, inputs, first, x.dtype, "sum")
    target = out if walk.splits == 1 else plan.scratch((walk.splits, *out.shape), out.dtype)
    plan.launch(
        kernels.centered_sums,
        walk.programs,
        grad=walk.tensors[0],
        x=walk.tensors[1],
        center=walk.tensors[2][:2],
        out=(writes(target), walk.out_strides),
        **_arguments(walk),
    )
    if walk.splits > 1:
        plan_sum_of_parts(plan, target, out)


def _arguments(walk: Pass) -> dict[str, Any]:
    wanted = ("shape", "steps", "warps", "ROWS", "COLUMNS", "AXIS")
    return {"INDEX": walk.index, **{name: walk.arguments[name] for name in wanted}}
