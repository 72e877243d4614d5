"""Trading compute for memory: a function's activations are recomputed during backward."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ParamSpec, TypeVar

from gputensor.autograd.functional import map_leaves
from gputensor.core.backend import Bytes
from gputensor.core.device import default_device
from gputensor.core.dispatch import observing
from gputensor.core.dtypes import Scalar
from gputensor.core.errors import AutogradError
from gputensor.core.grad_mode import mode, set_grad_enabled
from gputensor.core.graph import Fetch, saving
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
    raises if the second run would differ: if f writes to older tensors, or a tensor, a Python
    number or host data that it uses has changed.
    """
    if not mode.enabled:
        return f(*args, **kwargs)
    held_args, held_kwargs = map_leaves(_without_history, (args, kwargs))
    segment = _Segment(partial(f, *held_args, **held_kwargs))
    with segment.first.watching(segment.defer):
        return f(*args, **kwargs)


def _without_history(value: Any) -> Any:
    """The second run supplies only values. Holding the argument itself could close a cycle."""
    if not isinstance(value, Record):
        return value
    held = alias(value)
    held._requires_grad = value._requires_grad
    return held


class _Run:
    """What one run of the function did, in enough detail to tell whether another did the same."""

    def __init__(self, first_own_serial: int) -> None:
        self.first_own_serial = first_own_serial
        self.steps: list[object] = []
        self.saved: list[object] = []
        self.older: dict[Storage, int] = {}
        self.random_states: dict[Storage, tuple[Record, Record]] = {}
        self._paused = False

    @contextmanager
    def watching(self, defer: Callable[[Record], Fetch]) -> Iterator[None]:
        outer, saving.defer = saving.defer, defer
        try:
            with observing(self._observe), watching_uploads(self._note_upload):
                yield
        finally:
            saving.defer = outer

    def note_saved(self, tensor: Record) -> None:
        storage = tensor._storage
        self.saved.append((tensor._layout, tensor.dtype, self._identity(storage)))

    def _note_upload(self, data: Bytes) -> None:
        self.steps.append(zlib.crc32(data.data))

    def _observe(
        self,
        primitive: Primitive,
        inputs: Sequence[Record],
        outputs: Sequence[Record],
        scalars: Sequence[Scalar],
    ) -> None:
        if self._paused:
            return
        if isinstance(primitive, Drawing) and inputs[0]._storage not in self.random_states:
            self._paused = True
            try:
                self.random_states[inputs[0]._storage] = inputs[0], copy(inputs[0])
            finally:
                self._paused = False
        if any(x._storage in self.random_states for x in outputs):
            return
        read = [(x._layout, self._identity(x._storage)) for x in inputs]
        what = primitive.program.steps if isinstance(primitive, Map) else primitive
        self.steps.append((what, read, repr(scalars)))

    def _identity(self, storage: Storage) -> int | None:
        if storage._serial >= self.first_own_serial or storage in self.random_states:
            return None
        self.older.setdefault(storage, storage._version)
        return storage._serial


class _Segment:
    def __init__(self, rerun: Callable[[], object]) -> None:
        self.rerun, self.device = rerun, default_device()
        self.first = _Run(next(storage_serials))
        self.recomputed: dict[int, tuple[Storage, int]] = {}

    def defer(self, tensor: Record) -> Fetch:
        self.first.note_saved(tensor)
        return partial(self._fetch, len(self.first.saved) - 1)

    def _fetch(self, number: int) -> tuple[Storage, int]:
        if number not in self.recomputed:
            self._recompute()
        return self.recomputed.pop(number)

    def _recompute(self) -> None:
        first, second = self.first, _Run(self.first.first_own_serial)
        for storage, version in first.older.items():
            if storage._version != version and storage not in first.random_states:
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
        with self._rewound(), self.device, set_grad_enabled(True), second.watching(keep):
            self.rerun()
        # Steps may be left out, since the first run may have filled a cache.
        remaining = iter(first.steps)
        if second.saved != first.saved or not all(step in remaining for step in second.steps):
            raise AutogradError(
                "checkpoint: the function did something else when backward ran it again, so the "
                "gradient would be wrong; pass what changes (a loop's layer) as an argument"
            )
        self.recomputed = dict(enumerate(kept))

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        """Put the generators back to where the first run found them, for a while."""
        states = list(self.first.random_states.values())
        present = [copy(state) for state, _ in states]
        try:
            for state, before in states:
                store("checkpoint", functions.copy, (state,), before)
            yield
        finally:
            for (state, _), latest in zip(states, present):
                store("checkpoint", functions.copy, (state,), latest)
