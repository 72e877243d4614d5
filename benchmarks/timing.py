"""How work is checked and timed: warm, interleaved, by the host's clock around a drained queue."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import gputensor as gt
from benchmarks.jobs import turn

Work = Callable[[], object]


class Workload(NamedTuple):
    ours: Work
    theirs: Work


def median_seconds(
    works: Sequence[Work], device: str = "cpu", *, repeats: int = 5, seconds: float = 0.5
) -> list[float]:
    """Each work's time for one call, from repeats of about that many `seconds`."""
    for work in works:
        _seconds_per_call(work, 1, device)
    with turn():
        calls = [1 + int(seconds / _seconds_per_call(work, 1, device)) for work in works]
        rounds = [
            [_seconds_per_call(work, count, device) for work, count in zip(works, calls)]
            for _ in range(repeats)
        ]
    return [statistics.median(times) for times in zip(*rounds)]


def op_seconds(works: Sequence[Work], device: str) -> list[float]:
    """`median_seconds` for single ops. The emulator's times are never shown, so it is brief."""
    brief = device == "emulated"
    return median_seconds(works, device, repeats=1 if brief else 7, seconds=0 if brief else 0.05)


def _seconds_per_call(work: Work, calls: int, device: str) -> float:
    def drain() -> None:
        gt.synchronize()
        if device == "cuda" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()

    drain()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    drain()
    return (time.perf_counter() - start) / calls


def to_torch(x: Any, device: str, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A copy for the peer, which stays on its CPU beside the emulator."""
    values = x.detach().cast_float() if x.dtype is gt.bf16 else x.detach()
    dtype = dtype or (torch.bfloat16 if x.dtype is gt.bf16 else None)
    return torch.from_numpy(values.numpy()).to("cuda" if device == "cuda" else "cpu", dtype)


def check_close(ours: Any, theirs: torch.Tensor, tolerance: float) -> None:
    got, expected = ours.detach().cast_float().numpy(), theirs.detach().float().cpu().numpy()
    if got.shape != expected.shape:
        raise ArithmeticError(f"the results have shapes {got.shape} and {expected.shape}")
    error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise ArithmeticError(f"the results differ by {error:.2g} of their norm")
