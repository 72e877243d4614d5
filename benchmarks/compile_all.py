"""Compiles every kernel variant, tuner candidates included, for every architecture. Needs no GPU.

What passes is noted in a progress file under a hash of its source. So a run that was stopped goes
on from there, and a later one compiles only what has changed or has failed.
"""

import argparse
import hashlib
import multiprocessing
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import cast

import triton

from benchmarks.kernel_paths import PATHS
from benchmarks.production import WORKLOADS, Work, candidates_of
from gputensor.backends.cuda.compiling import compiler, miscompiles, ptxas, sass
from gputensor.backends.cuda.compiling.compiler import Variant, compile_launch, variant_of
from gputensor.backends.cuda.gpus import KNOWN_GPUS, Gpu
from gputensor.backends.cuda.launch import Launch

GPUS = {75: "t4", 80: "a100", 86: "a10", 89: "rtx4090", 90: "h100", 100: "b200", 120: "rtx5090"}


def _built(work: Work) -> Callable[[], Work]:
    return lambda: work


_WORKLOADS = WORKLOADS | {name: _built(work) for name, work in PATHS.items()}


def variants(gpu: Gpu, workloads: Iterable[str], kernels: str) -> dict[str, tuple[str, Launch]]:
    """By its key, each variant's first workload and launch."""
    first: dict[Variant, tuple[str, Launch]] = {}
    for workload in workloads:
        for launch in candidates_of(_WORKLOADS[workload], gpu.name):
            if re.fullmatch(kernels, launch.kernel.__name__):
                first.setdefault(variant_of(launch), (workload, launch))
    return {key_of(launch, gpu): (workload, launch) for workload, launch in first.values()}


def key_of(launch: Launch, gpu: Gpu) -> str:
    """A hash of all that the verdict depends on. A `cache_key` covers the functions called, too."""
    variant = variant_of(launch)
    constants = [(at, getattr(value, "cache_key", text)) for at, value, text in variant.constants]
    source = variant._replace(kernel=variant.kernel.cache_key, constants=()), constants
    tools = triton.__version__, ptxas.choose_ptxas(gpu.arch).version, _hash_of_checks()
    facts = source, launch.scratch_per_program, gpu.arch, gpu.shared_memory, tools
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@cache
def _hash_of_checks() -> str:
    modules = compiler, miscompiles, ptxas, sass
    return hashlib.sha256(
        b"".join(Path(x.__file__ or "").read_bytes() for x in modules)
    ).hexdigest()


def fault_of(launch: Launch, gpu: Gpu) -> str | None:
    try:
        defects = compile_launch(launch, gpu).replaces
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return f"it had to be assembled again: {'; '.join(defects)}" if defects else None


def verdicts(launches: Sequence[Launch], gpu: Gpu, jobs: int) -> Iterator[tuple[int, str | None]]:
    """Each launch's number and fault, from worker processes, since a compiler can crash."""
    context = multiprocessing.get_context("fork")  # generated kernels cannot be pickled
    waiting = list(reversed(range(len(launches))))
    busy: dict[Connection, tuple[BaseProcess, int]] = {}

    def serve(pipe: Connection, inherited: list[Connection]) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        for end in inherited:  # so that the pipe ends with the parent, however that is killed
            end.close()
        with suppress(EOFError, ConnectionError):
            while True:
                pipe.send(fault_of(launches[pipe.recv()], gpu))

    def assign(pipe: Connection, worker: BaseProcess) -> None:
        busy[pipe] = worker, waiting[-1]
        pipe.send(waiting.pop())

    while waiting or busy:
        while waiting and len(busy) < jobs:
            ours, theirs = context.Pipe()
            new = context.Process(target=serve, args=(theirs, [ours, *busy]), daemon=True)
            new.start()
            theirs.close()
            assign(ours, new)
        for pipe in cast(list[Connection], wait(list(busy))):
            worker, number = busy.pop(pipe)
            try:
                fault = pipe.recv()
            except (EOFError, ConnectionError):
                worker.join()
                fault = f"the compiler's process ended with status {worker.exitcode}"
            if waiting and worker.is_alive():
                assign(pipe, worker)
            else:
                pipe.close()
                worker.join()
            yield number, fault


def _name(workload: str, launch: Launch, gpu: Gpu) -> str:
    variant, names = variant_of(launch), launch.kernel.arg_names
    blocks = [
        f"{names[at[0]]}={text}" for at, value, text in variant.constants if _is_size(at, value)
    ]
    settings = ", ".join([*blocks, f"{launch.warps} warps", f"{launch.stages} stages"])
    return f"{launch.kernel.__name__} for sm_{gpu.arch} in {workload} ({settings})"


def _is_size(path: compiler.Path, value: object) -> bool:
    return len(path) == 1 and type(value) is int and value > 1


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_all", description=__doc__)
    add, cores = parser.add_argument, len(os.sched_getaffinity(0))
    add("--arch", nargs="+", type=int, choices=GPUS, default=list(GPUS))
    add("--workload", nargs="+", choices=_WORKLOADS, default=list(_WORKLOADS), metavar="NAME")
    add("--kernel", default=".*", metavar="PATTERN", help="only those whose whole name matches")
    add("--jobs", type=int, default=cores, help="processes that compile; the default is one a core")
    in_cache = Path(triton.knobs.cache.dir, "gputensor-compile-all.txt")
    add("--progress", type=Path, default=in_cache, metavar="FILE", help=f"default: {in_cache}")
    add("--count", action="store_true", help="only count the variants")
    arguments = parser.parse_args(argv)
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    arguments.progress.parent.mkdir(parents=True, exist_ok=True)
    total, compiled, failed = 0, 0, []
    with arguments.progress.open("a+") as progress:
        progress.seek(0)
        passed = set(progress.read().split())
        for gpu in (KNOWN_GPUS[GPUS[arch]] for arch in arguments.arch):
            found = variants(gpu, arguments.workload, arguments.kernel)
            keys, total = [key for key in found if key not in passed], total + len(found)
            print(f"sm_{gpu.arch}: {len(found)} variants, {len(keys)} to compile", flush=True)
            launches = [] if arguments.count else [found[key][1] for key in keys]
            for number, fault in verdicts(launches, gpu, arguments.jobs):
                compiled += 1
                if fault:
                    failed.append(_name(*found[keys[number]], gpu))
                    print(f"FAILED {failed[-1]}: {fault}", flush=True)
                else:
                    progress.write(f"\n{keys[number]}")  # the last line may have been cut short
                    progress.flush()
    if not total:
        parser.error(f"no kernel of these workloads matches {arguments.kernel!r}")
    summary = f"{total} variants, {compiled} compiled now, {len(failed)} failed"
    print(f"Triton {triton.__version__}: {summary}", *failed, sep="\n  ")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
