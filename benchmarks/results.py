"""Figures, and the three forms that they are written in."""

import json
import platform
import re
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from gputensor.markup.units import size_text, time_text

_PACKAGES = ("numpy", "torch", "transformers", "triton", "cupy-cuda12x", "cupy-cuda13x")


@dataclass(frozen=True)
class Result:
    """Less is better. The target is met when ours over the peer's is at most `limit`."""

    name: str
    ours: float
    peer: float
    peer_name: str = "PyTorch"
    limit: float | None = None
    unit: str = "s"
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def met(self) -> bool | None:
        return None if self.limit is None else self.ratio <= self.limit


# Builds some work, checks it, and gives its figures.
Case = Callable[[], Iterable[Result]]


@dataclass
class Report:
    machine: dict[str, Any]
    results: dict[str, list[Result]] = field(default_factory=dict)
    checked_only: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        results = {
            suite: [asdict(each) | {"ratio": each.ratio, "met": each.met} for each in rows]
            for suite, rows in self.results.items()
        }
        content = json.dumps(asdict(self) | {"results": results}, indent=2)
        (folder / "results.json").write_text(content + "\n")
        (folder / "results.md").write_text(self.table(), "utf-8")
        self._plot(folder / "results.png")

    def table(self) -> str:
        lines = [self._caption()]
        for suite, rows in self.results.items():
            lines += ["", f"| {suite} | gputensor | Beside | Ratio | At most | |", "|---" * 6 + "|"]
            lines += map(table_row, rows)
        lines += ["", *(f"- Checked, not timed: {name}" for name in self.checked_only)]
        lines += [f"- Failed: {name}: {error}" for name, error in self.errors.items()]
        return "\n".join(lines) + "\n"

    def _caption(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.machine.items())

    def _plot(self, path: Path) -> None:
        rows = [(suite, each) for suite, rows in self.results.items() for each in rows]
        figure = Figure(figsize=(12, 2 + 0.22 * len(rows)), layout="constrained")
        axes = figure.subplots()
        colours = {True: "tab:green", False: "tab:red", None: "tab:gray"}
        for place, (_, each) in enumerate(rows):
            axes.barh(place, each.ratio - 1, left=1, color=colours[each.met])
            if each.limit:
                axes.plot(each.limit, place, "k|", markersize=12)
        labels = [f"{suite}: {each.name} / {each.peer_name}" for suite, each in rows]
        axes.set_yticks(range(len(rows)), labels, fontsize=8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="gputensor / peer: less is better; | is the target", ylim=(len(rows), -1))
        figure.suptitle(self._caption(), fontsize=8, wrap=True)
        figure.savefig(path)


def table_row(result: Result) -> str:
    def shown(value: float) -> str:
        if result.unit == "s":
            return time_text(value) if value > 1e-4 else f"{value * 1e6:.2f} µs"
        return size_text(int(value)) if result.unit == "B" else f"{value:.4g} {result.unit}"

    verdict = {True: "met", False: "MISSED", None: ""}[result.met]
    cells = [
        result.name,
        shown(result.ours),
        f"{shown(result.peer)}, {result.peer_name}",
        f"{result.ratio:.2f}",
        f"{result.limit:.3g}" if result.limit else "",
        "; ".join(filter(None, [verdict, result.note])),
    ]
    return f"| {' | '.join(cells)} |"


def describe_machine(device: str) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    return {
        "gpu": torch.cuda.get_device_name() if device == "cuda" else "none",
        "cpu": model[1] if model else platform.machine(),
        "threads": torch.get_num_threads(),
        "commit": _commit(),
        "python": platform.python_version(),
        **{name: installed[name] for name in _PACKAGES if name in installed},
    }


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
