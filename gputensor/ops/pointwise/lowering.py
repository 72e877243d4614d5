"""Turns a formula and its arguments' dtypes into a typed program."""

from functools import lru_cache
from typing import NamedTuple

from gputensor.core import program
from gputensor.core.dtypes import AnyDType, bool_, i64
from gputensor.core.primitives import Pointwise, pointwise_of
from gputensor.ops.pointwise import expression


class Lowered(NamedTuple):
    primitive: Pointwise
    working: AnyDType
    dtypes: tuple[AnyDType, ...]


@lru_cache(maxsize=4096)
def lower(
    formula: expression.Formula,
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
    variables = [expression.Variable(index) for index in range(len(signature))]
    returned = formula(*variables)
    roots = [
        expression.as_expr(root)
        for root in (returned if isinstance(returned, tuple) else (returned,))
    ]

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
    for expr in expression.in_order(roots):
        if expr not in builder.numbers:
            builder.numbers[expr] = builder.translate(expr)

    results = [builder.numbers[root] for root in roots]
    dtypes = dtypes or tuple(bool_ if builder.dtype_of(r) is bool_ else working for r in results)
    results = [builder.convert(result, dtype._compute) for result, dtype in zip(results, dtypes)]
    primitive = pointwise_of(
        expression.name_of(formula), tuple(builder.steps), tuple(results), guarded
    )
    return Lowered(primitive, working, dtypes)


class _Builder:
    def __init__(self, working: AnyDType) -> None:
        self.working = working
        self.steps: list[program.Step] = []
        self.numbers: dict[expression.Expr, int] = {}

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

    def translate(self, expr: expression.Expr) -> int:
        operands = tuple(self.numbers[operand] for operand in expr.operands)
        if isinstance(expr, expression.Literal):
            dtype = bool_ if isinstance(expr.value, bool) else self.working
            return self.add(program.Constant(expr.value, dtype))
        if isinstance(expr, expression.ScalarCall):
            dtype = bool_ if expr.scalar_op.tests else self.dtype_of(operands[-1])
            return self.add(program.Apply(expr.scalar_op, operands, dtype))
        if isinstance(expr, expression.Checked):
            value, failed, first, second = operands
            details = self.convert(first, i64), self.convert(second, i64)
            self.add(program.Check(failed, expr.fault, details))
            return value
        return self.convert(self.add(program.Position(i64)), self.working)
