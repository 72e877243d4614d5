"""Working through the rows of a tensor in blocks that fit the cache."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gputensor.backends.cpu.arrays import BLOCK
from gputensor.core.backend import Array


def as_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def row_blocks(matrix: Array) -> Iterator[slice]:
    length = max(2 * BLOCK // matrix.shape[1], 1)
    return (slice(start, start + length) for start in range(0, len(matrix), length))


@contextmanager
def writing_rows(out: Array) -> Iterator[Array]:
    """A matrix to fill in place of `out`, which may have any strides."""
    if out.flags.c_contiguous:
        yield as_rows(out)
    else:
        dense = np.empty(out.shape, out.dtype)
        yield as_rows(dense)
        out[...] = dense
