"""Compares the time model's estimates for bf16 `x @ w.T` with times that cuBLAS was measured at.

    pip install --no-deps --target measured aiconfigurator-core==0.12.0 pyarrow
    PYTHONPATH=measured python -m benchmarks.time_model h100 \\
        measured/aiconfigurator_core/systems/data/h100_sxm/gemm/trtllm/*/gemm_perf.parquet

The estimates are for our kernels, so a ratio a little above 1 is right.
"""

import argparse
import bisect
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gputensor.backends.cuda import planners  # noqa: F401 (planners register themselves)
from gputensor.backends.cuda.backend import plan_seconds
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.plan import make_plan, operand_like
from gputensor.core.dtypes import bf16
from gputensor.core.primitives import Matmul

_EDGES = (1e-5, 1e-4, 1e-3)
_BANDS = ("under 10 µs", "10 to 100 µs", "0.1 to 1 ms", "over 1 ms")


def estimated_seconds(gpu: str, m: int, n: int, k: int) -> float:
    layouts = ((m, k), (k, 1)), ((k, n), (1, k)), ((m, n), (n, 1))
    operands = [operand_like(bf16, shape, strides) for shape, strides in layouts]
    return plan_seconds(make_plan(KNOWN_GPUS[gpu], Matmul(False), operands))


def table(gpu: str, measured: Iterable[tuple[int, int, int, float]]) -> Iterator[str]:
    """Each of `measured` is m, n, k and seconds."""
    ratios: dict[str, list[float]] = {band: [] for band in _BANDS}
    for m, n, k, seconds in measured:
        band = _BANDS[bisect.bisect(_EDGES, seconds)]
        ratios[band].append(estimated_seconds(gpu, m, n, k) / seconds)
    yield "| Measured time | Products | Estimate ÷ measured: median | 10th to 90th percentile |"
    yield "|---|---|---|---|"
    for band, found in ratios.items():
        if found:
            low, median, high = np.percentile(found, [10, 50, 90])
            yield f"| {band} | {len(found):,} | {median:.2f} | {low:.2f} to {high:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gpu", choices=KNOWN_GPUS)
    parser.add_argument("file", type=Path, help="with m, n, k, gemm_dtype, and latency in ms")
    arguments = parser.parse_args()
    from pyarrow import parquet  # no extra brings it

    rows = parquet.read_table(arguments.file).to_pylist()
    halves = (row for row in rows if "float16" in row["gemm_dtype"])
    measured = ((row["m"], row["n"], row["k"], row["latency"] / 1e3) for row in halves)
    print(*table(arguments.gpu, measured), sep="\n")


if __name__ == "__main__":
    main()
