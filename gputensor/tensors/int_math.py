"""What only Int tensors do."""

from __future__ import annotations

from typing import Generic, NoReturn, Self

from gputensor.core.errors import KindError
from gputensor.core.tensor import Floats, TensorImpl
from gputensor.ops.pointwise.arithmetic import true_divide
from gputensor.tensors.reading import only_element


class IntMath(TensorImpl, Generic[Floats]):
    __slots__ = ()

    def __truediv__(self, other: Self | int) -> Floats:
        out: Floats = true_divide(self, other)
        return out

    def __rtruediv__(self, other: int) -> Floats:
        out: Floats = true_divide(other, self)
        return out

    def __itruediv__(self, other: NoReturn) -> NoReturn:  # type: ignore[misc]
        raise KindError("`/=` would turn an Int tensor into a Float one; use `//=` or x = x / y")

    def __index__(self) -> int:
        if self.shape:  # or NumPy would take `array[indices]` of one index for `array[int]`
            raise KindError(
                f"an index: only a tensor of rank 0 stands for an int, not shape {self.shape}; "
                "use item()"
            )
        return int(only_element("an index", self))
