"""The plain tensor that ops and backends work on. The public classes add only methods."""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING, Any

from gputensor.core.device import Device
from gputensor.core.dtypes import AnyDType, Kind
from gputensor.core.layout import Layout, Shape
from gputensor.core.storage import Storage, form_of

if TYPE_CHECKING:
    from gputensor.core.graph import Node


class Record:
    __slots__ = (
        "__weakref__",
        "_base",
        "_dtype",
        "_id",
        "_layout",
        "_leaf_node",
        "_node",
        "_recorded_writes",
        "_requires_grad",
        "_storage",
    )

    _id: int
    _storage: Storage
    _layout: Layout
    _dtype: AnyDType
    _requires_grad: bool
    _node: Node | None  # the op that gave the present value
    _leaf_node: weakref.ref[Node] | None  # weak, because that node holds this tensor
    _base: Record | None  # for a view, the tensor that its writes are recorded on
    _recorded_writes: int  # on a base their number; on a view, how many of them it knows of

    @property
    def shape(self) -> Shape:
        """The size of each dim."""
        return self._layout.shape

    @property
    def dtype(self) -> AnyDType:
        """The element type."""
        return self._dtype

    @property
    def device(self) -> Device:
        """Where the elements are."""
        return self._storage.device

    @property
    def is_meta(self) -> bool:
        """Whether this tensor has a shape and a dtype but no values."""
        return self._storage._array is None


# The tensors layer puts its public classes here, so that ops build them without importing them.
KIND_CLASSES: dict[Kind, type[Record]] = dict.fromkeys(Kind, Record)

record_ids = itertools.count(1)
_new = object.__new__


def new_record(storage: Storage, layout: Layout, dtype: AnyDType) -> Any:
    """A constant over existing storage. Its class follows `dtype`, which types cannot express."""
    record = _new(KIND_CLASSES[dtype.kind])
    record._id = next(record_ids)
    record._storage = storage
    record._layout = layout
    record._dtype = dtype
    record._requires_grad = False
    record._node = record._leaf_node = record._base = None
    record._recorded_writes = 0
    return record


def empty(shape: Shape, dtype: AnyDType, device: Device, meta: bool = False) -> Any:
    """A contiguous constant whose values are yet to be written."""
    form = form_of(shape, dtype)
    return new_record(Storage(device, form.nbytes, meta, form), form.layout, dtype)


def alias(record: Record, layout: Layout | None = None) -> Any:
    """A constant over the same storage, which the graph knows nothing of."""
    return new_record(record._storage, layout or record._layout, record._dtype)
