"""The ops of a graph: calls of eager functions, users' own, and those by which values enter it."""

import operator
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gputensor.autograd.trees import map_leaves
from gputensor.core.device import default_device
from gputensor.core.dtypes import AnyDType, f32
from gputensor.core.errors import KindError, ShapeError
from gputensor.core.layout import Shape
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops.checks import as_int, check_same_dtype, check_same_shape
from gputensor.ops.host import to_device
from gputensor.symbolic.node import Node, Op, Sizes, as_pattern, as_tensor, converted, fits, meta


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


class UserOp(Protocol):
    @property
    def name(self) -> Any: ...

    @property
    def compute(self) -> Any: ...


@dataclass
class Custom(Op):
    """Its node's inputs are the op's `arity` operands, then the declared shape if there is one."""

    name: str
    user: UserOp
    arity: int
    differentiable: bool

    def compute(self, inputs: Sequence[Any]) -> Any:
        # Copies, since other nodes, variables and the caller's feeds share these values.
        result = self.user.compute(*[as_tensor(x).detach().copy() for x in inputs[: self.arity]])
        if result is None:
            raise KindError(f"{self.name}: compute must return a tensor or an array, not None")
        output: TensorImpl = to_device(alias(as_tensor(result)), default_device())
        for shape in inputs[self.arity :]:
            if not fits(output.shape, pattern := as_pattern("set_shape", shape)):
                raise ShapeError(
                    f"{self.name}: compute gave shape {output.shape}, and set_shape says {pattern}"
                )
        return output

    def sketch(self, inputs: Sequence[Any], any_size: int) -> Any:
        if len(inputs) == self.arity:
            return None
        shape = tuple(any_size if n == -1 else n for n in as_pattern("set_shape", inputs[-1]))
        return meta(shape, as_tensor(inputs[0]).dtype if self.arity else f32)


@dataclass
class Placeholder(Op):
    pattern: Shape
    dtype: AnyDType
    name = "placeholder"

    def accept(self, data: Any) -> Any:
        value = converted("feed", data, self.dtype, default_device())
        if not fits(value.shape, self.pattern):
            raise ShapeError(f"feed: needs shape {self.pattern}, not {value.shape}")
        return value

    def sketch(self, inputs: Sequence[Any], any_size: int) -> Any:
        return meta(tuple(any_size if size == -1 else size for size in self.pattern), self.dtype)

    def show(self, inputs: Sequence[Node]) -> list[str]:
        return [str(self.pattern), self.dtype.name]


@dataclass
class Constant(Op):
    array: TensorImpl
    name = "constant"

    def compute(self, inputs: Sequence[Any]) -> Any:
        return to_device(alias(self.array), default_device())

    def sketch(self, inputs: Sequence[Any], any_size: int) -> Any:
        return meta(self.array.shape, self.array.dtype)

    def show(self, inputs: Sequence[Node]) -> list[str]:
        return [str(self.array.shape), self.array.dtype.name]


class Variable(Constant):
    name = "variable"


@dataclass
class Assign(Op):
    """Gives the checked new value. The evaluation writes it once every node has run."""

    array: TensorImpl
    name = "assign"
    has_value = False

    def compute(self, inputs: Sequence[Any]) -> Any:
        value = as_tensor(inputs[1])
        check_same_dtype("assign", self.array, value)
        check_same_shape("assign", self.array, value, "give a value of the variable's shape")
        return to_device(alias(value), self.array.device)
