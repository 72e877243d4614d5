"""Random numbers and dropout."""

from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import computes, widen
from gputensor.backends.cpu.threads import SHARE, in_parallel
from gputensor.core.dtypes import Array
from gputensor.core.layout import ceil_div
from gputensor.core.primitives import WORDS_PER_BLOCK, Dropout, Random, RngKeys

# The same Philox stream as the GPU's.


@computes(Random)
def random(primitive: Random, state: Array, out: Array) -> None:
    seed, call = state.view(np.uint64).tolist()
    flat = out.reshape(-1)

    def draw(start: int) -> None:
        part = flat[start : start + SHARE]
        stream = np.random.Philox(counter=(call << 64) + start * out.itemsize // 32, key=seed)
        even_count = part.size + part.size % 2
        words = stream.random_raw(even_count * out.itemsize // 8).view(f"u{out.itemsize}")
        if primitive.distribution == "bits":
            values = words.view(np.int64)
        else:
            kept_bits = np.finfo(out.dtype).nmant + 1
            values = (words >> (8 * out.itemsize - kept_bits)).astype(out.dtype) * 2.0**-kept_bits
        if primitive.distribution == "normal":
            radius, angle = np.sqrt(-2 * np.log(1 - values[0::2])), 2 * np.pi * values[1::2]
            values[0::2], values[1::2] = radius * np.cos(angle), radius * np.sin(angle)
        part[:] = values[: part.size]

    in_parallel(draw, range(0, flat.size, SHARE))


# Dropout, with the same mask as the GPU's.


def kept_mask(rng_key: Array, first: int, count: int, threshold: int) -> Array:
    """Whether each of `count` elements is kept, from one that starts a Philox block."""
    seed, call = rng_key.view(np.uint64).tolist()
    stream = np.random.Philox(counter=(call << 64) + first // WORDS_PER_BLOCK, key=seed)
    kept: Array = stream.random_raw(ceil_div(count, 4)).view(np.uint16)[:count] >= threshold
    return kept


@computes(Dropout)
def dropout(
    primitive: Dropout, x: Array, rng_key: Array, out: Array, threshold: int, gain: float
) -> None:
    values, results = x.reshape(-1), out.reshape(-1)

    def drop(first: int) -> None:
        part = results[first : first + SHARE]
        np.multiply(widen(values[first : first + SHARE]), gain, part, casting="unsafe")
        # As ints, since a dropped NaN must become 0, and np.where is slow on a random mask.
        bits = part.view(f"u{part.itemsize}")
        bits *= kept_mask(rng_key, first, part.size, threshold)

    in_parallel(drop, range(0, out.size, SHARE))


@computes(RngKeys)
def rng_keys(_: RngKeys, state: Array, *others: Any) -> None:
    (seed, call), (*outputs, salt) = state.view(np.uint64).tolist(), others
    for later, out in enumerate(outputs):
        stream = np.random.Philox(counter=(call + later) << 64, key=seed)
        out[:] = stream.random_raw(2).view(np.int64) ^ salt
