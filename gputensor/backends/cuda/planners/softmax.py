"""Plans for softmax and its gradient."""

from gputensor.backends.cuda.launch import Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, writes
from gputensor.backends.cuda.planners.rows import Rows, launch_rows
from gputensor.core.fused.softmax import Softmax, SoftmaxBackward
from gputensor.triton_kernels import softmax as kernels


@plans(Softmax)
def plan_softmax(plan: Plan, primitive: Softmax, x: Operand, out: Operand) -> None:
    rows = Rows(x, out)
    launch_rows(
        plan,
        rows,
        kernels.softmax,
        kernels.softmax_wide,
        held=1,
        statistics=("peaks", "totals"),
        x=rows.tensor(reads(x)),
        out=rows.tensor(writes(out)),
        LOG=primitive.log,
    )


@plans(SoftmaxBackward)
def plan_softmax_backward(
    plan: Plan, primitive: SoftmaxBackward, grad: Operand, y: Operand, out: Operand
) -> None:
    rows = Rows(y, grad, out)
    launch_rows(
        plan,
        rows,
        kernels.softmax_backward,
        kernels.softmax_backward_wide,
        held=2,
        statistics=("totals",),
        grad=rows.tensor(reads(grad)),
        y=rows.tensor(reads(y)),
        out=rows.tensor(writes(out)),
        LOG=primitive.log,
    )
