"""What a run tells its user: the log, the progress bar and the errors."""

import json
import math
import os
import stat
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from tqdm import tqdm

from gputensor.core.errors import Error
from gputensor.core.ranks import known_ranks
from gputensor.io.atomic import claim
from gputensor.train.tensorboard import EventFile


class TrainingError(Error, RuntimeError):
    """A run has diverged, or cannot use its folder, its log or its checkpoint."""


class Diverged(TrainingError):
    """A loss or a weight is not finite."""


class OptionNames(NamedTuple):
    """How errors spell the options: as a script's arguments, or as the command's flags."""

    out: str
    log: str
    tensorboard: str
    resume: str
    accumulate: str


ARGUMENTS = OptionNames("`out`", "`log`", "`tensorboard`", "resume=True", "`accumulate`")
FLAGS = OptionNames("--out", "--log", "--tensorboard", "--resume", "--accumulate")


class LossLog:
    """Writes each line to the run's own history, if it has a folder, and then to `path`.

    So that file is always a prefix of the history. That is how a resumed run knows it for
    its own, wherever it has been moved, and why a missing one can be written again in full.
    TensorBoard's folder, `board`, gets the whole history again too.
    """

    def __init__(
        self, path: Path | None, history: Path | None, board: Path | None, names: OptionNames
    ) -> None:
        self._board = EventFile(board) if board else None
        self._path, self._history_path, self._names = path, history, names
        self.lines = bytearray(history.read_bytes() if history and history.exists() else b"")
        self._copy: BinaryIO | None = None
        self._history: BinaryIO | None = None
        self._open = ExitStack()
        self.reader_left = False  # of a `path` that is a pipe or a terminal

    def __enter__(self) -> Self:
        """Claim the file, without changing what it holds."""
        if self._path:
            with ExitStack() as stack:
                self._copy = stack.enter_context(self._path.open("ab"))
                if self._path.is_file():
                    claim(self._copy, self._path)
                    self._check_own(self._path)
                self._open = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._open:
            if self._board:
                self._board.close()

    def check_has(self, steps: int) -> None:
        if self.lines.count(b"\n") < steps:
            raise TrainingError(f"{self._history_path} is damaged: it lacks some of {steps} steps")

    def start_after(self, step: int) -> None:
        """Drop the lines of later steps, which a killed run wrote and this one will write again."""
        kept = b"".join(self.lines.splitlines(keepends=True)[:step])
        self.lines = bytearray(kept)
        if self._copy and self._path:
            if self._path.is_file():
                self._copy.truncate(0)
            self._copy.write(kept)
            self._copy.flush()
        if self._history_path:
            self._history = self._open.enter_context(self._history_path.open("ab"))
            self._history.truncate(len(kept))
        if self._board:
            self._board.start()
            for line in kept.splitlines():
                self._board.write(self._parsed(line))
            self._board.flush()

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity.
        record = {"step": step} | {k: v if math.isfinite(v) else None for k, v in figures.items()}
        line = json.dumps(record).encode() + b"\n"
        self.lines += line
        if self._board:
            self._board.write(record)
        for file in filter(None, (self._history, self._copy)):
            try:
                file.write(line)
                file.flush()
            except OSError:
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise
                with suppress(OSError):
                    file.close()
                self._copy, self.reader_left = None, True  # the run has yet to save

    def flush(self) -> None:
        if self._board:
            self._board.flush()

    def last_line(self) -> dict[str, Any]:
        return self._parsed(self.lines.splitlines()[-1])

    def _parsed(self, line: bytes | bytearray) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(record := json.loads(line), dict) and "step" in record:
                return record
        raise TrainingError(f"{self._history_path} is damaged: a line is not a step's")

    def sync(self) -> None:
        """A checkpoint must not reach the disk ahead of its steps' lines."""
        if self._history:
            os.fsync(self._history.fileno())

    def _check_own(self, path: Path) -> None:
        if path.stat().st_size > len(self.lines) or not self.lines.startswith(path.read_bytes()):
            raise TrainingError(
                f"{path} exists and is not this run's log; delete it, or choose another "
                f"{self._names.log}"
            )


class Progress:
    """The bar's terminal may close, or its `tee` end. That must not keep the run from saving."""

    def __init__(self, done: int, steps: int, tokens_per_example: int | None, shown: bool) -> None:
        self._unit = "tokens" if tokens_per_example else "examples"
        self._per_example, self._since = tokens_per_example or 1, time.perf_counter()
        seconds = 0.1 if sys.stderr.isatty() else 10  # a file keeps every redrawing
        quiet = known_ranks().rank > 0 or not shown
        self._bar = tqdm(
            initial=done,
            total=steps,
            unit="step",
            mininterval=seconds,
            miniters=1,
            disable=quiet,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):
            self._bar.close()

    def restart_clock(self) -> None:
        self._since = time.perf_counter()

    def advance(self, losses: list[float], examples: int) -> dict[str, float]:
        """Count steps that the device has finished. Gives their speed, under the log's key."""
        speed = examples * self._per_example / (time.perf_counter() - self._since)
        shown = f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"
        summary = f"loss {sum(losses) / len(losses):.3f}, {shown} {self._unit}/s"
        self._bar.set_postfix_str(summary, refresh=False)
        with suppress(OSError):
            self._bar.update(len(losses))
        return {f"{self._unit}_per_second": float(f"{speed:.6g}")}
