"""The elementwise functions: entries, which each backend computes, and formulas made of them."""

import math

import numpy as np

from gputensor.core.errors import zero_divisor
from gputensor.ops.pointwise import numpy_forms
from gputensor.ops.pointwise.expression import Expr, ScalarOp, checked, eq, ne, pick

exp: ScalarOp = ScalarOp("exp", np.exp, "libdevice.exp({0})", derivative=lambda g, y, x: (g * y,))
expm1 = ScalarOp(
    "expm1", np.expm1, "libdevice.expm1({0})", derivative=lambda g, y, x: (g * exp(x),)
)
ln = ScalarOp("ln", np.log, "libdevice.log({0})", derivative=lambda g, y, x: (g / x,))
log1p = ScalarOp(
    "log1p",
    np.log1p,
    "libdevice.log1p({0})",
    derivative=lambda g, y, x: (g / (x + 1),),
    in_epilogue="quick_math.log1p({0})",
)
sin: ScalarOp = ScalarOp(
    "sin", np.sin, "libdevice.sin({0})", derivative=lambda g, y, x: (g * cos(x),)
)
cos: ScalarOp = ScalarOp(
    "cos", np.cos, "libdevice.cos({0})", derivative=lambda g, y, x: (-g * sin(x),)
)
tanh = ScalarOp(
    "tanh",
    np.tanh,
    "libdevice.tanh({0})",
    derivative=lambda g, y, x: (g * (1 - y * y),),
    in_epilogue="quick_math.tanh({0})",
)
erf = ScalarOp(
    "erf",
    numpy_forms.erf,
    "libdevice.erf({0})",
    derivative=lambda g, y, x: (g * (2 / math.sqrt(math.pi)) * exp(-(x * x)),),
)
normal_cdf = ScalarOp(
    "normal_cdf",
    numpy_forms.normal_cdf,
    f"0.5 + 0.5 * libdevice.erf({{0}} * tl.full((), {math.sqrt(0.5)}, {{0}}.dtype))",
    derivative=lambda g, y, x: (g * (exp(x * x * -0.5) * (1 / math.sqrt(math.tau))),),
    in_epilogue=f"quick_math.sigmoid_of_series({{0}}, {numpy_forms.LOGIT_OF_NORMAL_CDF}, 32.0)",
)
sqrt = ScalarOp(
    "sqrt",
    np.sqrt,
    "scalar_math.square_root({0})",
    derivative=lambda g, y, x: (g / (2 * y),),
    in_epilogue="quick_math.square_root({0})",
)
# For norms and standard deviations, whose gradient at zero is taken as 0 and not as NaN.
norm_sqrt = ScalarOp(
    "sqrt",
    sqrt.numpy,
    sqrt.triton,
    derivative=lambda g, y, x: (pick(eq(y, 0), 0, g) / pick(eq(y, 0), 1, 2 * y),),
    in_epilogue=sqrt.in_epilogue,
)
rsqrt = ScalarOp(
    "rsqrt",
    lambda x: 1 / np.sqrt(x),
    "libdevice.rsqrt({0})",
    derivative=lambda g, y, x: (-0.5 * g * y * y * y,),
)
sigmoid: ScalarOp = ScalarOp(
    "sigmoid",
    numpy_forms.sigmoid,
    "1.0 / (1.0 + libdevice.exp(-{0}))",
    derivative=lambda g, y, x: (g * y * (1 - y),),
    in_epilogue="quick_math.sigmoid({0})",
)
softplus = ScalarOp(
    "softplus",
    lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "tl.maximum({0}, 0.0) + libdevice.log1p(libdevice.exp(-tl.abs({0})))",
    derivative=lambda g, y, x: (g * sigmoid(x),),
    in_epilogue="tl.maximum({0}, 0.0) + quick_math.log1p(libdevice.exp(-tl.abs({0})))",
)

floor = ScalarOp("floor", np.floor, "libdevice.floor({0})")
ceil = ScalarOp("ceil", np.ceil, "libdevice.ceil({0})")
round_ = ScalarOp("round", np.rint, "libdevice.rint({0})")
sign = ScalarOp(
    "sign",
    np.sign,
    "tl.where({0} != {0}, {0}, ({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype))",
    "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
)
abs_ = ScalarOp("abs", np.abs, "tl.abs({0})", derivative=lambda g, y, x: (g * sign(x),))

_MAXIMUM = "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)"
_MINIMUM = "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)"


def _share(grad: Expr, loses: Expr, ties: Expr) -> Expr:
    return pick(loses, 0, pick(ties, 0.5 * grad, grad))


maximum = ScalarOp(
    "maximum",
    np.maximum,
    _MAXIMUM,
    derivative=lambda g, y, a, b: (_share(g, a < b, eq(a, b)), _share(g, b < a, eq(a, b))),
)
minimum = ScalarOp(
    "minimum",
    np.minimum,
    _MINIMUM,
    derivative=lambda g, y, a, b: (_share(g, a > b, eq(a, b)), _share(g, b > a, eq(a, b))),
)
# The same values, but on the bound the gradient goes wholly to the bound.
clamp_min = ScalarOp(
    "clamp",
    np.maximum,
    _MAXIMUM,
    derivative=lambda g, y, x, low: (pick(x <= low, 0, g), pick(x <= low, g, 0)),
)
clamp_max = ScalarOp(
    "clamp",
    np.minimum,
    _MINIMUM,
    derivative=lambda g, y, x, high: (pick(x >= high, 0, g), pick(x >= high, g, 0)),
)
# It keeps its result for the gradient, which the next layer keeps anyway.
relu = ScalarOp(
    "relu",
    numpy_forms.relu,
    _MAXIMUM.replace("{1}", "0.0"),
    derivative=lambda g, y, x: (pick(y <= 0, 0, g),),
)


def _power_derivative(g: Expr, y: Expr, x: Expr, e: Expr) -> tuple[Expr, Expr]:
    # x ** 0 is flat even at 0, where 0 * x ** -1 would be NaN. So is 0 ** e, where ln(x) is -inf.
    lowered = pick(eq(e, 0) & ~isfinite(1 / x), 1, e - 1)
    base = pick(eq(x, 0) & (e >= 0), 1, x)
    return g * e * power(x, lowered), g * power(base, e) * ln(base)


power: ScalarOp = ScalarOp(
    "pow",
    numpy_forms.power,
    "libdevice.pow({0}, {1})",
    "scalar_math.power_int({0}, {1})",
    _power_derivative,
)
floor_div = ScalarOp(
    "floor_div",
    np.floor_divide,
    "scalar_math.floor_divmod_float({0}, {1})[0]",
    "scalar_math.floor_divmod_int({0}, {1})[0]",
)
mod = ScalarOp(
    "mod",
    np.mod,
    "scalar_math.floor_divmod_float({0}, {1})[1]",
    "scalar_math.floor_divmod_int({0}, {1})[1]",
    lambda g, y, a, b: (g, -g * floor_div(a, b)),
)
trunc_div = ScalarOp(
    "div", lambda a, b: (a - np.fmod(a, b)) // b, "scalar_math.truncated_divide({0}, {1})"
)


def _divisor(dividend: Expr, divisor: Expr) -> Expr:
    is_zero = eq(divisor, 0)
    return checked(pick(is_zero, 1, divisor), is_zero, zero_divisor, dividend, divisor)


def int_div(a: Expr, b: Expr) -> Expr:
    return trunc_div(a, _divisor(a, b))


def int_floor_div(a: Expr, b: Expr) -> Expr:
    return floor_div(a, _divisor(a, b))


def int_mod(a: Expr, b: Expr) -> Expr:
    return mod(a, _divisor(a, b))


def copy(x: Expr) -> Expr:
    return x


def sqr(x: Expr) -> Expr:
    return x * x


def cube(x: Expr) -> Expr:
    return x * x * x


def recip(x: Expr) -> Expr:
    return 1 / x


def affine(x: Expr, scale: Expr, shift: Expr) -> Expr:
    return x * scale + shift


def clamp(x: Expr, low: Expr, high: Expr) -> Expr:
    return clamp_max(clamp_min(x, low), high)


def leaky_relu(x: Expr, negative_slope: Expr) -> Expr:
    return pick(x > 0, x, x * negative_slope)


def silu(x: Expr) -> Expr:
    return x * sigmoid(x)


def gelu(x: Expr) -> Expr:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper, and does not cancel below zero."""
    slope = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (slope + slope * 0.044715 * sqr(x)))


def gelu_erf(x: Expr) -> Expr:
    return x * normal_cdf(x)


def isnan(x: Expr) -> Expr:
    return ne(x, x)


def isinf(x: Expr) -> Expr:
    return eq(abs_(x), math.inf)


def isfinite(x: Expr) -> Expr:
    return abs_(x) < math.inf
