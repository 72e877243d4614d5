"""The families of arithmetic, comparison and logic. Each form of a method is one call here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from gputensor.core.dtypes import Kind, bool_, f32
from gputensor.core.errors import KindError
from gputensor.core.record import Record
from gputensor.ops import expression, functions
from gputensor.ops.checks import (
    R,
    as_operand,
    as_scalar,
    check_same_dtype,
    check_same_shape,
    check_tensor,
    dtype_of_numbers,
    python_number,
)
from gputensor.ops.elementwise import apply, apply_to, filled
from gputensor.ops.expression import Entry, Formula, name_of
from gputensor.ops.writes import update_with

if TYPE_CHECKING:
    from gputensor.tensors import BoolTensor, FloatTensor

_INT_FORMS: dict[Formula, Formula] = {
    expression.div: functions.int_div,
    functions.floor_div: functions.int_floor_div,
    functions.mod: functions.int_mod,
}
_SMALL_POWERS: dict[float, Formula] = {0.5: functions.sqrt, 2: functions.sqr, 3: functions.cube}


def same_shape(formula: Formula, x: Record, other: R) -> R:
    """The operand of a plain named method, which refuses to broadcast. The op checks dtypes."""
    if isinstance(other, Record) and other._layout.shape == x._layout.shape:
        return other
    op = name_of(formula)
    if python_number(other) is not None:
        raise KindError(f"{op}: needs a tensor; for a number use the operator or {op}_scalar")
    check_same_dtype(op, x, other)
    fix = "use the operator" if x._dtype is bool_ else f"use broadcast_{op} or the operator"
    check_same_shape(op, x, other, f"to broadcast, {fix}")
    return other


def number(formula: Formula, value: Any) -> Any:
    """The operand of a `_scalar` method."""
    if isinstance(value, Record):
        op = name_of(formula)
        raise KindError(f"{op}_scalar: needs a number; for a tensor use {op} or broadcast_{op}")
    return value


def _checked(formula: Formula, x: Record, others: Sequence[Any]) -> tuple[Formula, list[Any]]:
    """The formula for x's kind, and its arguments: x, then the others as they suit it."""
    dtype = x._dtype
    arguments = [x]
    for other in others:
        if isinstance(other, Record):
            suits = other._dtype is dtype
        else:
            suits = type(other) is float and dtype._is_float
        arguments.append(other if suits else as_operand(name_of(formula), x, other))
    return formula if dtype._is_float else _INT_FORMS.get(formula, formula), arguments


def compute(formula: Formula, x: R, *others: Any) -> R:
    """formula(x, *others), where the others are tensors of x's dtype or numbers that suit it."""
    formula, arguments = _checked(formula, x, others)
    out: R = apply_to(formula, arguments)
    return out


def compute_reflected(formula: Formula, x: R, left: Any) -> R:
    formula, arguments = _checked(formula, x, (left,))
    out: R = apply_to(formula, arguments[::-1])
    return out


def compute_in_place(formula: Formula, x: R, *others: Any) -> R:
    op = _name_in_place(formula)
    formula, arguments = _checked(formula, x, others)
    return update_with(op, formula, x, arguments)


@lru_cache(maxsize=256)
def _name_in_place(formula: Formula) -> str:
    return f"{name_of(formula)}_"


def true_divide(a: Any, b: Any) -> FloatTensor:
    """`/`, which gives f32 for Ints. One side is a tensor."""
    x = a if isinstance(a, Record) else b
    a, b = (
        as_operand("div", x, side)
        if isinstance(side, Record)
        else as_scalar("div", f32, as_scalar("div", x.dtype, side, in_range=False))
        for side in (a, b)
    )
    out: FloatTensor = apply(expression.div, a, b, working=f32)
    return out


def power_form(x: Record, exponent: Any) -> tuple[Formula, list[Any]]:
    """The formula and the other operands of x ** exponent."""
    if isinstance(exponent, Record):
        return functions.power, [exponent]
    exponent = as_scalar("pow", x._dtype, exponent, in_range=False)
    if exponent < 0 and x._dtype.kind is Kind.INT:
        raise KindError(f"pow: an Int tensor has no power {exponent}; convert it with cast_float()")
    if exponent in _SMALL_POWERS:
        return _SMALL_POWERS[exponent], []
    return functions.power, [exponent]


def clamp_form(low: Any, high: Any) -> tuple[Formula, list[Any]]:
    """The formula and the other operands of clamping x."""
    if low is None and high is None:
        raise KindError("clamp: needs min, max or both")
    if high is None:
        return functions.clamp_min, [low]
    return (functions.clamp_max, [high]) if low is None else (functions.clamp, [low, high])


def holds(test: Formula, *arguments: Any) -> BoolTensor:
    mask: BoolTensor = apply(test, *arguments)
    return mask


def compare(test: Entry, x: Any, other: Any) -> BoolTensor:
    if isinstance(other, Record):
        check_same_dtype(test.name, x, other)
        return holds(test, x, other)
    other = as_scalar(test.name, x._dtype, other, in_range=False)
    if x._dtype.kind is not Kind.INT or other in x._dtype._int_range:
        return holds(test, x, other)
    # Every element lies on the same side of this int as 0 does.
    mask: BoolTensor = filled(x, bool(test.numpy(0, 1 if other > 0 else -1)), dtype=bool_)
    return mask


def pick(op: str, mask: Record, on_true: Any, on_false: Any) -> Any:
    check_tensor(op, mask, Kind.BOOL, "the mask")
    branches = on_true, on_false
    tensors = [branch for branch in branches if isinstance(branch, Record)]
    if tensors:
        dtype = tensors[0].dtype
        on_true, on_false = (as_operand(op, tensors[0], branch) for branch in branches)
    else:
        dtype = dtype_of_numbers(*branches)
        on_true, on_false = (as_scalar(op, dtype, branch) for branch in branches)
    return apply(expression.pick, mask, on_true, on_false, working=dtype)
