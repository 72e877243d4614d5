"""The rarer elementwise functions: trigonometric, special and bitwise ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gputensor.core import host_math
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.expression import Expr, ScalarOp, as_expr, eq, pick
from gputensor.ops.pointwise.functions import abs_, exp, isinf, isnan, ln

_LN2 = math.log(2)
_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _from_libdevice(name: str, numpy: Any, gradient: Callable[..., Expr]) -> ScalarOp:
    triton = f"libdevice.{name}({{0}})"
    return ScalarOp(name, numpy, triton, derivative=lambda g, y, x: (gradient(g, y, x),))


def _one_minus_square(x: Expr) -> Expr:
    return (1 - x) * (1 + x)  # which does not cancel near ±1


def _over(x: Expr, length: Expr) -> Expr:
    """x / length, and 0 at the origin."""
    return x / pick(eq(length, 0), math.inf, length)


def _atan2_derivative(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    length = hypot(a, b)
    return g * _over(_over(b, length), length), -g * _over(_over(a, length), length)


def _logaddexp_derivative(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    gap = pick(eq(a, b) & isinf(a), 0, a - b)
    return g * fn.sigmoid(gap), g * fn.sigmoid(-gap)


tan = _from_libdevice("tan", np.tan, lambda g, y, x: g * (1 + y * y))
asin = _from_libdevice("asin", np.arcsin, lambda g, y, x: g * fn.rsqrt(_one_minus_square(x)))
acos = _from_libdevice("acos", np.arccos, lambda g, y, x: -g * fn.rsqrt(_one_minus_square(x)))
atan = _from_libdevice("atan", np.arctan, lambda g, y, x: g / (1 + x * x))
sinh: ScalarOp = _from_libdevice("sinh", np.sinh, lambda g, y, x: g * cosh(x))
cosh: ScalarOp = _from_libdevice("cosh", np.cosh, lambda g, y, x: g * sinh(x))
asinh = _from_libdevice("asinh", np.arcsinh, lambda g, y, x: g / hypot(x, 1))
acosh = _from_libdevice("acosh", np.arccosh, lambda g, y, x: g * fn.rsqrt(x - 1) * fn.rsqrt(x + 1))
atanh = _from_libdevice("atanh", np.arctanh, lambda g, y, x: g / _one_minus_square(x))
exp2 = _from_libdevice("exp2", np.exp2, lambda g, y, x: g * y * _LN2)
log2 = _from_libdevice("log2", np.log2, lambda g, y, x: g / x * (1 / _LN2))
log10 = _from_libdevice("log10", np.log10, lambda g, y, x: g / x * (1 / math.log(10)))
erfc = _from_libdevice("erfc", host_math.erfc, lambda g, y, x: g * -_ERF_SLOPE * exp(-(x * x)))
erfinv = _from_libdevice("erfinv", host_math.erfinv, lambda g, y, x: g * exp(y * y) / _ERF_SLOPE)
lgamma = _from_libdevice("lgamma", host_math.lgamma, lambda g, y, x: g * digamma(x))
ndtri = ScalarOp(
    "ndtri",
    host_math.ndtri,
    "libdevice.normcdfinv({0})",
    derivative=lambda g, y, x: (g * math.sqrt(math.tau) * exp(0.5 * y * y),),
)
trunc = ScalarOp("trunc", np.trunc, "libdevice.trunc({0})")
hypot: ScalarOp = ScalarOp(
    "hypot",
    np.hypot,
    "libdevice.hypot({0}, {1})",
    derivative=lambda g, y, a, b: (g * _over(a, y), g * _over(b, y)),
)
atan2 = ScalarOp("atan2", np.arctan2, "libdevice.atan2({0}, {1})", derivative=_atan2_derivative)
copysign: ScalarOp = ScalarOp(
    "copysign",
    np.copysign,
    "libdevice.copysign({0}, {1})",
    derivative=lambda g, y, a, b: (g * fn.sign(a) * copysign(1, b), None),
)
fmod = ScalarOp(
    "fmod",
    np.fmod,
    "libdevice.fmod({0}, {1})",
    derivative=lambda g, y, a, b: (g, -g * fn.round_((a - y) / b)),
)
logaddexp = ScalarOp(
    "logaddexp",
    np.logaddexp,
    "tl.maximum({0}, {1}) + "
    "libdevice.log1p(libdevice.exp(tl.where({0} == {1}, 0.0, -tl.abs({0} - {1}))))",
    derivative=_logaddexp_derivative,
)
left_shift = ScalarOp("left_shift", np.left_shift, "scalar_math.shift_left({0}, {1})")
right_shift = ScalarOp("right_shift", np.right_shift, "scalar_math.shift_right({0}, {1})")


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The lowest power comes first."""
    total = as_expr(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


_BERNOULLI_TERMS = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)


def digamma(x: Expr) -> Expr:
    """Reflected to above 0, then moved up by 10, where the asymptotic series is good to f64."""
    negative = x < 0
    z = pick(negative, 1 - x, x)
    inverse = 1 / (z + 10)
    square = inverse * inverse
    total = ln(z + 10) - 0.5 * inverse - square * _polynomial(square, _BERNOULLI_TERMS)
    for step in range(9, 0, -1):
        total = total - 1 / (z + step)
    turn = pick(negative, x - fn.round_(x), 0.25)
    reflection = pick(eq(turn, 0), math.nan, math.pi / tan(math.pi * turn))
    return total - 1 / z - pick(negative, reflection, 0)


def sinc(x: Expr) -> Expr:
    """A series near 0, where the quotient's derivatives would cancel."""
    angle = math.pi * x
    near = abs_(angle) < 0.5
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]
    far = pick(near, 1, x)
    sine = fn.sin(math.pi * (far - 2 * fn.round_(0.5 * far)))
    return pick(near, _polynomial(fn.sqr(pick(near, angle, 0)), terms), sine / math.pi / far)


def ndtr(x: Expr) -> Expr:
    return 0.5 * erfc(x * -math.sqrt(0.5))


def frac(x: Expr) -> Expr:
    return x - trunc(x)


def deg2rad(x: Expr) -> Expr:
    return x * (math.pi / 180)


def rad2deg(x: Expr) -> Expr:
    return x * (180 / math.pi)


def logit(x: Expr) -> Expr:
    """Near 1/2 the odds round to 1, so there it takes their excess over 1."""
    low = x < 0.25
    return pick(low, ln(x / (1 - x)), fn.log1p(pick(low, 0, (2 * x - 1) / (1 - x))))


def clamped_logit(x: Expr, low: Expr, high: Expr) -> Expr:
    return logit(pick(x < low, low, pick(x > high, high, x)))


def xlogy(x: Expr, y: Expr) -> Expr:
    return x * ln(pick(eq(x, 0) & ((y <= 0) | isinf(y)), 1, y))


def xlog1py(x: Expr, y: Expr) -> Expr:
    return x * fn.log1p(pick(eq(x, 0) & ((y <= -1) | isinf(y)), 0, y))


def entr(x: Expr) -> Expr:
    return pick(x < 0, -math.inf, pick(eq(x, 0), 0, -x * ln(x)))


def logaddexp2(a: Expr, b: Expr) -> Expr:
    return logaddexp(a * _LN2, b * _LN2) / _LN2


def ldexp(x: Expr, exponent: Expr) -> Expr:
    """In two steps, since the power alone may overflow."""
    half = trunc(0.5 * pick(isinf(exponent), 0, exponent))
    return x * exp2(half) * exp2(exponent - half)


def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """From the nearer end, so that both ends are exact."""
    span = end - start
    return pick(abs_(weight) < 0.5, start + weight * span, end - span * (1 - weight))


def addcmul(x: Expr, a: Expr, b: Expr, value: Expr) -> Expr:
    return x + value * a * b


def addcdiv(x: Expr, a: Expr, b: Expr, value: Expr) -> Expr:
    return x + value * a / b


def nan_to_num(x: Expr, nan: Expr, high: Expr, low: Expr) -> Expr:
    return pick(isnan(x), nan, pick(isposinf(x), high, pick(isneginf(x), low, x)))


def fmax(a: Expr, b: Expr) -> Expr:
    return pick((a >= b) | isnan(b), a, b)


def fmin(a: Expr, b: Expr) -> Expr:
    return pick((a <= b) | isnan(b), a, b)


def heaviside(x: Expr, at_zero: Expr) -> Expr:
    return pick(eq(x, 0), at_zero, pick(x > 0, 1, 0))


def signbit(x: Expr) -> Expr:
    return copysign(1, x) < 0


def isposinf(x: Expr) -> Expr:
    return eq(x, math.inf)


def isneginf(x: Expr) -> Expr:
    return eq(x, -math.inf)


def isclose(a: Expr, b: Expr, rtol: Expr, atol: Expr, equal_nan: Expr) -> Expr:
    gap = abs_(a - b)
    near = fn.isfinite(gap) & (gap <= atol + rtol * abs_(b))
    return eq(a, b) | near | (isnan(a) & isnan(b) & (equal_nan > 0))


def int_fmod(a: Expr, b: Expr) -> Expr:
    return a - fn.int_div(a, b) * b


def bitwise_not(x: Expr) -> Expr:
    return -x - 1  # which wraps to the complement, signed or not
