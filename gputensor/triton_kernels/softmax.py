"""Softmax, log-softmax and cross-entropy along rows, and their gradients.

A row that fits a program's registers is read once and written once, which is what a copy moves.
A wider row is scanned for its statistics, then read again to be written. One program does both
(SCAN and WRITE) when there are rows enough to fill the GPU, so the second read may hit the L2
cache. Otherwise each row is split, and the two stages are two launches.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import quick_exp, strided_offset, widen
from gputensor.triton_kernels.rows import (
    add_exponentials,
    load_partials,
    load_per_column,
    load_step,
    load_tile,
    locate_rows,
    locate_split,
    locate_step,
    merge_exponentials,
    mirrored,
    row_sum,
    store_partial,
    store_step,
    store_tile,
)


@triton.jit
def softmax(
    x: tl.tuple, out: tl.tuple, shape: tl.tuple, LOG: tl.constexpr, TILE: tl.constexpr
) -> None:
    row, column = locate_rows(TILE)
    values = load_tile(x, shape, row, column, float("-inf"))
    # The maximum may drop a NaN, but the total keeps it. An infinite maximum makes one.
    shifted = values - tl.max(values, TILE.axis, keep_dims=True)
    total = row_sum(tl.exp(shifted), TILE.axis)
    store_tile(out, shape, row, column, _normalized(shifted, total, LOG))


@triton.jit
def softmax_wide(
    x: tl.tuple,
    out: tl.tuple,
    partials: tl.tuple,
    shape: tl.tuple,
    steps: tl.tensor,
    LOG: tl.constexpr,
    SCAN: tl.constexpr,
    WRITE: tl.constexpr,
    COMPUTE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column, split, start, stop = locate_split(shape[1], shape[2], steps, TILE)
    if SCAN:
        peak = tl.full(row.shape, float("-inf"), COMPUTE)
        total = tl.zeros(row.shape, COMPUTE)
        for first in range(start, stop, TILE.columns):
            step = locate_step(x, shape, row, first, column)
            values = load_step(x, shape, row, step, float("-inf"))
            peak, total = add_exponentials(peak, total, values, TILE.axis)
    else:
        peak, total = merge_exponentials(partials[0], partials[1], shape, row, column, TILE.axis)
    if WRITE:
        for first in range(start, stop, TILE.columns):
            again = locate_step(x, shape, row, mirrored(first, start, stop, TILE.columns), column)
            shifted = load_step(x, shape, row, again, 0) - peak
            store_step(out, shape, row, again, _normalized(shifted, total, LOG))
    else:
        store_partial(partials[0], shape, row, split, peak)
        store_partial(partials[1], shape, row, split, total)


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
    TILE: tl.constexpr,
) -> None:
    """Two reads and a write for each element. Holding both rows halves the width that fits."""
    row, column = locate_rows(TILE)
    grads = load_tile(grad, shape, row, column, 0)
    ys = load_tile(y, shape, row, column, 0)
    total = row_sum(grads if LOG else grads * ys, TILE.axis)
    store_tile(out, shape, row, column, _gradient(grads, ys, total, LOG))


@triton.jit
def softmax_backward_wide(
    grad: tl.tuple,
    y: tl.tuple,
    out: tl.tuple,
    partials: tl.tuple,
    shape: tl.tuple,
    steps: tl.tensor,
    LOG: tl.constexpr,
    SCAN: tl.constexpr,
    WRITE: tl.constexpr,
    COMPUTE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The scan of log-softmax needs only `grad`, so there `y` is still read once."""
    row, column, split, start, stop = locate_split(shape[1], shape[2], steps, TILE)
    if SCAN:
        terms = tl.zeros((row + column).shape, COMPUTE)
        for first in range(start, stop, TILE.columns):
            step = locate_step(y, shape, row, first, column)
            grads = load_step(grad, shape, row, step, 0)
            terms += grads if LOG else grads * load_step(y, shape, row, step, 0)
    else:
        terms = load_partials(partials[0], shape, row, column, 0)
    total = row_sum(terms, TILE.axis)
    if WRITE:
        for first in range(start, stop, TILE.columns):
            again = locate_step(y, shape, row, mirrored(first, start, stop, TILE.columns), column)
            grads = load_step(grad, shape, row, again, 0)
            ys = load_step(y, shape, row, again, 0)
            store_step(out, shape, row, again, _gradient(grads, ys, total, LOG))
    else:
        store_partial(partials[0], shape, row, split, total)


@triton.jit
def _gradient(grads: tl.tensor, ys: tl.tensor, total: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    if LOG:
        return grads - tl.exp(ys) * total
    else:
        return ys * (grads - total)


# Cross-entropy along rows, and its gradient. `core.primitives` has the formulas.
#
# The loss reads each logit once, at any width, and leaves two numbers a row. From those the
# gradient is elementwise: one read and one write. Given `grad_x`, the loss kernel goes on to write
# the gradient itself, over the logits if need be, while its rows are fresh in the L2 cache. For
# GPT-2's 16384 rows of 50257 bf16, that spares a read of 1.6 GB.
#
# A tensor with a value for each row is (pointer, sizes, strides), in the order of the rows' walk.
# `weight`, `share` and `classes` are None without class weights, smoothing and padding.


@triton.jit
def cross_entropy(
    x: tl.tuple,
    labels: tl.tuple,
    weight: tl.tuple,
    losses: tl.tuple,
    peaks: tl.tuple,
    scales: tl.tuple,
    grad: tl.tuple,
    grad_x: tl.tuple,
    partials: tl.tuple,
    keep: tl.tensor,
    share: tl.tensor,
    classes: tl.tensor,
    shape: tl.tuple,
    steps: tl.tensor,
    SCAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Split rows take two launches: a SCAN with no `losses` leaves `partials` for the second."""
    row, column, split, start, stop = locate_split(shape[1], shape[2], steps, TILE)
    label = _load_per_row(labels, shape, row, -1).to(TILE.index)
    chosen = load_tile(x, shape, row, tl.maximum(label, 0), 0)
    # Smoothing sums each logit's drop from this, so an offset common to the row cancels nothing.
    origin = tl.where(tl.abs(chosen) < float("inf"), chosen, 0)
    if SCAN:
        peak = tl.full(row.shape, float("-inf"), chosen.dtype)
        total = tl.zeros(row.shape, chosen.dtype)
        masses = tl.zeros((row + column).shape, chosen.dtype)
        drops = masses
        for first in range(start, stop, TILE.columns):
            step = locate_step(x, shape, row, first, column)
            values = _load_logits(x, shape, row, step, classes)
            peak, total = add_exponentials(peak, total, values, TILE.axis)
            if share is not None:
                shares = _shares(weight, share, shape, step[0], classes)
                masses += shares
                drops += tl.where(shares == 0, 0, shares * (origin - values))
    else:
        peak, total = merge_exponentials(partials[0], partials[1], shape, row, column, TILE.axis)
        if share is not None:
            masses = load_partials(partials[2], shape, row, column, 0)
            drops = load_partials(partials[3], shape, row, column, 0)

    if losses is None:
        store_partial(partials[0], shape, row, split, peak)
        store_partial(partials[1], shape, row, split, total)
        if share is not None:
            store_partial(partials[2], shape, row, split, row_sum(masses, TILE.axis))
            store_partial(partials[3], shape, row, split, row_sum(drops, TILE.axis))
    else:
        kept = _kept(weight, keep, label)
        loss = kept * (peak - chosen + tl.log(total))
        mass = kept
        if share is not None:
            if weight is None:  # which frees the registers of `masses`
                shared = share * (shape[2] if classes is None else classes)
            else:
                shared = row_sum(masses, TILE.axis)
            loss += shared * (peak - origin + tl.log(total)) + row_sum(drops, TILE.axis)
            mass += shared
        scale = mass / total
        _store_per_row(losses, shape, row, tl.where(label < 0, 0, loss))
        if grad_x is None:
            _store_per_row(peaks, shape, row, peak)
            _store_per_row(scales, shape, row, scale)
        else:
            each_row = peak, scale, _load_per_row(grad, shape, row, 0), label, kept
            tl.debug_barrier()  # every thread has read its label's logit before any overwrites it
            for first in range(start, stop, TILE.columns):
                again = locate_step(
                    x, shape, row, mirrored(first, start, stop, TILE.columns), column
                )
                _store_gradient(x, grad_x, shape, row, again, each_row, weight, share, classes)


@triton.jit
def cross_entropy_long_rows(
    x: tl.tuple,
    labels: tl.tuple,
    losses: tl.tuple,
    grad: tl.tuple,
    grad_x: tl.tuple,
    classes: tl.tensor,
    shape: tl.tuple,
    STAGES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The plain loss and its gradient, for a language model's aligned rows: one to a program.

    Arithmetic would otherwise hold up the memory. So only the last tile is masked, the label is
    dealt with apart, and until the scan ends each run of 8 logits keeps a peak of its own.
    """
    COLUMNS: tl.constexpr = TILE.columns
    row, lane = tl.program_id(0).to(TILE.index), tl.arange(0, COLUMNS)
    logits = x[0] + strided_offset(row, shape[0], x[1])
    gradient = grad_x[0] + strided_offset(row, shape[0], grad_x[1])
    label = _load_per_row(labels, shape, row, -1).to(TILE.index)
    chosen = widen(tl.load(logits + tl.maximum(label, 0)))
    whole = classes // COLUMNS * COLUMNS

    peaks = tl.full((COLUMNS // 8, 1), float("-inf"), tl.float32)
    totals = tl.zeros((COLUMNS // 8, 1), tl.float32)
    for first in tl.range(0, whole, COLUMNS, num_stages=STAGES):
        runs = widen(tl.load(logits + first + lane)).reshape(COLUMNS // 8, 8)
        peaks, totals = add_exponentials(peaks, totals, runs, 1)
    last = widen(tl.load(logits + whole + lane, lane < shape[2] - whole, 0))
    last = tl.where(lane < classes - whole, last, float("-inf"))
    peaks, totals = add_exponentials(peaks, totals, last.reshape(COLUMNS // 8, 8), 1)
    peak = tl.max(peaks)
    total = tl.sum(totals * quick_exp(peaks - peak))
    _store_per_row(losses, shape, row, tl.where(label < 0, 0, peak - chosen + tl.log(total)))

    pull = _load_per_row(grad, shape, row, 0)
    scale = pull / total
    tl.debug_barrier()  # every thread has read its label's logit before any overwrites it
    values = tl.where(label < 0, 0, quick_exp(last - peak) * scale)
    tl.store(gradient + whole + lane, values, lane < shape[2] - whole)
    for step in tl.range(COLUMNS, whole + 1, COLUMNS, num_stages=STAGES):
        again = tl.multiple_of(whole - step, COLUMNS) + lane  # the freshest in L2 come first
        values = quick_exp(widen(tl.load(logits + again)) - peak) * scale
        tl.store(gradient + again, tl.where(label < 0, 0, values))
    tl.debug_barrier()
    tl.store(gradient + label, quick_exp(chosen - peak) * scale - pull, label >= 0)


@triton.jit
def cross_entropy_backward(
    x: tl.tuple,
    labels: tl.tuple,
    weight: tl.tuple,
    peaks: tl.tuple,
    scales: tl.tuple,
    grad: tl.tuple,
    grad_x: tl.tuple,
    keep: tl.tensor,
    share: tl.tensor,
    classes: tl.tensor,
    shape: tl.tuple,
    TILE: tl.constexpr,
) -> None:
    """A program for each tile."""
    row, column, _, start, _ = locate_split(shape[1], shape[2], 1, TILE)
    step = locate_step(x, shape, row, start, column)
    label = _load_per_row(labels, shape, row, -1).to(TILE.index)
    peak, scale = _load_per_row(peaks, shape, row, 0), _load_per_row(scales, shape, row, 0)
    each_row = peak, scale, _load_per_row(grad, shape, row, 0), label, _kept(weight, keep, label)
    _store_gradient(x, grad_x, shape, row, step, each_row, weight, share, classes)


@triton.jit
def _load_logits(
    x: tl.tuple, shape: tl.tuple, row: tl.tensor, step: tl.tuple, classes: tl.tensor
) -> tl.tensor:
    """Padding is loaded and then dropped: in the load's mask, an odd count would narrow it."""
    values = load_step(x, shape, row, step, float("-inf"))
    if classes is not None and step[1] + step[2].numel > classes:
        values = tl.where(step[0] < classes, values, float("-inf"))
    return values


@triton.jit
def _kept(weight: tl.tuple, keep: tl.tensor, label: tl.tensor) -> tl.tensor:
    """The target's mass on each row's label, apart from its share."""
    kept = tl.where(label < 0, 0, keep)
    if weight is not None:
        kept *= tl.load(weight[0] + tl.maximum(label, 0) * weight[1]).to(keep.dtype)
    return kept


@triton.jit
def _shares(
    weight: tl.tuple, share: tl.tensor, shape: tl.tuple, column: tl.tensor, classes: tl.tensor
) -> tl.tensor:
    """The mass that smoothing gives to each column."""
    shares = tl.where(column < (shape[2] if classes is None else classes), share, 0)
    if weight is not None:
        shares *= load_per_column(weight, shape, column)
    return shares


@triton.jit
def _store_gradient(
    x: tl.tuple,
    grad_x: tl.tuple,
    shape: tl.tuple,
    row: tl.tensor,
    step: tl.tuple,
    each_row: tl.tuple,
    weight: tl.tuple,
    share: tl.tensor,
    classes: tl.tensor,
) -> None:
    """Most tiles of a long row hold no label and no padding, and need half the instructions."""
    peak, scale, grads, label, kept = each_row
    if share is None and label.numel == 1 and _is_plain(step, tl.max(label), shape, classes):
        p = quick_exp(load_step(x, shape, row, step, 0) - peak) * scale
        store_step(grad_x, shape, row, step, p * grads)
    else:
        p = quick_exp(_load_logits(x, shape, row, step, classes) - peak) * scale
        p -= tl.where(step[0] == label, kept, 0)
        if share is not None:
            p -= _shares(weight, share, shape, step[0], classes)
        store_step(grad_x, shape, row, step, tl.where(label < 0, 0, p * grads))


@triton.jit
def _is_plain(step: tl.tuple, label: tl.tensor, shape: tl.tuple, classes: tl.tensor) -> tl.tensor:
    first, end = step[1], step[1] + step[2].numel
    elsewhere = (label >= 0) & ((label < first) | (label >= end))
    return elsewhere & (end <= (shape[2] if classes is None else classes))


@triton.jit
def _load_per_row(
    tensor: tl.tuple, shape: tl.tuple, row: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    return tl.load(tensor[0] + strided_offset(row, tensor[1], tensor[2]), row < shape[1], other)


@triton.jit
def _store_per_row(tensor: tl.tuple, shape: tl.tuple, row: tl.tensor, values: tl.tensor) -> None:
    tl.store(tensor[0] + strided_offset(row, tensor[1], tensor[2]), values, row < shape[1])
