"""Checks gputensor on a real GPU, from a bare checkout and with no network.

    python benchmarks/on_gpu.py [STAGE ...] [--out FOLDER]

Each stage ends within eight minutes and leaves STAGE.log in the folder; summary.json has each one's
outcome. A failed stage does not stop the later ones.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parent.parent
STAGE_SECONDS = 470
PYTHON = [sys.executable, "-u", "-m"]


def stages(out: Path) -> dict[str, list[list[str]]]:
    pytest = [*PYTHON, "pytest", "--device=cuda", "-m", "not hub", "-q", "--tb=short", "-rfE"]
    # Compiling takes most of the time, so every hardware thread helps.
    workers = ["--numprocesses=logical", "--maxprocesses=14", "--dist=worksteal"]
    # Failed calls raise anyway, and libraries make some on purpose, to probe the driver.
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", "--tool"]
    return {
        "doctor": [[*PYTHON, "gputensor", "doctor"]],
        "tests": [[*pytest, *workers, "-p", "no:cacheprovider", "--continue-on-collection-errors"]],
        "sanitizer": [
            [*sanitizer, tool, *PYTHON, "benchmarks.short_pass"]
            for tool in ("memcheck", "racecheck")
        ],
        "ops": [[*PYTHON, "benchmarks", "gpu-ops", f"--out={out / 'ops'}"]],
        "models": [[*PYTHON, "benchmarks", "gpu-models", f"--out={out / 'models'}"]],
        "tune": [[*PYTHON, "benchmarks.tune", f"--out={out / 'tables'}"]],
    }


def run(command: list[str], log: TextIO, deadline: float) -> str:
    print("$", *command, file=log, flush=True)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    try:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    except FileNotFoundError:
        return f"{command[0]} is not on PATH"
    try:
        status = process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        if process.poll() is None:
            stop(process)
    return f"failed with status {status}" if status else "passed"


def stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupt comes first, so that pytest still prints the failures it has found."""
    os.killpg(process.pid, signal.SIGINT)
    try:
        process.wait(8)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> int:
    names = list(stages(Path()))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(names)}; or all")
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-results", metavar="FOLDER")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(names):
        parser.error(f"there is no stage {unknown.pop()!r}; choose from {', '.join(names)}")
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    summary_path = out / "summary.json"
    summary = json.loads(summary_path.read_text()) if summary_path.exists() else {}

    chosen = arguments.stages or names
    for name in chosen:
        start = time.monotonic()
        with (out / f"{name}.log").open("w") as log:
            outcomes = [run(command, log, start + STAGE_SECONDS) for command in stages(out)[name]]
        outcome = next((each for each in outcomes if each != "passed"), "passed")
        summary[name] = {"outcome": outcome, "seconds": round(time.monotonic() - start)}
        summary_path.write_text(json.dumps(summary, indent=2) + "\n")
        tail = (out / f"{name}.log").read_text(errors="replace").splitlines()[-25:]
        print(f"== {name}: {outcome}", *tail, sep="\n", flush=True)
    return int(any(summary[name]["outcome"] != "passed" for name in chosen))


if __name__ == "__main__":
    sys.exit(main())
