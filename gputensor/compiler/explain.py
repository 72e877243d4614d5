"""What a compiled function will do, for a person to read."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gputensor.compiler.executable import Executable
from gputensor.compiler.replay import Replay
from gputensor.compiler.tracer import name_of_call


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
    _table: str = field(repr=False)

    def __str__(self) -> str:
        totals = (
            f"{self.launches} launches, {_size(self.bytes_moved)} moved, "
            f"{self.flops:,} FLOP, {_size(self.peak_bytes)} at the peak"
        )
        return "\n\n".join(filter(None, [totals, self._table, self.source]))

    __repr__ = __str__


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
        _table="\n\n".join(
            "\n".join(_rows(title if replay.backward else replay.name, part))
            for title, part in present.items()
        ),
    )


def _rows(title: str, part: Executable) -> Sequence[str]:
    how = "replayed as a whole" if part.replays else "launched one by one"
    rows = [f"{title} on {part.device}, {how}, in an arena of {_size(part.arena_bytes)}:"]
    for call, launches in zip(part.calls, part.prepared.summaries()):
        _, dtype, layout = call.outputs[0]
        moved = _size(sum(launch.bytes_moved for launch in launches))
        kernels = f", in {len(launches)} launches" if len(launches) > 1 else ""
        rows.append(f"{moved:>10}  {name_of_call(call)} -> {dtype} {layout.shape}{kernels}")
    return rows


def _size(nbytes: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"
