"""Runs rival plans for one primitive on made-up tensors, to time them and compare their results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gputensor.backends.cuda import faults
from gputensor.backends.cuda.launch import (
    Access,
    Argument,
    BoundLaunch,
    CallScalar,
    Pointer,
    Runtime,
    flattened,
)
from gputensor.backends.cuda.plan import Plan, Signature
from gputensor.core.backend import Array, Bytes
from gputensor.core.dtypes import AnyDType, Kind, Scalar
from gputensor.core.layout import Layout, Shape, span

REPEATS = 4  # in one graph, so that the host's speed does not count
ROUNDS = 3

_PATTERN_LENGTH = 65_521  # a prime, so that no two rows of a likely width are the same
_POISON_BYTE = 0xFF  # NaN in every float type
_COMPARED_AT_ONCE = 1 << 20

# Of the largest value, by the bytes of the narrowest Float involved. Sums differ in their order.
_TOLERANCES = {2: 2.0**-6, 4: 1e-4, 8: 1e-10}


class Bench:
    """Its memory is its own, the fault record included. Raises MemoryError if there is no room."""

    def __init__(
        self, runtime: Runtime, signatures: Sequence[Signature], plans: Sequence[Plan]
    ) -> None:
        self._runtime, self._dtypes = runtime, [dtype for dtype, *_ in signatures]
        leaves = [x for launch in plans[0].launches for x in flattened(launch.arguments)]
        pointers = [leaf for leaf in leaves if isinstance(leaf, Pointer)]
        written = {each.operand.slot for each in pointers if Access.WRITE in each.access}
        self._outputs = [slot for slot in range(len(signatures)) if slot in written]
        self._scalars = _scalars(plans[0], leaves)

        self._buffers: list[tuple[Any, int]] = []  # each one's array and its bytes
        self._addresses = []
        for slot, (dtype, shape, strides, aligned) in enumerate(signatures):
            start = 0 if aligned else 1
            count = start + max(span(Layout(shape, strides, 0)), 1)
            address = self._add_buffer(count * dtype.size_in_bytes)
            self._addresses.append(address + start * dtype.size_in_bytes)
            if slot not in written:
                runtime.upload(self._buffers[slot][0], _made_up(dtype, shape, count, slot))
        self._addresses.append(self._add_buffer(faults.NO_FAULT.nbytes))
        runtime.upload(self._buffers[-1][0], faults.NO_FAULT)
        self._scratch = self._add_buffer(max(plan.scratch_starts[-1] for plan in plans))

    def seconds(self, plans: Sequence[Plan]) -> list[float]:
        """Each one's best round. They take turns, as a GPU's clock rate drifts."""
        replays = [self._runtime.capture(self._bound(plan) * REPEATS) for plan in plans]
        for replay in replays:
            replay()  # a graph's first launch uploads it
        rounds = [[self._time(replay) for replay in replays] for _ in range(ROUNDS)]
        return [min(times) / REPEATS for times in zip(*rounds)]

    def results(self, plan: Plan) -> list[Bytes]:
        outputs = [self._buffers[slot] for slot in self._outputs]
        for array, nbytes in (*outputs, self._buffers[-1]):  # nothing is left of an earlier run
            self._runtime.upload(array, np.full(nbytes, _POISON_BYTE, np.uint8))
        for launch, addresses, scalars in self._bound(plan):
            self._runtime.prepare(launch)(addresses, scalars)
        return [self._runtime.download(array, 0, nbytes) for array, nbytes in outputs]

    def agree(self, results: Sequence[Bytes], expected: Sequence[Bytes]) -> bool:
        sizes = [dtype.size_in_bytes for dtype in self._dtypes if dtype.kind is Kind.FLOAT]
        tolerance = _TOLERANCES[min(sizes, default=8)]
        for slot, got, wanted in zip(self._outputs, results, expected, strict=True):
            dtype = self._dtypes[slot]
            if np.array_equal(got, wanted):
                continue
            if dtype.kind is not Kind.FLOAT:
                return False
            if not _close(got.view(dtype._numpy), wanted.view(dtype._numpy), tolerance):
                return False
        return True

    def _add_buffer(self, nbytes: int) -> int:
        array, address = self._runtime.allocate(nbytes or 1)
        self._buffers.append((array, nbytes or 1))
        return address

    def _bound(self, plan: Plan) -> list[BoundLaunch]:
        addresses = [*self._addresses, *(self._scratch + at for at in plan.scratch_starts)]
        return [BoundLaunch(launch, addresses, self._scalars) for launch in plan.launches]

    def _time(self, replay: Callable[[], None]) -> float:
        reading = self._runtime.timed(replay)
        assert reading is not None
        return reading()


def _scalars(plan: Plan, arguments: Sequence[Argument]) -> list[Scalar]:
    values: dict[int, Scalar] = {
        each.index: 0.125 if each.dtype.kind is Kind.FLOAT else 1
        for each in arguments
        if isinstance(each, CallScalar)
    }
    values |= plan.typical_scalars
    return [values.get(index, 0) for index in range(max(values, default=-1) + 1)]


def _made_up(dtype: AnyDType, shape: Shape, count: int, seed: int) -> Bytes:
    """Random, as tensor cores run faster on zeros. A lone Int is a position, and hides no key."""
    rng = np.random.default_rng(seed)
    if dtype.kind is Kind.FLOAT:
        pattern: Array = rng.uniform(-1, 1, _PATTERN_LENGTH)
    elif dtype.kind is Kind.INT and not shape:
        pattern = np.array([dtype._int_range[-1] // 2])
    else:
        pattern = rng.integers(0, 2, _PATTERN_LENGTH)
    return np.resize(pattern.astype(dtype._numpy), count).view(np.uint8)


def _close(got: Array, wanted: Array, tolerance: float) -> bool:
    for start in range(0, wanted.size, _COMPARED_AT_ONCE):
        with np.errstate(invalid="ignore"):
            a, b = (x[start : start + _COMPARED_AT_ONCE].astype(np.float64) for x in (got, wanted))
        largest = np.abs(b[np.isfinite(b)]).max(initial=0)
        if not np.allclose(a, b, rtol=0, atol=tolerance * largest, equal_nan=True):
            return False
    return True
