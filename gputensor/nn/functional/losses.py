"""Loss functions.

The loss of a half-precision input is f32, and Float targets and weights beside one may be f32.
`reduction` is "mean", "sum", or "none" for each element's own loss.
"""

import math
from typing import Literal, TypeAlias

import numpy as np

from gputensor.core.dtypes import Kind, f64
from gputensor.core.errors import ArgumentError
from gputensor.ops import checks
from gputensor.ops.nn import cross_entropy as class_ops
from gputensor.ops.nn import linear_cross_entropy as linear_ops
from gputensor.ops.nn.cross_entropy import check_reduction, reduced, times_or_zero
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.elementwise import apply
from gputensor.ops.pointwise.expression import Expr, Formula, ScalarOp, checked, eq, pick
from gputensor.ops.precision import in_f32, widened
from gputensor.tensors import FloatTensor, IntTensor

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def cross_entropy(
    input: FloatTensor,
    target: IntTensor | FloatTensor,
    weight: FloatTensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> FloatTensor:
    """-Σ weight[c] * q[c] * log_softmax(input)[c] over the classes c, for target probabilities q.

    `input` holds logits, as (classes,) or (batch, classes, ...): classes lie along dim 1, so
    flatten a language model's (batch, length, classes) first. A logit of -inf rules its class out.

    An Int `target` has the input's shape less the classes, and q is 1 at the class that it names.
    Where it is `ignore_index`, the loss and the gradient are 0. Any other value outside 0 to
    classes - 1 is an `IndexRangeError`, which on a GPU comes at the next read. "mean" divides by
    the number of targets that count, or by the sum of their weights, and is NaN if there are none.

    A Float `target` has the input's shape and is q itself. "mean" divides by the number of losses.

    `weight` has shape (classes,). `label_smoothing` replaces q with (1 - s) * q + s / classes.
    """
    return class_ops.cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing)


def linear_cross_entropy(
    input: FloatTensor,
    weight: FloatTensor,
    target: IntTensor,
    bias: FloatTensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> FloatTensor:
    """The `cross_entropy` of `input @ weight.T + bias`, holding the logits a chunk at a time.

    `input` is (..., width), `weight` (classes, width), `target` (...) and `bias` (classes,). A
    chunk is usually a quarter of the rows, and at most about 512 MB. Logits too small for chunks
    to save memory are computed whole. With `softcap`, each logit x first becomes
    `softcap * tanh(x / softcap)`.

    Gradients are computed along with the loss, so evaluate under `gt.no_grad()`. With reduction
    "none", backward computes the logits again instead, and with `create_graph` it holds them all.
    """
    return linear_ops.linear_cross_entropy(
        input, weight, target, bias, ignore_index, reduction, label_smoothing, softcap
    )


@in_f32
def nll_loss(
    input: FloatTensor,
    target: IntTensor,
    weight: FloatTensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> FloatTensor:
    """-weight[target] * input[target], for log probabilities.

    Shapes, `ignore_index` and "mean" are those of `cross_entropy` with an Int target.
    """
    return class_ops.nll_loss(input, target, weight, ignore_index, reduction)


def _loss(
    op: str,
    formula: Formula,
    x: FloatTensor,
    target: FloatTensor,
    reduction: str,
    *numbers: float,
    **weights: FloatTensor | None,
) -> FloatTensor:
    """Reduces `formula(x, target, *numbers, *weights)`, in which a missing weight is 1."""
    checks.check_tensor(op, x, Kind.FLOAT)
    target = widened(target)
    checks.check_companion(op, x, target, "the target")
    checks.check_same_shape(op, x, target, "reshape the target, or broadcast_as if that is meant")
    check_reduction(op, reduction)
    for name, weight in weights.items():
        if weight is not None:
            checks.check_companion(op, x, weight, f"the {name}")
            checks.check_broadcasts_to(op, weight.shape, x.shape)
    factors = [1.0 if weight is None else weight for weight in weights.values()]
    return reduced(apply(formula, x, target, *numbers, *factors, dtype=x.dtype._compute), reduction)


def _mse_loss(x: Expr, target: Expr) -> Expr:
    return fn.sqr(x - target)


def mse_loss(
    input: FloatTensor, target: FloatTensor, *, reduction: Reduction = "mean"
) -> FloatTensor:
    """(input - target)². The shapes must be equal: nothing is broadcast."""
    return _loss("mse_loss", _mse_loss, input, target, reduction)


def _l1_loss(x: Expr, target: Expr) -> Expr:
    return fn.abs_(x - target)


def l1_loss(
    input: FloatTensor, target: FloatTensor, *, reduction: Reduction = "mean"
) -> FloatTensor:
    """|input - target|, for equal shapes."""
    return _loss("l1_loss", _l1_loss, input, target, reduction)


def _smooth_l1_loss(x: Expr, target: Expr, beta: Expr) -> Expr:
    error = x - target
    near = fn.abs_(error) < beta
    # Masked first, or an infinite error would put NaN in the gradient through the unused branch.
    return pick(near, 0.5 * fn.sqr(pick(near, error, 0)) / beta, fn.abs_(error) - 0.5 * beta)


def smooth_l1_loss(
    input: FloatTensor, target: FloatTensor, *, reduction: Reduction = "mean", beta: float = 1.0
) -> FloatTensor:
    """d² / (2 * beta) where d < beta, else d - beta / 2, with d = |input - target|."""
    op = "smooth_l1_loss"
    beta = checks.as_scalar(op, f64, beta)
    if not 0 <= beta < math.inf:
        raise ArgumentError(f"{op}: beta must be finite and at least 0, not {beta}")
    if beta == 0:
        return _loss(op, _l1_loss, input, target, reduction)
    return _loss(op, _smooth_l1_loss, input, target, reduction, beta)


def _huber_loss(x: Expr, target: Expr, delta: Expr) -> Expr:
    return delta * _smooth_l1_loss(x, target, delta)


def huber_loss(
    input: FloatTensor, target: FloatTensor, *, reduction: Reduction = "mean", delta: float = 1.0
) -> FloatTensor:
    """d² / 2 where d < delta, else delta * (d - delta / 2), with d = |input - target|."""
    delta = checks.as_scalar("huber_loss", f64, delta)
    if not 0 < delta < math.inf:
        raise ArgumentError(f"huber_loss: delta must be finite and above 0, not {delta}")
    return _loss("huber_loss", _huber_loss, input, target, reduction, delta)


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


def binary_cross_entropy(
    input: FloatTensor,
    target: FloatTensor,
    weight: FloatTensor | None = None,
    *,
    reduction: Reduction = "mean",
) -> FloatTensor:
    """-weight * (target * ln(input) + (1 - target) * ln(1 - input)), for probabilities.

    `input` and `target` have one shape, which `weight` broadcasts to. The logarithms stop at -100,
    and an input outside 0 to 1 gives NaN. After a sigmoid, `binary_cross_entropy_with_logits` is
    more accurate.
    """
    op = "binary_cross_entropy"
    return _loss(op, _binary_cross_entropy, input, target, reduction, weight=weight)


def _binary_cross_entropy_with_logits(x: Expr, target: Expr, weight: Expr, positive: Expr) -> Expr:
    if_true = times_or_zero(positive * target, fn.softplus(-x))
    return weight * (if_true + times_or_zero(1 - target, fn.softplus(x)))


def binary_cross_entropy_with_logits(
    input: FloatTensor,
    target: FloatTensor,
    weight: FloatTensor | None = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: FloatTensor | None = None,
) -> FloatTensor:
    """-weight * (pos_weight * target * ln(p) + (1 - target) * ln(1 - p)), p = sigmoid(input).

    `input` and `target` have one shape, which both weights broadcast to. No logit overflows.
    """
    op, formula = "binary_cross_entropy_with_logits", _binary_cross_entropy_with_logits
    return _loss(op, formula, input, target, reduction, weight=weight, pos_weight=pos_weight)


def _kl_div(x: Expr, target: Expr) -> Expr:
    return times_or_zero(target, fn.ln(pick(eq(target, 0), 1, target)) - x)


def _kl_div_of_logs(x: Expr, target: Expr) -> Expr:
    return fn.exp(target) * pick(eq(target, -math.inf), 0, target - x)


def kl_div(
    input: FloatTensor,
    target: FloatTensor,
    *,
    reduction: Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> FloatTensor:
    """target * (ln(target) - input), and 0 where the target is 0, for equal shapes.

    `input` holds log probabilities, and so does `target` if `log_target`. The mean divergence of a
    batch is "batchmean", the sum over the size of dim 0; "mean" divides by the number of elements.
    """
    check_reduction("kl_div", reduction, "batchmean")
    formula = _kl_div_of_logs if log_target else _kl_div
    if reduction != "batchmean":
        return _loss("kl_div", formula, input, target, reduction)
    return _loss("kl_div", formula, input, target, "sum") / (input.shape[0] if input.shape else 1)


def _poisson_of_logs(x: Expr, target: Expr, eps: Expr) -> Expr:
    return fn.exp(x) - target * x


def _poisson(x: Expr, target: Expr, eps: Expr) -> Expr:
    return x - target * fn.ln(x + eps)


def _with_stirling(loss: Expr, target: Expr) -> Expr:
    count = pick(target <= 1, 1, target)
    return loss + pick(target <= 1, 0, count * fn.ln(count) - count + fn.ln(math.tau * count) / 2)


def poisson_nll_loss(
    input: FloatTensor,
    target: FloatTensor,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: Reduction = "mean",
) -> FloatTensor:
    """rate - target * ln(rate), where `input` is ln(rate) or, without `log_input`, the rate.

    `full` adds Stirling's estimate of ln(target!) for targets above 1.
    """
    op, formula = "poisson_nll_loss", _poisson_of_logs if log_input else _poisson
    check_reduction(op, reduction)
    losses = _loss(op, formula, input, target, "none", checks.as_eps(op, eps))
    return reduced(apply(_with_stirling, losses, target) if full else losses, reduction)


def _negative_variance(*_: object) -> ArgumentError:
    return ArgumentError("gaussian_nll_loss: var must be at least 0")


def _gaussian(x: Expr, target: Expr, var: Expr, same: Expr, eps: Expr, constant: Expr) -> Expr:
    # `same` is the variance without its gradient, which passes the floor as if it were not there.
    is_low = checked(same < eps, same < 0, _negative_variance, 0, 0)
    floored = pick(is_low, eps + (var - same), var)
    return (fn.ln(floored) + fn.sqr(x - target) / floored) / 2 + constant


@in_f32
def gaussian_nll_loss(
    input: FloatTensor,
    target: FloatTensor,
    var: FloatTensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: Reduction = "mean",
) -> FloatTensor:
    """(ln(v) + (input - target)² / v) / 2, with v = max(var, eps). `full` adds ln(2π) / 2.

    `var` broadcasts to the input, or has its shape less the last dim. A negative one raises,
    which on a GPU happens at the next read.
    """
    op = "gaussian_nll_loss"
    checks.check_tensor(op, input, Kind.FLOAT)
    checks.check_companion(op, input, target, "the target")
    checks.check_broadcasts_to(op, target.shape, input.shape)
    check_reduction(op, reduction)
    if isinstance(var, FloatTensor):
        checks.check_companion(op, input, var, "var")
        var = var.unsqueeze(-1) if input.rank and var.shape == input.shape[:-1] else var
        checks.check_broadcasts_to(op, var.shape, input.shape)
        same: FloatTensor | float = var.detach()
    else:
        var = same = checks.as_scalar(op, f64, var)
    numbers = checks.as_eps(op, eps), math.log(math.tau) / 2 if full else 0.0
    losses = apply(_gaussian, input, target, var, same, *numbers, dtype=input.dtype._compute)
    return reduced(losses, reduction)
