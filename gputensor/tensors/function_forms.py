"""Ops as functions. Those of two tensors broadcast."""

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
from gputensor.tensors.arithmetic import Arithmetic
from gputensor.tensors.kinds import BoolTensor, FloatTensor, IntTensor, Tensor
from gputensor.tensors.reducing import Reducing
from gputensor.tensors.shaping import Shaping
from gputensor.tensors.spelling import function_form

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


exp = function_form(FloatTensor.exp)
log = function_form(FloatTensor.log)
sin = function_form(FloatTensor.sin)
cos = function_form(FloatTensor.cos)
tanh = function_form(FloatTensor.tanh)
sqrt = function_form(FloatTensor.sqrt)
rsqrt = function_form(FloatTensor.rsqrt)
sigmoid = function_form(FloatTensor.sigmoid)
relu = function_form(FloatTensor.relu)
erf = function_form(FloatTensor.erf)
floor = function_form(FloatTensor.floor)
ceil = function_form(FloatTensor.ceil)
round = function_form(FloatTensor.round)
log1p = function_form(FloatTensor.log1p)
expm1 = function_form(FloatTensor.expm1)
isnan = function_form(FloatTensor.isnan)
isinf = function_form(FloatTensor.isinf)
isfinite = function_form(FloatTensor.isfinite)
softmax = function_form(FloatTensor.softmax)
log_softmax = function_form(FloatTensor.log_softmax)
mean = function_form(FloatTensor.mean)
logsumexp = function_form(FloatTensor.logsumexp)

abs = function_form(Arithmetic.abs)
sign = function_form(Arithmetic.sign)
neg = function_form(Arithmetic.neg)
clamp = function_form(Arithmetic.clamp)

sum = function_form(Reducing.sum)
prod = function_form(Reducing.prod)
cumsum = function_form(Reducing.cumsum)
argmax = function_form(Reducing.argmax)
argmin = function_form(Reducing.argmin)
sort = function_form(Reducing.sort)
argsort = function_form(Reducing.argsort)
topk = function_form(Reducing.topk)

all = function_form(BoolTensor.all)
any = function_form(BoolTensor.any)

reshape = function_form(Shaping.reshape)
transpose = function_form(Shaping.transpose)
permute = function_form(Shaping.permute)
narrow = function_form(Shaping.narrow)
unsqueeze = function_form(Shaping.unsqueeze)
flatten = function_form(Shaping.flatten)
unbind = function_form(Shaping.unbind)
chunk = function_form(Shaping.chunk)
flip = function_form(Shaping.flip)
repeat_interleave = function_form(Shaping.repeat_interleave)

gather = function_form(Tensor.gather)
index_select = function_form(Tensor.index_select)
index_add = function_form(Tensor.index_add)
scatter_add = function_form(Tensor.scatter_add)
masked_fill = function_form(Tensor.masked_fill)
clone = function_form(Tensor.clone)
detach = function_form(Tensor.detach)
numel = function_form(Tensor.numel)
