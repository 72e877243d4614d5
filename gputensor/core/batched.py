"""Tensors under `vmap`. Each has one sample's layout, and its storage knows where the others lie.

So a view, an alias or a saved value of such a tensor is batched too, with no work of its own.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from gputensor.core.errors import TransformError
from gputensor.core.layout import Layout
from gputensor.core.tensor import AnyKind, Storage, TensorImpl, new_tensor, storage_serials


class Level:
    """One call of `vmap`, over `size` samples."""

    def __init__(self, size: int, randomness: str) -> None:
        self.size, self.randomness = size, randomness
        self.first_serial = next(storage_serials)


class _Mapping(threading.local):
    active: tuple[Level, ...] = ()  # the calls whose function is running, from the outermost
    readable: tuple[Level, ...] = ()  # also those that a backward pass is going through
    forbids_draws: str | None = None  # the transform that does


mapping = _Mapping()


class Samples(NamedTuple):
    """Where a batched storage's elements are: in `memory`, a stride apart for each level."""

    memory: Storage
    strides: Mapping[Level, int]
    is_borrowed: bool  # a tensor outside vmap has this memory too


class BatchedStorage(Storage):
    """It has no memory of its own, so whatever would read one sample for all of them raises."""

    __slots__ = ()

    @property
    def _array(self) -> Any:
        check_readable(self._samples.strides)
        return None if self._samples.memory._array is None else ()

    @_array.setter
    def _array(self, _: Any) -> None:
        refuse_read("a write")

    @property
    def _version(self) -> int:
        return samples_of(self).memory._version

    @_version.setter
    def _version(self, version: int) -> None:
        self._samples.memory._version = version

    @property
    def _address(self) -> int:  # type: ignore[override]
        refuse_read("sharing memory")

    def _bytes(self) -> NoReturn:
        refuse_read("sharing memory")

    def __repr__(self) -> str:
        return f"Storage({self.nbytes} bytes for each sample, {self.device})"


def check_readable(levels: Iterable[Level]) -> None:
    if not all(level in mapping.readable for level in levels):
        raise TransformError(
            "a tensor with a value for each sample has escaped from gt.vmap; "
            "return it from the mapped function"
        )


def refuse_read(op: str) -> NoReturn:
    raise TransformError(
        f"{op}: inside gt.vmap this tensor has a value for each sample, so it cannot be read as "
        "one; return it and read it outside, and use mask.pick in place of an `if` or of indexing "
        "by a mask"
    )


def samples_of(storage: Storage) -> Samples:
    return storage._samples if type(storage) is BatchedStorage else Samples(storage, {}, False)


def is_batched(x: object, level: Level | None = None) -> bool:
    """Whether x is a tensor with a value for each sample of this level, or of any."""
    if not isinstance(x, TensorImpl) or type(x._storage) is not BatchedStorage:
        return False
    return level is None or level in x._storage._samples.strides


def levels_of(*values: object) -> list[Level]:
    """From the outermost."""
    tensors = [x for x in values if isinstance(x, TensorImpl) and is_batched(x)]
    found = {level for x in tensors for level in x._storage._samples.strides}
    return sorted(found, key=lambda level: level.first_serial)


def storage_over(samples: Samples) -> Storage:
    memory = samples.memory
    if not samples.strides:
        return memory
    storage = object.__new__(BatchedStorage)
    storage._samples, storage._serial, storage._form = samples, memory._serial, None
    storage.device, storage.nbytes = memory.device, memory.nbytes
    for level, stride in samples.strides.items():
        storage.nbytes //= max(level.size, 1) if stride else 1
    return storage


def dim_hidden(x: AnyKind, level: Level, is_borrowed: bool) -> AnyKind:
    """A constant whose samples are x's entries along dim 0."""
    (shape, strides, offset), known = x._layout, samples_of(x._storage)
    if level in known.strides:
        raise TransformError("vmap: a tensor that is batched cannot be mapped by the same call")
    hidden = {**known.strides, level: strides[0]}
    storage = storage_over(Samples(known.memory, hidden, is_borrowed or known.is_borrowed))
    out: AnyKind = new_tensor(storage, Layout(shape[1:], strides[1:], offset), x._dtype)
    return out


def dim_shown(x: AnyKind, level: Level) -> AnyKind:
    """The inverse of `dim_hidden`."""
    (shape, strides, offset), known = x._layout, samples_of(x._storage)
    others = {other: stride for other, stride in known.strides.items() if other is not level}
    layout = Layout((level.size, *shape), (known.strides[level], *strides), offset)
    out: AnyKind = new_tensor(storage_over(known._replace(strides=others)), layout, x._dtype)
    return out
