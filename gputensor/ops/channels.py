"""Tensors of shape (batch, channels, *spatial), whose channels may lie last in memory.

Elementwise ops give row-major results, so an op keeps that order by working on a permuted view.
"""

from gputensor.core.layout import is_contiguous
from gputensor.core.record import Record
from gputensor.ops.checks import R
from gputensor.ops.views import permute


def is_channels_last(x: Record) -> bool:
    shape, strides, _ = x._layout
    if len(shape) < 3 or shape[1] == 1 or is_contiguous(x._layout):
        return False
    return all(0 < strides[1] < step for size, step in zip(shape[2:], strides[2:]) if size > 1)


def channels_to_end(x: R) -> R:
    return permute(x, (0, *range(2, len(x.shape)), 1))


def channels_to_front(x: R) -> R:
    return permute(x, (0, -1, *range(1, len(x.shape) - 1)))
