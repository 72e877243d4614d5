"""Cross-entropy and the negative log likelihood. `core.fused.cross_entropy` has the formulas."""

from collections.abc import Sequence
from typing import Any

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import Kind, f64
from gputensor.core.errors import KindError, ShapeError
from gputensor.core.fused.cross_entropy import CrossEntropy, CrossEntropyBackward
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import dense_in_order
from gputensor.core.record import Record, alias
from gputensor.ops import views
from gputensor.ops.checks import (
    R,
    as_int,
    as_scalar,
    check_companion,
    check_same_device,
    check_tensor,
    result_of,
)
from gputensor.ops.elementwise import apply, widened
from gputensor.ops.expression import Expr, eq, mul, pick
from gputensor.ops.fusion import has_fast_form, has_fast_gradient
from gputensor.ops.gathering import gather
from gputensor.ops.labels import Labels, label_weights, labels_of, mean_over
from gputensor.ops.losses import check_reduction, reduced, times_or_zero
from gputensor.ops.patterns import positions
from gputensor.ops.reductions import reduce
from gputensor.ops.softmax import softmax

_OP = "cross_entropy"


def cross_entropy(
    x: R, target: Record, weight: Record | None, ignore_index: int, reduction: str, smoothing: float
) -> R:
    rows = _classes_last(_OP, x, weight, reduction)
    smoothing = as_smoothing(_OP, smoothing)
    check_tensor(_OP, target, what="the target")
    if target.dtype.kind is Kind.FLOAT:
        _check_probabilities(x, target, ignore_index)
        probabilities = _classes_last(_OP, target, None, reduction)
        return reduced(_of_probabilities(rows, probabilities, weight, smoothing), reduction)
    labels = _labels(_OP, x, target, ignore_index)
    return _over_labels(_OP, row_losses(rows, labels, weight, smoothing), labels, weight, reduction)


def nll_loss(x: R, target: Record, weight: Record | None, ignore_index: int, reduction: str) -> R:
    op = "nll_loss"
    rows = _classes_last(op, x, weight, reduction)
    labels = _labels(op, x, target, ignore_index)
    losses: R = _chosen_losses(op, rows, labels, weight)
    return _over_labels(op, losses, labels, weight, reduction)


def as_smoothing(op: str, smoothing: float) -> float:
    smoothing = as_scalar(op, f64, smoothing)
    if not 0 <= smoothing <= 1:
        raise ShapeError(f"{op}: label_smoothing must be from 0 to 1, not {smoothing}")
    return smoothing


def keep_and_share(smoothing: float, classes: int) -> tuple[float, float]:
    """The target's mass that stays on the label, and what each class gets of the rest."""
    return 1 - smoothing, smoothing / classes


def _class_dim(x: Record) -> int:
    return min(1, len(x.shape) - 1)


def _classes_last(op: str, x: R, weight: Record | None, reduction: str) -> R:
    check_tensor(op, x, Kind.FLOAT)
    check_reduction(op, reduction)
    rank, dim = len(x.shape), _class_dim(x)
    if not rank or not x.shape[dim]:
        raise ShapeError(
            f"{op}: shape {x.shape} has no classes; pass (classes,) or (batch, classes, ...)"
        )
    if weight is not None:
        check_companion(op, x, weight, "the weight")
        if weight.shape != (x.shape[dim],):
            raise ShapeError(
                f"{op}: the weight has shape {weight.shape}, and needs one value for each class: "
                f"{x.shape[dim]}, the size of dim {dim} of {x.shape}"
            )
    return views.permute(x, (0, *range(2, rank), 1), op) if rank > 2 else x


def _labels(op: str, x: Record, target: Record, ignore_index: int) -> Labels:
    check_tensor(op, target, Kind.INT, "the target")
    check_same_device(op, x, target)
    dim = _class_dim(x)
    wanted = (*x.shape[:dim], *x.shape[dim + 1 :])
    if target.shape != wanted:
        fix = ""
        if target.shape == x.shape[:-1]:
            fix = (
                "; these classes seem to be last, so pass "
                f"input.reshape(-1, {x.shape[-1]}) and target.reshape(-1)"
            )
        elif target.shape == x.shape and op == _OP:
            fix = "; if it holds probabilities, convert it with cast_float()"
        raise ShapeError(
            f"{op}: classes lie along dim {dim}, so an input of shape {x.shape} needs a target of "
            f"shape {wanted}, not {target.shape}{fix}"
        )
    return labels_of(op, target, x.shape[dim], ignore_index)


def _check_probabilities(x: Record, target: Record, ignore_index: int) -> None:
    if target.shape != x.shape:
        raise KindError(
            f"{_OP}: a Float target holds probabilities, and needs the input's shape {x.shape}, "
            f"not {target.shape}; convert class indices with cast_int()"
        )
    check_companion(_OP, x, target, "the target")
    if as_int(_OP, "ignore_index", ignore_index) >= 0:
        raise KindError(f"{_OP}: ignore_index needs Int class indices, not probabilities")


def _over_labels(op: str, losses: R, labels: Labels, weight: Record | None, reduction: str) -> R:
    if reduction == "mean":
        return mean_over(op, reduce("sum", losses), labels, weight)
    return reduced(losses, reduction)


def row_losses(x: R, labels: Labels, weight: Record | None, smoothing: float) -> R:
    """The loss of each row of checked arguments, with classes last."""
    weights = () if weight is None else (weight,)
    primitive = CrossEntropy(bool(weights), smoothing > 0)
    losses: R
    if not has_fast_form(primitive, x) or tracked(*weights):
        losses = _decomposed(x, labels, weight, smoothing)
        return losses
    inputs: list[Record] = [x, labels.indices, *weights]
    outputs = [result_of(_OP, x.shape[:-1], x.dtype._compute, *inputs) for _ in range(3)]
    dispatch(primitive, inputs, outputs, keep_and_share(smoothing, x.shape[-1]))
    losses = outputs[0]
    if tracked(x):
        attach(_OP, losses, (x,), _rule, x, *labels, weight, smoothing, *outputs[1:])
    return losses


def _rule(
    grad: Record,
    needed: Sequence[bool],
    x: Record,
    indices: Record,
    counted: Record,
    weight: Record | None,
    smoothing: float,
    *statistics: Record,
) -> tuple[Record]:
    weights = () if weight is None else (weight,)
    primitive = CrossEntropyBackward(bool(weights), smoothing > 0)
    if not has_fast_gradient(primitive, x):
        return (logits_gradient(grad, x, Labels(indices, counted), weight, smoothing),)
    inputs = (grad, x, indices, *statistics, *weights)
    # In x's order of dims, so that one walk suits both, and undoing the permute needs no copy.
    order = sorted(range(len(x.shape)), key=lambda dim: -x._layout.strides[dim])
    out = alias(result_of(_OP, x.shape, x.dtype, *inputs), dense_in_order(x.shape, order))
    dispatch(primitive, inputs, (out,), keep_and_share(smoothing, x.shape[-1]))
    return (out,)


def _counted_rows(x: Record, labels: Labels) -> Record:
    """Widened, with zeros in ignored rows, whose NaNs would otherwise reach the gradient."""
    return apply(pick, views.unsqueeze(labels.counted, -1), x, 0, dtype=x.dtype._compute)


def _negated_if(counted: Expr, value: Expr, weight: Expr) -> Expr:
    return -pick(counted, value, 0) * weight


def _chosen_losses(op: str, logs: Record, labels: Labels, weight: Record | None) -> Any:
    chosen = gather(logs, views.unsqueeze(labels.indices, -1), -1, unique=True)
    factor = 1.0 if weight is None else label_weights(op, labels, weight)
    chosen = views.squeeze(chosen, -1)
    return apply(_negated_if, labels.counted, chosen, factor, dtype=logs.dtype._compute)


def _smoothed(counted: Expr, chosen: Expr, summed: Expr, keep: Expr, share: Expr) -> Expr:
    return pick(counted, keep * chosen - share * summed, 0)


def _decomposed(x: Record, labels: Labels, weight: Record | None, smoothing: float) -> Any:
    logs = softmax(_counted_rows(x, labels), -1, log=True)
    chosen = _chosen_losses(_OP, logs, labels, weight)
    if not smoothing:
        return chosen
    summed = reduce("sum", logs if weight is None else apply(mul, logs, weight), -1)
    return apply(_smoothed, labels.counted, chosen, summed, *keep_and_share(smoothing, x.shape[-1]))


def _target_mass(hit: Expr, weight: Expr, keep: Expr, share: Expr) -> Expr:
    return weight * (pick(hit, keep, 0) + share)


def _cross_entropy_backward(counted: Expr, grad: Expr, p: Expr, q: Expr, mass: Expr) -> Expr:
    return pick(counted, grad, 0) * (mass * p - q)


def logits_gradient(
    grad: Record, x: Record, labels: Labels, weight: Record | None, smoothing: float
) -> Record:
    """The gradient of `row_losses` from plain ops, so that it has gradients itself."""
    p = softmax(_counted_rows(x, labels), -1)
    hit = apply(eq, views.unsqueeze(labels.indices, -1), positions(x.shape[-1:], x))
    mix = keep_and_share(smoothing, x.shape[-1])
    q = apply(_target_mass, hit, 1.0 if weight is None else weight, *mix, working=p.dtype)
    counted, grad = views.unsqueeze(labels.counted, -1), views.unsqueeze(grad, -1)
    return apply(_cross_entropy_backward, counted, grad, p, q, reduce("sum", q, -1, keepdim=True))


def _surprise(log: Expr, probability: Expr, weight: Expr, keep: Expr, share: Expr) -> Expr:
    return -times_or_zero(weight * (probability * keep + share), log)


def _of_probabilities(x: R, target: Record, weight: Record | None, smoothing: float) -> R:
    logs = softmax(widened(x), -1, log=True)
    mix = keep_and_share(smoothing, x.shape[-1])
    terms: Any = apply(_surprise, logs, target, 1.0 if weight is None else weight, *mix)
    losses: R = reduce("sum", terms, -1)
    return losses
