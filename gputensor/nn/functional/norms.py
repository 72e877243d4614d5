"""Normalization over the last dims."""

from collections.abc import Sequence

from gputensor.ops.nn import norms as ops
from gputensor.ops.precision import in_f32
from gputensor.tensors import FloatTensor


@in_f32
def layer_norm(
    input: FloatTensor,
    normalized_shape: int | Sequence[int],
    weight: FloatTensor | None = None,
    bias: FloatTensor | None = None,
    eps: float = 1e-5,
) -> FloatTensor:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, with no correction in the variance.

    `input` has shape (..., *normalized_shape), and the mean and variance are over those last dims.
    `weight` and `bias` have shape `normalized_shape`, and may be f32 beside a half-precision input.
    The result has the input's shape and dtype. Values far from zero lose no accuracy.
    """
    return ops.layer_norm_over(input, normalized_shape, weight, bias, eps)


@in_f32
def rms_norm(
    input: FloatTensor,
    normalized_shape: int | Sequence[int],
    weight: FloatTensor | None = None,
    eps: float | None = None,
) -> FloatTensor:
    """x / sqrt(mean(x²) + eps) * weight, with the shapes and dtypes of `layer_norm`.

    `eps` defaults to the machine epsilon of f64 for an f64 input, and of f32 for the others.
    """
    return ops.rms_norm_over(input, normalized_shape, weight, eps)
