"""Matrix products, through BLAS."""

import numpy as np

from gputensor.backends.cpu.arrays import computes, widen
from gputensor.core.backend import Array
from gputensor.core.primitives import Matmul


@computes(Matmul)
def matmul(primitive: Matmul, a: Array, b: Array, out: Array) -> None:
    a, b = widen(_without_repeats(a)), widen(_without_repeats(b))
    if a.dtype == out.dtype and np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) == out.shape[:-2]:
        np.matmul(a, b, out=out)
    else:
        out[...] = np.matmul(a, b)


def _without_repeats(x: Array) -> Array:
    """One matrix of each broadcast batch dim, so that widening does not multiply the memory."""
    if 0 not in x.strides[:-2]:
        return x
    return x[tuple(slice(None) if stride else slice(1) for stride in x.strides[:-2])]
