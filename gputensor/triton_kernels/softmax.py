"""Softmax and log-softmax along rows, and their gradients.

A row that fits a program's registers is read once and written once, which is what a copy moves.
A wider row is scanned for its statistics, then read again to be written. One program does both
(SCAN and WRITE) when there are rows enough to fill the GPU, so the second read may hit the L2
cache. Otherwise each row is split, and the two stages are two launches.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.rows import (
    add_exponentials,
    column_numbers,
    load_partials,
    load_step,
    load_tile,
    locate_split,
    locate_step,
    merge_exponentials,
    mirrored,
    row_numbers,
    row_sum,
    store_partial,
    store_step,
    store_tile,
)


@triton.jit
def softmax(
    x: tl.tuple,
    out: tl.tuple,
    shape: tl.tuple,
    LOG: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AXIS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    row = row_numbers(tl.program_id(0).to(INDEX) * ROWS, ROWS, AXIS)
    column = column_numbers(COLUMNS, AXIS, INDEX)
    values = load_tile(x, shape, row, column, float("-inf"))
    # The maximum may drop a NaN, but the total keeps it. An infinite maximum makes one.
    shifted = values - tl.max(values, AXIS, keep_dims=True)
    total = row_sum(tl.exp(shifted), AXIS)
    store_tile(out, shape, row, column, _normalized(shifted, total, LOG))


@triton.jit
def softmax_wide(
    x: tl.tuple,
    out: tl.tuple,
    peaks: tl.tuple,
    totals: tl.tuple,
    shape: tl.tuple,
    steps: tl.tensor,
    LOG: tl.constexpr,
    SCAN: tl.constexpr,
    WRITE: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AXIS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    row, split, start, stop = locate_split(shape[1], shape[2], steps, ROWS, COLUMNS, AXIS, INDEX)
    column = column_numbers(COLUMNS, AXIS, INDEX)
    if SCAN:
        peak = tl.full(row.shape, float("-inf"), COMPUTE)
        total = tl.zeros(row.shape, COMPUTE)
        for first in range(start, stop, COLUMNS):
            step = locate_step(x, shape, row, first, column)
            values = load_step(x, shape, row, step, float("-inf"))
            peak, total = add_exponentials(peak, total, values, AXIS)
    else:
        peak, total = merge_exponentials(peaks, totals, shape, row, column, AXIS)
    if WRITE:
        for first in range(start, stop, COLUMNS):
            again = locate_step(x, shape, row, mirrored(first, start, stop, COLUMNS), column)
            shifted = load_step(x, shape, row, again, 0) - peak
            store_step(out, shape, row, again, _normalized(shifted, total, LOG))
    else:
        store_partial(peaks, shape, row, split, peak)
        store_partial(totals, shape, row, split, total)


@triton.jit
def _normalized(shifted: tl.tensor, total: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    if LOG:
        return shifted - tl.log(total)
    else:
        return tl.exp(shifted) * (1 / total)


@triton.jit
def softmax_backward(
    grad: tl.tuple,
    y: tl.tuple,
    out: tl.tuple,
    shape: tl.tuple,
    LOG: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AXIS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Two reads and a write for each element. Holding both rows halves the width that fits."""
    row = row_numbers(tl.program_id(0).to(INDEX) * ROWS, ROWS, AXIS)
    column = column_numbers(COLUMNS, AXIS, INDEX)
    grads = load_tile(grad, shape, row, column, 0)
    ys = load_tile(y, shape, row, column, 0)
    total = row_sum(grads if LOG else grads * ys, AXIS)
    store_tile(out, shape, row, column, _gradient(grads, ys, total, LOG))


@triton.jit
def softmax_backward_wide(
    grad: tl.tuple,
    y: tl.tuple,
    out: tl.tuple,
    totals: tl.tuple,
    shape: tl.tuple,
    steps: tl.tensor,
    LOG: tl.constexpr,
    SCAN: tl.constexpr,
    WRITE: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AXIS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """The scan of log-softmax needs only `grad`, so there `y` is still read once."""
    row, split, start, stop = locate_split(shape[1], shape[2], steps, ROWS, COLUMNS, AXIS, INDEX)
    column = column_numbers(COLUMNS, AXIS, INDEX)
    if SCAN:
        terms = tl.zeros((row + column).shape, COMPUTE)
        for first in range(start, stop, COLUMNS):
            step = locate_step(y, shape, row, first, column)
            grads = load_step(grad, shape, row, step, 0)
            terms += grads if LOG else grads * load_step(y, shape, row, step, 0)
    else:
        terms = load_partials(totals, shape, row, column, 0)
    total = row_sum(terms, AXIS)
    if WRITE:
        for first in range(start, stop, COLUMNS):
            again = locate_step(y, shape, row, mirrored(first, start, stop, COLUMNS), column)
            grads = load_step(grad, shape, row, again, 0)
            ys = load_step(y, shape, row, again, 0)
            store_step(out, shape, row, again, _gradient(grads, ys, total, LOG))
    else:
        store_partial(totals, shape, row, split, total)


@triton.jit
def _gradient(grads: tl.tensor, ys: tl.tensor, total: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    if LOG:
        return grads - tl.exp(ys) * total
    else:
        return ys * (grads - total)
