"""Normalization of (batch, channels, *spatial) by channel, or by group of channels."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

from gputensor.autograd.checkpoint import update_once
from gputensor.core.dtypes import Kind, f16, f64
from gputensor.core.errors import AutogradError, KindError, ShapeError
from gputensor.core.layout import row_major
from gputensor.core.primitives import Slide
from gputensor.core.tensor import alias
from gputensor.ops.checks import as_count, as_eps, as_scalar, check_parameter, check_tensor
from gputensor.ops.indexing.writes import store
from gputensor.ops.nn import channel_norms as ops
from gputensor.ops.nn.pooling import Pooling, average_pool
from gputensor.ops.pointwise.elementwise import apply, upcast
from gputensor.ops.pointwise.expression import Expr, add, pick
from gputensor.ops.pointwise.functions import clamp, isfinite, power
from gputensor.ops.precision import in_f32
from gputensor.ops.reductions import reduce
from gputensor.tensors import FloatTensor, IntTensor

_GREATEST_F16 = 65504.0


def batch_norm(
    input: FloatTensor,
    running_mean: FloatTensor | None,
    running_var: FloatTensor | None,
    weight: FloatTensor | None = None,
    bias: FloatTensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> FloatTensor:
    """(x - mean) / sqrt(var + eps) * weight + bias, for each channel of (batch, channels, ...).

    In `training` the mean and variance are the batch's, and the running ones, if they are given,
    move the share `momentum` of the way to its mean and unbiased variance. Otherwise the running
    ones are used. All four have shape (channels,), and may be f32 beside a half-precision input.
    """
    running = running_mean, running_var
    return counted_batch_norm("batch_norm", input, running, weight, bias, training, momentum, eps)


def counted_batch_norm(
    op: str,
    x: FloatTensor,
    running: tuple[FloatTensor | None, FloatTensor | None],
    weight: FloatTensor | None,
    bias: FloatTensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    batches: IntTensor | None = None,
) -> FloatTensor:
    """In training this adds 1 to `batches`, and then a momentum of None weighs them all alike."""
    mean, variance = running
    eps = _checked(op, x, eps, weight=weight, bias=bias, running_mean=mean, running_var=variance)
    _check_running(op, mean, variance, training)
    if not training:
        assert mean is not None and variance is not None
        return ops.with_statistics(x, mean, variance, weight, bias, eps)
    size = x.shape[0] * prod(x.shape[2:])
    if size == 1:
        raise ShapeError(
            f"{op}: shape {x.shape} has one value for each channel, which has no variance to "
            "train with; use a larger batch, or eval mode"
        )
    if momentum is not None or (batches is None and mean is not None):
        momentum = as_scalar(op, f64, momentum)
    out, *statistics = ops.standardized(op, x, None, weight, bias, eps)
    if out.is_meta:
        return out
    if batches is not None:
        update_once(batches, lambda: store(op, add, (batches,), batches, 1))
    if mean is not None and variance is not None and size:
        vectors = [alias(each, row_major(mean.shape)) for each in statistics]
        _track(op, mean, variance, vectors, size, batches if momentum is None else momentum)
    return out


def _track(
    op: str, mean: FloatTensor, variance: FloatTensor, batch: Sequence[Any], size: int, rate: Any
) -> None:
    """Moves the running statistics by `rate`: a momentum, or a tensor that counts the batches."""
    most = _GREATEST_F16 if f16 in (mean.dtype, variance.dtype) else inf
    formula = _averaged if isinstance(rate, IntTensor) else _moved
    targets, working = (mean, variance), mean.dtype._compute
    arguments = *targets, rate, *batch, size / (size - 1), most
    update_once(mean, lambda: store(op, formula, targets, *arguments, working=working))


def _moved(mean: Expr, variance: Expr, rate: Expr, *batch: Expr) -> tuple[Expr, Expr]:
    """A channel that overflows stays as it was: inf or NaN would never leave a running mean."""
    batch_mean, biased, correction, most = batch
    keep = 1 - rate
    moved = keep * mean + rate * batch_mean, keep * variance + rate * biased * correction
    finite = isfinite(moved[0]) & isfinite(moved[1])
    mean, variance = (
        pick(finite, clamp(new, -most, most), old) for new, old in zip(moved, (mean, variance))
    )
    return mean, variance


def _averaged(mean: Expr, variance: Expr, batches: Expr, *batch: Expr) -> tuple[Expr, Expr]:
    return _moved(mean, variance, 1 / batches, *batch)


@in_f32
def group_norm(
    input: FloatTensor,
    num_groups: int,
    weight: FloatTensor | None = None,
    bias: FloatTensor | None = None,
    eps: float = 1e-5,
) -> FloatTensor:
    """(x - mean) / sqrt(var + eps) * weight + bias, over each sample's groups of channels.

    `input` has shape (batch, channels, ...). `weight` and `bias` have shape (channels,), and may be
    f32 beside a half-precision input.
    """
    op = "group_norm"
    eps = _checked(op, input, eps, weight=weight, bias=bias)
    groups = as_groups(op, num_groups, input.shape[1])
    return ops.standardized(op, input, groups, weight, bias, eps)[0]


def instance_norm(
    input: FloatTensor,
    running_mean: FloatTensor | None = None,
    running_var: FloatTensor | None = None,
    weight: FloatTensor | None = None,
    bias: FloatTensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> FloatTensor:
    """`batch_norm` in which each sample has statistics of its own, if `use_input_stats`.

    The running ones move towards the mean of the samples' statistics.
    """
    op, mean, variance = "instance_norm", running_mean, running_var
    if not use_input_stats:
        return counted_batch_norm(op, input, (mean, variance), weight, bias, False, momentum, eps)
    eps = _checked(
        op, input, eps, weight=weight, bias=bias, running_mean=mean, running_var=variance
    )
    _check_running(op, mean, variance, True)
    if (size := prod(input.shape[2:])) == 1:
        raise ShapeError(f"{op}: shape {input.shape} has one value a channel, so no variance")
    out, *statistics = ops.standardized(op, input, input.shape[1] or 1, weight, bias, eps)
    if mean is not None and variance is not None and not out.is_meta and 0 not in input.shape:
        means = [reduce("mean", alias(each, row_major(input.shape[:2])), 0) for each in statistics]
        _track(op, mean, variance, means, size, as_scalar(op, f64, momentum))
    return out


def _damped(x: Expr, mean_square: Expr, alpha: Expr, beta: Expr, k: Expr) -> Expr:
    return x / power(k + alpha * mean_square, beta)


@in_f32
def local_response_norm(
    input: FloatTensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> FloatTensor:
    """x / (k + alpha · the mean of x² over `size` neighbouring channels)^beta."""
    op = "local_response_norm"
    _checked(op, input, 0.0)
    size = as_count(op, "size", size, 1)
    if 0 in input.shape:
        return input.copy()
    batch, channels, *spatial = input.shape
    squares = upcast(input).sqr().reshape((batch, 1, channels, prod(spatial)))
    pooling = Pooling(op, Slide(size, 1, size // 2, 1), Slide(1, 1, 0, 1), False)
    means = average_pool(squares, pooling, True).narrow(2, 0, channels).reshape(input.shape)
    return apply(_damped, input, means, *[as_scalar(op, f64, each) for each in (alpha, beta, k)])


def _check_running(
    op: str, mean: FloatTensor | None, variance: FloatTensor | None, training: bool
) -> None:
    if (mean is None) != (variance is None) or (mean is None and not training):
        raise KindError(f"{op}: needs both running_mean and running_var, or in training neither")
    if any(tensor is not None and tensor.requires_grad for tensor in (mean, variance)):
        raise AutogradError(f"{op}: the running statistics cannot require grad; use detach()")


def as_groups(op: str, groups: int, channels: int) -> int:
    count = as_count(op, "the number of groups", groups, 1)
    if channels % count:
        raise ShapeError(f"{op}: {channels} channels do not divide into {count} groups")
    return count


def _checked(op: str, x: FloatTensor, eps: float, **vectors: FloatTensor | None) -> float:
    check_tensor(op, x, Kind.FLOAT)
    if x.rank < 2:
        raise ShapeError(f"{op}: needs an input of shape (batch, channels, ...), not {x.shape}")
    for name, vector in vectors.items():
        check_parameter(op, x, vector, name, x.shape[1:2])
    return as_eps(op, eps)
