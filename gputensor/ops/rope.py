"""Rotary position embedding. Its gradient is the same turn in the other direction."""

from collections.abc import Sequence
from functools import lru_cache

from gputensor.core import layout as layouts
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import Kind
from gputensor.core.errors import ShapeError
from gputensor.core.fused.rope import Rope
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import Layout, Shape
from gputensor.core.record import Record, alias
from gputensor.ops import views
from gputensor.ops.checks import R, check_companion, check_tensor, result_of
from gputensor.ops.elementwise import apply, cast, widened
from gputensor.ops.expression import Expr
from gputensor.ops.fusion import has_fast_form
from gputensor.ops.joining import cat


def rope(x: R, cos: Record, sin: Record) -> R:
    check_tensor("rope", x, Kind.FLOAT)
    if not x.shape or x.shape[-1] % 2:
        raise ShapeError(f"rope: the last dim of shape {x.shape} must have an even size")
    pairs = _pairs(x)
    for name, table in ("cos", cos), ("sin", sin):
        check_companion("rope", x, table, name)
        if layouts.common_shape(table.shape, pairs) != pairs:
            raise ShapeError(
                f"rope: {name} has shape {table.shape}, and must broadcast to {pairs}: one angle "
                f"for each pair of elements in the last dim of {x.shape}"
            )
    return _turn(x, cos, sin, 1.0)


def _turn(x: R, cos: Record, sin: Record, direction: float) -> R:
    out: R
    if not has_fast_form(Rope(), x):
        low, high = _halves(widened(x))
        turned = [
            apply(_sum_of_products, low, cos, high, sin, -direction),
            apply(_sum_of_products, high, cos, low, sin, direction),
        ]
        out = cast(cat(turned, -1), x.dtype)
        return out
    out = alias(result_of("rope", x.shape, x.dtype, x, cos, sin), _dense(*x._layout[:2]))
    tables = [alias(table, layouts.broadcast(table._layout, _pairs(x))) for table in (cos, sin)]
    dispatch(Rope(), (x, *tables), (out,), (direction,))
    if tracked(x, cos, sin):
        kept = x if cos._requires_grad or sin._requires_grad else None
        attach("rope", out, (x, cos, sin), _rule, kept, cos, sin, direction)
    return out


def _rule(
    grad: Record, needed: Sequence[bool], x: Record, cos: Record, sin: Record, direction: float
) -> list[Record | None]:
    grads = [_turn(grad, cos, sin, -direction) if needed[0] else None, None, None]
    if needed[1] or needed[2]:
        (grad_low, grad_high), (low, high) = _halves(widened(grad)), _halves(x)
        grads[1] = apply(_sum_of_products, grad_low, low, grad_high, high, 1.0)
        grads[2] = apply(_sine_gradient, grad_low, grad_high, low, high, direction)
    return grads


def _pairs(x: Record) -> Shape:
    return (*x.shape[:-1], x.shape[-1] // 2)


def _halves(x: Record) -> Sequence[Record]:
    return views.split(x, [x.shape[-1] // 2] * 2, -1)


@lru_cache(maxsize=4096)
def _dense(shape: Shape, strides: Shape) -> Layout:
    """A layout without gaps whose leading dims lie in memory in the order of these strides."""
    last = len(shape) - 1
    order = [*sorted(range(last), key=lambda dim: -strides[dim]), last]
    return layouts.dense_in_order(shape, order)


def _sum_of_products(a: Expr, b: Expr, c: Expr, d: Expr, sign: Expr) -> Expr:
    return a * b + c * d * sign


def _sine_gradient(grad_low: Expr, grad_high: Expr, low: Expr, high: Expr, sign: Expr) -> Expr:
    return (grad_high * low - grad_low * high) * sign
