"""A user's kernel comes with its grid and arguments, so nothing is left to choose."""

from dataclasses import replace
from math import prod

from gputensor.backends.cuda.compiling.compiler import compile_launch
from gputensor.backends.cuda.launch import (
    VECTOR_BYTES,
    Access,
    Argument,
    CallScalar,
    Const,
    Int,
    Launch,
    Operand,
    Pointer,
)
from gputensor.backends.cuda.plan import Plan, plans, updates
from gputensor.core import primitives as prims
from gputensor.core.dtypes import bool_, u8
from gputensor.core.layout import MAX_ELEMENTS, row_major


@plans(prims.UserKernel)
def plan_user_kernel(plan: Plan, call: prims.UserKernel, *operands: Operand) -> None:
    def placed(argument: prims.KernelArgument) -> Argument:
        match argument:
            case prims.TensorArgument(number, written):
                access = Access.READ | Access.WRITE if written else Access.READ
                return Pointer(operands[number], access, as_i1=operands[number].dtype is bool_)
            case prims.ScalarArgument(number, dtype):
                return CallScalar(number, dtype)
            case prims.AlignedArgument(value, wide):
                return Int(value, VECTOR_BYTES, wide)
            case prims.ConstantArgument(value):
                return Const(value)
        return tuple(map(placed, argument))

    launch = Launch(
        call.kernel,
        call.grid[0],
        tuple(map(placed, call.arguments)),
        warps=call.warps,
        stages=call.stages,
        grid_yz=call.grid[1:],
        by_user=True,
    )
    if call.kernel.may_make_descriptors and (room := _descriptor_bytes(plan, launch)):
        launch = replace(launch, scratch=updates(plan.scratch((room * prod(call.grid),), u8)))
    plan.launches.append(launch)


def _descriptor_bytes(plan: Plan, launch: Launch) -> int:
    """What each program needs. Only the compiler knows, and it refuses a launch with too little."""
    plenty = Operand(0, u8, row_major((MAX_ELEMENTS,)), True)
    return compile_launch(replace(launch, scratch=updates(plenty)), plan.gpu).scratch_per_program
