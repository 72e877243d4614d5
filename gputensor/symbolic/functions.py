"""The functions that make and evaluate nodes."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from gputensor.core.device import DeviceLike
from gputensor.core.dtypes import DTypeLike, as_dtype, f32
from gputensor.core.errors import KindError
from gputensor.ops.checks import ShapeLike, python_number
from gputensor.symbolic.evaluation import evaluate
from gputensor.symbolic.node import Node, as_pattern, check_node, converted, node_list
from gputensor.symbolic.ops import Assign, Constant, Placeholder, Variable
from gputensor.symbolic.tensor import Tensor, call
from gputensor.tensors import creation

SymbolicShape: TypeAlias = ShapeLike | Tensor | Sequence[int | Tensor]


def placeholder(shape: ShapeLike, dtype: DTypeLike = f32) -> Tensor:
    """An input that is fed at each evaluation. A size of -1 stands for any."""
    return Tensor(Placeholder(as_pattern("placeholder", shape), as_dtype(dtype)))


def variable(
    array: object, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """A value that `assign` can change. It starts as a copy of anything that `gt.tensor` takes."""
    return Tensor(Variable(creation.tensor(array, dtype=dtype, device=device)))


def constant(
    array: object, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """A value that never changes: a copy of anything that `gt.tensor` takes."""
    return Tensor(Constant(creation.tensor(array, dtype=dtype, device=device)))


def zeros(shape: SymbolicShape, dtype: DTypeLike = f32) -> Tensor:
    """Zeros, made at each evaluation. The shape, or any of its sizes, may be symbolic."""
    return call("zeros", creation.zeros, shape, dtype=as_dtype(dtype))


def ones(shape: SymbolicShape, dtype: DTypeLike = f32) -> Tensor:
    """Ones, made at each evaluation. The shape, or any of its sizes, may be symbolic."""
    return call("ones", creation.ones, shape, dtype=as_dtype(dtype))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`."""
    check_node("matmul", "the first operand", a)
    return a @ b


def stop_gradient(x: Tensor) -> Tensor:
    """The value of x, through which no gradient flows."""
    check_node("stop_gradient", "the input", x)
    return x.detach()


def assign(variable: Tensor, value: object) -> Tensor:
    """A target that writes `value` to a variable at the end of the call that evaluates it.

    Every node of that call sees the old value. A symbolic value must have the variable's shape and
    dtype; an array is converted as a feed is, and a number fills the variable.
    """
    if not (isinstance(variable, Node) and isinstance(variable._op, Variable)):
        raise KindError(f"assign: can write only to a symbolic.variable, not to {variable!r}")
    array = variable._op.array
    if not isinstance(value, Node):
        data = converted("assign", value, array.dtype, array.device)
        source = constant(data)
        value = source if python_number(value) is None else source.broadcast_as(array.shape)
    return Tensor(Assign(array), (variable, value))


def eval(targets: Sequence[Tensor], feeds: Mapping[Tensor, object] | None = None) -> list[Any]:
    """The targets' values as eager tensors, with None for an `assign`.

    `feeds` maps placeholders to arrays, lists or tensors. Each needed node runs once.
    """
    return evaluate(node_list("eval", "the targets", targets), feeds)
