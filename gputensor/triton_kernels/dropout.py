"""Dropout. Each element takes 16 random bits, so ten rounds of Philox serve 16 elements."""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import strided_offset, widen


@triton.jit
def kept_mask(ticket: tl.tensor, block: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Whether each element of these Philox blocks is kept: the last dim grows 16 times."""
    seed = tl.load(ticket).to(tl.uint64, bitcast=True)
    call = tl.load(ticket + 1).to(tl.uint64, bitcast=True)
    zeros = tl.zeros(block.shape, tl.uint64)
    w0, w1, w2, w3 = tl.philox_impl(
        (block + 1).to(tl.uint64), zeros + call, zeros, zeros, seed, tl.full((), 0, tl.uint64)
    )
    words = tl.interleave(tl.interleave(w0, w2), tl.interleave(w1, w3))
    pairs = tl.interleave(words.to(tl.uint32), (words >> 32).to(tl.uint32))
    low, high = (pairs & 0xFFFF).to(tl.int32), (pairs >> 16).to(tl.int32)
    return tl.interleave(low >= threshold, high >= threshold)


@triton.jit
def dropout(
    x: tl.tensor,
    ticket: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    threshold: tl.tensor,
    gain: tl.tensor,
    BLOCKS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(INDEX) * BLOCKS
    position = first * 16 + tl.arange(0, BLOCKS * 16)
    values = widen(tl.load(x + strided_offset(position, sizes, strides), position < count, 0))
    kept = kept_mask(ticket, first + tl.arange(0, BLOCKS), threshold)
    tl.store(out + position, tl.where(kept, values * gain, 0.0), position < count)
