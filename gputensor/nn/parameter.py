"""Parameters. Stored pickles name `restore` by this module's path, so neither may ever move."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, final

from gputensor.core.concurrency import setting
from gputensor.core.device import Device, DeviceLike, default_device
from gputensor.core.dtypes import DTypeLike, Kind, f32
from gputensor.core.errors import KindError
from gputensor.core.tensor import TensorImpl, alias, empty
from gputensor.ops.checks import as_shape, check_tensor, dtype_of_kind
from gputensor.ops.pointwise.elementwise import copy
from gputensor.tensors import FloatTensor


class _Building(threading.local):
    meta = False


building = _Building()


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Make every Parameter that this thread creates a meta tensor, for `load_state_dict` to fill.

    The layers and `nn.init` then allocate nothing and draw nothing; in `Parameter(data)` the data
    is dropped at once. Buffers keep their values, so those that no checkpoint holds are ready.
    """
    with setting(building, meta=True):
        yield


@final
class Parameter(FloatTensor):
    """A Float tensor that a Module trains: a contiguous copy of `data`, and a leaf.

    Ops on it give plain tensors. To tie weights, assign one Parameter to several attributes.
    """

    __slots__ = ()

    # Typed as its base, or `weight * x` would demand that x be a Parameter too.
    def __new__(cls, data: FloatTensor, requires_grad: bool = True) -> FloatTensor:  # type: ignore[misc]
        check_tensor("Parameter", data, Kind.FLOAT, "data")
        if isinstance(data, Parameter) or isinstance(data._base, Parameter):
            raise KindError(
                "Parameter: data is a Parameter or a view of one; to tie weights assign that "
                "Parameter itself, and for separate ones pass data.copy()"
            )
        if building.meta:
            return restore(empty(data.shape, data.dtype, data.device, meta=True), requires_grad)
        return restore(copy(alias(data)), requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return restore(copy(alias(self)), self._requires_grad)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.detach(), self._requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


def restore(values: FloatTensor, requires_grad: bool) -> FloatTensor:
    """A Parameter over the memory of `values`, which nothing else may hold."""
    parameter = alias(values)
    parameter.__class__ = Parameter
    parameter._requires_grad = bool(requires_grad)
    return parameter


def unwritten(
    layer: str, shape: tuple[int, ...], device: DeviceLike | None, dtype: DTypeLike | None
) -> FloatTensor:
    """A Parameter for a layer's `reset_parameters` to fill."""
    chosen = dtype_of_kind(layer, f32 if dtype is None else dtype, Kind.FLOAT)
    place = default_device() if device is None else Device(device)
    return restore(empty(as_shape(layer, shape), chosen, place, building.meta), True)


def rebind(parameter: TensorImpl, values: TensorImpl) -> None:
    """Give a Parameter the dtype, device and memory of `values`. It stays the same object."""
    # Whoever remembers a version, as an optimizer does, must see this as a write.
    values._storage._version = parameter._storage._version + 1
    parameter._storage, parameter._layout = values._storage, values._layout
    parameter._dtype, parameter._leaf_node = values._dtype, None
