"""The folder that `--out` names: who may write to it, and how it changes atomically."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gputensor.cli.errors import CommandError
from gputensor.cli.locks import lock
from gputensor.io.atomic import sync_folder

_CHECKPOINT = re.compile(r"step-(0|[1-9][0-9]*)")
_MODEL_FILE = re.compile(
    r"(generation_|tokenizer_)?config\.json|model.*\.safetensors.*|tokenizer\.(json|model)"
    r"|special_tokens_map\.json|added_tokens\.json|chat_template\.jinja|vocab\.json|merges\.txt"
)
# A fresh volume has the first, and a folder that was only looked at may have the others.
_MADE_BY_THE_SYSTEM = ("lost+found", ".DS_Store", ".ipynb_checkpoints")


class RunFolder:
    """The finished model goes to `path`, and everything that resuming needs to `state`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state = path / "training-state"
        self.tokens = self.state / "tokens.bin"
        self.history = self.state / "log.jsonl"
        self._lock = self.state / "lock"
        self._staging = self.state / "partial"

    def writes(self, file: Path) -> bool:
        """Whether a run on this folder could write to `file`."""
        file, path = file.resolve(), self.path.resolve()
        if file == path or file.is_relative_to(self.state.resolve()):
            return True
        return file.parent == path and bool(_MODEL_FILE.fullmatch(file.name))

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Become the folder's only writer."""
        if not self._lock.exists():
            self._check_free(resume)  # before a trace is left in a stranger's folder
        try:
            self.state.mkdir(parents=True, exist_ok=True)
            held = self._lock.open("ab")
        except OSError as error:
            raise CommandError(f"cannot write to --out {self.path}: {error.strerror}") from None
        with held:
            lock(held, self.path)
            self._check_free(resume)
            with self._staged():  # fails now, not after training, if nothing can be written
                pass
            yield

    def has_model(self) -> bool:
        return (self.path / "config.json").exists()

    def check_finished(self) -> None:
        """For a folder that is named as a model: a run has none until its last step."""
        if self.newest_checkpoint() and not self.has_model():
            resume = shlex.join(["gputensor", "train", "--resume", "--out", str(self.path)])
            raise CommandError(f"the run in {self.path} has no model yet; finish it with: {resume}")

    def newest_checkpoint(self) -> Path | None:
        return next(reversed(self._checkpoints()), None)

    @contextmanager
    def adding_checkpoint(self, step: int) -> Iterator[Path]:
        """Yield a folder to fill. One rename makes it the checkpoint, and then older ones go."""
        older = self._checkpoints()
        with self._staged() as staging:
            yield staging
            _sync(*staging.rglob("*"), staging)
            staging.rename(self.state / f"step-{step}")
        _sync(self.state, self.path)
        for checkpoint in older:
            shutil.rmtree(checkpoint)

    @contextmanager
    def adding_model(self) -> Iterator[Path]:
        """Yield a folder to fill. Its files move up with config.json, which loaders need, last."""
        with self._staged() as staging:
            yield staging
            files = sorted(staging.iterdir(), key=lambda file: file.name == "config.json")
            _sync(*files)
            for file in files:
                file.replace(self.path / file.name)
        _sync(self.path)

    @contextmanager
    def _staged(self) -> Iterator[Path]:
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()
        try:
            yield self._staging
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _checkpoints(self) -> list[Path]:
        """Oldest first."""
        matches = (_CHECKPOINT.fullmatch(entry.name) for entry in self.state.glob("step-*"))
        return [self.state / f"step-{step}" for step in sorted(int(m[1]) for m in matches if m)]

    def _check_free(self, resume: bool) -> None:
        if self.newest_checkpoint():
            if not resume:
                raise CommandError(
                    f"{self.path} already holds a run; add --resume to go on with it, or choose "
                    "another --out"
                )
            return
        found = {*self.path.glob("*"), *self.state.glob("*")} - {self.state}
        found -= {self.path / name for name in _MADE_BY_THE_SYSTEM}
        if self._lock in found:
            # A run that ended before its first step leaves these, and perhaps an empty --log.
            found -= {self.tokens, self._staging}
            found = {path for path in found if not path.is_file() or path.stat().st_size}
        if found:
            nothing = ", and holds no run to resume" if resume else ""
            raise CommandError(
                f"{self.path} is not empty (it has {min(found).relative_to(self.path)}){nothing}; "
                "choose another --out"
            )


def _sync(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            sync_folder(path)
        else:
            with path.open("rb") as file:
                os.fsync(file.fileno())
