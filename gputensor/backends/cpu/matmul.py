"""Matrix products, through BLAS. Large ones are cut into tiles for the threads, by shape alone."""

import itertools
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import BLOCK, computes, widen
from gputensor.backends.cpu.elementwise import result_of_map, run_map
from gputensor.backends.cpu.reductions import reduce, reduce_in_blocks
from gputensor.backends.cpu.threads import SHARE, cut, in_parallel, with_serial_blas
from gputensor.core import primitives as prims
from gputensor.core.dtypes import Array
from gputensor.core.layout import Shape, ceil_div

# In multiply-adds:
_NEVER_THREADED = 2**13  # by BLAS
_LEAST_TILE = 2**22
_PER_ELEMENT_READ = 12  # what a product with few rows pays for fetching its other operand

# BLAS packs each tile's operands anew, which costs a tenth more for tiles of 256 x 256. Each entry
# is a number of tiles, and the area that they must keep to be halved again.
_LEAST_AREAS = ((64, 2**22), (16, 2**19), (2, 2**17), (1, 2**13))

_SLAB = 32
_LONG_DOT = 256
_MOST_UNDER_GIL = 500  # for a result this short, matmul and vecdot keep the GIL, and dot does not


@computes(prims.Matmul)
def matmul(primitive: prims.Matmul, a: Array, b: Array, out: Array) -> None:
    if a.ndim == 2 and a.itemsize > 2 and a.size * b.shape[1] <= _NEVER_THREADED:
        # dot starts in a third of the time, but takes one element for a scalar: 0 · NaN is then 0.
        if a.size > 1 and b.size > 1 and out.flags.carray and out.dtype is a.dtype:
            a.dot(b, out)
        else:
            np.matmul(a, b, out)
        return
    if a.ndim > 2:
        a, b = widen(_without_repeats(a)), widen(_without_repeats(b))
    tiles = _tiles(out.shape, a.shape[-1])
    if len(tiles) == 1:
        with_serial_blas(_multiply, a, b, out)
        return
    if out.ndim > 2:
        a, b = (np.broadcast_to(x, (*out.shape[:-2], *x.shape[-2:])) for x in (a, b))

    def multiply_tile(tile: tuple[slice, ...]) -> None:
        *batch, rows, columns = tile
        _multiply(a[*batch, rows], b[*batch, :, columns], out[tile])

    in_parallel(multiply_tile, tiles)


def _multiply(a: Array, b: Array, out: Array) -> None:
    a, b = widen(a), widen(b)
    if out.ndim == 2 and len(a) <= _SLAB and b.size > BLOCK and b.flags.f_contiguous:
        _multiply_few_rows(a, b, out)
    elif a.dtype == out.dtype and out.shape[:-2] in (a.shape[:-2], b.shape[:-2]):
        np.matmul(a, b, out)
    else:
        out[...] = np.matmul(a, b)


def _multiply_few_rows(a: Array, b: Array, out: Array) -> None:
    """A linear layer in decoding, whose time goes on reading the weight."""
    if len(a) == 1:
        # Dot products read memory as one stream, in two thirds of the time that gemv's four take.
        streams = len(b) >= _LONG_DOT and b.shape[1] > _MOST_UNDER_GIL
        out[0] = np.vecdot(np.ascontiguousarray(a), b.T) if streams else np.dot(a[0], b)
        return
    # BLAS reads small matrices in place. Packing the whole weight takes up to three times as long.
    whole = b.shape[1] // _SLAB * _SLAB
    slabs = b.T[:whole].reshape(-1, _SLAB, len(b)).mT
    out[:, :whole] = np.matmul(a, slabs).swapaxes(0, 1).reshape(len(a), whole)
    out[:, whole:] = np.matmul(a, b[:, whole:])


@lru_cache(maxsize=1024)
def _tiles(shape: Shape, depth: int) -> list[tuple[slice, ...]]:
    """Whole matrices while there are several, and then squarish parts."""
    tile, count = list(shape), 1
    while True:
        *batch, rows, columns = tile
        work = prod(batch) * depth * (rows * columns + _PER_ELEMENT_READ * (rows + columns))
        least_area = next(area for tiles, area in _LEAST_AREAS if count >= tiles)
        longer = -1 if columns >= rows else -2
        dim = next((dim for dim, size in enumerate(batch) if size > 1), longer)
        is_thin = min(rows, columns) <= _SLAB and tile[longer] >= 8 * _SLAB
        has_room = dim >= 0 or is_thin or rows * columns >= least_area
        if work < 2 * _LEAST_TILE * max(count // 16, 1) or not has_room:
            return list(itertools.product(*map(cut, shape, tile)))
        tile[dim], count = ceil_div(tile[dim], 2), 2 * count


def _without_repeats(x: Array) -> Array:
    """One matrix of each broadcast batch dim, so that widening does not multiply the memory."""
    if 0 not in x.strides[:-2]:
        return x
    return x[tuple(slice(None) if stride else slice(1) for stride in x.strides[:-2])]


# Elementwise programs after a matrix product, and before a reduction.

_ROW_SUMS = prims.Reduce("sum", (1,))


@computes(prims.MatmulThenPointwise)
def matmul_then_map(primitive: prims.MatmulThenPointwise, a: Array, b: Array, *others: Any) -> None:
    """BLAS is fastest on the whole product, so only the map goes block by block."""
    tensors = [x for x in others if isinstance(x, np.ndarray)]
    extra_count = len(tensors) - len(primitive.pointwise.program.results)
    extras, outputs = tensors[:extra_count], tensors[extra_count:]
    dtype = np.float64 if a.itemsize == 8 else np.float32
    for product in outputs:  # an output can hold the product until the map replaces it
        fits = product.dtype == dtype and product.flags.c_contiguous
        if fits and not any(np.may_share_memory(product, extra) for extra in extras):
            break
    else:
        product = np.empty(outputs[0].shape, dtype)
    matmul(primitive.matmul, a, b, product.reshape(*a.shape[:-1], b.shape[-1]))
    run_map(primitive.pointwise, product, *others)


@computes(prims.MatmulWithRowSums)
def matmul_with_row_sums(
    primitive: prims.MatmulWithRowSums, a: Array, b: Array, out: Array, sums: Array
) -> None:
    a = widen(a)
    matmul(primitive.matmul, a, b, out)
    reduce(_ROW_SUMS, a, sums[:, None])


@computes(prims.PointwiseThenReduce)
def map_then_reduce(primitive: prims.PointwiseThenReduce, *operands: Any) -> None:
    *inputs, out = (x for x in operands if isinstance(x, np.ndarray))
    program, scalars = primitive.pointwise.program, operands[len(inputs) + 1 :]
    if inputs[0].size <= SHARE:
        reduce(primitive.reduce, result_of_map(program, inputs, scalars), out)
    else:
        values_of = partial(result_of_map, program, scalars=scalars)
        reduce_in_blocks(primitive.reduce, values_of, inputs, out)
