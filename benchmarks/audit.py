"""What each production kernel compiles to, beside its target. It needs no GPU, and times nothing.

The command fails if a kernel misses its target on a GPU that has targets.
"""

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import triton

from benchmarks.audit_targets import misses
from benchmarks.production import WORKLOADS, launches_of
from gputensor.backends.cuda.audit import Audit, audit, most_warps, resident_warps
from gputensor.backends.cuda.gpus import KB, KNOWN_GPUS
from gputensor.backends.cuda.launch import Launch
from gputensor.backends.cuda.runtimes.compiler import Variant, compile_ahead, variant_of
from gputensor.io.atomic import write_text


class Finding(NamedTuple):
    """One variant of a kernel. `programs` is that of its largest launch."""

    found: Audit
    workloads: list[str]
    programs: int
    warps: int
    resident_warps: int
    occupancy: float
    misses: list[str]


def findings(gpu_name: str, workloads: Iterable[str]) -> list[Finding]:
    gpu = KNOWN_GPUS[gpu_name]
    uses: dict[Variant, list[tuple[str, Launch]]] = {}
    for workload in workloads:
        for launch in launches_of(workload, gpu_name):
            uses.setdefault(variant_of(launch), []).append((workload, launch))
    compile_ahead([each[0][1] for each in uses.values()], gpu)
    results = []
    for each in uses.values():
        launch = max((launch for _, launch in each), key=lambda launch: launch.programs)
        found, users = audit(launch, gpu), sorted({workload for workload, _ in each})
        resident = resident_warps(found, launch.warps, gpu)
        occupancy, missed = (
            resident / most_warps(gpu),
            misses(found, launch.programs, resident, gpu),
        )
        results.append(
            Finding(found, users, launch.programs, launch.warps, resident, occupancy, missed)
        )
    return sorted(results, key=lambda finding: finding.found.kernel)


def table(results: Iterable[Finding]) -> str:
    """Spills and accesses are in bytes a thread, and shared memory in KB a program."""
    titles = "kernel programs warps registers spills shared occupancy load store matrix"
    rows = [[*titles.split(), ""]]
    for found, _, programs, warps, _, occupancy, missed in results:
        counts = programs, warps, found.registers, found.spill_bytes, -(-found.shared_memory // KB)
        accesses = "TMA" if found.tma_loads else found.widest_load, found.widest_store
        cells = *counts, f"{occupancy:.0%}", *accesses, found.matrix_instruction or "-"
        rows.append([found.kernel, *map(str, cells), "; ".join(missed)])
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows))
    lines = ([name.ljust(first), *map(str.rjust, cells, widths), end] for name, *cells, end in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.audit", description=__doc__)
    parser.add_argument("--gpu", nargs="+", choices=KNOWN_GPUS, default=["a100", "h100"])
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    arguments = parser.parse_args(argv)
    records = []
    for name in arguments.gpu:
        results, arch = findings(name, arguments.workload), KNOWN_GPUS[name].arch
        print(f"{name} (sm_{arch}), Triton {triton.__version__}. {table.__doc__}")
        print(table(results), end="\n\n", flush=True)
        for finding in results:
            fields = finding._asdict()
            records.append({"gpu": name, "arch": arch, **fields.pop("found")._asdict(), **fields})
    if arguments.json:
        report = {"triton": triton.__version__, "kernels": records}
        write_text(arguments.json, json.dumps(report, indent=1))
    missed = sum(bool(record["misses"]) for record in records)
    print(f"{len(records)} variants, of which {missed} miss their targets")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
