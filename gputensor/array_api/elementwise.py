"""The standard's elementwise functions."""

from collections.abc import Callable
from typing import Any

from gputensor.array_api.promotion import promoted
from gputensor.core.tensor import published
from gputensor.ops.checks import as_scalar, check_tensor
from gputensor.ops.pointwise.elementwise import filled
from gputensor.tensors import BoolTensor, FloatTensor, Tensor

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "copysign",
    "cos",
    "cosh",
    "divide",
    "equal",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
    "hypot",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "positive",
    "pow",
    "remainder",
    "round",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trunc",
    "where",
]  # fmt: skip


def _unary(name: str, method: str | None = None, *arguments: Any) -> Callable[[Tensor], Any]:
    def function(x: Tensor, /) -> Any:
        check_tensor(name, x)
        return getattr(x, method or name)(*arguments)

    return published(function, __name__, name, f"`x.{method or name}`.")


def _rounding(name: str) -> Callable[[Tensor], Any]:
    def function(x: Tensor, /) -> Any:
        return getattr(x, name)() if isinstance(x, FloatTensor) else x.copy()

    return published(function, __name__, name, f"`x.{name}`, which leaves Ints as they are.")


def _binary(name: str, method: str | None = None) -> Callable[[Any, Any], Any]:
    def function(x1: Any, x2: Any, /) -> Any:
        a, b = promoted(x1, x2)
        if not isinstance(a, Tensor):
            a = filled(b, as_scalar(name, b.dtype, a), ())
        if isinstance(a, BoolTensor) and isinstance(b, bool):
            b = filled(a, b, ())
        return getattr(a, method or name)(b)

    return published(function, __name__, name, f"`x1.{method or name}(x2)`, promoting.")


abs = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
cos = _unary("cos")
cosh = _unary("cosh")
exp = _unary("exp")
expm1 = _unary("expm1")
log = _unary("log")
log1p = _unary("log1p")
log2 = _unary("log2")
log10 = _unary("log10")
logical_not = _unary("logical_not")
sign = _unary("sign")
signbit = _unary("signbit")
sin = _unary("sin")
sinh = _unary("sinh")
sqrt = _unary("sqrt")
tan = _unary("tan")
tanh = _unary("tanh")
negative = _unary("negative", "neg")
positive = _unary("positive", "__pos__")
square = _unary("square", "pow", 2)
bitwise_invert = _unary("bitwise_invert", "bitwise_not")

ceil = _rounding("ceil")
floor = _rounding("floor")
round = _rounding("round")
trunc = _rounding("trunc")

atan2 = _binary("atan2")
bitwise_and = _binary("bitwise_and")
bitwise_or = _binary("bitwise_or")
bitwise_xor = _binary("bitwise_xor")
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_right_shift = _binary("bitwise_right_shift")
copysign = _binary("copysign")
hypot = _binary("hypot")
logaddexp = _binary("logaddexp")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
remainder = _binary("remainder")
pow = _binary("pow")
add = _binary("add", "__add__")
subtract = _binary("subtract", "__sub__")
multiply = _binary("multiply", "__mul__")
divide = _binary("divide", "__truediv__")
floor_divide = _binary("floor_divide", "__floordiv__")
equal = _binary("equal", "__eq__")
not_equal = _binary("not_equal", "__ne__")
less = _binary("less", "__lt__")
less_equal = _binary("less_equal", "__le__")
greater = _binary("greater", "__gt__")
greater_equal = _binary("greater_equal", "__ge__")
maximum = _binary("maximum", "broadcast_maximum")
minimum = _binary("minimum", "broadcast_minimum")


def isnan(x: Tensor, /) -> BoolTensor:
    return x != x


def isinf(x: Tensor, /) -> BoolTensor:
    return x.isinf() if isinstance(x, FloatTensor) else x != x


def isfinite(x: Tensor, /) -> BoolTensor:
    return x.isfinite() if isinstance(x, FloatTensor) else x == x


def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    wide, low, high = promoted(x, min, max)
    return wide.clamp(low, high).cast(x.dtype)


def where(condition: BoolTensor, x1: Any, x2: Any, /) -> Any:
    return condition.pick(*promoted(x1, x2))
