"""The bare graph. A node is made after its inputs, so their order in time is a topological one."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gputensor.core.errors import Error, KindError
from gputensor.ops.checks import describe

_serials = itertools.count()


class GraphError(Error, ValueError):
    """A request that the graph cannot meet. Users catch it as one of its bases."""


class Op:
    """What a node does with its inputs' values."""

    name: str
    differentiable = True
    has_value = True

    def compute(self, inputs: Sequence[Any]) -> Any:
        raise NotImplementedError

    def sketch(self, inputs: Sequence[Any], any_size: int) -> Any:
        """`compute` for meta tensors, with no side effect. `any_size` stands for a size of -1."""
        return self.compute(inputs)

    def show(self, inputs: Sequence[Node]) -> list[str]:
        return [node._label for node in inputs]


class Node:
    __slots__ = ("__weakref__", "_inputs", "_op", "_serial", "_site", "_sketches")

    def __init__(self, op: Op, inputs: Iterable[Node] = ()) -> None:
        if not isinstance(op, Op):
            raise KindError("symbolic.Tensor is a type; make one with symbolic.constant(data)")
        self._op, self._inputs = op, tuple(inputs)
        for node in self._inputs:
            if not node._op.has_value:
                raise KindError(f"{op.name}: {node!r} has no value; use it only as a target")
        self._serial = next(_serials)
        self._site = _users_line()
        self._sketches: list[Any] | None = None

    @property
    def _label(self) -> str:
        return f"{self._op.name}#{self._serial}"

    @property
    def _origin(self) -> str:
        return f"{self!r}, built at {self._site}"

    def __repr__(self) -> str:
        return f"{self._label}({', '.join(self._op.show(self._inputs))})"


def _users_line() -> str:
    return next(
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_stack(None)
        if frame.f_globals.get("__package__") != __package__
    )


def inputs_of(node: Node) -> Sequence[Node]:
    return node._inputs


def differentiable_inputs(node: Node) -> Sequence[Node]:
    return node._inputs if node._op.differentiable else ()


def reachable(
    roots: Iterable[Node], edges: Callable[[Node], Iterable[Node]] = inputs_of
) -> list[Node]:
    """The roots and all that they lead to, each node after its inputs."""
    found = set(roots)
    stack = list(found)
    while stack:
        for node in edges(stack.pop()):
            if node not in found:
                found.add(node)
                stack.append(node)
    return sorted(found, key=lambda node: node._serial)


def check_node(op: str, what: str, value: object) -> None:
    if not isinstance(value, Node):
        raise KindError(
            f"{op}: {what} must be a symbolic tensor, not {describe(value)}; "
            "make one with symbolic.constant(...)"
        )


def node_list(op: str, what: str, values: Any) -> list[Node]:
    """One node, or a sequence of them."""
    nodes = list(values) if isinstance(values, Sequence) else [values]
    for node in nodes:
        check_node(op, f"each of {what}", node)
    return nodes


def blame(error: Exception, node: Node) -> None:
    """Say which node failed. The message of a user's own exception stays as it is."""
    where = f"while evaluating {node._origin}"
    if isinstance(error, Error):
        error.args = (f"{error}\n  {where}",)
    else:
        error.add_note(where)
