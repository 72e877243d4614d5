"""Adadelta."""

from collections.abc import Mapping
from typing import Any

from gputensor.ops.pointwise.expression import Expr
from gputensor.ops.pointwise.functions import sqrt
from gputensor.optim.checks import as_setting
from gputensor.optim.groups import Params
from gputensor.optim.optimizer import Optimizer
from gputensor.optim.updates import Batch, Element, run_rule


def _adadelta(x: Element, rho: Expr, share: Expr, eps: Expr) -> None:
    state, grad = x.state, x.grad
    state["square_avg"] = rho * state["square_avg"] + share * grad * grad
    delta = sqrt(state["acc_delta"] + eps) / sqrt(state["square_avg"] + eps) * grad
    state["acc_delta"] = rho * state["acc_delta"] + share * delta * delta
    x.weight = x.weight - x.lr * delta


class Adadelta(Optimizer):
    """Adadelta: d = g·√(u + eps) / √(v + eps), then w −= lr·d.

    v and u are running means of g² and d², which decay by `rho`. g includes `weight_decay`·w.
    """

    state_names = ("square_avg", "acc_delta")

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        shard: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "rho": rho,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, defaults, shard=shard)

    def _check_settings(self, op: str, settings: dict[str, Any]) -> None:
        settings["rho"] = as_setting(op, "rho", settings["rho"], most=1)
        super()._check_settings(op, settings)

    def _update(self, group: Mapping[str, Any], batch: Batch) -> None:
        numbers = {"rho": group["rho"], "share": 1 - group["rho"], "eps": group["eps"]}
        run_rule(_adadelta, group, batch, decoupled=False, **numbers)
