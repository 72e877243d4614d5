"""Stands in for a device's backend while it is profiled, and times each primitive."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from gputensor.compiler.segments import prepared
from gputensor.compiler.tracer import name_of_call
from gputensor.core.backend import Backend, Reading
from gputensor.core.calls import Call, Ref
from gputensor.core.dtypes import AnyDType, Scalar
from gputensor.core.locks import new_lock
from gputensor.core.primitives import Primitive
from gputensor.core.record import Record

_MOST_UNREAD = 4096  # a reading holds two of the GPU's events


@dataclass(frozen=True)
class Work:
    """What one call does. `dtype` is its first tensor's."""

    name: str
    dtype: AnyDType
    bytes_moved: int
    flops: int


class Stopwatch:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._work_of = cache(self._describe)
        self._lock = new_lock()
        self._unread: deque[tuple[Work, Reading | None]] = deque()
        self._totals: dict[Work, tuple[int, float | None]] = {}

    def run(
        self,
        primitive: Primitive,
        inputs: Sequence[Record],
        outputs: Sequence[Record],
        scalars: Sequence[Scalar],
    ) -> None:
        work = self._work_of(_as_call(primitive, inputs, outputs, scalars))
        reading = self.backend.timed(partial(self.backend.run, primitive, inputs, outputs, scalars))
        self._unread.append((work, reading))
        self._read(leaving=_MOST_UNREAD)

    def totals(self) -> dict[Work, tuple[int, float | None]]:
        """How often each ran, and for how many seconds in all."""
        self._read(leaving=0)
        return dict(self._totals)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def _describe(self, call: Call) -> Work:
        """This also compiles the kernels, before the clock starts."""
        (launches,) = prepared(self.backend, [call]).summaries()
        moved, flops = sum(n.bytes_moved for n in launches), sum(n.flops for n in launches)
        return Work(name_of_call(call), (*call.inputs, *call.outputs)[0].dtype, moved, flops)

    def _read(self, leaving: int) -> None:
        with self._lock:
            while len(self._unread) > leaving:
                work, reading = self._unread.popleft()
                calls, seconds = self._totals.get(work, (0, None))
                self._totals[work] = calls + 1, reading and reading() + (seconds or 0.0)


def _as_call(
    primitive: Primitive,
    inputs: Sequence[Record],
    outputs: Sequence[Record],
    scalars: Sequence[Scalar],
) -> Call:
    buffers: dict[int, int] = {}

    def ref(tensor: Record) -> Ref:
        buffer = buffers.setdefault(tensor._storage._serial, len(buffers))
        return Ref(buffer, tensor._dtype, tensor._layout)

    return Call(primitive, tuple(map(ref, inputs)), tuple(map(ref, outputs)), tuple(scalars))
