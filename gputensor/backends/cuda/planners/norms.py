"""Plans for RMS norm, layer norm and their gradients."""

from collections.abc import Sequence
from typing import Any

from gputensor.backends.cuda.launch import CallScalar, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, writes
from gputensor.backends.cuda.planners.reductions import plan_sum_of_parts
from gputensor.backends.cuda.planners.results import Result, plan_finish, stacked
from gputensor.backends.cuda.planners.rows import Rows, launch_rows
from gputensor.backends.cuda.planners.tiling import split_rows
from gputensor.core.fused.layer_norm import LayerNorm, LayerNormBackward
from gputensor.core.fused.rms_norm import RmsNorm, RmsNormBackward
from gputensor.core.rounding import ceil_div
from gputensor.triton_kernels import layer_norm, rms_norm


@plans(RmsNorm)
def plan_rms_norm(
    plan: Plan, primitive: RmsNorm, x: Operand, weight: Operand, out: Operand
) -> None:
    kernels = rms_norm.rms_norm, rms_norm.rms_norm_wide
    _plan_forward(plan, kernels, ("squares",), x, out, weight=weight)


@plans(LayerNorm)
def plan_layer_norm(plan: Plan, primitive: LayerNorm, *operands: Operand) -> None:
    x, *parameters, out = operands
    weight = parameters[0] if primitive.weighted else None
    bias = parameters[-1] if primitive.biased else None
    kernels = layer_norm.layer_norm, layer_norm.layer_norm_wide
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
    backward = _Backward(plan, grad, x, weight, addend, grad_x)
    sums = backward.row_sums(rms_norm.rms_norm_backward_sums, rms_norm.ROW_SUMS.value)
    backward.gradients(rms_norm.rms_norm_backward, sums, weight_shares=grad_weight)


@plans(LayerNormBackward)
def plan_layer_norm_backward(plan: Plan, primitive: LayerNormBackward, *operands: Operand) -> None:
    input_count = 2 + primitive.weighted + primitive.adds
    (grad, x, *optional), (grad_x, *wanted) = operands[:input_count], operands[input_count:]
    weight = optional[0] if primitive.weighted else None
    backward = _Backward(plan, grad, x, weight, optional[primitive.weighted :], grad_x)
    backward.gradients(
        layer_norm.layer_norm_backward,
        backward.row_sums(layer_norm.layer_norm_backward_sums, layer_norm.ROW_SUMS.value),
        weight_shares=wanted[0] if primitive.wants_weight else None,
        bias_shares=wanted[-1] if primitive.wants_bias else None,
    )


class _Backward:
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
