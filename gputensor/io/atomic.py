"""Writing files so that they are whole and last, or else are left as they were."""

import errno
import json
import operator
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from pathlib import Path
from typing import BinaryIO

from gputensor.core.concurrency import uninterrupted


@contextmanager
def replacing(path: str | os.PathLike[str], like: Path | None = None) -> Iterator[Path]:
    """Give a temporary file to write, which becomes `path` if the block ends without an error.

    The result has the permissions of the file `like`, by default the old one; without that, those
    of any new file. A symbolic link is replaced, not followed: its target may be in a shared cache.
    """
    path = Path(path)
    like = like or path
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    temporary = path.with_name(f".{path.name[:50]}.{secrets.token_hex(6)}.tmp")
    try:
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        # Read before the block, because some writers put a private file of their own in its place.
        if (mode := mode_of(like)) is None:
            mode = stat.S_IMODE(temporary.stat().st_mode)
        set_mode(temporary, mode | stat.S_IRUSR | stat.S_IWUSR)
        yield temporary
        with temporary.open("r+b") as file:
            set_mode(temporary, mode)
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    sync(path.parent)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def stamp(path: Path) -> tuple[int, ...] | None:
    """What changes when a file is replaced. A reader of several files compares it afterwards."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def mode_of(path: Path) -> int | None:
    return stat.S_IMODE(path.stat().st_mode) if path.exists() and not path.is_symlink() else None


def set_mode(path: Path, mode: int) -> None:
    if stat.S_IMODE(path.stat().st_mode) != mode:  # a mounted bucket has one mode, and no chmod
        path.chmod(mode)


def sync(*paths: Path) -> None:
    """Wait until files, and folders' names, are on the disk, where the system has a way to."""
    if os.name != "posix":
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


# Keeping two processes off one file or folder.

_NO_LOCKS = (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK)


def claim(file: BinaryIO, what: object, needed: bool = True) -> None:
    """Hold `file` until it is closed, or refuse at once. `what` names it in the error."""
    try:
        held = _flock(file, wait=False)
    except BlockingIOError:
        raise BlockingIOError(f"{what} is in use by another run") from None
    if needed and not held:
        raise OSError(f"{what} is on a file system without locks; choose another place")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait until no other thread or process is saving to `path`, and keep them waiting."""
    marker = path.with_name(f".{path.name.lstrip('.')[:50]}.lock")
    while True:
        with marker.open("ab") as file:
            if not _flock(file, wait=True):
                break
            # The last holder may have deleted the file for which this one was waiting.
            if not _is_at(file, marker):
                continue
            try:
                yield
            finally:
                try:
                    marker.unlink(missing_ok=True)
                finally:
                    _unlock(file)
            return
    marker.unlink(missing_ok=True)
    # Without locks, a live saver cannot be told from a dead one.
    busy = marker.with_suffix(".busy")
    try:
        busy.touch(exist_ok=False)
    except FileExistsError:
        reason = "another process is saving here; if it was killed, delete this file"
        raise FileExistsError(errno.EEXIST, reason, str(busy)) from None
    try:
        yield
    finally:
        busy.unlink()


def _flock(file: BinaryIO, wait: bool) -> bool:
    """Hold `file` until it is closed or the process ends. False where there are no locks."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except ImportError:  # Windows
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


def _unlock(file: BinaryIO) -> None:
    """Closing is not enough if the process has forked meanwhile."""
    import fcntl

    fcntl.flock(file, fcntl.LOCK_UN)


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


# Replacing several files of a folder, all or none.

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
