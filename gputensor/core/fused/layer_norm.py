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

    The second output has a row for each of the weight's and the bias's gradients that is wanted,
    in that order, so that one launch finishes both sums.
    """

    weighted: bool
    wants_weight: bool
    wants_bias: bool
