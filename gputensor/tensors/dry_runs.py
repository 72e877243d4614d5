"""Runs code against a GPU that is only described, and counts what it would do there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gputensor.backends.cuda.gpus import KNOWN_GPUS, MEMORY_BYTES
from gputensor.core.device import Device, StandIn, standing_in
from gputensor.core.errors import DeviceError
from gputensor.ops.generator import default_generator

if TYPE_CHECKING:
    from gputensor.backends.cuda.runtimes.dry import Counts, DryRuntime


class DryRunReport:
    """What a `dry_run` has counted since it began, or since `reset()`. Nothing is measured."""

    def __init__(self, device: Device, runtime: DryRuntime) -> None:
        self._ledger, self._runtime = device._ledger, runtime
        self._final: Counts | None = None

    @property
    def launches(self) -> int:
        """The number of kernel launches, those inside CUDA graphs included."""
        return self._counts.launches.total()

    @property
    def kernels(self) -> dict[str, int]:
        """The number of launches of each kernel, by its name, the most frequent first."""
        return dict(self._counts.launches.most_common())

    @property
    def graph_replays(self) -> int:
        """The number of times that a CUDA graph was launched."""
        return self._counts.graph_replays

    @property
    def bytes_moved(self) -> int:
        """Memory traffic, if each launch read its inputs and wrote its outputs once."""
        return self._counts.bytes_moved

    @property
    def flops(self) -> int:
        """The floating-point operations of matrix products and attention."""
        return self._counts.flops

    @property
    def peak_bytes(self) -> int:
        """The most memory that tensors and workspaces held at once."""
        return self._ledger.peak

    @property
    def capacity_bytes(self) -> int:
        """The GPU's memory. A dry run goes on when `peak_bytes` passes it."""
        return MEMORY_BYTES[self._runtime.gpu.name]

    def reset(self) -> None:
        """Count from zero again. The peak starts again from the memory that is held now."""
        counts = self._counts
        counts.launches.clear()
        counts.bytes_moved = counts.flops = counts.graph_replays = 0
        self._ledger.peak = self._ledger.held()

    @property
    def _counts(self) -> Counts:
        return self._final or self._runtime.counts

    def __repr__(self) -> str:
        verdict = "of" if self.peak_bytes <= self.capacity_bytes else "EXCEEDS the GPU's"
        return (
            f"<dry run on {self._runtime.gpu.name}: {self.launches:,} launches, "
            f"{self.bytes_moved:,} bytes moved, {self.flops:,} flops, "
            f"peak {self.peak_bytes:,} {verdict} {self.capacity_bytes:,} bytes>"
        )


@contextmanager
def dry_run(gpu: str, *, compile_kernels: bool = False) -> Iterator[DryRunReport]:
    """Run a block as on that GPU, such as `"h100"`, taking no memory and computing nothing.

    In the block and in this thread, a stand-in is the default device and is what `"cuda"` means.
    Its tensors have no values to read. `compile_kernels` also compiles each kernel that is
    launched into Triton's cache, where a real run finds it. A dry run needs Triton, but no GPU.
    """
    from gputensor.backends.cuda.startup import start_dry

    if not isinstance(gpu, str) or gpu.lower() not in KNOWN_GPUS:
        raise DeviceError(f"dry_run: {gpu!r} is not a known GPU; use {', '.join(KNOWN_GPUS)}")
    device = StandIn("cuda", f"dry {gpu.lower()}")
    runtime = start_dry(device, KNOWN_GPUS[gpu.lower()], compile_kernels)
    report = DryRunReport(device, runtime)
    try:
        with standing_in(device):
            yield report
    finally:
        report._final = runtime.end()
        default_generator._states.pop(device, None)  # or it could no longer be pickled
