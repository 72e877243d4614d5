"""Figures, and the three forms that they are written in."""

import json
import platform
import re
import statistics
import subprocess
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import gputensor as gt
from gputensor.backends.cuda.driver import find_driver
from gputensor.io.atomic import write_text
from gputensor.markup.units import size_text, time_text

_PACKAGES = ("numpy", "torch", "transformers", "peft", "triton", "cupy-cuda12x", "cupy-cuda13x")


@dataclass(frozen=True)
class Mean:
    """A target for the geometric mean of `count` results, which may come from several processes."""

    name: str
    count: int
    limit: float


@dataclass(frozen=True)
class Result:
    """Less is better. The target is met when ours over the peer's is at most `limit`."""

    name: str
    ours: float
    peer: float | None  # None where it could not run, and `peer_name` says why
    peer_name: str = "PyTorch"
    limit: float | None = None
    unit: str = "s"
    note: str = ""
    part_of: Mean | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.peer is None else self.ours / self.peer

    @property
    def met(self) -> bool | None:
        return None if self.limit is None or self.ratio is None else self.ratio <= self.limit


# Builds some work, checks it, and gives its figures.
Case = Callable[[], Iterable[Result]]


@dataclass
class Report:
    machine: dict[str, Any] = field(default_factory=dict)
    results: dict[str, list[Result]] = field(default_factory=dict)
    checked_only: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    unfinished: list[str] = field(default_factory=list)

    def figures(self) -> dict[str, list[Result]]:
        return {suite: [*rows, *_means(rows)] for suite, rows in self.results.items()}

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        results = {
            suite: [asdict(each) | {"ratio": each.ratio, "met": each.met} for each in rows]
            for suite, rows in self.figures().items()
        }
        content = json.dumps(asdict(self) | {"results": results}, indent=2)
        write_text(folder / "results.json", content + "\n")
        write_text(folder / "results.md", self.table())

    def table(self) -> str:
        lines = [self._caption()]
        for suite, rows in self.figures().items():
            lines += ["", f"| {suite} | gputensor | Beside | Ratio | At most | |", "|---" * 6 + "|"]
            lines += map(table_row, rows)
        lines += ["", *(f"- Failed: {name}: {error}" for name, error in self.errors.items())]
        if self.unfinished:
            lines.append(f"- Not finished: {len(self.unfinished)}, from {self.unfinished[0]} on")
        lines += [f"- Checked, not timed: {name}" for name in self.checked_only]
        return "\n".join(lines) + "\n"

    def _caption(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.machine.items())

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        rows = [(suite, each) for suite, rows in self.figures().items() for each in rows]
        figure = Figure(figsize=(12, 2 + 0.22 * len(rows)), layout="constrained")
        axes = figure.subplots()
        colours = {True: "tab:green", False: "tab:red", None: "tab:gray"}
        for place, (_, each) in enumerate(rows):
            axes.barh(place, (each.ratio or 1) - 1, left=1, color=colours[each.met])
            if each.limit:
                axes.plot(each.limit, place, "k|", markersize=12)
        labels = [f"{suite}: {each.name} / {each.peer_name}" for suite, each in rows]
        axes.set_yticks(range(len(rows)), labels, fontsize=8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="gputensor / peer: less is better; | is the target", ylim=(len(rows), -1))
        figure.suptitle(self._caption(), fontsize=8, wrap=True)
        figure.savefig(path)


def _means(rows: list[Result]) -> Iterator[Result]:
    """A mean that lacks some of its parts gets no verdict."""
    for mean in filter(None, dict.fromkeys(row.part_of for row in rows)):
        parts = [row for row in rows if row.part_of == mean]
        ours, peer = map(statistics.geometric_mean, zip(*((r.ours, r.peer) for r in parts)))
        limit = mean.limit if len(parts) == mean.count else None
        note = f"{len(parts)} of {mean.count} cases"
        yield Result(mean.name, ours, peer, parts[0].peer_name, limit, note=note)


def table_row(result: Result) -> str:
    def shown(value: float) -> str:
        if result.unit == "s":
            return time_text(value) if value > 1e-4 else f"{value * 1e6:.2f} µs"
        return size_text(int(value)) if result.unit == "B" else f"{value:.4g} {result.unit}"

    verdict = {True: "met", False: "MISSED", None: ""}[result.met]
    cells = [
        result.name,
        shown(result.ours),
        result.peer_name if result.peer is None else f"{shown(result.peer)}, {result.peer_name}",
        "" if result.ratio is None else f"{result.ratio:.2f}",
        f"{result.limit:.3g}" if result.limit else "",
        "; ".join(filter(None, [verdict, result.note])),
    ]
    return f"| {' | '.join(cells)} |"


def describe_machine(device: str) -> dict[str, Any]:
    import torch

    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {
        "gpu": find_driver().describe(gt.default_device().index or 0).name
        if device == "cuda"
        else "none",
        "cpu": model[1] if model else platform.machine(),
        "threads": torch.get_num_threads(),
        "commit": _commit(),
        "python": platform.python_version(),
        **{name: package.version for name, package in found.items() if package},
    }


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        here, quiet = Path(__file__).parent, subprocess.DEVNULL
        return subprocess.check_output(command, cwd=here, stderr=quiet, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
