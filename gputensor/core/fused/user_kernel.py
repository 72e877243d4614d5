"""One launch of a user's Triton kernel. Only the CUDA backend has it, and nothing decomposes it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, TypeAlias

from gputensor.core.dtypes import AnyDType
from gputensor.core.primitives import Primitive


@dataclass(frozen=True)
class TensorArgument:
    """The input with this number."""

    number: int
    written: bool


@dataclass(frozen=True)
class ScalarArgument:
    """The call's scalar with this number."""

    number: int
    dtype: AnyDType


@dataclass(frozen=True)
class AlignedArgument:
    """A run-time int that the compiler is told is a multiple of 16."""

    value: int
    wide: bool


@dataclass(frozen=True)
class ConstantArgument:
    value: Hashable
    text: str  # tells 1 from 1.0 and True


KernelArgument: TypeAlias = (
    "TensorArgument | ScalarArgument | AlignedArgument | ConstantArgument"
    " | tuple[KernelArgument, ...]"
)


@dataclass(frozen=True)
class UserKernel(Primitive):
    """*tensors -> those of them that are written, in place and perhaps in part.

    A written tensor is an input too, so what filled it before is never taken for dead work.
    Tensors may have any strides and may overlap.
    """

    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[KernelArgument, ...]
    warps: int
    stages: int
