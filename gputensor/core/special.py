"""NumPy forms of the elementwise functions that NumPy lacks."""

import math
from functools import cache

import numpy as np

from gputensor.core.backend import Array

_NODES_PER_UNIT = 128
_ERF_IS_ONE = 6


def erf(x: Array) -> Array:
    """A short Taylor series about the nearest tabulated point, good to the last bit or two."""
    distance = np.fmin(np.abs(x), _ERF_IS_ONE)
    node = np.rint(distance * _NODES_PER_UNIT)
    step, index = distance - node / _NODES_PER_UNIT, node.astype(np.intp)
    total, *lower = (coefficients[index] for coefficients in _erf_series(x.dtype)[::-1])
    for coefficient in lower:
        total = total * step + coefficient
    return np.where(np.isnan(x), x, np.copysign(total, x))


@cache
def _erf_series(dtype: np.dtype[np.floating]) -> Array:
    points = np.arange(_ERF_IS_ONE * _NODES_PER_UNIT + 1) / _NODES_PER_UNIT
    slope = 2 / math.sqrt(math.pi) * np.exp(-points * points)
    # Derivative n + 1 of erf is (-1)ⁿ Hₙ(x) erf'(x), with Hₙ the Hermite polynomial.
    hermite = np.polynomial.hermite.hermvander(points, 6 if dtype == np.float64 else 2).T
    terms = [(-1) ** n * h * slope / math.factorial(n + 1) for n, h in enumerate(hermite)]
    return np.array([[math.erf(point) for point in points], *terms], dtype)


def power(base: Array, exponent: Array) -> Array:
    """For Ints a negative exponent truncates the true power, where NumPy would refuse it."""
    if base.dtype.kind == "f" and (halves := exponent == 0.5).any():
        # NumPy takes a repeated 0.5 for a square root, which differs from pow at -inf and -0.
        base = np.where(halves & (np.isinf(base) | (base == 0)), np.abs(base), base)
    if base.dtype.kind != "i":
        powers: Array = np.power(base, exponent)
        return powers
    negative = exponent < 0
    powers = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (base != 1) & (base != -1), 0, powers)
