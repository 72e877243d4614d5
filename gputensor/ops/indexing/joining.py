"""Ops that lay out new tensors: from whole others, or from each element's position."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

from gputensor.core import layout as layouts
from gputensor.core.device import Device
from gputensor.core.dtypes import AnyDType, bool_, i64
from gputensor.core.errors import ArgumentError, KindError, ShapeError
from gputensor.core.layout import Shape, TensorSpec, row_major, spec_of
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops import checks
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, as_int
from gputensor.ops.indexing import views
from gputensor.ops.indexing.writes import assign, store
from gputensor.ops.op import Op
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, copy, filled, generate
from gputensor.ops.pointwise.expression import Expr, pick, position


def alike(op: str, tensors: Sequence[R]) -> R:
    if not isinstance(tensors, Sequence):
        raise KindError(f"{op}: needs a list of tensors, not {checks.describe(tensors)}")
    if not tensors:
        raise ArgumentError(f"{op}: needs at least one tensor")
    checks.check_tensor(op, tensors[0], what="each item")
    for tensor in tensors:
        checks.check_same_or_autocast(op, tensors[0], tensor)
    return tensors[0]


def cat(tensors: Sequence[R], dim: int = 0, op: str = "cat") -> R:
    out: R = bind(Cat(op, checks.as_dim(op, alike(op, tensors), dim)), *tensors)
    return out


class Cat(Op):
    name: str
    dim: int

    def infer(self, *tensors: TensorImpl) -> TensorSpec:
        first, dim = tensors[0].shape, self.dim
        before, after = first[:dim], first[dim + 1 :]
        for tensor in tensors:
            checks.check_same_dtype(self.name, tensors[0], tensor)
        for shape in (tensor.shape for tensor in tensors):
            if len(shape) != len(first) or (shape[:dim], shape[dim + 1 :]) != (before, after):
                raise ShapeError(
                    f"{self.name}: shapes {first} and {shape} may differ only in dim {dim}"
                )
        return spec_of((*before, sum(x.shape[dim] for x in tensors), *after), tensors[0].dtype)

    def forward(self, *tensors: TensorImpl) -> TensorImpl:
        out, start = self.allocate(self.infer(*tensors), tensors), 0
        for tensor in tensors:
            part = alias(out, layouts.narrow(out._layout, self.dim, start, tensor.shape[self.dim]))
            store(self.name, functions.copy, (part,), tensor)
            start += tensor.shape[self.dim]
        return out

    def save(self, out: TensorImpl, *tensors: TensorImpl) -> Sequence[int]:
        return [tensor.shape[self.dim] for tensor in tensors]

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], *lengths: int) -> Sequence[TensorImpl]:
        return views.split(grad, lengths, self.dim)


def stack(tensors: Sequence[R], dim: int = 0) -> R:
    first = alike("stack", tensors)
    for tensor in tensors:
        checks.check_same_shape("stack", first, tensor, "to join along an existing dim, use gt.cat")
    return cat([views.unsqueeze(tensor, dim, "stack") for tensor in tensors], dim, "stack")


def repeat(op: str, x: R, dim: int, times: int, interleave: bool) -> R:
    dim, times = checks.as_dim(op, x, dim), checks.as_size(op, "times", times)
    before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    pair = (size, times) if interleave else (times, size)
    repeated = views.broadcast_as(views.unsqueeze(x, dim + interleave), (*before, *pair, *after))
    return views.reshape(copy(repeated), (*before, size * times, *after))


def pad(x: R, widths: Any, value: Any) -> R:
    pairs = _width_pairs(x, widths)
    value = checks.as_scalar("pad", x.dtype, False if x.dtype is bool_ and value == 0 else value)
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, pairs))
    inside = row_major(shape)
    for dim, (before, _) in enumerate(pairs):
        inside = layouts.narrow(inside, dim, before, x.shape[dim])
    return assign("pad", filled(x, value, shape), x, inside)


def _has_length(values: object, length: int) -> bool:
    # Not `len`, which overflows on a vast range.
    return isinstance(values, Sequence) and len(list(islice(values, length + 1))) == length


def _width_pairs(x: TensorImpl, widths: Any) -> list[list[int]]:
    rank = len(x.shape)
    if checks.python_number(widths) is not None:
        widths = [(widths, widths)] * rank
    elif rank == 1 and _has_length(widths, 2):
        widths = [widths]
    if not (_has_length(widths, rank) and all(_has_length(pair, 2) for pair in widths)):
        raise ShapeError(
            f"pad: shape {x.shape} needs one (before, after) pair for each dim, first dim first, "
            f"not {widths}"
        )
    return [[checks.as_size("pad", "a width", width) for width in pair] for pair in widths]


# Constants whose elements follow from their position.


def _position() -> Expr:
    return position


def positions(shape: Shape, like: TensorImpl) -> TensorImpl:
    """Each element's row-major number, on the device of `like`."""
    out: TensorImpl = generate(_position, shape, i64, like.device, meta=like.is_meta)
    return out


def _band(columns: Expr, lowest: Expr, highest: Expr) -> Expr:
    diagonal = functions.mod(position, columns) - functions.trunc_div(position, columns)
    return (diagonal >= lowest) & (diagonal <= highest)


def band(
    shape: tuple[int, int],
    lowest: float,
    highest: float,
    dtype: AnyDType,
    device: Device,
    meta: bool = False,
) -> Any:
    """Ones from diagonal `lowest` through `highest`, counted upwards from the main one."""
    rows, columns = shape
    limits = (int(min(max(limit, -rows), columns)) for limit in (lowest, highest))
    return generate(_band, shape, dtype, device, columns, *limits, working=i64, meta=meta)


def triangle(op: str, x: R, k: int) -> R:
    """`tril` or `triu` of each matrix."""
    if len(x.shape) < 2:
        raise ShapeError(f"{op}: needs at least two dims, not shape {x.shape}")
    k = as_int(op, "k", k)
    lowest, highest = (-math.inf, k) if op.startswith("tril") else (k, math.inf)
    kept: R = band((x.shape[-2], x.shape[-1]), lowest, highest, bool_, x.device, x.is_meta)
    return apply(pick, kept, x, 0, working=x.dtype)
