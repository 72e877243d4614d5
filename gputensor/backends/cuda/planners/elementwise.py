"""Plans an elementwise program as one generated kernel."""

from math import prod
from typing import Any

import triton

from gputensor.backends.cuda.codegen import KernelForm, elementwise_kernel
from gputensor.backends.cuda.launch import CallScalar, Const, Int, Operand
from gputensor.backends.cuda.plan import Plan, hinted, index_type, plans, reads, writes
from gputensor.core.dtypes import bool_, u8
from gputensor.core.layout import Shape, broadcast, coalesce
from gputensor.core.primitives import Map
from gputensor.core.program import Argument, Check, Position, Program

# Eight elements to a thread: one 16-byte access for halves, two for f32.
BLOCK = 1024


@plans(Map)
def plan_map(plan: Plan, primitive: Map, *operands: Operand) -> None:
    program = primitive.program
    input_count = len(operands) - len(program.results)
    shape = operands[-1].shape
    operands = tuple(operand.viewed(broadcast(operand.layout, shape)) for operand in operands)

    dims = list(range(len(shape)))
    if not any(isinstance(step, Position) for step in program.steps):
        dims.sort(key=lambda dim: -operands[-1].strides[dim])  # walk the output as it lies
    sizes, all_strides = coalesce(
        tuple(shape[dim] for dim in dims),
        *(tuple(operand.strides[dim] for dim in dims) for operand in operands),
    )
    single = tuple(not any(strides) for strides in all_strides[:input_count])

    arguments: dict[str, Any] = {}
    for index, (operand, strides) in enumerate(zip(operands, all_strides)):
        is_input = index < input_count
        name = f"in{index}" if is_input else f"out{index - input_count}"
        arguments[name] = reads(operand) if is_input else writes(operand)
        if not (is_input and single[index]):
            arguments[f"{name}_strides"] = _stride_arguments(strides)
    if primitive.guarded:
        arguments["faults"] = reads(plan.fault_record)
    for number, step in enumerate(program.steps):
        if isinstance(step, Check):
            arguments["faults"], arguments[f"site{number}"] = plan.fault_site(
                step.fault, program.name
            )

    count = prod(sizes)
    plan.launch(
        elementwise_kernel(KernelForm(program, single, primitive.guarded)),
        triton.cdiv(count, BLOCK),
        fma=False,  # so that joining ops changes no bits, and each device rounds alike
        count=hinted(count),
        sizes=(*sizes[:-1], hinted(sizes[-1])),
        BLOCK=BLOCK,
        INDEX=index_type(*operands),
        **scalar_arguments(program),
        **arguments,
    )


def scalar_arguments(program: Program) -> dict[str, Any]:
    return {
        f"scalar{number}": CallScalar(step.index, u8 if step.dtype is bool_ else step.dtype)
        for number, step in enumerate(program.steps)
        if isinstance(step, Argument)
    }


def _stride_arguments(strides: Shape) -> tuple[Int | Const, ...]:
    """Hints are given only where they can widen accesses, since each one is another variant."""
    *outer, inner = strides
    if inner == 1:
        return (*map(hinted, outer), Const(1))
    return (*map(Int, outer), Int(inner) if inner else Const(0))
