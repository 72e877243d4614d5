"""Layer, batch and group norm from plain primitives: they differ only in their dims."""

from typing import Any, NamedTuple

from gputensor.core.layout import Shape
from gputensor.core.record import Record, alias
from gputensor.ops import functions
from gputensor.ops.elementwise import apply, widened
from gputensor.ops.expression import Expr, mul, sub
from gputensor.ops.reductions import reduce


class Statistics(NamedTuple):
    """The mean is `center + residual`, which keeps its accuracy far from zero."""

    center: Record
    residual: Record
    variance: Record


def centered(x: Record, dims: Shape) -> tuple[Record, Statistics]:
    """x less its mean over `dims`, in the dtype that it is computed in."""
    wide = widened(x)
    center = _mean(alias(wide), dims)
    near = apply(sub, wide, center)
    residual = _mean(near, dims)
    deviations = apply(sub, near, residual)
    return deviations, Statistics(center, residual, _mean(apply(functions.sqr, deviations), dims))


def normalized(x: Record, dims: Shape, eps: float) -> tuple[Record, Record]:
    """x with mean 0 and variance 1, and what it was scaled by."""
    deviations, statistics = centered(x, dims)
    scale = apply(inverse_root, statistics.variance, eps)
    return apply(mul, deviations, scale), scale


def gradients(
    grad: Record, x: Record, dims: Shape, weight: Record | float, eps: float
) -> tuple[Any, Record, Record]:
    """Those of x, the weight and the bias. The last two are yet to be summed."""
    grad, (normed, scale) = widened(grad), normalized(x, dims, eps)
    weighted = apply(mul, grad, weight)
    along = _mean(apply(mul, weighted, normed), dims)
    grad_x = apply(_norm_backward, weighted, _mean(weighted, dims), normed, along, scale)
    return grad_x, apply(mul, grad, normed), grad


def inverse_root(square: Expr, eps: Expr) -> Expr:
    return functions.rsqrt(square + eps)


def _norm_backward(weighted: Expr, mean: Expr, normed: Expr, along: Expr, scale: Expr) -> Expr:
    return (weighted - mean - normed * along) * scale


def _mean(x: Record, dims: Shape) -> Record:
    return reduce("mean", x, dims, keepdim=True)
