"""Rotary position embedding. Its gradient is the same turn in the other direction."""

from collections.abc import Sequence
from typing import Any

from gputensor.core import layout as layouts
from gputensor.core import primitives as prims
from gputensor.core.dtypes import Kind, i64
from gputensor.core.errors import IndexRangeError, ShapeError
from gputensor.core.layout import Shape, TensorSpec, dense_spec
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, check_companion, check_tensor
from gputensor.ops.indexing import views
from gputensor.ops.indexing.joining import cat
from gputensor.ops.op import Op, Operands
from gputensor.ops.pointwise.elementwise import PointwiseMany, apply, cast, upcast
from gputensor.ops.pointwise.expression import Expr, checked, pick


def rope(x: R, cos: TensorImpl, sin: TensorImpl) -> R:
    out: R = bind(Rope(1.0), x, cos, sin)
    return out


def checked_positions(op: str, positions: R, limit: int) -> R:
    """As i64. One at or past the limit is reported like a bad index, and stands as 0 until then."""
    out: R = bind(PointwiseMany(op, _within_limit, i64, (i64,)), positions, limit)[0]
    return out


def _too_far(op: str, position: int, limit: int) -> IndexRangeError:
    return IndexRangeError(
        f"{op}: position_ids hold {position}, but the model has {limit} positions; "
        "use shorter documents"
    )


def _within_limit(position: Expr, limit: Expr) -> tuple[Expr]:
    outside = position >= limit
    return (checked(pick(outside, 0, position), outside, _too_far, position, limit),)


class Rope(Op):
    name = "rope"
    direction: float

    def infer(self, x: TensorImpl, cos: TensorImpl, sin: TensorImpl) -> TensorSpec:
        check_tensor("rope", x, Kind.FLOAT)
        if not x.shape or x.shape[-1] % 2:
            raise ShapeError(f"rope: the last dim of shape {x.shape} must have an even size")
        pairs = _pairs(x)
        for name, table in ("cos", cos), ("sin", sin):
            check_companion("rope", x, table, name)
            if layouts.common_shape(table.shape, pairs) != pairs:
                raise ShapeError(
                    f"rope: {name} has shape {table.shape}, and must broadcast to {pairs}: one "
                    f"angle for each pair of elements in the last dim of {x.shape}"
                )
        last = len(x.shape) - 1  # the dims before it keep their order in memory
        order = sorted(range(last), key=lambda dim: -x._layout.strides[dim])
        return dense_spec(layouts.dense_in_order(x.shape, [*order, last]), x.dtype)

    def primitive(self, *_: TensorImpl) -> prims.Primitive:
        return prims.Rope()

    def operands(self, out: TensorImpl, x: TensorImpl, *tables: TensorImpl) -> Operands:
        repeated = [alias(table, layouts.broadcast(table._layout, _pairs(x))) for table in tables]
        return (x, *repeated), (out,), (self.direction,)

    def decompose(self, x: TensorImpl, cos: TensorImpl, sin: TensorImpl) -> Any:
        low, high = _halves(upcast(x))
        turned = [
            apply(_sum_of_products, low, cos, high, sin, -self.direction),
            apply(_sum_of_products, high, cos, low, sin, self.direction),
        ]
        return cast(cat(turned, -1), x.dtype)

    def save(
        self, out: TensorImpl, x: TensorImpl, cos: TensorImpl, sin: TensorImpl
    ) -> Sequence[Any]:
        return x if cos._requires_grad or sin._requires_grad else None, cos, sin

    def vjp(
        self,
        grad: TensorImpl,
        needed: Sequence[bool],
        x: TensorImpl,
        cos: TensorImpl,
        sin: TensorImpl,
    ) -> list[TensorImpl | None]:
        grads = [bind(Rope(-self.direction), grad, cos, sin) if needed[0] else None, None, None]
        if needed[1] or needed[2]:
            (grad_low, grad_high), (low, high) = _halves(upcast(grad)), _halves(x)
            grads[1] = apply(_sum_of_products, grad_low, low, grad_high, high, 1.0)
            grads[2] = apply(_sine_gradient, grad_low, grad_high, low, high, self.direction)
        return grads


def _pairs(x: TensorImpl) -> Shape:
    return (*x.shape[:-1], x.shape[-1] // 2)


def _halves(x: TensorImpl) -> Sequence[TensorImpl]:
    return views.split(x, [x.shape[-1] // 2] * 2, -1)


def _sum_of_products(a: Expr, b: Expr, c: Expr, d: Expr, sign: Expr) -> Expr:
    return a * b + c * d * sign


def _sine_gradient(grad_low: Expr, grad_high: Expr, low: Expr, high: Expr, sign: Expr) -> Expr:
    return (grad_high * low - grad_low * high) * sign
