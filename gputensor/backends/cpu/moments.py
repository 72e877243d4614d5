"""The reductions of batch and group norm: blocks that fit the cache, added up in f64."""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod

import numpy as np

from gputensor.backends.cpu.arrays import computes, widen
from gputensor.backends.cpu.threads import in_parallel
from gputensor.core.backend import Array
from gputensor.core.fused.moments import CenteredSums, Moments
from gputensor.core.layout import Shape

_BLOCK = 2**17
# einsum may add a block's values one after another, which drifts in f32 if they are many.
_MOST_TERMS = 2**12


def _blocks(shape: Shape, dims: Shape) -> list[tuple[slice, ...]]:
    cuts, elements, terms = [], 1, 1
    for dim, size in reversed(list(enumerate(shape))):
        room = min(_BLOCK // elements, _MOST_TERMS // terms if dim in dims else size)
        length = min(max(room, 1), size)
        elements, terms = elements * length, terms * (length if dim in dims else 1)
        cuts.append([slice(start, start + length) for start in range(0, size, length)])
    return list(product(*cuts[::-1]))


def _sums(products: Callable[..., Sequence[Sequence[Array]]], dims: Shape, *arrays: Array) -> Array:
    """Sums over `dims`, stacked. `products` takes a block of each array and gives their factors."""
    shape = arrays[0].shape
    axes = list(range(len(shape)))
    kept = [dim for dim in axes if dim not in dims]
    whole = [np.broadcast_to(array, shape) for array in arrays]

    def work(block: tuple[slice, ...]) -> list[Array]:
        each = products(*(widen(array[block]) for array in whole))
        return [np.einsum(*(a for f in factors for a in (f, axes)), kept) for factors in each]

    blocks = _blocks(shape, dims)
    parts = in_parallel(work, blocks)
    totals = np.zeros((len(parts[0]), *(shape[dim] for dim in kept)))
    for block, part in zip(blocks, parts):
        totals[(slice(None), *(block[dim] for dim in kept))] += part
    return np.expand_dims(totals, [dim + 1 for dim in dims])


@computes(Moments)
def moments(primitive: Moments, x: Array, center: Array, residual: Array, variance: Array) -> None:
    def distances(x: Array, center: Array) -> Sequence[Sequence[Array]]:
        distance = x - center
        return [distance], [distance, distance]

    dims, count = primitive.dims, prod(x.shape[dim] for dim in primitive.dims)
    center[...] = _sums(lambda x: [[x]], dims, x)[0] / count
    residual[...], mean_square = rest = _sums(distances, dims, x, center) / count
    variance[...] = np.maximum(mean_square - rest[0] ** 2, 0)


@computes(CenteredSums)
def centered_sums(
    primitive: CenteredSums, grad: Array, x: Array, center: Array, out: Array
) -> None:
    out[...] = _sums(lambda g, x, c: ([g], [g, x - c]), primitive.dims, grad, x, center)
