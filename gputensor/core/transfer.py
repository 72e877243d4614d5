"""Copies between NumPy arrays and contiguous tensors."""

from math import prod
from typing import Any

import numpy as np

from gputensor.core.backend import Array
from gputensor.core.device import Device
from gputensor.core.dtypes import as_dtype
from gputensor.core.record import Record, empty


def upload(array: Array, device: Device) -> Any:
    """A new tensor with the array's logical values, whatever its strides and byte order."""
    dtype = as_dtype(array.dtype)
    record = empty(array.shape, dtype, device)
    if array.size:
        flat = np.ascontiguousarray(array, dtype._numpy).reshape(-1)
        device._backend.upload(record._storage, flat.view(np.uint8))
    return record


def download(record: Record) -> Array:
    """A copy of a contiguous tensor that is not meta."""
    size = record.dtype.size_in_bytes
    start, nbytes = record._layout.offset * size, prod(record.shape) * size
    data = record.device._backend.download(record._storage, start, nbytes)
    return data.view(record.dtype._numpy).reshape(record.shape)
