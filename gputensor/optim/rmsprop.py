"""RMSprop."""

from collections.abc import Mapping, Sequence
from typing import Any

from gputensor.ops.pointwise.expression import Expr
from gputensor.ops.pointwise.functions import sqrt
from gputensor.optim.checks import as_setting
from gputensor.optim.groups import Params
from gputensor.optim.optimizer import Optimizer
from gputensor.optim.updates import Batch, Element, run_rule


def _rmsprop(x: Element, alpha: Expr, share: Expr, eps: Expr, momentum: Expr) -> None:
    state, grad = x.state, x.grad
    variance = state["square_avg"] = alpha * state["square_avg"] + share * grad * grad
    if "grad_avg" in state:
        mean = state["grad_avg"] = state["grad_avg"] + share * (grad - state["grad_avg"])
        variance = variance - mean * mean
    change = grad / (sqrt(variance) + eps)
    if "momentum_buffer" in state:
        change = state["momentum_buffer"] = momentum * state["momentum_buffer"] + change
    x.weight = x.weight - x.lr * change


class RMSprop(Optimizer):
    """RMSprop: v = alpha·v + (1 − alpha)·g², then w −= lr·g / (√v + eps).

    g includes `weight_decay`·w. `centered` takes the square of g's running mean from v, and
    `momentum` applies to the quotient.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        shard: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
            "maximize": maximize,
        }
        super().__init__(params, defaults, shard=shard)

    def _check_settings(self, op: str, settings: dict[str, Any]) -> None:
        settings["alpha"] = as_setting(op, "alpha", settings["alpha"], most=1)
        super()._check_settings(op, settings)

    def _moments(self, group: Mapping[str, Any]) -> Sequence[str]:
        optional = {"grad_avg": group["centered"], "momentum_buffer": group["momentum"]}
        return ["square_avg", *(name for name, used in optional.items() if used)]

    def _update(self, group: Mapping[str, Any], batch: Batch) -> None:
        alpha, eps, momentum = group["alpha"], group["eps"], group["momentum"]
        numbers = {"alpha": alpha, "share": 1 - alpha, "eps": eps, "momentum": momentum}
        run_rule(_rmsprop, group, batch, decoupled=False, **numbers)
