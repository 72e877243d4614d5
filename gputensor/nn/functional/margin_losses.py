"""Losses that ask for a margin: between classes, or between the distances of embeddings.

Dtypes and `reduction` are as in the other losses. A target of 1 or -1 may be Int or Float.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from gputensor.core.dtypes import Kind, f64
from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.nn.functional.distances import pairwise_distance
from gputensor.nn.functional.linear import one_hot
from gputensor.nn.functional.losses import Reduction, binary_cross_entropy_with_logits
from gputensor.ops import checks
from gputensor.ops.nn.cross_entropy import check_reduction, reduced
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.elementwise import apply, upcast
from gputensor.ops.pointwise.expression import Expr, Formula, eq, ne, pick
from gputensor.ops.precision import in_f32
from gputensor.tensors import FloatTensor, IntTensor


def _widened(op: str, reduction: str, x: FloatTensor, *others: FloatTensor) -> list[FloatTensor]:
    check_reduction(op, reduction)
    checks.check_tensor(op, x, Kind.FLOAT)
    for other in others:
        checks.check_companion(op, x, other, "each input")
        if other.rank != x.rank:
            raise ShapeError(f"{op}: shapes {x.shape} and {other.shape} must have the same rank")
    return [upcast(each) for each in (x, *others)]


def _signed(
    op: str, formula: Formula, x: FloatTensor, target: Any, margin: float, reduction: str
) -> FloatTensor:
    checks.check_tensor(op, target, what="the target")
    if target.dtype.kind is not Kind.INT:
        checks.check_tensor(op, target, Kind.FLOAT, "the target")
        checks.check_same_dtype(op, x, upcast(target))
    return reduced(apply(formula, x, target, checks.as_scalar(op, f64, margin)), reduction)


def _hinge(x: Expr) -> Expr:
    return pick(x < 0, 0, x)  # unlike relu, it passes the gradient at 0, as PyTorch's losses do


def _margin_ranking_loss(difference: Expr, target: Expr, margin: Expr) -> Expr:
    return _hinge(margin - target * difference)


@in_f32
def margin_ranking_loss(
    input1: FloatTensor,
    input2: FloatTensor,
    target: FloatTensor | IntTensor,
    margin: float = 0.0,
    *,
    reduction: Reduction = "mean",
) -> FloatTensor:
    """max(0, margin - target · (input1 - input2))."""
    op = "margin_ranking_loss"
    first, second = _widened(op, reduction, input1, input2)
    checks.check_tensor(op, target, what="the target")
    if target.rank != first.rank:
        raise ShapeError(f"{op}: shapes {first.shape} and {target.shape} must have the same rank")
    return _signed(op, _margin_ranking_loss, first - second, target, margin, reduction)


def _hinge_embedding_loss(x: Expr, target: Expr, margin: Expr) -> Expr:
    return pick(ne(target, 1), _hinge(margin - x), 0) + pick(ne(target, -1), x, 0)


@in_f32
def hinge_embedding_loss(
    input: FloatTensor,
    target: FloatTensor | IntTensor,
    margin: float = 1.0,
    *,
    reduction: Reduction = "mean",
) -> FloatTensor:
    """The input where the target is 1, and max(0, margin - input) where it is -1."""
    op = "hinge_embedding_loss"
    (x,) = _widened(op, reduction, input)
    return _signed(op, _hinge_embedding_loss, x, target, margin, reduction)


def _soft_margin_loss(x: Expr, target: Expr, margin: Expr) -> Expr:
    return fn.softplus(margin - target * x)


@in_f32
def soft_margin_loss(
    input: FloatTensor, target: FloatTensor | IntTensor, *, reduction: Reduction = "mean"
) -> FloatTensor:
    """ln(1 + exp(-target · input)), for a target that broadcasts to the input."""
    op = "soft_margin_loss"
    (x,) = _widened(op, reduction, input)
    checks.check_tensor(op, target, what="the target")
    checks.check_broadcasts_to(op, target.shape, x.shape)
    return _signed(op, _soft_margin_loss, x, target, 0.0, reduction)


def _cosine_embedding_loss(cosine: Expr, target: Expr, margin: Expr) -> Expr:
    return pick(eq(target, 1), 1 - cosine, pick(eq(target, -1), _hinge(cosine - margin), 0))


@in_f32
def cosine_embedding_loss(
    input1: FloatTensor,
    input2: FloatTensor,
    target: FloatTensor | IntTensor,
    margin: float = 0.0,
    *,
    reduction: Reduction = "mean",
) -> FloatTensor:
    """1 - cos where the target is 1, and max(0, cos - margin) where it is -1, for pairs of rows."""
    op = "cosine_embedding_loss"
    a, b = _widened(op, reduction, input1, input2)
    checks.check_tensor(op, target, what="the target")
    if a.rank not in (1, 2) or target.rank != a.rank - 1:
        raise ShapeError(
            f"{op}: needs inputs ([batch,] width) and a target ([batch]), "
            f"not {a.shape} and {target.shape}"
        )
    cosines = (a * b).sum(-1) / ((a.sqr().sum(-1) + 1e-12) * (b.sqr().sum(-1) + 1e-12)).sqrt()
    return _signed(op, _cosine_embedding_loss, cosines, target, margin, reduction)


@in_f32
def triplet_margin_with_distance_loss(
    anchor: FloatTensor,
    positive: FloatTensor,
    negative: FloatTensor,
    *,
    distance_function: Callable[[FloatTensor, FloatTensor], FloatTensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: Reduction = "mean",
) -> FloatTensor:
    """max(0, margin + d(anchor, positive) - d(anchor, negative)); d is `pairwise_distance`.

    With `swap`, the negative's distance is from whichever of the other two is nearer.
    """
    op = "triplet_margin_loss"
    wide = _widened(op, reduction, anchor, positive, negative)
    if not margin > 0:
        raise ArgumentError(f"{op}: margin must be above 0, not {margin}")
    if distance_function is None:
        distance_function, (anchor, positive, negative) = pairwise_distance, wide
    far = distance_function(anchor, negative)
    if swap:
        far = far.broadcast_minimum(distance_function(positive, negative))
    gap = upcast(distance_function(anchor, positive)) - upcast(far)
    return reduced(apply(_hinge, gap + margin), reduction)


@in_f32
def triplet_margin_loss(
    anchor: FloatTensor,
    positive: FloatTensor,
    negative: FloatTensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: Reduction = "mean",
) -> FloatTensor:
    """`triplet_margin_with_distance_loss`, for the `pairwise_distance` with this `p` and `eps`."""
    wide = _widened("triplet_margin_loss", reduction, anchor, positive, negative)
    distance = partial(pairwise_distance, p=p, eps=eps)
    return triplet_margin_with_distance_loss(
        *wide, distance_function=distance, margin=margin, swap=swap, reduction=reduction
    )


def _class_rows(op: str, x: FloatTensor, target: IntTensor, reduction: str) -> FloatTensor:
    (x,) = _widened(op, reduction, x)
    checks.check_tensor(op, target, Kind.INT, "the target")
    if x.rank > 2 or x.shape[-1:] == (0,):
        raise ShapeError(f"{op}: needs an input of shape ([batch,] classes), not {x.shape}")
    return x.reshape((1, 1, *x.shape)[-2:])


@in_f32
def multi_margin_loss(
    input: FloatTensor,
    target: IntTensor,
    p: int = 1,
    margin: float = 1.0,
    weight: FloatTensor | None = None,
    *,
    reduction: Reduction = "mean",
) -> FloatTensor:
    """weight[y] · Σ max(0, margin - x[y] + x[i])ᵖ / classes, over each i but the target y."""
    op = "multi_margin_loss"
    x = _class_rows(op, input, target, reduction)
    if p not in (1, 2):
        raise ArgumentError(f"{op}: p must be 1 or 2, not {p}")
    if target.rank > 1 or target.flatten().shape != x.shape[:1]:
        raise ShapeError(f"{op}: needs a class for each row of {input.shape}, not {target.shape}")
    checks.check_parameter(op, input, weight, "the weight", x.shape[1:])
    labels = target.flatten()
    hinges = (margin - x.gather(labels[:, None], 1) + x).relu() ** p
    losses = (one_hot(labels, x.shape[1]) == 0).pick(hinges, 0.0).mean(1)
    if weight is not None:
        losses = losses * upcast(weight).index_select(labels, 0)
    return reduced(losses.reshape(target.shape), reduction)


@in_f32
def multilabel_margin_loss(
    input: FloatTensor, target: IntTensor, *, reduction: Reduction = "mean"
) -> FloatTensor:
    """Σ max(0, 1 - x[y] + x[i]) / classes, over the targets y and the other classes i.

    `target` has the input's shape, and each row lists classes up to its first -1. This holds
    classes² values for each row.
    """
    op = "multilabel_margin_loss"
    x = _class_rows(op, input, target, reduction)
    checks.check_same_shape(op, input, target, "fill each row of the target up with -1")
    labels = target.reshape(x.shape)
    listed = (labels < 0).cast_int().cumsum(1) == 0
    counts = x.detach().zeros_like()
    counts = counts.scatter_add(listed.pick(labels, 0), listed.cast_float(x.dtype), 1)
    hinges = (1 - x[:, :, None] + x[:, None, :]).relu() * counts[:, :, None]
    losses = (counts == 0).pick(hinges.sum(1), 0.0).mean(1)
    return reduced(losses.reshape(input.shape[:-1]), reduction)


@in_f32
def multilabel_soft_margin_loss(
    input: FloatTensor,
    target: FloatTensor | IntTensor,
    weight: FloatTensor | None = None,
    *,
    reduction: Reduction = "mean",
) -> FloatTensor:
    """The mean over the last dim of `binary_cross_entropy_with_logits`, for targets of 0 or 1."""
    (x,) = _widened("multilabel_soft_margin_loss", reduction, input)
    labels = target.cast_float(x.dtype) if isinstance(target, IntTensor) else target
    losses = binary_cross_entropy_with_logits(input, labels, weight, reduction="none")
    return reduced(losses.mean(-1), reduction)
