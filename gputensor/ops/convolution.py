"""Turns the arguments of a convolution into a problem on batches of images."""

from typing import Any

from gputensor.core.dtypes import Kind
from gputensor.core.errors import ShapeError
from gputensor.core.fused.convolution import Axis, Geometry
from gputensor.core.layout import Shape
from gputensor.core.record import Record
from gputensor.ops.checks import R, as_count, as_ints, check_same_dtype, check_tensor
from gputensor.ops.convolution_factors import (
    FEATURES,
    IMAGE,
    Problem,
    dense_layout,
    has_inner_channels,
    third_factor,
)
from gputensor.ops.matmul import matmul_for
from gputensor.ops.views import in_shape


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
    op: str,
    dims: int,
    x: Record,
    weight: Record,
    bias: Record | None,
    groups: int,
    transposed: bool,
) -> int:
    check_tensor(op, x, Kind.FLOAT)
    check_tensor(op, weight, what="the weight")
    check_same_dtype(op, x, weight)
    groups = as_count(op, "groups", groups, 1)
    sizes = "length" if dims == 1 else "height, width"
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
        check_same_dtype(op, x, bias)
        if bias.shape != (outs,):
            raise ShapeError(f"{op}: the bias must have shape {(outs,)}, not {bias.shape}")
    return groups


def _for_each_dim(op: str, what: str, value: Any, dims: int, least: int) -> Shape:
    values = as_ints(op, what, value)
    if len(values) not in (1, dims) or not least <= min(values) <= max(values) < 2**31:
        raise ShapeError(
            f"{op}: {what} must be one int{' or two' * (dims == 2)}, from {least} to 2**31 - 1, "
            f"not {value}"
        )
    return values * (dims // len(values))


def _reaches(weight: Record, dilations: Shape) -> Shape:
    return tuple([(taps - 1) * step + 1 for taps, step in zip(weight.shape[2:], dilations)])


def _total_padding(op: str, padding: Any, strides: Shape, reaches: Shape) -> list[int]:
    """Of both sides together. Where that is odd, the far side has more."""
    if not isinstance(padding, str):
        return [2 * size for size in _for_each_dim(op, "padding", padding, len(strides), 0)]
    if padding not in ("same", "valid"):
        raise ShapeError(f"{op}: padding must be ints, 'same' or 'valid', not {padding!r}")
    if padding == "same" and max(strides) > 1:
        raise ShapeError(f"{op}: padding='same' needs stride 1, not {strides}; give it as ints")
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
    x, weight = (in_shape(t, _as_images(t.shape, len(axes))) for t in (x, weight))
    shapes = [x.shape, x.shape]
    shapes[wanted] = _as_images(shape, len(axes))
    layouts = [dense_layout(sizes, has_inner_channels(x)) for sizes in shapes]
    layouts.append(dense_layout(weight.shape, False))
    axes = [Axis(1, 1, 0), *axes][-2:]
    geometry = Geometry(
        tuple(map(_simplest, axes, shapes[FEATURES][2:], weight.shape[2:])),
        groups,
        matmul_for(x.dtype).allow_tf32,
    )
    biases = () if bias is None else (bias,)
    return in_shape(third_factor(Problem(op, geometry, layouts), wanted, x, weight, *biases), shape)


def _simplest(axis: Axis, features: int, taps: int) -> Axis:
    """A step that is never taken may be of any size, and backends' work grows with it."""
    dilation = axis.dilation if taps > 1 else 1
    return Axis(axis.stride if features > 1 else min(axis.stride, taps), dilation, axis.padding)


def _as_images(shape: Shape, dims: int) -> Shape:
    return (1, *shape[:-dims])[-2:] + (1, *shape[-dims:])[-2:]
