"""Matrix products over groups whose ends are on the device. Their gradients are each other."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

from gputensor.core import primitives as prims
from gputensor.core.layout import TensorSpec, spec_of
from gputensor.core.primitives import Primitive, Routing
from gputensor.core.tensor import TensorImpl
from gputensor.ops import reductions
from gputensor.ops.bind import bind
from gputensor.ops.checks import R
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import Axis, take
from gputensor.ops.matmul import matmul_for
from gputensor.ops.op import Op
from gputensor.ops.pointwise.elementwise import apply, filled
from gputensor.ops.pointwise.expression import Expr

TRANSPOSED: dict[Routing, Routing] = {"none": "none", "gather": "scatter", "scatter": "gather"}

# So few rows are added by an elementwise program, which can fuse with the residual's add.
_MOST_TERMS = 8


def ragged_product(
    op: str,
    a: R,
    b: TensorImpl,
    ends: TensorImpl,
    order: TensorImpl | None = None,
    routing: Routing = "none",
    share: int = 1,
) -> R:
    """`RaggedMatmul` of checked operands, except that "scatter" adds up each `share` rows.

    That makes it the transpose of "gather", which uses each row `share` times.
    """
    primitive = prims.RaggedMatmul(op, matmul_for(a.dtype), routing, share)
    kind = _SummedRaggedProduct if routing == "scatter" and share > 1 else RaggedProduct
    out: R = bind(kind(op, primitive), a, b, ends, order)
    return out


class RaggedProduct(Op):
    name: str
    work: prims.RaggedMatmul

    def infer(self, a: TensorImpl, b: TensorImpl, ends: TensorImpl, order: Any) -> TensorSpec:
        return spec_of(((a if order is None else order).shape[0], b.shape[2]), a.dtype)

    def primitive(self, a: TensorImpl, b: TensorImpl, *_: Any) -> Primitive | None:
        return None if 0 in a.shape or 0 in b.shape else self.work

    def forward(self, *inputs: Any) -> TensorImpl:
        return filled(self.allocate(self.infer(*inputs), inputs), 0)

    def save(self, out: TensorImpl, a: TensorImpl, b: TensorImpl, *groups: Any) -> Sequence[Any]:
        is_transposed = b._layout.strides[1] == 1 and b._layout.strides[2] != 1
        return (
            a if b._requires_grad else None,
            b if a._requires_grad else None,
            is_transposed,
            *groups,
        )

    def vjp(
        self,
        grad: TensorImpl,
        needed: Sequence[bool],
        a: TensorImpl,
        b: TensorImpl,
        is_transposed: bool,
        ends: TensorImpl,
        order: Any,
    ) -> Sequence[TensorImpl | None]:
        grad_a = grad_b = None
        if needed[1]:
            grad_b = self._weight_gradient(grad, a, is_transposed, ends, order)
        if needed[0]:
            back, share = TRANSPOSED[self.work.routing], self.work.share
            grad_a = ragged_product(self.name, grad, views.transpose(b), ends, order, back, share)
        return grad_a, grad_b, None, None

    def _weight_gradient(
        self, grad: TensorImpl, a: TensorImpl, is_transposed: bool, ends: TensorImpl, order: Any
    ) -> TensorImpl:
        """Laid out as the weight is. A brief sorted copy keeps lookups out of the inner loop."""
        if self.work.routing == "gather":
            a = self._gathered(a, order)
        elif self.work.routing == "scatter":
            grad = self._gathered(grad, order)
        if is_transposed:
            return views.transpose(ragged_inner_product(self.name, views.transpose(grad), a, ends))
        return ragged_inner_product(self.name, views.transpose(a), grad, ends)

    def _gathered(self, x: TensorImpl, order: TensorImpl) -> TensorImpl:
        rows, width = x.shape
        repeated = views.broadcast_as(views.unsqueeze(x, 1), (rows, self.work.share, width))
        return take(Axis(self.name, 0, rank=2, unique=True), repeated, order)


class _SummedRaggedProduct(RaggedProduct):
    """One op with its sum, so that backward reads the sum's gradient and no repeated copy of it."""

    def infer(self, a: TensorImpl, b: TensorImpl, ends: TensorImpl, order: Any) -> TensorSpec:
        return spec_of((a.shape[0] // self.work.share, b.shape[2]), a.dtype)

    def primitive(self, a: TensorImpl, b: TensorImpl, *_: Any) -> None:
        return None

    def forward(self, *inputs: Any) -> TensorImpl:
        (rows, width), share = self.infer(*inputs).shape, self.work.share
        terms: TensorImpl = bind(RaggedProduct(self.name, self.work), *inputs)
        if share > _MOST_TERMS:
            return reductions.reduce("sum", views.reshape(terms, (rows, share, width)), 1, False)
        side_by_side = views.reshape(terms, (rows, share * width))
        return apply(_sum_of_experts, *views.split(side_by_side, [width] * share, 1))


def _sum_of_experts(*terms: Expr) -> Expr:
    return reduce(add, terms)


def ragged_inner_product(op: str, a: R, b: TensorImpl, ends: TensorImpl) -> R:
    out: R = bind(RaggedInnerProduct(op, matmul_for(a.dtype)), a, b, ends)
    return out


class RaggedInnerProduct(Op):
    name: str
    matmul: prims.Matmul

    def infer(self, a: TensorImpl, b: TensorImpl, ends: TensorImpl) -> TensorSpec:
        return spec_of((*ends.shape, a.shape[0], b.shape[1]), a.dtype)

    def primitive(self, *inputs: TensorImpl) -> Primitive | None:
        is_empty = any(0 in x.shape for x in inputs)
        return None if is_empty else prims.RaggedInnerMatmul(self.name, self.matmul)

    def forward(self, *inputs: TensorImpl) -> TensorImpl:
        return filled(self.allocate(self.infer(*inputs), inputs), 0)

    def save(
        self, out: TensorImpl, a: TensorImpl, b: TensorImpl, ends: TensorImpl
    ) -> Sequence[Any]:
        return a if b._requires_grad else None, b if a._requires_grad else None, ends

    def vjp(
        self,
        grad: TensorImpl,
        needed: Sequence[bool],
        a: TensorImpl,
        b: TensorImpl,
        ends: TensorImpl,
    ) -> Sequence[TensorImpl | None]:
        op, transpose = self.name, views.transpose
        return (
            transpose(ragged_product(op, b, transpose(grad), ends)) if needed[0] else None,
            ragged_product(op, transpose(a), grad, ends) if needed[1] else None,
            None,
        )
