"""A linear layer's product with more than a bias added, all before it is rounded.

Added to a product that is already in bf16, a term under half the gap between its values would be
lost every time. Most of a LoRA update is that small.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from gputensor.core import primitives as prims
from gputensor.core.errors import ShapeError
from gputensor.core.layout import TensorSpec, broadcast, permute, spec_of
from gputensor.core.primitives import MatmulThenPointwise, Primitive
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, check_broadcasts_to, check_same_dtype
from gputensor.ops.indexing.views import transpose
from gputensor.ops.matmul import matmul_for, product
from gputensor.ops.op import Op, Operands
from gputensor.ops.pointwise.elementwise import apply
from gputensor.ops.pointwise.expression import Expr, add, lower


def _add(*terms: Expr) -> Expr:
    return reduce(add, terms)


def linear_plus(x: R, weight: R, *addends: R) -> R:
    """x @ weight.T of two Float matrices, plus one addend or more, which broadcast to that."""
    out: R = bind(LinearPlus(matmul_for(x.dtype)), x, weight, *addends)
    return out


def sum_spec(x: TensorImpl, outputs: int, addends: Sequence[TensorImpl]) -> TensorSpec:
    for addend in addends:
        check_same_dtype("linear", x, addend)
        check_broadcasts_to("linear", addend.shape, (x.shape[0], outputs))
    return spec_of((x.shape[0], outputs), x.dtype)


def spread(addends: Sequence[TensorImpl], out: TensorImpl) -> list[TensorImpl]:
    return [alias(addend, broadcast(addend._layout, out.shape)) for addend in addends]


class LinearPlus(Op):
    name = "linear"
    matmul: prims.Matmul

    def infer(self, x: TensorImpl, weight: TensorImpl, *addends: TensorImpl) -> TensorSpec:
        check_same_dtype("linear", x, weight)
        if weight.shape[1:] != x.shape[1:]:
            raise ShapeError(f"linear: a weight of shape {weight.shape} cannot take {x.shape}")
        return sum_spec(x, weight.shape[0], addends)

    def primitive(self, x: TensorImpl, _: TensorImpl, *addends: TensorImpl) -> Primitive:
        terms = x.dtype._compute, *(x.dtype for _ in addends)
        return MatmulThenPointwise(self.matmul, lower(_add, terms, None, (x.dtype,)).primitive)

    def operands(
        self, out: TensorImpl, x: TensorImpl, weight: TensorImpl, *addends: TensorImpl
    ) -> Operands:
        return (
            (x, alias(weight, permute(weight._layout, (1, 0))), *spread(addends, out)),
            (out,),
            (),
        )

    def decompose(self, x: TensorImpl, weight: TensorImpl, *addends: TensorImpl) -> TensorImpl:
        return apply(_add, product(x, transpose(weight), wide=True), *addends, dtype=x.dtype)

    def save(
        self, out: TensorImpl, x: TensorImpl, weight: TensorImpl, *_: TensorImpl
    ) -> Sequence[Any]:
        return x if weight._requires_grad else None, weight if x._requires_grad else None

    def vjp(
        self, grad: TensorImpl, needed: Sequence[bool], x: TensorImpl, weight: TensorImpl
    ) -> Sequence[Any]:
        return (
            product(grad, weight) if needed[0] else None,
            product(transpose(grad), x) if needed[1] else None,
            *(grad for _ in needed[2:]),
        )
