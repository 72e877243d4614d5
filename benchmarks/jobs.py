"""Runs commands side by side until a deadline, and pauses all others while one takes a time.

Most of a GPU benchmark's minutes go on compiling, which keeps one core busy and the GPU idle. So
jobs overlap, and each asks for a `turn` for the few seconds in which it needs the machine alone.
"""

import faulthandler
import os
import select
import shlex
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import Child

WAITING, RUNNING, PASSED = "not started", "unfinished", "passed"

_ADDRESS = "GPUTENSOR_BENCHMARK_TURNS"
_TICK = 0.1
_LONGEST_TURN = 100
_SETTLING = 0.2  # for the work that paused jobs had queued on the GPU


@dataclass
class Job:
    """It starts once the jobs in `after` have ended, and its `gigabytes` of the GPU are free.

    `limit` and `seconds` leave out the time for which it is paused.
    """

    name: str
    command: Sequence[str]
    after: Sequence[str] = ()
    gigabytes: int = 0
    limit: float = float("inf")
    outcome: str = WAITING
    seconds: float = 0.0


@contextmanager
def turn() -> Iterator[None]:
    """Have the machine alone. Outside a `Scheduler`'s job there is nobody to ask."""
    if _ADDRESS not in os.environ:
        yield
        return
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[_ADDRESS])
        connection.recv(1)
        # A kernel that hung now would keep every job paused.
        faulthandler.dump_traceback_later(_LONGEST_TURN, exit=True)
        try:
            time.sleep(_SETTLING)
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


@dataclass
class _Running:
    job: Job
    child: Child
    door: socket.socket  # where it asks for turns


class Scheduler:
    """Earlier jobs go first. Each one's output goes to `folder`/NAME/log.txt."""

    def __init__(
        self, jobs: Sequence[Job], folder: Path, gigabytes: float, env: Mapping[str, str], cwd: Path
    ) -> None:
        self._jobs, self._folder, self._gigabytes = jobs, folder, gigabytes
        self._env, self._cwd = env, cwd
        self._running: dict[str, _Running] = {}
        self._turn: tuple[_Running, socket.socket] | None = None
        self._doors = tempfile.TemporaryDirectory()  # a socket's path must be short

    def advance(self) -> bool:
        """Look after the jobs for a moment, and say whether any is left."""
        start = time.monotonic()
        if not self._turn:
            self._start_those_ready()
        active = [self._turn[0]] if self._turn else list(self._running.values())
        self._serve_turns()
        for each in active:
            each.job.seconds += time.monotonic() - start
            if outcome := each.child.outcome():
                self._end(each, outcome)
            elif each.job.seconds > each.job.limit:
                self._end(each, f"hung for {each.job.limit:g} s")
        return any(job.outcome in (WAITING, RUNNING) for job in self._jobs)

    def stop(self, outcome: str) -> None:
        for each in self._running.values():
            each.child.stop(patience=0)  # all at once, and then wait
        patient_until = time.monotonic() + 5
        for each in list(self._running.values()):
            self._end(each, outcome, max(patient_until - time.monotonic(), 0))
        self._doors.cleanup()

    def _start_those_ready(self) -> None:
        unended = {job.name for job in self._jobs if job.outcome in (WAITING, RUNNING)}
        for job in self._jobs:
            taken = sum(each.job.gigabytes for each in self._running.values())
            fits = not (taken and job.gigabytes) or taken + job.gigabytes <= self._gigabytes
            if job.outcome == WAITING and fits and unended.isdisjoint(job.after):
                self._start(job)

    def _start(self, job: Job) -> None:
        door, address = socket.socket(socket.AF_UNIX), os.path.join(self._doors.name, job.name)
        door.bind(address)
        door.listen()
        (self._folder / job.name).mkdir(exist_ok=True)
        with (self._folder / job.name / "log.txt").open("w") as log:
            print("$", shlex.join(job.command), file=log, flush=True)
            env = {**self._env, _ADDRESS: address}
            child = Child(job.command, cwd=self._cwd, env=env, stdout=log, stderr=log)
        self._running[job.name], job.outcome = _Running(job, child, door), RUNNING

    def _serve_turns(self) -> None:
        if self._turn:
            if select.select([self._turn[1]], [], [], _TICK)[0]:  # closed, if only by its death
                self._end_turn()
            return
        asking = select.select([each.door for each in self._running.values()], [], [], _TICK)[0]
        if holder := next((each for each in self._running.values() if each.door in asking), None):
            self._turn = holder, holder.door.accept()[0]
            for each in self._running.values():
                if each is not holder:
                    each.child.pause()
            try:
                self._turn[1].send(b"!")
            except OSError:  # it died while it waited
                self._end_turn()

    def _end_turn(self) -> None:
        assert self._turn
        self._turn[1].close()
        self._turn = None
        for each in self._running.values():
            each.child.resume()

    def _end(self, ended: _Running, outcome: str, patience: float = 5) -> None:
        ended.child.stop(patience)
        ended.door.close()
        ended.job.outcome = outcome
        del self._running[ended.job.name]
        if self._turn and self._turn[0] is ended:
            self._end_turn()
