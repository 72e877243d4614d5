"""Trading compute for memory: a function's activations are recomputed during backward."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple, ParamSpec, TypeVar

from gputensor.autograd.trees import map_leaves
from gputensor.core.batched import Level, mapping, samples_of, storage_over
from gputensor.core.concurrency import setting, uninterrupted
from gputensor.core.device import default_device
from gputensor.core.dispatch import observing, watching_uploads
from gputensor.core.dtypes import Bytes, Scalar
from gputensor.core.errors import AutogradError
from gputensor.core.grad_mode import autocast_dtype, mode, set_grad_enabled
from gputensor.core.graph import Fetch, deferring
from gputensor.core.primitives import Pointwise, Primitive
from gputensor.core.program import LoweredExpr
from gputensor.core.tensor import Storage, TensorImpl, alias, storage_serials
from gputensor.core.tracing import tracing
from gputensor.ops.autocast import autocast_like
from gputensor.ops.batching.interceptor import batching
from gputensor.ops.generator import taken, taped_by, taping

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


class _Surroundings(threading.local):
    blocks: tuple[Callable[[], AbstractContextManager[None]], ...] = ()


_surroundings = _Surroundings()


@contextmanager
def also_when_recomputed(block: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """`with block()`, which the second run of any checkpoint inside it is given again."""
    with block(), setting(_surroundings, blocks=(*_surroundings.blocks, block)):
        yield


class _Updates(threading.local):
    writing = False
    kept_before = 0  # in a second run, the serial below which a storage has had its update


_updates = _Updates()


def update_once(target: TensorImpl, write: Callable[[], object]) -> None:
    """Call `write`, unless a checkpoint is running again what has already called it.

    It updates `target` in place, and the result of the op that it belongs to does not read that.
    """
    if target._storage._serial >= _updates.kept_before:
        _updates.writing = True
        try:
            write()
        finally:
            _updates.writing = False


def _without_history(value: Any) -> Any:
    """The second run supplies only values. Holding the argument itself could close a cycle."""
    if not isinstance(value, TensorImpl):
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
        self.draws: list[TensorImpl] = []
        self._outer_tape, self._paused = taping.tape, False

    @contextmanager
    def watching(self, defer: Callable[[TensorImpl], Fetch]) -> Iterator[None]:
        with (
            deferring(defer),
            observing(self._observe),
            watching_uploads(self._note_upload),
            taped_by(self),
        ):
            yield

    def take(self, draw: Callable[[], TensorImpl]) -> TensorImpl:
        if self.first is None:
            value = self._unwatched(partial(taken, draw))
        elif len(self.draws) < len(self.first.draws):
            value = self.first.draws[len(self.draws)]
        else:
            raise _did_something_else()
        self._note(value._storage, ("draw", len(self.draws)))
        self.draws.append(value)
        return value

    def seed(self, write: Callable[[], None]) -> None:
        if self.first is None:
            self._unwatched(write)

    def _unwatched(self, work: Callable[[], T]) -> T:
        """As if outside this checkpoint."""
        try:
            self._paused = True
            with taped_by(self._outer_tape):
                return work()
        finally:
            self._paused = False

    def note_saved(self, tensor: TensorImpl) -> None:
        self.saved.append(self._read(tensor))

    def _note_upload(self, target: TensorImpl, data: Bytes) -> None:
        self._note(target._storage, ("upload", zlib.crc32(data.data)))

    def _observe(
        self,
        primitive: Primitive,
        inputs: Sequence[TensorImpl],
        outputs: Sequence[TensorImpl],
        scalars: Sequence[Scalar],
    ) -> None:
        if self._paused:
            return
        if _updates.writing and outputs[0]._storage._serial < self.first_own_serial:
            return
        what = _steps_of(primitive.program) if isinstance(primitive, Pointwise) else primitive
        step = self._numbered((what, repr(scalars), *map(self._read, inputs)))
        for place, output in enumerate(outputs):
            storage = output._storage
            if storage._serial < self.first_own_serial:
                self.older_written.add(storage)
            whole = prod(output.shape) * output.dtype.size_in_bytes == storage.nbytes
            before = (
                None if whole and isinstance(primitive, Pointwise) else self._number_of(storage)
            )
            self._note(storage, (step, place, output._layout, output.dtype, before))

    def _read(self, tensor: TensorImpl) -> Hashable:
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


@lru_cache(maxsize=4096)
def _steps_of(program: LoweredExpr) -> str:
    """Hashing the steps themselves is slow."""
    return repr(program.steps)


class _Contents(NamedTuple):
    number: int
    version: int


class _Segment:
    def __init__(self, rerun: Callable[[], object]) -> None:
        self.rerun, self.device = rerun, default_device()
        self.first, self.casting = _Run(), autocast_like(autocast_dtype())
        self.recomputed: dict[int, tuple[Storage, int]] = {}
        self.blocks, self.levels = _surroundings.blocks, mapping.active

    def defer(self, tensor: TensorImpl) -> Fetch:
        self.first.note_saved(tensor)
        return partial(self._fetch, len(self.first.saved) - 1, samples_of(tensor._storage).strides)

    def _fetch(self, number: int, strides: Mapping[Level, int]) -> tuple[Storage, int]:
        """A vmap in the second run is another level, and the graph knows the first one's."""
        if number not in self.recomputed:
            uninterrupted(self._recompute)  # or this thread's modes could stay switched
        storage, version = self.recomputed.pop(number)
        return storage_over(samples_of(storage)._replace(strides=strides)), version

    def _rerun_as_before(self) -> None:
        with ExitStack() as stack:
            if self.levels:
                stack.enter_context(batching(self.levels))
            stack.enter_context(setting(mapping, active=self.levels, forbids_draws=None))
            stack.enter_context(setting(_surroundings, blocks=()))
            for block in self.blocks:
                stack.enter_context(also_when_recomputed(block))
            self.rerun()

    def _recompute(self) -> None:
        first, second = self.first, _Run(self.first)
        if first.older_written:
            raise AutogradError(
                "checkpoint: the function writes to a tensor from outside it, and running it "
                "again would repeat the write; write to a copy(), or outside the function"
            )
        for storage, version in first.older.items():
            if storage._version != version:
                raise AutogradError(
                    "checkpoint: a tensor that the function read has since been written in "
                    "place, so running it again would give other values; write to a copy()"
                )
        kept: list[tuple[Storage, int]] = []

        def keep(tensor: TensorImpl) -> Fetch:
            second.note_saved(tensor)
            source = tensor._storage, tensor._storage._version
            kept.append(source)
            return lambda: source

        if tracing.tracer is not None:
            tracing.tracer.begin_recomputation()
        outer, _updates.kept_before = _updates.kept_before, second.first_own_serial
        try:
            with self.device, self.casting, set_grad_enabled(True), second.watching(keep):
                self._rerun_as_before()
        finally:
            _updates.kept_before = outer
        if second.saved != first.saved:
            raise _did_something_else()
        self.recomputed = dict(enumerate(kept))


def _did_something_else() -> AutogradError:
    return AutogradError(
        "checkpoint: the function did something else when backward ran it again, so the "
        "gradient would be wrong; pass what changes (a loop's layer) as an argument"
    )
