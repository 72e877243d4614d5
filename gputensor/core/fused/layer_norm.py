"""Layer normalization of each row, and its gradients."""

from dataclasses import dataclass

from gputensor.core.primitives import Primitive


@dataclass(frozen=True)
class LayerNorm(Primitive):
    """x, weight, bias; the scalar eps -> (x - mean) / sqrt(variance + eps) * weight + bias.

    The weight and the bias are inputs only if their flags are set. Each has shape (columns,), and
    x's dtype or, for a half, perhaps f32.
    """

    weighted: bool
    biased: bool


@dataclass(frozen=True)
class LayerNormBackward(Primitive):
    """grad, x, weight if `weighted`; the scalar eps -> the gradients of x and of the parameters.

    The weight's gradient and the bias's are outputs only if they are wanted. If it `adds`, one more
    input, of x's shape and dtype, is added to the rounded gradient of x.
    """

    weighted: bool
    wants_weight: bool
    wants_bias: bool
    adds: bool = False
