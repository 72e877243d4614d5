"""What nodes give at evaluation, and how outside data becomes it.

Most give eager tensors. Sizes stay Python numbers for as long as they can, so that they combine
with any dtype and a reshape by them does not wait for the device.
"""

from typing import Any

from gputensor.core.device import Device, default_device
from gputensor.core.dtypes import AnyDType, Kind, i64
from gputensor.core.errors import KindError, ShapeError
from gputensor.core.layout import Shape
from gputensor.core.record import Record, alias, empty
from gputensor.core.storage import Storage
from gputensor.ops.checks import as_ints, as_scalar, describe
from gputensor.ops.elementwise import cast, copy
from gputensor.ops.host import to_device
from gputensor.symbolic.node import GraphError
from gputensor.tensors.host_data import from_data


class Sizes(tuple[int, ...]):
    """The value of `shape()`."""


def as_tensor(value: Any) -> Any:
    if isinstance(value, Record):
        return value
    return from_data("eval", value, i64 if isinstance(value, Sizes) else None, default_device())


def meta(shape: Shape, dtype: AnyDType) -> Any:
    return empty(shape, dtype, default_device(), meta=True)


def as_pattern(op: str, shape: Any) -> Shape:
    """A shape in which -1 is any size."""
    pattern = as_ints(op, "a size", shape)
    if min(pattern, default=0) < -1:
        raise ShapeError(f"{op}: shape {pattern} has a negative size; only -1, for any, is allowed")
    return pattern


def fits(shape: Shape, pattern: Shape) -> bool:
    return len(shape) == len(pattern) and all(p in (-1, n) for n, p in zip(shape, pattern))


def converted(op: str, data: Any, dtype: AnyDType, device: Device) -> Any:
    """Data in this dtype, outside any graph. Floats may round; nothing truncates or wraps."""
    if dtype.kind is not Kind.FLOAT:
        data = data if isinstance(data, Record) else from_data(op, data, None, Device("cpu"))
        if data.dtype is not dtype and data.numel():
            if data.dtype.kind is not dtype.kind:
                raise KindError(f"{op}: needs values of {dtype}, not {describe(data)}; cast it")
            for extreme in (data.min(), data.max()):
                as_scalar(op, dtype, extreme.item())
    if isinstance(data, Record):
        return to_device(cast(alias(data), dtype), device)
    return from_data(op, data, dtype, device)


class _ReadOnlyStorage(Storage):
    """Every write raises its storage's version before it starts, which this one refuses."""

    __slots__ = ()

    @property
    def _version(self) -> int:
        return 0

    @_version.setter
    def _version(self, version: int) -> None:
        raise GraphError(
            "get_persistent_array gives a read-only tensor; write to a copy(), or to a "
            "variable's get_persistent_array_mut()"
        )


def read_only_copy(x: Record) -> Any:
    snapshot = copy(alias(x))
    snapshot._storage.__class__ = _ReadOnlyStorage
    return snapshot
