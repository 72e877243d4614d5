"""`gt.profile`: where a block's time goes, by op."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from gputensor.compiler.roofline import least_seconds
from gputensor.compiler.stopwatch import Stopwatch, Work
from gputensor.core.device import Device, DeviceLike, usable_device
from gputensor.core.errors import DeviceError, OutOfMemoryError, TraceError
from gputensor.core.tracing import tracing
from gputensor.markup.elements import card, heading, table
from gputensor.markup.units import size_text, time_text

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
        peak = self._device._ledger.peak
        try:
            rows = [self._row(op, parts) for op, parts in by_op.items()]
        finally:
            self._device._ledger.peak = peak  # the roofline's buffers are not the user's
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
