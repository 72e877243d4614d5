"""The op that calls an eager function, with nodes anywhere among its arguments."""

import operator
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gputensor.autograd.functional import map_leaves
from gputensor.core.errors import ShapeError
from gputensor.ops.checks import as_int
from gputensor.symbolic.node import Node, Op
from gputensor.symbolic.values import Sizes, as_tensor


@dataclass
class Input:
    """Marks the place of the node's input of this number."""

    number: int


def map_arguments(function: Callable[[Any], Any], arguments: Any) -> Any:
    """`map_leaves` that looks into slices too."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, slice):
            return slice(function(leaf.start), function(leaf.stop), function(leaf.step))
        return function(leaf)

    return map_leaves(visit, arguments)


@dataclass
class Call(Op):
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    differentiable: bool = True

    def compute(self, inputs: Sequence[Any]) -> Any:
        args, kwargs = self._filled(inputs)
        return self.function(*args, **kwargs)

    def show(self, inputs: Sequence[Node]) -> list[str]:
        args, kwargs = self._filled([_Text(node._label) for node in inputs])
        named = [f"{name}={reprlib.repr(value)}" for name, value in kwargs.items()]
        return [*map(reprlib.repr, args), *named]

    def _filled(self, inputs: Sequence[Any]) -> Any:
        return map_arguments(
            lambda leaf: inputs[leaf.number] if isinstance(leaf, Input) else leaf,
            (self.args, self.kwargs),
        )


class _Text(str):
    __repr__ = str.__str__


def python_operator(name: str) -> Callable[..., Any]:
    """Between sizes it is Python's own arithmetic, so the result is a number too."""
    function = getattr(operator, f"__{name}__")
    return lambda *xs: function(*[as_tensor(x) if isinstance(x, Sizes) else x for x in xs])


def shape_of(x: Any) -> Sizes:
    return Sizes(as_tensor(x).shape)


def rank_of(x: Any) -> int:
    return len(shape_of(x))


def size_of(x: Any, dim: Any = None) -> Any:
    return as_tensor(x).numel() if dim is None else as_tensor(x).size(dim)


def index(x: Any, key: Any) -> Any:
    if isinstance(x, Sizes) and isinstance(key, slice):
        return Sizes(x[key])
    if isinstance(x, Sizes) and type(key) is int and -len(x) <= key < len(x):
        return x[key]
    return as_tensor(x)[as_tensor(key) if isinstance(key, Sizes) else key]


def flat_element(x: Any, position: Any) -> Any:
    flat = x if isinstance(x, Sizes) else as_tensor(x).reshape(-1)
    return index(flat, as_int("get", "the index", position))


def piece(pieces: Sequence[Any], number: int, total: int) -> Any:
    if len(pieces) != total:
        raise ShapeError(
            f"the graph was built for {total} pieces, and these sizes give {len(pieces)}; "
            "use narrow(dim, start, length), whose arguments may be symbolic"
        )
    return pieces[number]
