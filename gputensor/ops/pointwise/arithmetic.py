"""The families of arithmetic, comparison and logic. Each form of a method is one call here."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from gputensor.core.dtypes import Kind, bool_
from gputensor.core.errors import KindError
from gputensor.core.layout import TensorSpec
from gputensor.core.tensor import TensorImpl
from gputensor.ops import checks
from gputensor.ops.bind import bind
from gputensor.ops.checks import R
from gputensor.ops.indexing.writes import Update
from gputensor.ops.op import tensors_in
from gputensor.ops.pointwise import expression, functions
from gputensor.ops.pointwise.elementwise import Pointwise, apply, filled
from gputensor.ops.pointwise.expression import Formula, ScalarOp, name_of

_INT_FORMS: dict[Formula, Formula] = {
    expression.div: functions.int_div,
    functions.floor_div: functions.int_floor_div,
    functions.mod: functions.int_mod,
}


class Arithmetic(Pointwise):
    """`Pointwise` of a user's operands, whose dtypes must agree."""

    def values(self, arguments: Sequence[Any]) -> list[TensorImpl]:
        """The tensors other than a mask."""
        return tensors_in(arguments[self.formula is expression.pick :])

    def infer(self, *arguments: Any) -> TensorSpec:
        _check_dtypes(self.name, self.values(arguments))
        return super().infer(*arguments)


class ArithmeticUpdate(Update):
    """The same in place."""

    def write(self, *inputs: Any) -> Any:
        _check_dtypes(self.name.removesuffix("_"), tensors_in(inputs))
        return super().write(*inputs)


def _check_dtypes(op: str, tensors: Sequence[TensorImpl]) -> None:
    for other in tensors[1:]:
        checks.check_same_dtype(op, tensors[0], other)


_ABSENT = object()  # defaults are quicker than `*others`, and None must be refused
_pointwise = lru_cache(maxsize=1024)(Arithmetic)  # quicker than calling the class


def same_shape(formula: Formula, x: TensorImpl, other: Any) -> Any:
    """The operand of a plain named method, which refuses to broadcast. The op checks dtypes."""
    if isinstance(other, TensorImpl) and other._layout.shape == x._layout.shape:
        return other
    if checks.python_number(other) is not None:
        return other
    op = name_of(formula)
    checks.check_same_or_autocast(op, x, other)
    fix = "use the operator" if x._dtype is bool_ else f"use broadcast_{op} or the operator"
    checks.check_same_shape(op, x, other, f"to broadcast, {fix}")
    return other


def number(formula: Formula, value: Any) -> Any:
    """The operand of a `_scalar` method."""
    if isinstance(value, TensorImpl):
        op = name_of(formula)
        raise KindError(f"{op}_scalar: needs a number; for a tensor use {op} or broadcast_{op}")
    return value


def _checked(formula: Formula, x: TensorImpl, others: Sequence[Any]) -> tuple[Formula, list[Any]]:
    """The formula for x's kind, and its arguments: x, then the others as they suit it."""
    dtype = x._dtype
    arguments = [x]
    for other in others:
        if isinstance(other, TensorImpl):
            suits = other._dtype is dtype or (dtype._is_float and other._dtype._is_float)
        else:
            suits = type(other) is float and dtype._is_float
        arguments.append(other if suits else checks.as_operand(name_of(formula), x, other))
    return formula if dtype._is_float else _INT_FORMS.get(formula, formula), arguments


def compute(formula: Formula, x: R, y: Any = _ABSENT, z: Any = _ABSENT) -> R:
    """formula(x, y, z), where any others are tensors of x's dtype or numbers that suit it."""
    out: R
    dtype = x._dtype
    if dtype._is_float and y is _ABSENT:  # this case and the next have nothing to check
        out = bind(_pointwise(formula), x)
    elif dtype._is_float and z is _ABSENT and isinstance(y, TensorImpl):
        out = bind(_pointwise(formula), x, y)
    else:
        formula, arguments = _checked(formula, x, _given(y, z))
        out = bind(_pointwise(formula), *arguments)
    return out


def _given(y: Any, z: Any) -> tuple[Any, ...]:
    return () if y is _ABSENT else (y,) if z is _ABSENT else (y, z)


def compute_reflected(formula: Formula, x: R, left: Any) -> R:
    formula, arguments = _checked(formula, x, (left,))
    out: R = bind(_pointwise(formula), *arguments[::-1])
    return out


def compute_in_place(formula: Formula, x: R, y: Any = _ABSENT, z: Any = _ABSENT) -> R:
    out: R
    dtype = x._dtype
    if dtype._is_float and z is _ABSENT and isinstance(y, TensorImpl):
        out = bind(_update(formula, formula), x, y)
    else:
        for_kind, arguments = _checked(formula, x, _given(y, z))
        out = bind(_update(formula, for_kind), *arguments)
    return out


@lru_cache(maxsize=256)
def _update(named: Formula, formula: Formula) -> Update:
    return ArithmeticUpdate(f"{name_of(named)}_", formula)


def holds(test: Formula, *arguments: Any) -> Any:
    return apply(test, *arguments)


def compare(test: ScalarOp, x: Any, other: Any) -> Any:
    if isinstance(other, TensorImpl):
        return bind(_pointwise(test), x, other)
    other = checks.as_scalar(test.name, x._dtype, other, in_range=False)
    if x._dtype.kind is not Kind.INT or other in x._dtype._int_range:
        return apply(test, x, other)
    # Every element lies on the same side of this int as 0 does.
    return filled(x, bool(test.numpy(0, 1 if other > 0 else -1)), dtype=bool_)


def pick(op: str, mask: TensorImpl, on_true: Any, on_false: Any) -> Any:
    checks.check_tensor(op, mask, Kind.BOOL, "the mask")
    branches = on_true, on_false
    tensors = [branch for branch in branches if isinstance(branch, TensorImpl)]
    if tensors:
        dtype = tensors[0].dtype
        if len(tensors) == 2:
            checks.check_same_or_autocast(op, on_true, on_false)
            return bind(Arithmetic(expression.pick, dtype), mask, on_true, on_false)
        on_true, on_false = (checks.as_operand(op, tensors[0], branch) for branch in branches)
    else:
        dtype = checks.dtype_of_numbers(*branches)
        on_true, on_false = (checks.as_scalar(op, dtype, branch) for branch in branches)
    return apply(expression.pick, mask, on_true, on_false, working=dtype)
