"""Means and variances over any dims, and the sums that their gradients need.

Tensors and shapes are as in `reductions`. Some values are summed up as a `part`: (their count, a
center near them, the sum of their distances from it, the sum of those squared). Distances from a
near center do not cancel, so one read is enough however far from zero the values lie.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import strided_offset, widen
from gputensor.triton_kernels.rows import column_numbers, locate_split, row_numbers, row_sum


@triton.jit
def moments(
    x: tl.tuple,
    outputs: tl.tuple,
    out_strides: tl.tuple,
    shape: tl.tuple,
    steps: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Each lane takes its first value as its center. Split s writes s * rows further on."""
    kept_sizes, rows, _, columns = shape
    row, lane, split, start, stop = locate_split(rows, columns, steps, TILE)
    center = _load(x, shape, row, start + lane)
    total, squares = tl.zeros_like(center), tl.zeros_like(center)
    for first in range(start + TILE.columns, stop, TILE.columns):
        column = first + lane
        distance = tl.where(column < columns, _load(x, shape, row, column) - center, 0)
        total += distance
        squares += distance * distance
    count = ((stop - start - lane + TILE.columns - 1) // TILE.columns).to(center.dtype)
    # Not a sum of the lanes' counts, which Triton would work out whole in every thread.
    part = _joined((count, center, total, squares), (stop - start).to(center.dtype), TILE.axis)
    _store(outputs, split * rows + strided_offset(row, kept_sizes, out_strides), part, row < rows)


@triton.jit
def join_moments(
    parts: tl.tuple,
    outputs: tl.tuple,
    rows: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """`parts` are four tables of shape (splits, rows)."""
    row = row_numbers(tl.program_id(0).to(INDEX) * ROWS, ROWS, 0)
    lane = column_numbers(SPLITS, 0, INDEX)
    count, center, total, squares = _load_parts(parts, rows, splits, row, lane)
    for first in range(SPLITS, splits, SPLITS):
        part = _load_parts(parts, rows, splits, row, first + lane)
        more_total, more_squares = _about(center, part)
        count += part[0]
        total += more_total
        squares += more_squares
    whole = _joined((count, center, total, squares), row_sum(count, 0), 0)
    _store(outputs, row, whole, row < rows)


@triton.jit
def centered_sums(
    grad: tl.tuple,
    x: tl.tuple,
    center: tl.tuple,
    out: tl.tuple,
    shape: tl.tuple,
    steps: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """`out` is (pointer to a table of shape (splits, 2, rows), kept strides)."""
    kept_sizes, rows, _, columns = shape
    row, lane, split, start, stop = locate_split(rows, columns, steps, TILE)
    middle = tl.load(center[0] + strided_offset(row, kept_sizes, center[1]), row < rows, 0)
    total = tl.zeros((row + lane).shape, middle.dtype)
    products = tl.zeros_like(total)
    for first in range(start, stop, TILE.columns):
        grads = _load(grad, shape, row, first + lane)
        total += grads
        products += grads * (_load(x, shape, row, first + lane) - middle)
    addresses = out[0] + split * 2 * rows + strided_offset(row, kept_sizes, out[1])
    tl.store(addresses, row_sum(total, TILE.axis), row < rows)
    tl.store(addresses + rows, row_sum(products, TILE.axis), row < rows)


@triton.jit
def _load(x: tl.tuple, shape: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    kept_sizes, rows, reduced_sizes, columns = shape
    row_starts = x[0] + strided_offset(row, kept_sizes, x[1])
    addresses = row_starts + strided_offset(column, reduced_sizes, x[2])
    return widen(tl.load(addresses, (row < rows) & (column < columns), 0))


@triton.jit
def _load_parts(
    parts: tl.tuple, rows: tl.tensor, splits: tl.tensor, row: tl.tensor, split: tl.tensor
) -> tl.tuple:
    offsets, inside = split * rows + row, (split < splits) & (row < rows)
    return (
        tl.load(parts[0] + offsets, inside, 0),
        tl.load(parts[1] + offsets, inside, 0),
        tl.load(parts[2] + offsets, inside, 0),
        tl.load(parts[3] + offsets, inside, 0),
    )


@triton.jit
def _about(new_center: tl.tensor, part: tl.tuple) -> tl.tuple:
    """The part's two sums, had they been taken about another center."""
    count, center, total, squares = part
    shift = center - new_center
    return total + count * shift, squares + (2 * total + count * shift) * shift


@triton.jit
def _joined(parts: tl.tuple, count: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """One part of `count` values, about its mean, from those along an axis."""
    counts, centers, totals, _ = parts
    center = row_sum(counts * centers + totals, AXIS) / count
    totals, squares = _about(center, parts)
    return count, center, row_sum(totals, AXIS), row_sum(squares, AXIS)


@triton.jit
def _store(outputs: tl.tuple, offsets: tl.tensor, part: tl.tuple, inside: tl.tensor) -> None:
    """Four outputs take the part as it is. Three take its center, residual and variance."""
    count, center, total, squares = part
    if len(outputs) == 4:
        for number in tl.static_range(4):
            tl.store(outputs[number] + offsets, part[number], inside)
    else:
        residual = total / count
        variance = squares / count - residual * residual
        tl.store(outputs[0] + offsets, center, inside)
        tl.store(outputs[1] + offsets, residual, inside)
        tl.store(outputs[2] + offsets, tl.where(variance < 0, 0, variance), inside)
