"""Makes a backend's plans, and while tuning is on, times the candidates that planners offer."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gputensor.backends.cuda.compiling.miscompiles import MiscompileError
from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import (
    NO_FAULT,
    Access,
    Argument,
    BoundLaunch,
    CallScalar,
    Operand,
    Pointer,
    Runtime,
    flattened,
)
from gputensor.backends.cuda.plan import Decision, Plan, make_plan, operand_like
from gputensor.backends.cuda.tuning import cache
from gputensor.backends.cuda.tuning.switch import is_tuning
from gputensor.core.dtypes import AnyDType, Array, Bytes, Kind, Scalar, bf16
from gputensor.core.errors import DeviceError
from gputensor.core.layout import Shape, span
from gputensor.core.primitives import Matmul, Primitive

# A rival must take less than this share of the default's time, or the gain may be noise.
_WORTHWHILE = 0.98

EARLY_START = "launches start early"
# A product that is split along its depth: a launch for the tensor cores, then one that needs it.
_PROBE = [operand_like(bf16, (m, n), (n, 1)) for m, n in ((128, 4096), (4096, 128), (128, 128))]


class Tuner:
    """`chosen` has each problem that it has met. Without `uses_cache`, all are timed afresh."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lock = threading.RLock()
        self.chosen: dict[str, str] = {}
        self.uses_cache = True

    def plan(self, primitive: Primitive, operands: Sequence[Operand]) -> Plan:
        """Plans are made before anything is launched or captured, so timing disturbs neither."""
        planned = partial(make_plan, self._runtime.gpu, primitive, operands)
        return self._tuned(planned, operands)

    def starts_early(self) -> bool:
        """Whether a compiled function's launches overlap. One probe decides for all."""
        if not self._runtime.can_start_early:
            return False
        return self._tuned(partial(_probe, self._runtime.gpu), _PROBE).launches[0].early

    def _tuned(self, planned: Callable[..., Plan], operands: Sequence[Operand]) -> Plan:
        plan = planned()
        if not (plan.decisions and is_tuning() and self._has_clock()):
            return plan
        with self._lock:
            for decision in plan.decisions:
                if decision.problem not in self.chosen:
                    self.chosen[decision.problem] = self._decide(decision, planned, operands)
            return planned(self.chosen)

    def _has_clock(self) -> bool:
        return self._runtime.timed(lambda: None) is not None

    def _decide(
        self,
        decision: Decision,
        planned: Callable[[Mapping[str, str]], Plan],
        operands: Sequence[Operand],
    ) -> str:
        gpu, (problem, candidates) = self._runtime.gpu, decision
        if self.uses_cache and (stored := cache.recall(gpu, problem)):
            try:
                self._prepare(planned(self.chosen | {problem: stored}))
            except MiscompileError as error:  # it was timed with another assembler
                _pass_over(stored, error)
                return candidates[0]
            return stored
        plans = {name: planned(self.chosen | {problem: name}) for name in candidates}
        try:
            best = self._race(problem, self._compiled(plans), operands)
        except MemoryError:
            warnings.warn(f"gputensor: no room on {gpu.name} to tune {problem}", stacklevel=2)
            return candidates[0]
        return cache.remember(gpu, problem, best) if self.uses_cache else best

    def _compiled(self, plans: dict[str, Plan]) -> dict[str, Plan]:
        """Those that fit the GPU, as the first must, and are not miscompiled, as one must be."""
        self._runtime.compile_ahead([launch for plan in plans.values() for launch in plan.launches])
        fitting: dict[str, Plan] = {}
        miscompiled: dict[str, MiscompileError] = {}
        for name, plan in plans.items():
            try:
                self._prepare(plan)
            except MiscompileError as error:
                miscompiled[name] = error
            except DeviceError:
                if not (fitting or miscompiled):
                    raise
            else:
                fitting[name] = plan
        for name, refusal in miscompiled.items():
            if not fitting:
                raise refusal
            _pass_over(name, refusal)
        return fitting

    def _prepare(self, plan: Plan) -> None:
        for launch in plan.launches:
            self._runtime.prepare(launch)

    def _race(self, problem: str, plans: dict[str, Plan], operands: Sequence[Operand]) -> str:
        """The fastest of those that give the first one's results."""
        default, *rivals = plans
        bench = Bench(self._runtime, operands, list(plans.values()))
        seconds = dict(zip(plans, bench.seconds(list(plans.values()))))
        faster = [name for name in rivals if seconds[name] < _WORTHWHILE * seconds[default]]
        expected = bench.results(plans[default]) if faster else []
        for name in sorted(faster, key=seconds.__getitem__):
            if bench.agree(bench.results(plans[name]), expected):
                return name
            warnings.warn(
                f"gputensor: tuning passes over {name}, whose results differ from those of "
                f"{default} for {problem}",
                stacklevel=2,
            )
        return default


def _probe(gpu: Gpu, chosen: Mapping[str, str] = {}) -> Plan:
    plan = make_plan(gpu, Matmul(False), _PROBE, chosen)
    plan.decisions.clear()  # any blocks will do
    if plan.choose(EARLY_START, [False, True]):
        plan.start_early()
    return plan


def _pass_over(name: str, error: MiscompileError) -> None:
    warnings.warn(f"gputensor: tuning passes over {name}: {error}", stacklevel=3)


# Runs rival plans for one primitive on made-up tensors, to time them and compare their results.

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
        self, runtime: Runtime, operands: Sequence[Operand], plans: Sequence[Plan]
    ) -> None:
        self._runtime, self._dtypes = runtime, [x.dtype for x in operands]
        leaves = [x for launch in plans[0].launches for x in flattened(launch.arguments)]
        pointers = [leaf for leaf in leaves if isinstance(leaf, Pointer)]
        written = {each.operand.slot for each in pointers if Access.WRITE in each.access}
        self._outputs = [slot for slot in range(len(operands)) if slot in written]
        self._scalars = _scalars(plans[0], leaves)

        self._buffers: list[tuple[Any, int]] = []  # each one's array and its bytes
        self._addresses = []
        for slot, x in enumerate(operands):
            start, size = 0 if x.aligned else 1, x.dtype.size_in_bytes
            count = start + max(span(x.layout), 1)
            self._addresses.append(self._add_buffer(count * size) + start * size)
            if typical := plans[0].typical_inputs.get(slot):
                spaced = np.resize(typical().repeat(x.strides[0] or 1), count).astype(
                    x.dtype._numpy
                )
                runtime.upload(self._buffers[slot][0], np.roll(spaced, start).view(np.uint8))
            elif slot not in written:
                runtime.upload(self._buffers[slot][0], _made_up(x.dtype, x.shape, count, slot))
        self._addresses.append(self._add_buffer(NO_FAULT.nbytes))
        runtime.upload(self._buffers[-1][0], NO_FAULT)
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
