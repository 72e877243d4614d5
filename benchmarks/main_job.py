"""Runs `gputensor train` on the GPU and on the CPU, compares the losses, and writes results.md.

A seed gives the same weights and batches on every device, so the first losses agree closely.
Later, rounding sends the runs apart, and they need only end about as well.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gputensor.io.atomic import write_text

_TINY = ["--width=16", "--layers=1", "--context=8", "--batch=4", "--steps=3"]
_FIRST_STEPS = 10
# On the CPU, bf16 is 0.0014 from f32 in the first steps. Other first weights end 0.07 away.
_FIRST_TOLERANCES = {"f32": 1e-3, "bf16": 1e-2}
_LAST_TOLERANCE = 0.15

Log = list[dict[str, Any]]


class RunError(Exception):
    pass


def train(out: Path, name: str, device: str, dtype: str, flags: list[str]) -> Log:
    """The command's output and losses stay in `out`."""
    losses, printed = out / f"{name}.jsonl", out / f"{name}.txt"
    losses.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder, printed.open("w") as output:
        command = [sys.executable, "-m", "gputensor", "train", f"--device={device}", *flags]
        command += [f"--dtype={dtype}", f"--log={losses}", f"--out={folder}/run"]
        status = subprocess.run(command, stdout=output, stderr=output).returncode
    if status:
        said = printed.read_text("utf-8", "replace").strip().rpartition("\n")[2]
        raise RunError(f"status {status}: {said} (see {printed.name})")
    return [json.loads(line) for line in losses.read_text().splitlines()]


def losses_of(log: Log) -> list[tuple[float, float | None]]:
    """A line also has the measured speed, which never repeats."""
    return [(line["loss"], line.get("val_loss")) for line in log]


def compared(log: Log, on_cpu: Log, dtype: str) -> tuple[bool, str]:
    gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(log[:_FIRST_STEPS], on_cpu))
    last, cpu_last = log[-1]["val_loss"], on_cpu[-1]["val_loss"]
    is_near = gap <= _FIRST_TOLERANCES[dtype] and abs(last - cpu_last) <= _LAST_TOLERANCE
    return is_near, (
        f"the loss goes from {log[0]['loss']:.4f} to {last:.4f} (validation) in {len(log)} steps, "
        f"and on the CPU to {cpu_last:.4f}; the first steps are within {gap:.1e} of the CPU's"
    )


def findings(out: Path, device: str, flags: list[str]) -> Iterator[tuple[bool, str]]:
    """All runs start at once. They are not timed."""
    runs = {"cpu": ("cpu", "f32"), "f32": (device, "f32"), "bf16": (device, "bf16")}
    runs["f32-again"] = runs["f32"]
    with ThreadPoolExecutor(len(runs)) as pool:
        started = {name: pool.submit(train, out, name, *run, flags) for name, run in runs.items()}
        logs: dict[str, Log] = {}
        for name, run in started.items():
            title = "`gputensor train` on {} in {}".format(*runs[name])
            try:
                logs[name] = run.result()
            except RunError as error:
                yield False, f"{title} ended with {error}"
                continue
            if name == "f32-again" and "f32" in logs:
                same = losses_of(logs[name]) == losses_of(logs["f32"])
                yield same, f"a second run in f32 gives {'the same' if same else 'other'} losses"
            elif name in _FIRST_TOLERANCES and "cpu" in logs:
                is_near, text = compared(logs[name], logs["cpu"], name)
                yield is_near, f"{title}: {text}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--smoke", action="store_true", help="three tiny steps, on emulated")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    device, flags = ("emulated", _TINY) if arguments.smoke else ("cuda", [])
    lines, all_good = [], True
    for is_good, text in findings(arguments.out, device, flags):
        all_good &= is_good
        lines.append(f"- {'Good' if is_good else 'Failed'}: {text}\n")
        print(lines[-1], end="", flush=True)
        write_text(arguments.out / "results.md", "".join(lines))
    return int(not all_good)


if __name__ == "__main__":
    sys.exit(main())
