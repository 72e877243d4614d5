"""A series of calls, planned and compiled once, that runs launch by launch or as one graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from triton import JITFunction

from gputensor.backends.cuda import time_model
from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import BoundLaunch, Const, Launch, Launcher, Runtime
from gputensor.backends.cuda.plan import Plan
from gputensor.core.backend import Call, LaunchSummary
from gputensor.core.dtypes import Scalar
from gputensor.core.tensor import Place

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

    def __init__(
        self,
        runtime: Runtime,
        calls: Sequence[Call],
        plans: Sequence[Plan],
        fault_address: int,
        note_possible_fault: Callable[[], None],
    ) -> None:
        self._runtime, self._fault_address = runtime, fault_address
        self._note_possible_fault = note_possible_fault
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
                self._note_possible_fault()

    def capture(self, places: Sequence[Place], scratch: Sequence[Place]) -> Callable[[], None]:
        launches = [
            BoundLaunch(launch, addresses, step.scalars)
            for step, addresses in zip(self._steps, self._addresses(places, scratch))
            for launch in step.plan.launches
        ]
        if not launches:
            return lambda: None
        replay, note_possible_fault = self._runtime.capture(launches), self._note_possible_fault

        def replay_and_note() -> None:
            try:
                replay()
            finally:
                note_possible_fault()

        return replay_and_note if self._may_fault else replay

    def summaries(self) -> list[list[LaunchSummary]]:
        return [_summaries(step, self._runtime.gpu) for step in self._steps]

    def _addresses(self, places: Sequence[Place], scratch: Sequence[Place]) -> list[list[int]]:
        """For each call, the address of each of its plan's slots."""
        buffers = [storage._address + start for storage, start in places]
        return [
            [
                *(buffers[buffer] + start for buffer, start in step.tensors),
                self._fault_address,
                *(room[0]._address + room[1] + start for start in step.scratch_starts),
            ]
            for step, room in zip(self._steps, scratch, strict=True)
        ]


def plan_seconds(plan: Plan) -> float:
    """An estimate, with no slot sharing memory with another."""
    addresses = [slot * _APART for slot in range(plan.fault_record.slot + len(plan.scratch_starts))]
    return sum(
        time_model.seconds(x, plan.gpu, time_model.bytes_moved(x, addresses)) for x in plan.launches
    )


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
            moved := time_model.bytes_moved(launch, addresses),
            time_model.flops(launch, step.scalars),
            _source(launch),
            time_model.seconds(launch, gpu, moved),
        )
        for launch in step.plan.launches
    ]
