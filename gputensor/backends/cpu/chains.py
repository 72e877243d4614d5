"""Elementwise programs after a matrix product, and before a reduction."""

from functools import partial
from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import computes, widen
from gputensor.backends.cpu.blocking import SHARE
from gputensor.backends.cpu.elementwise import result_of_map, run_map
from gputensor.backends.cpu.matmul import matmul
from gputensor.backends.cpu.reductions import reduce, reduce_in_blocks
from gputensor.core.backend import Array
from gputensor.core.fused.chains import MapThenReduce, MatmulThenMap, MatmulWithRowSums
from gputensor.core.primitives import Reduce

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
    if inputs[0].size <= SHARE:
        reduce(primitive.reduce, result_of_map(program, inputs, scalars), out)
    else:
        values_of = partial(result_of_map, program, scalars=scalars)
        reduce_in_blocks(primitive.reduce, values_of, inputs, out)
