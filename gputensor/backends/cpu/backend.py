"""The CPU backend: hands each primitive's tensors to its NumPy routine as arrays."""

import contextvars
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gputensor.backends.cpu.arrays import ROUTINES, view
from gputensor.backends.cpu.elementwise import routine_of
from gputensor.backends.cpu.memory import LEAST_ALIGNED, aligned_bytes
from gputensor.backends.cpu.prepared import PreparedRoutines
from gputensor.backends.cpu.small_maps import lone_ufunc
from gputensor.core.backend import Reading
from gputensor.core.calls import Call
from gputensor.core.dtypes import Array, Bytes, Scalar
from gputensor.core.layout import TensorSpec
from gputensor.core.primitives import Pointwise, Primitive
from gputensor.core.storage import Storage
from gputensor.core.tensor import TensorImpl

# NumPy keeps its error state in a context variable. Entering a copy of this context costs a tenth
# of what `np.errstate` does, and a copy is needed because only one thread can be in each.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


class CpuBackend:
    def allocate(self, nbytes: int, form: TensorSpec | None) -> tuple[Array, int]:
        if nbytes < LEAST_ALIGNED:
            array = np.empty(form.shape, form.dtype._numpy) if form else np.empty(nbytes, np.uint8)
            return array, 0
        data = aligned_bytes(nbytes)
        return view(data, form.dtype, form.layout) if form else data, 0

    def upload(self, storage: Storage, data: Bytes) -> None:
        storage._bytes()[:] = data

    def download(self, storage: Storage, start: int, nbytes: int) -> Bytes:
        return storage._bytes()[start : start + nbytes].copy()

    def supports(self, primitive: Primitive) -> bool:
        return type(primitive) in ROUTINES

    def run(
        self,
        primitive: Primitive,
        inputs: Sequence[TensorImpl],
        outputs: Sequence[TensorImpl],
        scalars: Sequence[Scalar],
    ) -> None:
        is_map = type(primitive) is Pointwise  # most are, and their routine only looks up this one
        call: list[Any] = (
            [routine_of(primitive)] if is_map else [ROUTINES[type(primitive)], primitive]
        )
        for tensor in (*inputs, *outputs):
            storage, layout, dtype = tensor._storage, tensor._layout, tensor._dtype
            form = storage._form
            if form is not None and form.dtype is dtype and form.layout is layout:
                call.append(storage._array)
            else:
                call.append(view(storage._array, dtype, layout))
        call += scalars
        _QUIET.copy().run(*call)

    def is_plain_array(self, form: TensorSpec) -> bool:
        return form.nbytes < LEAST_ALIGNED

    def routine(self, primitive: Primitive, tensors: Sequence[TensorImpl]) -> tuple[Any, ...]:
        if type(primitive) is Pointwise:
            return _QUIET, lone_ufunc(primitive.program, tensors) or routine_of(primitive)
        return _QUIET, ROUTINES[type(primitive)], primitive

    def prepare(self, calls: Sequence[Call]) -> PreparedRoutines:
        return PreparedRoutines(calls)

    def estimate(self, call: Call) -> float:
        return 0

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
