"""Loss functions.

The loss of a half-precision input is f32, and Float targets and weights beside one may be f32.
`reduction` is "mean", "sum", or "none" for each element's own loss.
"""

from typing import Literal, TypeAlias

from gputensor.ops.nn import cross_entropy as class_ops
from gputensor.ops.nn import linear_cross_entropy as linear_ops
from gputensor.ops.nn import losses as ops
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


def mse_loss(
    input: FloatTensor, target: FloatTensor, *, reduction: Reduction = "mean"
) -> FloatTensor:
    """(input - target)². The shapes must be equal: nothing is broadcast."""
    return ops.mse_loss(input, target, reduction)


def l1_loss(
    input: FloatTensor, target: FloatTensor, *, reduction: Reduction = "mean"
) -> FloatTensor:
    """|input - target|, for equal shapes."""
    return ops.l1_loss(input, target, reduction)


def smooth_l1_loss(
    input: FloatTensor, target: FloatTensor, *, reduction: Reduction = "mean", beta: float = 1.0
) -> FloatTensor:
    """d² / (2 * beta) where d < beta, else d - beta / 2, with d = |input - target|."""
    return ops.smooth_l1_loss(input, target, reduction, beta)


def huber_loss(
    input: FloatTensor, target: FloatTensor, *, reduction: Reduction = "mean", delta: float = 1.0
) -> FloatTensor:
    """d² / 2 where d < delta, else delta * (d - delta / 2), with d = |input - target|."""
    return ops.huber_loss(input, target, reduction, delta)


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
    return ops.binary_cross_entropy(input, target, weight, reduction)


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
    return ops.binary_cross_entropy_with_logits(input, target, weight, reduction, pos_weight)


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
    return ops.kl_div(input, target, reduction, log_target)
