"""The plain tensor that ops and backends work on, and its node in the graph.

The public classes add only methods.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from gputensor.core.device import Device
from gputensor.core.dtypes import AnyDType, Kind
from gputensor.core.layout import Layout, Shape, spec_of
from gputensor.core.storage import Storage


class MovedFrom(NamedTuple):
    """What `to_device` cut a leaf off from, through any number of moves."""

    needs_gradient: str | None  # describes the original, if it is sure to need a gradient
    originals: tuple[weakref.ref[TensorImpl], ...]

    def living(self) -> list[TensorImpl]:
        return [x for reference in self.originals if (x := reference()) is not None]


class TensorImpl:
    __slots__ = (
        "__weakref__",
        "_base",
        "_dtype",
        "_id",
        "_layout",
        "_leaf_node",
        "_moved_from",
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
    _moved_from: MovedFrom | None
    _base: TensorImpl | None  # for a view, the tensor that its writes are recorded on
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


class Node:
    """A recorded op or a leaf: its tensor's `id`, `shape` and `dtype`, a `name`, and `inputs`."""

    __slots__ = (
        "__weakref__",
        "_edges",
        "_leaf",
        "_saved",
        "_sequence",
        "_vjp",
        "dtype",
        "id",
        "name",
        "shape",
    )

    id: int
    name: str
    shape: Shape
    dtype: AnyDType
    _edges: Sequence[Node | None]
    _sequence: int
    _leaf: TensorImpl | None
    _vjp: Callable[..., Sequence[Any]] | None  # a `graph.Vjp`
    _saved: Sequence[object]

    @property
    def inputs(self) -> tuple[Node, ...]:
        """The nodes of those inputs that require grad."""
        return tuple(edge for edge in self._edges if edge is not None)

    def __repr__(self) -> str:
        return f"Node({self.name}, id={self.id}, shape={self.shape}, dtype={self.dtype})"


# The tensors layer puts its public classes here, so that ops build them without importing them.
KIND_CLASSES: dict[Kind, type[TensorImpl]] = dict.fromkeys(Kind, TensorImpl)

# Methods that give or take another kind are generic in these, and the public classes bind them.
AnyKind = TypeVar("AnyKind", bound=TensorImpl)
Floats = TypeVar("Floats", bound=TensorImpl)
Ints = TypeVar("Ints", bound=TensorImpl)
Bools = TypeVar("Bools", bound=TensorImpl)

tensor_ids = itertools.count(1)
_new = object.__new__


def new_tensor(storage: Storage, layout: Layout, dtype: AnyDType) -> Any:
    """A constant over existing storage. Its class follows `dtype`, which types cannot express."""
    record = _new(KIND_CLASSES[dtype.kind])
    record._id = next(tensor_ids)
    record._storage = storage
    record._layout = layout
    record._dtype = dtype
    record._requires_grad = False
    record._node = record._leaf_node = record._base = record._moved_from = None
    record._recorded_writes = 0
    return record


def empty(shape: Shape, dtype: AnyDType, device: Device, meta: bool = False) -> Any:
    """A contiguous constant whose values are yet to be written."""
    form = spec_of(shape, dtype)
    return new_tensor(Storage(device, form.nbytes, meta, form), form.layout, dtype)


def alias(record: TensorImpl, layout: Layout | None = None) -> Any:
    """A constant over the same storage, which the graph knows nothing of."""
    return new_tensor(record._storage, layout or record._layout, record._dtype)
