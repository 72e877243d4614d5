"""What a run of jobs leaves behind: summary.md, summary.json, and results.zip with everything.

A rented machine may give back only a few small files, and may kill the run at any time. So the
jobs write elsewhere, and these three are replaced whole whenever there is news.
"""

import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks.jobs import PASSED, WAITING, Job

_LARGEST_FILE = 2 << 20
_LOG_LINES = 20


class Summary:
    """Jobs write to `work`/NAME. What `out` has from an earlier run of other jobs is kept."""

    def __init__(self, out: Path, work: Path, jobs: Sequence[Job], title: str) -> None:
        self._out, self._work, self._jobs, self._title = out, work, jobs, title
        self._earlier: dict[str, Any] = {}
        self._saved: object = None
        if (out / "summary.json").exists() and (out / "results.zip").exists():
            self._keep_earlier()

    def save(self) -> None:
        changes = []
        for path in sorted(self._work.glob("*/*")):
            with suppress(FileNotFoundError):
                if path.is_file() and path.suffix != ".tmp":
                    changes.append((path, path.stat().st_mtime_ns))
        state = changes, [job.outcome for job in self._jobs]
        if state == self._saved:
            return
        self._saved = state
        with (
            self._replacing("results.zip") as draft,
            zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for path, _ in changes:
                with suppress(FileNotFoundError):  # its job has just deleted it
                    archive.writestr(str(path.relative_to(self._work)), _ends_of(path))
        with self._replacing("summary.json") as draft:
            draft.write_text(json.dumps(self._outcomes(), indent=2) + "\n")
        with self._replacing("summary.md") as draft:
            parts = [self.overview(), *map(self.section, self._outcomes())]
            draft.write_text("\n".join(filter(None, parts)), "utf-8")

    def overview(self) -> str:
        outcomes = self._outcomes()
        lines = [f"# {self._title}", "", "| Stage | Outcome | Seconds |", "|---|---|---|"]
        lines += [f"| {k} | {v['outcome']} | {v['seconds']} |" for k, v in outcomes.items()]
        if any("hung" in self.section(name).split() for name in outcomes):
            lines += ["", "Something hung. A hung kernel inflates the times taken while it runs."]
        return "\n".join(lines) + "\n"

    def section(self, name: str, most_lines: int = 150) -> str:
        """A job's results.md, and the end of its log if that may say more."""
        outcome, folder = self._outcomes()[name]["outcome"], self._work / name
        if outcome == WAITING:
            return ""
        lines = _lines(folder / "results.md")
        if len(lines) > most_lines:
            lines[most_lines:] = [f"... and more, in {name}/results.md of results.zip"]
        if outcome != PASSED or not lines:
            lines += [
                "",
                "```",
                *(x[:200] for x in _lines(folder / "log.txt")[-_LOG_LINES:]),
                "```",
            ]
        return f"## {name}: {outcome}\n\n" + "\n".join(lines).strip() + "\n"

    def _outcomes(self) -> dict[str, Any]:
        now = {j.name: {"outcome": j.outcome, "seconds": round(j.seconds)} for j in self._jobs}
        return self._earlier | now

    def _keep_earlier(self) -> None:
        again = {job.name for job in self._jobs}
        earlier = json.loads((self._out / "summary.json").read_text())
        self._earlier = {name: each for name, each in earlier.items() if name not in again}
        with zipfile.ZipFile(self._out / "results.zip") as archive:
            kept = [path for path in archive.namelist() if path.split("/")[0] in self._earlier]
            archive.extractall(self._work, kept)

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        # gputensor has this too, but the summary must come even where gputensor fails to import.
        yield self._out / "draft.tmp"
        (self._out / "draft.tmp").replace(self._out / name)


def _lines(path: Path) -> list[str]:
    return _ends_of(path).decode("utf-8", "replace").strip().splitlines() if path.exists() else []


def _ends_of(path: Path) -> bytes:
    """A job that prints without end must not make the archive too large to come back."""
    with path.open("rb") as file:
        if (size := path.stat().st_size) <= _LARGEST_FILE:
            return file.read()
        start = file.read(_LARGEST_FILE // 2)
        file.seek(size - len(start))
        return start + b"\n[the middle is left out]\n" + file.read(len(start))
