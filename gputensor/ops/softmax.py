"""Softmax and its logarithm."""

from collections.abc import Sequence

from gputensor.core import layout as layouts
from gputensor.core.dispatch import dispatch
from gputensor.core.fused.softmax import Softmax, SoftmaxBackward
from gputensor.core.graph import attach, tracked
from gputensor.core.primitives import Primitive
from gputensor.core.record import Record, alias
from gputensor.core.storage import form_of
from gputensor.ops import functions, views
from gputensor.ops.checks import R, as_dim, result_in
from gputensor.ops.elementwise import apply, copy, widened
from gputensor.ops.expression import Expr, div, mul, sub
from gputensor.ops.fusion import has_fast_form, has_fast_gradient
from gputensor.ops.reductions import reduce

_PLAIN, _LOG = Softmax(log=False), Softmax(log=True)


def softmax(x: R, dim: int, log: bool = False) -> R:
    op, primitive = ("log_softmax", _LOG) if log else ("softmax", _PLAIN)
    if not x._layout.shape:
        return views.reshape(softmax(views.flatten(x), dim, log), ())
    dim = as_dim(op, x, dim)
    if not has_fast_form(primitive, x):
        return _decomposed(x, dim, log)
    out = _along(op, primitive, dim, (x,))
    if tracked(x):

        def rule(grad: Record, needed: Sequence[bool], y: Record) -> tuple[Record]:
            if has_fast_gradient(backward := SoftmaxBackward(log), y):
                return (_along(op, backward, dim, (grad, y)),)
            return (_decomposed_backward(widened(grad), widened(y), dim, log),)

        attach(op, out, (x,), rule, out)
    return out


def _along(op: str, primitive: Primitive, dim: int, inputs: Sequence[R]) -> R:
    shape = inputs[0]._layout.shape
    out: R = result_in(op, form_of(shape, inputs[0]._dtype), inputs)
    if dim == len(shape) - 1:
        dispatch(primitive, inputs, (out,))
    else:
        order = [*range(dim), *range(dim + 1, len(shape)), dim]
        *moved, target = [alias(x, layouts.permute(x._layout, order)) for x in (*inputs, out)]
        dispatch(primitive, moved, (target,))
    return out


def _minus_ln(shifted: Expr, total: Expr) -> Expr:
    return shifted - functions.ln(total)


def _decomposed(x: R, dim: int, log: bool) -> R:
    if 0 in x.shape:
        return copy(x)
    wide = widened(x)
    shifted: R = apply(sub, wide, reduce("max", alias(wide), dim, keepdim=True))
    powers = apply(functions.exp, shifted)
    total = reduce("sum", powers, dim, keepdim=True)
    if log:
        return apply(_minus_ln, shifted, total, dtype=x.dtype)
    return apply(div, powers, total, dtype=x.dtype)


def _softmax_backward(grad: Expr, y: Expr, total: Expr) -> Expr:
    return y * (grad - total)


def _log_softmax_backward(grad: Expr, y: Expr, total: Expr) -> Expr:
    return grad - functions.exp(y) * total


def _decomposed_backward(grad: Record, y: Record, dim: int, log: bool) -> Record:
    total = reduce("sum", grad if log else apply(mul, grad, y), dim, keepdim=True)
    return apply(_log_softmax_backward if log else _softmax_backward, grad, y, total)
