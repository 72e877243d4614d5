"""Turns an elementwise program into a Python function with one NumPy call for each step.

On small arrays, walking through the steps would take longer than computing them.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import BLOCK, convert
from gputensor.core import program as ir
from gputensor.core.dtypes import Array
from gputensor.core.tensor import TensorImpl

_MOST_ELEMENTS = 2 * BLOCK
# A keyword costs time, but NumPy deprecates doing without it for these two.
_NEED_OUT_KEYWORD = np.maximum, np.minimum


def writer_of(
    program: ir.LoweredExpr, if_large: Callable[[Sequence[Any]], None] | None = None
) -> Callable[..., None]:
    """Takes the inputs, the outputs, then the scalars. It hands large ones on to `if_large`."""
    lines, names = _steps(program)
    results, last = program.results, program.steps[-1]
    parameters = _parameters(program, len(results))
    if if_large:
        names["if_large"] = if_large
        lines.insert(0, f"if out0.size > {_MOST_ELEMENTS}: return if_large(({parameters}))")
    number = len(program.steps) - 1
    if (
        results == (number,)
        and isinstance(last, ir.Apply)
        and type(last.function.numpy) is np.ufunc
    ):
        names["result_dtype"] = last.dtype._numpy
        out = "out=out0" if last.function.numpy in _NEED_OUT_KEYWORD else "out0"
        direct = f"f{number}({_values(last.operands)}, {out})"
        lines.insert(-1, f"if out0.dtype is result_dtype: return {direct}")
    if len(results) > 1:  # a result that is just an input could be overwritten by an earlier one
        lines += [f"v{n} = v{n}.copy()" for n in set(results) if type(program.steps[n]) is ir.Load]
    lines += [f"out{place}[...] = v{n}" for place, n in enumerate(results)]
    return _function(program.name, parameters, lines, names)


def lone_ufunc(program: ir.LoweredExpr, tensors: Sequence[TensorImpl]) -> np.ufunc | None:
    """The ufunc that is the whole program, if there is one, for these inputs and this output."""
    *loads, last = program.steps
    if not isinstance(last, ir.Apply) or not isinstance(ufunc := last.function.numpy, np.ufunc):
        return None
    is_whole = (
        loads == [ir.Load(index, last.dtype) for index in range(len(tensors) - 1)]
        and last.operands == tuple(range(len(loads)))
        and program.results == (len(loads),)
        and all(x._dtype is last.dtype for x in tensors)
    )
    is_small = prod(tensors[-1].shape) <= _MOST_ELEMENTS
    return ufunc if is_whole and is_small and ufunc not in _NEED_OUT_KEYWORD else None


@lru_cache(maxsize=4096)
def reader_of(program: ir.LoweredExpr) -> Callable[..., Any]:
    """Takes the inputs, then the scalars, and gives the one result. There is no Position."""
    lines, names = _steps(program)
    lines.append(f"return v{program.results[0]}")
    return _function(program.name, _parameters(program, 0), lines, names)


def _parameters(program: ir.LoweredExpr, output_count: int) -> str:
    inputs = [f"x{index}" for index in range(sum(type(step) is ir.Load for step in program.steps))]
    return ", ".join([*inputs, *(f"out{place}" for place in range(output_count)), "*scalars"])


def _steps(program: ir.LoweredExpr) -> tuple[list[str], dict[str, Any]]:
    """A line that sets `vN` for each step N, and the objects that the lines call `fN`."""
    lines = []
    names: dict[str, Any] = {"array": np.array}
    for n, step in enumerate(program.steps):
        uses: Any
        match step:
            case ir.Load(index, dtype):
                uses = dtype._numpy
                value = f"x{index} if x{index}.dtype is f{n} else x{index}.astype(f{n}, copy=False)"
            case ir.Argument(index, dtype):  # a ufunc takes a 0-d array sooner than a NumPy scalar
                uses, value = dtype._numpy, f"array(scalars[{index}], f{n})"
            case ir.Constant(constant, dtype):
                uses, value = np.array(constant, dtype._numpy), f"f{n}"
            case ir.Position(dtype):
                uses = partial(np.arange, dtype=dtype._numpy)
                value = f"f{n}(out0.size).reshape(out0.shape)"
            case ir.Convert(source, dtype):
                uses, value = partial(convert, dtype=dtype), f"f{n}(v{source})"
            case ir.Apply(function, operands, _):
                uses, value = function.numpy, f"f{n}({_values(operands)})"
            case ir.Check(failed, fault, details):
                uses = partial(_check, fault, program.name)
                value = f"f{n}({_values((failed, *details))})"
        names[f"f{n}"] = uses
        lines.append(f"v{n} = {value}")
    return lines, names


def _values(numbers: tuple[int, ...]) -> str:
    return ", ".join(f"v{number}" for number in numbers)


def _function(
    op: str, parameters: str, lines: list[str], names: dict[str, Any]
) -> Callable[..., Any]:
    """Only numbers go into the source. Everything else is reached through `names`."""
    source = "\n    ".join([f"def run({parameters}):", *lines])
    names["__name__"] = __name__  # by which gt.compile knows the code to be ours
    exec(compile(source, f"<{op}>", "exec"), names)
    function: Callable[..., Any] = names.pop("run")  # left there, it would close a cycle
    return function


def _check(fault: ir.Fault, op: str, failed: Array, first: Array, second: Array) -> None:
    if failed.any():
        failed, *details = np.broadcast_arrays(failed, first, second)
        raise fault(op, *(int(detail.flat[failed.argmax()]) for detail in details))
