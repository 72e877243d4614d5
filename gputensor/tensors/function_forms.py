"""Ops as functions. Those of two tensors broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar, overload

from gputensor.core.dtypes import Kind, Scalar
from gputensor.core.layout import Shape
from gputensor.ops import matmul as matmul_op
from gputensor.ops.checks import ShapeLike, as_shape, broadcast_shapes, check_tensor, result_of
from gputensor.ops.indexing import joining
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.arithmetic import compute, pick
from gputensor.ops.pointwise.expression import ScalarOp
from gputensor.tensors.kinds import BoolTensor, FloatTensor, IntTensor, Tensor

T = TypeVar("T", bound=Tensor)
N = TypeVar("N", FloatTensor, IntTensor)


def cat(tensors: Sequence[T], dim: int = 0) -> T:
    """Tensors joined along a dim that they have, in new storage."""
    return joining.cat(tensors, dim)


def stack(tensors: Sequence[T], dim: int = 0) -> T:
    """Tensors of one shape joined along a new dim, in new storage."""
    return joining.stack(tensors, dim)


def broadcast_shape(a: ShapeLike, b: ShapeLike) -> Shape:
    """The shape that both broadcast to, or ShapeError."""
    op = "broadcast_shape"
    return broadcast_shapes(op, as_shape(op, a), as_shape(op, b))


def einsum(spec: str, *tensors: N) -> N:
    """Sums of products by labelled dims, as in `einsum("bij,bjk->bik", a, b)`.

    It follows NumPy, with `...` and repeated labels, and contracts from left to right.
    """
    return matmul_op.einsum(spec, tensors)


def matmul(a: N, b: N) -> N:
    """`a @ b`."""
    return matmul_op.matmul(a, b)


@overload
def where(mask: BoolTensor, on_true: T, on_false: T | Scalar) -> T: ...
@overload
def where(mask: BoolTensor, on_true: Scalar, on_false: T) -> T: ...
@overload
def where(mask: BoolTensor, on_true: bool, on_false: bool) -> BoolTensor: ...
@overload
def where(mask: BoolTensor, on_true: int, on_false: int) -> IntTensor: ...
@overload
def where(mask: BoolTensor, on_true: float, on_false: float) -> FloatTensor: ...
def where(mask: BoolTensor, on_true: Any, on_false: Any) -> Any:
    """`mask.pick(on_true, on_false)`."""
    return pick("where", mask, on_true, on_false)


def _extreme(entry: ScalarOp, a: Any, b: Any) -> Any:
    x, other = (a, b) if isinstance(a, Tensor) else (b, a)
    is_mask = isinstance(x, BoolTensor)
    check_tensor(entry.name, x, Kind.INT if is_mask else None)
    return compute(entry, x, other)


def maximum(a: N | float, b: N | float) -> N:
    """The greater of each pair; NaN wins. One side may be a number."""
    out: N = _extreme(functions.maximum, a, b)
    return out


def minimum(a: N | float, b: N | float) -> N:
    """The lesser of each pair; NaN wins. One side may be a number."""
    out: N = _extreme(functions.minimum, a, b)
    return out


def _given(op: str, x: T) -> T:
    check_tensor(op, x)
    return x


def exp(x: FloatTensor) -> FloatTensor:
    """`x.exp()`."""
    return _given("exp", x).exp()


def log(x: FloatTensor) -> FloatTensor:
    """`x.log()`."""
    return _given("log", x).log()


def sin(x: FloatTensor) -> FloatTensor:
    """`x.sin()`."""
    return _given("sin", x).sin()


def cos(x: FloatTensor) -> FloatTensor:
    """`x.cos()`."""
    return _given("cos", x).cos()


def tanh(x: FloatTensor) -> FloatTensor:
    """`x.tanh()`."""
    return _given("tanh", x).tanh()


def sqrt(x: FloatTensor) -> FloatTensor:
    """`x.sqrt()`."""
    return _given("sqrt", x).sqrt()


def rsqrt(x: FloatTensor) -> FloatTensor:
    """`x.rsqrt()`."""
    return _given("rsqrt", x).rsqrt()


def sigmoid(x: FloatTensor) -> FloatTensor:
    """`x.sigmoid()`."""
    return _given("sigmoid", x).sigmoid()


def relu(x: FloatTensor) -> FloatTensor:
    """`x.relu()`."""
    return _given("relu", x).relu()


def erf(x: FloatTensor) -> FloatTensor:
    """`x.erf()`."""
    return _given("erf", x).erf()


def floor(x: FloatTensor) -> FloatTensor:
    """`x.floor()`."""
    return _given("floor", x).floor()


def ceil(x: FloatTensor) -> FloatTensor:
    """`x.ceil()`."""
    return _given("ceil", x).ceil()


def log1p(x: FloatTensor) -> FloatTensor:
    """`x.log1p()`."""
    return _given("log1p", x).log1p()


def expm1(x: FloatTensor) -> FloatTensor:
    """`x.expm1()`."""
    return _given("expm1", x).expm1()


def isnan(x: FloatTensor) -> BoolTensor:
    """`x.isnan()`."""
    return _given("isnan", x).isnan()


def isinf(x: FloatTensor) -> BoolTensor:
    """`x.isinf()`."""
    return _given("isinf", x).isinf()


def isfinite(x: FloatTensor) -> BoolTensor:
    """`x.isfinite()`."""
    return _given("isfinite", x).isfinite()


def abs(x: N) -> N:
    """`x.abs()`."""
    return _given("abs", x).abs()


def sign(x: N) -> N:
    """`x.sign()`."""
    return _given("sign", x).sign()


def softmax(x: FloatTensor, dim: int) -> FloatTensor:
    """`x.softmax(dim)`."""
    return _given("softmax", x).softmax(dim)


def log_softmax(x: FloatTensor, dim: int) -> FloatTensor:
    """`x.log_softmax(dim)`."""
    return _given("log_softmax", x).log_softmax(dim)


def clamp(x: N, min: Any = None, max: Any = None) -> N:
    """`x.clamp(min, max)`."""
    return _given("clamp", x).clamp(min, max)


def zeros_like(x: T) -> T:
    """`x.zeros_like()`."""
    return _given("zeros_like", x).zeros_like()


def empty_like(x: T) -> T:
    """`gt.empty` with x's shape, dtype and device. It is contiguous, whatever x is."""
    out: T = result_of("empty_like", _given("empty_like", x).shape, x.dtype, x)
    return out


def ones_like(x: T) -> T:
    """`x.ones_like()`."""
    return _given("ones_like", x).ones_like()
