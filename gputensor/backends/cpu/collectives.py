"""Hands host memory to whatever carries it between processes."""

from gputensor.backends.cpu.arrays import computes
from gputensor.core.backend import Array
from gputensor.core.collectives import Collective


@computes(Collective)
def collective(primitive: Collective, x: Array, out: Array) -> None:
    primitive.carrier(primitive, x.ctypes.data, out.ctypes.data)
