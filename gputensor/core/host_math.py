"""Special functions of arrays that NumPy lacks, for the CPU and the emulator.

They call Python's own for each element, in f64, which is accurate but not quick.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gputensor.core.dtypes import Array


def _of_each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    def of_array(x: Array) -> Array:
        values = np.fromiter(map(function, np.ravel(x).tolist()), np.float64, x.size)
        return values.reshape(x.shape).astype(x.dtype, copy=False)

    return of_array


@cache
def _standard_normal() -> Any:
    from statistics import NormalDist  # which is slow to import

    return NormalDist()


def _ndtri(p: float) -> float:
    if 0 < p < 1:
        return float(_standard_normal().inv_cdf(p))
    return -math.inf if p == 0 else math.inf if p == 1 else math.nan


def _erfinv(x: float) -> float:
    size = abs(x)
    y = -_ndtri((1 - size) / 2) * math.sqrt(0.5)
    if size < 0.5:  # 1 - size lost its low bits, which a step of Newton's method brings back
        y -= (math.erf(y) - size) * math.exp(y * y) * (math.sqrt(math.pi) / 2)
    return math.copysign(y, x)


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # at a pole, or past the greatest float
        return math.inf


erfc = _of_each(math.erfc)
erfinv = _of_each(_erfinv)
lgamma = _of_each(_lgamma)
ndtri = _of_each(_ndtri)
