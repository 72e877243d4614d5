"""The loss of every step, as JSON Lines."""

import json
import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Self

from gputensor.cli.errors import CommandError
from gputensor.cli.locks import lock


class LossLog:
    """Writes each line to the run's own history, if it has a folder, and then to `--log`.

    So the `--log` file is always a prefix of the history. That is how a resumed run knows it for
    its own, wherever it has been moved, and why a missing one can be written again in full.
    """

    def __init__(self, path: Path | None, history: Path | None) -> None:
        self._path, self._history_path = path, history
        self._past = history.read_bytes() if history and history.exists() else b""
        self._copy: BinaryIO | None = None
        self._history: BinaryIO | None = None
        self._open = ExitStack()

    def __enter__(self) -> Self:
        """Claim the `--log` file, without changing what it holds."""
        if self._path:
            with ExitStack() as stack:
                self._copy = stack.enter_context(self._path.open("ab"))
                if self._path.is_file():
                    lock(self._copy, self._path)
                    self._check_own(self._path)
                self._open = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def start_after(self, step: int) -> None:
        """Drop the lines of later steps, which a killed run wrote and this one will write again."""
        kept = b"".join(self._past.splitlines(keepends=True)[:step])
        if kept.count(b"\n") != step:
            raise CommandError(f"{self._history_path} is damaged: it lacks some of {step} steps")
        if self._copy and self._path:
            if self._path.is_file():
                self._copy.truncate(0)
            self._copy.write(kept)
            self._copy.flush()
        if self._history_path:
            self._history = self._open.enter_context(self._history_path.open("ab"))
            self._history.truncate(len(kept))

    def write(self, step: int, **losses: float) -> None:
        # JSON has no NaN or infinity.
        values = {name: loss if math.isfinite(loss) else None for name, loss in losses.items()}
        line = json.dumps({"step": step, **values}).encode() + b"\n"
        for file in filter(None, (self._history, self._copy)):
            file.write(line)
            file.flush()

    def sync(self) -> None:
        """A checkpoint must not reach the disk ahead of its steps' lines."""
        if self._history:
            os.fsync(self._history.fileno())

    def _check_own(self, path: Path) -> None:
        if path.stat().st_size > len(self._past) or not self._past.startswith(path.read_bytes()):
            raise CommandError(
                f"{path} exists and is not this run's log; delete it, or choose another --log"
            )
