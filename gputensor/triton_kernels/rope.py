"""Rotary position embedding: each element is read once and written once.

A tensor is (pointer, strides), over `sizes`, whose last dim counts the pairs in a row.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import strided_offset, widen


@triton.jit
def rope(
    low: tl.tuple,
    high: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    out_low: tl.tuple,
    out_high: tl.tuple,
    count: tl.tensor,
    sizes: tl.tuple,
    direction: tl.tensor,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    inside = pair < count
    a = widen(tl.load(_address(low, pair, sizes), inside, 0))
    b = widen(tl.load(_address(high, pair, sizes), inside, 0))
    cosine = widen(tl.load(_address(cos, pair, sizes), inside, 0))
    sine = widen(tl.load(_address(sin, pair, sizes), inside, 0)) * direction
    tl.store(_address(out_low, pair, sizes), a * cosine - b * sine, inside)
    tl.store(_address(out_high, pair, sizes), b * cosine + a * sine, inside)


@triton.jit
def _address(x: tl.tuple, pair: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    return x[0] + strided_offset(pair, sizes, x[1])
