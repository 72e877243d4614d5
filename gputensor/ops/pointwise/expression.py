"""Expressions over single elements: their derivatives, and how they are lowered for backends.

A formula is any Python function from expressions to an expression. Its gradient is another
formula, so every formula has derivatives of every order. An `Expr` has no dtypes: `lower` adds
them, and gives the `LoweredExpr` that a `Pointwise` primitive runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gputensor.core import program
from gputensor.core.dtypes import AnyDType, Scalar, bool_, i64
from gputensor.core.primitives import Pointwise, pointwise_of
from gputensor.core.program import ROUNDINGS, Fault, Function


class Expr:
    """An element's value. Operators build larger expressions; `==` is identity, so use `eq`."""

    operands: tuple[Expr, ...] = ()

    def __add__(self, other: Term) -> Expr:
        return add(self, other)

    def __radd__(self, other: Term) -> Expr:
        return add(other, self)

    def __sub__(self, other: Term) -> Expr:
        return sub(self, other)

    def __rsub__(self, other: Term) -> Expr:
        return sub(other, self)

    def __mul__(self, other: Term) -> Expr:
        return mul(self, other)

    def __rmul__(self, other: Term) -> Expr:
        return mul(other, self)

    def __truediv__(self, other: Term) -> Expr:
        return div(self, other)

    def __rtruediv__(self, other: Term) -> Expr:
        return div(other, self)

    def __neg__(self) -> Expr:
        return neg(self)

    def __lt__(self, other: Term) -> Expr:
        return lt(self, other)

    def __le__(self, other: Term) -> Expr:
        return le(self, other)

    def __gt__(self, other: Term) -> Expr:
        return gt(self, other)

    def __ge__(self, other: Term) -> Expr:
        return ge(self, other)

    def __and__(self, other: Term) -> Expr:
        return and_(self, other)

    def __or__(self, other: Term) -> Expr:
        return or_(self, other)

    def __invert__(self) -> Expr:
        return not_(self)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value; use pick")


Term: TypeAlias = Expr | Scalar
Formula: TypeAlias = Callable[..., Any]


@dataclass(eq=False)
class Variable(Expr):
    index: int


@dataclass(eq=False)
class Literal(Expr):
    value: Scalar


@dataclass(eq=False)
class ScalarCall(Expr):
    scalar_op: ScalarOp
    operands: tuple[Expr, ...]


@dataclass(eq=False)
class Checked(Expr):
    """The first operand. Where the second is true, `fault` is raised with the last two."""

    fault: Fault
    operands: tuple[Expr, ...]


position = Expr()  # the element's row-major number in the result


def as_expr(term: Term) -> Expr:
    return term if isinstance(term, Expr) else Literal(term)


def checked(value: Term, failed: Expr, fault: Fault, first: Term, second: Term) -> Expr:
    return Checked(fault, tuple(map(as_expr, (value, failed, first, second))))


@dataclass(frozen=True, eq=False)
class ScalarOp(Function):
    """A function with its `derivative(grad, result, *operands)`: a gradient for each operand.

    Its value has the dtype of its last operand, or is Bool if it `tests` something.
    """

    derivative: Callable[..., Sequence[Term | None]] | None = None
    tests: bool = False

    def __call__(self, *operands: Term) -> Expr:
        return ScalarCall(self, tuple(map(as_expr, operands)))

    @property
    def __name__(self) -> str:
        return self.name


def name_of(formula: Formula) -> str:
    return formula.__name__.strip("_")


def _wrapping(name: str) -> str:
    return f"tl.{name}({{0}}, {{1}}, sanitize_overflow=False)"


add = ScalarOp("add", np.add, "{0} + {1}", _wrapping("add"), lambda g, y, a, b: (g, g))
sub = ScalarOp("sub", np.subtract, "{0} - {1}", _wrapping("sub"), lambda g, y, a, b: (g, -g))
mul = ScalarOp("mul", np.multiply, "{0} * {1}", _wrapping("mul"), lambda g, y, a, b: (g * b, g * a))
div = ScalarOp(
    "div",
    np.divide,
    "scalar_math.divide({0}, {1})",
    derivative=lambda g, y, a, b: (g / b, -g * (a / b / b)),
    in_epilogue="quick_math.divide({0}, {1})",
)
# Triton's unary minus is 0 - x, which loses the sign of zero.
neg = ScalarOp(
    "neg", np.negative, "{0} * -1.0", "scalar_math.wrapping_negate({0})", lambda g, y, x: (-g,)
)
pick: ScalarOp = ScalarOp(
    "pick",
    np.where,
    "tl.where({0}, {1}, {2})",
    derivative=lambda g, y, mask, a, b: (None, pick(mask, g, 0), pick(mask, 0, g)),
)

eq = ScalarOp("eq", np.equal, "{0} == {1}", tests=True)
ne = ScalarOp("ne", np.not_equal, "{0} != {1}", tests=True)
lt = ScalarOp("lt", np.less, "{0} < {1}", tests=True)
le = ScalarOp("le", np.less_equal, "{0} <= {1}", tests=True)
gt = ScalarOp("gt", np.greater, "{0} > {1}", tests=True)
ge = ScalarOp("ge", np.greater_equal, "{0} >= {1}", tests=True)

and_ = ScalarOp("and", np.bitwise_and, "{0} & {1}")
or_ = ScalarOp("or", np.bitwise_or, "{0} | {1}")
xor = ScalarOp("xor", np.bitwise_xor, "{0} ^ {1}")
not_ = ScalarOp("not", np.logical_not, "{0} == 0", tests=True)


def in_order(roots: Iterable[Expr]) -> list[Expr]:
    """Everything that the roots depend on, operands first."""
    order: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in order:
            for operand in expr.operands:
                visit(operand)
            order[expr] = None

    for root in roots:
        visit(root)
    return list(order)


# Places in (grad, result, *arguments), which gradients are formulas of.
GRAD, RESULT, FIRST_ARGUMENT = range(3)


class Gradient(NamedTuple):
    """A formula over those of (grad, result, *arguments) that are `used`. None passes grad on."""

    formula: Formula | None
    used: tuple[int, ...]


@lru_cache(maxsize=4096)
def gradient_of(formula: Formula, arity: int, argument: int) -> Gradient:
    def differentiate(grad: Expr, result: Expr, *arguments: Expr) -> Expr:
        root = formula(*arguments)
        grads: dict[Expr, Expr] = {root: grad}
        for expr in reversed(in_order([root])):
            if expr in arguments or expr not in grads:
                continue
            if isinstance(expr, ScalarCall) and expr.scalar_op.derivative:
                value = result if expr is root else expr
                parts = expr.scalar_op.derivative(grads[expr], value, *expr.operands)
                for operand, part in zip(expr.operands, parts):
                    if part is not None:
                        known = grads.get(operand)
                        grads[operand] = as_expr(part) if known is None else known + part
        return grads.get(arguments[argument], Literal(0))

    variables = [Variable(index) for index in range(arity + 2)]
    whole = differentiate(*variables)
    if whole is variables[0]:
        return Gradient(None, (0,))
    used = sorted({0, *(e.index for e in in_order([whole]) if isinstance(e, Variable))})

    def backward(*given: Expr) -> Expr:
        by_index = dict(zip(used, given))
        return differentiate(*(by_index.get(index, Expr()) for index in range(arity + 2)))

    backward.__name__ = f"{name_of(formula)}_backward"
    return Gradient(backward, tuple(used))


@cache
def followed(half: AnyDType) -> Formula:
    """An f32 master copy, where it still rounds to the half that it backs; elsewhere that half.

    So a write to the half from outside needs no bookkeeping, which a replay could not do.
    """
    rounding = ROUNDINGS[half]
    rounded = ScalarOp(rounding.name, rounding.numpy, rounding.triton)

    def follow(master: Expr, value: Expr) -> Expr:
        return pick(eq(rounded(master), value), master, value)

    return follow


class Lowered(NamedTuple):
    primitive: Pointwise
    working: AnyDType
    dtypes: tuple[AnyDType, ...]


@lru_cache(maxsize=4096)
def lower(
    formula: Formula,
    signature: tuple[AnyDType | None, ...],
    working: AnyDType | None,
    dtypes: tuple[AnyDType, ...] | None,
    guarded: bool = False,
) -> Lowered:
    """`signature` has each tensor argument's dtype, and None for each scalar.

    Scalars and all tensors but masks are computed in the `working` dtype, by default that of the
    first such tensor. Results have that dtype or Bool, unless `dtypes` converts them.
    """
    working = working or next((dtype for dtype in signature if dtype not in (None, bool_)), bool_)
    assert working is not None
    variables = [Variable(index) for index in range(len(signature))]
    returned = formula(*variables)
    roots = [as_expr(root) for root in (returned if isinstance(returned, tuple) else (returned,))]

    builder = _Builder(working._compute)
    tensor_count = 0
    for index, (variable, dtype) in enumerate(zip(variables, signature)):
        if dtype is None:
            step = builder.add(program.Argument(index - tensor_count, builder.working))
        else:
            step = builder.add(program.Load(tensor_count, dtype._compute))
            tensor_count += 1
            if dtype is not bool_:
                step = builder.convert(step, builder.working)
        builder.numbers[variable] = step
    for expr in in_order(roots):
        if expr not in builder.numbers:
            builder.numbers[expr] = builder.translate(expr)

    results = [builder.numbers[root] for root in roots]
    dtypes = dtypes or tuple(bool_ if builder.dtype_of(r) is bool_ else working for r in results)
    results = [builder.convert(result, dtype._compute) for result, dtype in zip(results, dtypes)]
    primitive = pointwise_of(name_of(formula), tuple(builder.steps), tuple(results), guarded)
    return Lowered(primitive, working, dtypes)


class _Builder:
    def __init__(self, working: AnyDType) -> None:
        self.working = working
        self.steps: list[program.Step] = []
        self.numbers: dict[Expr, int] = {}

    def add(self, step: program.Step) -> int:
        if step not in self.steps:
            self.steps.append(step)
        return self.steps.index(step)

    def dtype_of(self, number: int) -> AnyDType:
        step = self.steps[number]
        assert not isinstance(step, program.Check)
        return step.dtype

    def convert(self, number: int, dtype: AnyDType) -> int:
        if self.dtype_of(number) is dtype:
            return number
        return self.add(program.Convert(number, dtype))

    def translate(self, expr: Expr) -> int:
        operands = tuple(self.numbers[operand] for operand in expr.operands)
        if isinstance(expr, Literal):
            dtype = bool_ if isinstance(expr.value, bool) else self.working
            return self.add(program.Constant(expr.value, dtype))
        if isinstance(expr, ScalarCall):
            dtype = bool_ if expr.scalar_op.tests else self.dtype_of(operands[-1])
            return self.add(program.Apply(expr.scalar_op, operands, dtype))
        if isinstance(expr, Checked):
            value, failed, first, second = operands
            details = self.convert(first, i64), self.convert(second, i64)
            self.add(program.Check(failed, expr.fault, details))
            return value
        return self.convert(self.add(program.Position(i64)), self.working)
