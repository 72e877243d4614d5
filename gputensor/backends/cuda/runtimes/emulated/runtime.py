"""The runtime of the `emulated` device. Its queue is always empty: work is done when given."""

from functools import partial

from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import Launch, Launcher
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

    def prepare(self, launch: Launch) -> Launcher:
        return partial(interpret, launch, is_allocated=self._heap.holds)

    def synchronize(self) -> None:
        pass

    def cached_bytes(self) -> int:
        return self._heap.quarantined_bytes

    def empty_cache(self) -> None:
        self._heap.shrink_quarantine(0)
