"""Writing one file, so that it is whole and lasts, or else is left as it was."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
