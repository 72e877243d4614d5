"""Learning-rate schedules, computed on the device from a step count that lives there."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from gputensor.core.dispatch import upload
from gputensor.core.dtypes import f64, i64
from gputensor.core.errors import ArgumentError, FormatError, KindError
from gputensor.core.tensor import alias
from gputensor.ops.checks import as_count, describe
from gputensor.ops.host import to_numpy
from gputensor.ops.indexing.writes import store
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, generate
from gputensor.ops.pointwise.expression import Expr, Formula, add, mul, pick
from gputensor.optim import checks
from gputensor.optim.checks import LOAD, SETTINGS, as_setting
from gputensor.optim.optimizer import Optimizer
from gputensor.tensors import FloatTensor, Tensor

_MILESTONES = 64  # each is an argument of one kernel
_TABLE_STEPS = 10_000_000


def _progress(step: Expr, warmup: Expr, total: Expr) -> Expr:
    return pick(step >= total, 1, (step - warmup) / (total - warmup))


def _warmed(step: Expr, warmup: Expr, afterwards: Expr) -> Expr:
    return pick(step < warmup, (step + 1) / warmup, afterwards)


def _linear_schedule(count: Expr, by: Expr, warmup: Expr, total: Expr, final: Expr) -> object:
    step = count + by
    left = 1 - _progress(step, warmup, total)
    return step, _warmed(step, warmup, final + (1 - final) * left)


def _cosine_schedule(count: Expr, by: Expr, warmup: Expr, total: Expr, final: Expr) -> object:
    step = count + by
    left = 0.5 * (1 + functions.cos(math.pi * _progress(step, warmup, total)))
    return step, _warmed(step, warmup, final + (1 - final) * left)


def exponential_schedule(count: Expr, by: Expr, gamma: Expr) -> object:
    return count + by, functions.power(gamma, count + by)


def _step_schedule(count: Expr, by: Expr, size: Expr, gamma: Expr) -> object:
    return count + by, functions.power(gamma, functions.floor((count + by) / size))


def _multi_step_schedule(count: Expr, by: Expr, gamma: Expr, *milestones: Expr) -> object:
    step = count + by
    return step, math.prod(pick(step >= milestone, gamma, 1) for milestone in milestones)


def _check_optimizer(op: str, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise KindError(f"{op}: needs an optimizer, not {describe(optimizer)}")


def _ramp(
    owner: object, formula: Formula, warmup: int, total: int, final: float
) -> tuple[Any, ...]:
    """The arguments of `Schedule`, for a warm-up and a decay."""
    op = type(owner).__name__
    warmup, total = as_count(op, "warmup_steps", warmup), as_count(op, "total_steps", total)
    if warmup > total:
        raise ArgumentError(f"{op}: warmup_steps ({warmup}) is more than total_steps ({total})")
    final = as_setting(op, "final_factor", final)
    settings = {"warmup_steps": warmup, "total_steps": total, "final_factor": final}
    return settings, formula, warmup, total, final


class Schedule:
    """The base of the schedules. Each multiplies the rate of all an optimizer's groups by a factor.

    Call `step()` after each of the optimizer's steps. A new schedule replaces the optimizer's last.
    """

    def __init__(
        self, optimizer: Optimizer, settings: dict[str, Any], formula: Formula, *numbers: float
    ) -> None:
        """`formula(count, by, *numbers)` gives the step `count + by` and its factor."""
        self._op = type(self).__name__
        _check_optimizer(self._op, optimizer)
        self._settings, self._numbers = settings, tuple(map(float, numbers))
        self._optimizer, self._formula = optimizer, formula
        self._count = generate(functions.copy, (), i64, optimizer._device, 0)
        self._serial = optimizer._schedule_serial = optimizer._schedule_serial + 1
        self._move(0, 0.0)

    @property
    def lr(self) -> FloatTensor:
        """The first group's rate in the coming step: a rank-0 f64 tensor on the device."""
        return apply(mul, self._optimizer._lr_factor, self._optimizer._groups[0]._lr)

    def step(self) -> None:
        """Move on by one step, unless an error such as a bad index is waiting to be raised."""
        self._move(self._count, 1.0, guarded=True)

    def state_dict(self) -> dict[str, Tensor]:
        """The number of steps taken, under the key `step`, and the `settings`."""
        return {"step": alias(self._count), SETTINGS: checks.settings_tensor(self, self._settings)}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Go to the step that `state_dict` gave. Other `settings` than this one's are refused."""
        saved = checks.saved_settings(self, state_dict, self._settings)
        if differences := [
            f"{name}={saved[name]} was saved, and this {self._op} has {name}={own}"
            for name, own in self._settings.items()
            if saved[name] != own
        ]:
            raise FormatError(
                f"{LOAD}: {'; '.join(differences)}. Build it as the one that was saved, or, to go "
                f'on from the saved step with the new settings, del state["{SETTINGS}"] first'
            )
        checks.check_state(self, state_dict, {"step": ((), i64)})
        count = int(to_numpy(LOAD, state_dict["step"]))
        if count < 0:
            raise FormatError(f"{LOAD}: 'step' is the negative count {count}")
        self._move(count, 0.0)

    def _move(self, start: Tensor | int, by: float, guarded: bool = False) -> None:
        self._check_current()
        self._write(start, by, guarded)

    def _check_current(self) -> None:
        checks.guard("the optimizer's schedule", vars(self._optimizer), "_schedule_serial")
        if self._serial != self._optimizer._schedule_serial:
            raise ArgumentError(f"{self._op}: its optimizer has since been given another schedule")

    def _write(self, start: Tensor | int, by: float, guarded: bool) -> None:
        targets = self._count, self._optimizer._lr_factor
        arguments = start, by, *self._numbers
        store(self._op, self._formula, targets, *arguments, working=f64, guarded=guarded)


class WarmupSchedule(Schedule):
    """Step t, counted from 0, has the factor (t + 1) / warmup_steps, until that reaches 1."""

    def __init__(self, optimizer: Optimizer, warmup_steps: int) -> None:
        super().__init__(optimizer, *_ramp(self, _linear_schedule, warmup_steps, warmup_steps, 1.0))


class LinearSchedule(Schedule):
    """A warm-up, then a straight line from 1 to `final_factor` at `total_steps`, where it stays."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        *,
        warmup_steps: int = 0,
        final_factor: float = 0.0,
    ) -> None:
        ramp = _ramp(self, _linear_schedule, warmup_steps, total_steps, final_factor)
        super().__init__(optimizer, *ramp)


class CosineSchedule(Schedule):
    """A warm-up, then half a cosine from 1 to `final_factor` at `total_steps`, where it stays."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        *,
        warmup_steps: int = 0,
        final_factor: float = 0.0,
    ) -> None:
        ramp = _ramp(self, _cosine_schedule, warmup_steps, total_steps, final_factor)
        super().__init__(optimizer, *ramp)


class StepSchedule(Schedule):
    """Multiplies the rate by `gamma` after every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        op = type(self).__name__
        size, gamma = as_count(op, "step_size", step_size, 1), as_setting(op, "gamma", gamma)
        settings = {"step_size": size, "gamma": gamma}
        super().__init__(optimizer, settings, _step_schedule, size, gamma)


class MultiStepSchedule(Schedule):
    """Multiplies the rate by `gamma` at each of the steps in `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        op = type(self).__name__
        if not isinstance(milestones, Iterable):
            raise KindError(f"{op}: milestones must be a list of steps, not {describe(milestones)}")
        steps = sorted(as_count(op, "a milestone", x) for x in islice(milestones, _MILESTONES + 1))
        if len(steps) > _MILESTONES:
            raise ArgumentError(f"{op}: takes up to {_MILESTONES} milestones; use FunctionSchedule")
        gamma = as_setting(op, "gamma", gamma)
        settings = {"milestones": steps, "gamma": gamma}
        super().__init__(optimizer, settings, _multi_step_schedule, gamma, *steps)


class ExponentialSchedule(Schedule):
    """Multiplies the rate by `gamma` after every step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        gamma = as_setting(type(self).__name__, "gamma", gamma)
        super().__init__(optimizer, {"gamma": gamma}, exponential_schedule, gamma)


class FunctionSchedule(Schedule):
    """Step t has the factor `function(t)`, up to `total_steps`, where it stays.

    The function is called for every step at the start, and the factors are kept on the device.
    """

    def __init__(
        self, optimizer: Optimizer, function: Callable[[int], float], total_steps: int
    ) -> None:
        op = type(self).__name__
        _check_optimizer(op, optimizer)
        if not callable(function):
            raise KindError(f"{op}: needs a function of the step, not {describe(function)}")
        if (total := as_count(op, "total_steps", total_steps)) > _TABLE_STEPS:
            raise ArgumentError(f"{op}: total_steps may be up to {_TABLE_STEPS:,}, not {total:,}")
        factors = np.fromiter(
            (as_setting(op, f"function({t})", function(t)) for t in range(total + 1)), np.float64
        )
        self._factors: FloatTensor = upload(factors, optimizer._device)
        # Rounded, since another machine's math library may differ in the last bit.
        checksum = zlib.crc32(factors.astype("<f4").tobytes())
        super().__init__(optimizer, {"total_steps": total, "checksum": checksum}, add)

    def _write(self, start: Tensor | int, by: float, guarded: bool) -> None:
        store(self._op, self._formula, (self._count,), start, by, working=f64, guarded=guarded)
        place = apply(functions.minimum, self._count, len(self._factors) - 1)
        store(self._op, functions.copy, (self._optimizer._lr_factor,), self._factors[place])
