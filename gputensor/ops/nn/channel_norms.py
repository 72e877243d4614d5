"""Batch and group norm: one read for the statistics, and an elementwise op that applies them.

That op is an ordinary map, so the compiler joins a following add and ReLU to it.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from gputensor.core import primitives as prims
from gputensor.core.dtypes import AnyDType
from gputensor.core.grad_mode import mode
from gputensor.core.graph import tracked
from gputensor.core.layout import Shape, TensorSpec, dense_in_order, dense_spec, row_major, spec_of
from gputensor.core.tensor import TensorImpl
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, broadcast_shapes
from gputensor.ops.indexing import views
from gputensor.ops.indexing.joining import stack
from gputensor.ops.indexing.views import channels_to_end, channels_to_front, is_channels_last
from gputensor.ops.nn import norms
from gputensor.ops.op import Op, has_kernel, tensors_in
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import PointwiseMany, apply, copy, detach, upcast
from gputensor.ops.pointwise.expression import Expr, Formula
from gputensor.ops.reductions import reduce, reduced_shapes, sum_to


class _Groups(NamedTuple):
    """Sees a tensor as (batch, groups, channels of a group, pixels), or with the pixels second.

    Without a `number` of groups, each channel is one, and it spans the batch.
    """

    shape: Shape
    number: int | None
    channels_last: bool

    def _arranged(self, batch: int, groups: int, members: int, pixels: int) -> Shape:
        if self.channels_last:
            return batch, pixels, groups, members
        return batch, groups, members, pixels

    def _shape_with(self, batch: int, pixels: int) -> Shape:
        channels, count = self.shape[1], self.number
        return self._arranged(batch, count or channels, channels // count if count else 1, pixels)

    def dims(self, of_members: bool = True) -> Shape:
        """Those that a group's statistics are taken over, or a channel's share of them."""
        reduced = self._arranged(not self.number, False, of_members, True)
        return tuple(dim for dim in range(4) if reduced[dim])

    def split(self, x: R) -> R:
        shape = self._shape_with(self.shape[0], prod(self.shape[2:]))
        return views.reshape(channels_to_end(x) if self.channels_last else x, shape)

    def per_channel(self, vector: TensorImpl | None, otherwise: float) -> Any:
        return otherwise if vector is None else views.reshape(vector, self._shape_with(1, 1))

    def joined(self, x: R) -> R:
        batch, channels, *spatial = self.shape
        if self.channels_last:
            return channels_to_front(views.reshape(x, (batch, *spatial, channels)))
        return views.reshape(x, self.shape)


def _applied(x: Expr, center: Expr, scale: Expr, offset: Expr) -> Expr:
    return (x - center) * scale + offset


def _scale(variance: Expr, eps: Expr, weight: Expr) -> Expr:
    return functions.rsqrt(variance + eps) * weight


def _scale_and_offset(
    center: Expr, residual: Expr, variance: Expr, eps: Expr, weight: Expr, bias: Expr
) -> tuple[Expr, Expr, Expr]:
    """Also the mean. The compiler joins a running mean's update to the launch that gives it."""
    scale = _scale(variance, eps, weight)
    return scale, bias - residual * scale, center + residual


def _constants(formula: Formula, dtypes: Sequence[AnyDType], *arguments: Any) -> Any:
    """A formula's several results, in one launch. The first tensor has the dtype to work in."""
    working = tensors_in(arguments)[0].dtype
    return bind(PointwiseMany("norm", formula, working, tuple(dtypes)), *arguments)


def with_statistics(
    x: R,
    mean: TensorImpl,
    variance: TensorImpl,
    weight: TensorImpl | None,
    bias: TensorImpl | None,
    eps: float,
) -> R:
    """Normalize each channel by a given mean and variance. The arguments have been checked."""
    groups, compute = _Groups(x.shape, None, is_channels_last(x)), x.dtype._compute
    if weight is not None and tracked(weight):  # training may move them before backward reads them
        mean, variance = copy(mean), copy(variance)
    scale = apply(_scale, variance, eps, 1.0 if weight is None else weight, working=compute)
    vectors = [groups.per_channel(vector, 0.0) for vector in (mean, scale, bias)]
    return groups.joined(apply(_applied, groups.split(x), *vectors))


def standardized(
    op: str, x: R, count: int | None, weight: TensorImpl | None, bias: TensorImpl | None, eps: float
) -> tuple[R, TensorImpl, TensorImpl]:
    """Group norm with `count` groups, or else batch norm; with the mean and variance it used."""
    groups = _Groups(x.shape, count, is_channels_last(x))
    out, mean, *_, variance = bind(Standardize(op, groups), x, weight, bias, eps)
    return out, mean, variance


class Standardize(Op):
    """Gives the result, the mean, the scale that was applied, and the `Statistics`."""

    name: str
    groups: _Groups

    def infer(self, x: TensorImpl, weight: Any, bias: Any, eps: float) -> tuple[TensorSpec, ...]:
        groups, rank = self.groups, len(x.shape)
        order = (0, *range(2, rank), 1) if groups.channels_last else range(rank)
        statistic = reduced_shapes(groups._shape_with(x.shape[0], 1), groups.dims())[1]
        is_affine = weight is not None or bias is not None
        each = broadcast_shapes(self.name, statistic, groups._shape_with(1, 1) if is_affine else ())
        shapes = each, each, statistic, statistic, statistic
        out = dense_spec(dense_in_order(x.shape, order), x.dtype)
        return out, *(spec_of(shape, x.dtype._compute) for shape in shapes)

    def forward(self, x: TensorImpl, weight: Any, bias: Any, eps: float) -> tuple[TensorImpl, ...]:
        groups, compute = self.groups, x.dtype._compute
        values = groups.split(x)
        statistics = bind(Moments(groups.dims()), values)
        affine = groups.per_channel(weight, 1.0), groups.per_channel(bias, 0.0)
        scale, offset, mean = _constants(
            _scale_and_offset, [compute] * 3, *statistics, eps, *affine
        )
        out = groups.joined(apply(_applied, values, statistics[0], scale, offset))
        return detach(out), mean, scale, *statistics

    def save(self, out: Any, x: TensorImpl, weight: Any, bias: Any, eps: float) -> Sequence[Any]:
        return x, weight, eps, *out[2:]

    def vjp(
        self,
        grad: TensorImpl,
        needed: Sequence[bool],
        x: TensorImpl,
        weight: Any,
        eps: float,
        *saved: Any,
    ) -> Sequence[TensorImpl | None]:
        groups = self.groups
        grad, x, factor = groups.split(grad), groups.split(x), groups.per_channel(weight, 1.0)
        if not mode.enabled and has_kernel(prims.CenteredSums(groups.dims()), x):
            grad_x, *shares = _fused_backward(grad, needed[0], groups, x, factor, eps, *saved)
        else:
            grad_x, *shares = norms.gradients(grad, x, groups.dims(), factor, eps)
        grads = [None if grad_x is None else groups.joined(grad_x)]
        shape = groups._shape_with(1, 1)
        for share, need in zip(shares, needed[1:]):
            total = share if share.shape == shape or not need else sum_to(share, shape)
            grads.append(views.reshape(total, -1) if need else None)
        return grads


class Moments(Op):
    name = "norm"
    dims: Shape

    def infer(self, x: TensorImpl) -> tuple[TensorSpec, ...]:
        return (spec_of(reduced_shapes(x.shape, self.dims)[1], x.dtype._compute),) * 3

    def primitive(self, x: TensorImpl) -> prims.Primitive:
        return prims.Moments(self.dims)

    def decompose(self, x: TensorImpl) -> Sequence[TensorImpl]:
        return norms.centered(x, self.dims)[1]


class CenteredSums(Op):
    name = "norm"
    dims: Shape

    def infer(self, grad: TensorImpl, x: TensorImpl, center: TensorImpl) -> TensorSpec:
        return spec_of((2, *reduced_shapes(x.shape, self.dims)[1]), center.dtype)

    def primitive(self, *_: TensorImpl) -> prims.Primitive:
        return prims.CenteredSums(self.dims)

    def decompose(self, grad: TensorImpl, x: TensorImpl, center: TensorImpl) -> TensorImpl:
        terms = upcast(grad), apply(_times_deviation, center, grad, x)
        return stack([reduce("sum", term, self.dims, keepdim=True) for term in terms])


def _times_deviation(center: Expr, grad: Expr, x: Expr) -> Expr:
    return grad * (x - center)


def _input_gradient(grad: Expr, x: Expr, center: Expr, scale: Expr, a: Expr, b: Expr) -> Expr:
    return grad * scale + ((x - center) * a + b)


def _slope_and_level(
    total: Expr, along: Expr, residual: Expr, variance: Expr, eps: Expr, size: Expr
) -> tuple[Expr, Expr]:
    """From a group's sums of weight * grad, and of that times the normalized x."""
    slope = -along / (size * (variance + eps))
    return slope, -total * functions.rsqrt(variance + eps) / size - residual * slope


def _shares(
    total: Expr, product: Expr, residual: Expr, variance: Expr, eps: Expr, weight: Expr
) -> tuple[Expr, Expr, Expr]:
    """A channel's share of the weight's gradient, and of the sums for `_slope_and_level`."""
    along = (product - residual * total) * functions.rsqrt(variance + eps)
    return along, total * weight, along * weight


def _batch_norm_terms(size: Expr, *known: Expr) -> tuple[Expr, ...]:
    """Where a channel is a whole group, nothing is summed between those two formulas.

    The bias's gradient is among the results so that it has memory of its own, and is not copied.
    """
    grad_weight, total, along = _shares(*known)
    residual, variance, eps = known[2:5]
    return grad_weight, known[0], *_slope_and_level(total, along, residual, variance, eps, size)


def _fused_backward(
    grad: TensorImpl,
    wants_input: bool,
    groups: _Groups,
    x: TensorImpl,
    weight: TensorImpl | float,
    eps: float,
    *saved: TensorImpl,
) -> tuple[Any, TensorImpl, TensorImpl]:
    scale, center, residual, variance = saved
    dims, compute = groups.dims(of_members=False), center.dtype
    sums = bind(CenteredSums(dims), grad, x, center)
    kept = row_major(sums.shape[1:])
    parts = kept, kept._replace(offset=prod(kept.shape))
    total, product = (detach(bind(views.Slice("norm", part, part), sums)) for part in parts)
    known = total, product, residual, variance, eps, weight
    size = prod(x.shape[dim] for dim in groups.dims())
    if groups.number is None:
        grad_weight, total, *line = _constants(_batch_norm_terms, [compute] * 4, size, *known)
    else:
        grad_weight, *shares = _constants(_shares, [compute] * 3, *known)
        totals = [reduce("sum", share, groups.dims(), keepdim=True) for share in shares]
        line = _constants(_slope_and_level, [compute] * 2, *totals, residual, variance, eps, size)
    grad_x = apply(_input_gradient, grad, x, center, scale, *line) if wants_input else None
    return grad_x, grad_weight, total
