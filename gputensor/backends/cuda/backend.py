"""The CUDA backend: the same code on every runtime."""

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from gputensor.backends.cuda import planners  # noqa: F401 (planners register themselves)
from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import NO_FAULT, VECTOR_BYTES, Launcher, Runtime, error_of
from gputensor.backends.cuda.plan import PLANNERS, Signature, make_plan
from gputensor.backends.cuda.prepared import PreparedLaunches, plan_seconds
from gputensor.backends.cuda.tuning import switch
from gputensor.backends.cuda.tuning.tuner import Tuner
from gputensor.core.backend import BufferView, Call, PreparedCalls, Reading
from gputensor.core.concurrency import new_lock
from gputensor.core.device import Device
from gputensor.core.dtypes import Bytes, Scalar
from gputensor.core.errors import Error, OutOfMemoryError
from gputensor.core.layout import TensorSpec
from gputensor.core.primitives import Primitive
from gputensor.core.ranks import Collective
from gputensor.core.tensor import Storage, TensorImpl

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
                key.append(form)  # which is hashed by identity, and far sooner than a signature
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

    def _prepare(self, primitive: Primitive, *tensors: Signature | TensorSpec) -> _PreparedPlan:
        if isinstance(primitive, Collective):
            return _PreparedPlan([primitive.launch], [], False)
        # A tensor with its storage's form starts where the runtime put that, so it is aligned.
        signatures = [
            (x.dtype, x.shape, x.layout.strides, True) if isinstance(x, TensorSpec) else x
            for x in tensors
        ]
        plan = self.tuner.plan(primitive, signatures)
        launchers = [self.runtime.prepare(launch) for launch in plan.launches]
        return _PreparedPlan(launchers, plan.scratch_bytes, plan.may_fault)

    def forget_plans(self) -> None:
        self._prepared.cache_clear()

    def prepare(self, calls: Sequence[Call]) -> PreparedCalls[Storage]:
        plan_of = cache(self.tuner.plan)
        plans = [
            plan_of(call.primitive, tuple(map(_signature, (*call.inputs, *call.outputs))))
            for call in calls
        ]
        if self.tuner.starts_early():
            for plan in set(plans):
                plan.start_early()
        return PreparedLaunches(
            self.runtime, calls, plans, self._fault_address, self._note_possible_fault
        )

    def estimate(self, call: Call) -> float:
        signatures = tuple(map(_signature, (*call.inputs, *call.outputs)))
        return _estimate(self.runtime.gpu, call.primitive, signatures)

    def timed(self, work: Callable[[], object]) -> Reading | None:
        return self.runtime.timed(work)

    def synchronize(self) -> None:
        self.runtime.synchronize()
        self._raise_fault()

    def cached_bytes(self) -> int:
        return self.runtime.cached_bytes()

    def empty_cache(self) -> None:
        self.runtime.empty_cache()

    def _note_possible_fault(self) -> None:
        self._may_have_faulted = True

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
def _estimate(gpu: Gpu, primitive: Primitive, signatures: tuple[Signature, ...]) -> float:
    return plan_seconds(make_plan(gpu, primitive, signatures))


def _signature(ref: BufferView) -> Signature:
    shape, strides, offset = ref.layout
    return ref.dtype, shape, strides, not offset * ref.dtype.size_in_bytes % VECTOR_BYTES
