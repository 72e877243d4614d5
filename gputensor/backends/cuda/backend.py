"""The CUDA backend: the same code on every runtime."""

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from triton import JITFunction

from gputensor.backends.cuda import planners  # noqa: F401 (planners register themselves)
from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import (
    NO_FAULT,
    VECTOR_BYTES,
    BoundLaunch,
    Const,
    Launch,
    Launcher,
    Operand,
    Runtime,
    error_of,
)
from gputensor.backends.cuda.plan import PLANNERS, Plan, make_plan, operand_like
from gputensor.backends.cuda.time_model import bytes_moved, flops, seconds
from gputensor.backends.cuda.tuning import switch
from gputensor.backends.cuda.tuning.tuner import Tuner
from gputensor.core.backend import Call, LaunchSummary, PreparedCalls, Reading
from gputensor.core.collectives import Collective
from gputensor.core.concurrency import new_lock
from gputensor.core.device import Device
from gputensor.core.dtypes import Bytes, Scalar
from gputensor.core.errors import Error, OutOfMemoryError
from gputensor.core.layout import TensorSpec
from gputensor.core.primitives import Primitive
from gputensor.core.tensor import Place, Storage, TensorImpl

_CACHED_PLANS = 4096
# Scratch held back for a full device, so that an optimizer does not stop between two of its writes.
_SPARE_BYTES = 2**17  # the table of 2,000 parameters with their state


class _PreparedPlan(NamedTuple):
    launchers: list[Launcher]
    scratch_bytes: list[int]
    may_fault: bool


class CudaBackend:
    def __init__(self, device: Device, runtime: Runtime, reads_faults: bool = True) -> None:
        self.device = device
        self.runtime = runtime
        self.tuner = Tuner(runtime)
        self._prepared = lru_cache(maxsize=_CACHED_PLANS)(self._prepare)
        self._fault_record, self._fault_address = runtime.allocate(NO_FAULT.nbytes)
        runtime.upload(self._fault_record, NO_FAULT)
        self._spare, self._spare_address = runtime.allocate(_SPARE_BYTES)
        self._spare_lock = new_lock()
        self._may_have_faulted = False
        self._reads_faults = reads_faults
        switch.BACKENDS.add(self)
        if reads_faults:
            atexit.register(self._report_at_exit, os.getpid())

    def allocate(self, nbytes: int, form: TensorSpec | None) -> tuple[Any, int]:
        return self.runtime.allocate(nbytes)

    def upload(self, storage: Storage, data: Bytes) -> None:
        self.runtime.upload(storage._array, data)

    def download(self, storage: Storage, start: int, nbytes: int) -> Bytes:
        data = self.runtime.download(storage._array, start, nbytes)
        self._raise_fault()
        return data

    def supports(self, primitive: Primitive) -> bool:
        return type(primitive) in PLANNERS

    def run(
        self,
        primitive: Primitive,
        inputs: Sequence[TensorImpl],
        outputs: Sequence[TensorImpl],
        scalars: Sequence[Scalar],
    ) -> None:
        addresses = []
        key: list[Any] = [primitive]
        for tensor in (*inputs, *outputs):
            storage, layout, dtype = tensor._storage, tensor._layout, tensor._dtype
            address, form = storage._address, storage._form
            if form is not None and form.dtype is dtype and form.layout is layout:
                key.append(form)  # which is hashed by identity, and far sooner than a tuple
            else:
                address += layout.offset * dtype.size_in_bytes
                key.append((dtype, layout.shape, layout.strides, not address % VECTOR_BYTES))
            addresses.append(address)
        launchers, scratch_bytes, may_fault = self._prepared(*key)
        addresses.append(self._fault_address)
        if scratch_bytes:
            try:
                scratch = [Storage(self.device, nbytes) for nbytes in scratch_bytes]
            except OutOfMemoryError:
                if may_fault or len(scratch_bytes) > 1 or scratch_bytes[0] > _SPARE_BYTES:
                    raise
                with self._spare_lock:
                    for launcher in launchers:
                        launcher([*addresses, self._spare_address], scalars)
                return
            addresses += [storage._address for storage in scratch]
        try:
            for launcher in launchers:
                launcher(addresses, scalars)
        finally:
            if may_fault:
                self._may_have_faulted = True

    def _prepare(self, primitive: Primitive, *tensors: Any) -> _PreparedPlan:
        if isinstance(primitive, Collective):
            return _PreparedPlan([primitive.launch], [], False)
        # A tensor with its storage's form starts where the runtime put that, so it is aligned.
        operands = [
            operand_like(*((x.dtype, x.shape, x.layout.strides) if type(x) is TensorSpec else x))
            for x in tensors
        ]
        plan = self.tuner.plan(primitive, operands)
        launchers = [self.runtime.prepare(launch) for launch in plan.launches]
        return _PreparedPlan(launchers, plan.scratch_bytes, plan.may_fault)

    def forget_plans(self) -> None:
        self._prepared.cache_clear()

    def prepare(self, calls: Sequence[Call]) -> PreparedCalls[Storage]:
        plan_of = cache(self.tuner.plan)
        plans = [plan_of(call.primitive, _operands(call)) for call in calls]
        if self.tuner.starts_early():
            for plan in set(plans):
                plan.start_early()
        return PreparedLaunches(self, calls, plans)

    def estimate(self, call: Call) -> float:
        return _estimate(self.runtime.gpu, call.primitive, _operands(call))

    def timed(self, work: Callable[[], object]) -> Reading | None:
        return self.runtime.timed(work)

    def synchronize(self) -> None:
        self.runtime.synchronize()
        self._raise_fault()

    def cached_bytes(self) -> int:
        return self.runtime.cached_bytes()

    def empty_cache(self) -> None:
        self.runtime.empty_cache()

    def _raise_fault(self) -> None:
        if not (self._may_have_faulted and self._reads_faults):
            return
        self._may_have_faulted = False
        try:
            record = self.runtime.download(self._fault_record, 0, NO_FAULT.nbytes)
        except BaseException:  # after an interrupt, the next read must still look
            self._may_have_faulted = True
            raise
        site, *details = record.view(np.int64).tolist()
        if site:
            self.runtime.upload(self._fault_record, NO_FAULT)
            raise error_of(site, *details)

    def _report_at_exit(self, owner: int) -> None:
        if os.getpid() != owner:  # a forked child cannot use its parent's GPU
            return
        try:
            self._raise_fault()
        except Error as error:
            print(f"gputensor: an error on {self.device} was never read: {error}", file=sys.stderr)


@lru_cache(maxsize=_CACHED_PLANS)
def _estimate(gpu: Gpu, primitive: Primitive, operands: tuple[Operand, ...]) -> float:
    return plan_seconds(make_plan(gpu, primitive, operands))


def _operands(call: Call) -> tuple[Operand, ...]:
    return tuple(
        operand_like(dtype, shape, strides, not offset * dtype.size_in_bytes % VECTOR_BYTES)
        for _, dtype, (shape, strides, offset) in (*call.inputs, *call.outputs)
    )


# A series of calls, planned and compiled once, that runs launch by launch or as one graph.

# A summary needs addresses only to tell which operands are the same, so it makes some up.
_APART = 2**64


class _PlannedCall(NamedTuple):
    plan: Plan
    launchers: list[Launcher]
    tensors: list[tuple[int, int]]  # each one's buffer, and the bytes into it
    scratch_starts: list[int]
    scalars: Sequence[Scalar]


class PreparedLaunches:
    """`plans` has one entry for each call, and calls that are alike share theirs."""

    def __init__(self, backend: CudaBackend, calls: Sequence[Call], plans: Sequence[Plan]) -> None:
        self._backend, runtime = backend, backend.runtime
        self._may_fault = any(plan.may_fault for plan in plans)
        distinct = dict.fromkeys(plans)
        runtime.compile_ahead([launch for plan in distinct for launch in plan.launches])
        launchers = {plan: list(map(runtime.prepare, plan.launches)) for plan in distinct}

        self._steps: list[_PlannedCall] = []
        scratch_bytes = []
        for call, plan in zip(calls, plans, strict=True):
            tensors = [
                (buffer, layout.offset * dtype.size_in_bytes)
                for buffer, dtype, layout in (*call.inputs, *call.outputs)
            ]
            *starts, total = plan.scratch_starts
            self._steps.append(_PlannedCall(plan, launchers[plan], tensors, starts, call.scalars))
            scratch_bytes.append(total)
        self.scratch_bytes: Sequence[int] = scratch_bytes

    def run(self, places: Sequence[Place], scratch: Sequence[Place]) -> None:
        try:
            for step, addresses in zip(self._steps, self._addresses(places, scratch)):
                for launcher in step.launchers:
                    launcher(addresses, step.scalars)
        finally:
            if self._may_fault:
                self._backend._may_have_faulted = True

    def capture(self, places: Sequence[Place], scratch: Sequence[Place]) -> Callable[[], None]:
        launches = [
            BoundLaunch(launch, addresses, step.scalars)
            for step, addresses in zip(self._steps, self._addresses(places, scratch))
            for launch in step.plan.launches
        ]
        if not launches:
            return lambda: None
        replay, backend = self._backend.runtime.capture(launches), self._backend

        def replay_and_note() -> None:
            try:
                replay()
            finally:
                backend._may_have_faulted = True

        return replay_and_note if self._may_fault else replay

    def summaries(self) -> list[list[LaunchSummary]]:
        return [_summaries(step, self._backend.runtime.gpu) for step in self._steps]

    def _addresses(self, places: Sequence[Place], scratch: Sequence[Place]) -> list[list[int]]:
        """For each call, the address of each of its plan's slots."""
        buffers = [storage._address + start for storage, start in places]
        return [
            [
                *(buffers[buffer] + start for buffer, start in step.tensors),
                self._backend._fault_address,
                *(room[0]._address + room[1] + start for start in step.scratch_starts),
            ]
            for step, room in zip(self._steps, scratch, strict=True)
        ]


def plan_seconds(plan: Plan) -> float:
    """An estimate, with no slot sharing memory with another."""
    addresses = [slot * _APART for slot in range(plan.fault_record.slot + len(plan.scratch_starts))]
    return sum(seconds(x, plan.gpu, bytes_moved(x, addresses)) for x in plan.launches)


def _source(launch: Launch) -> str:
    """The kernel's, after that of any generated function that it is handed."""
    constants = [argument.value for argument in launch.arguments if isinstance(argument, Const)]
    return "\n".join(f.src for f in (*constants, launch.kernel) if isinstance(f, JITFunction))


def _summaries(step: _PlannedCall, gpu: Gpu) -> list[LaunchSummary]:
    addresses = [buffer * _APART + start for buffer, start in step.tensors]
    addresses += [-_APART, *(start - 2 * _APART for start in step.scratch_starts)]
    return [
        LaunchSummary(
            launch.kernel.__name__,
            moved := bytes_moved(launch, addresses),
            flops(launch, step.scalars),
            _source(launch),
            seconds(launch, gpu, moved),
        )
        for launch in step.plan.launches
    ]
