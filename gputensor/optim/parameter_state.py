"""What an optimizer keeps for one parameter."""

from collections.abc import Sequence

from gputensor.core.errors import DeviceError, DTypeError, MetaTensorError, ShapeError
from gputensor.core.record import Record, alias
from gputensor.ops import functions
from gputensor.ops.elementwise import apply, cast, generate
from gputensor.ops.expression import Expr, eq, pick
from gputensor.ops.writes import store

MASTER = "master"


def _follow(master: Expr, rounded: Expr, parameter: Expr) -> Expr:
    return pick(eq(rounded, parameter), master, parameter)


class ParameterState:
    """`tensors` holds the moments by name, after the f32 master copy if the parameter is a half.

    It is empty until `allocate`, so a frozen parameter costs nothing.
    """

    def __init__(self, index: int, parameter: Record, count: Record, moments: Sequence[str]):
        self.index, self.parameter, self.count = index, parameter, count
        self.shape, self.dtype, self.device = parameter.shape, parameter.dtype, parameter.device
        self.has_master = self.dtype._compute is not self.dtype
        self.names = (MASTER, *moments) if self.has_master else tuple(moments)
        self.tensors: dict[str, Record] = {}
        self._mirrored: tuple[int, int] | None = None  # the storage and version that master matches

    def key(self, name: str) -> str:
        return f"state.{self.index}.{name}"

    def allocate(self) -> None:
        if not self.tensors:
            self.tensors = {
                name: generate(functions.copy, self.shape, self.dtype._compute, self.device, 0.0)
                for name in self.names
            }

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

    def check_has_values(self, op: str, grad: Record) -> None:
        if self.parameter._storage._array is None or grad._storage._array is None:
            raise MetaTensorError(
                f"{op}: parameter {self.index} or its gradient is a meta tensor, which has no "
                "values; fill the model first, with load_state_dict"
            )

    def current_master(self) -> Record:
        """The master, or a copy with what others have since written to the parameter.

        An element keeps its extra bits as long as it still rounds to the parameter's value. So a
        checkpoint's weights and masters may be loaded in either order.
        """
        master = self.tensors[MASTER]
        if self._mirrored == self._stamp() or self.parameter.is_meta:
            return master
        return apply(_follow, master, cast(master, self.dtype), alias(self.parameter))

    def follow_parameter(self) -> None:
        if self.has_master and (current := self.current_master()) is not self.tensors[MASTER]:
            store("follow", functions.copy, (self.tensors[MASTER],), current)
            self.mark_mirrored(True)

    def mark_mirrored(self, mirrored: bool) -> None:
        self._mirrored = self._stamp() if mirrored else None

    def _stamp(self) -> tuple[int, int]:
        storage = self.parameter._storage
        return storage._serial, storage._version
