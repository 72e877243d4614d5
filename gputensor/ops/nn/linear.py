"""The fused ops of a feed-forward layer: a product with its bias, and SwiGLU."""

from collections.abc import Sequence
from math import prod
from typing import Any

from gputensor.core import primitives as prims
from gputensor.core.dtypes import Kind
from gputensor.core.grad_mode import mode
from gputensor.core.layout import TensorSpec, broadcast, permute, spec_of
from gputensor.core.primitives import MatmulThenPointwise, MatmulWithRowSums, Primitive
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, check_same_dtype, check_same_shape, check_tensor
from gputensor.ops.indexing.views import reshape, transpose
from gputensor.ops.matmul import matmul_for, product
from gputensor.ops.op import Op, Operands
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import Pointwise, PointwiseMany, apply
from gputensor.ops.pointwise.expression import Expr, lower


def _add_bias(product: Expr, bias: Expr) -> Expr:
    return product + bias


def linear(x: R, weight: R, bias: R) -> R:
    """Of checked Floats: x (..., inputs), weight (outputs, inputs) and bias (outputs,)."""
    *leading, width = x.shape
    rows = x if len(leading) == 1 else reshape(x, (prod(leading), width))
    out: R = bind(Linear(matmul_for(x.dtype)), rows, weight, bias)
    return out if len(leading) == 1 else reshape(out, (*leading, weight.shape[0]))


class Linear(Op):
    """x @ weight.T + bias of checked matrices, with the bias added inside the product."""

    name = "linear"
    matmul: prims.Matmul

    def infer(self, x: TensorImpl, weight: TensorImpl, bias: TensorImpl) -> TensorSpec:
        check_same_dtype(self.name, x, weight)
        check_same_dtype(self.name, x, bias)
        return spec_of((x.shape[0], weight.shape[0]), x.dtype)

    def primitive(self, x: TensorImpl, *_: TensorImpl) -> Primitive:
        biased = lower(_add_bias, (x.dtype._compute, x.dtype), None, (x.dtype,)).primitive
        return MatmulThenPointwise(self.matmul, biased)

    def operands(
        self, out: TensorImpl, x: TensorImpl, weight: TensorImpl, bias: TensorImpl
    ) -> Operands:
        columns = alias(weight, permute(weight._layout, (1, 0)))
        return (x, columns, alias(bias, broadcast(bias._layout, out.shape))), (out,), ()

    def decompose(self, x: TensorImpl, weight: TensorImpl, bias: TensorImpl) -> TensorImpl:
        return apply(_add_bias, product(x, transpose(weight), wide=True), bias, dtype=x.dtype)

    def save(
        self, out: TensorImpl, x: TensorImpl, weight: TensorImpl, bias: TensorImpl
    ) -> Sequence[Any]:
        return x if weight._requires_grad else None, weight if x._requires_grad else None

    def vjp(
        self, grad: TensorImpl, needed: Sequence[bool], x: TensorImpl, weight: TensorImpl
    ) -> Sequence[Any]:
        grad_x = product(grad, weight) if needed[0] else None
        if needed[1] and needed[2]:
            return grad_x, *bind(LinearBackward(matmul_for(grad.dtype)), grad, x)
        return grad_x, product(transpose(grad), x) if needed[1] else None, grad


class LinearBackward(Op):
    """The gradients of the weight and the bias, which read `grad` only once."""

    name = "linear"
    matmul: prims.Matmul

    def infer(self, grad: TensorImpl, x: TensorImpl) -> tuple[TensorSpec, TensorSpec]:
        outputs = grad.shape[1]
        return spec_of((outputs, x.shape[1]), grad.dtype), spec_of((outputs,), grad.dtype)

    def primitive(self, *_: TensorImpl) -> Primitive:
        return MatmulWithRowSums(self.matmul)

    def operands(self, out: Sequence[TensorImpl], grad: TensorImpl, x: TensorImpl) -> Operands:
        return (alias(grad, permute(grad._layout, (1, 0))), x), out, ()

    def decompose(self, grad: TensorImpl, x: TensorImpl) -> Sequence[TensorImpl]:
        return product(transpose(grad), x), grad


def swiglu(gate: R, up: R) -> R:
    out: R = bind(SwiGLU(), gate, up)
    return out


class SwiGLU(Op):
    """One elementwise program forward, and one backward that gives both gradients."""

    name = "swiglu"

    def infer(self, gate: TensorImpl, up: TensorImpl) -> TensorSpec:
        check_tensor("swiglu", gate, Kind.FLOAT, "gate")
        check_same_dtype("swiglu", gate, up)
        check_same_shape("swiglu", gate, up, "to broadcast, use gate.silu() * up")
        return spec_of(gate.shape, gate.dtype)

    def primitive(self, gate: TensorImpl, up: TensorImpl) -> Primitive:
        return Pointwise(_swiglu).primitive(gate, up)

    def save(self, out: TensorImpl, *inputs: TensorImpl) -> Sequence[TensorImpl]:
        return inputs

    def vjp(
        self, grad: TensorImpl, needed: Sequence[bool], gate: TensorImpl, up: TensorImpl
    ) -> Any:
        if mode.enabled or not all(needed):
            return [
                apply(_gate_gradient, grad, gate, up) if needed[0] else None,
                apply(_up_gradient, grad, gate) if needed[1] else None,
            ]
        both = PointwiseMany("swiglu", _swiglu_backward, gate.dtype, (gate.dtype,) * 2)
        return bind(both, grad, gate, up)


def _swiglu(gate: Expr, up: Expr) -> Expr:
    return functions.silu(gate) * up


def _gate_gradient(grad: Expr, gate: Expr, up: Expr) -> Expr:
    sigmoid = functions.sigmoid(gate)
    return grad * up * (sigmoid + functions.silu(gate) * (1 - sigmoid))


def _up_gradient(grad: Expr, gate: Expr) -> Expr:
    return grad * functions.silu(gate)


def _swiglu_backward(grad: Expr, gate: Expr, up: Expr) -> tuple[Expr, Expr]:
    return _gate_gradient(grad, gate, up), _up_gradient(grad, gate)
