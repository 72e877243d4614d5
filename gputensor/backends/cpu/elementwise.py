"""Runs an elementwise program step by step."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gputensor.backends.cpu.arrays import BLOCK, computes, convert
from gputensor.backends.cpu.large_maps import run_large_map
from gputensor.core.backend import Array
from gputensor.core.dtypes import AnyDType
from gputensor.core.primitives import Map
from gputensor.core.program import (
    Apply,
    Argument,
    Check,
    Constant,
    Convert,
    Load,
    Position,
    Program,
    Step,
)

# Gives a step's value from the earlier values and the operands: inputs, outputs, then scalars.
Evaluator: TypeAlias = Callable[[list[Any], Sequence[Any]], Any]


class _Runnable(NamedTuple):
    evaluators: list[Evaluator]
    input_count: int
    blockwise: bool
    last_ufunc: tuple[np.ufunc, tuple[int, ...], np.dtype[Any]] | None


@computes(Map)
def run_map(primitive: Map, *operands: Any) -> None:
    program = primitive.program
    runnable = _prepare(program)
    if operands[runnable.input_count].size > 2 * BLOCK and runnable.blockwise:
        run_large_map(program, runnable.input_count, operands)
    else:
        _evaluate(program, runnable, operands)


def result_of_map(program: Program, inputs: Sequence[Array], scalars: Sequence[Any]) -> Array:
    """The one result of a program with no Position, on inputs of one shape. It may be an input."""
    values: list[Any] = []
    operands = (*inputs, None, *scalars)
    for evaluator in _prepare(program).evaluators:
        values.append(evaluator(values, operands))
    return np.asarray(values[program.results[0]])


def _evaluate(program: Program, runnable: _Runnable, operands: Sequence[Any]) -> None:
    evaluators, input_count, _, last_ufunc = runnable
    values: list[Any] = []
    if last_ufunc and last_ufunc[2] == operands[input_count].dtype:
        for evaluator in evaluators[:-1]:
            values.append(evaluator(values, operands))
        last_ufunc[0](*[values[number] for number in last_ufunc[1]], out=operands[input_count])
        return
    for evaluator in evaluators:
        values.append(evaluator(values, operands))
    results = [values[number] for number in program.results]
    if len(results) > 1:  # a result that is just an input could be overwritten by an earlier one
        results = [value if value.base is None else value.copy() for value in results]
    for out, value in zip(operands[input_count:], results):
        out[...] = value


@lru_cache(maxsize=4096)
def _prepare(program: Program) -> _Runnable:
    steps = program.steps
    input_count = sum(isinstance(step, Load) for step in steps)
    last, last_ufunc = steps[-1], None
    only_result = program.results == (len(steps) - 1,)
    if only_result and isinstance(last, Apply) and isinstance(last.function.numpy, np.ufunc):
        last_ufunc = (last.function.numpy, last.operands, last.dtype._numpy)
    # A check must fail before anything is written, and positions count over the whole output.
    blockwise = not any(isinstance(step, Check | Position) for step in steps)
    evaluators = [_evaluator(step, program, input_count) for step in steps]
    return _Runnable(evaluators, input_count, blockwise, last_ufunc)


def _evaluator(step: Step, program: Program, input_count: int) -> Evaluator:
    match step:
        case Load(index, dtype):
            loaded = dtype._numpy
            return lambda _, operands: operands[index].astype(loaded, copy=False)
        case Argument(index, dtype):
            place, scalar_type = input_count + len(program.results) + index, dtype._numpy.type
            return lambda _, operands: scalar_type(operands[place])
        case Constant(value, dtype):
            constant = dtype._numpy.type(value)
            return lambda _, __: constant
        case Position(dtype):
            return lambda _, operands: _positions(operands[input_count], dtype)
        case Convert(source, dtype):
            return lambda values, _: convert(values[source], dtype)
        case Apply(function, numbers, _):
            apply = function.numpy
            return lambda values, _: apply(*[values[number] for number in numbers])
        case Check():
            return lambda values, _: _check(step, program.name, values)


def _positions(out: Array, dtype: AnyDType) -> Array:
    return np.arange(out.size, dtype=dtype._numpy).reshape(out.shape)


def _check(step: Check, op: str, values: list[Any]) -> None:
    if values[step.failed].any():
        failed, *details = np.broadcast_arrays(*(values[n] for n in (step.failed, *step.details)))
        first, second = (int(detail.flat[failed.argmax()]) for detail in details)
        raise step.fault(op, first, second)
