"""What each production kernel compiles to, beside its target. It needs no GPU, and times nothing.

The command fails if a kernel misses a target or a budget in `audit_targets`.
"""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import triton

from benchmarks.audit_targets import BUDGETED_ARCH, fills, misses, off_target, over_budget
from benchmarks.production import WORKLOADS, launches_of
from gputensor.backends.cuda.audit import UNITS, Audit, audit, most_warps, resident_warps
from gputensor.backends.cuda.compiling.compiler import (
    WARP_SIZE,
    Variant,
    compile_ahead,
    compile_launch,
    variant_of,
)
from gputensor.backends.cuda.gpus import KB, KNOWN_GPUS, Gpu
from gputensor.backends.cuda.launch import Const, Launch
from gputensor.io.atomic import write_text


class Finding(NamedTuple):
    """One variant of a kernel. `programs` is that of its largest launch."""

    found: Audit
    name: str  # with that of its epilogue, if it has one
    workloads: list[str]
    programs: int
    warps: int
    resident_warps: int
    occupancy: float
    misses: list[str]


def findings(gpu_name: str, workloads: Iterable[str], with_regions: bool = True) -> list[Finding]:
    gpu = KNOWN_GPUS[gpu_name]
    uses: dict[Variant, list[tuple[str, Launch]]] = {}
    for workload in workloads:
        for launch in launches_of(WORKLOADS[workload], gpu_name):
            uses.setdefault(variant_of(launch), []).append((workload, launch))
    compile_ahead([each[0][1] for each in uses.values()], gpu)
    results = (finding_of(each, gpu, with_regions) for each in uses.values())
    return sorted(results, key=lambda finding: finding.name)


def finding_of(uses: Sequence[tuple[str, Launch]], gpu: Gpu, with_regions: bool = True) -> Finding:
    """For one variant's launches. Regions are counted only if one of them fills the GPU."""
    launch = max((launch for _, launch in uses), key=lambda launch: launch.programs)
    found = audit(launch, gpu, with_regions and fills(launch.programs, gpu))
    warps = compile_launch(launch, gpu).threads // WARP_SIZE  # specialization adds some
    name, resident, missed = _name(launch), resident_warps(found, warps, gpu), misses(found, gpu)
    for use in sorted({f"{workload}: {name}" for workload, x in uses if fills(x.programs, gpu)}):
        missed += off_target(use, found, resident, gpu)
        if with_regions and gpu.arch == BUDGETED_ARCH:
            missed += over_budget(use, found.regions)
    users, occupancy = sorted({workload for workload, _ in uses}), resident / most_warps(gpu)
    missed = list(dict.fromkeys(missed))
    return Finding(found, name, users, launch.programs, warps, resident, occupancy, missed)


def _name(launch: Launch) -> str:
    name, epilogue = launch.kernel.__name__, None
    if "EPILOGUE" in launch.kernel.arg_names:
        epilogue = launch.arguments[launch.kernel.arg_names.index("EPILOGUE")]
    program = getattr(epilogue.value, "__name__", "") if isinstance(epilogue, Const) else ""
    return f"{name} {program.removesuffix('_tile').replace('___', '+')}".rstrip()


def table(results: Iterable[Finding]) -> str:
    """Spills and accesses are in bytes a thread, and shared memory in KB a program."""
    titles = "kernel programs warps registers spills shared occupancy load store matrix"
    rows = [[*titles.split(), ""]]
    for found, name, _, programs, warps, _, occupancy, missed in results:
        counts = programs, warps, found.registers, found.spill_bytes, -(-found.shared_memory // KB)
        accesses = "TMA" if found.tma_loads else found.widest_load, found.widest_store
        cells = *counts, f"{occupancy:.0%}", *accesses, found.matrix_instruction or "-"
        rows.append([name, *map(str, cells), "; ".join(missed)])
    return _aligned(rows)


def region_table(results: Iterable[Finding]) -> str:
    """Counts from the machine code, for one thread and one turn of a loop. They are not times."""
    rows = [["kernel", "region", "work", "instructions", "branches", "stalls", "conflicts", ""]]
    for finding in results:
        for region in finding.found.regions:
            work = f"{region.units:.0f} {UNITS[region.kind]}{'s' * (region.units != 1)}"
            counts = region.instructions, region.branches, region.stall_cycles
            conflicts = f"{region.bank_conflicts:.2f}×" if region.bank_conflicts else "?"
            rows.append([finding.name, region.kind, work, *map(str, counts), conflicts, ""])
    return _aligned(rows)


def _aligned(rows: list[list[str]]) -> str:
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
        print(region_table.__doc__, region_table(results), sep="\n", end="\n\n", flush=True)
        for finding in results:
            fields = finding._asdict()
            found = fields.pop("found")._asdict()
            found["regions"] = [region._asdict() for region in found["regions"]]
            records.append({"gpu": name, "arch": arch, **found, **fields})
    if arguments.json:
        report = {"triton": triton.__version__, "kernels": records}
        write_text(arguments.json, json.dumps(report, indent=1))
    missed = sum(bool(record["misses"]) for record in records)
    print(f"{len(records)} variants, of which {missed} miss their targets")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
