"""The reductions of batch and group norm, each of which reads its inputs once.

`dims` are as in `Reduce`, and outputs have the dtype that x is computed in.
"""

from dataclasses import dataclass

from gputensor.core.primitives import Primitive


@dataclass(frozen=True)
class Moments(Primitive):
    """x -> center, residual, variance, which have size 1 at each of `dims`.

    The mean is center + residual. As one number it would be too coarse for values far from zero.
    """

    dims: tuple[int, ...]


@dataclass(frozen=True)
class CenteredSums(Primitive):
    """grad, x, center -> the sums of grad and of grad * (x - center), stacked along a new dim 0.

    grad has x's shape, and center broadcasts to it with size 1 at each of `dims`.
    """

    dims: tuple[int, ...]
