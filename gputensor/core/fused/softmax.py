"""Softmax of each row, and its gradient."""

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
