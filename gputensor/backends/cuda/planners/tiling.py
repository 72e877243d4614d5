"""What the planners of hand-written kernels share: orders of dims, alignment hints and splits."""

from math import inf, prod
from typing import Any, NamedTuple

import triton.language as tl

from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import VECTOR_BYTES, Const, Int, Operand
from gputensor.backends.cuda.plan import index_type
from gputensor.core.dtypes import AnyDType
from gputensor.core.layout import Shape, coalesce
from gputensor.core.rounding import ceil_div

# Warps to a multiprocessor that keep enough loads in flight to cover the memory's latency.
_BUSY_WARPS = 32

# A split must be worth the second launch that it brings.
_FEWEST_STEPS = 4

# The error of a running f32 sum grows with its length: 128 terms of 0.1 are off by 1e-6.
_MOST_STEPS = 128


class Tile(NamedTuple):
    """A block of rows, as in `triton_kernels.rows`. `axis` is 1 if rows run along memory."""

    rows: int
    columns: int
    axis: int
    warps: int

    @property
    def constants(self) -> dict[str, Any]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, "AXIS": self.axis}


def spacing(stride: int) -> float:
    """Orders dims by how well a walk along them coalesces. A broadcast dim gains nothing."""
    return stride or inf


def merge_dims(shape: Shape, *all_strides: Shape) -> tuple[Shape, tuple[Shape, ...]]:
    """`coalesce`, except that a lone element has stride 0, which never passes for contiguous."""
    sizes, merged = coalesce(shape, *all_strides)
    return sizes, ((0,),) * len(all_strides) if sizes == (1,) else merged


def memory_order(shape: Shape, *all_strides: Shape) -> tuple[Shape, tuple[Shape, ...]]:
    """The dims, sorted so that the first strides descend, then merged."""
    order = sorted(range(len(shape)), key=lambda dim: -spacing(all_strides[0][dim]))
    return merge_dims(*(tuple(values[dim] for dim in order) for values in (shape, *all_strides)))


def vector_length(dtype: AnyDType, extent: int, *strides: int) -> int:
    """The elements in one load: 16 bytes' worth if runs of `extent` hold whole vectors, else 1.

    One of the strides must be 1. Hints are given all together or not at all, to keep variants few.
    """
    length = VECTOR_BYTES // dtype.size_in_bytes
    others = [stride for stride in strides if stride != 1]
    whole = all(value % length == 0 for value in (extent, *others))
    return length if whole and len(others) == len(strides) - 1 else 1


def hint_stride(stride: int, length: int) -> Int | Const:
    """A stride of an operand whose `vector_length` is `length`."""
    return Const(1) if stride == 1 else Int(stride, length)


def hint_strides(strides: Shape, length: int) -> tuple[Int | Const, ...]:
    return tuple(hint_stride(stride, length) for stride in strides)


def hint_sizes(sizes: Shape, length: int) -> tuple[Int, ...]:
    """Sizes whose last dim is loaded `length` elements at a time."""
    return (*map(Int, sizes[:-1]), Int(sizes[-1], length))


def overhang(block: int, sizes: Shape, strides: Shape) -> int:
    """How far past the end of these dims the masked lanes of a last block may count."""
    return ceil_div(block, prod(sizes[1:]) or 1) * strides[0]


def tile_index_type(most_overhang: int, *operands: Operand) -> Any:
    """`index_type`, but wide too if masked lanes would overflow: a few rows, very far apart."""
    return index_type(*operands) if most_overhang < 2**30 else tl.int64


def split_rows(gpu: Gpu, tile: Tile, row_blocks: int, columns: int, most: float = inf) -> Shape:
    """(splits, steps): how many programs share a row, at `most`, and the tiles that each takes."""
    tiles = ceil_div(columns, tile.columns)
    to_fill_gpu = gpu.multiprocessors * _BUSY_WARPS // tile.warps // row_blocks
    wanted = max(min(to_fill_gpu, tiles // _FEWEST_STEPS), ceil_div(tiles, _MOST_STEPS))
    steps = ceil_div(tiles, int(min(wanted, most)))
    return ceil_div(tiles, steps), steps
