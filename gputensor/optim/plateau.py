"""A schedule that lowers the rate when a metric stops improving."""

import math
from collections.abc import Mapping
from typing import Any

from gputensor.core.dtypes import Kind, f64
from gputensor.core.errors import ArgumentError, FormatError, ShapeError
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops.checks import as_count, as_scalar, check_choice, check_tensor
from gputensor.ops.host import to_device, to_numpy
from gputensor.ops.indexing.views import reshape
from gputensor.ops.indexing.writes import store
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import filled
from gputensor.ops.pointwise.expression import Expr, pick
from gputensor.optim import checks
from gputensor.optim.checks import LOAD, as_setting
from gputensor.optim.optimizer import Optimizer
from gputensor.optim.schedules import Schedule, exponential_schedule
from gputensor.tensors import FloatTensor, Tensor


def _plateau(
    count: Expr, factor: Expr, best: Expr, bad: Expr, cooling: Expr, metric: Expr, *settings: Expr
) -> tuple[Expr, ...]:
    sign, scale, shift, shrink, patience, cooldown, least = settings
    is_better = sign * metric < sign * (best * scale + shift)
    bad = pick(is_better | (cooling > 0), 0, bad + 1)
    lowers = bad > patience
    return (
        count + 1,
        pick(lowers, functions.maximum(factor * shrink, least), factor),
        pick(is_better, metric, best),
        pick(lowers, 0, bad),
        pick(lowers, cooldown, functions.maximum(cooling - 1, 0)),
    )


class PlateauSchedule(Schedule):
    """Multiplies the rate by `factor` after more than `patience` steps with no better metric.

    It is PyTorch's `ReduceLROnPlateau`, with `min_factor` in place of `min_lr`. A metric is better
    if it beats the best by `threshold`, and `cooldown` steps after a change are not counted.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        *,
        min_factor: float = 0.0,
    ) -> None:
        op = type(self).__name__
        check_choice(op, "mode", mode, ("min", "max"))
        check_choice(op, "threshold_mode", threshold_mode, ("rel", "abs"))
        sign, threshold = 1.0 if mode == "min" else -1.0, as_setting(op, "threshold", threshold)
        margin = (
            (1 - sign * threshold, 0.0) if threshold_mode == "rel" else (1.0, -sign * threshold)
        )
        numbers = {
            "factor": as_setting(op, "factor", factor, below=1),
            "patience": as_count(op, "patience", patience),
            "cooldown": as_count(op, "cooldown", cooldown),
            "min_factor": as_setting(op, "min_factor", min_factor, most=1),
        }
        settings = {"mode": mode, "threshold": threshold, "threshold_mode": threshold_mode}
        super().__init__(optimizer, settings | numbers, exponential_schedule, 1.0)
        self._rule = sign, *margin, *map(float, numbers.values())
        self._state: dict[str, Any] = {
            "factor": optimizer._lr_factor,
            "best": filled(optimizer._lr_factor, sign * math.inf),
            "bad_steps": filled(optimizer._lr_factor, 0.0),
            "cooldown": filled(optimizer._lr_factor, 0.0),
        }

    def step(self, metric: FloatTensor | float | None = None) -> None:
        """Take the next value of the metric, such as an epoch's validation loss. Nothing waits."""
        if metric is None:
            raise ArgumentError(f"{self._op}: call step(metric) yourself, after each validation")
        value: TensorImpl | float
        if isinstance(metric, TensorImpl):
            check_tensor(self._op, metric, Kind.FLOAT, "the metric")
            if metric.numel() != 1:
                raise ShapeError(f"{self._op}: the metric must be one number, not {metric.shape}")
            value = to_device(reshape(alias(metric), ()), self._count.device)
        else:
            value = as_scalar(self._op, f64, metric)
        self._check_current()
        targets = self._count, *self._state.values()
        store(self._op, _plateau, targets, *targets, value, *self._rule, working=f64, guarded=True)

    def state_dict(self) -> dict[str, Tensor]:
        """A schedule's usual keys, and `factor`, `best`, `bad_steps` and `cooldown`."""
        return super().state_dict() | {key: alias(x) for key, x in self._state.items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Go on from what `state_dict` gave. Other `settings` than this one's are refused."""
        checks.saved_settings(self, state_dict, self._settings)
        own = {key: state_dict[key] for key in self._state if key in state_dict}
        checks.check_state(self, own, dict.fromkeys(self._state, ((), f64)))
        values = {key: float(to_numpy(LOAD, x)) for key, x in own.items()}
        if not 0 <= values["factor"] <= 1:
            raise FormatError(f"{LOAD}: 'factor' must be from 0 to 1, not {values['factor']}")
        super().load_state_dict({key: x for key, x in state_dict.items() if key not in own})
        for key, target in self._state.items():
            store(LOAD, functions.copy, (target,), values[key])
