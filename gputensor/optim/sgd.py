"""Stochastic gradient descent."""

from collections.abc import Mapping, Sequence
from typing import Any

from gputensor.core.errors import ArgumentError
from gputensor.ops.pointwise.expression import Expr, eq, pick
from gputensor.optim.groups import Params
from gputensor.optim.optimizer import Optimizer
from gputensor.optim.updates import Batch, Element, run_rule


def _sgd(x: Element, momentum: Expr, undamped: Expr, nesterov: bool) -> None:
    grad = x.grad
    if "momentum_buffer" in x.state:
        share = pick(eq(x.step, 1), 1, undamped)  # the first gradient is taken whole
        buffer = x.state["momentum_buffer"] = momentum * x.state["momentum_buffer"] + share * grad
        grad = grad + momentum * buffer if nesterov else buffer
    x.weight = x.weight - x.lr * grad


class SGD(Optimizer):
    """Gradient descent: b = momentum·b + (1 − dampening)·g, then w −= lr·b.

    g includes `weight_decay`·w, and b starts as the first g. With `nesterov` the step is along
    g + momentum·b.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        shard: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults, shard=shard)

    def _check_settings(self, op: str, settings: dict[str, Any]) -> None:
        super()._check_settings(op, settings)
        if settings["nesterov"] and (settings["dampening"] or not settings["momentum"]):
            raise ArgumentError(f"{op}: nesterov needs a momentum above 0 and no dampening")

    def _moments(self, group: Mapping[str, Any]) -> Sequence[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def _update(self, group: Mapping[str, Any], batch: Batch) -> None:
        numbers = {"momentum": group["momentum"], "undamped": 1 - group["dampening"]}
        run_rule(_sgd, group, batch, decoupled=False, nesterov=group["nesterov"], **numbers)
