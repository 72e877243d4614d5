"""Softmax and its logarithm."""

from collections.abc import Sequence
from functools import lru_cache

from gputensor.core import layout as layouts
from gputensor.core import primitives as prims
from gputensor.core.primitives import Primitive
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, as_dim
from gputensor.ops.indexing import views
from gputensor.ops.op import Operands, ShapePreserving
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, copy, detach, upcast
from gputensor.ops.pointwise.expression import Expr, div, mul, sub
from gputensor.ops.reductions import reduce


def softmax(x: R, dim: int, log: bool = False) -> R:
    if not x._layout.shape:
        return views.reshape(softmax(views.flatten(x), dim, log), ())
    op = "log_softmax" if log else "softmax"
    return bind(_softmax_op(op, as_dim(op, x, dim), log), x)


class _AlongDim(ShapePreserving):
    name: str
    dim: int
    log: bool

    def operands(self, out: TensorImpl, *inputs: TensorImpl) -> Operands:
        """The kernels work along the last dim."""
        order = [*range(self.dim), *range(self.dim + 1, len(out.shape)), self.dim]
        *moved, target = [alias(x, layouts.permute(x._layout, order)) for x in (*inputs, out)]
        return moved, (target,), ()


class Softmax(_AlongDim):
    def primitive(self, x: TensorImpl) -> Primitive:
        return prims.Softmax(self.log)

    def decompose(self, x: TensorImpl) -> TensorImpl:
        if 0 in x.shape:
            return copy(x)
        wide = upcast(x)
        shifted = apply(sub, wide, reduce("max", detach(wide), self.dim, keepdim=True))
        powers = apply(functions.exp, shifted)
        total = reduce("sum", powers, self.dim, keepdim=True)
        if self.log:
            return apply(_minus_ln, shifted, total, dtype=x.dtype)
        return apply(div, powers, total, dtype=x.dtype)

    def save(self, out: TensorImpl, x: TensorImpl) -> tuple[TensorImpl]:
        return (out,)

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], y: TensorImpl) -> tuple[TensorImpl]:
        return (bind(SoftmaxBackward(self.name, self.dim, self.log), grad, y),)


_softmax_op = lru_cache(maxsize=256)(Softmax)  # quicker than calling the class


class SoftmaxBackward(_AlongDim):
    def primitive(self, grad: TensorImpl, y: TensorImpl) -> Primitive:
        return prims.SoftmaxBackward(self.log)

    def decompose(self, grad: TensorImpl, y: TensorImpl) -> TensorImpl:
        grad, y = upcast(grad), upcast(y)
        total = reduce("sum", grad if self.log else apply(mul, grad, y), self.dim, keepdim=True)
        return apply(_log_softmax_backward if self.log else _softmax_backward, grad, y, total)


def _minus_ln(shifted: Expr, total: Expr) -> Expr:
    return shifted - functions.ln(total)


def _softmax_backward(grad: Expr, y: Expr, total: Expr) -> Expr:
    return y * (grad - total)


def _log_softmax_backward(grad: Expr, y: Expr, total: Expr) -> Expr:
    return grad - functions.exp(y) * total
