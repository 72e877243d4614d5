"""The losses that are elementwise formulas, and the reductions that all losses share."""

import math

import numpy as np

from gputensor.core.dtypes import Kind, f64
from gputensor.core.errors import ArgumentError
from gputensor.core.tensor import TensorImpl
from gputensor.ops import checks
from gputensor.ops.checks import R
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.elementwise import apply
from gputensor.ops.pointwise.expression import Expr, Formula, ScalarOp, div, eq, pick
from gputensor.ops.reductions import reduce


def check_reduction(op: str, reduction: object, *others: str) -> None:
    checks.check_choice(op, "reduction", reduction, ("mean", "sum", "none", *others))


def reduced(losses: R, reduction: str) -> R:
    return (
        losses if reduction == "none" else reduce("sum" if reduction == "sum" else "mean", losses)
    )


def _check_pair(op: str, x: TensorImpl, target: TensorImpl) -> None:
    checks.check_tensor(op, x, Kind.FLOAT)
    checks.check_companion(op, x, target, "the target")
    checks.check_same_shape(op, x, target, "reshape the target, or broadcast_as if that is meant")


def _factor(op: str, x: TensorImpl, weight: TensorImpl | None, what: str) -> TensorImpl | float:
    if weight is None:
        return 1.0
    checks.check_companion(op, x, weight, what)
    checks.check_broadcasts_to(op, weight.shape, x.shape)
    return weight


def _loss(op: str, formula: Formula, reduction: str, x: R, *others: TensorImpl | float) -> R:
    check_reduction(op, reduction)
    losses: R = apply(formula, x, *others, dtype=x.dtype._compute)  # type: ignore[assignment]
    return reduced(losses, reduction)


def _mse_loss(x: Expr, target: Expr) -> Expr:
    return fn.sqr(x - target)


def mse_loss(x: R, target: TensorImpl, reduction: str) -> R:
    _check_pair("mse_loss", x, target)
    return _loss("mse_loss", _mse_loss, reduction, x, target)


def _l1_loss(x: Expr, target: Expr) -> Expr:
    return fn.abs_(x - target)


def l1_loss(x: R, target: TensorImpl, reduction: str) -> R:
    _check_pair("l1_loss", x, target)
    return _loss("l1_loss", _l1_loss, reduction, x, target)


def _smooth_l1_loss(x: Expr, target: Expr, beta: Expr) -> Expr:
    error = x - target
    near = fn.abs_(error) < beta
    # Masked first, or an infinite error would put NaN in the gradient through the unused branch.
    return pick(near, 0.5 * fn.sqr(pick(near, error, 0)) / beta, fn.abs_(error) - 0.5 * beta)


def smooth_l1_loss(x: R, target: TensorImpl, reduction: str, beta: float) -> R:
    op = "smooth_l1_loss"
    _check_pair(op, x, target)
    beta = checks.as_scalar(op, f64, beta)
    if not 0 <= beta < math.inf:
        raise ArgumentError(f"{op}: beta must be finite and at least 0, not {beta}")
    if beta == 0:
        return _loss(op, _l1_loss, reduction, x, target)
    return _loss(op, _smooth_l1_loss, reduction, x, target, beta)


def _huber_loss(x: Expr, target: Expr, delta: Expr) -> Expr:
    return delta * _smooth_l1_loss(x, target, delta)


def huber_loss(x: R, target: TensorImpl, reduction: str, delta: float) -> R:
    _check_pair("huber_loss", x, target)
    delta = checks.as_scalar("huber_loss", f64, delta)
    if not 0 < delta < math.inf:
        raise ArgumentError(f"huber_loss: delta must be finite and above 0, not {delta}")
    return _loss("huber_loss", _huber_loss, reduction, x, target, delta)


# Logarithms that stop at -100. Their slopes stop at 1e12, so a saturated probability still learns.
_FLOORED = "tl.maximum(libdevice.%s({0}), -100.0, propagate_nan=tl.PropagateNan.ALL)"
_floored_ln = ScalarOp(
    "floored_ln",
    lambda x: np.maximum(np.log(x), -100),
    _FLOORED % "log",
    derivative=lambda g, y, x: (g / fn.clamp_min(x, 1e-12),),
)
_floored_log1p = ScalarOp(
    "floored_log1p",
    lambda x: np.maximum(np.log1p(x), -100),
    _FLOORED % "log1p",
    derivative=lambda g, y, x: (g / fn.clamp_min(1 + x, 1e-12),),
)


def _binary_cross_entropy(p: Expr, target: Expr, weight: Expr) -> Expr:
    return weight * ((target - 1) * _floored_log1p(-p) - target * _floored_ln(p))


def binary_cross_entropy(p: R, target: TensorImpl, weight: TensorImpl | None, reduction: str) -> R:
    op = "binary_cross_entropy"
    _check_pair(op, p, target)
    factor = _factor(op, p, weight, "the weight")
    return _loss(op, _binary_cross_entropy, reduction, p, target, factor)


def times_or_zero(factor: Expr, value: Expr) -> Expr:
    """A product in which 0 times infinity is 0: an impossible outcome costs nothing."""
    return factor * pick(eq(factor, 0) & fn.isinf(value), 0, value)


def _binary_cross_entropy_with_logits(x: Expr, target: Expr, weight: Expr, positive: Expr) -> Expr:
    if_true = times_or_zero(positive * target, fn.softplus(-x))
    return weight * (if_true + times_or_zero(1 - target, fn.softplus(x)))


def binary_cross_entropy_with_logits(
    x: R,
    target: TensorImpl,
    weight: TensorImpl | None,
    reduction: str,
    pos_weight: TensorImpl | None,
) -> R:
    op = "binary_cross_entropy_with_logits"
    _check_pair(op, x, target)
    factors = _factor(op, x, weight, "the weight"), _factor(op, x, pos_weight, "pos_weight")
    return _loss(op, _binary_cross_entropy_with_logits, reduction, x, target, *factors)


def _kl_div(x: Expr, target: Expr) -> Expr:
    return times_or_zero(target, fn.ln(pick(eq(target, 0), 1, target)) - x)


def _kl_div_of_logs(x: Expr, target: Expr) -> Expr:
    return fn.exp(target) * pick(eq(target, -math.inf), 0, target - x)


def kl_div(x: R, target: TensorImpl, reduction: str, log_target: bool) -> R:
    _check_pair("kl_div", x, target)
    check_reduction("kl_div", reduction, "batchmean")
    formula = _kl_div_of_logs if log_target else _kl_div
    if reduction != "batchmean":
        return _loss("kl_div", formula, reduction, x, target)
    return apply(div, _loss("kl_div", formula, "sum", x, target), x.shape[0] if x.shape else 1)
