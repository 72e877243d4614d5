"""A series of calls on the CPU. Captured, it has every NumPy view made ahead of time."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import numpy as np

from gputensor.backends.cpu.arrays import ROUTINES, view
from gputensor.backends.cpu.threads import with_serial_blas
from gputensor.core import primitives as prims
from gputensor.core.backend import BufferView, Call, LaunchSummary
from gputensor.core.dtypes import Array
from gputensor.core.tensor import Place


class PreparedRoutines:
    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.scratch_bytes: Sequence[int] = [0] * len(calls)  # NumPy allocates its own

    def run(self, places: Sequence[Place], scratch: Sequence[Place]) -> None:
        self.capture(places, scratch)()

    def capture(self, places: Sequence[Place], scratch: Sequence[Place]) -> Callable[[], None]:
        def array(ref: BufferView) -> Array:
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
    return LaunchSummary(type(call.primitive).__name__, moved, 2 * _multiply_adds(call), "")


def _multiply_adds(call: Call) -> int:
    inputs, outputs = ([ref.layout.shape for ref in refs] for refs in (call.inputs, call.outputs))
    match call.primitive:
        case prims.Matmul() | prims.MatmulThenPointwise() | prims.MatmulWithRowSums():
            return prod(inputs[0]) * inputs[1][-1]
        case prims.Convolution():
            return prod(outputs[0]) * prod(inputs[1][1:])
        case prims.TransposedConvolution():
            return prod(inputs[0]) * prod(inputs[1][1:])
        case prims.ConvolutionWeightGradient():
            return prod(inputs[1]) * prod(outputs[0][1:])
        case prims.Attention(form) | prims.AttentionBackward(form):
            (*heads, queries, width), (*_, keys, value_width) = inputs[0], inputs[2]
            scores = queries * keys
            if form.causal and not form.offset_on_device:
                ends = np.arange(queries) + 1 + int(call.scalars[1])
                starts = 0 if form.window is None else (ends - form.window).clip(0, keys)
                scores = int((ends.clip(0, keys) - starts).sum())
            elif form.window is not None:
                scores = queries * min(form.window, keys)
            of_keys, of_values = (1, 1) if isinstance(call.primitive, prims.Attention) else (3, 2)
            return prod(heads) * scores * (of_keys * width + of_values * value_width)
    return 0
