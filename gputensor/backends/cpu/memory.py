"""Host memory: getting some that is fast to work in, and handing it to other processes."""

import numpy as np

from gputensor.backends.cpu.arrays import computes
from gputensor.core.collectives import Collective
from gputensor.core.dtypes import Array, Bytes

_LINE = 64
LEAST_ALIGNED = 2**16  # for fewer bytes, finding the address costs more than it saves

# glibc gives freed memory back to the system at once, and each page of the next array then costs
# a fault: more than the arithmetic on it. Once it has seen a block freed, of up to 32 MiB, it keeps
# twice as much for reuse. This one is never touched.
np.empty(31 * 2**20, np.uint8)


def aligned_bytes(nbytes: int) -> Bytes:
    """Uninitialized, and starting at a cache line.

    malloc puts one array 16 bytes past another's place in its page, which slows a copy between
    them tenfold on AMD's processors.
    """
    room = np.empty(nbytes + _LINE, np.uint8)
    start = -room.ctypes.data % _LINE
    return room[start : start + nbytes]


# Hands host memory to whatever carries it between processes.


@computes(Collective)
def collective(primitive: Collective, x: Array, out: Array) -> None:
    primitive.carrier(primitive, x.ctypes.data, out.ctypes.data)
