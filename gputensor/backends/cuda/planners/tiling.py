"""What the planners of hand-written kernels share: orders of dims, alignment hints and splits."""

from dataclasses import replace
from math import inf, prod
from typing import Any

import triton.language as tl

from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import VECTOR_BYTES, Argument, Const, Int, Operand, Pointer
from gputensor.backends.cuda.plan import Plan, index_type, reads, triton_type, writes
from gputensor.core.dtypes import AnyDType
from gputensor.core.layout import Shape, ceil_div, coalesce
from gputensor.triton_kernels.rows import Tile

# Warps to a multiprocessor that keep enough loads in flight to cover the memory's latency.
_BUSY_WARPS = 32

# A split must be worth the second launch that it brings.
_FEWEST_STEPS = 4

# The error of a running f32 sum grows with its length: 128 terms of 0.1 are off by 1e-6.
_MOST_STEPS = 128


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


# For kernels that work along the last dim, with the helpers of `triton_kernels.rows`.

# Half of a multiprocessor's registers: what the tiles that a kernel holds at once may fill.
_HELD_BYTES = 128 * 1024

_WIDTHS = (4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
_SMALLEST_TILE_BYTES = 8 * 1024
_STREAMING_WIDTH = 4096

# Where a column runs along memory, 16 rows of a half fill the 32 bytes that any load fetches.
# Where a column has fewer, the next one follows it.
_HEIGHTS_ACROSS = (4, 8, 16)
_MOST_BYTES_ACROSS = 32 * 1024  # such a tile may be transposed through shared memory

# The warps of a norm's backward kernel on one multiprocessor, at up to 128 registers a thread.
_RESIDENT_WARPS = 16

# With fewer rows to a group, its f32 partial sums would weigh much against the rows themselves.
_FEWEST_GROUP_ROWS = 8


class Rows:
    """Tensors of one shape, seen as rows. The first one's layout decides the order of the walk."""

    def __init__(self, *operands: Operand) -> None:
        first = operands[0]
        self.columns = first.shape[-1]
        self.compute = first.dtype._compute
        self._element_bytes = first.dtype.size_in_bytes
        self._sizes, strides = memory_order(first.shape[:-1], *(o.strides[:-1] for o in operands))
        self.count = prod(self._sizes)
        self._strides = dict(zip(operands, strides))
        # A tile across memory also serves tensors that lie along it, but not the other way round.
        across = any(
            spacing(down[-1]) < spacing(o.strides[-1]) and (o is first or o.strides[-1])
            for o, down in self._strides.items()
        )
        self.axis = 0 if across else 1
        heights = _HEIGHTS_ACROSS if across else (1,)
        self._fewest_rows = next((n for n in heights if n >= self._sizes[-1]), heights[-1])

    @property
    def are_vectorized(self) -> bool:
        return all(o.aligned and self._vector_length(o) > 1 for o in self._strides)

    def whole_tile(self, held: int) -> Tile | None:
        """A tile of whole rows, unless they are too wide for a kernel to keep `held` such tiles."""
        size = self.compute.size_in_bytes
        width = next((width for width in _WIDTHS if width >= self.columns), None)
        if width is None:
            return None
        rows = max(_SMALLEST_TILE_BYTES // (width * size), self._fewest_rows)
        most_bytes = min(_HELD_BYTES // held, _HELD_BYTES if self.axis else _MOST_BYTES_ACROSS)
        tile_bytes = rows * width * size
        # Sixteen f32 to a thread, and more only where 1024 threads are not enough.
        warps = min(tile_bytes // (32 * 64), 32)
        return Tile(rows, width, self.axis, warps) if tile_bytes <= most_bytes else None

    def streaming_tile(self) -> Tile:
        """A tile for stepping along rows that are too wide to hold."""
        rows, warps = self._fewest_rows, 2 * self.compute.size_in_bytes
        return Tile(rows, _STREAMING_WIDTH // rows, self.axis, warps)

    def groups(self, gpu: Gpu, tile: Tile) -> int:
        """How many programs share the rows of a block of columns, in a kernel that sums down it."""
        resident = gpu.multiprocessors * _RESIDENT_WARPS // tile.warps
        most = ceil_div(self.count, max(tile.rows, _FEWEST_GROUP_ROWS))
        return max(min(ceil_div(resident, ceil_div(self.columns, tile.columns)), most), 1)

    def stages(self, gpu: Gpu, tile: Tile, loads: int) -> int:
        """So few groups cannot hide each other's loads, so each fetches ahead to shared memory."""
        if not self.are_vectorized:
            return 1
        step_bytes = loads * tile.rows * tile.columns * self._element_bytes
        room = gpu.shared_memory // 2 * tile.warps // _RESIDENT_WARPS
        return 1 + min(room // step_bytes, 2)

    def blocks(self, tile: Tile) -> int:
        return ceil_div(self.count, tile.rows)

    def tensor(self, pointer: Pointer) -> Argument:
        operand = pointer.operand
        length = self._vector_length(operand)
        row_strides = hint_strides(self._strides[operand], length)
        # In a loop, Triton 3.6 forgets a nested tuple's constant unless an outer one follows.
        vector = Const(self._realigned_vector())
        return pointer, row_strides, hint_stride(operand.strides[-1], length), vector

    def arguments(self, tile: Tile) -> dict[str, Any]:
        """The arguments that every row kernel takes."""
        along = [self._vector_length(o) for o in self._strides if o.strides[-1] == 1]
        across = [self._vector_length(o) for o in self._strides if o.strides[-1] != 1]
        row_hint = max(across, default=1)
        shape = (
            hint_sizes(self._sizes, row_hint),
            Int(self.count, row_hint),
            Int(self.columns, max(along, default=1)),
        )
        beyond = max(
            overhang(tile.rows, self._sizes, strides) + tile.columns * operand.strides[-1]
            for operand, strides in self._strides.items()
        )
        index = tile_index_type(beyond, *self._strides)
        return {"shape": shape, "warps": tile.warps, "TILE": replace(tile, index=index)}

    def _realigned_vector(self) -> int:
        """The `vector` of `locate_step`, if all tensors' rows are out of line by the same, or 0."""
        length = VECTOR_BYTES // self._element_bytes
        if self.columns <= 4 * _STREAMING_WIDTH or not self.axis:  # the last tile would weigh much
            return 0
        skews = {tuple(stride % length for stride in each) for each in self._strides.values()}
        dense = all(
            o.aligned and o.strides[-1] == 1 and o.dtype.size_in_bytes == self._element_bytes
            for o in self._strides
        )
        narrow = any(self._vector_length(o) == 1 for o in self._strides)
        return length if dense and narrow and len(skews) == 1 else 0

    def _vector_length(self, operand: Operand) -> int:
        *outer, inner = self._strides[operand]
        if 1 in outer:  # it is contiguous along a dim that no tile runs along
            return 1
        extent = self.columns if operand.strides[-1] == 1 else self._sizes[-1]
        return vector_length(operand.dtype, extent, *outer, inner, operand.strides[-1])


def per_column(vector: Operand | None) -> Any:
    return vector and (reads(vector), hint_stride(vector.strides[0], 1))


def launch_rows(
    plan: Plan,
    kernels: tuple[Any, Any],
    inputs: dict[str, Operand],
    out: Operand,
    statistics: int,
    **arguments: Any,
) -> None:
    """Launch the first kernel if a tile can hold all inputs' whole rows, else the second's stages.

    A split's scan leaves that many `statistics` to be merged.
    """
    (whole_kernel, wide_kernel), rows = kernels, Rows(*inputs.values(), out)
    arguments |= {name: rows.tensor(reads(x)) for name, x in inputs.items()}
    arguments["out"] = rows.tensor(writes(out))
    if tile := rows.whole_tile(held=len(inputs)):
        plan.launch(whole_kernel, rows.blocks(tile), **arguments, **rows.arguments(tile))
        return
    tile = rows.streaming_tile()
    splits, steps = split_rows(plan.gpu, tile, rows.blocks(tile), rows.columns, most=tile.columns)
    arguments |= rows.arguments(tile) | {"steps": steps, "COMPUTE": triton_type(rows.compute)}
    programs = rows.blocks(tile) * splits
    if splits == 1:
        plan.launch(wide_kernel, programs, SCAN=True, WRITE=True, partials=None, **arguments)
        return
    tables = [plan.scratch((rows.count, splits), rows.compute) for _ in range(statistics)]
    left, found = (tuple((use(table), splits) for table in tables) for use in (writes, reads))
    # The scan is not given `out`, so that a count of the bytes moved sees it written once.
    scan: dict[str, Any] = arguments | {"out": None}
    plan.launch(wide_kernel, programs, SCAN=True, WRITE=False, partials=left, **scan)
    plan.launch(wide_kernel, programs, SCAN=False, WRITE=True, partials=found, **arguments)
