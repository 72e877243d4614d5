"""Arithmetic that Float and Int tensors share.

Operators and `broadcast_` methods broadcast. The plain named methods demand equal shapes, and those
that end in `_` write in place and give the tensor back.
"""

from __future__ import annotations

from typing import Any, Generic, NoReturn, Self, TypeVar

from gputensor.core.dtypes import Kind, f32
from gputensor.core.errors import KindError
from gputensor.core.tensor import Floats, TensorImpl
from gputensor.ops import checks
from gputensor.ops.matmul import matmul
from gputensor.ops.pointwise import expression as ex
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.arithmetic import (
    compute,
    compute_in_place,
    compute_reflected,
    number,
    same_shape,
)
from gputensor.ops.pointwise.elementwise import apply, copy
from gputensor.ops.pointwise.expression import Expr, Formula
from gputensor.ops.precision import widened
from gputensor.tensors.reading import only_element

Number = TypeVar("Number", int, float)


_SMALL_POWERS: dict[float, Formula] = {0.5: fn.sqrt, 2: fn.sqr, 3: fn.cube}


def _power_form(x: TensorImpl, exponent: Any) -> tuple[Formula, list[Any]]:
    """The formula and the other operands of x ** exponent."""
    if isinstance(exponent, TensorImpl):
        return fn.power, [exponent]
    exponent = checks.as_scalar("pow", x._dtype, exponent, in_range=False)
    if exponent < 0 and x._dtype.kind is Kind.INT:
        raise KindError(f"pow: an Int tensor has no power {exponent}; convert it with cast_float()")
    if exponent in _SMALL_POWERS:
        return _SMALL_POWERS[exponent], []
    return fn.power, [exponent]


def _clamp_form(low: Any, high: Any) -> tuple[Formula, list[Any]]:
    """The formula and the other operands of clamping x."""
    if low is None and high is None:
        return fn.copy, []
    if high is None:
        return fn.clamp_min, [low]
    return (fn.clamp_max, [high]) if low is None else (fn.clamp, [low, high])


def _add_scaled(x: Expr, other: Expr, alpha: Expr) -> Expr:
    return x + alpha * other


def _sub_scaled(x: Expr, other: Expr, alpha: Expr) -> Expr:
    return x - alpha * other


def _div_trunc(x: Expr, other: Expr) -> Expr:
    quotient = x / other
    return ex.pick(quotient < 0, fn.ceil(quotient), fn.floor(quotient))


SCALED: dict[Formula, Formula] = {ex.add: _add_scaled, ex.sub: _sub_scaled}


def division(x: TensorImpl, rounding_mode: str | None) -> Formula:
    if rounding_mode is None:
        return ex.div
    checks.check_choice("div", "rounding_mode", rounding_mode, ("trunc", "floor"))
    if rounding_mode == "floor":
        return fn.floor_div
    return _div_trunc if x._dtype._is_float else ex.div


def _true_divide(a: Any, b: Any) -> Any:
    """`/`, which gives f32 for Ints. One side is a tensor."""
    x = a if isinstance(a, TensorImpl) else b
    a, b = (
        checks.as_operand("div", x, side)
        if isinstance(side, TensorImpl)
        else checks.as_scalar("div", f32, checks.as_scalar("div", x.dtype, side, in_range=False))
        for side in (a, b)
    )
    return apply(ex.div, a, b, working=f32)


class Arithmetic(TensorImpl, Generic[Number]):
    __slots__ = ()

    def add(self, other: Self | Number, *, alpha: Number | None = None) -> Self:
        """x + alpha · other, for equal shapes or a number."""
        if alpha is not None:
            return compute(SCALED[ex.add], self, same_shape(ex.add, self, other), alpha)
        return compute(ex.add, self, same_shape(ex.add, self, other))

    def add_(self, other: Self | Number, *, alpha: Number | None = None) -> Self:
        """`add` in place."""
        if alpha is not None:
            return compute_in_place(SCALED[ex.add], self, same_shape(ex.add, self, other), alpha)
        return compute_in_place(ex.add, self, same_shape(ex.add, self, other))

    def add_scalar(self, value: Number) -> Self:
        """x + a number."""
        return compute(ex.add, self, number(ex.add, value))

    def add_scalar_(self, value: Number) -> Self:
        """`add_scalar` in place."""
        return compute_in_place(ex.add, self, number(ex.add, value))

    def broadcast_add(self, other: Self) -> Self:
        """x + other, broadcasting."""
        return compute(ex.add, self, other)

    def sub(self, other: Self | Number, *, alpha: Number | None = None) -> Self:
        """x - alpha · other, for equal shapes or a number."""
        if alpha is not None:
            return compute(SCALED[ex.sub], self, same_shape(ex.sub, self, other), alpha)
        return compute(ex.sub, self, same_shape(ex.sub, self, other))

    def sub_(self, other: Self | Number, *, alpha: Number | None = None) -> Self:
        """`sub` in place."""
        if alpha is not None:
            return compute_in_place(SCALED[ex.sub], self, same_shape(ex.sub, self, other), alpha)
        return compute_in_place(ex.sub, self, same_shape(ex.sub, self, other))

    def sub_scalar(self, value: Number) -> Self:
        """x - a number."""
        return compute(ex.sub, self, number(ex.sub, value))

    def sub_scalar_(self, value: Number) -> Self:
        """`sub_scalar` in place."""
        return compute_in_place(ex.sub, self, number(ex.sub, value))

    def broadcast_sub(self, other: Self) -> Self:
        """x - other, broadcasting."""
        return compute(ex.sub, self, other)

    def mul(self, other: Self | Number) -> Self:
        """x * other, for equal shapes or a number."""
        return compute(ex.mul, self, same_shape(ex.mul, self, other))

    def mul_(self, other: Self | Number) -> Self:
        """`mul` in place."""
        return compute_in_place(ex.mul, self, same_shape(ex.mul, self, other))

    def mul_scalar(self, value: Number) -> Self:
        """x * a number."""
        return compute(ex.mul, self, number(ex.mul, value))

    def mul_scalar_(self, value: Number) -> Self:
        """`mul_scalar` in place."""
        return compute_in_place(ex.mul, self, number(ex.mul, value))

    def broadcast_mul(self, other: Self) -> Self:
        """x * other, broadcasting."""
        return compute(ex.mul, self, other)

    def div(self, other: Self | Number, *, rounding_mode: str | None = None) -> Self:
        """x / other, for equal shapes or a number. Ints truncate toward zero."""
        return compute(division(self, rounding_mode), self, same_shape(ex.div, self, other))

    def div_(self, other: Self | Number, *, rounding_mode: str | None = None) -> Self:
        """`div` in place."""
        return compute_in_place(
            division(self, rounding_mode), self, same_shape(ex.div, self, other)
        )

    def div_scalar(self, value: Number) -> Self:
        """x / a number. Ints truncate toward zero."""
        return compute(ex.div, self, number(ex.div, value))

    def div_scalar_(self, value: Number) -> Self:
        """`div_scalar` in place."""
        return compute_in_place(ex.div, self, number(ex.div, value))

    def broadcast_div(self, other: Self) -> Self:
        """x / other, broadcasting. Ints truncate toward zero."""
        return compute(ex.div, self, other)

    def maximum(self, other: Self) -> Self:
        """The greater of x and other, for equal shapes. NaN wins."""
        return compute(fn.maximum, self, same_shape(fn.maximum, self, other))

    def maximum_(self, other: Self) -> Self:
        """`maximum` in place."""
        return compute_in_place(fn.maximum, self, same_shape(fn.maximum, self, other))

    def maximum_scalar(self, value: Number) -> Self:
        """The greater of x and a number. NaN wins."""
        return compute(fn.maximum, self, number(fn.maximum, value))

    def maximum_scalar_(self, value: Number) -> Self:
        """`maximum_scalar` in place."""
        return compute_in_place(fn.maximum, self, number(fn.maximum, value))

    def broadcast_maximum(self, other: Self) -> Self:
        """The greater of x and other, broadcasting. NaN wins."""
        return compute(fn.maximum, self, other)

    def minimum(self, other: Self) -> Self:
        """The lesser of x and other, for equal shapes. NaN wins."""
        return compute(fn.minimum, self, same_shape(fn.minimum, self, other))

    def minimum_(self, other: Self) -> Self:
        """`minimum` in place."""
        return compute_in_place(fn.minimum, self, same_shape(fn.minimum, self, other))

    def minimum_scalar(self, value: Number) -> Self:
        """The lesser of x and a number. NaN wins."""
        return compute(fn.minimum, self, number(fn.minimum, value))

    def minimum_scalar_(self, value: Number) -> Self:
        """`minimum_scalar` in place."""
        return compute_in_place(fn.minimum, self, number(fn.minimum, value))

    def broadcast_minimum(self, other: Self) -> Self:
        """The lesser of x and other, broadcasting. NaN wins."""
        return compute(fn.minimum, self, other)

    def sub_scalar_lhs(self, value: Number) -> Self:
        """value - x."""
        return compute_reflected(ex.sub, self, number(ex.sub, value))

    def div_scalar_lhs(self, value: Number) -> Self:
        """value / x. Ints truncate toward zero."""
        return compute_reflected(ex.div, self, number(ex.div, value))

    def neg(self) -> Self:
        """-x."""
        return compute(ex.neg, self)

    def neg_(self) -> Self:
        """`neg` in place."""
        return compute_in_place(ex.neg, self)

    def abs(self) -> Self:
        """|x|, whose gradient at 0 is 0."""
        return compute(fn.abs_, self)

    def abs_(self) -> Self:
        """`abs` in place."""
        return compute_in_place(fn.abs_, self)

    def sign(self) -> Self:
        """-1, 0 or 1."""
        return compute(fn.sign, self)

    def sign_(self) -> Self:
        """`sign` in place."""
        return compute_in_place(fn.sign, self)

    def affine(self, mul: Number, add: Number) -> Self:
        """x * mul + add, rounded once for the halves."""
        return compute(fn.affine, self, mul, add)

    def affine_(self, mul: Number, add: Number) -> Self:
        """`affine` in place."""
        return compute_in_place(fn.affine, self, mul, add)

    def pow(self, e: Self | Number) -> Self:
        """x ** e."""
        formula, operands = _power_form(self, e)
        return compute(formula, widened(self) if formula is fn.sqrt else self, *operands)

    def pow_(self, e: Self | Number) -> Self:
        """`pow` in place."""
        formula, operands = _power_form(self, e)
        return compute_in_place(formula, self, *operands)

    def clamp(self, min: Self | Number | None = None, max: Self | Number | None = None) -> Self:
        """x held within the bounds. On a bound its gradient is 0."""
        formula, operands = _clamp_form(min, max)
        return compute(formula, self, *operands)

    def clamp_(self, min: Self | Number | None = None, max: Self | Number | None = None) -> Self:
        """`clamp` in place."""
        formula, operands = _clamp_form(min, max)
        return compute_in_place(formula, self, *operands)

    def clamp_min(self, min: Self | Number) -> Self:
        """`clamp` from below."""
        return compute(fn.clamp_min, self, min)

    def clamp_min_(self, min: Self | Number) -> Self:
        """`clamp_min` in place."""
        return compute_in_place(fn.clamp_min, self, min)

    def clamp_max(self, max: Self | Number) -> Self:
        """`clamp` from above."""
        return compute(fn.clamp_max, self, max)

    def clamp_max_(self, max: Self | Number) -> Self:
        """`clamp_max` in place."""
        return compute_in_place(fn.clamp_max, self, max)

    def square(self) -> Self:
        """x²."""
        return compute(fn.sqr, self)

    def floor_divide(self, other: Self | Number) -> Self:
        """x // other."""
        return compute(fn.floor_div, self, other)

    def matmul(self, other: Self) -> Self:
        """The matrix product, by NumPy's rules for vectors and batches."""
        return matmul(self, other)

    __neg__, __abs__, __matmul__ = neg, abs, matmul
    __pow__, __ipow__ = pow, pow_
    clip, clip_ = clamp, clamp_

    def __add__(self, other: Self | Number) -> Self:
        return compute(ex.add, self, other)

    def __radd__(self, other: Number) -> Self:
        return compute_reflected(ex.add, self, other)

    def __iadd__(self, other: Self | Number) -> Self:
        return compute_in_place(ex.add, self, other)

    def __sub__(self, other: Self | Number) -> Self:
        return compute(ex.sub, self, other)

    def __rsub__(self, other: Number) -> Self:
        return compute_reflected(ex.sub, self, other)

    def __isub__(self, other: Self | Number) -> Self:
        return compute_in_place(ex.sub, self, other)

    def __mul__(self, other: Self | Number) -> Self:
        return compute(ex.mul, self, other)

    def __rmul__(self, other: Number) -> Self:
        return compute_reflected(ex.mul, self, other)

    def __imul__(self, other: Self | Number) -> Self:
        return compute_in_place(ex.mul, self, other)

    def __floordiv__(self, other: Self | Number) -> Self:
        return compute(fn.floor_div, self, other)

    def __rfloordiv__(self, other: Number) -> Self:
        return compute_reflected(fn.floor_div, self, other)

    def __ifloordiv__(self, other: Self | Number) -> Self:
        return compute_in_place(fn.floor_div, self, other)

    def __mod__(self, other: Self | Number) -> Self:
        return compute(fn.mod, self, other)

    def __rmod__(self, other: Number) -> Self:
        return compute_reflected(fn.mod, self, other)

    def __imod__(self, other: Self | Number) -> Self:
        return compute_in_place(fn.mod, self, other)

    def __rpow__(self, other: Number) -> Self:
        return compute_reflected(fn.power, self, other)

    def __rmatmul__(self, other: Self) -> Self:
        return matmul(other, self)

    def __pos__(self) -> Self:
        return copy(self)


class IntMath(TensorImpl, Generic[Floats]):
    __slots__ = ()

    def __truediv__(self, other: Self | int) -> Floats:
        out: Floats = _true_divide(self, other)
        return out

    def __rtruediv__(self, other: int) -> Floats:
        out: Floats = _true_divide(other, self)
        return out

    def __itruediv__(self, other: NoReturn) -> NoReturn:  # type: ignore[misc]
        raise KindError("`/=` would turn an Int tensor into a Float one; use `//=` or x = x / y")

    def __index__(self) -> int:
        if self.shape:  # or NumPy would take `array[indices]` of one index for `array[int]`
            raise KindError(
                f"an index: only a tensor of rank 0 stands for an int, not shape {self.shape}; "
                "use item()"
            )
        return int(only_element("an index", self))
