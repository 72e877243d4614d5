"""RMS norm and its gradients.

Forward, a row that fits a program's registers is read once and written once; the weight stays in
cache. Wider rows are scanned and then written, in one launch or two, as in softmax.

Backward reads `grad` and `x` and writes the gradient of `x`. It works the scale out again, which
costs no bytes. The weight's gradient is a sum over all rows, so a few long-lived programs each keep
a partial sum in registers. On an H100, 16384 rows of 768 bf16 move 75 MB, and the 528 partial
sums, written and read again in f32, add 3 MB.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.rows import (
    column_numbers,
    load_partials,
    load_per_column,
    load_tile,
    locate_split,
    mirrored,
    row_numbers,
    row_sum,
    store_added,
    store_partial,
    store_share,
    store_tile,
)

# For each row: the sums of x² and of grad * weight * x.
ROW_SUMS = tl.constexpr(2)


@triton.jit
def rms_norm(
    x: tl.tuple,
    weight: tl.tuple,
    out: tl.tuple,
    eps: tl.tensor,
    shape: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AXIS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    row = row_numbers(tl.program_id(0).to(INDEX) * ROWS, ROWS, AXIS)
    column = column_numbers(COLUMNS, AXIS, INDEX)
    xs = load_tile(x, shape, row, column, 0)
    scale = tl.rsqrt(row_sum(xs * xs, AXIS) / shape[2] + eps)
    store_tile(out, shape, row, column, xs * scale * load_per_column(weight, shape, column))


@triton.jit
def rms_norm_wide(
    x: tl.tuple,
    weight: tl.tuple,
    out: tl.tuple,
    squares: tl.tuple,
    eps: tl.tensor,
    shape: tl.tuple,
    steps: tl.tensor,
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
        terms = tl.zeros((row + column).shape, COMPUTE)
        for first in range(start, stop, COLUMNS):
            xs = load_tile(x, shape, row, first + column, 0)
            terms += xs * xs
    else:
        terms = load_partials(squares, shape, row, column, 0)
    total = row_sum(terms, AXIS)
    if WRITE:
        scale = tl.rsqrt(total / shape[2] + eps)
        for first in range(start, stop, COLUMNS):
            again = mirrored(first, start, stop, COLUMNS) + column
            xs = load_tile(x, shape, row, again, 0)
            store_tile(out, shape, row, again, xs * scale * load_per_column(weight, shape, again))
    else:
        store_partial(squares, shape, row, split, total)


@triton.jit
def rms_norm_backward(
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    addend: tl.tuple,
    grad_x: tl.tuple,
    weight_shares: tl.tensor,
    sums: tl.tensor,
    eps: tl.tensor,
    shape: tl.tuple,
    groups: tl.tensor,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AXIS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program takes every `groups`-th tile down one block of columns.

    It leaves its share of the weight's gradient in its group's row of `weight_shares`. Rows wider
    than a tile come with their `sums`, from `rms_norm_backward_sums`.
    """
    program = tl.program_id(0).to(INDEX)
    group = program % groups
    column = program // groups * COLUMNS + column_numbers(COLUMNS, AXIS, INDEX)
    weights = load_per_column(weight, shape, column)
    grad_weight = tl.zeros((row_numbers(0, ROWS, AXIS) + column).shape, weights.dtype)
    for first in tl.range(group * ROWS, shape[1], groups * ROWS, num_stages=STAGES):
        row = row_numbers(first, ROWS, AXIS).to(INDEX)
        grads = load_tile(grad, shape, row, column, 0)
        xs = load_tile(x, shape, row, column, 0)
        if sums is None:
            square = row_sum(xs * xs, AXIS)
            product = row_sum(grads * weights * xs, AXIS)
        else:
            square = tl.load(sums + ROW_SUMS * row, row < shape[1], 0)
            product = tl.load(sums + ROW_SUMS * row + 1, row < shape[1], 0)
        # With eps 0 a row past the end has an infinite scale, which would spoil the weight's sum.
        scale = tl.where(row < shape[1], tl.rsqrt(square / shape[2] + eps), 0)
        normed = xs * scale
        projection = product * scale / shape[2]
        gradient = (grads * weights - normed * projection) * scale
        store_added(grad_x, addend, shape, row, column, gradient)
        grad_weight += grads * normed
    store_share(weight_shares, group, grad_weight, shape, column, AXIS)


@triton.jit
def rms_norm_backward_sums(
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    sums: tl.tensor,
    shape: tl.tuple,
    steps: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AXIS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Fill `sums` (splits, rows, ROW_SUMS) so that its splits add up to each row's."""
    row, split, start, stop = locate_split(shape[1], shape[2], steps, ROWS, COLUMNS, AXIS, INDEX)
    column = column_numbers(COLUMNS, AXIS, INDEX)
    squares = tl.zeros((row + column).shape, sums.dtype.element_ty)
    products = squares
    for first in range(start, stop, COLUMNS):
        grads = load_tile(grad, shape, row, first + column, 0)
        xs = load_tile(x, shape, row, first + column, 0)
        squares += xs * xs
        products += grads * load_per_column(weight, shape, first + column) * xs
    pair = sums + ROW_SUMS * (split * shape[1] + row)
    tl.store(pair, row_sum(squares, AXIS), row < shape[1])
    tl.store(pair + 1, row_sum(products, AXIS), row < shape[1])
