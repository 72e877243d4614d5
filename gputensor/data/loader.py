"""Batches from any indexable dataset.

A change to `draw` or `shuffled` changes how stored checkpoints go on.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn, Protocol

import numpy as np

from gputensor.autograd.trees import flatten, unflatten
from gputensor.core.device import DeviceLike, usable_device
from gputensor.core.errors import ArgumentError, FormatError, IntRangeError, KindError, ShapeError
from gputensor.core.layout import ceil_div
from gputensor.core.ranks import known_ranks
from gputensor.ops.checks import as_count, as_int, describe
from gputensor.ops.generator import taped_by
from gputensor.tensors import Tensor
from gputensor.tensors.creation import tensor
from gputensor.tensors.joining import stack


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class DataLoader:
    """Batches of `dataset[i]` on `device`, by default the default device.

    `batch_size` is the whole batch, of which each rank gets every `world_size`th example. With
    `shuffle`, the seed gives each epoch an order of its own. `collate_fn` joins a list of examples,
    and the arrays and tensors in its result go to the device. A thread keeps `prefetch` batches
    ready there; with 0, the caller's thread reads each batch when it is asked for.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        seed: int = 0,
        prefetch: int = 2,
        device: DeviceLike | None = None,
    ) -> None:
        op = "DataLoader"
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise KindError(f"{op}: needs a dataset with len() and [i], not {describe(dataset)}")
        self.dataset, self._examples = dataset, len(dataset)
        self._batch_size = as_count(op, "batch_size", batch_size, least=1)
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._seed, self._prefetch = as_int(op, "seed", seed), as_count(op, "prefetch", prefetch)
        self._collate, self._device = collate_fn or default_collate, usable_device(device)
        if not len(self):
            raise ArgumentError(f"{op}: {self._examples} examples make no batch of {batch_size}")
        self._taken, self._resuming = 0, False
        self._reader = ThreadPoolExecutor(1, "gputensor-data")
        self._ahead: dict[tuple[int, int, int], Future[Any]] = {}

    def __len__(self) -> int:
        """The batches in an epoch."""
        if self._drop_last:
            return self._examples // self._batch_size
        return ceil_div(self._examples, self._batch_size)

    def __iter__(self) -> Iterator[Any]:
        """The next epoch or, after `load_state_dict`, the rest of the one that was under way."""
        start = self._taken if self._resuming else ceil_div(self._taken, len(self)) * len(self)
        self._resuming = False
        for step in range(start + 1, (start // len(self) + 1) * len(self) + 1):
            batch = self.batch(step)
            self._taken = step
            yield batch

    def batch(self, step: int) -> Any:
        """This rank's part of a step's batch. Steps count from 1, and on through the epochs."""
        step, ranks = as_count("batch", "step", step, least=1), known_ranks()
        smallest = (not self._drop_last and self._examples % self._batch_size) or self._batch_size
        if smallest < ranks.size:
            raise ArgumentError(
                f"DataLoader: a batch of {smallest} would leave some of {ranks.size} ranks with "
                "nothing; use another batch_size, or drop_last=True if it is an epoch's last"
            )
        if not self._prefetch:
            return self._read(step, ranks.rank, ranks.size)
        wanted = [(step + n, ranks.rank, ranks.size) for n in range(self._prefetch + 1)]
        for key in self._ahead.keys() - wanted:
            self._ahead.pop(key).cancel()
        for key in wanted:
            if key not in self._ahead:
                self._ahead[key] = self._reader.submit(self._read_ahead, *key)
        return self._ahead.pop(wanted[0]).result()

    @property
    def settings(self) -> dict[str, int]:
        """What decides the batches. A run resumes only with the same."""
        return {
            "examples": self._examples,
            "batch_size": self._batch_size,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "seed": self._seed,
        }

    def state_dict(self) -> dict[str, Tensor]:
        """How many batches `for` loops have taken, and the settings, as tensors for `gt.save`."""
        numbers = {"taken": self._taken, **self.settings}
        return {name: tensor(int(number), device="cpu") for name, number in numbers.items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Make the next `for` loop go on from there. The number of ranks may have changed."""
        if state_dict.keys() != {"taken", *self.settings}:
            raise FormatError("load_state_dict: needs what a DataLoader's state_dict() gave")
        for name, own in self.settings.items():
            if (saved := state_dict[name].item()) != own:
                raise FormatError(f"load_state_dict: {name} was {saved}, and is now {int(own)}")
        self._taken, self._resuming = int(state_dict["taken"].item()), True

    def _read(self, step: int, rank: int, ranks: int) -> Any:
        epoch, nth = divmod(step - 1, len(self))
        start = nth * self._batch_size
        rows: Sequence[int] = range(self._examples)[start : start + self._batch_size][rank::ranks]
        if self._shuffle:
            key = draw(self._seed, "epoch", epoch)
            rows = [shuffled(row, self._examples, key) for row in rows]
        leaves: list[Any] = []
        structure = flatten(self._collate([self.dataset[row] for row in rows]), leaves)
        return unflatten(structure, map(self._on_device, leaves))

    def _read_ahead(self, step: int, rank: int, ranks: int) -> Any:
        with taped_by(_NoRandomNumbers()):
            return self._read(step, rank, ranks)

    def _on_device(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return tensor(leaf, device=self._device)
        return leaf.to(self._device) if isinstance(leaf, Tensor) else leaf


class _NoRandomNumbers:
    """The reading thread would race the training step for them, and no run would repeat."""

    def take(self, _: object) -> NoReturn:
        raise KindError(
            "DataLoader: the dataset uses gputensor's random numbers while it is read ahead; "
            "draw them in the loss function, or pass prefetch=0"
        )

    seed = take


def default_collate(examples: Sequence[Any]) -> Any:
    """Stack examples along a new first dim. Tuples, lists and dicts are joined item by item.

    Arrays and numbers give a NumPy array, f32 for Python floats. Strings give a list.
    """
    first = examples[0]
    if isinstance(first, str | bytes):
        return list(examples)
    if isinstance(first, Mapping):
        _check_alike("keys", [sorted(example, key=str) for example in examples])
        return {key: default_collate([example[key] for example in examples]) for key in first}
    if isinstance(first, tuple | list):
        _check_alike("lengths", list(map(len, examples)))
        columns = [default_collate(column) for column in zip(*examples)]
        return getattr(first, "_make", type(first))(columns)
    if isinstance(first, Tensor):
        return stack(list(examples))
    if wide := [x for x in examples if type(x) is int and not -(2**63) <= x < 2**63]:
        raise IntRangeError(f"default_collate: {wide[0]} does not fit in i64; pass a collate_fn")
    arrays = list(map(np.asarray, examples))
    if arrays[0].dtype == object:
        raise KindError(f"default_collate: cannot stack {describe(first)}; pass a collate_fn")
    _check_alike("shapes", [array.shape for array in arrays])
    joined = np.stack(arrays)
    from_python = joined.dtype == float and all(type(x) in (int, float) for x in examples)
    return joined.astype(np.float32) if from_python else joined


def _check_alike(what: str, found: list[Any]) -> None:
    for other in found:
        if other != found[0]:
            raise ShapeError(
                f"default_collate: examples have the {what} {found[0]} and {other}; pass a "
                "collate_fn that pads or joins them"
            )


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
