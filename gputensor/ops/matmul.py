"""Matrix products."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, Literal

from gputensor.core.dtypes import AnyDType, Kind, f32
from gputensor.core.errors import DTypeError, KindError, ShapeError
from gputensor.core.layout import Layout, Shape, TensorSpec, broadcast, common_shape, spec_of
from gputensor.core.primitives import Matmul
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, broadcast_shapes, check_same_dtype, check_tensor
from gputensor.ops.indexing.views import reshape, squeeze, transpose, unsqueeze
from gputensor.ops.op import Op, Operands
from gputensor.ops.pointwise.elementwise import cast, filled

_EXACT, _TF32 = Matmul(allow_tf32=False), Matmul(allow_tf32=True)
_for_f32 = _EXACT


def set_matmul_precision(precision: Literal["f32", "tf32"]) -> None:
    """Let a GPU multiply f32 matrices on tensor cores, with 10-bit mantissas, or forbid it.

    The default is `"f32"`. The CPU always uses f32.
    """
    global _for_f32
    if precision not in ("f32", "tf32"):
        raise DTypeError(f"set_matmul_precision: use 'f32' or 'tf32', not {precision!r}")
    _for_f32 = _TF32 if precision == "tf32" else _EXACT


def tf32_allowed() -> bool:
    return _for_f32.allow_tf32


def matmul_for(dtype: AnyDType) -> Matmul:
    return _for_f32 if dtype is f32 else _EXACT


def matmul(a: R, b: R) -> R:
    if not (isinstance(a, TensorImpl) and isinstance(b, TensorImpl) and a._dtype is b._dtype):
        check_tensor("matmul", a)
        check_same_dtype("matmul", a, b)
    left, right = a._layout.shape, b._layout.shape
    if len(left) == len(right) > 1:  # `product`, written out for speed
        out: R = bind(_PRODUCTS[a._dtype is f32 and _for_f32.allow_tf32][False], a, b)
        return out
    _check_operands(a._dtype, left, right)
    if len(right) == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if len(right) == 2 and len(left) != 2:  # one tall product, and one sum in b's gradient
        rows = reshape(a, (prod(left[:-1]), left[-1]))
        return reshape(product(rows, b), (*left[:-1], right[1]))
    if len(left) == 1:
        return squeeze(product(unsqueeze(a, 0), b), -2)
    return product(a, b)


@lru_cache(maxsize=4096)
def _check_operands(dtype: AnyDType, left: Shape, right: Shape) -> None:
    if dtype.kind is Kind.BOOL:
        raise KindError("matmul: Bools do not multiply; convert them with cast_int()")
    if not left or not right:
        raise ShapeError(f"matmul: shapes {left} and {right} need a dim each; for scalars use *")
    inner = right[-2] if len(right) > 1 else right[0]
    if left[-1] != inner:
        raise ShapeError(
            f"matmul: shapes {left} and {right} do not meet: "
            f"the first has {left[-1]} columns and the second {inner} rows"
        )
    if common_shape(left[:-2], right[:-2]) is None:
        raise ShapeError(f"matmul: the batch dims of shapes {left} and {right} do not broadcast")


class Product(Op):
    """Of stacks of matrices of one dtype. `wide` leaves the product of halves in f32."""

    name = "matmul"
    allow_tf32: bool
    wide: bool

    def infer(self, a: TensorImpl, b: TensorImpl) -> TensorSpec:
        _check_operands(a._dtype, a.shape, b.shape)
        batch = broadcast_shapes(self.name, a.shape[:-2], b.shape[:-2])
        dtype = a._dtype._compute if self.wide else a._dtype
        return spec_of((*batch, a.shape[-2], b.shape[-1]), dtype)

    def primitive(self, a: TensorImpl, b: TensorImpl) -> Matmul | None:
        return Matmul(self.allow_tf32) if a.shape[-1] else None

    def operands(self, out: TensorImpl, a: TensorImpl, b: TensorImpl) -> Operands:
        batch = out.shape[:-2]
        inputs = [
            x if x.shape[:-2] == batch else alias(x, broadcast(x._layout, batch + x.shape[-2:]))
            for x in (a, b)
        ]
        return inputs, (out,), ()

    def forward(self, a: TensorImpl, b: TensorImpl) -> TensorImpl:
        out: TensorImpl = self.allocate(self.infer(a, b), (a, b))
        return filled(out, 0)

    def save(self, out: TensorImpl, a: TensorImpl, b: TensorImpl) -> Sequence[Any]:
        ways = [(_is_transposed(x._layout), x.shape[:-2] != out.shape[:-2]) for x in (a, b)]
        return a if b._requires_grad else None, b if a._requires_grad else None, a._dtype, *ways

    def vjp(
        self,
        grad: TensorImpl,
        needed: Sequence[bool],
        a: TensorImpl,
        b: TensorImpl,
        dtype: AnyDType,
        *ways: Any,
    ) -> Sequence[TensorImpl | None]:
        grad = cast(grad, dtype)
        return (
            _gradient(grad, transpose(b), *ways[0]) if needed[0] else None,
            _gradient(transpose(a), grad, *ways[1]) if needed[1] else None,
        )


_PRODUCTS = [[Product(tf32, wide) for wide in (False, True)] for tf32 in (False, True)]


def product(a: R, b: R, wide: bool = False) -> R:
    out: R = bind(_PRODUCTS[a._dtype is f32 and _for_f32.allow_tf32][wide], a, b)
    return out


def _is_transposed(x: Layout) -> bool:
    return x.strides[-2] == 1 and x.strides[-1] != 1


def _gradient(left: R, right: R, transposed: bool, summed: bool) -> R:
    """Laid out as its input is, so that the gradient of w in `x @ w.T` needs no copy."""
    if transposed:
        return transpose(product(transpose(right), transpose(left), wide=summed))
    return product(left, right, wide=summed)
