"""Reductions, running sums and sorting."""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod

import numpy as np

from gputensor.backends.cpu.arrays import computes, is_float, store, widen
from gputensor.backends.cpu.blocking import SHARE, SINGLE_PASS_SHARE, cut, in_memory_order
from gputensor.backends.cpu.sums import SHORT_SUM, sum_over
from gputensor.backends.cpu.threads import in_parallel
from gputensor.core.backend import Array
from gputensor.core.layout import Shape
from gputensor.core.primitives import Argsort, Cumsum, Reduce
from gputensor.core.rounding import ceil_div

_FOLDS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}

# A block's result is kept until all are done, so it must be this much smaller than the block.
_LEAST_SHRINKING = 64


@computes(Reduce)
def reduce(primitive: Reduce, x: Array, out: Array) -> None:
    reduction, dims = primitive.reduction, primitive.dims
    if reduction == "sum" and x.size <= SHORT_SUM and x.dtype.char in "fd":
        np.add.reduce(x, dims, x.dtype, out, keepdims=True)
        return
    if x.size > SINGLE_PASS_SHARE and reduction in _FOLDS:
        reduce_in_blocks(primitive, lambda parts: widen(parts[0]), [x], out, SINGLE_PASS_SHARE)
        return
    x = widen(x)
    count = x.size // out.size
    if reduction in ("argmax", "argmin"):
        rows = np.moveaxis(x, dims, range(-len(dims), 0)).reshape(-1, count)
        found = rows.argmax(1) if reduction == "argmax" else rows.argmin(1)
        out[...] = found.reshape(out.shape)
    elif reduction in ("max", "min"):
        out[...] = _FOLDS[reduction].reduce(x, dims, keepdims=True)
    elif reduction == "prod":
        out[...] = x.prod(dims, x.dtype if is_float(x) else np.int64, keepdims=True)
    else:
        total = sum_over(x, dims)
        store(out, total / count if reduction == "mean" else total)


def reduce_in_blocks(
    primitive: Reduce,
    values_of: Callable[[list[Array]], Array],
    inputs: Sequence[Array],
    out: Array,
    most: int = SHARE,
) -> None:
    """The sum, mean, max or min of some values, which come from blocks of inputs of one shape."""
    widest = max(inputs, key=lambda x: prod(n for n, step in zip(x.shape, x.strides) if step))
    order = in_memory_order(widest)
    inputs, out = [x.transpose(order) for x in inputs], out.transpose(order)
    shape, dims = inputs[0].shape, tuple(sorted(order.index(dim) for dim in primitive.dims))
    fold = _FOLDS[primitive.reduction]

    def reduce_block(index: tuple[slice, ...]) -> Array:
        values = values_of([x[index] for x in inputs])
        return (
            sum_over(values, dims) if fold is np.add else fold.reduce(values, dims, keepdims=True)
        )

    indexes = list(product(*map(cut, shape, _block_shape(shape, dims, most))))
    partials = in_parallel(reduce_block, indexes)
    total = np.empty(out.shape, np.float64 if is_float(partials[0]) else partials[0].dtype)
    for index, partial in zip(indexes, partials):
        running = total[tuple(slice(None) if dim in dims else at for dim, at in enumerate(index))]
        if any(index[dim].start for dim in dims):
            fold(running, partial, out=running)
        else:
            running[...] = partial
    store(out, total / (widest.size // out.size) if primitive.reduction == "mean" else total)


def _block_shape(shape: Shape, dims: tuple[int, ...], most: int) -> list[int]:
    """As long in the inner dims as leaves room for some of the reduced ones."""
    block, room = list(shape), most
    reserved = min(prod(shape[dim] for dim in dims), _LEAST_SHRINKING)
    for dim in reversed(range(len(shape))):
        block[dim] = max(min(shape[dim], room if dim in dims else room // reserved), 1)
        room //= block[dim]
        if dim in dims:
            reserved = ceil_div(reserved, block[dim])
    return block


@computes(Cumsum)
def cumsum(primitive: Cumsum, x: Array, out: Array) -> None:
    store(out, np.cumsum(widen(x), primitive.dim, np.float64 if is_float(x) else np.int64))


@computes(Argsort)
def argsort(primitive: Argsort, x: Array, out: Array) -> None:
    dim, x = primitive.dim, widen(x)
    if primitive.descending:  # sorting the reversed row keeps ties in order once reversed again
        order = np.argsort(np.flip(x, dim), dim, stable=True)
        out[...] = x.shape[dim] - 1 - np.flip(order, dim)
    else:
        out[...] = np.argsort(x, dim, stable=True)
