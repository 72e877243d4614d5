"""Matrix products, through BLAS."""

from functools import lru_cache
from itertools import product

import numpy as np

from gputensor.backends.cpu.arrays import computes, widen
from gputensor.backends.cpu.blocking import cut
from gputensor.backends.cpu.threads import in_pool, thread_count
from gputensor.core.backend import Array
from gputensor.core.layout import Shape
from gputensor.core.primitives import Matmul

# BLAS's threads spin for a tenth of a second after a product, on the cores that the next ops need,
# and are five times slower than one thread on a busy machine. So they get only products with few
# rows or columns, as in decoding, where their quick start counts. The pool does the others.
_LEAST_SIDE = 32
# In multiply-adds:
_NEVER_THREADED = 2**18
_LEAST_TILE = 2**22


@computes(Matmul)
def matmul(primitive: Matmul, a: Array, b: Array, out: Array) -> None:
    if a.ndim > 2:
        a, b = _without_repeats(a), _without_repeats(b)
    a, b = widen(a), widen(b)
    work = out.size * a.shape[-1]
    if work <= _NEVER_THREADED or (out.ndim == 2 and min(out.shape) < _LEAST_SIDE):
        _multiply(a, b, out)
        return
    if out.ndim > 2:
        a, b = (np.broadcast_to(x, (*out.shape[:-2], *x.shape[-2:])) for x in (a, b))

    def multiply_tile(tile: tuple[slice, ...]) -> None:
        *batch, rows, columns = tile
        _multiply(a[*batch, rows], b[*batch, :, columns], out[tile])

    in_pool(multiply_tile, _tiles(out.shape, max(min(work // _LEAST_TILE, thread_count()), 1)))


def _multiply(a: Array, b: Array, out: Array) -> None:
    if a.dtype == out.dtype and out.shape[:-2] in (a.shape[:-2], b.shape[:-2]):
        np.matmul(a, b, out)
    else:
        out[...] = np.matmul(a, b)


@lru_cache(maxsize=1024)
def _tiles(shape: Shape, count: int) -> list[tuple[slice, ...]]:
    """Up to `count` parts of a product: whole matrices if there are enough, or else squarish."""
    pieces = []
    for size in shape[:-2]:
        pieces.append(min(size, count))
        count //= pieces[-1]
    rows, columns = shape[-2:]
    divisors = [down for down in range(1, count + 1) if count % down == 0]
    down = min(divisors, key=lambda down: rows / down + columns * down / count)
    pieces += [down, count // down]
    return list(product(*(cut(size, -(-size // each)) for size, each in zip(shape, pieces))))


def _without_repeats(x: Array) -> Array:
    """One matrix of each broadcast batch dim, so that widening does not multiply the memory."""
    if 0 not in x.strides[:-2]:
        return x
    return x[tuple(slice(None) if stride else slice(1) for stride in x.strides[:-2])]
