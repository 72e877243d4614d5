"""Ops that depend on the order along a dim: running sums, sorting, and finding true entries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import Kind, i64
from gputensor.core.errors import ShapeError
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import row_major
from gputensor.core.primitives import Argsort, Cumsum
from gputensor.core.record import Record
from gputensor.core.transfer import upload
from gputensor.ops import functions, views
from gputensor.ops.checks import R, as_count, as_dim, result_of
from gputensor.ops.elementwise import apply, copy, filled
from gputensor.ops.expression import Expr, pick, position
from gputensor.ops.gathering import flip, gather
from gputensor.ops.host import to_numpy
from gputensor.ops.patterns import positions
from gputensor.ops.take_put import Axis, put

if TYPE_CHECKING:
    from gputensor.tensors import IntTensor


def cumsum(x: R, dim: int) -> R:
    if not x.shape:
        return views.reshape(cumsum(views.flatten(x), dim), ())
    dim = as_dim("cumsum", x, dim)
    out: R = result_of("cumsum", x.shape, x.dtype if x.dtype.kind is Kind.FLOAT else i64, x)
    dispatch(Cumsum(dim), (x,), (out,))
    if tracked(x):

        def rule(grad: Record, needed: Sequence[bool]) -> tuple[Record]:
            return (flip(cumsum(flip(grad, dim), dim), dim),)

        attach("cumsum", out, (x,), rule)
    return out


def argsort(x: Record, dim: int, descending: bool, op: str = "argsort") -> IntTensor:
    if not x.shape:
        return views.reshape(argsort(views.flatten(x), dim, descending, op), ())
    out: IntTensor = result_of(op, x.shape, i64, x)
    dispatch(Argsort(as_dim(op, x, dim), bool(descending)), (x,), (out,))
    return out


def sort(x: R, dim: int, descending: bool) -> tuple[R, IntTensor]:
    indices = argsort(x, dim, descending, "sort")
    return gather(x, indices, dim, unique=True) if x.shape else copy(x), indices


def topk(x: R, k: int, dim: int, largest: bool) -> tuple[R, IntTensor]:
    k, dim = as_count("topk", "k", k), as_dim("topk", x, dim)
    if k > x.shape[dim]:
        raise ShapeError(f"topk: k is {k}, which is more than dim {dim} of shape {x.shape} holds")
    indices = copy(views.narrow(argsort(x, dim, largest, "topk"), dim, 0, k))
    return gather(x, indices, dim, unique=True), indices


def _trues_first(mask: Expr, trues_so_far: Expr, total: Expr) -> Expr:
    return pick(mask, trues_so_far - 1, total + position - trues_so_far)


def true_positions(op: str, mask: Record) -> Record:
    """The row-major numbers of the true entries. It waits for the device, to learn how many."""
    flat = views.flatten(mask)
    counts = cumsum(flat, 0)
    total = int(to_numpy(op, views.narrow(counts, 0, -1, 1))[0]) if flat.shape[0] else 0
    places = apply(_trues_first, flat, counts, total)
    ordered = put(Axis(op, 0, unique=True), counts, places, positions(flat.shape, flat), False)
    return copy(views.narrow(ordered, 0, 0, total))


def _coordinate(number: Expr, stride: Expr, size: Expr) -> Expr:
    return functions.mod(functions.trunc_div(number, stride), size)


def nonzero(mask: Record) -> IntTensor:
    numbers: Any = true_positions("nonzero", mask)
    if not mask.shape:
        no_coordinates: IntTensor = filled(numbers, 0, (*numbers.shape, 0))
        return no_coordinates
    shape, strides, _ = row_major(mask.shape)
    steps, sizes = (upload(np.array(ints, np.int64), mask.device) for ints in (strides, shape))
    out: IntTensor = apply(_coordinate, views.unsqueeze(numbers, 1), steps, sizes)
    return out
