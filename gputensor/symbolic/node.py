"""The bare graph. A node is made after its inputs, so their order in time is a topological one.

Most nodes give eager tensors. Sizes stay Python numbers for as long as they can, so that they
combine with any dtype and a reshape by them does not wait for the device.
"""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from gputensor.core.device import Device, default_device
from gputensor.core.dtypes import AnyDType, Kind, i64
from gputensor.core.errors import Error, KindError, ShapeError
from gputensor.core.layout import Shape
from gputensor.core.tensor import Storage, TensorImpl, alias, empty
from gputensor.ops.checks import as_ints, as_scalar, describe
from gputensor.ops.host import to_device
from gputensor.ops.pointwise.elementwise import cast, copy
from gputensor.tensors.host_data import from_data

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


def differentiable_inputs(node: Node) -> Sequence[Node]:
    return node._inputs if node._op.differentiable else ()


def reachable(
    roots: Iterable[Node], edges: Callable[[Node], Iterable[Node]] = attrgetter("_inputs")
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


class Sizes(tuple[int, ...]):
    """The value of `shape()`."""


def as_tensor(value: Any) -> Any:
    if isinstance(value, TensorImpl):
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
        data = data if isinstance(data, TensorImpl) else from_data(op, data, None, Device("cpu"))
        if data.dtype is not dtype and data.numel():
            if data.dtype.kind is not dtype.kind:
                raise KindError(f"{op}: needs values of {dtype}, not {describe(data)}; cast it")
            for extreme in (data.min(), data.max()):
                as_scalar(op, dtype, extreme.item())
    if isinstance(data, TensorImpl):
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


def read_only_copy(x: TensorImpl) -> Any:
    snapshot = copy(alias(x))
    snapshot._storage.__class__ = _ReadOnlyStorage
    return snapshot


# Counts the pieces of a split while the graph is built, by running it on meta tensors.
#
# That is done for two different sizes in place of -1. A count that is the same for both is taken
# not to depend on the feeds, and evaluation checks it.

_ANY_SIZES = (120, 240)  # with many divisors, for the reshapes on the way


def piece_count(pieces: Node) -> int | None:
    with Device("cpu"):
        for node in reachable([pieces], lambda node: () if node._sketches else node._inputs):
            node._sketches = node._sketches or [_sketch(node, turn) for turn in (0, 1)]
    assert pieces._sketches
    first, second = pieces._sketches
    return len(first) if first and second and len(first) == len(second) else None


def _sketch(node: Node, turn: int) -> Any:
    """None where the shape depends on values."""
    inputs = [source._sketches[turn] for source in node._inputs if source._sketches]
    if any(value is None for value in inputs):
        return None
    try:
        value = node._op.sketch(inputs, _ANY_SIZES[turn])
    except (Error, ArithmeticError):
        return None
    return meta(value.shape, value.dtype) if isinstance(value, TensorImpl) else value
