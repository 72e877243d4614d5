"""Builds a graph without in-place writes from ops that have them.

A write gives a tensor a new value, and likewise each tensor that it is a view of. Other views of
the same memory are taken again when they are next read. PyTorch's fake tensors say what is a view.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gputensor.autograd.trees import leaves_in
from gputensor.core.concurrency import setting
from gputensor.core.dtypes import ALL_DTYPES, AnyDType
from gputensor.core.errors import ExportError
from gputensor.torch_import.graph import KEPT, Graph, Node, Ref

DTYPES = {getattr(torch, dtype._long_name): dtype for dtype in ALL_DTYPES}


@dataclass(eq=False)
class Value:
    """A result in the exported graph. `ref` is its value as of the latest write."""

    ref: Ref
    fake: Any  # with PyTorch's shape, strides, dtype and aliasing, but no data
    parent: Value | None = None  # what it is a view of
    steps: tuple[Node, ...] = ()  # which take it from the parent, less their first argument
    writes: int = 0  # to its memory, that `ref` reflects

    @property
    def base(self) -> Value:
        return self if self.parent is None else self.parent.base


class Builder:
    """New nodes get its `module`, `grad` and `autocast`. `lacking` names what cannot be built."""

    def __init__(self) -> None:
        self.module, self.grad, self.autocast = "", True, True
        self.lacking: set[str] = set()
        self._nodes: dict[int, Node] = {}
        self._sources: dict[Value, int] = {}  # the tensors from outside, and their first nodes
        self._writers: dict[Value, str] = {}  # the module that last wrote to each
        self._tracked: set[Value] = set()  # those with a write that the gradient sees
        self._values: dict[Any, list[Value]] = defaultdict(list)  # by PyTorch's storage

    def source(self, op: str, argument: Any, fake: Any) -> Value:
        value = self.value(self._store(self._node(op, (argument,), {}, fake)), fake)
        self._sources[value] = value.ref.id
        return value

    def add(self, op: str, args: Any, fake: Any = None, kwargs: Any = None) -> Value:
        kwargs = {key: self.read(value) for key, value in (kwargs or {}).items()}
        return self.value(self._store(self._node(op, self.read(tuple(args)), kwargs, fake)), fake)

    def value(self, ref: Ref, fake: Any) -> Value:
        value = Value(ref, fake)
        if isinstance(fake, torch.Tensor):
            self._values[fake.untyped_storage()].append(value)
        return value

    def mark_as_view(self, view: Value, parent: Value) -> None:
        node = self._nodes[view.ref.id]
        view.parent, view.steps = parent, (node._replace(args=node.args[1:]),)
        if node.op == "getitem":  # the parent is a list of views, which cannot be written to
            view.parent, view.steps = parent.parent, parent.steps + view.steps
        view.writes = parent.base.writes

    def write(self, x: Value, new: Value) -> None:
        base, ref = x.base, new.ref
        if any(other.base is not base for other in self._values[x.fake.untyped_storage()]):
            self.lacking.add("a write to memory that several weights or constants share")
        self._writers[base] = self.module
        self._tracked.update([base] if self.grad else [])
        if not self.grad:  # the values change, and the gradient passes as if they had not
            ref = self._scattered(x, ref, [], False)
        path = [(x, ref)]
        while (parent := x.parent) is not None:
            is_tracked = all(step.grad and step.op != "detach.default" for step in x.steps)
            if not is_tracked or _layout(x.fake) != _layout(parent.fake):
                views = [(step.op, step.args) for step in x.steps if step.op != "detach.default"]
                ref = self._scattered(parent, ref, views, is_tracked)
            path.append((x := parent, ref))
        count = base.writes + 1
        for value, ref in path:
            value.ref, value.writes = ref, count

    def _scattered(self, x: Value, new: Ref, steps: list[Any], is_tracked: bool) -> Ref:
        with setting(self, grad=True):
            args = self.read((x, new, steps, is_tracked))
            return self._store(self._node("scatter_view", args, {}, x.fake))

    def read(self, x: Any) -> Any:
        """An argument as a node holds it."""
        if type(x) in (list, tuple):
            return type(x)(map(self.read, x))
        if isinstance(x, torch.dtype):
            return self._dtype(x)
        if isinstance(x, torch.Tensor | torch.Generator | complex):
            self.lacking.add(f"an op with a {type(x).__name__} built into it")
        if not isinstance(x, Value):
            return x
        if x.parent is not None and x.writes != x.base.writes:
            ref = self.read(x.parent)
            for step in x.steps:
                ref = self._store(step._replace(args=(ref, *step.args)))
            x.ref, x.writes = ref, x.base.writes
        return x.ref

    def finish(self, outputs: Sequence[Any]) -> Graph:
        """A tensor from outside that was written to gets its last value at the end."""
        refs, nodes = self.read(list(outputs)), {}
        written = {id: value for value, id in self._sources.items() if value.writes}
        for id, node in self._nodes.items():
            if id in written:  # work on a copy, since backward may need the old values
                nodes[~id], node = node, node._replace(op="clone.default", args=(Ref(~id),))
            nodes[id] = node
        for id, value in written.items():
            module, source = self._writers[value], nodes[~id]
            if source.op == "constant":
                raise ExportError(
                    f"from_torch: {module or 'the model'} changes a tensor in place that is "
                    "no buffer; register it with register_buffer"
                )
            args = Ref(~id), value.ref, source.op == "input" and value in self._tracked
            nodes[len(self._nodes) + id] = Node("write", args, module=module)
        return Graph(nodes, refs).pruned(KEPT)

    def _node(self, op: str, args: Any, kwargs: Any, fake: Any) -> Node:
        dtype = shape = None
        if isinstance(fake, torch.Tensor):
            dtype = self._dtype(fake.dtype)
            shape = tuple(size if type(size) is int else None for size in fake.shape)
        return Node(op, args, kwargs, dtype, shape, self.module, self.grad, self.autocast)

    def _store(self, node: Node) -> Ref:
        self._nodes[len(self._nodes)] = node
        return Ref(len(self._nodes) - 1)

    def _dtype(self, dtype: Any) -> AnyDType | None:
        if dtype not in DTYPES:
            self.lacking.add(f"{dtype} tensors")
        return DTYPES.get(dtype)


def aliases(a: Any, b: Any) -> bool:
    """Whether a fake tensor, or any in a list, shares memory with the other or others."""
    first, second = (
        {x.untyped_storage() for x in leaves_in(side) if isinstance(x, torch.Tensor)}
        for side in (a, b)
    )
    return not first.isdisjoint(second)


def _layout(fake: Any) -> str:
    """As text, because to compare sizes that vary would restrict them."""
    return str((fake.shape, fake.stride(), fake.storage_offset()))
