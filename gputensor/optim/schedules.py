"""Learning-rate schedules, computed on the device from a step count that lives there."""

import math
from collections.abc import Mapping

from gputensor.core.dtypes import f64, i64
from gputensor.core.errors import ArgumentError, FormatError, KindError
from gputensor.core.tensor import alias
from gputensor.ops.checks import as_count, describe
from gputensor.ops.host import to_numpy
from gputensor.ops.indexing.writes import store
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, generate
from gputensor.ops.pointwise.expression import Expr, Formula, mul, pick
from gputensor.optim import checks
from gputensor.optim.checks import LOAD, SETTINGS, as_setting
from gputensor.optim.optimizer import Optimizer
from gputensor.tensors import FloatTensor, Tensor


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


class Schedule:
    """The base of the schedules. Each multiplies the rate of all an optimizer's groups by a factor.

    Call `step()` after each of the optimizer's steps. A new schedule replaces the optimizer's last.
    """

    def __init__(
        self, optimizer: Optimizer, formula: Formula, warmup: int, total: int, final: float
    ) -> None:
        self._op = op = type(self).__name__
        if not isinstance(optimizer, Optimizer):
            raise KindError(f"{op}: needs an optimizer, not {describe(optimizer)}")
        warmup, total = as_count(op, "warmup_steps", warmup), as_count(op, "total_steps", total)
        if warmup > total:
            raise ArgumentError(f"{op}: warmup_steps ({warmup}) is more than total_steps ({total})")
        final = as_setting(op, "final_factor", final)
        self._settings = {"warmup_steps": warmup, "total_steps": total, "final_factor": final}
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
        checks.guard("the optimizer's schedule", vars(self._optimizer), "_schedule_serial")
        if self._serial != self._optimizer._schedule_serial:
            raise ArgumentError(f"{self._op}: its optimizer has since been given another schedule")
        targets = self._count, self._optimizer._lr_factor
        arguments = start, by, *map(float, self._settings.values())
        store(self._op, self._formula, targets, *arguments, working=f64, guarded=guarded)


class WarmupSchedule(Schedule):
    """Step t, counted from 0, has the factor (t + 1) / warmup_steps, until that reaches 1."""

    def __init__(self, optimizer: Optimizer, warmup_steps: int) -> None:
        super().__init__(optimizer, _linear_schedule, warmup_steps, warmup_steps, 1.0)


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
        super().__init__(optimizer, _linear_schedule, warmup_steps, total_steps, final_factor)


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
        super().__init__(optimizer, _cosine_schedule, warmup_steps, total_steps, final_factor)
