"""NumPy forms of the elementwise functions that NumPy lacks, or is slow at."""

import math
from functools import cache
from typing import Any

import numpy as np

from gputensor.core.dtypes import Array

# atanh(erf(x)) / x as a polynomial in x², highest power first. It is a minimax fit over [0, 4],
# weighted for erf's relative error. Beyond that, erf is 1 in f32.
_ATANH_OF_ERF = np.array(
    [5.42164e-9, 2.75751e-8, -4.794596e-6, 8.459654e-5, -6.148382e-4, -1.952883e-4, 0.10276987,
     1.1283792],
    np.float32,
)  # fmt: skip
# The same fit, as logit(Φ(x)) / x for x² up to 32.
LOGIT_OF_NORMAL_CDF = tuple(
    float(term) * 2 ** (0.5 - power) for power, term in zip(range(7, -1, -1), _ATANH_OF_ERF)
)
_NODES_PER_UNIT = 128
_ERF_IS_ONE = 6  # in f64
_LONG = 2**13


def erf(x: Array) -> Array:
    """Good to the last two bits."""
    if x.itemsize == 8:
        return _erf_by_series(x)
    square = np.asarray(x * x)
    square.clip(0, 16, square)
    total = np.asarray(square * _ATANH_OF_ERF[0])
    for coefficient in _ATANH_OF_ERF[1:-1]:
        total += coefficient
        total *= square
    total += _ATANH_OF_ERF[-1]
    total *= x
    np.tanh(total, total)
    return total


def _erf_by_series(x: Array) -> Array:
    """A short Taylor series about the nearest tabulated point."""
    distance = np.fmin(np.abs(x), _ERF_IS_ONE)
    node = np.rint(distance * _NODES_PER_UNIT)
    step, index = distance - node / _NODES_PER_UNIT, node.astype(np.intp)
    total, *lower = (coefficients.take(index) for coefficients in _erf_series()[::-1])
    for coefficient in lower:
        total *= step
        total += coefficient
    return np.where(np.isnan(x), x, np.copysign(total, x))


@cache
def _erf_series() -> Array:
    points = np.arange(_ERF_IS_ONE * _NODES_PER_UNIT + 1) / _NODES_PER_UNIT
    slope = 2 / math.sqrt(math.pi) * np.exp(-points * points)
    # Derivative n + 1 of erf is (-1)ⁿ Hₙ(x) erf'(x), with Hₙ the Hermite polynomial.
    hermite = np.polynomial.hermite.hermvander(points, 6).T
    terms = [(-1) ** n * h * slope / math.factorial(n + 1) for n, h in enumerate(hermite)]
    return np.array([[math.erf(point) for point in points], *terms])


def normal_cdf(x: Array) -> Array:
    y = np.asarray(erf(x * math.sqrt(0.5)))
    y += 1
    y *= 0.5
    return y


def sigmoid(x: Array) -> Array:
    """Worked out in one array."""
    y = np.asarray(-x)
    np.exp(y, y)
    y += 1
    np.reciprocal(y, y)
    return y


def relu(x: Array) -> Array:
    # NumPy's maximum is vectorized only between arrays.
    return np.maximum(x, np.zeros_like(x) if x.size > _LONG else _zero(x.dtype))


@cache
def _zero(dtype: np.dtype[Any]) -> Array:
    """A ufunc takes this sooner than a Python number."""
    return np.zeros((), dtype)


def power(base: Array, exponent: Array) -> Array:
    """For Ints a negative exponent truncates the true power, where NumPy would refuse it."""
    if base.dtype.kind == "f" and (halves := exponent == 0.5).any():
        # NumPy takes a repeated 0.5 for a square root, which differs from pow at -inf and -0.
        base = np.where(halves & (np.isinf(base) | (base == 0)), np.abs(base), base)
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    negative = exponent < 0
    powers = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (base != 1) & (base != -1), 0, powers)
