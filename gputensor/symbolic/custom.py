"""The op of a node made by `Tensor.builder()`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gputensor.core.device import default_device
from gputensor.core.dtypes import f32
from gputensor.core.errors import KindError, ShapeError
from gputensor.core.record import Record, alias
from gputensor.ops.host import to_device
from gputensor.symbolic.node import Op
from gputensor.symbolic.values import as_pattern, as_tensor, fits, meta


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
        output: Record = to_device(alias(as_tensor(result)), default_device())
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
