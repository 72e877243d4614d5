"""What a compiled function will do, for a person to read."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from gputensor.compiler.executable import Executable
from gputensor.compiler.replay import Replay
from gputensor.compiler.tracer import name_of_call
from gputensor.markup.elements import card, code, folded, heading, table
from gputensor.markup.units import estimate_text, size_text, time_text


class _Part(NamedTuple):
    title: str
    rows: tuple[tuple[str, str, str, str], ...]  # each call's op, result, bytes moved and time


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """The plan of one call. Printing it shows each launch, what was fused, and the Triton source.

    `launches`, `bytes_moved` and `flops` are counts. `peak_bytes` is the function's temporary
    memory, with its arguments, its results and the older tensors that it uses. `source` has the
    generated kernels, and is empty on the CPU. `estimated_seconds` is a model's estimate of a GPU's
    time, not a measurement, and is None on the CPU. `why_python` is None if calls replay without
    running the function's Python, and else says why they cannot.
    """

    launches: int
    bytes_moved: int
    flops: int
    peak_bytes: int
    estimated_seconds: float | None
    why_python: str | None
    source: str = field(repr=False)
    _seconds_by_kernel: dict[str, float] = field(repr=False)
    _parts: tuple[_Part, ...] = field(repr=False)

    @property
    def _totals(self) -> str:
        return (
            f"{self.launches} launches, {size_text(self.bytes_moved)} moved, "
            f"{self.flops:,} FLOP, {size_text(self.peak_bytes)} at the peak"
        )

    @property
    def _python(self) -> str:
        if self.why_python is None:
            return "It replays without running its Python."
        return f"It runs its Python in every call, because {self.why_python}."

    @property
    def _estimate(self) -> str:
        return estimate_text(self._seconds_by_kernel) if self.estimated_seconds else ""

    @property
    def _table(self) -> str:
        def line(op: str, out: str, moved: str, time: str) -> str:
            return f"{moved:>10}  {op} -> {out}" + (f"  (about {time})" if time else "")

        return "\n\n".join(
            "\n".join([f"{title}:", *(line(*row) for row in rows)]) for title, rows in self._parts
        )

    def __str__(self) -> str:
        parts = f"{self._totals}\n{self._python}", self._estimate, self._table, self.source
        return "\n\n".join(filter(None, parts))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        header = ("op", "result", "moved", *["estimated time"] * bool(self._estimate))
        parts = [
            folded(
                title,
                table(header, [row[: len(header)] for row in rows], 2),
                opened=len(rows) <= 30,
            )
            for title, rows in self._parts
        ]
        estimate = [code(self._estimate)] if self._estimate else []
        source = [folded("Triton source", code(self.source))] if self.source else []
        return card(heading("Plan", self._totals), code(self._python), *estimate, *parts, *source)


def explained(replay: Replay, why_python: str | None) -> Explanation:
    parts = {"forward": replay.forward, "backward": replay.backward and replay.backward.complete}
    present = {title: part for title, part in parts.items() if part}
    launches = [
        launch for part in present.values() for call in part.prepared.summaries() for launch in call
    ]
    held = {b for part in present.values() for b in (*part.older, *part.given, *part.made)}
    arena_bytes = max(part.arena_bytes for part in present.values())
    seconds: defaultdict[str, float] = defaultdict(float)
    for launch in launches:
        seconds[launch.name] += launch.seconds
    return Explanation(
        estimated_seconds=sum(seconds.values()) or None,
        why_python=why_python,
        _seconds_by_kernel=seconds,
        launches=len(launches),
        bytes_moved=sum(launch.bytes_moved for launch in launches),
        flops=sum(launch.flops for launch in launches),
        peak_bytes=arena_bytes + sum(replay.forward.sizes[buffer] for buffer in held),
        source="\n".join(dict.fromkeys(launch.source for launch in launches if launch.source)),
        _parts=tuple(
            _described(title if replay.backward else replay.name, part)
            for title, part in present.items()
        ),
    )


def _described(name: str, part: Executable) -> _Part:
    how = "replayed as a whole" if part.replays else "launched one by one"
    rows = []
    for call, launches in zip(part.calls, part.prepared.summaries()):
        _, dtype, layout = call.outputs[0]
        moved = size_text(sum(launch.bytes_moved for launch in launches))
        kernels = f", in {len(launches)} launches" if len(launches) > 1 else ""
        seconds = sum(launch.seconds for launch in launches)
        time = time_text(seconds) if seconds else ""
        rows.append((name_of_call(call), f"{dtype} {layout.shape}{kernels}", moved, time))
    arena = size_text(part.arena_bytes)
    return _Part(f"{name} on {part.device}, {how}, in an arena of {arena}", tuple(rows))
