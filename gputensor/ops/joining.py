"""Ops that lay out whole tensors in new storage."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from gputensor.core import layout as layouts
from gputensor.core.dtypes import bool_
from gputensor.core.errors import KindError, ShapeError
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import row_major
from gputensor.core.record import Record, alias
from gputensor.ops import functions, views
from gputensor.ops.checks import (
    R,
    as_count,
    as_dim,
    as_scalar,
    check_same_dtype,
    check_same_shape,
    check_tensor,
    describe,
    python_number,
    result_of,
)
from gputensor.ops.elementwise import copy, filled
from gputensor.ops.writes import assign, store


def _alike(op: str, tensors: Sequence[R]) -> R:
    if not isinstance(tensors, Sequence):
        raise KindError(f"{op}: needs a list of tensors, not {describe(tensors)}")
    if not tensors:
        raise ShapeError(f"{op}: needs at least one tensor")
    check_tensor(op, tensors[0], what="each item")
    for tensor in tensors:
        check_same_dtype(op, tensors[0], tensor)
    return tensors[0]


def cat(tensors: Sequence[R], dim: int = 0, op: str = "cat") -> R:
    first = _alike(op, tensors)
    dim = as_dim(op, first, dim)
    before, after = first.shape[:dim], first.shape[dim + 1 :]
    for tensor in tensors:
        shape = tensor.shape
        if len(shape) != len(first.shape) or (shape[:dim], shape[dim + 1 :]) != (before, after):
            raise ShapeError(f"{op}: shapes {first.shape} and {shape} may differ only in dim {dim}")
    lengths = [tensor.shape[dim] for tensor in tensors]
    out: R = result_of(op, (*before, sum(lengths), *after), first.dtype, *tensors)
    start = 0
    for tensor, length in zip(tensors, lengths):
        part = alias(out, layouts.narrow(out._layout, dim, start, length))
        store(op, functions.copy, (part,), tensor)
        start += length
    if tracked(*tensors):
        attach(op, out, tensors, lambda grad, _: views.split(grad, lengths, dim))
    return out


def stack(tensors: Sequence[R], dim: int = 0) -> R:
    first = _alike("stack", tensors)
    for tensor in tensors:
        check_same_shape("stack", first, tensor, "to join along an existing dim, use gt.cat")
    return cat([views.unsqueeze(tensor, dim, "stack") for tensor in tensors], dim, "stack")


def repeat(op: str, x: R, dim: int, times: int, interleave: bool) -> R:
    dim, times = as_dim(op, x, dim), as_count(op, "times", times)
    before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    pair = (size, times) if interleave else (times, size)
    repeated = views.broadcast_as(views.unsqueeze(x, dim + interleave), (*before, *pair, *after))
    return views.reshape(copy(repeated), (*before, size * times, *after))


def pad(x: R, widths: Any, value: Any) -> R:
    pairs = _width_pairs(x, widths)
    value = as_scalar("pad", x.dtype, False if x.dtype is bool_ and value == 0 else value)
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, pairs))
    inside = row_major(shape)
    for dim, (before, _) in enumerate(pairs):
        inside = layouts.narrow(inside, dim, before, x.shape[dim])
    return assign("pad", filled(x, value, shape), x, inside)


def _has_length(values: object, length: int) -> bool:
    # Not `len`, which overflows on a vast range.
    return isinstance(values, Sequence) and len(list(islice(values, length + 1))) == length


def _width_pairs(x: Record, widths: Any) -> list[list[int]]:
    rank = len(x.shape)
    if python_number(widths) is not None:
        widths = [(widths, widths)] * rank
    elif rank == 1 and _has_length(widths, 2):
        widths = [widths]
    if not (_has_length(widths, rank) and all(_has_length(pair, 2) for pair in widths)):
        raise ShapeError(
            f"pad: shape {x.shape} needs one (before, after) pair for each dim, first dim first, "
            f"not {widths}"
        )
    return [[as_count("pad", "a width", width) for width in pair] for pair in widths]
