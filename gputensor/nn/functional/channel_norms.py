"""Normalization of (batch, channels, *spatial) by channel, or by group of channels."""

from math import inf, prod
from typing import Any

from gputensor.autograd.checkpoint import update_once
from gputensor.core.dtypes import Kind, f16, f64
from gputensor.core.errors import AutogradError, KindError, ShapeError
from gputensor.core.layout import row_major
from gputensor.core.tensor import alias
from gputensor.ops.checks import as_count, as_eps, as_scalar, check_parameter, check_tensor
from gputensor.ops.indexing.writes import store
from gputensor.ops.nn import channel_norms as ops
from gputensor.ops.pointwise.expression import Expr, add, pick
from gputensor.ops.pointwise.functions import clamp, isfinite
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
    if (mean is None) != (variance is None) or (mean is None and not training):
        raise KindError(f"{op}: needs both running_mean and running_var, or in training neither")
    if any(tensor is not None and tensor.requires_grad for tensor in running):
        raise AutogradError(f"{op}: the running statistics cannot require grad; use detach()")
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
        most = _GREATEST_F16 if f16 in (mean.dtype, variance.dtype) else inf
        formula, rate = (_averaged, batches) if momentum is None else (_moved, momentum)
        targets, working = (mean, variance), mean.dtype._compute
        arguments: tuple[Any, ...] = *targets, rate, *vectors, size / (size - 1), most
        update_once(mean, lambda: store(op, formula, targets, *arguments, working=working))
    return out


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
