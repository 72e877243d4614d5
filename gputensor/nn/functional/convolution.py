"""Convolutions, with PyTorch's arguments and weight layouts."""

from collections.abc import Sequence

from gputensor.ops.nn.convolution import convolution, transposed_convolution
from gputensor.tensors import FloatTensor


def conv1d(
    input: FloatTensor,
    weight: FloatTensor,
    bias: FloatTensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> FloatTensor:
    """`conv2d` along one dim: input ([batch,] in, length) and weight (out, in / groups, taps)."""
    return convolution("conv1d", 1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: FloatTensor,
    weight: FloatTensor,
    bias: FloatTensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> FloatTensor:
    """Slide `weight` (out, in / groups, kh, kw) over `input` ([batch,] in, height, width).

    The weight is not flipped, and `bias` has shape (out,). Each size of the result is
    (size + 2 * padding - dilation * (k - 1) - 1) // stride + 1. `padding` adds zeros, and may be
    "valid" for none, or "same" to keep the sizes at stride 1.

    The result is channels-last in memory if the input is, which is the faster way.
    """
    return convolution("conv2d", 2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: FloatTensor,
    weight: FloatTensor,
    bias: FloatTensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> FloatTensor:
    """`conv2d` of ([batch,] in, depth, height, width). It copies the input once a tap in depth."""
    return convolution("conv3d", 3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: FloatTensor,
    weight: FloatTensor,
    bias: FloatTensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> FloatTensor:
    """`conv_transpose2d` of ([batch,] in, length)."""
    options = stride, padding, output_padding, dilation, groups
    return transposed_convolution("conv_transpose1d", 1, input, weight, bias, *options)


def conv_transpose2d(
    input: FloatTensor,
    weight: FloatTensor,
    bias: FloatTensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> FloatTensor:
    """The gradient of `conv2d` by its input, as a layer. `weight` is (in, out / groups, kh, kw).

    Each size of the result is
    (size - 1) * stride - 2 * padding + dilation * (k - 1) + output_padding + 1.
    """
    options = stride, padding, output_padding, dilation, groups
    return transposed_convolution("conv_transpose2d", 2, input, weight, bias, *options)


def conv_transpose3d(
    input: FloatTensor,
    weight: FloatTensor,
    bias: FloatTensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> FloatTensor:
    """`conv_transpose2d` of ([batch,] in, depth, height, width)."""
    options = stride, padding, output_padding, dilation, groups
    return transposed_convolution("conv_transpose3d", 3, input, weight, bias, *options)
