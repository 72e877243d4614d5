"""Child processes that cannot outlive their parent, nor leave anything of their own running.

A parent that gets SIGKILL cannot clean up. So each child runs under a keeper, which is this file
as a program: it holds a pipe from the parent, and kills all that is below it when the pipe closes.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
_NOT_FOUND = 127  # as in a shell


class Child:
    """A running command. The options are those of `subprocess.Popen`."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._program = command[0]
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, *command],
            stdin=subprocess.PIPE,
            start_new_session=True,  # a signal to the parent's group must spare the keeper
            **options,
        )

    def outcome(self) -> str | None:
        """None while it runs."""
        status = self._keeper.poll()
        if status is None:
            return None
        if status == _NOT_FOUND:
            return f"{self._program} is not on PATH"
        if status - 128 in set(signal.Signals):
            return f"killed by {signal.Signals(status - 128).name}"
        return f"failed with status {status}" if status else "passed"

    def pause(self) -> None:
        _signal_all_below(self._keeper.pid, signal.SIGSTOP)

    def resume(self) -> None:
        _signal_all_below(self._keeper.pid, signal.SIGCONT)

    def stop(self, patience: float = 10) -> None:
        """A process that is stuck in the GPU's driver may take longer to go. Its keeper stays."""
        assert self._keeper.stdin
        self._keeper.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(patience)


def _signal_all_below(ancestor: int, number: signal.Signals) -> None:
    signalled: set[int] = set()
    while found := _descendants(ancestor) - signalled:  # again, for those started meanwhile
        for pid in found:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        signalled |= found


def _descendants(ancestor: int) -> set[int]:
    children = defaultdict(list)
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        if name.isdigit():
            with suppress(OSError, IndexError):  # it has ended
                after_name = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2]
                children[int(after_name.split()[1])].append(int(name))
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return set(found)


def _keep(command: list[str]) -> int:
    if sys.platform == "linux":  # a daemon's parent ends, and this process then adopts it
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGTERM, lambda *_: None)  # a shutdown sends it to every process
    try:
        pid = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setpgroup=0,
            setsigdef=[signal.SIGPIPE],  # which Python ignores
        )
    except FileNotFoundError:
        return _NOT_FOUND
    statuses: dict[int, int] = {}
    while _reap(statuses) and pid not in statuses:
        if select.select([sys.stdin], [], [], 0.05)[0]:
            break
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    while _reap(statuses):
        _signal_all_below(os.getpid(), signal.SIGKILL)
        time.sleep(0.02)
    return statuses[pid] if statuses[pid] >= 0 else 128 - statuses[pid]


def _reap(statuses: dict[int, int]) -> bool:
    """Note the children that have ended, and say whether any is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


if __name__ == "__main__":
    sys.exit(_keep(sys.argv[1:]))
