"""What all optimizers share: groups, step counts, master weights and saved state."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NoReturn

from gputensor.autograd.grad_store import GradStore
from gputensor.core.collectives import DistributedError
from gputensor.core.dtypes import f64, i64
from gputensor.core.errors import AutogradError, FormatError, KindError, ShapeError
from gputensor.core.grad_mode import set_grad_enabled
from gputensor.core.interrupts import uninterrupted
from gputensor.core.layout import Layout
from gputensor.core.ranks import check_averaged, current_ranks, known_ranks
from gputensor.core.record import Record, alias
from gputensor.core.tracing import tracing
from gputensor.ops import functions
from gputensor.ops.checks import R, check_same_device, describe
from gputensor.ops.elementwise import contiguous, copy, generate
from gputensor.ops.expression import Expr, pick
from gputensor.ops.host import to_device, to_numpy
from gputensor.ops.tensor_lists import store_each
from gputensor.ops.writes import store
from gputensor.optim.checks import (
    LOAD,
    Form,
    as_flag,
    as_setting,
    check_mapping,
    check_state,
    restore,
)
from gputensor.optim.groups import ParamGroup, Params, as_groups
from gputensor.optim.parameter_state import ParameterState
from gputensor.optim.shards import Shards
from gputensor.optim.updates import Batch
from gputensor.tensors import Tensor

_Work = list[tuple[list[ParameterState], list[Record]]]


def _count_step(count: Expr, allowed: Expr | None = None) -> Expr:
    return count + 1 if allowed is None else pick(allowed, count + 1, count)


class Optimizer(ABC):
    """The base of the optimizers.

    `params` is a list of tensors, or of groups: dicts with `"params"` and any settings that
    differ from the optimizer's. Half-precision parameters get f32 master weights and f32 state.
    With `shard=True`, each rank of `gt.distributed` keeps those for its own part of the weights.
    """

    _steps_whole_tensors = False

    def __init__(self, params: Params, shard: bool, **defaults: Any) -> None:
        name = type(self).__name__
        groups = as_groups(name, params, defaults)
        for settings in (defaults, *groups):
            settings["lr"] = as_setting(name, "lr", settings["lr"])
            self._check_settings(name, settings)
        parameters = [tensor for group in groups for tensor in group["params"]]
        self._shards: Shards | None = None
        if as_flag(name, "shard", shard) and (ranks := current_ranks(name)).size > 1:
            ranks.agree(name, "parameters", list(map(_described, parameters)))
            self._shards = Shards(ranks, parameters, self._steps_whole_tensors)
        self._device = device = parameters[0].device
        self._counts = generate(functions.copy, (len(parameters),), i64, device, 0)
        self._lrs = generate(functions.copy, (len(groups),), f64, device, 0.0)
        self._lr_factor = generate(functions.copy, (), f64, device, 1.0)
        self._schedule_serial = 0
        self._first_lrs = [group["lr"] for group in groups]
        self._groups = tuple(
            ParamGroup(group, _element(self._lrs, index)) for index, group in enumerate(groups)
        )
        self._states: list[ParameterState] = []
        self._states_by_group: list[list[ParameterState]] = []
        for group in groups:
            moments = self._moments(group)
            states = [
                ParameterState(index, tensor, _element(self._counts, index), moments, self._shards)
                for index, tensor in enumerate(group["params"], len(self._states))
            ]
            self._states += states
            self._states_by_group.append(states)
        for state in self._states:
            if state.parameter._requires_grad:
                state.allocate()

    @abstractmethod
    def _check_settings(self, op: str, settings: dict[str, Any]) -> None:
        """Check a group's settings, and replace them with plain floats and bools."""

    @abstractmethod
    def _moments(self, group: Mapping[str, Any]) -> Sequence[str]:
        """The names of the tensors kept for each parameter, which start as zeros."""

    def _with_directions(self, group: Mapping[str, Any], batch: Batch) -> Batch:
        """Work that needs memory belongs here, before anything is written."""
        return batch

    @abstractmethod
    def _update(self, group: Mapping[str, Any], batch: Batch) -> None: ...

    @property
    def param_groups(self) -> tuple[ParamGroup, ...]:
        """Each group's `"params"` and settings, as a mapping in which `"lr"` can be assigned."""
        return self._groups

    @property
    def lr(self) -> float:
        """The first group's learning rate, before any schedule's factor.

        Assigning it sets every group's, in the proportions that they were made with.
        """
        return float(self._groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        name, first = type(self).__name__, self._first_lrs[0]
        value = as_setting(name, "lr", value)
        if not first and any(self._first_lrs):
            raise ShapeError(
                f"{name}: the first group was made with lr 0, so the others have no proportion "
                "to it; assign param_groups[i]['lr'] for each"
            )
        for group, own in zip(self._groups, self._first_lrs):
            group["lr"] = value if own == first else value * (own / first)

    def step(self, grads: GradStore) -> None:
        """Update each parameter that has a gradient in `grads`, without waiting for the GPU.

        While an error such as a bad index is waiting to be raised, nothing changes. Nor does it
        if the device runs out of memory, and Ctrl-C waits for the whole step.
        """
        uninterrupted(partial(self._step, self._gather(grads)))

    def _gather(self, grads: GradStore) -> _Work:
        """Each group's parameters that have gradients, and those; checked before any is stepped."""
        op = f"{type(self).__name__}.step"
        if not isinstance(grads, GradStore):
            raise KindError(
                f"{op}: needs the GradStore that loss.backward() gives, not {describe(grads)}"
            )
        grads._check_whole(op)
        work: _Work = []
        written = {state.parameter._storage for state in self._states}
        for states in self._states_by_group:
            work.append(([], []))
            for state in states:
                state.check_unchanged(op)
                if tracing.tracer is not None:
                    tracing.tracer.depend_on_tensor(state.parameter)
                if entry := grads._entries.get(state.parameter._id):
                    if state.parameter._node is not None:
                        raise AutogradError(f"{op}: parameter {state.index} is no longer a leaf")
                    grad = entry[1]
                    check_same_device(op, state.parameter, grad)
                    state.check_has_values(op, grad)
                    work[-1][0].append(state)
                    work[-1][1].append(copy(alias(grad)) if grad._storage in written else grad)
        self._check_replicas(op, [state for states, _ in work for state in states], grads)
        if not any(states for states, _ in work):
            warnings.warn(
                f"{op}: none of its parameters has a gradient, so nothing is trained. Make the "
                "optimizer last, after copying or moving tensors and after add_lora.",
                stacklevel=3,
            )
        return work

    def _check_replicas(self, op: str, stepped: list[ParameterState], grads: GradStore) -> None:
        if self._shards or self._has_replicas():
            numbers = known_ranks().numbers
            for state in stepped:
                if state.parameter._id not in numbers:
                    raise DistributedError(
                        f"{op}: parameter {state.index} is not in a replicated model, so the ranks "
                        "would drift apart; give its module to gt.distributed.replicate"
                    )
            check_averaged(op, [state.parameter._id for state in stepped], grads._averaged)

    def _has_replicas(self) -> bool:
        numbers = known_ranks().numbers
        return bool(numbers) and any(state.parameter._id in numbers for state in self._states)

    def _step(self, work: _Work) -> None:
        self._prepare(work, None)()

    def _prepare(self, work: _Work, allowed: Record | None) -> Callable[[], None]:
        """Take the memory that a step needs, and give what does its writes."""
        batches = []
        with set_grad_enabled(False):
            for group, (states, grads) in zip(self._groups, work):
                for state in states:
                    state.allocate()
                if states:
                    batch = Batch(states, grads, group._lr, self._lr_factor, allowed)
                    batches.append((group, self._with_directions(group, batch)))
        return partial(self._write, batches, allowed)

    def _write(self, batches: list[tuple[ParamGroup, Batch]], allowed: Record | None) -> None:
        op = f"{type(self).__name__}.step"
        stepped = [state.index for _, batch in batches for state in batch.states]
        try:
            with set_grad_enabled(False):
                for group, batch in batches:
                    self._update(group, batch)
                if self._shards:
                    self._shards.share_weights(op, set(stepped))
            self._advance_counts(stepped, allowed)
        except BaseException as error:
            error.add_note(f"{op} may have updated only some parameters; load a checkpoint.")
            raise

    def _advance_counts(self, indices: list[int], allowed: Record | None) -> None:
        shared = () if allowed is None else (allowed,)
        runs = []
        for _, pairs in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
            run = [index for _, index in pairs]
            runs.append(alias(self._counts, Layout((len(run),), (1,), run[0])))
        if len(runs) == 1:
            store("step", _count_step, runs, runs[0], *shared, guarded=True)
        else:
            rows = [(run,) for run in runs]
            store_each(_count_step, rows, *shared, working=i64, updated=1, guarded=True)

    def state_dict(self) -> dict[str, Tensor]:
        """The state as a flat dict of tensors, which later steps go on changing.

        The keys are `lr` (one for each group), `step` (one for each parameter) and
        `state.{i}.{name}`, where i counts the parameters through all groups. A sharded optimizer
        gives a whole copy on the CPU, so every rank must call this.
        """
        return self._whole_state(keep=True)

    def _whole_state(self, keep: bool) -> dict[str, Tensor]:
        """Without `keep`, a rank only helps another to gather the shards."""
        tensors: dict[str, Tensor] = {"lr": alias(self._lrs), "step": alias(self._counts)}
        if self._shards and keep:  # these must not run ahead of the copied moments
            tensors = {key: copy(to_device(x, "cpu")) for key, x in tensors.items()}
        for state in self._states:
            state.check_unchanged("state_dict")
            state.forget_if_lost()
            for name, tensor in state.tensors.items():
                whole = self._shards.gathered(state.index, tensor, keep) if self._shards else tensor
                if whole is not None:
                    tensors[state.key(name)] = alias(whole)
        return tensors

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copy in what `state_dict` gave, from any device. If it is refused, nothing changes.

        Settings other than the learning rates stay as this optimizer was made. If it is sharded,
        every rank must call this.
        """
        if self._shards:
            self._shards.ranks.share("load_state_dict of a sharded optimizer", None)
        lrs, saved = self._check_saved(state_dict)
        for state in saved:
            state.allocate()
        for state in self._states:
            if state in saved:
                for name, tensor in state.tensors.items():
                    restore(tensor, state.own(contiguous(alias(state_dict[state.key(name)]))))
            else:
                state.reset()
        restore(self._counts, state_dict["step"])
        for group, lr in zip(self._groups, lrs):
            group["lr"] = lr

    def _check_saved(
        self, tensors: Mapping[str, Tensor]
    ) -> tuple[list[float], set[ParameterState]]:
        """The saved learning rates, and the parameters that have saved state."""
        check_mapping(tensors)
        forms: dict[str, Form] = {"lr": (self._lrs.shape, f64), "step": (self._counts.shape, i64)}
        check_state(self, {key: tensors[key] for key in forms if key in tensors}, forms)
        lrs = [as_setting(LOAD, "lr", lr) for lr in to_numpy(LOAD, tensors["lr"]).tolist()]
        saved = set()
        for state, count in zip(self._states, to_numpy(LOAD, tensors["step"]).tolist()):
            state.check_unchanged(LOAD)
            if count < 0:
                raise FormatError(f"{LOAD}: 'step' holds the negative count {count}")
            keys = [state.key(name) for name in state.names]
            if count or any(key in tensors for key in keys):  # else it was frozen all along
                forms |= dict.fromkeys(keys, (state.shape, state.dtype._compute))
                saved.add(state)
        check_state(self, tensors, forms)
        return lrs, saved

    def __reduce__(self) -> NoReturn:
        # Its tensors are views of each other, and their copies would not be.
        raise KindError(f"{type(self).__name__} cannot be pickled or copied; use its state_dict()")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._groups))})"


def _described(x: Record) -> str:
    """All that decides how it is sharded."""
    frozen = "" if x._requires_grad else "frozen "
    return f"{frozen}{x.dtype} {x.shape} with strides {x._layout.strides}"


def _element(vector: R, index: int) -> R:
    element: R = alias(vector, Layout((), (), index))
    return element
