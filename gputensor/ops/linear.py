"""x @ weight.T + bias, with the bias and its gradient inside the matrix products."""

from collections.abc import Sequence
from math import prod

from gputensor.core.dispatch import dispatch
from gputensor.core.fused.chains import MatmulThenMap, MatmulWithRowSums
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import broadcast
from gputensor.core.record import Record, alias
from gputensor.ops.checks import R, result_of
from gputensor.ops.elementwise import apply
from gputensor.ops.expression import Expr
from gputensor.ops.fusion import has_fast_form, has_fast_gradient
from gputensor.ops.lowering import lower
from gputensor.ops.matmul import matmul_for, product
from gputensor.ops.views import reshape, transpose

_OP = "linear"


def _add_bias(product: Expr, bias: Expr) -> Expr:
    return product + bias


def linear(x: R, weight: R, bias: R) -> R:
    """Of checked Floats: x (..., inputs), weight (outputs, inputs) and bias (outputs,)."""
    *leading, width = x.shape
    rows = x if len(leading) == 1 else reshape(x, (prod(leading), width))
    out = _of_rows(rows, weight, bias)
    return out if len(leading) == 1 else reshape(out, (*leading, weight.shape[0]))


def _of_rows(x: R, weight: R, bias: R) -> R:
    dtype, shape = x.dtype, (x.shape[0], weight.shape[0])
    biased = lower(_add_bias, (dtype._compute, dtype), None, (dtype,)).primitive
    primitive = MatmulThenMap(matmul_for(dtype), biased)
    out: R
    if not (has_fast_form(primitive, x) and shape[1]):
        out = apply(_add_bias, product(x, transpose(weight), wide=True), bias, dtype=dtype)
        return out
    out = result_of(_OP, shape, dtype, x, weight, bias)
    inputs = x, transpose(alias(weight)), alias(bias, broadcast(bias._layout, shape))
    dispatch(primitive, inputs, (out,))
    if tracked(x, weight, bias):
        saved = x if weight._requires_grad else None, weight if x._requires_grad else None
        attach(_OP, out, (x, weight, bias), _rule, *saved)
    return out


def _rule(
    grad: Record, needed: Sequence[bool], x: Record, weight: Record
) -> Sequence[Record | None]:
    grad_x = product(grad, weight) if needed[0] else None
    primitive, by_output = MatmulWithRowSums(matmul_for(grad.dtype)), transpose(grad)
    if not (needed[1] and needed[2] and has_fast_gradient(primitive, grad)):
        return grad_x, product(by_output, x) if needed[1] else None, grad
    grad_weight = result_of(_OP, (grad.shape[1], x.shape[1]), grad.dtype, grad, x)
    grad_bias = result_of(_OP, grad.shape[1:], grad.dtype, grad, x)
    dispatch(primitive, (by_output, x), (grad_weight, grad_bias))
    return grad_x, grad_weight, grad_bias
