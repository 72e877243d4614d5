"""Reductions over any dims, running sums and sorting."""

import math
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from gputensor.core import primitives as prims
from gputensor.core.dispatch import upload
from gputensor.core.dtypes import AnyDType, Kind, f64, i64
from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.core.layout import Shape, TensorSpec, row_major, spec_of
from gputensor.core.primitives import Primitive, Reduction
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops.bind import bind
from gputensor.ops.checks import ALL_DIMS, Dims, R, as_dim, as_dims, as_int, as_scalar, as_size
from gputensor.ops.host import to_numpy
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import Axis, flip, gather, put
from gputensor.ops.indexing.joining import cat, positions, stack
from gputensor.ops.op import Op, Operands
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, cast, copy, detach, filled, upcast
from gputensor.ops.pointwise.expression import Expr, div, eq, mul, ne, pick, position
from gputensor.ops.precision import widened

_OF_NOTHING = {"sum": 0, "prod": 1, "mean": math.nan}


@lru_cache(maxsize=4096)
def reduced_shapes(shape: Shape, dims: tuple[int, ...]) -> tuple[Shape, Shape]:
    """The result's shape with the reduced dims dropped, and with them kept."""
    dropped = tuple([size for dim, size in enumerate(shape) if dim not in dims])
    return dropped, tuple([1 if dim in dims else size for dim, size in enumerate(shape)])


class Reduce(Op):
    """`wide` leaves the sum, mean or product of a half in f32."""

    name: Reduction
    dims: tuple[int, ...]
    keepdim: bool
    wide: bool

    def infer(self, x: TensorImpl) -> TensorSpec:
        if self.name not in _OF_NOTHING and not all(x.shape[dim] for dim in self.dims):
            raise ShapeError(f"{self.name}: shape {x.shape} has no elements along dims {self.dims}")
        shape = reduced_shapes(x.shape, self.dims)[self.keepdim]
        return spec_of(shape, _result_dtype(self.name, x._dtype, self.wide))

    def primitive(self, x: TensorImpl) -> Primitive | None:
        has_elements = all(x.shape[dim] for dim in self.dims)
        return prims.Reduce(self.name, self.dims) if has_elements else None

    def operands(self, out: TensorImpl, x: TensorImpl) -> Operands:
        return (x,), (alias(out, row_major(reduced_shapes(x.shape, self.dims)[1])),), ()

    def forward(self, x: TensorImpl) -> TensorImpl:
        form = self.infer(x)
        return filled(x, _OF_NOTHING[self.name], form.shape, form.dtype)

    def save(self, out: TensorImpl, x: TensorImpl) -> Sequence[Any]:
        values = (x, out) if self.name in ("max", "min") else (x,) if self.name == "prod" else ()
        return x.shape, *values

    def vjp(
        self, grad: TensorImpl, needed: Sequence[bool], shape: Shape, *saved: Any
    ) -> tuple[TensorImpl]:
        dims, kept = self.dims, reduced_shapes(shape, self.dims)[1]
        grad = views.reshape(grad, kept)
        if self.name == "mean":
            grad = apply(div, grad, float(prod(shape[dim] for dim in dims)))
        elif self.name == "prod":
            grad = apply(mul, _products_of_others(upcast(saved[0]), dims), grad)
        elif self.name != "sum":
            chosen = apply(_is_extreme, saved[0], views.reshape(saved[1], kept))
            grad = apply(_shared, chosen, grad, reduce("sum", chosen, dims, keepdim=True))
        return (views.broadcast_as(grad, shape),)


_reduce_op = lru_cache(maxsize=4096)(Reduce)  # quicker than calling the class


def reduce(
    reduction: Reduction, x: R, dim: Dims = None, keepdim: bool = False, wide: bool = False
) -> R:
    dims = ALL_DIMS[len(x._layout.shape)] if dim is None else as_dims(reduction, x, dim)
    out: R = bind(_reduce_op(reduction, dims, bool(keepdim), wide), x)
    return out


def find_extreme(reduction: Reduction, x: Any, dim: int | None, keepdim: bool) -> Any:
    return reduce(reduction, x, None if dim is None else as_int(reduction, "dim", dim), keepdim)


def _result_dtype(reduction: Reduction, dtype: AnyDType, wide: bool) -> AnyDType:
    if reduction in ("max", "min"):
        return dtype
    if reduction in ("argmax", "argmin") or dtype.kind is not Kind.FLOAT:
        return i64
    return dtype._compute if wide else dtype


def _is_extreme(x: Expr, extreme: Expr) -> Expr:
    return eq(x, extreme) | functions.isnan(x)


def _shared(chosen: Expr, grad: Expr, count: Expr) -> Expr:
    return pick(chosen, grad / count, 0)


def _products_of_others(x: TensorImpl, dims: tuple[int, ...]) -> TensorImpl:
    """For each element, the product of the rest. A tree needs no division, so zeros are safe."""
    order = [dim for dim in range(len(x.shape)) if dim not in dims] + list(dims)
    moved = views.permute(x, order)
    lead, count = reduced_shapes(x.shape, dims)[0], prod(x.shape[dim] for dim in dims)
    padding = filled(x, 1, (*lead, (1 << max(count - 1, 0).bit_length()) - count))
    level = cat([views.reshape(moved, (*lead, count)), padding], -1)
    pairs = []
    while level.shape[-1] > 1:
        halves = views.slices("prod", views.reshape(level, (*lead, 2, level.shape[-1] // 2)), -2)
        pairs.append([views.squeeze(half, -2) for half in halves])
        level = apply(mul, *pairs[-1])
    others = filled(level, 1)
    for left, right in reversed(pairs):
        others = views.flatten(stack([apply(mul, others, right), apply(mul, others, left)], -2), -2)
    others = views.reshape(views.narrow(others, -1, 0, count), moved.shape)
    return views.permute(others, sorted(range(len(order)), key=order.__getitem__))


def sum_to(x: R, shape: Shape) -> R:
    """Undo a broadcast from `shape`."""
    total = reduce("sum", x, _broadcast_dims(x._layout.shape, shape), wide=True)
    return total if total._layout.shape == shape else views.reshape(total, shape)


@lru_cache(maxsize=4096)
def _broadcast_dims(whole: Shape, shape: Shape) -> tuple[int, ...]:
    added = len(whole) - len(shape)
    return tuple([d for d, size in enumerate(whole) if d < added or size != shape[d - added]])


def truth(op: str, mask: R, dim: Dims, keepdim: bool) -> R:
    """`all` or `any`."""
    dims = as_dims(op, mask, dim)
    if all(mask.shape[d] for d in dims):
        return reduce("min" if op == "all" else "max", mask, dims, keepdim)
    return filled(mask, op == "all", reduced_shapes(mask.shape, dims)[bool(keepdim)])


def _squared_deviation(x: Expr, mean: Expr) -> Expr:
    return functions.sqr(x - mean)


def _standard_deviation(squares: Expr, count: Expr) -> Expr:
    return functions.norm_sqrt(squares / count)


def variance(op: str, x: R, dim: Dims, keepdim: bool, correction: float) -> R:
    """`var` or `std`, in two passes: a difference of sums of squares would cancel."""
    dims, wide = as_dims(op, x, dim), upcast(x)
    count = max(prod(x.shape[d] for d in dims) - as_scalar(op, f64, correction), 0.0)
    deviations = apply(_squared_deviation, wide, reduce("mean", wide, dims, keepdim=True))
    squares = reduce("sum", deviations, dims, keepdim)
    return apply(_standard_deviation if op == "std" else div, squares, count, dtype=x.dtype)


def _finite_or_zero(x: Expr) -> Expr:
    return pick(functions.isfinite(x), x, 0)


def _shifted_exp(x: Expr, shift: Expr) -> Expr:
    return functions.exp(x - shift)


def _shifted_ln(total: Expr, shift: Expr) -> Expr:
    return functions.ln(total) + shift


def logsumexp(x: R, dim: Dims, keepdim: bool) -> R:
    x = widened(x)
    dims, wide = as_dims("logsumexp", x, dim), upcast(x)
    if all(x.shape[d] for d in dims):
        shift = apply(_finite_or_zero, reduce("max", detach(wide), dims, keepdim=True))
    else:
        shift = filled(wide, 0, reduced_shapes(x.shape, dims)[1])
    total = reduce("sum", apply(_shifted_exp, wide, shift), dims, keepdim)
    return apply(_shifted_ln, total, views.reshape(shift, total.shape), dtype=x.dtype)


def _abs_power(x: Expr, p: Expr) -> Expr:
    """Flat at 0, which gives a norm the gradient 0 there."""
    is_zero = eq(x, 0)
    return pick(is_zero, 0, functions.power(pick(is_zero, 1, functions.abs_(x)), p))


def _root_unless_zero(total: Expr, power: Expr, least: Expr) -> Expr:
    """A norm of negative order is 0 if any element is."""
    return pick(eq(least, 0), 0, functions.power(pick(eq(least, 0), 1, total), power))


def norm(x: R, p: Any, dim: Dims, keepdim: bool) -> R:
    x = widened(x)
    if isinstance(p, str) and p != "fro":
        raise ArgumentError(f"norm: p must be a number or 'fro'; for {p!r} use gt.linalg.norm")
    p = 2 if p is None or isinstance(p, str) else as_scalar("norm", f64, p)
    dims, wide = as_dims("norm", x, dim), upcast(x)
    if math.isnan(p):
        raise ArgumentError("norm: p cannot be NaN")
    if p == 0:
        return apply(functions.copy, reduce("sum", apply(ne, x, 0), dims, keepdim), dtype=x.dtype)
    if p < 0:
        least = reduce("min", apply(functions.abs_, wide), dims, keepdim)
        if p == -math.inf:
            return apply(functions.copy, least, dtype=x.dtype)
        total = reduce("sum", apply(_abs_power, wide, p), dims, keepdim)
        return apply(_root_unless_zero, total, 1 / p, least, dtype=x.dtype)
    if p == 2:
        total = reduce("sum", apply(functions.sqr, wide), dims, keepdim)
        return apply(functions.norm_sqrt, total, dtype=x.dtype)
    if p in (1, math.inf):
        total = reduce("sum" if p == 1 else "max", apply(functions.abs_, wide), dims, keepdim)
        out: R = cast(total, x.dtype)
        return out
    total = reduce("sum", apply(_abs_power, wide, p), dims, keepdim)
    return apply(_abs_power, total, 1 / p, dtype=x.dtype)


# Ops that depend on the order along a dim.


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
