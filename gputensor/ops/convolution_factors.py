"""Convolutions of checked batches of images, with gradients of every order."""

from collections.abc import Sequence
from typing import NamedTuple

from gputensor.core.dispatch import dispatch
from gputensor.core.fused.convolution import (
    Convolution,
    ConvolutionWeightGradient,
    Geometry,
    TransposedConvolution,
)
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import Layout, Shape, dense_in_order, row_major
from gputensor.core.record import Record, alias
from gputensor.ops import functions
from gputensor.ops.checks import R, result_of
from gputensor.ops.reductions import reduce
from gputensor.ops.writes import store

# The three factors of the sum in `core.fused.convolution`. Any two give the third.
IMAGE, FEATURES, WEIGHT = range(3)
_PRIMITIVES = TransposedConvolution, Convolution, ConvolutionWeightGradient


class Problem(NamedTuple):
    op: str
    geometry: Geometry
    layouts: Sequence[Layout]  # for a result in the place of each factor


def has_inner_channels(x: Record) -> bool:
    """Unlike `is_channels_last`, it goes by strides alone, even those of dims of size 1."""
    _, channel_stride, row_stride, column_stride = x._layout.strides
    return 0 < channel_stride <= column_stride and channel_stride < row_stride


def dense_layout(shape: Shape, channels_last: bool) -> Layout:
    return dense_in_order(shape, (0, 2, 3, 1)) if channels_last else row_major(shape)


def third_factor(problem: Problem, wanted: int, first: R, second: R, *bias: R) -> R:
    """The `wanted` factor, from the other two in their order."""
    inputs, layout = (first, second, *bias), problem.layouts[wanted]
    out: R = alias(result_of(problem.op, layout.shape, first.dtype, *inputs), layout)
    if 0 in first.shape or 0 in second.shape:
        store(problem.op, functions.copy, (out,), _by_channel(*bias) if bias else 0)
    else:
        dispatch(_PRIMITIVES[wanted](problem.geometry), inputs, (out,))
    if tracked(*inputs):
        saved = first if second._requires_grad else None, second if first._requires_grad else None
        attach(problem.op, out, inputs, _rule, problem, wanted, *saved)
    return out


def _by_channel(bias: Record) -> Record:
    (count,), (stride,), offset = bias._layout
    out: Record = alias(bias, Layout((count, 1, 1), (stride, 0, 0), offset))
    return out


def _rule(
    grad: Record, needed: Sequence[bool], problem: Problem, made: int, *saved: Record
) -> Sequence[Record | None]:
    factors = [*saved[:made], grad, *saved[made:]]
    given = [factor for factor in (IMAGE, FEATURES, WEIGHT) if factor != made]
    grads = [
        third_factor(problem, factor, *factors[:factor], *factors[factor + 1 :]) if need else None
        for factor, need in zip(given, needed)
    ]
    return [*grads, reduce("sum", grad, (0, 2, 3), wide=True) if any(needed[2:]) else None]
