"""Rotary position embedding."""

from dataclasses import dataclass

from gputensor.core.primitives import Primitive


@dataclass(frozen=True)
class Rope(Primitive):
    """x (..., 2n), cos (..., n), sin (..., n); the scalar direction, 1 or -1 -> out.

    Each pair (x[i], x[n + i]) is turned through direction times its angle. cos and sin have x's
    leading sizes, and its dtype or, for a half, perhaps f32. out may have any strides.
    """
