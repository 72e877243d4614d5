"""Random numbers from Philox4x64-10, and the seeds of dropouts."""

import math

import triton
import triton.language as tl

from gputensor.triton_kernels.common import pick

TAU = tl.constexpr(math.tau)


@triton.jit
def to_unit(word: tl.tensor) -> tl.tensor:
    """A word's top bits, scaled into [0, 1): an f32 from 32 bits and an f64 from 64."""
    if word.dtype == tl.uint32:
        unit = (word >> 8).to(tl.float32) * 2.0**-24
    else:
        unit = (word >> 11).to(tl.float64) * 2.0**-53
    return unit


@triton.jit
def fill_random(
    state: tl.tensor,
    out: tl.tensor,
    state_stride: tl.tensor,
    count: tl.tensor,
    DISTRIBUTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # A lane's ten rounds give 32 bytes, and all are used. Nothing is read but the state.
    program = tl.program_id(0).to(tl.int64)
    seed = tl.load(state).to(tl.uint64, bitcast=True)
    call = tl.load(state + state_stride).to(tl.uint64, bitcast=True)
    counter = (program * BLOCK + tl.arange(1, BLOCK + 1)).to(tl.uint64)
    zeros = tl.zeros((BLOCK,), tl.uint64)
    w0, w1, w2, w3 = tl.philox_impl(
        counter, zeros + call, zeros, zeros, seed, tl.full((), 0, tl.uint64)
    )
    even, odd = tl.interleave(w0, w2), tl.interleave(w1, w3)
    if out.dtype.element_ty == tl.float32:
        words = tl.interleave(even, odd)
        even, odd = words.to(tl.uint32), (words >> 32).to(tl.uint32)
    if DISTRIBUTION != "bits":
        even, odd = to_unit(even), to_unit(odd)
    if DISTRIBUTION == "normal":
        angle = odd * tl.full((), TAU, odd.dtype)
        cosine, sine = tl.cos(angle), tl.sin(angle)
        radius = tl.sqrt(-2 * tl.log(1 - even))
        even, odd = radius * cosine, radius * sine
    values = tl.interleave(even, odd)
    # Whole blocks need no mask, so they are stored 16 bytes at a time whatever the length.
    start, lane = program * values.numel, tl.arange(0, values.numel)
    if count - start >= values.numel:
        tl.store(out + start + lane, values)
    else:
        tl.store(out + start + lane, values, lane < count - start)


@triton.jit
def draw_rng_keys(state: tl.tensor, rng_keys: tl.tuple, first: tl.tensor, salt: tl.tensor) -> None:
    """A program for each dropout, `first` calls and its own number later than the state."""
    seed = tl.load(state).to(tl.uint64, bitcast=True)
    call = (tl.load(state + 1) + first + tl.program_id(0)).to(tl.uint64, bitcast=True)
    zero = tl.full((), 0, tl.uint64)
    w0, w1, _, _ = tl.philox_impl(zero + 1, call, zero, zero, seed, zero)
    rng_key = pick(rng_keys, tl.program_id(0))
    tl.store(rng_key, w0.to(tl.int64, bitcast=True) ^ salt)
    tl.store(rng_key + 1, w1.to(tl.int64, bitcast=True) ^ salt)
