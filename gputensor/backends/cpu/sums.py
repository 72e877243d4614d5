"""Sums that are both quick and accurate.

NumPy adds pairwise only along contiguous memory, and is slow over short runs. Its quick loops add
one term after another, so they are given only as many as lose little.
"""

from math import prod

import numpy as np

from gputensor.backends.cpu.arrays import is_float
from gputensor.core.backend import Array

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
