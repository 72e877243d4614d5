"""Runs the benchmarks beside their peers, and writes results.json, results.md and results.png.

Results are checked before they are timed. OMP_NUM_THREADS sets the threads of both sides.
"""

import argparse
import gc
import sys
import traceback
from pathlib import Path

import torch

import gputensor as gt
from benchmarks.results import Report, describe_machine, table_row
from benchmarks.suites import ANYWHERE, ON_A_GPU

SUITES = ANYWHERE | ON_A_GPU


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; or all")
    parser.add_argument(
        "--match", default="", metavar="TEXT", help="only cases with this in their name"
    )
    parser.add_argument("--smoke", action="store_true", help="the GPU's cases, tiny, on emulated")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="FOLDER")
    arguments = parser.parse_args()
    device = "emulated" if arguments.smoke else gt.default_device().type
    possible = ON_A_GPU if arguments.smoke else SUITES if device == "cuda" else ANYWHERE
    if refused := set(arguments.suites) - set(possible):
        parser.error(f"{refused.pop()!r} does not run on {device}; use {', '.join(possible)}")

    report = Report(describe_machine(device))
    for suite in arguments.suites or possible:
        for name, case in SUITES[suite](device).items():
            if arguments.match not in name:
                continue
            gt.manual_seed(0)
            try:
                for result in case():
                    if arguments.smoke:  # the emulator's speed says nothing of a GPU's
                        report.checked_only.append(result.name)
                    else:
                        report.results.setdefault(suite, []).append(result)
                        print(table_row(result), flush=True)
            except Exception as error:  # the other cases are still worth a GPU's time
                traceback.print_exc()
                report.errors[name] = f"{type(error).__name__}: {error}"
            gc.collect()
            gt.empty_cache()
            torch.cuda.empty_cache()
            if not arguments.smoke:
                report.write(arguments.out)
    report.write(arguments.out)
    missed = sum(each.met is False for rows in report.results.values() for each in rows)
    print(
        f"{len(report.errors)} failed, {missed} targets missed; the results are in {arguments.out}"
    )
    return int(bool(report.errors))


if __name__ == "__main__":
    sys.exit(main())
