"""Keeps two live runs off one file."""

from typing import BinaryIO

from gputensor.cli.errors import CommandError


def lock(file: BinaryIO, what: object) -> None:
    """Hold `file` until it is closed. The system lets go however the process ends."""
    import fcntl  # not on Windows, where the other commands still work

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise CommandError(f"{what} is in use by another run") from None
