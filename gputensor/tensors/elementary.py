"""More elementwise methods, under PyTorch's names. Their operands broadcast, and may be numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, Self

from gputensor.core.dtypes import Kind, bf16, bool_, f16, f32, f64
from gputensor.core.errors import ArgumentError
from gputensor.core.tensor import Bools, TensorImpl, published
from gputensor.ops import checks
from gputensor.ops.bind import bind
from gputensor.ops.checks import R
from gputensor.ops.indexing.writes import Update
from gputensor.ops.pointwise import expression as ex
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise import special
from gputensor.ops.pointwise.arithmetic import compute, compute_in_place, compute_reflected
from gputensor.ops.pointwise.elementwise import apply, cast
from gputensor.ops.pointwise.expression import Formula, name_of
from gputensor.ops.precision import fitted, in_widest, promoted

_GREATEST = {
    f16: 65504.0,
    bf16: (2 - 2**-7) * 2.0**127,
    f32: (2 - 2**-23) * 2.0**127,
    f64: (2 - 2**-52) * 2.0**1023,
}


def _unary(formula: Formula, doc: str) -> Callable[[R], R]:
    def method(self: R) -> R:
        return compute(formula, self)

    return published(method, __name__, f"Elementary.{name_of(formula)}", doc)


def _binary(formula: Formula, doc: str) -> Callable[[R, R | float], R]:
    def method(self: R, other: R | float) -> R:
        return compute(formula, self, other)

    return published(method, __name__, f"Elementary.{name_of(formula)}", doc)


def _operands(formula: Formula, x: TensorImpl, *others: Any) -> list[Any]:
    x, *rest = promoted(x, *others)
    return [x, *(checks.as_operand(name_of(formula), x, other) for other in rest)]


def _applied(formula: Formula, x: R, *others: Any) -> R:
    out: R = apply(formula, *_operands(formula, x, *others))
    return out


def _update(formula: Formula, x: R, *others: Any) -> R:
    operands = [checks.as_operand(name_of(formula), x, fitted(other, x)) for other in others]
    out: R = bind(Update(f"{name_of(formula)}_", formula), x, *operands)
    return out


class Elementary(TensorImpl, Generic[Bools]):
    __slots__ = ()

    tan = _unary(special.tan, "The tangent, of radians.")
    asin = _unary(special.asin, "The inverse sine.")
    acos = _unary(special.acos, "The inverse cosine.")
    atan = _unary(special.atan, "The inverse tangent.")
    sinh = _unary(special.sinh, "The hyperbolic sine.")
    cosh = _unary(special.cosh, "The hyperbolic cosine.")
    asinh = _unary(special.asinh, "The inverse hyperbolic sine.")
    acosh = _unary(special.acosh, "The inverse hyperbolic cosine.")
    atanh = _unary(special.atanh, "The inverse hyperbolic tangent.")
    exp2 = _unary(special.exp2, "2ˣ.")
    log2 = _unary(special.log2, "The logarithm to base 2.")
    log10 = _unary(special.log10, "The logarithm to base 10.")
    trunc = _unary(special.trunc, "The nearest whole number toward 0.")
    frac = _unary(special.frac, "x - trunc(x).")
    deg2rad = _unary(special.deg2rad, "Degrees as radians.")
    rad2deg = _unary(special.rad2deg, "Radians as degrees.")
    sinc = _unary(special.sinc, "sin(πx) / πx, which is 1 at 0.")
    erfc = _unary(special.erfc, "1 - erf(x), accurate for large x.")
    erfinv = _unary(special.erfinv, "The inverse of `erf`.")
    lgamma = _unary(special.lgamma, "ln |Γ(x)|.")
    digamma = _unary(special.digamma, "The derivative of `lgamma`.")

    hypot = _binary(special.hypot, "√(x² + other²), without overflow.")
    copysign = _binary(special.copysign, "|x| with the sign of other.")
    xlogy = _binary(special.xlogy, "x · ln(other), which is 0 where x is.")
    logaddexp = _binary(special.logaddexp, "ln(exp(x) + exp(other)), without overflow.")
    logaddexp2 = _binary(special.logaddexp2, "`logaddexp` to base 2.")

    def atan2(self, other: Self | float) -> Self:
        """The angle of the point (other, x), from -π to π."""
        out: Self = compute(special.atan2, *in_widest(self, other))
        return out

    def ldexp(self, other: TensorImpl | float) -> Self:
        """x · 2 ** other, where other may be an Int tensor."""
        is_int = isinstance(other, TensorImpl) and other.dtype.kind is Kind.INT
        exponent = other if is_int else checks.as_operand("ldexp", self, other)
        out: Any = apply(special.ldexp, self, exponent)
        return out  # type: ignore[no-any-return]

    def logit(self, eps: float | None = None) -> Self:
        """ln(x / (1 - x)), with x first held within [eps, 1 - eps] if that is given."""
        if eps is None:
            return compute(special.logit, self)
        return compute(special.clamped_logit, self, eps, 1 - checks.as_scalar("logit", f64, eps))

    def lerp(self, end: Self, weight: Self | float) -> Self:
        """x + weight · (end - x)."""
        return compute(special.lerp, self, end, weight)

    def lerp_(self, end: Self, weight: Self | float) -> Self:
        """`lerp` in place."""
        return compute_in_place(special.lerp, self, end, weight)

    def addcmul(self, tensor1: Self, tensor2: Self, *, value: float = 1) -> Self:
        """x + value · tensor1 · tensor2."""
        out: Self = _applied(special.addcmul, *in_widest(self, tensor1, tensor2, value))
        return out

    def addcmul_(self, tensor1: Self, tensor2: Self, *, value: float = 1) -> Self:
        """`addcmul` in place."""
        return _update(special.addcmul, self, tensor1, tensor2, value)

    def addcdiv(self, tensor1: Self, tensor2: Self, *, value: float = 1) -> Self:
        """x + value · tensor1 / tensor2."""
        out: Self = _applied(special.addcdiv, *in_widest(self, tensor1, tensor2, value))
        return out

    def addcdiv_(self, tensor1: Self, tensor2: Self, *, value: float = 1) -> Self:
        """`addcdiv` in place."""
        return _update(special.addcdiv, self, tensor1, tensor2, value)

    def nan_to_num(
        self, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
    ) -> Self:
        """With numbers for NaN and the infinities: by default 0 and the dtype's extremes."""
        most = _GREATEST[self._dtype]
        defaults = (0.0, most, -most)
        numbers = [d if n is None else n for n, d in zip((nan, posinf, neginf), defaults)]
        return _applied(special.nan_to_num, self, *numbers)

    def isclose(
        self, other: Self, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Bools:
        """Where |x - other| ≤ atol + rtol · |other|. An infinity is close only to itself."""
        operands = _operands(special.isclose, self, other, rtol, atol, bool(equal_nan))
        if not (rtol >= 0 and atol >= 0):
            raise ArgumentError(f"isclose: rtol and atol must be at least 0, not {rtol} and {atol}")
        return self._where(special.isclose, *operands[1:])

    def signbit(self) -> Bools:
        """Where the sign bit is set, as it is in -0."""
        return self._where(special.signbit)

    def isposinf(self) -> Bools:
        """Where x is +inf."""
        return self._where(special.isposinf)

    def isneginf(self) -> Bools:
        """Where x is -inf."""
        return self._where(special.isneginf)

    def _where(self, test: Formula, *others: Any) -> Bools:
        operands: list[Any] = [self, *others]
        out: Bools = apply(test, *operands)
        return out


class NumberMath(TensorImpl):
    __slots__ = ()

    def remainder(self, other: Self | float) -> Self:
        """x % other, which has the sign of other."""
        return compute(fn.mod, self, other)

    def fmod(self, other: Self | float) -> Self:
        """The remainder that has the sign of x."""
        return compute(special.fmod if self._dtype._is_float else special.int_fmod, self, other)

    def fmax(self, other: Self | float) -> Self:
        """The greater of x and other. NaN loses."""
        return compute(special.fmax, self, other)

    def fmin(self, other: Self | float) -> Self:
        """The lesser of x and other. NaN loses."""
        return compute(special.fmin, self, other)

    def heaviside(self, values: Self | float) -> Self:
        """0 below zero, 1 above it, and `values` at it."""
        return compute(special.heaviside, self, values)


class Bitwise(TensorImpl):
    """For Ints and Bools."""

    __slots__ = ()

    def bitwise_and(self, other: Self | int) -> Self:
        """x & other."""
        return compute(ex.and_, self, other)

    def bitwise_or(self, other: Self | int) -> Self:
        """x | other."""
        return compute(ex.or_, self, other)

    def bitwise_xor(self, other: Self | int) -> Self:
        """x ^ other."""
        return compute(ex.xor, self, other)

    def bitwise_not(self) -> Self:
        """~x."""
        return compute(ex.not_ if self._dtype is bool_ else special.bitwise_not, self)


class IntBits(Bitwise):
    __slots__ = ()

    def bitwise_left_shift(self, other: Self | int) -> Self:
        """x << other. A count that is negative, or the dtype's width or more, gives 0."""
        return compute(special.left_shift, self, other)

    def bitwise_right_shift(self, other: Self | int) -> Self:
        """x >> other, keeping the sign. A count out of range shifts every bit out."""
        return compute(special.right_shift, self, other)

    def __and__(self, other: Self | int) -> Self:
        return compute(ex.and_, self, other)

    def __or__(self, other: Self | int) -> Self:
        return compute(ex.or_, self, other)

    def __xor__(self, other: Self | int) -> Self:
        return compute(ex.xor, self, other)

    def __lshift__(self, other: Self | int) -> Self:
        return compute(special.left_shift, self, other)

    def __rshift__(self, other: Self | int) -> Self:
        return compute(special.right_shift, self, other)

    def __invert__(self) -> Self:
        return self.bitwise_not()

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __rlshift__(self, other: int) -> Self:
        return compute_reflected(special.left_shift, self, other)

    def __rrshift__(self, other: int) -> Self:
        return compute_reflected(special.right_shift, self, other)

    def __iand__(self, other: Self | int) -> Self:
        return compute_in_place(ex.and_, self, other)

    def __ior__(self, other: Self | int) -> Self:
        return compute_in_place(ex.or_, self, other)

    def __ixor__(self, other: Self | int) -> Self:
        return compute_in_place(ex.xor, self, other)

    def __ilshift__(self, other: Self | int) -> Self:
        return compute_in_place(special.left_shift, self, other)

    def __irshift__(self, other: Self | int) -> Self:
        return compute_in_place(special.right_shift, self, other)


class Logical(TensorImpl, Generic[Bools]):
    """These take tensors of any dtypes, in which all but 0 is true."""

    __slots__ = ()

    def _of_truths(self, formula: Formula, *others: TensorImpl) -> Bools:
        for other in others:
            checks.check_tensor(f"logical_{name_of(formula)}", other, what="the other operand")
        out: Bools = apply(formula, *(cast(x, bool_) for x in (self, *others)))
        return out

    def logical_and(self, other: TensorImpl) -> Bools:
        """Where both are nonzero."""
        return self._of_truths(ex.and_, other)

    def logical_or(self, other: TensorImpl) -> Bools:
        """Where either is nonzero."""
        return self._of_truths(ex.or_, other)

    def logical_xor(self, other: TensorImpl) -> Bools:
        """Where just one is nonzero."""
        return self._of_truths(ex.xor, other)

    def logical_not(self) -> Bools:
        """Where x is zero."""
        return self._of_truths(ex.not_)
