"""Plans for layer norm and its gradients."""

from typing import Any

from gputensor.backends.cuda.launch import CallScalar, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, writes
from gputensor.backends.cuda.planners.reductions import plan_sum_of_parts
from gputensor.backends.cuda.planners.results import Result, plan_finish, stacked
from gputensor.backends.cuda.planners.rows import Rows, launch_rows
from gputensor.backends.cuda.planners.tiling import Tile, ceil_div, split_rows
from gputensor.core.fused.layer_norm import LayerNorm, LayerNormBackward
from gputensor.triton_kernels import layer_norm as kernels


@plans(LayerNorm)
def plan_layer_norm(plan: Plan, primitive: LayerNorm, *operands: Operand) -> None:
    x, *parameters, out = operands
    rows = Rows(x, out)
    launch_rows(
        plan,
        rows,
        kernels.layer_norm,
        kernels.layer_norm_wide,
        held=1,
        statistics=("origins", "totals", "squares"),
        x=rows.tensor(reads(x)),
        weight=rows.per_column(parameters[0]) if primitive.weighted else None,
        bias=rows.per_column(parameters[-1]) if primitive.biased else None,
        out=rows.tensor(writes(out)),
        eps=CallScalar(0, rows.compute),
    )


@plans(LayerNormBackward)
def plan_layer_norm_backward(plan: Plan, primitive: LayerNormBackward, *operands: Operand) -> None:
    input_count = 2 + primitive.weighted + primitive.adds
    (grad, x, *optional), (grad_x, *wanted) = operands[:input_count], operands[input_count:]
    weight, addend = optional[: primitive.weighted], optional[primitive.weighted :]
    rows = Rows(x, grad, grad_x, *addend)
    inputs: dict[str, Any] = {
        "grad": rows.tensor(reads(grad)),
        "x": rows.tensor(reads(x)),
        "weight": rows.per_column(weight[0]) if weight else None,
    }
    whole_tile = rows.whole_tile(held=4)  # grad, x and the two sums; the weight may be reloaded
    tile = whole_tile or rows.streaming_tile()
    sums = None if whole_tile else _plan_row_sums(plan, rows, tile, inputs)
    column_blocks = ceil_div(rows.columns, tile.columns)
    groups = rows.groups(plan.gpu, tile)
    shares = wanted
    if groups > 1:
        shares = [plan.scratch((groups, rows.columns), rows.compute) for _ in wanted]
    plan.launch(
        kernels.layer_norm_backward,
        groups * column_blocks,
        addend=rows.tensor(reads(addend[0])) if addend else None,
        grad_x=rows.tensor(writes(grad_x)),
        weight_shares=writes(shares[0]) if primitive.wants_weight else None,
        bias_shares=writes(shares[-1]) if primitive.wants_bias else None,
        sums=reads(sums) if sums else None,
        eps=CallScalar(0, rows.compute),
        groups=groups,
        STAGES=rows.stages(plan.gpu, tile, loads=2 + len(addend)),
        **inputs,
        **rows.arguments(tile),
    )
    if groups > 1 and wanted:
        first, *second = zip(shares, wanted)
        plan_finish(plan, first[0], Result([stacked(first[1])]), *second)


def _plan_row_sums(plan: Plan, rows: Rows, tile: Tile, inputs: dict[str, Any]) -> Operand:
    splits, steps = split_rows(plan.gpu, tile, rows.blocks(tile), rows.columns)
    sums = plan.scratch((rows.count, kernels.ROW_SUMS.value), rows.compute)
    parts = sums if splits == 1 else plan.scratch((splits, *sums.shape), rows.compute)
    plan.launch(
        kernels.layer_norm_backward_sums,
        rows.blocks(tile) * splits,
        sums=writes(parts),
        steps=steps,
        **inputs,
        **rows.arguments(tile),
    )
    if splits > 1:
        plan_sum_of_parts(plan, parts, sums)
    return sums
