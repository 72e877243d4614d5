"""Prepares calls that have collectives among them: each stretch between two is a graph."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from gputensor.core.backend import Backend, BufferView, Call, LaunchSummary, PreparedCalls
from gputensor.core.ranks import Collective
from gputensor.core.tensor import Place, Storage, TensorImpl


def is_collective(call: Call) -> bool:
    return isinstance(call.primitive, Collective)


def prepared(
    backend: Backend[Storage, TensorImpl], calls: Sequence[Call]
) -> PreparedCalls[Storage]:
    return _Segments(backend, calls) if any(map(is_collective, calls)) else backend.prepare(calls)


class _Collectives:
    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls
        self.scratch_bytes: Sequence[int] = [0] * len(calls)

    def run(self, places: Sequence[Place], scratch: Sequence[Place]) -> None:
        self.capture(places, scratch)()

    def capture(self, places: Sequence[Place], scratch: Sequence[Place]) -> Callable[[], None]:
        launches = []
        for primitive, inputs, outputs, scalars in self._calls:
            assert isinstance(primitive, Collective)
            addresses = [_address(places, ref) for ref in inputs + outputs]
            launches.append(partial(primitive.launch, addresses, scalars))
        return partial(_in_turn, launches)

    def summaries(self) -> Sequence[Sequence[LaunchSummary]]:
        return [[] for _ in self._calls]


class _Segments:
    def __init__(self, backend: Backend[Storage, TensorImpl], calls: Sequence[Call]) -> None:
        self._parts: list[tuple[PreparedCalls[Storage], slice]] = []
        start = 0
        for collective, group in groupby(calls, is_collective):
            run = list(group)
            part = _Collectives(run) if collective else backend.prepare(run)
            self._parts.append((part, slice(start, start := start + len(run))))
        self.scratch_bytes: Sequence[int] = [
            nbytes for part, _ in self._parts for nbytes in part.scratch_bytes
        ]

    def run(self, places: Sequence[Place], scratch: Sequence[Place]) -> None:
        for part, own in self._parts:
            part.run(places, scratch[own])

    def capture(self, places: Sequence[Place], scratch: Sequence[Place]) -> Callable[[], None]:
        return partial(_in_turn, [part.capture(places, scratch[own]) for part, own in self._parts])

    def summaries(self) -> Sequence[Sequence[LaunchSummary]]:
        return [launches for part, _ in self._parts for launches in part.summaries()]


def _address(places: Sequence[Place], ref: BufferView) -> int:
    storage, start = places[ref.buffer]
    base = storage._bytes().ctypes.data if storage.device.type == "cpu" else storage._address
    return int(base + start + ref.layout.offset * ref.dtype.size_in_bytes)


def _in_turn(steps: Sequence[Callable[[], None]]) -> None:
    for step in steps:
        step()
