"""Which tokens each step sees: a pure function of the seed and the step.

So a checkpoint's step is its place in the data, and any process can compute any row of any batch.
A change to this file changes how version-1 checkpoints go on.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from gputensor.core.device import Device, DeviceLike, usable_device
from gputensor.core.dtypes import Array
from gputensor.core.errors import ArgumentError, KindError
from gputensor.core.layout import ceil_div
from gputensor.core.ranks import known_ranks
from gputensor.data.loader import draw, shuffled
from gputensor.ops.checks import as_count, as_int, describe
from gputensor.tensors import IntTensor
from gputensor.tensors.creation import tensor

_STRIPES = 16
_MOST_HELD_OUT = 256  # windows
_HELD_OUT_SHARE = 20  # one window in this many
_LARGEST_BATCH = 1 << 28  # tokens


class TokenWindows:
    """Batches of `(ids, targets)` from an array of tokens. The targets are one token further on.

    The tokens are cut into equal stripes and the end of each is held out, so that validation sees
    every part of the corpus. An epoch visits the rest once, shuffled, at an offset of its own.
    `batch_size` is the whole batch, which the ranks share. `hold_out=False` holds nothing out.
    """

    def __init__(
        self,
        tokens: Array,
        context: int,
        batch_size: int,
        *,
        seed: int = 0,
        hold_out: bool = True,
        device: DeviceLike | None = None,
    ) -> None:
        op = "TokenWindows"
        if not (isinstance(tokens, np.ndarray) and tokens.ndim == 1 and tokens.dtype.kind in "iu"):
            raise KindError(
                f"{op}: tokens must be a 1-D NumPy array of ints, not {describe(tokens)}"
            )
        self._tokens, self._seed = tokens, as_int(op, "seed", seed)
        self._context = as_count(op, "context", context, least=1)
        self._batch = as_batch_size(op, batch_size, self._context)
        self._device = usable_device(device)
        self._window = context + 1
        windows = len(tokens) // self._window
        if windows < 2:
            raise ArgumentError(
                f"the text is too short: it has {len(tokens)} tokens, and context {context} "
                f"needs {2 * self._window}; give more text or a smaller context"
            )
        held_out = min(max(windows // _HELD_OUT_SHARE, 1), _MOST_HELD_OUT) if hold_out else 0
        self._stripes = min(held_out, _STRIPES) or 1
        self._stripe = len(tokens) // self._stripes
        self._held_out = held_out // self._stripes * self._stripes
        self._trained = self._stripe - held_out // self._stripes * self._window

    @property
    def training_tokens(self) -> int:
        """How many tokens are not held out."""
        return self._trained * self._stripes

    @property
    def steps_per_epoch(self) -> float:
        """The steps that visit each training window once. A batch may span two epochs."""
        return self._windows_per_stripe * self._stripes / self._batch

    @property
    def _windows_per_stripe(self) -> int:
        return max((self._trained - self._window) // self._context, 1)

    @property
    def settings(self) -> dict[str, int]:
        """What decides the batches. A run resumes only with the same."""
        sizes = {"tokens": len(self._tokens), "context": self._context, "batch_size": self._batch}
        return sizes | {"seed": self._seed} | ({} if self._held_out else {"held_out": 0})

    def batch(self, step: int) -> tuple[IntTensor, IntTensor]:
        """This rank's rows of a step's batch, each (rows, context). The first step is 1."""
        step = as_count("batch", "step", step, least=1)
        return shifted(self._training(step, own_rows()), self._device)

    def target_counts(self, step: int) -> Array:
        """The targets in each row of a step's whole batch, as a NumPy array."""
        return np.full(self._batch, self._context)

    def validation(
        self, most: int = _MOST_HELD_OUT, batch_size: int | None = None
    ) -> Iterator[tuple[IntTensor, IntTensor]]:
        """This rank's batches of up to `most` held-out windows, which no training batch touches."""
        own = self._held_out_windows(as_count("validation", "most", most, least=1))[own_rows()]
        whole = self._batch if batch_size is None else batch_size
        rows = ceil_div(as_count("validation", "batch_size", whole, least=1), known_ranks().size)
        return (shifted(own[at : at + rows], self._device) for at in range(0, len(own), rows))

    def _training(self, step: int, own: slice = slice(None)) -> Array:
        rows = range((step - 1) * self._batch, step * self._batch)[own]
        return self._windows(map(self._start_of, rows))

    def _held_out_windows(self, most: int) -> Array:
        places = (divmod(row, self._stripes) for row in range(min(most, self._held_out)))
        return self._windows(
            stripe * self._stripe + self._trained + nth * self._window for nth, stripe in places
        )

    def _start_of(self, row: int) -> int:
        last_start = self._trained - self._window
        per_stripe = self._windows_per_stripe
        per_epoch = per_stripe * self._stripes
        epoch, index = divmod(row, per_epoch)
        key = draw(self._seed, "epoch", epoch)
        stripe, nth = divmod(shuffled(index, per_epoch, key), per_stripe)
        slack = last_start - (per_stripe - 1) * self._context
        return stripe * self._stripe + key % (slack + 1) + nth * self._context

    def _windows(self, starts: Iterable[int]) -> Array:
        return np.array([self._tokens[start : start + self._window] for start in starts], np.int64)


def as_batch_size(op: str, batch_size: int, context: int) -> int:
    batch_size = as_count(op, "batch_size", batch_size, least=1)
    if batch_size * context > _LARGEST_BATCH:
        raise ArgumentError(
            f"a batch of {batch_size:,} rows of {context:,} tokens is too large: the most is "
            f"{_LARGEST_BATCH:,} tokens"
        )
    return batch_size


def own_rows() -> slice:
    """This rank's rows of a batch. Rank 0 has the most."""
    ranks = known_ranks()
    return slice(ranks.rank, None, ranks.size)


def shifted(windows: Array, device: Device) -> tuple[IntTensor, IntTensor]:
    ids, targets = (tensor(x, device=device) for x in (windows[:, :-1], windows[:, 1:]))
    return ids.into_int(), targets.into_int()
