"""Weights in 4 bits. `primitives.py` describes the codes, scales and levels."""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import widen
from gputensor.triton_kernels.quick_math import round_bf16

PER_WORD = tl.constexpr(8)
WORDS_PER_BLOCK = tl.constexpr(8)
_SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def _load_f32(bits: tl.tensor) -> tl.tensor:
    return tl.load(bits).to(tl.float32, bitcast=True)


@triton.jit
def _decoded(weight: tl.tuple, word: tl.tensor, place: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """The elements at these places of these words, in f32."""
    codes, scales, levels = weight
    code = (tl.load(codes + word, exists, other=0) >> (4 * place)) & 15
    scale = tl.load(scales + word // WORDS_PER_BLOCK, exists, other=0)
    # The levels are one cache line. Choosing among them in registers would take 15 selects.
    return _load_f32(levels + code) * scale.to(tl.float32, bitcast=True)


@triton.jit
def quantize_nf4(
    weight: tl.tensor,
    levels: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    BLOCKS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(INDEX) * BLOCKS + tl.arange(0, BLOCKS)
    word = block[:, None] * WORDS_PER_BLOCK + tl.arange(0, WORDS_PER_BLOCK)[None, :]
    place = tl.arange(0, PER_WORD)[None, None, :]
    at = word[:, :, None] * PER_WORD + place
    x = tl.load(weight + at, at < count, other=0).to(tl.float32)
    # Magnitudes are ordered as their bits are, which also puts NaN on top.
    scale = tl.max(tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2), 1)
    divisor = tl.maximum(scale.to(tl.float32, bitcast=True), _SMALLEST_NORMAL)
    x *= tl.div_rn(tl.full(divisor.shape, 1, tl.float32), divisor)[:, None, None]
    code = tl.zeros(x.shape, tl.uint32)
    for level in tl.static_range(15):
        middle = (_load_f32(levels + level) + _load_f32(levels + level + 1)) * 0.5
        code += (x > middle).to(tl.uint32)
    packed = tl.sum(code << (4 * place).to(tl.uint32), 2).to(tl.int32, bitcast=True)
    exists = block * (WORDS_PER_BLOCK * PER_WORD) < count
    tl.store(codes + word, packed, exists[:, None])
    tl.store(scales + block, scale, exists)


@triton.jit
def dequantize_nf4(
    weight: tl.tuple, out: tl.tensor, count: tl.tensor, WORDS: tl.constexpr, INDEX: tl.constexpr
) -> None:
    word = (tl.program_id(0).to(INDEX) * WORDS + tl.arange(0, WORDS))[:, None]
    place = tl.arange(0, PER_WORD)[None, :]
    at = word * PER_WORD + place
    tl.store(out + at, _decoded(weight, word, place, word * PER_WORD < count), at < count)


@triton.jit
def matvec_nf4(
    x: tl.tensor,
    weight: tl.tuple,
    addends: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    words: tl.tensor,
    BLOCK_N: tl.constexpr,
    WORDS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """`words` are those of one output's weights. Neighbouring programs share them in the cache."""
    program = tl.program_id(0).to(INDEX)
    row, first = program % rows, program // rows * BLOCK_N
    column, place = first + tl.arange(0, BLOCK_N), tl.arange(0, PER_WORD)[None, :]
    sums = tl.zeros((WORDS, BLOCK_N), tl.float32)
    for start in range(0, words, WORDS):
        word = start + tl.arange(0, WORDS)[:, None]
        values = tl.load(x + (row * words + word) * PER_WORD + place, word < words, other=0)
        # One output at a time: in tiles of x's shape, a thread decodes whole words.
        for turn in tl.static_range(BLOCK_N):
            exists = (word < words) & (first + turn < n)
            weights = _decoded(weight, (first + turn) * words + word, place, exists)
            # Rounded, to be the weights that training and prompts are multiplied by.
            if values.dtype == tl.bfloat16:
                weights = round_bf16(weights)
            else:
                weights = widen(weights.to(values.dtype))
            part = tl.sum(weights * widen(values), 1)
            sums += tl.where(tl.arange(0, BLOCK_N)[None, :] == turn, part[:, None], 0.0)
    total = tl.sum(sums, 0)
    for number in tl.static_range(len(addends)):
        addend, down, across = addends[number]
        total += widen(tl.load(addend + row * down + column * across, column < n, other=0))
    tl.store(out + row * n + column, total, column < n)
