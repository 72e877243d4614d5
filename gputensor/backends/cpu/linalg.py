"""Matrix factorisations, by the LAPACK that NumPy ships."""

import numpy as np

from gputensor.backends import lapack
from gputensor.backends.cpu.arrays import computes
from gputensor.core.dtypes import Array
from gputensor.core.primitives import Lapack


@computes(Lapack)
def factor(primitive: Lapack, *arrays: Array) -> None:
    *inputs, out = arrays
    out[...] = lapack.run(np, primitive.op, primitive.routine, *inputs)
