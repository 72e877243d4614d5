"""A search for a step that meets the strong Wolfe conditions.

It is algorithms 3.5 and 3.6 of Nocedal and Wright's Numerical Optimization, with PyTorch's
constants and safeguards.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from gputensor.tensors import FloatTensor

_DECREASE, _CURVATURE = 1e-4, 0.9
_LEAST_MOVE = 1e-9


class Point(NamedTuple):
    """The loss at a distance `t` along a direction, and its slope in that direction."""

    t: float
    loss: float
    slope: float
    grad: FloatTensor


def strong_wolfe(
    probe: Callable[[float], Point], start: Point, t: float, scale: float, most: int
) -> Point:
    """Tries `t` and then up to `most` others. `scale` is the direction's largest magnitude."""

    def decreases(point: Point) -> bool:  # false for NaN, which thus counts as too far
        return point.loss <= start.loss + _DECREASE * point.t * start.slope

    def is_flat(point: Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    last, point = start, probe(t)
    for tried in range(most):
        if not decreases(point) or (tried > 1 and point.loss >= last.loss):
            break
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        nearest = point.t + 0.01 * (point.t - last.t)
        last, point = point, probe(_cubic_minimum(last, point, nearest, 10 * point.t))
    else:
        return _best_first(start, point)[0]

    (best, other), was_near_an_end = _best_first(last, point), False
    for _ in range(tried, most):
        low, high = sorted((best.t, other.t))
        if (high - low) * scale < _LEAST_MOVE:
            break
        t, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
        is_near_an_end = min(high - t, t - low) < margin
        if is_near_an_end and (was_near_an_end or t in (low, high)):
            t, is_near_an_end = high - margin if high - t < t - low else low + margin, False
        point, was_near_an_end = probe(t), is_near_an_end
        if not decreases(point) or point.loss >= best.loss:
            best, other = _best_first(best, point)
        elif is_flat(point):
            return point
        else:
            best, other = point, best if point.slope * (other.t - best.t) >= 0 else other
    return best


def _best_first(a: Point, b: Point) -> tuple[Point, Point]:
    return (b, a) if b.loss < a.loss else (a, b)


def _cubic_minimum(a: Point, b: Point, low: float, high: float) -> float:
    """Of the cubic with both points' values and slopes, within bounds; or else their middle."""
    a, b = sorted((a, b), key=lambda point: point.t)
    try:
        bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.t - b.t)
        root = math.sqrt(bend * bend - a.slope * b.slope)
        t = b.t - (b.t - a.t) * ((b.slope + root - bend) / (b.slope - a.slope + 2 * root))
    except (ValueError, ZeroDivisionError):
        t = math.nan
    return (low + high) / 2 if math.isnan(t) else min(max(t, low), high)
