"""The nodes of the reverse-mode graph, and how an op adds one.

Edges point only from an op to its inputs, and a node never holds its own tensor, so there are no
reference cycles.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from gputensor.core.dtypes import AnyDType
from gputensor.core.errors import AutogradError
from gputensor.core.grad_mode import mode
from gputensor.core.layout import Layout, Shape
from gputensor.core.record import Record, empty, new_record
from gputensor.core.storage import Storage


class Patch(NamedTuple):
    """A gradient that is zero outside `region`, a layout within the row-major whole."""

    values: Record
    region: Layout


class Part(NamedTuple):
    """The gradient of output `number`, on its way to a node that has `total` outputs."""

    values: Record
    number: int
    total: int


# rule(grad, needed, *saved) gives each input's gradient, or None where `needed` is false. It may
# leave a gradient broadcast or in another Float dtype: the engine sums and casts. It is written
# in ops, so it has gradients itself, and it holds tensors only through `saved`.
Rule: TypeAlias = Callable[..., Sequence[Record | Patch | Part | None]]

node_serials = itertools.count()


class Node:
    """A recorded op or a leaf: its tensor's `id`, `shape` and `dtype`, a `name`, and `inputs`."""

    __slots__ = (
        "__weakref__",
        "_edges",
        "_leaf",
        "_rule",
        "_saved",
        "_sequence",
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
    _leaf: Record | None
    _rule: Rule | None
    _saved: Sequence[object]

    @property
    def inputs(self) -> tuple[Node, ...]:
        """The nodes of those inputs that require grad."""
        return tuple(edge for edge in self._edges if edge is not None)

    def __repr__(self) -> str:
        return f"Node({self.name}, id={self.id}, shape={self.shape}, dtype={self.dtype})"


def _new_node(
    name: str,
    tensor: Record,
    edges: Sequence[Node | None],
    rule: Rule | None,
    saved: Sequence[object],
) -> Node:
    """Calling a class that has an `__init__` takes twice as long as this."""
    node = Node()
    node.id = tensor._id
    node.name = name
    node.shape = tensor._layout.shape
    node.dtype = tensor._dtype
    node._edges = edges
    node._sequence = next(node_serials)
    node._leaf = None
    node._rule = rule
    node._saved = saved
    return node


# Gives the storage of a saved tensor, and the version that it must still have.
Fetch: TypeAlias = Callable[[], tuple[Storage, int]]


class _Saving(threading.local):
    # A checkpoint sets this, to hand out a way to recompute a tensor in place of keeping it.
    defer: Callable[[Record], Fetch] | None = None


saving = _Saving()


@contextmanager
def deferring(defer: Callable[[Record], Fetch] | None) -> Iterator[None]:
    """With None, tensors are kept as usual, even inside a checkpoint."""
    outer, saving.defer = saving.defer, defer
    try:
        yield
    finally:
        saving.defer = outer


class Saved:
    """A tensor's present value, kept for a gradient rule: in `storage`, or else by `fetch`."""

    __slots__ = ("dtype", "edge", "fetch", "is_output", "layout", "storage", "version")

    layout: Layout
    dtype: AnyDType
    is_output: bool
    edge: Node | None
    fetch: Fetch | None
    storage: Storage
    version: int

    def restore(self, owner: Node) -> Record:
        storage, version = self.fetch() if self.fetch else (self.storage, self.version)
        if storage._version != version:
            raise self.overwritten(owner)
        tensor: Record = new_record(storage, self.layout, self.dtype)
        tensor._node = node = owner if self.is_output else self.edge
        tensor._requires_grad = node is not None
        return tensor

    def overwritten(self, owner: Node) -> AutogradError:
        return AutogradError(
            f"backward: {owner.name} needs its {'result' if self.is_output else 'input'} of "
            f"shape {self.layout.shape}, which has since been written in place; "
            "write to a copy(), or use the op's form without `_`"
        )


def save(tensor: Record, is_output: bool) -> Saved:
    saved = Saved()
    saved.layout, saved.dtype, saved.is_output = tensor._layout, tensor._dtype, is_output
    saved.edge = None if is_output else tensor._node or edge_of(tensor)
    if saving.defer is None:
        saved.storage = storage = tensor._storage
        saved.version, saved.fetch = storage._version, None
    else:
        saved.fetch = saving.defer(tensor)
    return saved


def edge_of(tensor: Record) -> Node | None:
    if tensor._node is not None or not tensor._requires_grad:
        return tensor._node
    known = tensor._leaf_node
    node = None if known is None else known()
    if node is None or node.dtype is not tensor._dtype:
        node = _new_node("leaf", tensor, (), None, ())
        node._leaf = tensor
        tensor._leaf_node = weakref.ref(node)
    return node


def is_stale(tensor: Record) -> bool:
    """Whether a write was recorded on this view's base after the view was made."""
    return tensor._base is not None and tensor._base._recorded_writes != tensor._recorded_writes


def tracked(*inputs: Record) -> bool:
    """Whether an op on these inputs must be recorded."""
    wanted = False
    for tensor in inputs:
        if tensor._base is not None and is_stale(tensor) and mode.enabled:
            raise AutogradError(
                f"a view of shape {tensor.shape} is out of date: its base was written in place "
                "after it was made, so its gradient would be wrong; take the view again"
            )
        wanted = wanted or tensor._requires_grad
    return wanted and mode.enabled


def attach(name: str, output: Record, inputs: Sequence[Record], rule: Rule, *saved: Any) -> None:
    """Record that `output` came from `inputs`. The rule gets `saved` back, tensors or not."""
    kept = []
    for value in saved:
        kept.append(save(value, value is output) if isinstance(value, Record) else value)
    link(name, output, inputs, rule, kept)


def link(
    name: str, output: Record, inputs: Sequence[Record], rule: Rule, kept: Sequence[object]
) -> None:
    """`attach` for values that hold no tensor but through `save`."""
    edges = []
    for tensor in inputs:
        edges.append(tensor._node or edge_of(tensor))
    output._node = _new_node(name, output, edges, rule, kept)
    output._requires_grad = True


def attach_many(
    name: str, outputs: Sequence[Record], inputs: Sequence[Record], rule: Rule, *saved: Any
) -> None:
    """`attach` for one op with several outputs. Its rule gets a list: a gradient or None each."""
    first, total = outputs[0], len(outputs)
    if total == 1:
        attach(name, first, inputs, lambda grad, *rest: rule([grad], *rest), *saved)
        return
    joint = empty((0,), first._dtype, first.device, meta=True)
    attach(name, joint, inputs, rule, *saved)
    for number, output in enumerate(outputs):
        attach(name, output, (joint,), partial(_as_part, number, total))


def _as_part(number: int, total: int, grad: Record, needed: Sequence[bool]) -> tuple[Part]:
    return (Part(grad, number, total),)
