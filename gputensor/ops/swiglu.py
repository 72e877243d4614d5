"""SwiGLU: one elementwise program forward, and one backward that gives both gradients."""

from collections.abc import Sequence

from gputensor.core.dtypes import Kind
from gputensor.core.grad_mode import mode
from gputensor.core.graph import attach, tracked
from gputensor.core.record import Record, alias
from gputensor.ops import functions
from gputensor.ops.checks import R, check_same_dtype, check_same_shape, check_tensor, result_of
from gputensor.ops.elementwise import apply
from gputensor.ops.expression import Expr
from gputensor.ops.writes import store


def swiglu(gate: R, up: R) -> R:
    check_tensor("swiglu", gate, Kind.FLOAT, "gate")
    check_same_dtype("swiglu", gate, up)
    check_same_shape("swiglu", gate, up, "to broadcast, use gate.silu() * up")
    out: R = apply(_swiglu, alias(gate), alias(up))
    if tracked(gate, up):
        attach("swiglu", out, (gate, up), _rule, gate, up)
    return out


def _rule(grad: Record, needed: Sequence[bool], gate: Record, up: Record) -> list[Record | None]:
    if mode.enabled or not all(needed):
        return [
            apply(_gate_gradient, grad, gate, up) if needed[0] else None,
            apply(_up_gradient, grad, gate) if needed[1] else None,
        ]
    grads = [result_of("swiglu", gate.shape, gate.dtype, grad, gate, up) for _ in needed]
    store("swiglu", _swiglu_backward, grads, grad, gate, up)
    return grads


def _swiglu(gate: Expr, up: Expr) -> Expr:
    return functions.silu(gate) * up


def _gate_gradient(grad: Expr, gate: Expr, up: Expr) -> Expr:
    sigmoid = functions.sigmoid(gate)
    return grad * up * (sigmoid + functions.silu(gate) * (1 - sigmoid))


def _up_gradient(grad: Expr, gate: Expr) -> Expr:
    return grad * functions.silu(gate)


def _swiglu_backward(grad: Expr, gate: Expr, up: Expr) -> tuple[Expr, Expr]:
    return _gate_gradient(grad, gate, up), _up_gradient(grad, gate)
