"""Times ops beside PyTorch in one run: warm, on random data, results checked first.

A figure is the median of interleaved repeats, by the host's clock around a drained queue.
"""

import argparse
import json
import platform
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gputensor as gt
from benchmarks.rows import Row, rows

REPEATS = 7
SECONDS_PER_REPEAT = 0.05
SCALES = {"cuda": 4096, "cpu": 512, "emulated": 16}

Work = Callable[[], list[Any]]


def both_forms(row: Row, device: str) -> tuple[Work, Work]:
    dtype, their_dtype = (gt.f32, torch.float32) if device == "cpu" else (gt.bf16, torch.bfloat16)

    def theirs_of(x: gt.FloatTensor) -> torch.Tensor:
        values = torch.from_numpy(x.cast_float().numpy())
        return values.to("cuda" if device == "cuda" else "cpu", their_dtype)

    ours = [gt.randn(s, dtype=dtype, device=device, requires_grad=row.backward) for s in row.shapes]
    theirs = [theirs_of(x).requires_grad_(row.backward) for x in ours]
    if not row.backward:
        return lambda: [row.ours(*ours)], lambda: [row.theirs(*theirs)]
    seed = row.ours(*ours).randn_like()
    their_seed = theirs_of(seed)

    def our_gradients() -> list[Any]:
        grads = row.ours(*ours).backward(seed)
        return [grads[x] for x in ours]

    return our_gradients, lambda: list(torch.autograd.grad(row.theirs(*theirs), theirs, their_seed))


def check(ours: Work, theirs: Work, tolerance: float) -> None:
    for mine, peer in zip(ours(), theirs(), strict=True):
        got, expected = mine.cast(gt.f64).numpy(), peer.detach().double().cpu().numpy()
        error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
        if not error <= tolerance:
            raise ArithmeticError(f"the results differ by {error:.2g} of their norm")


def seconds_per_call(work: Work, calls: int, device: str) -> float:
    def drain() -> None:
        gt.synchronize()
        if device == "cuda":
            torch.cuda.synchronize()

    drain()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    drain()
    return (time.perf_counter() - start) / calls


def measure(row: Row, device: str) -> dict[str, float]:
    forms = both_forms(row, device)
    check(*forms, tolerance=1e-4 if device == "cpu" else 2e-2)
    if device == "emulated":  # its speed says nothing about a GPU's
        return {}
    calls = [1 + int(SECONDS_PER_REPEAT / seconds_per_call(work, 3, device)) for work in forms]
    repeats = [
        [seconds_per_call(work, count, device) for work, count in zip(forms, calls)]
        for _ in range(REPEATS)
    ]
    ours, theirs = (statistics.median(times) * 1e6 for times in zip(*repeats))
    return {"gputensor_us": ours, "pytorch_us": theirs, "time_ratio": ours / theirs}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=SCALES, help="emulated checks the rows, untimed")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    arguments = parser.parse_args()
    device = arguments.device or gt.default_device().type
    gt.manual_seed(0)
    chosen = rows(SCALES[device], device)
    hardware = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    versions = {"gputensor": gt.__version__, "torch": torch.__version__, "numpy": np.__version__}
    report: dict[str, Any] = {"device": device, "hardware": hardware, **versions, "rows": {}}
    print(device, hardware, *(f"{name} {version}" for name, version in versions.items()), sep=", ")
    print(f"{'':34}{'gputensor µs':>14}{'PyTorch µs':>14}{'time ratio':>14}")
    failed = False
    for row in chosen:
        try:
            figures = measure(row, device)
        except Exception as error:  # the other rows are still worth a GPU's time
            traceback.print_exc()
            failed, report["rows"][row.name] = True, {"error": str(error)}
        else:
            report["rows"][row.name] = {"shapes": row.shapes, **figures}
            print(f"{row.name:34}" + ("".join(f"{x:14.2f}" for x in figures.values()) or "checked"))
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
