"""The runtime of the `emulated` device. Its queue is always empty: work is done when given."""

from collections.abc import Callable, Sequence
from functools import partial

from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import BoundLaunch, Launch, Launcher
from gputensor.backends.cuda.runtimes.compiler import compile_launch
from gputensor.backends.cuda.runtimes.emulated.interpreter import interpret
from gputensor.backends.cuda.runtimes.emulated.memory import Heap
from gputensor.core.backend import Bytes


class EmulatedRuntime:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._heap = Heap()

    def allocate(self, nbytes: int) -> tuple[Bytes, int]:
        return self._heap.allocate(nbytes)

    def upload(self, array: Bytes, data: Bytes) -> None:
        array[:] = data

    def download(self, array: Bytes, start: int, nbytes: int) -> Bytes:
        return array[start : start + nbytes].copy()

    def compile_ahead(self, launches: Sequence[Launch]) -> None:
        pass

    def prepare(self, launch: Launch) -> Launcher:
        if launch.by_user:  # the interpreter accepts code that the compiler refuses
            compile_launch(launch, self.gpu)
        return partial(interpret, launch, is_allocated=self._heap.holds)

    def capture(self, launches: Sequence[BoundLaunch]) -> Callable[[], None]:
        def replay() -> None:
            for launch in launches:
                interpret(*launch, is_allocated=self._heap.holds)

        return replay

    def timed(self, work: Callable[[], object]) -> None:
        work()

    def synchronize(self) -> None:
        pass

    def cached_bytes(self) -> int:
        return self._heap.quarantined_bytes

    def empty_cache(self) -> None:
        self._heap.shrink_quarantine(0)
