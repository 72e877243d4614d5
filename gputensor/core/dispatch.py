"""Where primitives and host data reach a backend, or the tracer."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from math import prod
from typing import Any, TypeAlias

import numpy as np

from gputensor.core.batched import is_batched, refuse_read
from gputensor.core.concurrency import setting
from gputensor.core.device import Device
from gputensor.core.dtypes import Array, Bytes, Scalar, as_dtype, bool_
from gputensor.core.grad_mode import hooking
from gputensor.core.primitives import Primitive
from gputensor.core.tensor import TensorImpl, empty
from gputensor.core.tracing import tracing

Observer: TypeAlias = Callable[
    [Primitive, Sequence[TensorImpl], Sequence[TensorImpl], Sequence[Scalar]], None
]


class _Observers(threading.local):
    active: tuple[Observer, ...] = ()
    must_see_all = False
    of_uploads: tuple[Callable[[TensorImpl, Bytes], None], ...] = ()


_observers = _Observers()


def dispatch(
    primitive: Primitive,
    inputs: Sequence[TensorImpl],
    outputs: Sequence[TensorImpl],
    scalars: Sequence[Scalar] = (),
) -> None:
    """Compute `outputs` on their device. Meta outputs and empty ones need no work."""
    storage = outputs[0]._storage
    if storage._array is None:
        return
    for output in outputs:
        if 0 not in output._layout.shape:
            break
    else:
        return
    for observer in _observers.active:
        observer(primitive, inputs, outputs, scalars)
    if tracing.tracer is None:
        device = storage.device
        (device._started or device._backend).run(primitive, inputs, outputs, scalars)
    else:
        tracing.tracer.record(primitive, inputs, outputs, scalars)


def is_observed() -> bool:
    """Whether an observer must see each primitive, which a replay would hide."""
    return _observers.must_see_all


def observing(observer: Observer, must_see_all: bool = True) -> AbstractContextManager[None]:
    """Show `observer` each primitive that this thread is about to run."""
    active = (*_observers.active, observer)
    return hooking(_observers, active=active, must_see_all=is_observed() or must_see_all)


def watching_uploads(watcher: Callable[[TensorImpl, Bytes], None]) -> AbstractContextManager[None]:
    """Show `watcher` the host data that this thread brings in, which `dispatch` never sees."""
    return setting(_observers, of_uploads=(*_observers.of_uploads, watcher))


def upload(array: Array, device: Device) -> Any:
    """A new tensor with the array's logical values, whatever its strides and byte order."""
    dtype = as_dtype(array.dtype)
    record = empty(array.shape, dtype, device)
    if array.size:
        data = np.ascontiguousarray(array, dtype._numpy).reshape(-1).view(np.uint8)
        if dtype is bool_:  # kernels count on a true byte being 1, and Pillow's is 255
            data = (data != 0).view(np.uint8)
        for watcher in _observers.of_uploads:
            watcher(record, data)
        if tracing.tracer is None:
            device._backend.upload(record._storage, data)
        else:
            tracing.tracer.upload(record, data)
    return record


def download(record: TensorImpl) -> Array:
    """A copy of a contiguous tensor that is not meta."""
    if is_batched(record):
        refuse_read("download")
    if tracing.tracer is not None:
        tracing.tracer.refuse_read()
    size = record.dtype.size_in_bytes
    start, nbytes = record._layout.offset * size, prod(record.shape) * size
    data = record.device._backend.download(record._storage, start, nbytes)
    return data.view(record.dtype._numpy).reshape(record.shape)
