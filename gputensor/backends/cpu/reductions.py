"""Reductions, running sums and sorting."""

from math import prod

import numpy as np

from gputensor.backends.cpu.arrays import computes, is_float, store, widen
from gputensor.core.backend import Array
from gputensor.core.primitives import Argsort, Cumsum, Reduce

# Up to this many f32 values can be added one after another with little loss.
_SHORT_SUM = 128


@computes(Reduce)
def reduce(primitive: Reduce, x: Array, out: Array) -> None:
    reduction, dims = primitive.reduction, primitive.dims
    x = widen(x)
    count = prod(x.shape[dim] for dim in dims)
    if reduction in ("argmax", "argmin"):
        rows = np.moveaxis(x, dims, range(-len(dims), 0)).reshape(-1, count)
        found = rows.argmax(1) if reduction == "argmax" else rows.argmin(1)
        out[...] = found.reshape(out.shape)
    elif reduction in ("max", "min"):
        out[...] = (np.maximum if reduction == "max" else np.minimum).reduce(x, dims, keepdims=True)
    elif reduction == "prod":
        out[...] = x.prod(dims, x.dtype if is_float(x) else np.int64, keepdims=True)
    else:
        total = np.add.reduce(x, dims, sum_dtype(x, dims, count), keepdims=True)
        store(out, total / count if reduction == "mean" else total)


def sum_dtype(x: Array, dims: tuple[int, ...], count: int) -> type:
    if not is_float(x):
        return np.int64
    # NumPy adds pairwise only along contiguous memory. Elsewhere f32 would drift.
    pairwise = x.flags.c_contiguous and dims == tuple(range(x.ndim - len(dims), x.ndim))
    return x.dtype.type if pairwise or count <= _SHORT_SUM else np.float64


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
