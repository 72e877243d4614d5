"""Products with a frozen weight that is held in 4 bits. `primitives.py` describes its parts."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from gputensor.core import primitives as prims
from gputensor.core.dtypes import AnyDType, f64, i32
from gputensor.core.layout import Shape, TensorSpec, ceil_div, spec_of
from gputensor.core.primitives import NF4_BLOCK, NF4_PER_WORD, Primitive, Routing
from gputensor.core.tensor import TensorImpl
from gputensor.ops.bind import bind
from gputensor.ops.checks import R
from gputensor.ops.indexing.views import transpose
from gputensor.ops.matmul import product
from gputensor.ops.nn.linear_plus import linear_plus, spread, sum_spec
from gputensor.ops.nn.ragged_matmul import TRANSPOSED, ragged_product
from gputensor.ops.op import Op, Operands, has_kernel
from gputensor.ops.pointwise.elementwise import contiguous

# Each row decodes the weight anew. With more, expanding it once is less work.
_MOST_DIRECT_ROWS = 4


class Packed(NamedTuple):
    """A weight in 4 bits."""

    shape: Shape
    like: TensorImpl  # has the dtype that the weight is expanded to, and its device
    parts: tuple[TensorImpl, ...]


def quantize(weight: TensorImpl, levels: TensorImpl) -> tuple[Any, Any]:
    codes, scales = bind(Quantize(), contiguous(weight), levels)
    return codes, scales


def dequantize(weight: Packed) -> Any:
    return bind(Dequantize(weight.shape, weight.like.dtype), *weight.parts)


def linear_nf4(x: R, weight: Packed, *addends: TensorImpl) -> R:
    out: R = bind(LinearNF4(weight.shape, False), x, *weight.parts, *addends)
    return out


def packed_shapes(shape: Shape) -> tuple[Shape, Shape]:
    """Of the codes and the scales of a weight of this shape."""
    blocks = ceil_div(prod(shape), NF4_BLOCK)
    return (blocks, NF4_BLOCK // NF4_PER_WORD), (blocks,)


class Quantize(Op):
    name = "quantize_nf4"

    def infer(self, weight: TensorImpl, levels: TensorImpl) -> tuple[TensorSpec, ...]:
        return tuple(spec_of(shape, i32) for shape in packed_shapes(weight.shape))

    def primitive(self, *_: TensorImpl) -> Primitive:
        return prims.QuantizeNF4()


class Dequantize(Op):
    name = "dequantize_nf4"
    shape: Shape
    dtype: AnyDType

    def infer(self, *_: TensorImpl) -> TensorSpec:
        return spec_of(self.shape, self.dtype)

    def primitive(self, *_: TensorImpl) -> Primitive:
        return prims.DequantizeNF4()


class Matvec(Op):
    name = "linear_nf4"
    outputs: int

    def infer(self, x: TensorImpl, *_: TensorImpl) -> TensorSpec:
        return spec_of((x.shape[0], self.outputs), x.dtype)

    def primitive(self, *_: TensorImpl) -> Primitive:
        return prims.MatvecNF4()

    def operands(self, out: TensorImpl, *inputs: TensorImpl) -> Operands:
        return (*inputs[:4], *spread(inputs[4:], out)), (out,), ()


class LinearNF4(Op):
    """x @ weight.T + the addends, of a checked matrix, or going `backward` x @ weight.

    The inputs are x, the weight's three parts, and any addends. The expanded weight lasts for
    one product: only its parts are saved.
    """

    name = "linear_nf4"
    shape: Shape
    backward: bool

    def infer(self, x: TensorImpl, *others: TensorImpl) -> TensorSpec:
        return sum_spec(x, self.shape[self.backward], others[3:])

    def forward(self, x: TensorImpl, *others: TensorImpl) -> Any:
        parts, addends = others[:3], others[3:]
        (rows, width), direct = x.shape, not self.backward and x.dtype is not f64
        is_small = rows <= _MOST_DIRECT_ROWS and width % NF4_BLOCK == 0
        if direct and is_small and has_kernel(prims.MatvecNF4(), x):
            return bind(Matvec(self.shape[0]), contiguous(x), *parts, *addends)
        weight = bind(Dequantize(self.shape, x.dtype), *parts)
        if addends:
            return linear_plus(x, weight, *addends)
        return product(x, weight if self.backward else transpose(weight))

    def save(self, out: TensorImpl, x: TensorImpl, *others: TensorImpl) -> Sequence[Any]:
        return others[:3]

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], *parts: TensorImpl) -> Sequence[Any]:
        turned = LinearNF4(self.shape, not self.backward)
        grad_x = bind(turned, grad, *parts) if needed[0] else None
        return grad_x, None, None, None, *(grad for _ in needed[4:])


class RaggedNF4(Op):
    """`ragged_product` with the transposes of a stack of weights, or going `backward` with them.

    The inputs are x, the ends, the order and the stack's three parts. As in `LinearNF4`, the
    expanded stack lasts for one product.
    """

    name: str
    shape: Shape
    backward: bool
    routing: Routing
    share: int

    def infer(
        self, x: TensorImpl, ends: TensorImpl, order: TensorImpl, *_: TensorImpl
    ) -> TensorSpec:
        rows = order.shape[0] // (self.share if self.routing == "scatter" else 1)
        return spec_of((rows, self.shape[1 + self.backward]), x.dtype)

    def forward(
        self, x: TensorImpl, ends: TensorImpl, order: TensorImpl, *parts: TensorImpl
    ) -> Any:
        stack = bind(Dequantize(self.shape, x.dtype), *parts)
        right = stack if self.backward else transpose(stack)
        return ragged_product(self.name, x, right, ends, order, self.routing, self.share)

    def save(self, out: TensorImpl, x: TensorImpl, *others: TensorImpl) -> Sequence[Any]:
        return others

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], *others: TensorImpl) -> Sequence[Any]:
        back = TRANSPOSED[self.routing]
        turned = RaggedNF4(self.name, self.shape, not self.backward, back, self.share)
        return bind(turned, grad, *others), *(None for _ in others)
