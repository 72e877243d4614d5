"""Plans for RMS, layer, batch and group norm."""

from collections.abc import Sequence
from math import prod
from typing import Any

from gputensor.backends.cuda.launch import CallScalar, Operand
from gputensor.backends.cuda.plan import Plan, index_type, plans, reads, writes
from gputensor.backends.cuda.planners import reductions
from gputensor.backends.cuda.planners.tiling import Rows, launch_rows, per_column, split_rows
from gputensor.core.layout import Layout, broadcast, ceil_div
from gputensor.core.primitives import (
    CenteredSums,
    LayerNorm,
    LayerNormBackward,
    Moments,
    RmsNorm,
    RmsNormBackward,
)
from gputensor.triton_kernels import norms


@plans(RmsNorm)
def plan_rms_norm(
    plan: Plan, primitive: RmsNorm, x: Operand, weight: Operand, out: Operand
) -> None:
    kernels = norms.rms_norm, norms.rms_norm_wide
    eps = CallScalar(0, x.dtype._compute)
    launch_rows(plan, kernels, {"x": x}, out, statistics=1, weight=per_column(weight), eps=eps)


@plans(LayerNorm)
def plan_layer_norm(plan: Plan, primitive: LayerNorm, *operands: Operand) -> None:
    x, *parameters, out = operands
    launch_rows(
        plan,
        (norms.layer_norm, norms.layer_norm_wide),
        {"x": x},
        out,
        statistics=3,
        weight=per_column(parameters[0] if primitive.weighted else None),
        bias=per_column(parameters[-1] if primitive.biased else None),
        eps=CallScalar(0, x.dtype._compute),
    )


@plans(RmsNormBackward)
def plan_rms_norm_backward(plan: Plan, primitive: RmsNormBackward, *operands: Operand) -> None:
    grad, x, weight, *addend, grad_x, grad_weight = operands
    kernels = norms.rms_norm_backward, norms.rms_norm_backward_sums, norms.RMS_SUMS.value
    _plan_backward(plan, kernels, (x, grad, grad_x, *addend), weight, weight_shares=grad_weight)


@plans(LayerNormBackward)
def plan_layer_norm_backward(plan: Plan, primitive: LayerNormBackward, *operands: Operand) -> None:
    input_count = 2 + primitive.weighted + primitive.adds
    (grad, x, *optional), (grad_x, *wanted) = operands[:input_count], operands[input_count:]
    _plan_backward(
        plan,
        (norms.layer_norm_backward, norms.layer_norm_backward_sums, norms.LAYER_SUMS.value),
        (x, grad, grad_x, *optional[primitive.weighted :]),
        optional[0] if primitive.weighted else None,
        weight_shares=wanted[0] if primitive.wants_weight else None,
        bias_shares=wanted[-1] if primitive.wants_bias else None,
    )


def _plan_backward(
    plan: Plan,
    kernels: tuple[Any, Any, int],
    tensors: Sequence[Operand],
    weight: Operand | None,
    **outputs: Operand | None,
) -> None:
    """`outputs` gives each parameter's gradient, if it is wanted, under its shares' name."""
    (kernel, summing_kernel, sums_per_row), (x, grad, grad_x, *addend) = kernels, tensors
    rows, sums = Rows(*tensors), None
    whole_tile = rows.whole_tile(held=4)  # grad, x, and the weight or sums down columns
    tile = whole_tile or rows.streaming_tile()
    common: dict[str, Any] = {
        "grad": rows.tensor(reads(grad)),
        "x": rows.tensor(reads(x)),
        "weight": per_column(weight),
        **rows.arguments(tile),
    }
    if rows.count and not whole_tile:  # the sums along such wide rows are taken first
        splits, steps = split_rows(plan.gpu, tile, rows.blocks(tile), rows.columns)
        sums = plan.scratch((rows.count, sums_per_row), rows.compute)
        parts = sums if splits == 1 else plan.scratch((splits, *sums.shape), rows.compute)
        programs = rows.blocks(tile) * splits
        plan.launch(summing_kernel, programs, sums=writes(parts), steps=steps, **common)
        if splits > 1:
            reductions.plan_sum_of_parts(plan, parts, sums)

    # With no rows, the one group takes no step and writes the parameters' gradients as zeros.
    groups = rows.groups(plan.gpu, tile)
    shares = wanted = {name: out for name, out in outputs.items() if out}
    if groups > 1:
        shares = {name: plan.scratch((groups, rows.columns), rows.compute) for name in wanted}
    common |= dict.fromkeys(outputs) | {name: writes(share) for name, share in shares.items()}
    plan.launch(
        kernel,
        groups * ceil_div(rows.columns, tile.columns),
        addend=rows.tensor(reads(addend[0])) if addend else None,
        grad_x=rows.tensor(writes(grad_x)),
        sums=sums and reads(sums),
        eps=CallScalar(0, rows.compute),
        groups=groups,
        STAGES=rows.stages(plan.gpu, tile, loads=2 + len(addend)),
        **common,
    )
    if groups > 1 and wanted:
        (parts, out), *second = zip(shares.values(), wanted.values())
        reductions.plan_finish(plan, parts, reductions.Result([reductions.stacked(out)]), *second)


# Plans for the reductions of batch and group norm.

# The parts are in cache, and there may be a thousand to each of a few rows.
_JOINED_ROWS, _JOINED_SPLITS = 8, 128


@plans(Moments)
def plan_moments(plan: Plan, primitive: Moments, x: Operand, *outputs: Operand) -> None:
    center, rows = outputs[0], prod(outputs[0].shape)
    walk = reductions.ReductionPass(plan.gpu, primitive.dims, [x], center, x.dtype, "sum")
    parts = [plan.scratch((walk.splits, rows), center.dtype) for _ in range(4 * (walk.splits > 1))]
    plan.launch(
        norms.moments,
        walk.programs,
        x=walk.tensors[0],
        outputs=tuple(map(writes, parts or outputs)),
        out_strides=walk.out_strides,
        **walk.arguments,
    )
    if parts:
        plan.launch(
            norms.join_moments,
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
    walk = reductions.ReductionPass(plan.gpu, primitive.dims, inputs, first, x.dtype, "sum")
    target = out if walk.splits == 1 else plan.scratch((walk.splits, *out.shape), out.dtype)
    plan.launch(
        norms.centered_sums,
        walk.programs,
        grad=walk.tensors[0],
        x=walk.tensors[1],
        center=walk.tensors[2][:2],
        out=(writes(target), walk.out_strides),
        **walk.arguments,
    )
    if walk.splits > 1:
        reductions.plan_sum_of_parts(plan, target, out)
