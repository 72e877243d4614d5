"""Batch and group norm: one read for the statistics, and an elementwise op that applies them.

That op is an ordinary map, so the compiler joins a following add and ReLU to it.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import AnyDType
from gputensor.core.fused.moments import CenteredSums, Moments
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import Shape, row_major
from gputensor.core.record import Record, alias
from gputensor.ops import functions, plain_norms, views
from gputensor.ops.channels import channels_to_end, channels_to_front, is_channels_last
from gputensor.ops.checks import R, result_of
from gputensor.ops.elementwise import apply, copy
from gputensor.ops.expression import Expr, Formula
from gputensor.ops.fusion import has_fast_form, has_fast_gradient
from gputensor.ops.reductions import reduce, sum_to
from gputensor.ops.writes import store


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

    def per_channel(self, vector: Record | None, otherwise: float) -> Any:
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


def _constants(formula: Formula, dtypes: Sequence[AnyDType], *arguments: Any) -> list[Record]:
    """A formula's several results, in one launch. The first argument has the dtype to work in."""
    tensors = [argument for argument in arguments if isinstance(argument, Record)]
    shape = tuple(map(_common_size, *(tensor.shape for tensor in tensors)))
    results = [result_of("norm", shape, dtype, *tensors) for dtype in dtypes]
    store("norm", formula, results, *arguments, working=tensors[0].dtype)
    return results


def _common_size(*sizes: int) -> int:
    return max(sizes) if all(sizes) else 0


def with_statistics(
    x: R, mean: Record, variance: Record, weight: Record | None, bias: Record | None, eps: float
) -> R:
    """Normalize each channel by a given mean and variance. The arguments have been checked."""
    groups, compute = _Groups(x.shape, None, is_channels_last(x)), x.dtype._compute
    if weight is not None and tracked(weight):  # training may move them before backward reads them
        mean, variance = copy(mean), copy(variance)
    scale = apply(_scale, variance, eps, 1.0 if weight is None else weight, working=compute)
    vectors = [groups.per_channel(vector, 0.0) for vector in (mean, scale, bias)]
    return groups.joined(apply(_applied, groups.split(x), *vectors))


def standardized(
    op: str, x: R, count: int | None, weight: Record | None, bias: Record | None, eps: float
) -> tuple[R, Record, Record]:
    """Group norm with `count` groups, or else batch norm; with the mean and variance it used."""
    groups = _Groups(x.shape, count, is_channels_last(x))
    values, dims, compute = groups.split(alias(x)), groups.dims(), x.dtype._compute
    if has_fast_form(Moments(dims), x):
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(values.shape))
        statistics = plain_norms.Statistics(*(result_of(op, kept, compute, x) for _ in range(3)))
        dispatch(Moments(dims), (values,), statistics)
    else:
        statistics = plain_norms.centered(values, dims)[1]
    affine = [
        groups.per_channel(None if vector is None else alias(vector), otherwise)
        for vector, otherwise in ((weight, 1.0), (bias, 0.0))
    ]
    scale, offset, mean = _constants(_scale_and_offset, [compute] * 3, *statistics, eps, *affine)
    out: R = alias(groups.joined(apply(_applied, values, statistics.center, scale, offset)))
    inputs = [tensor for tensor in (x, weight, bias) if tensor is not None]
    if tracked(*inputs):
        attach(op, out, inputs, _rule, groups, x, weight, eps, scale, *statistics)
    return out, mean, statistics.variance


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


def _rule(
    grad: Record,
    needed: Sequence[bool],
    groups: _Groups,
    x: Record,
    weight: Record | None,
    eps: float,
    *saved: Record,
) -> Sequence[Record | None]:
    grad, x, factor = groups.split(grad), groups.split(x), groups.per_channel(weight, 1.0)
    if has_fast_gradient(CenteredSums(groups.dims()), x):
        grad_x, *shares = _fused_backward(grad, needed[0], groups, x, factor, eps, *saved)
    else:
        grad_x, *shares = plain_norms.gradients(grad, x, groups.dims(), factor, eps)
    grads = [None if grad_x is None else groups.joined(grad_x)]
    shape = groups._shape_with(1, 1)
    for share, need in zip(shares[weight is None :], needed[1:]):
        total = share if share.shape == shape or not need else sum_to(share, shape)
        grads.append(views.reshape(total, -1) if need else None)
    return grads


def _fused_backward(
    grad: Record,
    wants_input: bool,
    groups: _Groups,
    x: Record,
    weight: Record | float,
    eps: float,
    *saved: Record,
) -> tuple[Any, Record, Record]:
    scale, center, residual, variance = saved
    dims, compute = groups.dims(of_members=False), center.dtype
    kept = row_major(tuple(1 if dim in dims else size for dim, size in enumerate(x.shape)))
    sums = result_of("norm", (2, *kept.shape), compute, grad, x)
    dispatch(CenteredSums(dims), (grad, x, center), (sums,))
    total, product = alias(sums, kept), alias(sums, kept._replace(offset=prod(kept.shape)))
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
