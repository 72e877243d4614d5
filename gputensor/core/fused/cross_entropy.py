"""The cross-entropy of each row of logits with one class, and its gradient.

For a row x whose label is t, the target is q[c] = w[c] * (keep * (c == t) + share), the loss is
-sum(q * log_softmax(x)), and its gradient is sum(q) * softmax(x) - q. `keep` and `share` are the
two scalars of each call. Labels are i64 and in range, or -1 for a row whose loss and gradient are
0 whatever it holds.

Tensors with a value for each row have x's shape less its last dim, and but for the labels the
dtype that x is computed in.
"""

from dataclasses import dataclass

from gputensor.core.primitives import Primitive


@dataclass(frozen=True)
class ClassLoss(Primitive):
    """The settings that the three share."""

    weighted: bool  # the last input is w (classes,), which is otherwise all ones
    smoothed: bool  # if not, keep is 1 and share is 0
    padding: int = 0  # this many last columns of x are not classes, and their gradient is 0


@dataclass(frozen=True)
class CrossEntropy(ClassLoss):
    """x, labels -> losses, peaks, scales, where sum(q) * softmax(x) = exp(x - peak) * scale."""


@dataclass(frozen=True)
class CrossEntropyBackward(ClassLoss):
    """grad of each loss, x, labels, peaks, scales -> the gradient of x, with any strides."""


@dataclass(frozen=True)
class CrossEntropyWithGradient(ClassLoss):
    """grad of each loss, x, labels -> losses and the gradient of x, which may be x itself."""
