"""A mixture of SwiGLU experts, in five launches whose shapes do not depend on the routing.

Each choice of an expert by a token is a row. The rows are sorted by expert, the first product
gathers its tokens as it reads them, and the second scatters its results back as it writes them.

A choice's weight multiplies the activation, not the expert's output. That is the same sum, and
backward then needs no output of any expert: nothing of shape (tokens · k, hidden) is saved.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from gputensor.core import primitives as prims
from gputensor.core.dtypes import Kind, i64
from gputensor.core.errors import ShapeError
from gputensor.core.layout import TensorSpec, spec_of
from gputensor.core.primitives import Primitive, Routing
from gputensor.core.tensor import TensorImpl
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, check_same_device, check_same_or_autocast, check_tensor
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import Axis, put, take
from gputensor.ops.indexing.joining import cat
from gputensor.ops.nn.nf4 import Packed, RaggedNF4
from gputensor.ops.nn.ragged_matmul import ragged_product
from gputensor.ops.op import Op
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, cast, contiguous, filled
from gputensor.ops.pointwise.expression import Expr
from gputensor.ops.precision import lowered
from gputensor.ops.reductions import sum_to

_OP = "Experts"
_CHOICES = Axis(_OP, 0, unique=True)

Stack = TensorImpl | Packed


def experts(x: R, ids: TensorImpl, weights: TensorImpl, gate_up: Stack, down: Stack) -> R:
    _check(x, ids, weights, gate_up, down)
    x, gate_up, down = lowered(x), lowered(gate_up), lowered(down)
    (*leading, k), (count, hidden, _) = ids.shape, down.shape
    tokens = views.reshape(x, (prod(leading), hidden))
    order, ends = bind(SortByExpert(count), views.flatten(ids))
    both = _product(tokens, gate_up, ends, order, "gather", k)
    active: R = bind(WeightedSwiGLU(), both, views.flatten(weights), order)
    out = _product(active, down, ends, order, "scatter", k)
    return views.reshape(out, x.shape)


def _product(
    x: R, stack: Stack, ends: TensorImpl, order: TensorImpl, routing: Routing, k: int
) -> R:
    if not isinstance(stack, Packed):
        return ragged_product(_OP, x, views.transpose(stack), ends, order, routing, k)
    out: R = bind(RaggedNF4(_OP, stack.shape, False, routing, k), x, ends, order, *stack.parts)
    return out


def _check(
    x: TensorImpl, ids: TensorImpl, weights: TensorImpl, gate_up: Stack, down: Stack
) -> None:
    check_tensor(_OP, x, Kind.FLOAT)
    check_tensor(_OP, ids, Kind.INT, "expert_ids")
    check_tensor(_OP, weights, Kind.FLOAT, "expert_weights")
    parameters = [stack.like if isinstance(stack, Packed) else stack for stack in (gate_up, down)]
    for parameter in parameters:
        check_same_or_autocast(_OP, x, parameter)
    for other in ids, weights, *parameters:
        check_same_device(_OP, x, other)
    if len(down.shape) != 3 or gate_up.shape != (down.shape[0], 2 * down.shape[2], down.shape[1]):
        raise ShapeError(
            f"{_OP}: gate_up_proj and down_proj must have shapes (experts, 2 * intermediate, "
            f"hidden) and (experts, hidden, intermediate), not {gate_up.shape} and {down.shape}"
        )
    if x.shape[-1:] != down.shape[1:2]:
        raise ShapeError(f"{_OP}: the input must have shape (..., {down.shape[1]}), not {x.shape}")
    chooses = ids.shape and ids.shape[-1] and ids.shape[:-1] == x.shape[:-1]
    if not chooses or weights.shape != ids.shape:
        raise ShapeError(
            f"{_OP}: for an input of shape {x.shape}, expert_ids and expert_weights must both have "
            f"its leading sizes and then a k of 1 or more, not {ids.shape} and {weights.shape}"
        )


class SortByExpert(Op):
    name = _OP
    count: int

    def infer(self, ids: TensorImpl) -> tuple[TensorSpec, TensorSpec]:
        return spec_of(ids.shape, i64), spec_of((self.count,), i64)

    def primitive(self, ids: TensorImpl) -> Primitive | None:
        return prims.SortByExpert(_OP) if ids.shape[0] else None

    def forward(self, ids: TensorImpl) -> tuple[TensorImpl, ...]:
        return tuple(filled(ids, 0, form.shape, i64) for form in self.infer(ids))


class WeightedSwiGLU(Op):
    name = _OP

    def infer(self, x: TensorImpl, *_: TensorImpl) -> TensorSpec:
        return spec_of((x.shape[0], x.shape[1] // 2), x.dtype)

    def primitive(self, *_: TensorImpl) -> Primitive:
        return prims.WeightedSwiGLU()

    def decompose(self, x: TensorImpl, weights: TensorImpl, order: TensorImpl) -> TensorImpl:
        return apply(_weighted_swiglu, *_factors(x, weights, order))

    def save(self, out: TensorImpl, *inputs: TensorImpl) -> Sequence[TensorImpl]:
        return inputs

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], *saved: TensorImpl) -> Sequence[Any]:
        return *bind(WeightedSwiGLUBackward(), contiguous(grad), *saved), None


class WeightedSwiGLUBackward(Op):
    name = _OP

    def infer(
        self, grad: TensorImpl, x: TensorImpl, weights: TensorImpl, order: TensorImpl
    ) -> tuple[TensorSpec, TensorSpec]:
        return spec_of(x.shape, x.dtype), spec_of(weights.shape, weights.dtype)

    def primitive(self, *_: TensorImpl) -> Primitive:
        return prims.WeightedSwiGLUBackward()

    def decompose(
        self, grad: TensorImpl, x: TensorImpl, weights: TensorImpl, order: TensorImpl
    ) -> tuple[TensorImpl, TensorImpl]:
        gate, up, weight = _factors(x, weights, order)
        halves = [
            apply(_gate_gradient, grad, gate, up, weight),
            apply(_weighted_swiglu, gate, grad, weight),
        ]
        terms = apply(_weighted_swiglu, gate, up, grad, dtype=x.dtype._compute)
        sums = cast(views.flatten(sum_to(terms, weight.shape)), weights.dtype)
        return cat(halves, 1), put(_CHOICES, filled(weights, 0), order, sums, accumulate=False)


def _factors(x: TensorImpl, weights: TensorImpl, order: TensorImpl) -> Sequence[TensorImpl]:
    gate, up = views.split(x, [x.shape[1] // 2] * 2, 1)
    return gate, up, views.unsqueeze(take(_CHOICES, weights, order), 1)


def _weighted_swiglu(gate: Expr, up: Expr, weight: Expr) -> Expr:
    return functions.silu(gate) * up * weight


def _gate_gradient(grad: Expr, gate: Expr, up: Expr, weight: Expr) -> Expr:
    sigmoid = functions.sigmoid(gate)
    return grad * weight * up * (sigmoid + functions.silu(gate) * (1 - sigmoid))
