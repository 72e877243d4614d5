"""NumPy forms of the elementwise functions that NumPy lacks."""

import math
from functools import cache

import numpy as np

from gputensor.core.backend import Array

# By the size of a float: tabulated points to a unit, terms of the series, and where erf reaches 1.
_ERF_TABLES = {4: (4096, 2, 4), 8: (128, 8, 6)}


def erf(x: Array) -> Array:
    """A short Taylor series about the nearest tabulated point, good to the last bit or two."""
    nodes_per_unit, _, end = _ERF_TABLES[x.itemsize]
    step = np.abs(np.atleast_1d(x))
    step.clip(0, end, step)
    step *= nodes_per_unit
    node = np.rint(step)
    step -= node
    index = node.astype(np.intp)  # a NaN gives any index, and stays in the step
    highest, *lower = _erf_series(x.dtype)[::-1]
    total = highest.take(index, mode="clip")
    for coefficients in lower:
        total *= step
        total += coefficients.take(index, out=node, mode="clip")
    return np.copysign(total, x, total).reshape(x.shape)


@cache
def _erf_series(dtype: np.dtype[np.floating]) -> Array:
    """The coefficients about each point, for steps that are measured in points."""
    nodes_per_unit, term_count, end = _ERF_TABLES[dtype.itemsize]
    points = np.arange(end * nodes_per_unit + 1) / nodes_per_unit
    slope = 2 / math.sqrt(math.pi) * np.exp(-points * points)
    # Derivative n + 1 of erf is (-1)ⁿ Hₙ(x) erf'(x), with Hₙ the Hermite polynomial.
    hermite = np.polynomial.hermite.hermvander(points, term_count - 2).T
    terms = [
        (-1) ** n * h * slope / math.factorial(n + 1) / nodes_per_unit ** (n + 1)
        for n, h in enumerate(hermite)
    ]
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
