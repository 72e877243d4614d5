"""Primitives that a backend may leave out, because ops can compose each from the plain ones.

The assumptions of `gputensor.core.primitives` hold here too. Rows lie along the last dim.
"""

from dataclasses import dataclass

from gputensor.core.primitives import Primitive


@dataclass(frozen=True)
class Softmax(Primitive):
    """x -> softmax of each row, or its logarithm. The output may have any strides.

    A row that holds NaN or +inf, or only -inf, gives NaN throughout.
    """

    log: bool


@dataclass(frozen=True)
class SoftmaxBackward(Primitive):
    """grad, y -> the gradient of x, given Softmax's output y. The output may have any strides."""

    log: bool


@dataclass(frozen=True)
class RmsNorm(Primitive):
    """x, weight (columns,); the scalar eps -> x / sqrt(mean(x²) + eps) * weight.

    The weight has x's dtype or, for a half, perhaps f32.
    """


@dataclass(frozen=True)
class RmsNormBackward(Primitive):
    """grad, x, weight; the scalar eps -> the gradients of x and of weight, each in its dtype.

    If it `adds`, one more input, of x's shape and dtype, is added to the rounded gradient of x.
    """

    adds: bool = False
