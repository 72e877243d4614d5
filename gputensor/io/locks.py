"""Keeping two processes off one file or folder."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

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
