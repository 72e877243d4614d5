"""Ops as functions. Those of two tensors broadcast."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, overload

from gputensor.core.dtypes import Kind, Scalar, u8
from gputensor.core.errors import KindError
from gputensor.core.layout import Shape
from gputensor.core.tensor import published
from gputensor.ops import matmul as matmul_op
from gputensor.ops.checks import (
    Dims,
    ShapeLike,
    as_dims,
    as_scalar,
    as_shape,
    broadcast_shapes,
    check_same_dtype,
    check_tensor,
    python_number,
)
from gputensor.ops.indexing import gathering, views
from gputensor.ops.pointwise import expression, functions
from gputensor.ops.pointwise.arithmetic import compute, pick
from gputensor.ops.pointwise.expression import ScalarOp
from gputensor.ops.reductions import truth
from gputensor.tensors.arithmetic import SCALED, Arithmetic, division
from gputensor.tensors.kinds import BoolTensor, FloatTensor, IntTensor, Tensor
from gputensor.tensors.rearranging import Rearranging
from gputensor.tensors.reducing import Ranked, Reducing
from gputensor.tensors.shaping import Shaping
from gputensor.tensors.spelling import also_named, function_form

# isort: split
# Pickles of the first release name these here.
from gputensor.tensors.joining import cat, stack  # noqa: F401
from gputensor.tensors.like import empty_like, ones_like, zeros_like  # noqa: F401

T = TypeVar("T", bound=Tensor)
T_co = TypeVar("T_co", covariant=True)
N = TypeVar("N", FloatTensor, IntTensor)


def broadcast_shape(a: ShapeLike, b: ShapeLike) -> Shape:
    """The shape that both broadcast to, or ShapeError."""
    op = "broadcast_shape"
    return broadcast_shapes(op, as_shape(op, a), as_shape(op, b))


def einsum(spec: str, *tensors: N) -> N:
    """Sums of products by labelled dims, as in `einsum("bij,bjk->bik", a, b)`.

    It follows NumPy, with `...` and repeated labels, and contracts from left to right.
    """
    listed: Any = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors
    out: N = matmul_op.einsum(spec, listed)
    return out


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
@overload
def where(mask: Tensor) -> tuple[IntTensor, ...]: ...
@also_named(condition="mask", input="on_true", other="on_false")
def where(mask: Tensor, on_true: Any = None, on_false: Any = None) -> Any:
    """`mask.pick(on_true, on_false)`; or of a mask alone, `mask.nonzero(as_tuple=True)`."""
    if on_true is None and on_false is None:
        return nonzero(mask, as_tuple=True)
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


def _either(op: str, a: Any, b: Any) -> tuple[Any, Any]:
    """Two operands, of which the first may be a number, as a tensor and another."""
    if not isinstance(a, Tensor):
        check_tensor(op, b)
        a = b.new_full((), as_scalar(op, b.dtype, a))
    return a, b


def _scaled(formula: ScalarOp, a: Any, b: Any, alpha: Any) -> Any:
    a, b = _either(formula.name, a, b)
    check_tensor(formula.name, a, Kind.INT if isinstance(a, BoolTensor) else None)
    return compute(formula, a, b) if alpha == 1 else compute(SCALED[formula], a, b, alpha)


def add(input: N | float, other: N | float, *, alpha: float = 1) -> N:
    """input + alpha · other."""
    out: N = _scaled(expression.add, input, other, alpha)
    return out


def sub(input: N | float, other: N | float, *, alpha: float = 1) -> N:
    """input - alpha · other."""
    out: N = _scaled(expression.sub, input, other, alpha)
    return out


def rsub(input: N, other: N | float, *, alpha: float = 1) -> N:
    """other - alpha · input."""
    return sub(other, input, alpha=alpha)


def div(input: Tensor | float, other: Tensor | float, *, rounding_mode: str | None = None) -> Any:
    """input / other, which is f32 for Ints; or rounded, by "floor" or "trunc", in their dtype."""
    a, b = _either("div", input, other)
    if rounding_mode is None or isinstance(a, BoolTensor):
        return a / b
    return compute(division(a, rounding_mode), a, b)


class _Operator(Protocol):
    def __call__(self, input: N | float, other: N | float) -> N: ...


class _Comparison(Protocol):
    def __call__(self, input: Tensor | Scalar, other: Tensor | Scalar) -> BoolTensor: ...


def _operator_form(name: str, symbol: str, run: Callable[[Any, Any], Any]) -> Any:
    def function(input: Any, other: Any) -> Any:
        check_tensor(name, other if python_number(input) is not None else input)
        if python_number(other) is None:
            check_tensor(name, other, what="the other operand")
        return run(input, other)

    return published(function, __name__, name, f"`input {symbol} other`.")


mul: _Operator = _operator_form("mul", "*", operator.mul)
floor_divide: _Operator = _operator_form("floor_divide", "//", operator.floordiv)
pow: _Operator = also_named(exponent="other")(_operator_form("pow", "**", operator.pow))
eq: _Comparison = _operator_form("eq", "==", operator.eq)
ne: _Comparison = _operator_form("ne", "!=", operator.ne)
lt: _Comparison = _operator_form("lt", "<", operator.lt)
le: _Comparison = _operator_form("le", "<=", operator.le)
gt: _Comparison = _operator_form("gt", ">", operator.gt)
ge: _Comparison = _operator_form("ge", ">=", operator.ge)
subtract, multiply, divide, true_divide = sub, mul, div, div
not_equal, less, less_equal, greater, greater_equal = ne, lt, le, gt, ge


def _extreme_of(op: str, x: Any, dim: Any, keepdim: bool) -> Any:
    check_tensor(op, x)
    if isinstance(dim, Tensor):
        return _extreme(getattr(functions, f"{op}imum"), x, dim)
    if dim is None:
        return getattr(x, op)(None, keepdim)
    indices = getattr(x, f"arg{op}")(dim, keepdim=True)
    values = gathering.gather(x, indices, dim, unique=True)
    return Ranked(values, indices) if keepdim else Ranked(values.squeeze(dim), indices.squeeze(dim))


@overload
def max(input: N, dim: N | None = None) -> N: ...
@overload
def max(input: N, dim: int, keepdim: bool = False) -> Ranked[N, IntTensor]: ...
@also_named(other="dim", axis="dim")
def max(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """The greatest element; the greatest `values` along a dim and their `indices`; or `maximum`."""
    return _extreme_of("max", input, dim, keepdim)


@overload
def min(input: N, dim: N | None = None) -> N: ...
@overload
def min(input: N, dim: int, keepdim: bool = False) -> Ranked[N, IntTensor]: ...
@also_named(other="dim", axis="dim")
def min(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """The least element; the least `values` along a dim and their `indices`; or `minimum`."""
    return _extreme_of("min", input, dim, keepdim)


def var(
    input: FloatTensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> FloatTensor:
    """The variance, which divides by n - 1 as PyTorch's does. The method divides by n."""
    return _spread("var", input, dim, unbiased, keepdim, correction)


def std(
    input: FloatTensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> FloatTensor:
    """The square root of `gt.var`."""
    return _spread("std", input, dim, unbiased, keepdim, correction)


def _spread(
    op: str,
    x: FloatTensor,
    dim: Dims,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
) -> FloatTensor:
    check_tensor(op, x, Kind.FLOAT)
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = int(unbiased is None)
    dims = None if dim in ((), []) else dim
    out: FloatTensor = getattr(x, op)(dims, keepdim, correction=correction, unbiased=unbiased)
    return out


def _truth(op: str, x: Tensor, dim: Dims, keepdim: bool) -> BoolTensor:
    check_tensor(op, x)
    if x.dtype is u8:
        raise KindError(f"{op}: of u8 values PyTorch gives u8; make a mask with cast_bool()")
    return truth(op, x.cast_bool(), dim, keepdim)


def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> BoolTensor:
    """Whether no element over `dim` is 0."""
    return _truth("all", input, dim, keepdim)


def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> BoolTensor:
    """Whether some element over `dim` is not 0."""
    return _truth("any", input, dim, keepdim)


def allclose(
    input: T, other: T, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere. Unlike the method, it broadcasts."""
    check_tensor("allclose", input)
    if isinstance(input, FloatTensor) and isinstance(other, FloatTensor):
        return input.isclose(other, rtol, atol, equal_nan).all_all()
    check_same_dtype("allclose", input, other)
    return allclose(input.double(), other.double(), rtol, atol)


def split(tensor: T, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[T, ...]:
    """Views along a dim, of the listed sizes, or of one size and a shorter last."""
    check_tensor("split", tensor)
    return views.split(tensor, split_size_or_sections, dim)


def squeeze(input: T, dim: Dims = None) -> T:
    """A view without those of these dims, or of all dims, whose size is 1."""
    check_tensor("squeeze", input)
    return input.squeeze([d for d in as_dims("squeeze", input, dim) if input.shape[d] == 1])


class _OfFloats(Protocol[T_co]):
    def __call__(self, x: FloatTensor) -> T_co: ...


def _of_floats(method: Callable[[FloatTensor], T]) -> _OfFloats[T]:
    """`function_form`, typed so that its one argument may be named."""
    form: Any = function_form(method)
    out: _OfFloats[T] = form
    return out


exp = _of_floats(FloatTensor.exp)
log = _of_floats(FloatTensor.log)
sin = _of_floats(FloatTensor.sin)
cos = _of_floats(FloatTensor.cos)
tanh = _of_floats(FloatTensor.tanh)
sqrt = _of_floats(FloatTensor.sqrt)
rsqrt = _of_floats(FloatTensor.rsqrt)
sigmoid = _of_floats(FloatTensor.sigmoid)
relu = _of_floats(FloatTensor.relu)
erf = _of_floats(FloatTensor.erf)
floor = _of_floats(FloatTensor.floor)
ceil = _of_floats(FloatTensor.ceil)
round = function_form(FloatTensor.round)
log1p = _of_floats(FloatTensor.log1p)
expm1 = _of_floats(FloatTensor.expm1)
isnan = _of_floats(FloatTensor.isnan)
isinf = _of_floats(FloatTensor.isinf)
isfinite = _of_floats(FloatTensor.isfinite)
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

reshape = function_form(Shaping.reshape)
transpose = also_named(dim0="a", dim1="b")(function_form(Shaping.transpose))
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
take = function_form(Tensor.take)
take_along_dim = function_form(Tensor.take_along_dim)
index_copy = function_form(Tensor.index_copy)
index_fill = function_form(Tensor.index_fill)
index_put = function_form(Tensor.index_put)
index_reduce = function_form(Tensor.index_reduce)
scatter = function_form(Tensor.scatter)
scatter_reduce = function_form(Tensor.scatter_reduce)
select_scatter = function_form(Tensor.select_scatter)
slice_scatter = function_form(Tensor.slice_scatter)
diagonal_scatter = function_form(Tensor.diagonal_scatter)
masked_scatter = function_form(Tensor.masked_scatter)
masked_select = function_form(Tensor.masked_select)
nonzero = function_form(Tensor.nonzero)
argwhere = function_form(Tensor.argwhere)
equal = function_form(Tensor.equal)
is_floating_point = function_form(Tensor.is_floating_point)

t = function_form(Rearranging.t)
swapaxes = function_form(Rearranging.swapaxes)
swapdims = function_form(Rearranging.swapdims)
movedim = function_form(Rearranging.movedim)
moveaxis = function_form(Rearranging.moveaxis)
broadcast_to = function_form(Rearranging.broadcast_to)
ravel = function_form(Rearranging.ravel)
unflatten = function_form(Rearranging.unflatten)
select = function_form(Rearranging.select)
diagonal = function_form(Rearranging.diagonal)
diag_embed = function_form(Rearranging.diag_embed)
diagflat = function_form(Rearranging.diagflat)
tensor_split = function_form(Rearranging.tensor_split)
vsplit = function_form(Rearranging.vsplit)
hsplit = function_form(Rearranging.hsplit)
dsplit = function_form(Rearranging.dsplit)
split_with_sizes = function_form(Rearranging.split_with_sizes)
tile = function_form(Rearranging.tile)
roll = function_form(Rearranging.roll)
fliplr = function_form(Rearranging.fliplr)
flipud = function_form(Rearranging.flipud)
rot90 = function_form(Rearranging.rot90)

bernoulli = function_form(FloatTensor.bernoulli)

clamp_min = function_form(Arithmetic.clamp_min)
clamp_max = function_form(Arithmetic.clamp_max)
square = function_form(Arithmetic.square)

reciprocal = function_form(FloatTensor.recip, "reciprocal")
absolute, negative, clip = abs, neg, clamp
