"""Loads and stores for the generated functions that the matmul and reduction kernels call.

Such a function takes `operands`, which are its tensors and then its scalars, and a `place`: (row
numbers, sizes of the row dims, which rows exist, and the same three for the columns). A tensor is
(pointer, strides of the row dims, strides of the column dims). An output may instead be (tensor
descriptor,), and then the place ends with the coordinates of the tile's corner.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import strided_offset


@triton.jit
def load(
    tensor: tl.tuple, place: tl.tuple, BY_ROW: tl.constexpr, BY_COLUMN: tl.constexpr
) -> tl.tensor:
    """What repeats along an axis, as a bias does, is loaded once and left to be broadcast."""
    row, row_sizes, row_inside, column, column_sizes, column_inside = place[0:6]
    if BY_ROW and BY_COLUMN:
        values = tl.load(_addresses(tensor, place), row_inside & column_inside, 0)
    elif BY_ROW:
        values = tl.load(tensor[0] + strided_offset(row, row_sizes, tensor[1]), row_inside, 0)
    elif BY_COLUMN:
        offsets = strided_offset(column, column_sizes, tensor[2])
        values = tl.load(tensor[0] + offsets, column_inside, 0)
    else:
        values = tl.load(tensor[0])
    return values


@triton.jit
def finish_loads(output: tl.tuple) -> None:
    """Let every thread load before any stores.

    A descriptor's store waits for them all by itself, and Triton pipelines no loop with a barrier.
    """
    if len(output) > 1:
        tl.debug_barrier()


@triton.jit
def store(tensor: tl.tuple, place: tl.tuple, values: tl.tensor) -> None:
    if len(tensor) == 1:
        corner = [coordinate.to(tl.int32) for coordinate in place[6]]
        block = values.to(tensor[0].dtype).reshape(1, values.shape[0], values.shape[1])
        tensor[0].store(corner, block)
    else:
        stored = values.to(tensor[0].dtype.element_ty)
        tl.store(_addresses(tensor, place), stored, place[2] & place[5])


@triton.jit
def _addresses(tensor: tl.tuple, place: tl.tuple) -> tl.tensor:
    row_starts = tensor[0] + strided_offset(place[0], place[1], tensor[1])
    return row_starts + strided_offset(place[3], place[4], tensor[2])
