"""RMS normalization of each row, and its gradients."""

from dataclasses import dataclass

from gputensor.core.primitives import Primitive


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
