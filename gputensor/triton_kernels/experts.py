"""What a mixture of experts needs beside its products: the sort, and the weighted activation.

A vector is (pointer, stride). `x` is a contiguous (m, 2n), with the gates in its first n columns.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from gputensor.triton_kernels.common import locate_tile, report_fault, widen


@triton.jit
def sort_by_expert(
    ids: tl.tuple,
    order: tl.tensor,
    ends: tl.tensor,
    fault: tl.tuple,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A counting sort, with a program for each expert that goes through all the ids twice.

    They are few and stay in the cache. No program needs another's counts, so one launch will do.
    """
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK).to(INDEX)
    earlier, failed = tl.zeros((BLOCK,), INDEX), tl.zeros((BLOCK,), tl.int1)
    for first in range(0, count, BLOCK):
        chosen, _, bad = _load_ids(ids, first + lane, count)
        earlier += (chosen < expert).to(INDEX)
        failed |= bad
    end = tl.sum(earlier)
    for first in range(0, count, BLOCK):
        mine = _load_ids(ids, first + lane, count)[0] == expert
        so_far = tl.cumsum(mine.to(tl.int32), 0)
        tl.store(order + (end + so_far - 1), first + lane, mine)
        end += tl.max(so_far)
    tl.store(ends + expert, end)
    if (expert == 0) & (tl.max(failed.to(tl.int32)) != 0):
        for first in range(0, count, BLOCK):
            again = _load_ids(ids, first + lane, count)
            report_fault(fault[0], fault[1], again[2], again[1], tl.num_programs(0))


@triton.jit
def _load_ids(ids: tl.tuple, position: tl.tensor, count: tl.tensor) -> tl.tuple:
    """The expert to go to, the id as given, and whether that is bad. Spare lanes go to none."""
    given = tl.load(ids[0] + position * ids[1], position < count, 0).to(tl.int64)
    bad = (given < 0) | (given >= tl.num_programs(0))
    chosen = tl.where(position < count, tl.where(bad, 0, given.to(tl.int32)), tl.num_programs(0))
    return chosen, given, bad


@triton.jit
def weighted_swiglu(
    x: tl.tensor,
    weights: tl.tuple,
    order: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    SHAPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    place, inside = locate_tile((m, n), SHAPE, INDEX)
    _, row, column = place
    choice = tl.load(order + row, row < m, 0)
    gate, up, sigmoid = _load_halves(x + row * 2 * n + column, n, inside)
    weight = tl.load(weights[0] + choice * weights[1], row < m, 0).to(gate.dtype)
    tl.store(out + row * n + column, gate * sigmoid * up * weight, inside)


@triton.jit
def weighted_swiglu_backward(
    grad: tl.tensor,
    x: tl.tensor,
    weights: tl.tuple,
    order: tl.tensor,
    grad_x: tl.tensor,
    grad_weights: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    COMPUTE: tl.constexpr,
    SHAPE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program takes whole rows, since a weight's gradient is a sum along its row."""
    row = tl.program_id(0).to(INDEX) * SHAPE[0] + tl.arange(0, SHAPE[0])[:, None]
    choice = tl.load(order + row, row < m, 0)
    weight = tl.load(weights[0] + choice * weights[1], row < m, 0).to(COMPUTE)
    terms = tl.zeros(SHAPE, COMPUTE)
    for first in range(0, n, SHAPE[1]):
        column = first + tl.arange(0, SHAPE[1]).to(INDEX)[None, :]
        offsets, inside = row * 2 * n + column, (row < m) & (column < n)
        incoming = widen(tl.load(grad + row * n + column, inside, 0))
        gate, up, sigmoid = _load_halves(x + offsets, n, inside)
        silu, scaled = gate * sigmoid, incoming * weight
        tl.store(grad_x + offsets, scaled * up * (sigmoid + silu * (1 - sigmoid)), inside)
        tl.store(grad_x + offsets + n, scaled * silu, inside)
        terms += incoming * silu * up
    tl.store(grad_weights + choice, tl.sum(terms, 1, keep_dims=True), row < m)


@triton.jit
def _load_halves(gates: tl.tensor, n: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """The gate, what it gates, and its sigmoid."""
    gate, up = widen(tl.load(gates, inside, 0)), widen(tl.load(gates + n, inside, 0))
    return gate, up, 1.0 / (1.0 + libdevice.exp(-gate))
