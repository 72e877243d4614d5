"""Adam and AdamW."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gputensor.ops.pointwise.expression import Expr
from gputensor.ops.pointwise.functions import expm1, maximum, sqrt
from gputensor.optim.checks import as_setting, as_tuple
from gputensor.optim.groups import Params
from gputensor.optim.optimizer import Optimizer
from gputensor.optim.updates import Batch, Element, run_rule


def _adam(
    x: Element, beta2: Expr, share1: Expr, share2: Expr, log_beta1: Expr, log_beta2: Expr, eps: Expr
) -> None:
    state, grad = x.state, x.grad
    mean = state["exp_avg"] = state["exp_avg"] + share1 * (grad - state["exp_avg"])
    square = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + share2 * grad * grad
    if "max_exp_avg_sq" in state:
        square = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], square)
    # In f32, 1 - 0.999 ** step would lose three digits.
    correction1, correction2 = -expm1(x.step * log_beta1), -expm1(x.step * log_beta2)
    # Grouped so that an element costs one root and one division.
    root = sqrt(correction2)
    x.weight = x.weight - (x.lr * root / correction1) * (mean / (sqrt(square) + eps * root))


class Adam(Optimizer):
    """Adam: w −= lr·m / (√v + eps), for bias-corrected running means m of g and v of g².

    g includes `weight_decay`·w unless the decay is decoupled, as in `AdamW`. `amsgrad` uses the
    greatest v so far.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        shard: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, shard=shard)

    def _check_settings(self, op: str, settings: dict[str, Any]) -> None:
        betas = as_tuple(op, "betas", settings["betas"], 2)
        settings["betas"] = tuple(as_setting(op, "each of betas", beta, below=1) for beta in betas)
        super()._check_settings(op, settings)

    def _moments(self, group: Mapping[str, Any]) -> Sequence[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]

    def _update(self, group: Mapping[str, Any], batch: Batch) -> None:
        beta1, beta2 = group["betas"]
        run_rule(
            _adam,
            group,
            batch,
            decoupled=group["decoupled_weight_decay"],
            beta2=beta2,
            share1=1 - beta1,
            share2=1 - beta2,
            log_beta1=math.log(beta1) if beta1 else -math.inf,
            log_beta2=math.log(beta2) if beta2 else -math.inf,
            eps=group["eps"],
        )


class AdamW(Adam):
    """`Adam` with decoupled weight decay: each step first multiplies w by 1 − lr·weight_decay."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        shard: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
            shard=shard,
        )
