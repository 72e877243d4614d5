"""The plain tensor that ops and backends work on, its storage, and its node in the graph.

The public classes add only methods.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from gputensor.core.device import Device
from gputensor.core.dtypes import AnyDType, Bytes, Kind
from gputensor.core.errors import OutOfMemoryError
from gputensor.core.layout import Layout, Shape, TensorSpec, spec_of
from gputensor.core.tracing import tracing

storage_serials = itertools.count()


class Storage:
    """`nbytes` bytes on a `device`. Tensors that share memory have the same Storage object."""

    # `__del__` is a slot, so that each storage has its own finalizer: the counter's, or none.
    __slots__ = (
        "__del__",
        "__weakref__",
        "_address",
        "_array",
        "_form",
        "_samples",
        "_serial",
        "_version",
        "device",
        "nbytes",
    )

    _samples: Any  # unset, unless this has become a `BatchedStorage`

    def __init__(
        self, device: Device, nbytes: int, meta: bool = False, form: TensorSpec | None = None
    ) -> None:
        self.device = device
        self.nbytes = nbytes
        self._form = form  # of the tensor that it was made for
        self._serial = next(storage_serials)
        self._version = 0  # raised by every write, so that a graph can tell that it happened
        self._array: Any = None  # holds the memory: NumPy's array or CuPy's block; None when meta
        self._address = 0
        if not meta:
            self._allocate()

    @classmethod
    def borrow(cls, device: Device, array: Any, address: int, nbytes: int) -> Storage:
        """Memory that someone else owns and counts. `array` is its bytes, and keeps it alive."""
        storage = cls(device, nbytes, meta=True)
        storage._array, storage._address = array, address
        return storage

    def _bytes(self) -> Bytes:
        """Host memory as a 1-D uint8 array, which keeps it alive."""
        data: Bytes = self._array.reshape(-1).view("u1")
        return data

    def _allocate(self) -> None:
        if tracing.tracer is not None:
            tracing.tracer.adopt(self)
            return
        device = self.device
        backend = device._started or device._backend
        try:
            self._array, self._address = backend.allocate(self.nbytes, self._form)
        except MemoryError:
            raise no_room(device, self.nbytes) from None
        self.__del__ = device._memory.take(self.nbytes)

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """A copy must not give the original's bytes back to the memory counter."""
        names = [name for name in Storage.__slots__ if name[:2] != "__" and name != "_samples"]
        return None, {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        return f"Storage({self.nbytes} bytes, {'meta' if self._array is None else self.device})"


# Those whose memory another library has had. Its writes raise no `_version`.
shared_storages: weakref.WeakSet[Storage] = weakref.WeakSet()

# Where a buffer is: a storage, and a number of bytes into it.
Place: TypeAlias = tuple[Storage, int]


def no_room(device: Device, nbytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{device} has no room for {nbytes:,} more bytes, with {device._memory.held():,} held by "
        "tensors; use a smaller batch, bf16 or gt.checkpoint, and gt.no_grad() where no gradient "
        "is needed"
    )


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


def alias(record: AnyKind, layout: Layout | None = None) -> AnyKind:
    """A constant over the same storage, which the graph knows nothing of."""
    out: AnyKind = new_tensor(record._storage, layout or record._layout, record._dtype)
    return out


F = TypeVar("F", bound=Callable[..., Any])


def published(function: F, module: str, qualname: str, doc: str) -> F:
    """Give a function that a factory made the name that `help` and pickle know it by."""
    function.__module__, function.__qualname__, function.__doc__ = module, qualname, doc
    function.__name__ = qualname.rpartition(".")[2]
    return function
