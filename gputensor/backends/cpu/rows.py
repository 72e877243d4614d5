"""What the routines that work along rows share."""

import numpy as np

from gputensor.backends.cpu.arrays import widen
from gputensor.core.backend import Array


def dense(x: Array) -> Array:
    """Widened and contiguous: only then does NumPy add a row pairwise."""
    return np.ascontiguousarray(widen(x))


def workspace(out: Array) -> Array | None:
    """`out` if a result can be worked out in it, which spares the cache a temporary."""
    return out if out.itemsize > 2 and out.flags.c_contiguous else None
