"""Dropout, with the same mask as the GPU's."""

import numpy as np

from gputensor.backends.cpu.arrays import computes, widen
from gputensor.backends.cpu.blocking import SHARE
from gputensor.backends.cpu.threads import in_parallel
from gputensor.core.backend import Array
from gputensor.core.fused.dropout import WORDS_PER_BLOCK, Dropout
from gputensor.core.rounding import ceil_div


def kept_mask(ticket: Array, first: int, count: int, threshold: int) -> Array:
    """Whether each of `count` elements is kept, from one that starts a Philox block."""
    seed, call = ticket.view(np.uint64).tolist()
    stream = np.random.Philox(counter=(call << 64) + first // WORDS_PER_BLOCK, key=seed)
    kept: Array = stream.random_raw(ceil_div(count, 4)).view(np.uint16)[:count] >= threshold
    return kept


@computes(Dropout)
def dropout(
    primitive: Dropout, x: Array, ticket: Array, out: Array, threshold: int, gain: float
) -> None:
    values, results = x.reshape(-1), out.reshape(-1)

    def drop(first: int) -> None:
        part = results[first : first + SHARE]
        np.multiply(widen(values[first : first + SHARE]), gain, part, casting="unsafe")
        # As ints, since a dropped NaN must become 0, and np.where is slow on a random mask.
        bits = part.view(f"u{part.itemsize}")
        bits *= kept_mask(ticket, first, part.size, threshold)

    in_parallel(drop, range(0, out.size, SHARE))
