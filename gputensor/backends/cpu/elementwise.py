"""Runs an elementwise program in the way that suits the size of its arrays."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import computes
from gputensor.backends.cpu.large_maps import run_large_map
from gputensor.backends.cpu.small_maps import reader_of, writer_of
from gputensor.core.dtypes import Array
from gputensor.core.primitives import Pointwise
from gputensor.core.program import Check, Load, LoweredExpr, Position


@computes(Pointwise)
def run_map(primitive: Pointwise, *operands: Any) -> None:
    routine_of(primitive)(*operands)


def result_of_map(program: LoweredExpr, inputs: Sequence[Array], scalars: Sequence[Any]) -> Array:
    """The one result of a program with no Position, on inputs of one shape. It may be an input."""
    result, shape = np.asarray(reader_of(program)(*inputs, *scalars)), inputs[0].shape
    return result if result.shape == shape else np.broadcast_to(result, shape)  # if it uses none


@lru_cache(maxsize=4096)
def routine_of(primitive: Pointwise) -> Callable[..., None]:
    """Takes the inputs, the outputs, then the scalars."""
    program = primitive.program
    # A check must fail before anything is written, and positions count over the whole output.
    if any(isinstance(step, Check | Position) for step in program.steps):
        return writer_of(program)
    input_count = sum(isinstance(step, Load) for step in program.steps)
    return writer_of(program, partial(run_large_map, program, input_count))
