"""Ops that depend on the order along a dim: running sums, sorting, and finding true entries."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gputensor.core import primitives as prims
from gputensor.core.dtypes import Kind, i64
from gputensor.core.errors import ShapeError
from gputensor.core.layout import TensorSpec, row_major, spec_of
from gputensor.core.primitives import Primitive
from gputensor.core.tensor import TensorImpl
from gputensor.core.transfer import upload
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, as_dim, as_size
from gputensor.ops.host import to_numpy
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import flip, gather
from gputensor.ops.indexing.patterns import positions
from gputensor.ops.indexing.take_put import Axis, put
from gputensor.ops.op import Op
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, copy, filled
from gputensor.ops.pointwise.expression import Expr, pick, position


def cumsum(x: R, dim: int) -> R:
    if not x.shape:
        return views.reshape(cumsum(views.flatten(x), dim), ())
    out: R = bind(Cumsum(as_dim("cumsum", x, dim)), x)
    return out


class Cumsum(Op):
    name = "cumsum"
    dim: int

    def infer(self, x: TensorImpl) -> TensorSpec:
        return spec_of(x.shape, x.dtype if x.dtype.kind is Kind.FLOAT else i64)

    def primitive(self, x: TensorImpl) -> Primitive:
        return prims.Cumsum(self.dim)

    def vjp(self, grad: TensorImpl, needed: Sequence[bool]) -> tuple[TensorImpl]:
        return (flip(bind(self, flip(grad, self.dim)), self.dim),)


def argsort(x: TensorImpl, dim: int, descending: bool, op: str = "argsort") -> Any:
    if not x.shape:
        return views.reshape(argsort(views.flatten(x), dim, descending, op), ())
    return bind(Argsort(op, as_dim(op, x, dim), bool(descending)), x)


class Argsort(Op):
    name: str
    dim: int
    descending: bool

    def infer(self, x: TensorImpl) -> TensorSpec:
        return spec_of(x.shape, i64)

    def primitive(self, x: TensorImpl) -> Primitive:
        return prims.Argsort(self.dim, self.descending)


def sort(x: R, dim: int, descending: bool) -> tuple[R, Any]:
    indices = argsort(x, dim, descending, "sort")
    return gather(x, indices, dim, unique=True) if x.shape else copy(x), indices


def topk(x: R, k: int, dim: int, largest: bool) -> tuple[R, Any]:
    k, dim = as_size("topk", "k", k), as_dim("topk", x, dim)
    if k > x.shape[dim]:
        raise ShapeError(f"topk: k is {k}, which is more than dim {dim} of shape {x.shape} holds")
    indices = copy(views.narrow(argsort(x, dim, largest, "topk"), dim, 0, k))
    return gather(x, indices, dim, unique=True), indices


def _trues_first(mask: Expr, trues_so_far: Expr, total: Expr) -> Expr:
    return pick(mask, trues_so_far - 1, total + position - trues_so_far)


def true_positions(op: str, mask: TensorImpl) -> TensorImpl:
    """The row-major numbers of the true entries. It waits for the device, to learn how many."""
    flat = views.flatten(mask)
    counts = cumsum(flat, 0)
    total = int(to_numpy(op, views.narrow(counts, 0, -1, 1))[0]) if flat.shape[0] else 0
    places = apply(_trues_first, flat, counts, total)
    ordered = put(Axis(op, 0, unique=True), counts, places, positions(flat.shape, flat), False)
    return copy(views.narrow(ordered, 0, 0, total))


def _coordinate(number: Expr, stride: Expr, size: Expr) -> Expr:
    return functions.mod(functions.trunc_div(number, stride), size)


def nonzero(mask: TensorImpl) -> Any:
    numbers: Any = true_positions("nonzero", mask)
    if not mask.shape:
        return filled(numbers, 0, (*numbers.shape, 0))
    shape, strides, _ = row_major(mask.shape)
    steps, sizes = (upload(np.array(ints, np.int64), mask.device) for ints in (strides, shape))
    return apply(_coordinate, views.unsqueeze(numbers, 1), steps, sizes)
