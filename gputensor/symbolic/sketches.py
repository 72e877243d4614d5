"""Counts the pieces of a split while the graph is built, by running it on meta tensors.

That is done for two different sizes in place of -1. A count that is the same for both is taken
not to depend on the feeds, and evaluation checks it.
"""

from typing import Any

from gputensor.core.device import Device
from gputensor.core.errors import Error
from gputensor.core.tensor import TensorImpl
from gputensor.symbolic.node import Node, meta, reachable

_ANY_SIZES = (120, 240)  # with many divisors, for the reshapes on the way


def piece_count(pieces: Node) -> int | None:
    with Device("cpu"):
        for node in reachable([pieces], lambda node: () if node._sketches else node._inputs):
            node._sketches = node._sketches or [_sketch(node, turn) for turn in (0, 1)]
    assert pieces._sketches
    first, second = pieces._sketches
    return len(first) if first and second and len(first) == len(second) else None


def _sketch(node: Node, turn: int) -> Any:
    """None where the shape depends on values."""
    inputs = [source._sketches[turn] for source in node._inputs if source._sketches]
    if any(value is None for value in inputs):
        return None
    try:
        value = node._op.sketch(inputs, _ANY_SIZES[turn])
    except (Error, ArithmeticError):
        return None
    return meta(value.shape, value.dtype) if isinstance(value, TensorImpl) else value
