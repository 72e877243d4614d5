"""Examples packed into rows of one length. A batch is a pure function of the seed and the step.

A change to how rows are filled or ordered changes how stored checkpoints go on.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np

from gputensor.core.device import Device, DeviceLike, usable_device
from gputensor.core.dtypes import Array
from gputensor.core.errors import ArgumentError, IndexRangeError, KindError
from gputensor.core.layout import ceil_div
from gputensor.data.corpus import scratch_file
from gputensor.data.examples import IGNORED, Example
from gputensor.data.loader import draw, shuffled
from gputensor.data.windows import as_batch_size, own_rows
from gputensor.ops.checks import as_count, as_int, describe
from gputensor.tensors import IntTensor
from gputensor.tensors.creation import tensor

Batch: TypeAlias = tuple[IntTensor, IntTensor, IntTensor]

_POOL = 1 << 14  # examples that are packed together
_HELD_OUT_SHARE, _MOST_HELD_OUT = 20, 1000  # one example in 20, up to 1000
_FEWEST_TO_SPARE = 100  # the author of a smaller file wants each example learned


class Examples(Protocol):
    context: int

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...

    def _lengths(self, indices: Array) -> Array: ...


class Rows:
    """Which examples share each row, in a scratch file. `pools` have the examples' indices.

    Examples are spread out until the rows are a multiple of `multiple`, if there are enough.
    """

    def __init__(self, examples: Examples, pools: Sequence[Callable[[], Array]], multiple: int):
        self._examples, self.count, self.tokens, placed = examples, 0, 0, 0
        with scratch_file() as members, scratch_file() as ends:
            members.write(bytes(8))  # an empty file cannot be mapped
            ends.write(np.int64(1).tobytes())
            for pool in pools:
                lengths = examples._lengths(indices := pool())
                rows = _best_fit(indices, lengths, examples.context)
                if pool is pools[-1]:
                    _spread(rows, -(self.count + len(rows)) % multiple)
                members.write(np.array([i for row in rows for i in row], np.int64).tobytes())
                ends.write((1 + placed + np.cumsum(list(map(len, rows)), dtype=np.int64)).tobytes())
                self.count, placed = self.count + len(rows), placed + len(indices)
                self.tokens += int(lengths.sum())
            members.flush()
            ends.flush()
            self._members, self._ends = (np.memmap(f, np.int64, "r") for f in (members, ends))

    def fill(self, row: int, out: Array) -> None:
        """Write a row's ids, targets and positions into `out`, which holds padding."""
        at = 0
        for index in self._members[self._ends[row] : self._ends[row + 1]].tolist():
            ids, labels = self._examples[index]
            end = at + len(ids)
            out[0, at:end], out[1, at : end - 1], out[2, at:end] = ids, labels[1:], range(len(ids))
            at = end
        out[2, at:] = range(out.shape[1] - at)


def pools(count: int, without: Array) -> list[Callable[[], Array]]:
    """Each pool draws on the whole file, which may be sorted by length or by subject."""
    total = ceil_div(count, _POOL)
    return [partial(_pool, first, count, total, without) for first in range(total)]


def _pool(first: int, count: int, stride: int, without: Array) -> Array:
    return np.setdiff1d(np.arange(first, count, stride), without, assume_unique=True)


def _best_fit(indices: Array, lengths: Array, context: int) -> list[list[int]]:
    """Longest first, each example goes into the fullest row that has room for it."""
    scattered = indices.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)  # parts neighbours
    order = np.lexsort((scattered, -lengths))
    rows: list[list[int]] = []
    room: list[tuple[int, int]] = []  # (free tokens, row), sorted
    for index, length in zip(indices[order].tolist(), lengths[order].tolist()):
        at = bisect_left(room, (length, 0))
        free, row = room.pop(at) if at < len(room) else (context, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        if free > length:
            insort(room, (free - length, row))
    return rows


def _spread(rows: list[list[int]], more: int) -> None:
    """Halve the rows with the most examples, to make up to `more` new ones."""
    crowded = sorted((-len(row), n) for n, row in enumerate(rows))
    while more and crowded and crowded[0][0] < -1:
        _, n = heapq.heappop(crowded)
        rows.append(rows[n][1::2])
        rows[n], more = rows[n][::2], more - 1
        for each in (n, len(rows) - 1):
            heapq.heappush(crowded, (-len(rows[each]), each))


class _Batches:
    """Batches of `(ids, targets, position_ids)` from `count` rows, which `fill` writes."""

    def __init__(
        self,
        fill: Callable[[int, Array], None],
        count: int,
        context: int,
        batch_size: int,
        device: Device,
    ) -> None:
        self._fill, self._count, self._context = fill, count, context
        self._batch, self._device = batch_size, device

    def _rows(self, step: int) -> Sequence[int]:
        raise NotImplementedError

    def _arrays(self, rows: Sequence[int]) -> Array:
        arrays = np.zeros((3, len(rows), self._context), np.int64)
        arrays[1], arrays[2] = IGNORED, np.arange(self._context)
        for n, row in enumerate(rows):
            if row < self._count:
                self._fill(row, arrays[:, n])
        return arrays

    def batch(self, step: int) -> Batch:
        """This rank's rows of a step's batch, each (rows, context). The first step is 1."""
        rows = self._rows(as_count("batch", "step", step, least=1))[own_rows()]
        ids, targets, at = (tensor(x, device=self._device).into_int() for x in self._arrays(rows))
        return ids, targets, at

    def target_counts(self, step: int) -> Array:
        """The targets in each row of a step's whole batch, as a NumPy array.

        A rank's rows are `[rank::world_size]`. It waits for no device and no other rank.
        """
        rows = self._rows(as_count("target_counts", "step", step, least=1))
        counts: Array = (self._arrays(rows)[1] != IGNORED).sum(1)
        return counts


class OrderedBatches(_Batches):
    """Batches for evaluation, which hold each target once. Rows of padding complete the last."""

    def __len__(self) -> int:
        return ceil_div(self._count, self._batch)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batch, range(1, len(self) + 1))

    def _rows(self, step: int) -> Sequence[int]:
        if step > len(self):
            raise IndexRangeError(f"batch: there are {len(self)} batches, and no step {step}")
        return range((step - 1) * self._batch, step * self._batch)


class PackedBatches(_Batches):
    """Batches of `(ids, targets, position_ids)` from what `prepare` made of records.

    A row holds whole examples, and then padding. Each of those starts at position 0, and targets
    are -100 where nothing is trained. An epoch visits every example once, but for `hold_out` of
    them: by default one in 20, up to 1000, and none of fewer than 100. `batch_size` is the rows of
    the whole batch, which the ranks share.
    """

    def __init__(
        self,
        examples: Examples,
        batch_size: int,
        *,
        seed: int = 0,
        hold_out: int | None = None,
        device: DeviceLike | None = None,
    ) -> None:
        op = "PackedBatches"
        if not hasattr(examples, "_lengths"):
            raise KindError(f"{op}: needs what gt.data.prepare gives, not {describe(examples)}")
        self._examples, self._seed, total = examples, as_int(op, "seed", seed), len(examples)
        batch_size = as_batch_size(op, batch_size, examples.context)
        if hold_out is None:
            hold_out = min(total // _HELD_OUT_SHARE, _MOST_HELD_OUT) * (total >= _FEWEST_TO_SPARE)
        self._spared = as_count(op, "hold_out", hold_out)
        if self._spared >= total:
            raise ArgumentError(f"{op}: holding out {hold_out} of {total} examples leaves none")
        # Not by the seed, so that the losses of different runs compare.
        spared = (shuffled(n, total, draw("held out")) for n in range(self._spared))
        self._held_out = np.array(sorted(spared), np.int64)
        self._packed = rows = Rows(examples, pools(total, self._held_out), batch_size)
        super().__init__(rows.fill, rows.count, examples.context, batch_size, usable_device(device))

    @property
    def steps_per_epoch(self) -> int:
        """The steps that visit each training example once."""
        return ceil_div(self._count, self._batch)

    @property
    def training_tokens(self) -> int:
        """How many tokens are not held out."""
        return self._packed.tokens

    @property
    def held_out(self) -> int:
        """How many examples are held out."""
        return self._spared

    @property
    def fill(self) -> float:
        """The share of an epoch's positions that are not padding."""
        return self.training_tokens / (self.steps_per_epoch * self._batch * self._context)

    @property
    def settings(self) -> dict[str, int]:
        """What decides the batches. A run resumes only with the same."""
        sizes = {"examples": len(self._examples), "tokens": self.training_tokens}
        sizes |= {"context": self._context, "batch_size": self._batch}
        return sizes | {"held_out": self._spared, "seed": self._seed}

    def validation(self, batch_size: int | None = None) -> OrderedBatches:
        """This rank's batches of the held-out examples. There are none if `held_out` is 0."""
        size = self._batch if batch_size is None else batch_size
        size = as_batch_size("validation", size, self._context)
        rows = Rows(self._examples, [self._held_out.copy], 1)
        return OrderedBatches(rows.fill, rows.count, self._context, size, self._device)

    def _rows(self, step: int) -> Sequence[int]:
        epoch, nth = divmod(step - 1, self.steps_per_epoch)
        key, places = draw(self._seed, "epoch", epoch), self.steps_per_epoch * self._batch
        rows: Iterable[int] = range(nth * self._batch, (nth + 1) * self._batch)
        # Any rows of padding come last, so that they fall evenly on the ranks.
        return sorted(shuffled(row, places, key) for row in rows)
