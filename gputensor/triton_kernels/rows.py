"""Tiles of rows: the addressing that reductions, softmax and the norms share.

A `tensor` is (pointer, strides of the row dims, column stride, the `vector` of `locate_step`). A
`shape` is (sizes of the row dims, rows, columns). A row too long for one program is cut into splits
of `steps` tiles each.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from gputensor.triton_kernels.common import quick_exp, strided_offset, widen


@dataclass(frozen=True)
class Tile:
    """Its columns run along `axis`, which the planner picks so that axis 1 runs along memory.

    Where Triton cannot prove an axis contiguous, that is where it puts adjacent threads.
    """

    rows: int
    columns: int
    axis: int
    warps: int
    index: tl.dtype = tl.int32  # of positions and offsets


@triton.jit
def row_numbers(first: tl.tensor, ROWS: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(first + tl.arange(0, ROWS), AXIS)


@triton.jit
def column_numbers(COLUMNS: tl.constexpr, AXIS: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(tl.arange(0, COLUMNS).to(INDEX), 1 - AXIS)


@triton.jit
def locate_rows(TILE: tl.constexpr) -> tl.tuple:
    """This program's rows and their columns, where a tile holds whole rows."""
    row = row_numbers(tl.program_id(0).to(TILE.index) * TILE.rows, TILE.rows, TILE.axis)
    return row, column_numbers(TILE.columns, TILE.axis, TILE.index)


@triton.jit
def locate_split(
    rows: tl.tensor, columns: tl.tensor, steps: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """This program's rows, a tile's columns, and its split with the columns that bound that."""
    program = tl.program_id(0).to(TILE.index)
    row_blocks = (rows - 1) // TILE.rows + 1
    split = program // row_blocks
    start = split * steps * TILE.columns
    stop = tl.minimum((split + 1) * steps * TILE.columns, columns)
    row = row_numbers(program % row_blocks * TILE.rows, TILE.rows, TILE.axis)
    return row, column_numbers(TILE.columns, TILE.axis, TILE.index), split, start, stop


@triton.jit
def mirrored(
    first: tl.tensor, start: tl.tensor, stop: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Turns a walk over tiles round, so that a second read starts with what is freshest in L2."""
    return (stop - 1) // COLUMNS * COLUMNS - (first - start)


@triton.jit
def load_tile(
    tensor: tl.tuple, shape: tl.tuple, row: tl.tensor, column: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    """A tile in the type that it is computed in, with `other` beyond the tensor's edges."""
    addresses = tensor[0] + strided_offset(row, shape[0], tensor[1]) + column * tensor[2]
    return widen(tl.load(addresses, (row < shape[1]) & (column < shape[2]), other))


@triton.jit
def store_tile(
    tensor: tl.tuple, shape: tl.tuple, row: tl.tensor, column: tl.tensor, values: tl.tensor
) -> None:
    addresses = tensor[0] + strided_offset(row, shape[0], tensor[1]) + column * tensor[2]
    tl.store(addresses, values, (row < shape[1]) & (column < shape[2]))


@triton.jit
def locate_step(
    tensor: tl.tuple, shape: tl.tuple, row: tl.tensor, first: tl.tensor, lanes: tl.tensor
) -> tl.tuple:
    """One tile of a walk along rows: its columns, the first of them, and the lanes.

    Rows of an odd width start anywhere. If the tensor has a `vector`, a tile holds one row, and the
    walk starts where the row first meets a multiple of that many elements. It wraps round to the
    skipped columns at its end, so every tile before that is aligned and needs no mask.
    """
    if tensor[3]:
        skipped = -_row_start(tensor, shape, row) & (tensor[3] - 1)
        column = first + skipped + lanes
        wraps = (column >= shape[2]) & (column < shape[2] + skipped)
        return tl.where(wraps, column - shape[2], column), first + skipped, lanes
    else:
        return first + lanes, first, lanes


@triton.jit
def load_step(
    tensor: tl.tuple, shape: tl.tuple, row: tl.tensor, step: tl.tuple, other: tl.constexpr
) -> tl.tensor:
    if tensor[3] > 0 and step[1] + step[2].numel <= shape[2]:
        values = widen(tl.load(_aligned_addresses(tensor, shape, row, step)))
    else:
        values = load_tile(tensor, shape, row, step[0], other)
    return values


@triton.jit
def store_step(
    tensor: tl.tuple, shape: tl.tuple, row: tl.tensor, step: tl.tuple, values: tl.tensor
) -> None:
    if tensor[3] > 0 and step[1] + step[2].numel <= shape[2]:
        tl.store(_aligned_addresses(tensor, shape, row, step), values)
    else:
        store_tile(tensor, shape, row, step[0], values)


@triton.jit
def _aligned_addresses(
    tensor: tl.tuple, shape: tl.tuple, row: tl.tensor, step: tl.tuple
) -> tl.tensor:
    return tensor[0] + tl.multiple_of(_row_start(tensor, shape, row) + step[1], tensor[3]) + step[2]


@triton.jit
def _row_start(tensor: tl.tuple, shape: tl.tuple, row: tl.tensor) -> tl.tensor:
    return strided_offset(tl.max(row), shape[0], tensor[1])


@triton.jit
def store_added(
    tensor: tl.tuple,
    addend: tl.tuple,
    shape: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
) -> None:
    """`store_tile`, and then the addition of `addend`, if there is one, as if by another kernel."""
    if addend is not None:
        rounded = widen(values.to(tensor[0].dtype.element_ty))
        values = rounded + load_tile(addend, shape, row, column, 0)
    store_tile(tensor, shape, row, column, values)


@triton.jit
def load_per_column(vector: tl.tuple, shape: tl.tuple, column: tl.tensor) -> tl.tensor:
    """Part of a (pointer, stride) vector that has an element for each column, such as a weight."""
    return widen(tl.load(vector[0] + column * vector[1], column < shape[2], 0))


@triton.jit
def store_partial(
    partials: tl.tuple, shape: tl.tuple, row: tl.tensor, split: tl.tensor, value: tl.tensor
) -> None:
    """Leave one split's statistic in `partials`: (pointer to a rows by splits table, splits)."""
    tl.store(partials[0] + row * partials[1] + split, value, row < shape[1])


@triton.jit
def load_partials(
    partials: tl.tuple, shape: tl.tuple, row: tl.tensor, split: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    """Every split's statistic, as one tile. A row has no more splits than a tile has columns."""
    inside = (row < shape[1]) & (split < partials[1])
    return tl.load(partials[0] + row * partials[1] + split, inside, other)


@triton.jit
def store_share(
    shares: tl.tensor,
    group: tl.tensor,
    terms: tl.tensor,
    shape: tl.tuple,
    column: tl.tensor,
    AXIS: tl.constexpr,
) -> None:
    """Leave the sums down a tile's columns in one row of `shares` (groups, columns)."""
    share = tl.sum(terms, 1 - AXIS, keep_dims=True)
    tl.store(shares + group * shape[2] + column, share, column < shape[2])


@triton.jit
def row_sum(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(values, AXIS, keep_dims=True)


@triton.jit
def add_exponentials(
    peak: tl.tensor, total: tl.tensor, values: tl.tensor, AXIS: tl.constexpr
) -> tl.tuple:
    """Each row's greatest value so far, and its sum of exp(value - that), after one more tile."""
    higher = tl.maximum(peak, tl.max(values, AXIS, keep_dims=True))
    return higher, total * _exp_below(peak, higher) + row_sum(_exp_below(values, higher), AXIS)


@triton.jit
def merge_exponentials(
    peaks: tl.tuple,
    totals: tl.tuple,
    shape: tl.tuple,
    row: tl.tensor,
    split: tl.tensor,
    AXIS: tl.constexpr,
) -> tl.tuple:
    """What `add_exponentials` gives for whole rows, from the partials of their splits."""
    split_peaks = load_partials(peaks, shape, row, split, float("-inf"))
    split_totals = load_partials(totals, shape, row, split, 0)
    peak = tl.max(split_peaks, AXIS, keep_dims=True)
    return peak, row_sum(split_totals * _exp_below(split_peaks, peak), AXIS)


@triton.jit
def _exp_below(values: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """exp(values - peak), but 0 and not NaN for a stretch of only -inf: the row may go on."""
    return quick_exp(values - tl.where(peak == float("-inf"), 0, peak))
