"""Elementwise programs after a matrix product, and before a reduction."""

from math import prod
from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import BLOCK, computes, is_float, store, widen
from gputensor.backends.cpu.elementwise import blocks, result_of_map, run_map
from gputensor.backends.cpu.matmul import matmul
from gputensor.backends.cpu.reductions import reduce, sum_dtype
from gputensor.core.backend import Array
from gputensor.core.fused.chains import MapThenReduce, MatmulThenMap, MatmulWithRowSums
from gputensor.core.primitives import Reduce

_FOLDS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}
_SHORT_PROGRAM = 4
_ROW_SUMS = Reduce("sum", (1,))


@computes(MatmulThenMap)
def matmul_then_map(primitive: MatmulThenMap, a: Array, b: Array, *others: Any) -> None:
    """BLAS is fastest on the whole product, so only the map goes block by block."""
    tensors = [x for x in others if isinstance(x, np.ndarray)]
    extra_count = len(tensors) - len(primitive.map.program.results)
    extras, outputs = tensors[:extra_count], tensors[extra_count:]
    dtype = np.float64 if a.itemsize == 8 else np.float32
    for product in outputs:  # an output can hold the product until the map replaces it
        fits = product.dtype == dtype and product.flags.c_contiguous
        if fits and not any(np.may_share_memory(product, extra) for extra in extras):
            break
    else:
        product = np.empty(outputs[0].shape, dtype)
    matmul(primitive.matmul, a, b, product.reshape(*a.shape[:-1], b.shape[-1]))
    run_map(primitive.map, product, *others)


@computes(MatmulWithRowSums)
def matmul_with_row_sums(
    primitive: MatmulWithRowSums, a: Array, b: Array, out: Array, sums: Array
) -> None:
    a = widen(a)
    matmul(primitive.matmul, a, b, out)
    reduce(_ROW_SUMS, a, sums[:, None])


@computes(MapThenReduce)
def map_then_reduce(primitive: MapThenReduce, *operands: Any) -> None:
    *inputs, out = (x for x in operands if isinstance(x, np.ndarray))
    program, scalars = primitive.map.program, operands[len(inputs) + 1 :]
    # A short program has few temporaries to keep in the cache, and needs fewer, larger blocks.
    most = BLOCK * (4 if len(program.steps) <= _SHORT_PROGRAM else 1)
    if inputs[0].size <= 2 * most:
        reduce(primitive.reduce, result_of_map(program, inputs, scalars), out)
        return

    widest = max(inputs, key=lambda x: prod(n for n, step in zip(x.shape, x.strides) if step))
    order = sorted(range(out.ndim), key=lambda dim: -widest.strides[dim])
    inputs, out = [x.transpose(order) for x in inputs], out.transpose(order)
    shape, dims = inputs[0].shape, [order.index(dim) for dim in primitive.reduce.dims]
    fold = _FOLDS[primitive.reduce.reduction]
    adds, total = fold is np.add, None
    for index in blocks(shape, most):
        block = [slice(at, at + 1) if isinstance(at, int) else at for at in index]
        values = result_of_map(program, [x[*block] for x in inputs], scalars)
        if total is None:
            wide = np.float64 if is_float(values) else np.int64
            total = np.empty(out.shape, wide if adds else values.dtype)
        long = tuple(sorted(dim for dim in dims if values.shape[dim] > 1))
        if long:
            count = prod(values.shape[dim] for dim in long)
            dtype = sum_dtype(values, long, count) if adds else None
            values = fold.reduce(values, long, dtype, keepdims=True)
        running = total[tuple(slice(None) if dim in dims else at for dim, at in enumerate(block))]
        if any(at.start for dim, at in enumerate(block) if dim in dims):
            fold(running, values, out=running)
        else:
            running[...] = values
    assert total is not None
    is_mean = primitive.reduce.reduction == "mean"
    store(out, total / prod(shape[dim] for dim in dims) if is_mean else total)
