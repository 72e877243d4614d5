"""Products with a frozen weight that is held in 4 bits. `primitives.py` describes its parts."""

from collections.abc import Sequence
from math import prod
from typing import Any

from gputensor.core import primitives as prims
from gputensor.core.dtypes import AnyDType, f64, i32
from gputensor.core.layout import Shape, TensorSpec, ceil_div, spec_of
from gputensor.core.primitives import NF4_BLOCK, NF4_PER_WORD, Primitive
from gputensor.core.tensor import TensorImpl
from gputensor.ops.bind import bind
from gputensor.ops.indexing.views import transpose
from gputensor.ops.matmul import product
from gputensor.ops.nn.linear_plus import linear_plus, spread, sum_spec
from gputensor.ops.op import Op, Operands, has_kernel
from gputensor.ops.pointwise.elementwise import contiguous

# Each row decodes the weight anew. With more, expanding it once is less work.
_MOST_DIRECT_ROWS = 4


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
