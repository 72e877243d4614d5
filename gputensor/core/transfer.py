"""Copies between NumPy arrays and contiguous tensors."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np

from gputensor.core.device import Device
from gputensor.core.dtypes import Array, Bytes, as_dtype, bool_
from gputensor.core.tensor import TensorImpl, empty
from gputensor.core.tracing import tracing


class _Watchers(threading.local):
    active: tuple[Callable[[TensorImpl, Bytes], None], ...] = ()


_watchers = _Watchers()


@contextmanager
def watching_uploads(watcher: Callable[[TensorImpl, Bytes], None]) -> Iterator[None]:
    """Show `watcher` the host data that this thread brings in, which `dispatch` never sees."""
    outer = _watchers.active
    _watchers.active = (*outer, watcher)
    try:
        yield
    finally:
        _watchers.active = outer


def upload(array: Array, device: Device) -> Any:
    """A new tensor with the array's logical values, whatever its strides and byte order."""
    dtype = as_dtype(array.dtype)
    record = empty(array.shape, dtype, device)
    if array.size:
        data = np.ascontiguousarray(array, dtype._numpy).reshape(-1).view(np.uint8)
        if dtype is bool_:  # kernels count on a true byte being 1, and Pillow's is 255
            data = (data != 0).view(np.uint8)
        for watcher in _watchers.active:
            watcher(record, data)
        if tracing.tracer is None:
            device._backend.upload(record._storage, data)
        else:
            tracing.tracer.upload(record, data)
    return record


def download(record: TensorImpl) -> Array:
    """A copy of a contiguous tensor that is not meta."""
    if tracing.tracer is not None:
        tracing.tracer.refuse_read()
    size = record.dtype.size_in_bytes
    start, nbytes = record._layout.offset * size, prod(record.shape) * size
    data = record.device._backend.download(record._storage, start, nbytes)
    return data.view(record.dtype._numpy).reshape(record.shape)
