"""Cross-entropy and the negative log likelihood. `core.primitives` has the formulas."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from gputensor.core import primitives as prims
from gputensor.core.dtypes import Kind, bool_, f64, i64
from gputensor.core.errors import ArgumentError, IndexRangeError, KindError, ShapeError
from gputensor.core.graph import tracked
from gputensor.core.layout import TensorSpec, dense_in_order, dense_spec, spec_of
from gputensor.core.tensor import TensorImpl
from gputensor.ops import checks
from gputensor.ops.bind import bind
from gputensor.ops.checks import R
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import Axis, gather, take
from gputensor.ops.indexing.joining import positions
from gputensor.ops.nn.softmax import softmax
from gputensor.ops.op import Op, Operands, tensors_in
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.elementwise import PointwiseMany, apply, upcast
from gputensor.ops.pointwise.expression import Expr, checked, eq, mul, ne, pick
from gputensor.ops.precision import widened
from gputensor.ops.reductions import reduce

_OP = "cross_entropy"


class Labels(NamedTuple):
    """`indices` is i64, and -1 wherever `counted` is false."""

    indices: TensorImpl
    counted: TensorImpl


def cross_entropy(
    x: R,
    target: TensorImpl,
    weight: TensorImpl | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> R:
    weight = widened(weight)
    rows = _classes_last(_OP, x, weight, reduction)
    smoothing = as_smoothing(_OP, smoothing)
    checks.check_tensor(_OP, target, what="the target")
    if target.dtype.kind is Kind.FLOAT:
        target = widened(target)
        _check_probabilities(x, target, ignore_index)
        probabilities = _classes_last(_OP, target, None, reduction)
        return reduced(_of_probabilities(rows, probabilities, weight, smoothing), reduction)
    labels = _labels(_OP, x, target, ignore_index)
    return _over_labels(_OP, row_losses(rows, labels, weight, smoothing), labels, weight, reduction)


def nll_loss(
    x: R, target: TensorImpl, weight: TensorImpl | None, ignore_index: int, reduction: str
) -> R:
    op = "nll_loss"
    rows = _classes_last(op, x, weight, reduction)
    labels = _labels(op, x, target, ignore_index)
    losses: R = _chosen_losses(op, rows, labels, weight)
    return _over_labels(op, losses, labels, weight, reduction)


def check_reduction(op: str, reduction: object, *others: str) -> None:
    checks.check_choice(op, "reduction", reduction, ("mean", "sum", "none", *others))


def reduced(losses: R, reduction: str) -> R:
    if reduction == "none":
        return losses
    return reduce("sum" if reduction == "sum" else "mean", losses)


def times_or_zero(factor: Expr, value: Expr) -> Expr:
    """A product in which 0 times infinity is 0: an impossible outcome costs nothing."""
    return factor * pick(eq(factor, 0) & fn.isinf(value), 0, value)


def as_smoothing(op: str, smoothing: float) -> float:
    smoothing = checks.as_scalar(op, f64, smoothing)
    if not 0 <= smoothing <= 1:
        raise ArgumentError(f"{op}: label_smoothing must be from 0 to 1, not {smoothing}")
    return smoothing


def keep_and_share(smoothing: float, classes: int) -> tuple[float, float]:
    """The target's mass that stays on the label, and what each class gets of the rest."""
    return 1 - smoothing, smoothing / classes


def _class_dim(x: TensorImpl) -> int:
    return min(1, len(x.shape) - 1)


def _classes_last(op: str, x: R, weight: TensorImpl | None, reduction: str) -> R:
    checks.check_tensor(op, x, Kind.FLOAT)
    check_reduction(op, reduction)
    rank, dim = len(x.shape), _class_dim(x)
    if not rank or not x.shape[dim]:
        raise ShapeError(
            f"{op}: shape {x.shape} has no classes; pass (classes,) or (batch, classes, ...)"
        )
    if weight is not None:
        checks.check_companion(op, x, weight, "the weight")
        if weight.shape != (x.shape[dim],):
            raise ShapeError(
                f"{op}: the weight has shape {weight.shape}, and needs one value for each class: "
                f"{x.shape[dim]}, the size of dim {dim} of {x.shape}"
            )
    return views.permute(x, (0, *range(2, rank), 1), op) if rank > 2 else x


def _labels(op: str, x: TensorImpl, target: TensorImpl, ignore_index: int) -> Labels:
    checks.check_tensor(op, target, Kind.INT, "the target")
    checks.check_same_device(op, x, target)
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


def _check_probabilities(x: TensorImpl, target: TensorImpl, ignore_index: int) -> None:
    if target.shape != x.shape:
        raise KindError(
            f"{_OP}: a Float target holds probabilities, and needs the input's shape {x.shape}, "
            f"not {target.shape}; convert class indices with cast_int()"
        )
    checks.check_companion(_OP, x, target, "the target")
    if checks.as_int(_OP, "ignore_index", ignore_index) >= 0:
        raise KindError(f"{_OP}: ignore_index needs Int class indices, not probabilities")


def _over_labels(
    op: str, losses: R, labels: Labels, weight: TensorImpl | None, reduction: str
) -> R:
    if reduction == "mean":
        return mean_over(op, reduce("sum", losses), labels, weight)
    return reduced(losses, reduction)


def row_losses(x: R, labels: Labels, weight: TensorImpl | None, smoothing: float) -> R:
    out: R = bind(CrossEntropy(smoothing), x, *labels, weight)
    return out


class CrossEntropy(Op):
    """The loss of each row of checked arguments, with classes last."""

    name = _OP
    has_residuals = True
    smoothing: float

    def infer(self, x: TensorImpl, *_: Any) -> tuple[TensorSpec, ...]:
        return (spec_of(x.shape[:-1], x.dtype._compute),) * 3

    def primitive(
        self, x: TensorImpl, indices: TensorImpl, counted: TensorImpl, weight: Any
    ) -> prims.Primitive | None:
        if weight is not None and tracked(weight):  # the kernels give it no gradient
            return None
        return prims.CrossEntropy(weight is not None, self.smoothing > 0)

    def operands(
        self, out: Any, x: TensorImpl, indices: TensorImpl, counted: TensorImpl, weight: Any
    ) -> Operands:
        return tensors_in((x, indices, weight)), out, keep_and_share(self.smoothing, x.shape[-1])

    def decompose(
        self, x: TensorImpl, indices: TensorImpl, counted: TensorImpl, weight: Any
    ) -> Any:
        return _decomposed(x, Labels(indices, counted), weight, self.smoothing)

    def save(self, out: Sequence[TensorImpl], *inputs: Any) -> Sequence[Any]:
        return *inputs, *out[1:]

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], *saved: Any) -> tuple[TensorImpl]:
        return (bind(CrossEntropyBackward(self.smoothing), grad, *saved),)


class CrossEntropyBackward(Op):
    """Its inputs are the gradient, then the inputs and the residuals of `CrossEntropy`."""

    name = _OP
    smoothing: float

    def infer(self, grad: TensorImpl, x: TensorImpl, *_: Any) -> TensorSpec:
        # In x's order of dims, so that one walk suits both, and undoing the permute needs no copy.
        order = sorted(range(len(x.shape)), key=lambda dim: -x._layout.strides[dim])
        return dense_spec(dense_in_order(x.shape, order), x.dtype)

    def primitive(self, grad: TensorImpl, *saved: Any) -> prims.Primitive:
        return prims.CrossEntropyBackward(saved[3] is not None, self.smoothing > 0)

    def operands(self, out: TensorImpl, grad: TensorImpl, *saved: Any) -> Operands:
        x, indices, _, weight, *statistics = saved
        inputs = tensors_in((grad, x, indices, *statistics, weight))
        return inputs, (out,), keep_and_share(self.smoothing, x.shape[-1])

    def decompose(self, grad: TensorImpl, *saved: Any) -> TensorImpl:
        x, indices, counted, weight, *_ = saved
        return logits_gradient(grad, x, Labels(indices, counted), weight, self.smoothing)


def _counted_rows(x: TensorImpl, labels: Labels) -> TensorImpl:
    """Widened, with zeros in ignored rows, whose NaNs would otherwise reach the gradient."""
    return apply(pick, views.unsqueeze(labels.counted, -1), x, 0, dtype=x.dtype._compute)


def _negated_if(counted: Expr, value: Expr, weight: Expr) -> Expr:
    return -pick(counted, value, 0) * weight


def _chosen_losses(op: str, logs: TensorImpl, labels: Labels, weight: TensorImpl | None) -> Any:
    chosen = gather(logs, views.unsqueeze(labels.indices, -1), -1, unique=True)
    factor = 1.0 if weight is None else label_weights(op, labels, weight)
    chosen = views.squeeze(chosen, -1)
    return apply(_negated_if, labels.counted, chosen, factor, dtype=logs.dtype._compute)


def _smoothed(counted: Expr, chosen: Expr, summed: Expr, keep: Expr, share: Expr) -> Expr:
    return pick(counted, keep * chosen - share * summed, 0)


def _decomposed(x: TensorImpl, labels: Labels, weight: TensorImpl | None, smoothing: float) -> Any:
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
    grad: TensorImpl, x: TensorImpl, labels: Labels, weight: TensorImpl | None, smoothing: float
) -> TensorImpl:
    """The gradient of `row_losses` from plain ops, so that it has gradients itself."""
    p = softmax(_counted_rows(x, labels), -1)
    hit = apply(eq, views.unsqueeze(labels.indices, -1), positions(x.shape[-1:], x))
    mix = keep_and_share(smoothing, x.shape[-1])
    q = apply(_target_mass, hit, 1.0 if weight is None else weight, *mix, working=p.dtype)
    counted, grad = views.unsqueeze(labels.counted, -1), views.unsqueeze(grad, -1)
    return apply(_cross_entropy_backward, counted, grad, p, q, reduce("sum", q, -1, keepdim=True))


def _surprise(log: Expr, probability: Expr, weight: Expr, keep: Expr, share: Expr) -> Expr:
    return -times_or_zero(weight * (probability * keep + share), log)


def _of_probabilities(x: R, target: TensorImpl, weight: TensorImpl | None, smoothing: float) -> R:
    logs = softmax(upcast(x), -1, log=True)
    mix = keep_and_share(smoothing, x.shape[-1])
    terms: Any = apply(_surprise, logs, target, 1.0 if weight is None else weight, *mix)
    out: R = reduce("sum", terms, -1)
    return out


def _bad_label(op: str, index: int, classes: int) -> IndexRangeError:
    return IndexRangeError(
        f"{op}: target index {index} is out of range for {classes} classes; "
        f"use 0 to {classes - 1}, or ignore_index for a place that has no target"
    )


@cache
def _checking(op: str) -> Callable[..., tuple[Expr, Expr]]:
    def formula(target: Expr, classes: Expr, ignore_index: Expr) -> tuple[Expr, Expr]:
        given, inside = ne(target, ignore_index), (target >= 0) & (target < classes)
        index = pick(given & inside, target, -1)
        return checked(index, given & ~inside, _bad_label, target, classes), given & inside

    formula.__name__ = op
    return formula


def labels_of(op: str, target: TensorImpl, classes: int, ignore_index: int) -> Labels:
    """Until its error is raised, a target out of range stands as an ignored one."""
    ignore_index = int(checks.as_scalar(op, i64, checks.as_int(op, "ignore_index", ignore_index)))
    checking = PointwiseMany(op, _checking(op), i64, (i64, bool_))
    return Labels(*bind(checking, target, classes, ignore_index))


def label_weights(op: str, labels: Labels, weight: TensorImpl) -> TensorImpl:
    """Each label's class weight, and 0 for an ignored one."""
    taken = take(Axis(op, 0), weight, views.flatten(labels.indices))
    taken = views.reshape(taken, labels.indices.shape)
    return apply(pick, labels.counted, taken, 0, dtype=weight.dtype._compute)


def _mean_loss(total: Expr, count: Expr) -> Expr:
    """NaN if nothing counts, but with a gradient of 0."""
    none = eq(count, 0)
    return pick(none, math.nan, total / pick(none, 1, count))


def mean_over(op: str, total: R, labels: Labels, weight: TensorImpl | None = None) -> R:
    """The total over the number, or the weight, of the labels that count."""
    count = reduce("sum", labels.counted if weight is None else label_weights(op, labels, weight))
    return apply(_mean_loss, total, count)  # type: ignore[return-value]
