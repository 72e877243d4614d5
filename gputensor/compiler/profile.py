"""`gt.profile`: where a block's time goes, by op."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from gputensor.compiler.passes.simplify import is_collective
from gputensor.compiler.tracer import Recorder, name_of_call
from gputensor.core.backend import Backend, Call, Reading
from gputensor.core.concurrency import new_lock
from gputensor.core.device import Device, DeviceLike, usable_device
from gputensor.core.dtypes import AnyDType, Kind, Scalar, f32
from gputensor.core.errors import DeviceError, OutOfMemoryError, TraceError
from gputensor.core.grad_mode import no_grad
from gputensor.core.primitives import Matmul, Primitive
from gputensor.core.tensor import Storage, TensorImpl
from gputensor.core.tracing import tracing
from gputensor.markup.elements import card, heading, table
from gputensor.markup.units import size_text, time_text
from gputensor.ops.generator import Generator
from gputensor.ops.matmul import matmul_for
from gputensor.tensors.sampling import rand

# Both lie far outside the caches.
_COPIED_BYTES = {"cuda": 2**28, "cpu": 2**26}
_MATRIX_SIDE = {"cuda": 4096, "cpu": 1024}


def least_seconds(device: Device, dtype: AnyDType, bytes_moved: int, flops: int) -> float:
    """How long that work would take at the device's best."""
    computing = 0.0
    if flops and dtype.kind is Kind.FLOAT:
        computing = flops / _flops_per_second(device, dtype, matmul_for(dtype))
    return max(bytes_moved / _bytes_per_second(device), computing)


@cache
def _bytes_per_second(device: Device) -> float:
    nbytes = _COPIED_BYTES[device.type]
    source = rand(nbytes // f32.size_in_bytes, device=device, generator=Generator(0))
    target = source.copy()
    return 2 * nbytes / _best_seconds(device, lambda: target.copy_(source))


@cache
def _flops_per_second(device: Device, dtype: AnyDType, _precision: Matmul) -> float:
    side = _MATRIX_SIDE[device.type]
    matrix = rand((side, side), device=device, generator=Generator(0)).cast_float(dtype)
    return 2 * side**3 / _best_seconds(device, lambda: matrix @ matrix)


@no_grad()
def _best_seconds(device: Device, work: Callable[[], object]) -> float:
    readings = [device._backend.timed(work) for _ in range(6)]
    return min(reading() for reading in readings if reading)


_MOST_UNREAD = 4096  # a reading holds two of the GPU's events


@dataclass(frozen=True)
class Work:
    """What one call does. `dtype` is its first tensor's."""

    name: str
    dtype: AnyDType
    bytes_moved: int
    flops: int


class Stopwatch:
    routine = None  # so it is no ArrayBackend, whose `run` a specialized op would skip

    def __init__(self, backend: Backend[Storage, TensorImpl]) -> None:
        self.backend = backend
        self._work_of = cache(self._describe)
        self._lock = new_lock()
        self._unread: deque[tuple[Work, Reading | None]] = deque()
        self._totals: dict[Work, tuple[int, float | None]] = {}

    def run(
        self,
        primitive: Primitive,
        inputs: Sequence[TensorImpl],
        outputs: Sequence[TensorImpl],
        scalars: Sequence[Scalar],
    ) -> None:
        recorder = Recorder()
        recorder.record(primitive, inputs, outputs, scalars)
        work = self._work_of(recorder.calls[0])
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
        launches = () if is_collective(call) else self.backend.prepare([call]).summaries()[0]
        moved, flops = sum(n.bytes_moved for n in launches), sum(n.flops for n in launches)
        return Work(name_of_call(call), (*call.inputs, *call.outputs)[0].dtype, moved, flops)

    def _read(self, leaving: int) -> None:
        with self._lock:
            while len(self._unread) > leaving:
                work, reading = self._unread.popleft()
                calls, seconds = self._totals.get(work, (0, None))
                self._totals[work] = calls + 1, reading and reading() + (seconds or 0.0)


_HEADER = ("op", "calls", "time", "of all", "moved", "GFLOP", "of roofline")


@dataclass(frozen=True, kw_only=True)
class ProfileRow:
    """All calls of one op. `bytes_moved` and `flops` are counts.

    `roofline_share` is the time that the device's memory or arithmetic would need at its best,
    over `seconds`. Both are None on `emulated` and in a dry run, which cannot tell a GPU's time.
    The share is None too while the device has no room to measure its best.
    """

    op: str
    calls: int
    seconds: float | None
    bytes_moved: int
    flops: int
    roofline_share: float | None


class Profile:
    """What `gt.profile` found. After its block, print it or show it in a notebook."""

    def __init__(self, device: Device, stopwatch: Stopwatch) -> None:
        self._device, self._stopwatch = device, stopwatch

    @property
    def rows(self) -> list[ProfileRow]:
        """A row for each op, the slowest first. A device's first look measures its roofline."""
        if isinstance(self._device._started, Stopwatch):
            raise DeviceError("profile: read the results after the `with` block")
        by_op: dict[str, list[tuple[Work, int, float | None]]] = {}
        for work, (calls, seconds) in self._stopwatch.totals().items():
            by_op.setdefault(work.name, []).append((work, calls, seconds))
        peak = self._device._memory.peak
        try:
            rows = [self._row(op, parts) for op, parts in by_op.items()]
        finally:
            self._device._memory.peak = peak  # the roofline's buffers are not the user's
        return sorted(rows, key=lambda row: (row.seconds or 0, row.bytes_moved), reverse=True)

    def _row(self, op: str, parts: list[tuple[Work, int, float | None]]) -> ProfileRow:
        seconds = sum(spent or 0 for _, _, spent in parts) or None
        least = (
            calls * least_seconds(self._device, work.dtype, work.bytes_moved, work.flops)
            for work, calls, _ in parts
        )
        try:
            share = seconds and sum(least) / seconds
        except OutOfMemoryError:
            share = None
        return ProfileRow(
            op=op,
            calls=sum(calls for _, calls, _ in parts),
            seconds=seconds,
            bytes_moved=sum(calls * work.bytes_moved for work, calls, _ in parts),
            flops=sum(calls * work.flops for work, calls, _ in parts),
            roofline_share=share,
        )

    def _shown(self) -> tuple[str, list[list[str]]]:
        rows = self.rows
        total = sum(row.seconds or 0 for row in rows)
        cells = [
            [
                row.op,
                f"{row.calls:,}",
                time_text(row.seconds) if row.seconds else "-",
                f"{row.seconds / total:.1%}" if row.seconds else "-",
                size_text(row.bytes_moved),
                f"{row.flops / 1e9:.3g}" if row.flops else "-",
                f"{row.roofline_share:.0%}" if row.roofline_share else "-",
            ]
            for row in rows
        ]
        calls = f"{sum(row.calls for row in rows):,} ops on {self._device}"
        return f"{calls} in {time_text(total)}" if total else f"{calls}, not timed", cells

    def __repr__(self) -> str:
        summary, cells = self._shown()
        first, *others = (max(map(len, column)) for column in zip(_HEADER, *cells))
        lines = (
            "  ".join([op.ljust(first), *map(str.rjust, figures, others)])
            for op, *figures in (_HEADER, *cells)
        )
        return "\n".join([summary, *lines])

    def _repr_html_(self) -> str:
        summary, cells = self._shown()
        return card(heading("Profile", summary), table(_HEADER, cells))


@contextmanager
def profile(device: DeviceLike | None = None) -> Iterator[Profile]:
    """Time each op that the block runs on one device, by default the default one.

    A compiled function keeps its fused kernels, and launches them one by one. On a GPU the times
    are the GPU's own, and for a small op they include the wait for its launch.
    """
    if tracing.tracer is not None:
        raise TraceError("profile: put the `with` block around the compiled function, not in it")
    chosen = usable_device(device)
    backend = chosen._backend
    if isinstance(backend, Stopwatch):
        raise DeviceError(f"profile: {chosen} is being profiled already")
    stopwatch: Any = Stopwatch(backend)
    try:
        chosen._started = stopwatch
        yield Profile(chosen, stopwatch)
    finally:
        chosen._started = backend
