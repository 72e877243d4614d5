"""Runs cases in a worker process, and starts a new one after a case that leaves it unusable.

After a kernel's crash every CUDA call of that process fails, and a hung kernel never returns. So
the report is kept by a process that has no part in the GPU. As a program, this is the worker.
"""

import faulthandler
import gc
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gputensor as gt
from benchmarks.processes import Child
from benchmarks.results import Case, Report, describe_machine, table_row

WORKER = [sys.executable, "-m", "benchmarks.runner"]
_TICK = 0.25
_BETWEEN_CASES = 300.0  # seconds, for imports from a cold disk

# Called in the worker. It gives the device, and the cases by their suite and name.
Load = Callable[[], tuple[str, dict[tuple[str, str], Case]]]


class NoSuchCaseError(Exception):
    pass


def chosen_cases(
    names: Sequence[str], match: str, smoke: bool
) -> tuple[str, dict[tuple[str, str], Case]]:
    from benchmarks.suites import ANYWHERE, ON_A_GPU  # and so PyTorch, which only workers need

    device = "emulated" if smoke else gt.default_device().type
    suites = ON_A_GPU if smoke else ANYWHERE | ON_A_GPU if device == "cuda" else ANYWHERE
    if refused := set(names) - set(suites):
        raise NoSuchCaseError(
            f"{refused.pop()!r} does not run on {device}; use {', '.join(suites)}"
        )
    cases = {
        (suite, name): case
        for suite in names or suites
        for name, case in suites[suite](device).items()
        if match in name
    }
    if not cases:
        raise NoSuchCaseError(f"no case has {match!r} in its name")
    return device, cases


def run(load: Load, out: Path, limit: float, timed: bool = True) -> Report:
    """The report in `out` is rewritten at each result. A case hangs if silent for `limit` s."""
    report, begun = Report(), list[tuple[str, str]]()
    while True:
        suite = case = ""
        begun_before = len(begun)
        for message in _messages(load, begun, limit):
            match message:
                case "refused", reason:
                    if not begun:
                        raise NoSuchCaseError(reason)
                    report.errors["starting a worker"] = reason
                case "planned", machine, names:
                    report.machine, report.unfinished = machine, names
                case "begun", suite, case:
                    begun.append((suite, case))
                case "result", result if timed:
                    report.results.setdefault(suite, []).append(result)
                    print(table_row(result), flush=True)
                case "result", result:  # the emulator's speed says nothing of a GPU's
                    report.checked_only.append(result.name)
                case "failed", error:
                    name = case or "the worker"
                    report.errors.setdefault(name, error)  # the first is the cause
                    print(f"Failed: {name}: {error}", flush=True)
                case ("ended",) if case:
                    report.unfinished.remove(case)
                    case = ""
            report.write(out)
        if not report.unfinished or len(begun) == begun_before:
            return report


def _messages(load: Load, skipped: list[tuple[str, str]], limit: float) -> Iterator[Any]:
    """All that one worker says, and its end as a failure if it was one."""
    ours, theirs = Pipe()
    with theirs:
        worker = Child([*WORKER, str(theirs.fileno())], pass_fds=[theirs.fileno()])
    try:
        ours.send((load, skipped))
        # Ticks are counted, as the clock also runs while this process is paused.
        ticks, allowed = 0, _BETWEEN_CASES
        while (ticks := ticks + 1) * _TICK <= allowed:
            if ours.poll(_TICK):
                yield (message := ours.recv())
                ticks, allowed = 0, _BETWEEN_CASES if message[0] in ("planned", "ended") else limit
        yield from (("failed", f"hung for {allowed:g} s"), ("ended",))
    except (EOFError, ConnectionError):  # the worker's keeper held the pipe, so all have ended
        worker.stop()
        if (outcome := worker.outcome()) != "passed":
            yield from (("failed", f"the process ended: {outcome}"), ("ended",))
    finally:
        worker.stop()
        ours.close()


def _serve(connection: Connection) -> None:
    load, skipped = connection.recv()
    try:
        device, cases = load()
    except NoSuchCaseError as error:
        connection.send(("refused", str(error)))
        return
    left = [key for key in cases if key not in skipped]
    connection.send(("planned", describe_machine(device), [name for _, name in left]))

    def attempt(work: Callable[..., object], *arguments: object) -> bool:
        try:
            work(*arguments)
        except Exception as error:
            traceback.print_exc()
            connection.send(("failed", f"{type(error).__name__}: {error}"))
            return False
        return True

    def measure(case: Case) -> None:
        gt.manual_seed(0)
        for result in case():
            connection.send(("result", result))

    for key in left:
        connection.send(("begun", *key))
        attempt(measure, cases[key])
        usable = attempt(_clean_up)
        connection.send(("ended",))
        if not usable:
            sys.stdout.flush()
            os._exit(0)  # Python's shutdown would only meet the same error


def _clean_up() -> None:
    """This raises if the process can no longer use the GPU."""
    gc.collect()
    gt.synchronize()
    gt.empty_cache()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    # Pickles name their classes by module, so `__main__` must not hold a second copy of them.
    from benchmarks import runner

    faulthandler.enable()
    runner._serve(Connection(int(sys.argv[1])))
