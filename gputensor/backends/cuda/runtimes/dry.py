"""The runtime of a dry run: it has no memory and computes nothing, and counts what it is given."""

import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import triton

from gputensor.backends.cuda import time_model
from gputensor.backends.cuda.compiling.compiler import compile_ahead, compile_launch
from gputensor.backends.cuda.compiling.ptxas import choose_ptxas
from gputensor.backends.cuda.driver import DRIVER_RELEASES
from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import BoundLaunch, Launch, Launcher
from gputensor.core.dtypes import Bytes, Scalar
from gputensor.core.errors import DeviceError, MetaTensorError
from gputensor.core.layout import rounded_up

_ALIGNMENT = 512  # of CuPy's pool


@dataclass
class Counts:
    launches: Counter[str] = field(default_factory=Counter)  # by the kernel's name
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    bytes_moved: int = 0
    flops: int = 0
    graph_replays: int = 0


class DryRuntime:
    can_start_early = False

    def __init__(self, gpu: Gpu, compile_kernels: bool) -> None:
        self.gpu = gpu
        self.counts = Counts()
        self._ended = False
        self._driver_majors = _drivers_to_compile_for(gpu) if compile_kernels else []
        self._next_address = _ALIGNMENT
        if compile_kernels:
            _warn_if_nothing_can_be_kept()

    def end(self) -> None:
        """From now on nothing new can be made, and the counts that were handed out are final."""
        self._ended, self._driver_majors, self.counts = True, [], Counts()

    def allocate(self, nbytes: int) -> tuple[object, int]:
        if self._ended:
            raise DeviceError(
                f"this tensor was made in gt.dry_run({self.gpu.name!r}), which has ended, and has "
                "no values; make it again outside the block"
            )
        address = self._next_address
        self._next_address += rounded_up(nbytes, _ALIGNMENT)
        return object(), address

    def upload(self, array: object, data: Bytes) -> None:
        pass

    def download(self, array: object, start: int, nbytes: int) -> Bytes:
        raise MetaTensorError(
            f"a tensor from gt.dry_run({self.gpu.name!r}) has no values to read; keep printing, "
            "saving, `item()` and ops whose result's shape depends on data out of a dry run"
        )

    def compile_ahead(self, launches: Sequence[Launch]) -> None:
        for major in self._driver_majors:
            compile_ahead(launches, self.gpu, major)

    def prepare(self, launch: Launch) -> Launcher:
        for major in self._driver_majors:
            compile_launch(launch, self.gpu, major)
        return lambda addresses, scalars: self._count(launch, addresses, scalars)

    def capture(self, launches: Sequence[BoundLaunch]) -> Callable[[], None]:
        def replay() -> None:
            self.counts.graph_replays += 1
            for launch in launches:
                self._count(*launch)

        return replay

    def timed(self, work: Callable[[], object]) -> None:
        work()

    def synchronize(self) -> None:
        pass

    def cached_bytes(self) -> int:
        return 0

    def empty_cache(self) -> None:
        pass

    def _count(self, launch: Launch, addresses: Sequence[int], scalars: Sequence[Scalar]) -> None:
        name, moved = launch.kernel.__name__, time_model.bytes_moved(launch, addresses)
        self.counts.launches[name] += 1
        self.counts.seconds[name] += time_model.seconds(launch, self.gpu, moved)
        self.counts.bytes_moved += moved
        self.counts.flops += time_model.flops(launch, scalars)


def _drivers_to_compile_for(gpu: Gpu) -> list[int | None]:
    """A driver for each assembler that a real run may choose, which is in the cache's key."""
    drivers: dict[object, int | None] = {choose_ptxas(gpu.arch): None}
    for major in DRIVER_RELEASES:
        with suppress(DeviceError):  # no real run could start on that driver either
            drivers.setdefault(choose_ptxas(gpu.arch, major), major)
    return list(drivers.values())


def _warn_if_nothing_can_be_kept() -> None:
    """An image that was meant to start warm would otherwise build without a word."""
    folder = Path(triton.knobs.cache.dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warnings.warn(
            f"the kernel cache {folder} cannot be written ({error.strerror}), so the kernels that "
            "are compiled will not be kept; set TRITON_CACHE_DIR",
            stacklevel=6,
        )
