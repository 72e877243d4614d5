"""Plans for RMS norm and its gradients."""

from typing import Any

from gputensor.backends.cuda.launch import CallScalar, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, writes
from gputensor.backends.cuda.planners.reductions import plan_sum_of_parts
from gputensor.backends.cuda.planners.rows import Rows, launch_rows
from gputensor.backends.cuda.planners.tiling import Tile, ceil_div, split_rows
from gputensor.core.fused.rms_norm import RmsNorm, RmsNormBackward
from gputensor.triton_kernels import rms_norm as kernels


@plans(RmsNorm)
def plan_rms_norm(
    plan: Plan, primitive: RmsNorm, x: Operand, weight: Operand, out: Operand
) -> None:
    rows = Rows(x, out)
    launch_rows(
        plan,
        rows,
        kernels.rms_norm,
        kernels.rms_norm_wide,
        held=1,
        statistics=("squares",),
        x=rows.tensor(reads(x)),
        weight=rows.per_column(weight),
        out=rows.tensor(writes(out)),
        eps=CallScalar(0, rows.compute),
    )


@plans(RmsNormBackward)
def plan_rms_norm_backward(plan: Plan, primitive: RmsNormBackward, *operands: Operand) -> None:
    grad, x, weight, *addend, grad_x, grad_weight = operands
    rows = Rows(x, grad, grad_x, *addend)
    inputs: dict[str, Any] = {
        "grad": rows.tensor(reads(grad)),
        "x": rows.tensor(reads(x)),
        "weight": rows.per_column(weight),
    }
    whole_tile = rows.whole_tile(held=4)  # grad, x, the weight and its gradient
    tile = whole_tile or rows.streaming_tile()
    # With no rows, the one group takes no step and writes the weight's gradient as zeros.
    sums = None if whole_tile or not rows.count else _plan_row_sums(plan, rows, tile, inputs)
    column_blocks = ceil_div(rows.columns, tile.columns)
    groups = rows.groups(plan.gpu, tile)
    shares = grad_weight if groups == 1 else plan.scratch((groups, rows.columns), rows.compute)
    plan.launch(
        kernels.rms_norm_backward,
        groups * column_blocks,
        addend=rows.tensor(reads(addend[0])) if addend else None,
        grad_x=rows.tensor(writes(grad_x)),
        grad_weights=writes(shares),
        sums=reads(sums) if sums else None,
        eps=CallScalar(0, rows.compute),
        groups=groups,
        STAGES=rows.stages(plan.gpu, tile, loads=2 + len(addend)),
        **inputs,
        **rows.arguments(tile),
    )
    if groups > 1:
        plan_sum_of_parts(plan, shares, grad_weight)


def _plan_row_sums(plan: Plan, rows: Rows, tile: Tile, inputs: dict[str, Any]) -> Operand:
    splits, steps = split_rows(plan.gpu, tile, rows.blocks(tile), rows.columns)
    sums = plan.scratch((rows.count, 2), rows.compute)
    parts = sums if splits == 1 else plan.scratch((splits, *sums.shape), rows.compute)
    plan.launch(
        kernels.rms_norm_backward_sums,
        rows.blocks(tile) * splits,
        sums=writes(parts),
        steps=steps,
        **inputs,
        **rows.arguments(tile),
    )
    if splits > 1:
        plan_sum_of_parts(plan, parts, sums)
    return sums
