"""Which tokens each step sees: a pure function of the seed and the step.

So a checkpoint's step is its place in the data, and any process can compute any row of any batch.
A change to this file changes how version-1 checkpoints go on.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from gputensor.cli.errors import CommandError
from gputensor.core.backend import Array

_STRIPES = 16
_MOST_HELD_OUT = 256  # windows
_HELD_OUT_SHARE = 20  # one window in this many


def draw(*key: int | str) -> int:
    """63 random bits that depend on the key alone, on any version of Python and NumPy."""
    digest = hashlib.blake2b(" ".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def shuffled(index: int, count: int, key: int) -> int:
    """Entry `index` of a permutation of `range(count)`, which is never held in memory.

    A Feistel network permutes the numbers of as many bits, and is applied until one is in range.
    """
    bits = ((count - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(4):
            left, right = right, left ^ (draw(key, turn, right) & mask)
        index = left << bits | right
        if index < count:
            return index


class Batches:
    """Windows of `context + 1` tokens: the inputs and, one further on, the targets.

    The tokens are cut into equal stripes and the end of each is held out, so that validation sees
    every part of the corpus. An epoch visits the rest once, shuffled, at an offset of its own.
    """

    def __init__(self, tokens: Array, context: int, batch: int, seed: int) -> None:
        self._tokens, self._context, self._batch, self._seed = tokens, context, batch, seed
        self._window = context + 1
        windows = len(tokens) // self._window
        if windows < 2:
            raise CommandError(
                f"the text is too short: it has {len(tokens)} tokens, and --context {context} "
                f"needs {2 * self._window}; give more text or a smaller --context"
            )
        held_out = min(max(windows // _HELD_OUT_SHARE, 1), _MOST_HELD_OUT)
        self._stripes = min(held_out, _STRIPES)
        self._stripe = len(tokens) // self._stripes
        self._held_out = held_out // self._stripes * self._stripes
        self._trained = self._stripe - held_out // self._stripes * self._window

    @property
    def training_tokens(self) -> int:
        return self._trained * self._stripes

    def training(self, step: int, own: slice = slice(None)) -> Array:
        """The global batch of a step, or one rank's `own` rows of it. The first step is 1."""
        rows = range((step - 1) * self._batch, step * self._batch)[own]
        return self._windows(map(self._start_of, rows))

    def held_out(self, most: int) -> Array:
        """Up to `most` windows that share no token with any training batch."""
        places = (divmod(row, self._stripes) for row in range(min(most, self._held_out)))
        return self._windows(
            stripe * self._stripe + self._trained + nth * self._window for nth, stripe in places
        )

    def _start_of(self, row: int) -> int:
        last_start = self._trained - self._window
        per_stripe = max(last_start // self._context, 1)
        per_epoch = per_stripe * self._stripes
        epoch, index = divmod(row, per_epoch)
        key = draw(self._seed, "epoch", epoch)
        stripe, nth = divmod(shuffled(index, per_epoch, key), per_stripe)
        slack = last_start - (per_stripe - 1) * self._context
        return stripe * self._stripe + key % (slack + 1) + nth * self._context

    def _windows(self, starts: Iterable[int]) -> Array:
        return np.array([self._tokens[start : start + self._window] for start in starts], np.int64)
