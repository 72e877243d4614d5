"""The CPU backend: hands each primitive's tensors to its NumPy routine as arrays."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from gputensor.backends.cpu.arrays import ROUTINES, view
from gputensor.backends.cpu.prepared import PreparedRoutines
from gputensor.core.backend import Array, Bytes, Reading
from gputensor.core.calls import Call
from gputensor.core.dtypes import Scalar
from gputensor.core.primitives import Primitive
from gputensor.core.record import Record
from gputensor.core.storage import Storage


class CpuBackend:
    def allocate(self, nbytes: int) -> tuple[Bytes, int]:
        return np.empty(nbytes, np.uint8), 0

    def upload(self, storage: Storage, data: Bytes) -> None:
        storage._array[:] = data

    def download(self, storage: Storage, start: int, nbytes: int) -> Bytes:
        data: Bytes = storage._array[start : start + nbytes].copy()
        return data

    def supports(self, primitive: Primitive) -> bool:
        return type(primitive) in ROUTINES

    @np.errstate(all="ignore")
    def run(
        self,
        primitive: Primitive,
        inputs: Sequence[Record],
        outputs: Sequence[Record],
        scalars: Sequence[Scalar],
    ) -> None:
        ROUTINES[type(primitive)](primitive, *map(_view, inputs), *map(_view, outputs), *scalars)

    def prepare(self, calls: Sequence[Call]) -> PreparedRoutines:
        return PreparedRoutines(calls)

    def timed(self, work: Callable[[], object]) -> Reading:
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        return lambda: seconds

    def synchronize(self) -> None:
        """NumPy has finished by the time it returns."""

    def cached_bytes(self) -> int:
        return 0

    def empty_cache(self) -> None:
        """Freed arrays go straight back to the system's allocator."""


def _view(record: Record) -> Array:
    return view(record._storage._array, record._dtype, record._layout)
