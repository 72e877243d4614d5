"""Sums and other reductions, running sums, sorting, and the norm of many tensors."""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import computes, is_float, store, widen
from gputensor.backends.cpu.threads import (
    SHARE,
    SINGLE_PASS_SHARE,
    cut,
    in_memory_order,
    in_parallel,
)
from gputensor.core.dtypes import Array
from gputensor.core.layout import Shape, ceil_div
from gputensor.core.primitives import NORM_LIMITS, Argsort, Cumsum, GlobalNorm, Reduce

# Sums that are both quick and accurate.
#
# NumPy adds pairwise only along contiguous memory, and is slow over short runs. Its quick loops add
# one term after another, so they are given only as many as lose little.

SHORT_SUM = 128  # f32 values that can be added one after another
_LONGEST_EINSUM = 1024  # it adds sixteen at a time
_LONGEST_DOT = 2**13  # BLAS has a few dozen running sums, and threads only for longer ones
_PARTS = 32
_FEW = 2048  # elements, whose sum takes less time than choosing a way


def sum_over(x: Array, dims: tuple[int, ...]) -> Array:
    """Over ascending dims, which are kept. Ints give i64, and f32 may give f64."""
    if not is_float(x):
        return np.add.reduce(x, dims, np.int64, keepdims=True)
    count, dense = prod([x.shape[dim] for dim in dims]), x.flags.c_contiguous
    pairwise = dense and (not dims or dims[0] == x.ndim - len(dims))
    if dense and dims and x.size > _FEW:
        kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
        if prod(kept[dims[0] :]) == 1:
            return row_sums(x.reshape(-1, count)).reshape(kept)
        if prod(kept[: dims[-1]]) == 1:
            return column_sums(x.reshape(count, -1)).reshape(kept)
    dtype = None if pairwise or count <= SHORT_SUM else np.float64
    total: Array = np.add.reduce(x, dims, dtype, keepdims=True)
    return total


def row_sums(x: Array) -> Array:
    """Of contiguous rows, with the last dim kept."""
    sums: Array
    if x.size > _FEW and x.shape[-1] <= _LONGEST_EINSUM:
        sums = np.einsum("...i->...", x)[..., None]
    else:
        sums = np.add.reduce(x, -1, keepdims=True)
    return sums


def row_dot(a: Array, b: Array) -> Array:
    products: Array = np.vecdot(a, b) if a.shape[-1] <= _LONGEST_DOT else (a * b).sum(-1)
    return products[..., None]


def column_sums(x: Array, factors: Array | None = None) -> Array:
    """Of all the contiguous rows of x, or of x * factors, in f64."""
    columns = x.shape[-1]
    terms = [each.reshape(-1, columns) for each in ((x,) if factors is None else (x, factors))]
    whole = len(terms[0]) // _PARTS * _PARTS
    formula = "ij->j" if factors is None else "ij,ij->j"
    total: Array = np.einsum(formula, *[each[whole:] for each in terms]).astype(np.float64)
    if whole:  # a few parts of many rows each are added first, which makes the runs long
        folded = np.einsum(formula, *[each[:whole].reshape(_PARTS, -1) for each in terms])
        total += folded.reshape(-1, columns).sum(0, np.float64)
    return total


# Reductions, running sums and sorting.

_FOLDS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}
_add_up: Callable[..., Array] = np.add.reduce  # whose keywords are slow

# A block's result is kept until all are done, so it must be this much smaller than the block.
_LEAST_SHRINKING = 64


@computes(Reduce)
def reduce(primitive: Reduce, x: Array, out: Array) -> None:
    reduction, dims = primitive.reduction, primitive.dims
    if reduction == "sum" and x.size <= SHORT_SUM and x.dtype.char in "fd":
        _add_up(x, dims, None, out, True)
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


# The norm of many tensors, without a temporary the size of each.

# BLAS adds a dot product in few running sums, and splits a long one among its threads. Short ones
# stay accurate, and give the same bits with any number of threads.
_RUN = 4096


@computes(GlobalNorm)
def global_norm(primitive: GlobalNorm, *operands: Any) -> None:
    *tensors, out = operands[:-2] if primitive.clips else operands
    limit, shift = NORM_LIMITS[out.itemsize]
    total, scale = _sum_of_squares(tensors, out.dtype, 1.0), 1.0
    if total < 1 / limit or total > limit:
        scale = shift if total < 1 else 1 / shift
        total = _sum_of_squares(tensors, out.dtype, scale)
    root = np.sqrt(total)
    out[...] = root / scale
    if primitive.clips:
        factor, max_norm = operands[-2:]
        ratio = max_norm / root * scale if scale < 1 else max_norm / (out + 1e-6)
        factor[...] = np.minimum(ratio, 1)


def _sum_of_squares(tensors: list[Array], dtype: np.dtype[Any], scale: float) -> Any:
    flats = [tensor.reshape(-1) for tensor in tensors]
    parts = [
        x[at : at + SINGLE_PASS_SHARE] for x in flats for at in range(0, x.size, SINGLE_PASS_SHARE)
    ]

    def squares(part: Array) -> Array:
        part = part.astype(dtype, copy=False)
        part = part if scale == 1 else part * scale
        whole = part.size // _RUN * _RUN
        runs, rest = part[:whole].reshape(-1, _RUN), part[None, whole:]
        return np.concatenate([np.vecdot(runs, runs), np.vecdot(rest, rest)])

    is_large = any(x.size > SINGLE_PASS_SHARE for x in flats)
    sums = in_parallel(squares, parts) if is_large else [squares(part) for part in parts]
    return np.concatenate(sums).sum()
