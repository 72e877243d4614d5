"""Writes down a function's primitives as calls on numbered buffers. Nothing runs."""

import hashlib
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from gputensor.compiler.guards.watching import ANY_NAME, Reads
from gputensor.core.backend import BufferView, Call
from gputensor.core.batched import BatchedStorage
from gputensor.core.collectives import Collective
from gputensor.core.device import Device
from gputensor.core.dtypes import Bytes, Scalar
from gputensor.core.errors import TraceError
from gputensor.core.primitives import MatmulGroup, Primitive, UserKernel
from gputensor.core.program import LoweredExpr
from gputensor.core.tensor import Storage, TensorImpl, new_tensor
from gputensor.core.tracing import Tracer, traced_by
from gputensor.ops.indexing.writes import store
from gputensor.ops.pointwise import functions

_PACKAGE = Path(__file__).parent.parent

# In place of a storage's array until the trace has run. It is not None, which would mean meta.
PENDING = object()


class Recorder(Tracer[Storage, TensorImpl]):
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.sizes: list[int] = []  # of each buffer, in bytes
        self.devices: list[Device] = []
        self.older: dict[int, Storage] = {}  # the buffers that are storage from before the trace
        self.constants: dict[int, bytes] = {}  # those of them that hold uploads, with a hash
        self.recomputations: list[int] = []  # the calls at which one begins
        self.reads = Reads()
        self.values: list[tuple[str, Callable[[], object], object]] = []  # with what each gave
        self._pending: dict[int, weakref.ref[Storage]] = {}
        self._buffers: dict[int, int] = {}  # by the storage's serial number

    def adopt(self, storage: Storage) -> None:
        storage._array = PENDING
        self._pending[self._add_buffer(storage)] = weakref.ref(storage)

    def record(
        self,
        primitive: Primitive,
        inputs: Sequence[TensorImpl],
        outputs: Sequence[TensorImpl],
        scalars: Sequence[Scalar],
    ) -> None:
        refs = (tuple(map(self.ref, tensors)) for tensors in (inputs, outputs))
        self.calls.append(Call(primitive, next(refs), next(refs), tuple(scalars)))

    def upload(self, target: TensorImpl, data: Bytes) -> None:
        """The data is uploaded once, and copied in each call: the function may write to it."""
        with traced_by(None):
            constant = Storage(target.device, data.nbytes)
        target.device._backend.upload(constant, data)
        source = new_tensor(constant, target._layout, target._dtype)
        self.constants[self.ref(source).buffer] = hashlib.sha256(data.data).digest()
        store("tensor", functions.copy, (target,), source)

    def refuse_read(self) -> NoReturn:
        raise TraceError(
            f"gt.compile: {_users_line()} needs a tensor's values, which do not exist while the "
            "function is traced; return the tensor and read it outside, and use mask.pick in "
            "place of an `if` or of indexing by a mask"
        )

    def depend_on_object(self, owner: object) -> None:
        self.reads.touch(owner, {ANY_NAME})
        self.reads.roots[id(owner)] = owner

    def depend_on_value(self, label: str, read: Callable[[], object]) -> None:
        self.values.append((label, read, read()))

    def require_python(self, reason: str) -> None:
        self.reads.opaque = reason

    def depend_on_tensor(self, tensor: TensorImpl) -> None:
        self.ref(tensor)
        self.reads.roots[id(tensor)] = tensor

    def begin_recomputation(self) -> None:
        self.recomputations.append(len(self.calls))

    def ref(self, tensor: TensorImpl) -> BufferView:
        storage = tensor._storage
        buffer = self._buffers.get(storage._serial)
        if buffer is None:
            if storage._array is PENDING:
                raise TraceError("gt.compile: a tensor from another thread's trace has no values")
            buffer = self._add_buffer(storage)
            self.older[buffer] = storage
        return BufferView(buffer, tensor._dtype, tensor._layout)

    def stand_in(self, ref: BufferView) -> TensorImpl:
        """A tensor through which ops can record more calls on a buffer."""
        storage = Storage(self.devices[ref.buffer], self.sizes[ref.buffer], meta=True)
        storage._array, self._buffers[storage._serial] = PENDING, ref.buffer
        tensor: TensorImpl = new_tensor(storage, ref.layout, ref.dtype)
        return tensor

    def survivors(self) -> dict[int, Storage]:
        """The storages made during the trace that something still holds."""
        alive = {buffer: reference() for buffer, reference in self._pending.items()}
        # One that vmap has replaced by a copy for each sample is no longer its buffer.
        return {b: s for b, s in alive.items() if s is not None and type(s) is not BatchedStorage}

    def abandon(self) -> None:
        """Whatever never got its values becomes meta, so that using it is a clear error."""
        for storage in self.survivors().values():
            if storage._array is PENDING:
                storage._array = None

    def _add_buffer(self, storage: Storage) -> int:
        self._buffers[storage._serial] = len(self.sizes)
        self.sizes.append(storage.nbytes)
        self.devices.append(storage.device)
        return len(self.sizes) - 1


def _users_line() -> str:
    for frame in reversed(traceback.extract_stack(sys._getframe())):
        if not Path(frame.filename).is_relative_to(_PACKAGE):
            code = f" (`{frame.line}`)" if frame.line else ""
            return f"line {frame.lineno} of {frame.filename}{code}"
    return "the function"


def name_of_call(call: Call) -> str:
    """The primitive's name, with that of its elementwise program if it has one."""
    primitive = call.primitive
    if isinstance(primitive, Collective):
        return f"Collective({primitive.pattern})"
    if isinstance(primitive, UserKernel):
        return f"UserKernel({primitive.kernel.__name__})"
    if isinstance(primitive, MatmulGroup):
        return f"MatmulGroup({name_of_call(call._replace(primitive=primitive.member))})"
    program = getattr(getattr(primitive, "pointwise", primitive), "program", None)
    detail = (
        program.name if isinstance(program, LoweredExpr) else getattr(primitive, "reduction", "")
    )
    return f"{type(primitive).__name__}({detail})" if detail else type(primitive).__name__
