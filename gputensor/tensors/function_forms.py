"""Ops as functions. Those of two tensors broadcast."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar, overload

from gputensor.core.dtypes import Kind, Scalar
from gputensor.core.layout import Shape
from gputensor.core.tensor import published
from gputensor.ops import matmul as matmul_op
from gputensor.ops.checks import ShapeLike, as_shape, broadcast_shapes, check_tensor, result_of
from gputensor.ops.indexing import joining
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.arithmetic import compute, pick
from gputensor.ops.pointwise.expression import ScalarOp
from gputensor.tensors.kinds import BoolTensor, FloatTensor, IntTensor, Tensor

T = TypeVar("T", bound=Tensor)
T_co = TypeVar("T_co", covariant=True)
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


class _OfFloats(Protocol[T_co]):
    def __call__(self, x: FloatTensor) -> T_co: ...


def _method_as_function(name: str) -> Any:
    def function(x: FloatTensor) -> Any:
        return getattr(_given(name, x), name)()

    return published(function, __name__, name, f"`x.{name}()`.")


exp: _OfFloats[FloatTensor] = _method_as_function("exp")
log: _OfFloats[FloatTensor] = _method_as_function("log")
sin: _OfFloats[FloatTensor] = _method_as_function("sin")
cos: _OfFloats[FloatTensor] = _method_as_function("cos")
tanh: _OfFloats[FloatTensor] = _method_as_function("tanh")
sqrt: _OfFloats[FloatTensor] = _method_as_function("sqrt")
rsqrt: _OfFloats[FloatTensor] = _method_as_function("rsqrt")
sigmoid: _OfFloats[FloatTensor] = _method_as_function("sigmoid")
relu: _OfFloats[FloatTensor] = _method_as_function("relu")
erf: _OfFloats[FloatTensor] = _method_as_function("erf")
floor: _OfFloats[FloatTensor] = _method_as_function("floor")
ceil: _OfFloats[FloatTensor] = _method_as_function("ceil")
log1p: _OfFloats[FloatTensor] = _method_as_function("log1p")
expm1: _OfFloats[FloatTensor] = _method_as_function("expm1")
isnan: _OfFloats[BoolTensor] = _method_as_function("isnan")
isinf: _OfFloats[BoolTensor] = _method_as_function("isinf")
isfinite: _OfFloats[BoolTensor] = _method_as_function("isfinite")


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
