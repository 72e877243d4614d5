"""The ops by which values enter a graph, and the one that changes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gputensor.core.device import default_device
from gputensor.core.dtypes import AnyDType
from gputensor.core.errors import ShapeError
from gputensor.core.layout import Shape
from gputensor.core.record import Record, alias
from gputensor.ops.checks import check_same_dtype, check_same_shape
from gputensor.ops.host import to_device
from gputensor.symbolic.node import Node, Op
from gputensor.symbolic.values import as_tensor, converted, fits, meta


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
    array: Record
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

    array: Record
    name = "assign"
    has_value = False

    def compute(self, inputs: Sequence[Any]) -> Any:
        value = as_tensor(inputs[1])
        check_same_dtype("assign", self.array, value)
        check_same_shape("assign", self.array, value, "give a value of the variable's shape")
        return to_device(alias(value), self.array.device)
