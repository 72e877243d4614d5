"""Parameters with the settings that they share."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import Any, TypeAlias

from gputensor.core.dtypes import Kind
from gputensor.core.errors import ArgumentError, AutogradError, DeviceError, KindError, ShapeError
from gputensor.core.layout import may_overlap, overlaps_itself
from gputensor.core.tensor import Storage, TensorImpl
from gputensor.core.tracing import tracing
from gputensor.ops.checks import check_tensor, describe
from gputensor.ops.indexing.writes import store
from gputensor.ops.pointwise import functions
from gputensor.optim.checks import as_setting, guard
from gputensor.tensors import FloatTensor

Params: TypeAlias = Iterable[FloatTensor] | Iterable[Mapping[str, Any]]


class ParamGroup(Mapping[str, Any]):
    """A group's `"params"` and settings. Only `"lr"` can be assigned."""

    def __init__(self, settings: dict[str, Any], lr: FloatTensor) -> None:
        self._settings = settings
        self._lr = lr
        self._lr_before_zero = 0.0  # while `Optimizer.lr = 0` hides the groups' proportions
        self["lr"] = settings["lr"]

    def __getitem__(self, name: str) -> Any:
        if name == "lr":
            self._guard_lr()
        elif name != "params":
            guard(f"the optimizer's {name}", self._settings, name)
        elif tracing.tracer is not None:
            for parameter in self._settings[name]:
                tracing.tracer.depend_on_tensor(parameter)
        return self._settings[name]

    def __setitem__(self, name: str, value: float) -> None:
        if name != "lr":
            raise KindError(
                f"param_groups: only 'lr' can be assigned; to change {name!r}, make a new "
                "optimizer and give it this one's state_dict() without the key 'settings'"
            )
        self._guard_lr()
        self._settings["lr"] = as_setting("param_groups", "lr", value)
        self._lr_before_zero = 0.0
        store("lr", functions.copy, (self._lr,), self._settings["lr"])

    def _guard_lr(self) -> None:
        guard("the optimizer's lr", self._settings, "lr")
        guard("the optimizer's lr", vars(self), "_lr_before_zero")

    def _fixed(self) -> dict[str, Any]:
        """The settings that cannot be assigned."""
        return {key: value for key, value in self._settings.items() if key not in ("params", "lr")}

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __len__(self) -> int:
        return len(self._settings)

    def __repr__(self) -> str:
        settings = [f"{name}={value!r}" for name, value in self.items() if name != "params"]
        return f"ParamGroup({len(self['params'])} parameters, {', '.join(settings)})"


def as_groups(op: str, params: Params, defaults: dict[str, Any]) -> list[dict[str, Any]]:
    """Each group's settings, with its checked `"params"`, of which none is repeated."""
    given = _ordered(op, params)
    if not any(isinstance(item, Mapping) for item in given):
        given = [{"params": given}]
    groups = []
    for group in given:
        if not isinstance(group, Mapping) or "params" not in group:
            raise KindError(f"{op}: each group must be a dict with 'params', not {describe(group)}")
        if unknown := [name for name in group if name != "params" and name not in defaults]:
            raise KindError(f"{op}: a group cannot set {unknown[0]!r}; use {', '.join(defaults)}")
        listed = group["params"]
        tensors = [listed] if isinstance(listed, TensorImpl) else _ordered(op, listed)
        for tensor in tensors:
            if not isinstance(tensor, TensorImpl):
                raise KindError(
                    f"{op}: a parameter must be a tensor, not {describe(tensor)}; "
                    "pass model.parameters()"
                )
            check_tensor(op, tensor, Kind.FLOAT, "a parameter")
        distinct = tuple({tensor._id: tensor for tensor in tensors}.values())
        groups.append({**defaults, **group, "params": distinct})
    _check_parameters(op, [tensor for group in groups for tensor in group["params"]])
    return groups


def _ordered(op: str, params: object) -> list[Any]:
    # A set's order differs from run to run, and saved state is matched by position.
    if isinstance(params, TensorImpl | Mapping | set | frozenset) or not isinstance(
        params, Iterable
    ):
        raise KindError(
            f"{op}: needs a list of parameters or of groups, such as model.parameters(), "
            f"not {describe(params)}"
        )
    return list(params)


def _check_parameters(op: str, parameters: list[TensorImpl]) -> None:
    if not parameters:
        raise ArgumentError(f"{op}: there are no parameters; was a generator of them used before?")
    sharing: dict[Storage, list[int]] = {}
    for index, tensor in enumerate(parameters):
        if tensor._node is not None:
            raise AutogradError(
                f"{op}: parameter {index} is the result of {tensor._node.name}, and only leaves "
                "get gradients; use detach().requires_grad_()"
            )
        if overlaps_itself(tensor._layout):
            raise ShapeError(f"{op}: parameter {index} is a broadcast view; use a copy()")
        if tensor.device is not parameters[0].device:
            raise DeviceError(
                f"{op}: parameters are on {parameters[0].device} and {tensor.device}; "
                "make one optimizer for each device"
            )
        sharing.setdefault(tensor._storage, []).append(index)
    for indices in sharing.values():
        for a, b in combinations(indices, 2):
            if parameters[a] is parameters[b]:
                raise ArgumentError(f"{op}: {describe(parameters[a])} is in two groups; choose one")
            if may_overlap(parameters[a]._layout, parameters[b]._layout):
                raise ArgumentError(
                    f"{op}: parameters {a} and {b} lie in the same memory; to tie weights use "
                    "one tensor in both places, and otherwise give each a copy()"
                )
