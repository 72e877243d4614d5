"""Replacing several files of a folder, all or none."""

import errno
import json
import operator
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from pathlib import Path

from gputensor.core.concurrency import uninterrupted
from gputensor.io.atomic import mode_of, set_mode, sync, write_text
from gputensor.io.locks import locked

# In a folder whose files are being replaced, the new ones wait in `.saving/new`.
_WORK, _NEW, _PLAN = ".saving", "new", "plan.json"
_MOST_COMPARED = 2**26  # bytes


@contextmanager
def replacing_files(
    folder: Path, key: str, stale: Callable[[], Iterable[str]] = tuple
) -> Iterator[Path]:
    """Give an empty folder to fill. Its files then replace those of `folder`, all or none.

    `key` names the file without which no reader takes the folder for whole. It is removed first
    and put back last, and its removal is the commit: `finish_replacing` completes a replacement
    that was killed after that. `stale` lists old files that go even if they have no successor.
    """
    work = folder / _WORK
    folder.mkdir(parents=True, exist_ok=True)
    with locked(work):
        _settle(folder)
        try:
            work.mkdir(0o700)  # the files get their permissions later
            (work / _NEW).mkdir()
            yield work / _NEW
            _commit(folder, key, stale())
        finally:
            uninterrupted(partial(_settle, folder))


def finish_replacing(folder: Path) -> None:
    """Call this before reading a folder that `replacing_files` writes."""
    if not os.path.exists(folder / _WORK / _PLAN) or _committed_plan(folder) is None:
        return
    try:
        with locked(folder / _WORK):
            _settle(folder)
    except OSError as error:
        reason = f"a save was cut short here, and cannot be finished ({error.strerror or error})"
        raise OSError(error.errno, f"{reason}; load a writable copy", str(folder)) from None


def _commit(folder: Path, key: str, stale: Iterable[str]) -> None:
    new = folder / _WORK / _NEW
    names = sorted(file.name for file in new.iterdir())
    removed = sorted(name for name in set(stale) - set(names) if os.path.lexists(folder / name))
    for old in (folder / name for name in (*names, *removed)):
        if old.is_dir() and not old.is_symlink():  # which would stop the moves half way
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(old))
    for name in names:
        sync(new / name)
        if (mode := mode_of(folder / name)) is None:  # no more open than the files that it succeeds
            modes = map(mode_of, [new / name, *(folder / old for old in removed)])
            mode = reduce(operator.and_, filter(None, modes))
        set_mode(new / name, mode)
    changed = [name for name in names if not _same(new / name, folder / name)]
    if len(changed) <= 1 and not removed:  # new weights under the same config, say
        for name in changed:
            (new / name).replace(folder / name)
        sync(folder)
        return
    sync(new, new.parent, folder)
    write_text(folder / _WORK / _PLAN, json.dumps({"key": key, "removed": removed}))
    (folder / key).unlink(missing_ok=True)


def _same(new: Path, old: Path) -> bool:
    if old.is_symlink() or not old.exists():
        return False
    size = new.stat().st_size
    return size == old.stat().st_size < _MOST_COMPARED and new.read_bytes() == old.read_bytes()


def _committed_plan(folder: Path) -> tuple[str, set[str]] | None:
    """A folder that has its key is whole: the old one, the new one, or one saved there since."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        plan = json.loads((folder / _WORK / _PLAN).read_bytes())
        key = plan["key"]
        if key in os.listdir(folder / _WORK / _NEW) and not os.path.lexists(folder / key):
            return key, set(plan["removed"])
    return None


def _settle(folder: Path) -> None:
    """Complete a committed replacement, and drop any other. It can itself be killed anywhere."""
    work = folder / _WORK
    if not os.path.lexists(work):
        return
    if work.is_symlink() or (work / _NEW).is_symlink():
        raise FileExistsError(errno.EEXIST, "a link has the name that a save needs", str(work))
    if plan := _committed_plan(folder):
        key, removed = plan
        names = {file.name for file in (work / _NEW).iterdir()}
        sync(folder)
        # Every old file goes before a new one comes, so that no reader can find a mixture.
        for name in sorted((names | removed) & set(os.listdir(folder))):
            (folder / name).unlink()
        for name in sorted(names - {key}):
            (work / _NEW / name).replace(folder / name)
        sync(folder)
        (work / _NEW / key).replace(folder / key)
        sync(folder)
    (work / _PLAN).unlink(missing_ok=True)
    shutil.rmtree(work)
