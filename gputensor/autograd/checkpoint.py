"""Trading compute for memory: a function's activations are recomputed during backward."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any, NamedTuple, ParamSpec, TypeVar

from gputensor.autograd.functional import map_leaves
from gputensor.core.backend import Bytes
from gputensor.core.device import default_device
from gputensor.core.dispatch import observing
from gputensor.core.dtypes import Scalar
from gputensor.core.errors import AutogradError
from gputensor.core.grad_mode import mode, set_grad_enabled
from gputensor.core.graph import Fetch, deferring
from gputensor.core.interrupts import uninterrupted
from gputensor.core.primitives import Drawing, Map, Primitive
from gputensor.core.record import Record, alias
from gputensor.core.storage import Storage, storage_serials
from gputensor.core.tracing import tracing
from gputensor.core.transfer import watching_uploads
from gputensor.ops import functions
from gputensor.ops.elementwise import copy
from gputensor.ops.writes import store

P = ParamSpec("P")
T = TypeVar("T")


def checkpoint(f: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """`f(*args)`, keeping only the arguments for backward, which runs f again for the rest.

    Parameters that f uses get their gradients as usual, and its random draws repeat. Backward
    raises if f writes to older tensors, or if the second run would not give the same values:
    because a tensor, a Python value or host data that f uses has changed. Batch norm's running
    statistics are updated by the first run alone.
    """
    if not mode.enabled:
        return f(*args, **kwargs)
    held_args, held_kwargs = map_leaves(_without_history, (args, kwargs))
    segment = _Segment(partial(f, *held_args, **held_kwargs))
    with segment.first.watching(segment.defer):
        return f(*args, **kwargs)


class _Tallies(threading.local):
    writing = False
    kept_before = 0  # in a second run, the serial below which a storage has had its update


_tallies = _Tallies()


def update_tally(target: Record, write: Callable[[], object]) -> None:
    """Call `write`, unless a checkpoint is running again what has already called it.

    It updates `target` in place, and the result of the op that it belongs to does not read that.
    """
    if target._storage._serial >= _tallies.kept_before:
        _tallies.writing = True
        try:
            write()
        finally:
            _tallies.writing = False


def _without_history(value: Any) -> Any:
    """The second run supplies only values. Holding the argument itself could close a cycle."""
    if not isinstance(value, Record):
        return value
    held = alias(value)
    held._requires_grad = value._requires_grad
    return held


class _Run:
    """Numbers the contents of each storage that one run of the function touches.

    A number stands for an op and the numbers of its inputs. A second run shares the first one's
    table, so what it saves is the same wherever the numbers are.
    """

    def __init__(self, first: _Run | None = None) -> None:
        self.first, self.first_own_serial = first, next(storage_serials)
        self.numbers: dict[Hashable, int] = first.numbers if first else {}
        self.contents: dict[int, _Contents] = {}  # by serial, which keeps no storage alive
        self.saved: list[Hashable] = []
        self.older: dict[Storage, int] = {}  # with the version that was read
        self.older_written: set[Storage] = set()
        self.streams: dict[Storage, _Stream] = {}
        self._paused = False
        for storage, stream in first.streams.items() if first else ():
            self.contents[storage._serial] = _Contents(stream.number, storage._version)

    @contextmanager
    def watching(self, defer: Callable[[Record], Fetch]) -> Iterator[None]:
        with deferring(defer), observing(self._observe), watching_uploads(self._note_upload):
            yield

    def note_saved(self, tensor: Record) -> None:
        self.saved.append(self._read(tensor))

    def _note_upload(self, target: Record, data: Bytes) -> None:
        self._note(target._storage, ("upload", zlib.crc32(data.data)))

    def _observe(
        self,
        primitive: Primitive,
        inputs: Sequence[Record],
        outputs: Sequence[Record],
        scalars: Sequence[Scalar],
    ) -> None:
        if self._paused:
            return
        if _tallies.writing and outputs[0]._storage._serial < self.first_own_serial:
            return
        if isinstance(primitive, Drawing) and inputs[0]._storage not in self.streams:
            state, self._paused = inputs[0], True
            try:
                number = self._number_of(state._storage)
                self.streams[state._storage] = _Stream(state, copy(state), number)
            finally:
                self._paused = False
        what = primitive.program.steps if isinstance(primitive, Map) else primitive
        step = self._numbered((what, repr(scalars), *map(self._read, inputs)))
        for place, output in enumerate(outputs):
            storage = output._storage
            if storage._serial < self.first_own_serial:
                self.older_written.add(storage)
            whole = prod(output.shape) * output.dtype.size_in_bytes == storage.nbytes
            before = None if whole and isinstance(primitive, Map) else self._number_of(storage)
            self._note(storage, (step, place, output._layout, output.dtype, before))

    def _read(self, tensor: Record) -> Hashable:
        return tensor._layout, tensor.dtype, self._number_of(tensor._storage)

    def _numbered(self, origin: Hashable) -> int:
        return self.numbers.setdefault(origin, len(self.numbers))

    def _note(self, storage: Storage, origin: Hashable) -> None:
        self.contents[storage._serial] = _Contents(self._numbered(origin), storage._version)

    def _number_of(self, storage: Storage) -> int:
        serial = storage._serial
        if serial in self.contents:
            return self.contents[serial].number
        if serial >= self.first_own_serial:
            return self._numbered("unwritten")
        self.older.setdefault(storage, storage._version)
        cached = self.first.contents.get(serial) if self.first else None
        if cached and cached.version == storage._version:  # the first run filled a cache
            return cached.number
        return self._numbered(("older", serial))


class _Contents(NamedTuple):
    number: int
    version: int


class _Stream(NamedTuple):
    """A generator's state, with a copy and the number of what it held before the first draw."""

    state: Record
    before: Record
    number: int


class _Segment:
    def __init__(self, rerun: Callable[[], object]) -> None:
        self.rerun, self.device = rerun, default_device()
        self.first = _Run()
        self.recomputed: dict[int, tuple[Storage, int]] = {}

    def defer(self, tensor: Record) -> Fetch:
        self.first.note_saved(tensor)
        return partial(self._fetch, len(self.first.saved) - 1)

    def _fetch(self, number: int) -> tuple[Storage, int]:
        if number not in self.recomputed:
            uninterrupted(self._recompute)  # or the generators could stay rewound
        return self.recomputed.pop(number)

    def _recompute(self) -> None:
        first, second = self.first, _Run(self.first)
        if first.older_written - first.streams.keys():
            raise AutogradError(
                "checkpoint: the function writes to a tensor from outside it, and running it "
                "again would repeat the write; write to a copy(), or outside the function"
            )
        for storage, version in first.older.items():
            if storage._version != version and storage not in first.streams:
                raise AutogradError(
                    "checkpoint: a tensor that the function read has since been written in "
                    "place, so running it again would give other values; write to a copy()"
                )
        kept: list[tuple[Storage, int]] = []

        def keep(tensor: Record) -> Fetch:
            second.note_saved(tensor)
            source = tensor._storage, tensor._storage._version
            kept.append(source)
            return lambda: source

        if tracing.tracer is not None:
            tracing.tracer.begin_recomputation()
        outer, _tallies.kept_before = _tallies.kept_before, second.first_own_serial
        try:
            with self._rewound(), self.device, set_grad_enabled(True), second.watching(keep):
                self.rerun()
        finally:
            _tallies.kept_before = outer
        if second.saved != first.saved:
            raise AutogradError(
                "checkpoint: the function did something else when backward ran it again, so the "
                "gradient would be wrong; pass what changes (a loop's layer) as an argument"
            )
        self.recomputed = dict(enumerate(kept))

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        """Put the generators back to where the first run found them, for a while."""
        streams = list(self.first.streams.values())
        present = [copy(stream.state) for stream in streams]
        try:
            for stream in streams:
                store("checkpoint", functions.copy, (stream.state,), stream.before)
            yield
        finally:
            for stream, latest in zip(streams, present):
                store("checkpoint", functions.copy, (stream.state,), latest)
