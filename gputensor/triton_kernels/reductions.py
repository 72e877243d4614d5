"""Reductions over any dims. The kept dims number the rows, and the reduced dims the columns.

Each element is read once. A program folds tile after tile into a tile of running values, lane by
lane, and its threads talk only once, at the end. A split row leaves one value for each split, and
the same kernel then reduces those: for 64 MB in one row, that is about 4 KB more.

`x` is (pointer, kept strides, reduced strides), `out` is (pointer, kept strides), and `shape` is
(kept sizes, rows, reduced sizes, columns). Split s writes s * rows elements further into `out`.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import strided_offset
from gputensor.triton_kernels.rows import locate_split, row_sum
from gputensor.triton_kernels.scalar_math import divide


@triton.jit
def reduce(
    x: tl.tuple,
    out: tl.tuple,
    shape: tl.tuple,
    steps: tl.tensor,
    divisor: tl.tensor,
    MAP: tl.constexpr,
    FOLD: tl.constexpr,
    IDENTITY: tl.constexpr,
    COMPUTE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """FOLD is sum, prod, max or min. A sum of Floats is divided by `divisor`, to make a mean.

    MAP is None, or a generated function (see `tiles`) that gives the values. x is its operands.
    """
    kept_sizes, rows, reduced_sizes, columns = shape
    row, lane, split, start, stop = locate_split(rows, columns, steps, TILE)
    running = tl.full((row + lane).shape, IDENTITY, COMPUTE)
    for first in range(start, stop, TILE.columns):
        column = first + lane
        inside = (row < rows) & (column < columns)
        if MAP is None:
            row_starts = x[0] + strided_offset(row, kept_sizes, x[1])
            addresses = row_starts + strided_offset(column, reduced_sizes, x[2])
            values = _padded(tl.load(addresses, inside, 0), inside, IDENTITY, COMPUTE)
        else:
            mapped = MAP(x, (row, kept_sizes, row < rows, column, reduced_sizes, column < columns))
            values = _padded(mapped, inside, IDENTITY, COMPUTE)
        if FOLD == "sum":
            running += values
        elif FOLD == "prod":
            running *= values
        else:
            running = tl.where(_beats(values, running, FOLD), values, running)
    if FOLD == "sum":
        result = row_sum(running, TILE.axis)
        if COMPUTE.is_floating():
            result = divide(result, divisor.to(COMPUTE))
    elif FOLD == "prod":
        result = tl.reduce(running, TILE.axis, _multiply, keep_dims=True)
    else:
        result = _row_extreme(running, FOLD, TILE.axis)
    tl.store(out[0] + split * rows + strided_offset(row, kept_sizes, out[1]), result, row < rows)


@triton.jit
def arg_reduce(
    x: tl.tuple,
    x_numbers: tl.tensor,
    number_strides: tl.tuple,
    out: tl.tuple,
    extremes: tl.tensor,
    shape: tl.tuple,
    steps: tl.tensor,
    FOLD: tl.constexpr,
    IDENTITY: tl.constexpr,
    COMPUTE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The lowest number among each row's NaNs, else among its extremes. FOLD is max or min.

    Columns are walked in memory order, so `number_strides` give each one's row-major number. Splits
    also leave their `extremes`, and the next pass reads their numbers from `x_numbers`.
    """
    kept_sizes, rows, reduced_sizes, columns = shape
    row, lane, split, start, stop = locate_split(rows, columns, steps, TILE)
    row_offsets = strided_offset(row, kept_sizes, x[1])
    NO_NUMBER: tl.constexpr = 2 ** (TILE.index.primitive_bitwidth - 1) - 1
    best = tl.full((row + lane).shape, IDENTITY, COMPUTE)
    best_number = tl.full(best.shape, NO_NUMBER, TILE.index)
    for first in range(start, stop, TILE.columns):
        column = first + lane
        offsets = row_offsets + strided_offset(column, reduced_sizes, x[2])
        inside = (row < rows) & (column < columns)
        values = tl.load(x[0] + offsets, inside, 0).to(COMPUTE)
        if x_numbers is None:
            number = strided_offset(column, reduced_sizes, number_strides)
        else:
            number = tl.load(x_numbers + offsets, inside, 0).to(TILE.index)
        wins, loses = _beats(values, best, FOLD), _beats(best, values, FOLD)
        better = inside & tl.where(wins == loses, number < best_number, wins)
        best = tl.where(better, values, best)
        best_number = tl.where(better, number, best_number)
    extreme = _row_extreme(best, FOLD, TILE.axis)
    candidates = tl.where((best == extreme) | (best != best), best_number, NO_NUMBER)
    offset = split * rows + strided_offset(row, kept_sizes, out[1])
    tl.store(out[0] + offset, tl.min(candidates, TILE.axis, keep_dims=True), row < rows)
    if extremes is not None:
        tl.store(extremes + offset, extreme, row < rows)


@triton.jit
def _padded(
    values: tl.tensor, inside: tl.tensor, IDENTITY: tl.constexpr, COMPUTE: tl.constexpr
) -> tl.tensor:
    """Not a load's `other`: Triton 3.6 and 3.7 pad a vector of i8 or i16 with -1s for -128."""
    return tl.where(inside, values.to(COMPUTE), tl.full((), IDENTITY, COMPUTE))


@triton.jit
def _beats(a: tl.tensor, b: tl.tensor, FOLD: tl.constexpr) -> tl.tensor:
    """Whether a is beyond b. NaN beats everything, itself included."""
    return (a > b if FOLD == "max" else a < b) | (a != a)


@triton.jit
def _row_extreme(values: tl.tensor, FOLD: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    if FOLD == "max":
        extreme = tl.max(values, AXIS, keep_dims=True)
    else:
        extreme = tl.min(values, AXIS, keep_dims=True)
    if values.dtype.is_floating():  # tl.max and tl.min drop NaN
        nans = row_sum(tl.where(values != values, values, 0), AXIS)
        extreme = tl.where(nans != nans, nans, extreme)
    return extreme


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


# Finishes sums that another kernel has left in parts. EPILOGUE and `out` are as in `matmul`.


@triton.jit
def finish_splits(
    parts: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    second: tl.tuple,
    splits: tl.tensor,
    EPILOGUE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Add up `parts` (splits, count). `second` is None, or another (parts, out, count).

    Those are no more, so the first programs take them on, which spares a launch.
    """
    start = tl.program_id(0).to(INDEX) * BLOCK
    position = start + tl.arange(0, BLOCK)
    total = _sum_of_splits(parts, position, count, splits, SPLITS)
    store_sums(out, position, position < count, total, width, EPILOGUE)
    if second is not None:
        if start < second[2]:
            sums = _sum_of_splits(second[0], position, second[2], splits, SPLITS)
            tl.store(second[1] + position, sums, position < second[2])


@triton.jit
def _sum_of_splits(
    parts: tl.tensor, position: tl.tensor, count: tl.tensor, splits: tl.tensor, SPLITS: tl.constexpr
) -> tl.tensor:
    terms = tl.zeros((SPLITS, position.shape[0]), parts.dtype.element_ty)
    for first in range(0, splits, SPLITS):
        split = (first + tl.arange(0, SPLITS)[:, None]).to(position.dtype)
        inside = (split < splits) & (position < count)[None, :]
        terms += tl.load(parts + split * count + position[None, :], inside, 0)
    return tl.sum(terms, 0)


@triton.jit
def store_sums(
    out: tl.tensor,
    position: tl.tensor,
    inside: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    EPILOGUE: tl.constexpr,
) -> None:
    """Store sums by their row-major `position` in the result, which is `width` wide."""
    if EPILOGUE is None:
        tl.store(out + position, total, inside)
    else:
        row, column = position // width, position % width
        EPILOGUE(out, (row, (width,), inside, column, (width,), inside), (total,), None)
