"""Dropout. Each element takes 16 random bits, so ten rounds of Philox serve 16 elements.

Those rounds cost ten instructions an element, so no block may be computed twice. A thread computes
whole blocks and packs each one's flags into a word, and only those words change threads.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import strided_offset, widen


@triton.jit
def kept_tile(
    rng_key: tl.tensor, first_block: tl.tensor, WIDTH: tl.constexpr, threshold: tl.tensor
) -> tl.tensor:
    """Whether each element of a (rows, WIDTH) tile is kept, for use in any layout.

    Row r starts at element 16 * first_block[r] of the dropped tensor, counted in row-major order.
    WIDTH is a power of two, and at least 16. Only the rng_key is read, so rows and columns may lie
    past the tensor's end. Give each thread 16 elements or more, or some will repeat others' work.
    """
    block = first_block[:, None] + tl.arange(0, WIDTH // 16)[None, :]
    return spread_flags(kept_bits(rng_key, block, threshold), 16) != 0


@triton.jit
def kept_run(
    rng_key: tl.tuple, first: tl.tensor, LENGTH: tl.constexpr, threshold: tl.tensor
) -> tl.tensor:
    """For so many elements from the `first`, which is a multiple of 16."""
    return kept_tile(rng_key, first // 16 + tl.arange(0, LENGTH // 16), 16, threshold).reshape(
        LENGTH
    )


@triton.jit
def kept_in(rng_key: tl.tuple, place: tl.tuple, threshold: tl.tensor) -> tl.tensor:
    """For a `place` as in `tiles`. Only a matmul's tile is known to hold whole blocks."""
    row_starts = place[0].to(tl.int64) * place[4][0]
    if len(place) > 6:
        first_block = (row_starts + place[6][2]).reshape(row_starts.numel) // 16
        return kept_tile(rng_key, first_block, place[3].numel, threshold)
    else:
        position = row_starts + place[3]
        return (
            kept_bits(rng_key, position // 16, threshold) >> (position % 16).to(tl.uint32) & 1 != 0
        )


@triton.jit
def kept_bits(rng_key: tl.tensor, block: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """For each Philox block, a word whose bit i < 16 says whether its element i is kept.

    The rng_key is a pointer, or its two numbers.
    """
    if isinstance(rng_key, tl.tensor):
        seed, call = tl.load(rng_key), tl.load(rng_key + 1)
    else:
        seed, call = rng_key
    seed, call = seed.to(tl.uint64, bitcast=True), call.to(tl.uint64, bitcast=True)
    zeros = tl.zeros(block.shape, tl.uint64)
    words = tl.philox_impl(
        (block + 1).to(tl.uint64), zeros + call, zeros, zeros, seed, tl.full((), 0, tl.uint64)
    )
    # A draw is kept if adding 2**16 - threshold carries out of its 16 bits. Two draws are added at
    # once without their top bits, and the carry is the majority of the three top bits.
    addend = (0x10000 - threshold).to(tl.uint32)
    top = tl.where(addend >= 0x8000, 0x8000, 0).to(tl.uint32)
    rests, tops = (addend - top) * 0x10001, top * 0x10001
    bits = tl.zeros(block.shape, tl.uint32)
    for i in tl.static_range(8):
        pair = (words[i // 2] >> (i % 2 * 32)).to(tl.uint32)
        sums = (pair & 0x7FFF7FFF) + rests
        bits = (bits >> 2) + ((pair & sums | (pair | sums) & tops) & 0x80008000)
    # Triton moves no layout back through a reduction. Without this one, every thread that uses a
    # flag would compute its whole block: four times the work beside a tensor core's accumulator.
    return tl.max((bits >> 1 | bits >> 16)[None], 0)


@triton.jit
def spread_flags(words: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr = 1) -> tl.tensor:
    """Each word of a 2-D tile as COUNT columns that keep one bit each: bit 0, bit STEP, and on."""
    flags = words.to(tl.uint32)[:, :, None] & (1 << tl.arange(0, COUNT) * STEP).to(tl.uint32)
    return tl.reshape(flags, (words.shape[0], words.shape[1] * COUNT))


@triton.jit
def dropout(
    x: tl.tensor,
    rng_key: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    threshold: tl.tensor,
    gain: tl.tensor,
    BLOCKS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(INDEX) * BLOCKS + tl.arange(0, BLOCKS)
    position = block[:, None] * 16 + tl.arange(0, 16)[None, :]
    values = widen(tl.load(x + strided_offset(position, sizes, strides), position < count, 0))
    kept = kept_tile(rng_key, block, 16, threshold)
    tl.store(out + position, tl.where(kept, values, 0.0) * gain, position < count)
