"""Writes the Triton kernel for an elementwise program."""

import hashlib
import linecache
import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from gputensor.core.dtypes import AnyDType, Kind, Scalar, bool_
from gputensor.core.program import (
    Apply,
    Argument,
    Check,
    Constant,
    Convert,
    Load,
    Position,
    Program,
)
from gputensor.triton_kernels import common, scalar_math

_KERNEL_GLOBALS = {
    "__name__": __name__,
    "triton": triton,
    "tl": tl,
    "libdevice": libdevice,
    "scalar_math": scalar_math,
    "common": common,
}


class KernelForm(NamedTuple):
    """What a generated kernel's source depends on. `single` marks inputs of one element."""

    program: Program
    single: tuple[bool, ...]
    guarded: bool


@lru_cache(maxsize=4096)
def elementwise_kernel(form: KernelForm) -> Any:
    name = re.sub(r"\W", "_", form.program.name, flags=re.ASCII) + "_kernel"
    return _jit(name, _source(name, form))


@lru_cache(maxsize=4096)
def _jit(name: str, source: str) -> Any:
    # Triton reads a kernel's source back through linecache.
    filename = f"<gputensor {name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    namespace = dict(_KERNEL_GLOBALS)
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


def _source(name: str, form: KernelForm) -> str:
    steps = form.program.steps
    parameters = ["count", "sizes"]
    body = [
        "position = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)",
        "inside = position < count",
    ]
    if form.guarded or any(isinstance(step, Check) for step in steps):
        parameters.append("faults")
    if form.guarded:
        body.append("inside = inside & (tl.load(faults) == 0)")
    for index, single in enumerate(form.single):
        parameters += [f"in{index}"] if single else [f"in{index}", f"in{index}_strides"]
    for number, step in enumerate(steps):
        if isinstance(step, Check):
            parameters.append(f"site{number}")
            first, second = step.details
            body.append(
                f"common.report_fault(faults, site{number}, inside & v{step.failed}, "
                f"v{first}, v{second})"
            )
            continue
        if isinstance(step, Argument):
            parameters.append(f"scalar{number}")
        body.append(f"v{number} = {_expression(number, form)}")
    for index, result in enumerate(form.program.results):
        parameters += [f"out{index}", f"out{index}_strides"]
        stored = f"v{result}.to(out{index}.dtype.element_ty)"
        body.append(f"tl.store({_address(f'out{index}')}, {stored}, inside)")
    parameters += ["BLOCK: tl.constexpr", "INDEX: tl.constexpr"]
    header = f"@triton.jit\ndef {name}({', '.join(parameters)}):\n"
    return header + "".join(f"    {line}\n" for line in body)


def _expression(number: int, form: KernelForm) -> str:
    """Every value is a whole block, so that no function meets a mix of blocks and scalars."""
    program = form.program
    match program.steps[number]:
        case Load(index, dtype) if form.single[index]:
            return _block(f"tl.load(in{index}).to({_type(dtype)})", dtype)
        case Load(index, dtype):
            return f"tl.load({_address(f'in{index}')}, inside, 0).to({_type(dtype)})"
        case Argument(_, dtype):
            return _block(f"scalar{number}.to({_type(dtype)})", dtype)
        case Constant(value, dtype):
            return _block(_literal(value), dtype)
        case Position(dtype):
            return f"position.to({_type(dtype)})"
        case Convert(source, dtype):
            if program.dtype_of(source).kind is Kind.FLOAT and dtype.kind is Kind.INT:
                least, most = dtype._int_range[0], dtype._int_range[-1]
                return f"scalar_math.saturate(v{source}, {_type(dtype)}, {least}, {most})"
            return f"v{source} != 0" if dtype is bool_ else f"v{source}.to({_type(dtype)})"
        case Apply(function, operands, _):
            on_ints = program.dtype_of(operands[-1]).kind is Kind.INT
            template = (on_ints and function.triton_int) or function.triton
            return template.format(*(f"v{operand}" for operand in operands))
        case step:
            raise AssertionError(f"{step} has no value")


def _address(tensor: str) -> str:
    return f"{tensor} + common.strided_offset(position, sizes, {tensor}_strides)"


def _block(value: str, dtype: AnyDType) -> str:
    return f"tl.full((BLOCK,), {value}, {_type(dtype)})"


def _type(dtype: AnyDType) -> str:
    return "tl.int1" if dtype is bool_ else f"tl.{dtype._long_name}"


def _literal(value: Scalar) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'
