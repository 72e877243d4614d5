"""A series of calls on the CPU. Captured, it has every NumPy view made ahead of time."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import numpy as np

from gputensor.backends.cpu.arrays import ROUTINES, view
from gputensor.backends.cpu.blas import with_serial_blas
from gputensor.core.backend import Array
from gputensor.core.calls import Call, LaunchSummary, Place, Ref
from gputensor.core.fused.chains import MatmulThenMap, MatmulWithRowSums
from gputensor.core.primitives import Matmul


class PreparedRoutines:
    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.scratch_bytes: Sequence[int] = [0] * len(calls)  # NumPy allocates its own

    def run(self, places: Sequence[Place], scratch: Sequence[Place]) -> None:
        self.capture(places, scratch)()

    def capture(self, places: Sequence[Place], scratch: Sequence[Place]) -> Callable[[], None]:
        def array(ref: Ref) -> Array:
            storage, start = places[ref.buffer]
            return view(storage._array, ref.dtype, ref.layout, start)

        routines = [
            partial(ROUTINES[type(primitive)], primitive, *map(array, inputs + outputs), *scalars)
            for primitive, inputs, outputs, scalars in self.calls
        ]

        @np.errstate(all="ignore")
        def replay() -> None:
            for routine in routines:
                routine()

        return partial(with_serial_blas, replay)  # once, and not around each product

    def summaries(self) -> Sequence[Sequence[LaunchSummary]]:
        return [[_summary(call)] for call in self.calls]


def _summary(call: Call) -> LaunchSummary:
    moved = sum(
        dtype.size_in_bytes * prod(size for size, stride in zip(*layout[:2]) if stride)
        for _, dtype, layout in call.inputs + call.outputs
    )
    flops = 0
    if isinstance(call.primitive, Matmul | MatmulThenMap | MatmulWithRowSums):
        flops = 2 * prod(call.inputs[0].layout.shape) * call.inputs[1].layout.shape[-1]
    return LaunchSummary(type(call.primitive).__name__, moved, flops, "")
