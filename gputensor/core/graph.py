"""The reverse-mode graph, and how an op adds a node to it.

Edges point only from an op to its inputs, and a node never holds its own tensor, so there are no
reference cycles.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from gputensor.core.dtypes import AnyDType
from gputensor.core.errors import AutogradError
from gputensor.core.grad_mode import hooking, mode
from gputensor.core.layout import Layout
from gputensor.core.tensor import Node, Storage, TensorImpl, empty, new_tensor


class SliceGrad(NamedTuple):
    """A gradient that is zero outside `region`, a layout within the row-major whole."""

    values: TensorImpl
    region: Layout


class RowsGrad(NamedTuple):
    """A gradient that is zero but for some rows. `add_to` adds those `values` to a whole one."""

    values: TensorImpl
    add_to: Callable[[TensorImpl], None]


class OutputGrad(NamedTuple):
    """The gradient of output `number`, on its way to a node that has `total` outputs."""

    values: TensorImpl
    number: int
    total: int


# vjp(grad, needed, *saved) gives each input's gradient, or None where `needed` is false. It may
# leave a gradient broadcast or in another Float dtype: the engine sums and casts. It is written
# in ops, so it has gradients itself, and it holds tensors only through `saved`.
Vjp: TypeAlias = Callable[..., Sequence[TensorImpl | SliceGrad | RowsGrad | OutputGrad | None]]

node_serials = itertools.count()


# Gives the storage of a saved tensor, and the version that it must still have.
Fetch: TypeAlias = Callable[[], tuple[Storage, int]]


class _Saving(threading.local):
    # A checkpoint sets this, to hand out a way to recompute a tensor in place of keeping it.
    defer: Callable[[TensorImpl], Fetch] | None = None


saving = _Saving()


def deferring(defer: Callable[[TensorImpl], Fetch] | None) -> AbstractContextManager[None]:
    """With None, tensors are kept as usual, even inside a checkpoint."""
    return hooking(saving, defer=defer)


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

    def restore(self, owner: Node) -> TensorImpl:
        storage, version = self.fetch() if self.fetch else (self.storage, self.version)
        if storage._version != version:
            raise self.overwritten(owner)
        tensor: TensorImpl = new_tensor(storage, self.layout, self.dtype)
        tensor._node = node = owner if self.is_output else self.edge
        tensor._requires_grad = node is not None
        return tensor

    def overwritten(self, owner: Node) -> AutogradError:
        return AutogradError(
            f"backward: {owner.name} needs its {'result' if self.is_output else 'input'} of "
            f"shape {self.layout.shape}, which has since been written in place; "
            "write to a copy(), or use the op's form without `_`"
        )


def save(tensor: TensorImpl, is_output: bool) -> Saved:
    saved = Saved()
    saved.layout, saved.dtype, saved.is_output = tensor._layout, tensor._dtype, is_output
    saved.edge = None if is_output else tensor._node or edge_of(tensor)
    if saving.defer is None:
        saved.storage = storage = tensor._storage
        saved.version, saved.fetch = storage._version, None
    else:
        saved.fetch = saving.defer(tensor)
    return saved


def edge_of(tensor: TensorImpl) -> Node | None:
    if tensor._node is not None or not tensor._requires_grad:
        return tensor._node
    known = tensor._leaf_node
    node = None if known is None else known()
    if node is None or node.dtype is not tensor._dtype:
        node = Node()  # calling a class that has an `__init__` would take twice as long
        node.id = tensor._id
        node.name = "leaf"
        node.shape = tensor._layout.shape
        node.dtype = tensor._dtype
        node._edges = node._saved = ()
        node._sequence = next(node_serials)
        node._leaf, node._vjp = tensor, None
        tensor._leaf_node = weakref.ref(node)
    return node


def is_stale(tensor: TensorImpl) -> bool:
    """Whether a write was recorded on this view's base after the view was made."""
    return tensor._base is not None and tensor._base._recorded_writes != tensor._recorded_writes


def tracked(*inputs: TensorImpl) -> bool:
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


def record_vjp(name: str, output: TensorImpl, inputs: Sequence[Any], vjp: Vjp, *saved: Any) -> None:
    """Record that `output` came from `inputs`. `vjp` gets `saved` back, tensors or not."""
    kept = [save(x, x is output) if isinstance(x, TensorImpl) else x for x in saved]
    edges = [edge_of(x) if isinstance(x, TensorImpl) else None for x in inputs]
    node = Node()
    node.id, node.name, node.shape, node.dtype = output._id, name, output.shape, output._dtype
    node._edges, node._vjp, node._saved = edges, vjp, kept
    node._sequence, node._leaf = next(node_serials), None
    output._node, output._requires_grad = node, True


def record_vjp_of_many(
    name: str, outputs: Sequence[TensorImpl], inputs: Sequence[TensorImpl], vjp: Vjp, *saved: Any
) -> None:
    """For one op with several outputs. Its `vjp` gets a list: a gradient or None for each."""
    first, total = outputs[0], len(outputs)
    if total == 1:
        record_vjp(name, first, inputs, lambda grad, *rest: vjp([grad], *rest), *saved)
        return
    joint = empty((0,), first._dtype, first.device, meta=True)
    record_vjp(name, joint, inputs, vjp, *saved)
    for number, output in enumerate(outputs):
        record_vjp(name, output, (joint,), partial(_as_part, number, total))


def _as_part(
    number: int, total: int, grad: TensorImpl, needed: Sequence[bool]
) -> tuple[OutputGrad]:
    return (OutputGrad(grad, number, total),)
