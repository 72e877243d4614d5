"""Windows that slide over the middle dims of (outer, height, width, inner).

These have no decomposition, so every backend provides them. Their gradients are each other.
A window's elements are its taps, numbered in row-major order. Taps outside x are left out.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gputensor.core.primitives import Primitive


class Slide(NamedTuple):
    """Along one dim, window w has tap t at w * stride - padding + t * dilation."""

    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Windows(Primitive):
    """`choices`, if `chooses`, is an Int tensor with the number of a tap for each window.

    A sum is divided by `divisor` before it is rounded.
    """

    down: Slide
    across: Slide
    chooses: bool
    divisor: int = 1


@dataclass(frozen=True)
class WindowMax(Windows):
    """x -> each window's maximum, choices: the tap of its first NaN, else of its first maximum.

    A window with no tap inside x gives -inf, and the count of taps as its choice.
    """


@dataclass(frozen=True)
class WindowSum(Windows):
    """x, choices -> the sum of each window's taps, or its chosen tap alone, in any Float dtype."""


@dataclass(frozen=True)
class WindowSpread(Windows):
    """values, choices -> out, in any Float dtype: the transpose of `WindowSum`.

    An element is the sum of the values of the windows that hold it, or that chose it.
    """
