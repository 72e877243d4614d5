"""Plans for RMS, layer, batch and group norm."""

from collections.abc import Sequence
from math import prod
from typing import Any

from gputensor.backends.cuda.launch import CallScalar, Operand
from gputensor.backends.cuda.plan import Plan, index_type, plans, reads, writes
from gputensor.backends.cuda.planners.reductions import (
    ReductionPass,
    Result,
    plan_finish,
    plan_sum_of_parts,
    stacked,
)
from gputensor.backends.cuda.planners.tiling import Rows, launch_rows, split_rows
from gputensor.core.layout import Layout, broadcast, ceil_div
from gputensor.core.primitives import (
    CenteredSums,
    LayerNorm,
    LayerNormBackward,
    Moments,
    RmsNorm,
    RmsNormBackward,
)
from gputensor.triton_kernels import moments, norms

# Plans for RMS norm, layer norm and their gradients.


@plans(RmsNorm)
def plan_rms_norm(
    plan: Plan, primitive: RmsNorm, x: Operand, weight: Operand, out: Operand
) -> None:
    kernels = norms.rms_norm, norms.rms_norm_wide
    _plan_forward(plan, kernels, ("squares",), x, out, weight=weight)


@plans(LayerNorm)
def plan_layer_norm(plan: Plan, primitive: LayerNorm, *operands: Operand) -> None:
    x, *parameters, out = operands
    weight = parameters[0] if primitive.weighted else None
    bias = parameters[-1] if primitive.biased else None
    kernels = norms.layer_norm, norms.layer_norm_wide
    _plan_forward(plan, kernels, ("origins", "totals", "squares"), x, out, weight=weight, bias=bias)


def _plan_forward(
    plan: Plan,
    kernels: tuple[Any, Any],
    statistics: Sequence[str],
    x: Operand,
    out: Operand,
    **parameters: Operand | None,
) -> None:
    rows = Rows(x, out)
    launch_rows(
        plan,
        rows,
        *kernels,
        held=1,
        statistics=statistics,
        x=rows.tensor(reads(x)),
        out=rows.tensor(writes(out)),
        eps=CallScalar(0, rows.compute),
        **{name: vector and rows.per_column(vector) for name, vector in parameters.items()},
    )


@plans(RmsNormBackward)
def plan_rms_norm_backward(plan: Plan, primitive: RmsNormBackward, *operands: Operand) -> None:
    grad, x, weight, *addend, grad_x, grad_weight = operands
    backward = _NormGradients(plan, grad, x, weight, addend, grad_x)
    sums = backward.row_sums(norms.rms_norm_backward_sums, norms.RMS_SUMS.value)
    backward.gradients(norms.rms_norm_backward, sums, weight_shares=grad_weight)


@plans(LayerNormBackward)
def plan_layer_norm_backward(plan: Plan, primitive: LayerNormBackward, *operands: Operand) -> None:
    input_count = 2 + primitive.weighted + primitive.adds
    (grad, x, *optional), (grad_x, *wanted) = operands[:input_count], operands[input_count:]
    weight = optional[0] if primitive.weighted else None
    backward = _NormGradients(plan, grad, x, weight, optional[primitive.weighted :], grad_x)
    backward.gradients(
        norms.layer_norm_backward,
        backward.row_sums(norms.layer_norm_backward_sums, norms.LAYER_SUMS.value),
        weight_shares=wanted[0] if primitive.wants_weight else None,
        bias_shares=wanted[-1] if primitive.wants_bias else None,
    )


class _NormGradients:
    """The launches for either norm's gradients."""

    def __init__(
        self,
        plan: Plan,
        grad: Operand,
        x: Operand,
        weight: Operand | None,
        addend: Sequence[Operand],
        grad_x: Operand,
    ) -> None:
        self.plan, self.addend, self.grad_x = plan, addend, grad_x
        self.rows = rows = Rows(x, grad, grad_x, *addend)
        self.whole_tile = rows.whole_tile(held=4)  # grad, x, and the weight or sums down columns
        self.tile = self.whole_tile or rows.streaming_tile()
        self.common: dict[str, Any] = {
            "grad": rows.tensor(reads(grad)),
            "x": rows.tensor(reads(x)),
            "weight": weight and rows.per_column(weight),
            **rows.arguments(self.tile),
        }

    def row_sums(self, kernel: Any, count: int) -> Operand | None:
        """`count` sums along each row, if rows are too wide for `gradients` to take them."""
        plan, rows, tile = self.plan, self.rows, self.tile
        if self.whole_tile or not rows.count:
            return None
        splits, steps = split_rows(plan.gpu, tile, rows.blocks(tile), rows.columns)
        sums = plan.scratch((rows.count, count), rows.compute)
        parts = sums if splits == 1 else plan.scratch((splits, *sums.shape), rows.compute)
        programs = rows.blocks(tile) * splits
        plan.launch(kernel, programs, sums=writes(parts), steps=steps, **self.common)
        if splits > 1:
            plan_sum_of_parts(plan, parts, sums)
        return sums

    def gradients(self, kernel: Any, sums: Operand | None, **outputs: Operand | None) -> None:
        """`outputs` gives each parameter's gradient, if it is wanted, under its shares' name."""
        plan, rows, tile = self.plan, self.rows, self.tile
        # With no rows, the one group takes no step and writes the parameters' gradients as zeros.
        groups = rows.groups(plan.gpu, tile)
        shares = wanted = {name: out for name, out in outputs.items() if out}
        if groups > 1:
            shares = {name: plan.scratch((groups, rows.columns), rows.compute) for name in wanted}
        pointers: dict[str, Any] = dict.fromkeys(outputs)
        pointers |= {name: writes(share) for name, share in shares.items()}
        plan.launch(
            kernel,
            groups * ceil_div(rows.columns, tile.columns),
            addend=rows.tensor(reads(self.addend[0])) if self.addend else None,
            grad_x=rows.tensor(writes(self.grad_x)),
            sums=sums and reads(sums),
            eps=CallScalar(0, rows.compute),
            groups=groups,
            STAGES=rows.stages(plan.gpu, tile, loads=2 + len(self.addend)),
            **self.common | pointers,
        )
        if groups > 1 and wanted:
            (parts, out), *second = zip(shares.values(), wanted.values())
            plan_finish(plan, parts, Result([stacked(out)]), *second)


# Plans for the reductions of batch and group norm.

# The parts are in cache, and there may be a thousand to each of a few rows.
_JOINED_ROWS, _JOINED_SPLITS = 8, 128


@plans(Moments)
def plan_moments(plan: Plan, primitive: Moments, x: Operand, *outputs: Operand) -> None:
    center = outputs[0]
    walk, rows = (
        ReductionPass(plan.gpu, primitive.dims, [x], center, x.dtype, "sum"),
        prod(center.shape),
    )
    parts = [plan.scratch((walk.splits, rows), center.dtype) for _ in range(4 * (walk.splits > 1))]
    plan.launch(
        moments.moments,
        walk.programs,
        x=walk.tensors[0],
        outputs=tuple(map(writes, parts or outputs)),
        out_strides=walk.out_strides,
        **_arguments(walk),
    )
    if parts:
        plan.launch(
            moments.join_moments,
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
    walk = ReductionPass(plan.gpu, primitive.dims, inputs, first, x.dtype, "sum")
    target = out if walk.splits == 1 else plan.scratch((walk.splits, *out.shape), out.dtype)
    plan.launch(
        moments.centered_sums,
        walk.programs,
        grad=walk.tensors[0],
        x=walk.tensors[1],
        center=walk.tensors[2][:2],
        out=(writes(target), walk.out_strides),
        **_arguments(walk),
    )
    if walk.splits > 1:
        plan_sum_of_parts(plan, target, out)


def _arguments(walk: ReductionPass) -> dict[str, Any]:
    wanted = ("shape", "steps", "warps", "ROWS", "COLUMNS", "AXIS")
    return {"INDEX": walk.index, **{name: walk.arguments[name] for name in wanted}}
