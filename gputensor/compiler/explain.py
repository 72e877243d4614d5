"""What a compiled function will do, for a person to read."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gputensor.compiler.executable import Executable
from gputensor.compiler.replay import Replay
from gputensor.compiler.tracer import name_of_call
from gputensor.markup.elements import card, code, folded, heading, table
from gputensor.markup.units import size_text


class _Part(NamedTuple):
    title: str
    rows: tuple[tuple[str, str, str], ...]  # each call's op, result and bytes moved


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """The plan of one call. Printing it shows each launch, what was fused, and the Triton source.

    `launches`, `bytes_moved` and `flops` are counts. `peak_bytes` is the function's temporary
    memory, with its arguments, its results and the older tensors that it uses. `source` has the
    generated kernels, and is empty on the CPU.
    """

    launches: int
    bytes_moved: int
    flops: int
    peak_bytes: int
    source: str = field(repr=False)
    _parts: tuple[_Part, ...] = field(repr=False)

    @property
    def _totals(self) -> str:
        return (
            f"{self.launches} launches, {size_text(self.bytes_moved)} moved, "
            f"{self.flops:,} FLOP, {size_text(self.peak_bytes)} at the peak"
        )

    @property
    def _table(self) -> str:
        return "\n\n".join(
            "\n".join([f"{title}:", *(f"{moved:>10}  {op} -> {out}" for op, out, moved in rows)])
            for title, rows in self._parts
        )

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [self._totals, self._table, self.source]))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        parts = [
            folded(title, table(("op", "result", "moved"), rows, 2), opened=len(rows) <= 30)
            for title, rows in self._parts
        ]
        source = [folded("Triton source", code(self.source))] if self.source else []
        return card(heading("Plan", self._totals), *parts, *source)


def explained(replay: Replay) -> Explanation:
    parts = {"forward": replay.forward, "backward": replay.backward}
    present = {title: part for title, part in parts.items() if part}
    launches = [
        launch for part in present.values() for call in part.prepared.summaries() for launch in call
    ]
    held = {b for part in present.values() for b in (*part.older, *part.given, *part.made)}
    arena_bytes = max(part.arena_bytes for part in present.values())
    return Explanation(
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
        rows.append((name_of_call(call), f"{dtype} {layout.shape}{kernels}", moved))
    arena = size_text(part.arena_bytes)
    return _Part(f"{name} on {part.device}, {how}, in an arena of {arena}", tuple(rows))
