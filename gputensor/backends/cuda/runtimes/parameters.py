"""The parameters that a compiled kernel takes, as launched and as its PTX declares them."""

import re
from collections.abc import Sequence

from gputensor.backends.cuda.launch import (
    Address,
    Argument,
    Int,
    Launch,
    Parameter,
    Pointer,
    flattened,
)

# Triton appends two addresses, of its global and profile scratch. The second is always null here.
HIDDEN_ADDRESSES = 2
ADDRESS_BYTES = 8


def parameters_of(launch: Launch) -> list[Parameter]:
    """The arguments in order, then the hidden ones."""
    return [*flattened(launch.arguments), launch.scratch or Int(0), Int(0)]


def packed_sizes(arguments: Sequence[Argument]) -> list[int]:
    """The bytes of each parameter that the launcher packs."""
    return [*map(_size, flattened(arguments)), *[ADDRESS_BYTES] * HIDDEN_ADDRESSES]


def declared_sizes(ptx: str) -> list[int]:
    """The bytes of each parameter that the PTX's entry point reads."""
    [declarations] = re.findall(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)
    found = re.findall(r"\.param .*?\.[busf](\d+) .*?(?:\[(\d+)\])?,?$", declarations, re.MULTILINE)
    return [int(bits) // 8 * int(length or 1) for bits, length in found]


def _size(parameter: Parameter) -> int:
    if isinstance(parameter, Pointer | Address):
        return ADDRESS_BYTES
    if isinstance(parameter, Int):
        return 8 if parameter.wide else 4
    return parameter.dtype.size_in_bytes
