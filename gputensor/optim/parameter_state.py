"""What an optimizer keeps for one parameter."""

from collections.abc import Sequence

from gputensor.core.errors import DeviceError, DTypeError, MetaTensorError, ShapeError
from gputensor.core.tensor import TensorImpl
from gputensor.ops.indexing.writes import store
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import generate
from gputensor.optim.shards import Shards

MASTER = "master"


class ParameterState:
    """`tensors` holds the moments by name, after the f32 master copy if the parameter is a half.

    It is empty until `allocate`, so a frozen parameter costs nothing. With `shards` they are for
    this rank's part of the parameter.
    """

    def __init__(
        self,
        index: int,
        parameter: TensorImpl,
        count: TensorImpl,
        moments: Sequence[str],
        shards: Shards | None,
    ) -> None:
        self.index, self.parameter, self.count = index, parameter, count
        self.shape, self.dtype, self.device = parameter.shape, parameter.dtype, parameter.device
        self.has_master = self.dtype._compute is not self.dtype
        self.names = self.names_with(moments)
        self.tensors: dict[str, TensorImpl] = {}
        self._part = shards and (shards.cuts[index], shards.ranks.rank)
        self.own_shape = self.own(parameter).shape

    def own(self, tensor: TensorImpl) -> TensorImpl:
        """This rank's part of a tensor of the parameter's shape."""
        return self._part[0].part(tensor, self._part[1]) if self._part else tensor

    def names_with(self, moments: Sequence[str]) -> tuple[str, ...]:
        return (MASTER, *moments) if self.has_master else tuple(moments)

    def key(self, name: str) -> str:
        return f"state.{self.index}.{name}"

    def forget_if_lost(self) -> None:
        """State that was made in a trace has no values if that then failed to run."""
        for tensor in self.tensors.values():
            if tensor._storage._array is None:
                self.tensors = {}

    def allocate(self) -> None:
        self.forget_if_lost()
        if not self.tensors:
            form = self.own_shape, self.dtype._compute, self.device
            self.tensors = {name: generate(functions.copy, *form, 0.0) for name in self.names}
            if self.has_master and not self.parameter.is_meta:
                store("master", functions.copy, (self.tensors[MASTER],), self.own(self.parameter))

    def reset(self) -> None:
        for tensor in self.tensors.values():
            store("reset", functions.copy, (tensor,), 0.0)

    def check_unchanged(self, op: str) -> None:
        now = self.parameter
        for error, what, old, new in (
            (DeviceError, "device", self.device, now._storage.device),
            (DTypeError, "dtype", self.dtype, now._dtype),
            (ShapeError, "shape", self.shape, now._layout.shape),
        ):
            if old is not new and old != new:
                raise error(
                    f"{op}: the {what} of parameter {self.index} has changed from {old} to {new} "
                    "since the optimizer was made; make it after moving or converting the model"
                )

    def check_has_values(self, op: str, grad: TensorImpl) -> None:
        if self.parameter._storage._array is None or grad._storage._array is None:
            raise MetaTensorError(
                f"{op}: parameter {self.index} or its gradient is a meta tensor, which has no "
                "values; fill the model first, with load_state_dict"
            )
