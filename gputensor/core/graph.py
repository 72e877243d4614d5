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

    def __init__(self, name: str, tensor: Record, edges: tuple[Node | None, ...]) -> None:
        self.id: int = tensor._id
        self.name = name
        self.shape: Shape = tensor._layout.shape
        self.dtype: AnyDType = tensor._dtype
        self._edges = edges
        self._sequence = next(node_serials)
        self._leaf: Record | None = None
        self._rule: Rule | None = None
        self._saved: Sequence[object] = ()

    @property
    def inputs(self) -> tuple[Node, ...]:
        """The nodes of those inputs that require grad."""
        return tuple(edge for edge in self._edges if edge is not None)

    def __repr__(self) -> str:
        return f"Node({self.name}, id={self.id}, shape={self.shape}, dtype={self.dtype})"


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
    """A tensor's present value, kept for a gradient rule."""

    __slots__ = ("dtype", "edge", "is_output", "layout", "source")

    def __init__(self, tensor: Record, is_output: bool) -> None:
        self.layout, self.dtype, self.is_output = tensor._layout, tensor._dtype, is_output
        self.edge = None if is_output else edge_of(tensor)
        self.source: tuple[Storage, int] | Fetch = (
            saving.defer(tensor) if saving.defer else (tensor._storage, tensor._storage._version)
        )

    def restore(self, owner: Node) -> Record:
        storage, version = self.source() if callable(self.source) else self.source
        self.check(owner, storage, version)
        tensor: Record = new_record(storage, self.layout, self.dtype)
        tensor._node = owner if self.is_output else self.edge
        tensor._requires_grad = tensor._node is not None
        return tensor

    def check(self, owner: Node, storage: Storage, version: int) -> None:
        if storage._version != version:
            raise AutogradError(
                f"backward: {owner.name} needs its {'result' if self.is_output else 'input'} of "
                f"shape {self.layout.shape}, which has since been written in place; "
                "write to a copy(), or use the op's form without `_`"
            )


def edge_of(tensor: Record) -> Node | None:
    if tensor._node is not None or not tensor._requires_grad:
        return tensor._node
    node = None if tensor._leaf_node is None else tensor._leaf_node()
    if node is None or node.dtype is not tensor._dtype:
        node = Node("leaf", tensor, ())
        node._leaf = tensor
        tensor._leaf_node = weakref.ref(node)
    return node


def is_stale(tensor: Record) -> bool:
    """Whether a write was recorded on this view's base after the view was made."""
    return tensor._base is not None and tensor._base._recorded_writes != tensor._recorded_writes


def tracked(*inputs: Record) -> bool:
    """Whether an op on these inputs must be recorded."""
    if not mode.enabled:
        return False
    wanted = False
    for tensor in inputs:
        if tensor._base is not None and is_stale(tensor):
            raise AutogradError(
                f"a view of shape {tensor.shape} is out of date: its base was written in place "
                "after it was made, so its gradient would be wrong; take the view again"
            )
        wanted = wanted or tensor._requires_grad
    return wanted


def attach(name: str, output: Record, inputs: Sequence[Record], rule: Rule, *saved: Any) -> None:
    """Record that `output` came from `inputs`. The rule gets `saved` back, tensors or not."""
    node = Node(name, output, tuple([edge_of(tensor) for tensor in inputs]))
    node._rule = rule
    if saved:
        node._saved = [
            Saved(value, value is output) if isinstance(value, Record) else value for value in saved
        ]
    output._node = node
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
