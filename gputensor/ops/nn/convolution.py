"""Convolutions and their transposes, with gradients of every order."""

from collections.abc import Sequence
from typing import Any

from gputensor.core import primitives as prims
from gputensor.core.dtypes import Kind
from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.core.layout import Layout, Shape, TensorSpec, dense_in_order, dense_spec, row_major
from gputensor.core.primitives import Axis
from gputensor.core.tensor import TensorImpl
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, as_count, as_ints, check_same_dtype, check_tensor
from gputensor.ops.indexing.gathering import index_add
from gputensor.ops.indexing.joining import pad, positions, stack
from gputensor.ops.indexing.views import (
    channels_to_end,
    channels_to_front,
    flatten,
    in_shape,
    is_channels_last,
    reshape,
    slice_,
    transpose,
)
from gputensor.ops.indexing.writes import store
from gputensor.ops.matmul import matmul_for
from gputensor.ops.op import Op
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, cast, contiguous, filled, upcast
from gputensor.ops.pointwise.expression import Expr, add
from gputensor.ops.reductions import reduce


def convolution(
    op: str,
    dims: int,
    x: R,
    weight: R,
    bias: R | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> R:
    groups = _check_tensors(op, dims, x, weight, bias, groups, transposed=False)
    strides = _for_each_dim(op, "stride", stride, dims, 1)
    dilations = _for_each_dim(op, "dilation", dilation, dims, 1)
    reaches = _reaches(weight, dilations)
    totals = _total_padding(op, padding, strides, reaches)
    padded = tuple([size + total for size, total in zip(x.shape[-dims:], totals)])
    if any(size < reach for size, reach in zip(padded, reaches)):
        raise ShapeError(
            f"{op}: the kernel spans {reaches}, more than the padded input's {padded}; "
            "use more padding, or a smaller kernel or dilation"
        )
    sizes = [(size - reach) // step + 1 for size, reach, step in zip(padded, reaches, strides)]
    axes = list(map(Axis, strides, dilations, [total // 2 for total in totals]))
    return _run(op, FEATURES, x, weight, bias, (weight.shape[0], *sizes), axes, groups)


def transposed_convolution(
    op: str,
    dims: int,
    x: R,
    weight: R,
    bias: R | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: int,
) -> R:
    groups = _check_tensors(op, dims, x, weight, bias, groups, transposed=True)
    strides = _for_each_dim(op, "stride", stride, dims, 1)
    dilations = _for_each_dim(op, "dilation", dilation, dims, 1)
    paddings = _for_each_dim(op, "padding", padding, dims, 0)
    extras = _for_each_dim(op, "output_padding", output_padding, dims, 0)
    if any(extra >= max(limits) for extra, *limits in zip(extras, strides, dilations)):
        raise ShapeError(
            f"{op}: output_padding {extras} must be less than the stride {strides} or the "
            f"dilation {dilations}"
        )
    axes = list(map(Axis, strides, dilations, paddings))
    sizes = [
        (size - 1) * axis.stride + reach + extra - 2 * axis.padding
        for size, axis, reach, extra in zip(
            x.shape[-dims:], axes, _reaches(weight, dilations), extras
        )
    ]
    if min(sizes) < 1:
        raise ShapeError(
            f"{op}: padding {paddings} leaves nothing of the result for an input of shape "
            f"{x.shape}: its sizes would be {tuple(sizes)}; use less padding"
        )
    return _run(op, IMAGE, x, weight, bias, (weight.shape[1] * groups, *sizes), axes, groups)


def _check_tensors(
    op: str, dims: int, x: R, weight: R, bias: R | None, groups: int, transposed: bool
) -> int:
    check_tensor(op, x, Kind.FLOAT)
    check_tensor(op, weight, what="the weight")
    groups = as_count(op, "groups", groups, 1)
    sizes = ("length", "height, width", "depth, height, width")[dims - 1]
    channels = "in, out / groups" if transposed else "out, in / groups"
    needs = f"an input ([batch,] in, {sizes}) and a weight ({channels}, {sizes})"
    if len(x.shape) - dims not in (1, 2) or len(weight.shape) != dims + 2 or 0 in weight.shape[2:]:
        raise ShapeError(f"{op}: needs {needs} with taps, not {x.shape} and {weight.shape}")
    if 0 in x.shape[-dims:]:
        raise ShapeError(f"{op}: the input of shape {x.shape} has no pixels; it needs at least one")
    if weight.shape[0] % groups:
        raise ShapeError(
            f"{op}: groups={groups} must divide the first size of the weight's shape {weight.shape}"
        )
    both = weight.shape[0], weight.shape[1] * groups
    ins, outs = both if transposed else both[::-1]
    if x.shape[-dims - 1] != ins:
        raise ShapeError(
            f"{op}: a weight of shape {weight.shape} with groups={groups} takes {ins} channels, "
            f"but the input of shape {x.shape} has {x.shape[-dims - 1]}; it needs {needs}"
        )
    if bias is not None:
        check_tensor(op, bias, what="the bias")
        if bias.shape != (outs,):
            raise ShapeError(f"{op}: the bias must have shape {(outs,)}, not {bias.shape}")
    return groups


def _for_each_dim(op: str, what: str, value: Any, dims: int, least: int) -> Shape:
    values = as_ints(op, what, value)
    if len(values) not in (1, dims) or not least <= min(values) <= max(values) < 2**31:
        more = ("", " or two", " or three")[dims - 1]
        raise ShapeError(
            f"{op}: {what} must be one int{more}, from {least} to 2**31 - 1, not {value}"
        )
    return values * (dims // len(values))


def _reaches(weight: TensorImpl, dilations: Shape) -> Shape:
    return tuple([(taps - 1) * step + 1 for taps, step in zip(weight.shape[2:], dilations)])


def _total_padding(op: str, padding: Any, strides: Shape, reaches: Shape) -> list[int]:
    """Of both sides together. Where that is odd, the far side has more."""
    if not isinstance(padding, str):
        return [2 * size for size in _for_each_dim(op, "padding", padding, len(strides), 0)]
    if padding not in ("same", "valid"):
        raise ArgumentError(f"{op}: padding must be ints, 'same' or 'valid', not {padding!r}")
    if padding == "same" and max(strides) > 1:
        raise ArgumentError(f"{op}: padding='same' needs stride 1, not {strides}; give it as ints")
    return [reach - 1 if padding == "same" else 0 for reach in reaches]


def _run(
    op: str,
    wanted: int,
    x: R,
    weight: R,
    bias: R | None,
    sample_shape: Shape,
    axes: list[Axis],
    groups: int,
) -> R:
    """A lone sample becomes a batch, and a signal an image of one row."""
    shape = (*x.shape[: -len(sample_shape)], *sample_shape)
    if len(axes) == 3:
        volumes = in_shape(x, (1, *x.shape)[-5:])
        run = _volumes if wanted == FEATURES else _transposed_volumes
        result = run(op, volumes, weight, bias, sample_shape, axes, groups)
        return in_shape(result if is_channels_last(volumes) else contiguous(result), shape)
    x, weight = (in_shape(t, _as_images(t.shape, len(axes))) for t in (x, weight))
    shapes = [x.shape, x.shape]
    shapes[wanted] = _as_images(shape, len(axes))
    layouts = [dense_layout(sizes, has_inner_channels(x)) for sizes in shapes]
    layouts.append(dense_layout(weight.shape, False))
    axes = [Axis(1, 1, 0), *axes][-2:]
    geometry = prims.Geometry(
        tuple(map(_simplest, axes, shapes[FEATURES][2:], weight.shape[2:])),
        groups,
        matmul_for(x.dtype).allow_tf32,
    )
    out: R = bind(Convolve(op, geometry, tuple(layouts), wanted), x, weight, bias)
    return in_shape(out, shape)


def _volumes(
    op: str, x: R, weight: R, bias: R | None, sample: Shape, axes: list[Axis], groups: int
) -> R:
    """Each slice of the result is an image's convolution, with the taps in depth as more channels.

    So the input is copied once for each tap in depth, and not for each tap of the kernel.
    """
    (batch, channels, depth, *plane), (outs, count, *sizes) = x.shape, sample
    (stride, dilation, before), taps = axes[0], weight.shape[2]
    reach = (count - 1) * stride + 1
    after = max(reach + (taps - 1) * dilation - before - depth, 0)
    x = channels_to_end(x)
    if before or after:
        x = pad(x, [(0, 0), (before, after), (0, 0), (0, 0), (0, 0)], 0)
    starts = range(0, taps * dilation, dilation)
    slices = stack([slice_(op, x, 1, start, start + reach, stride) for start in starts], -1)
    images = channels_to_front(reshape(slices, (batch * count, *plane, channels * taps)))
    out = _run(op, FEATURES, images, flatten(weight, 1, 2), bias, (outs, *sizes), axes[1:], groups)
    return transpose(reshape(out, (batch, count, outs, *sizes)), 1, 2)


def _transposed_volumes(
    op: str, x: R, weight: R, bias: R | None, sample: Shape, axes: list[Axis], groups: int
) -> R:
    """Each slice of the input gives an image for each tap in depth, and those that meet add up."""
    (batch, _, count, *_), (outs, depth, *sizes) = x.shape, sample
    (stride, dilation, before), taps = axes[0], weight.shape[2]
    images, kernels = flatten(transpose(x, 1, 2), 0, 1), flatten(weight, 1, 2)
    spread = _run(op, IMAGE, images, kernels, None, (outs * taps, *sizes), axes[1:], groups)
    parts = transpose(reshape(upcast(spread), (batch, count, outs, taps, *sizes)), 1, 2)
    numbers = positions((count * taps,), x)
    places = apply(_slice_reached, numbers, taps, stride, dilation)
    reach = max((count - 1) * stride + (taps - 1) * dilation + 1, before + depth)
    sums = index_add(
        filled(parts, 0, (batch, outs, reach, *sizes)), places, flatten(parts, 2, 3), 2
    )
    out = slice_(op, sums, 2, before, before + depth)
    if bias is not None:
        out = apply(add, out, reshape(bias, (outs, 1, 1, 1)))
    result: R = cast(out, spread.dtype)
    return result


def _slice_reached(number: Expr, taps: Expr, stride: Expr, dilation: Expr) -> Expr:
    return functions.trunc_div(number, taps) * stride + functions.mod(number, taps) * dilation


def _simplest(axis: Axis, features: int, taps: int) -> Axis:
    """A step that is never taken may be of any size, and backends' work grows with it."""
    dilation = axis.dilation if taps > 1 else 1
    return Axis(axis.stride if features > 1 else min(axis.stride, taps), dilation, axis.padding)


def _as_images(shape: Shape, dims: int) -> Shape:
    return (1, *shape[:-dims])[-2:] + (1, *shape[-dims:])[-2:]


# The three factors of the sum in `core.primitives`. Any two give the third.
IMAGE, FEATURES, WEIGHT = range(3)
_PRIMITIVES = prims.TransposedConvolution, prims.Convolution, prims.ConvolutionWeightGradient


def has_inner_channels(x: TensorImpl) -> bool:
    """Unlike `is_channels_last`, it goes by strides alone, even those of dims of size 1."""
    _, channel_stride, row_stride, column_stride = x._layout.strides
    return 0 < channel_stride <= column_stride and channel_stride < row_stride


def dense_layout(shape: Shape, channels_last: bool) -> Layout:
    return dense_in_order(shape, (0, 2, 3, 1)) if channels_last else row_major(shape)


class Convolve(Op):
    """The `wanted` factor, from the other two in their order and perhaps a bias."""

    name: str
    geometry: prims.Geometry
    layouts: tuple[Layout, ...]  # for a result in the place of each factor
    wanted: int

    def infer(self, first: TensorImpl, second: TensorImpl, bias: Any) -> TensorSpec:
        for other in (second,) if bias is None else (second, bias):
            check_same_dtype(self.name, first, other)
        return dense_spec(self.layouts[self.wanted], first.dtype)

    def primitive(self, first: TensorImpl, second: TensorImpl, bias: Any) -> prims.Primitive | None:
        is_empty = 0 in first.shape or 0 in second.shape
        return None if is_empty else _PRIMITIVES[self.wanted](self.geometry)

    def forward(self, first: TensorImpl, second: TensorImpl, bias: Any) -> TensorImpl:
        out = self.allocate(self.infer(first, second, bias), (first, second, bias))
        by_channel = 0 if bias is None else in_shape(bias, (*bias.shape, 1, 1))
        store(self.name, functions.copy, (out,), by_channel)
        return out

    def save(
        self, out: TensorImpl, first: TensorImpl, second: TensorImpl, bias: Any
    ) -> Sequence[Any]:
        return first if second._requires_grad else None, second if first._requires_grad else None

    def vjp(
        self, grad: TensorImpl, needed: Sequence[bool], *saved: TensorImpl
    ) -> list[TensorImpl | None]:
        factors = [*saved[: self.wanted], grad, *saved[self.wanted :]]
        given = [factor for factor in (IMAGE, FEATURES, WEIGHT) if factor != self.wanted]
        grads = []
        for factor, need in zip(given, needed):
            op = Convolve(self.name, self.geometry, self.layouts, factor)
            others = *factors[:factor], *factors[factor + 1 :]
            grads.append(bind(op, *others, None) if need else None)
        return [*grads, reduce("sum", grad, (0, 2, 3), wide=True) if needed[2] else None]
