"""Rotary position embedding, as x * [cos, cos] + swapped(x) * [-sin, sin].

NumPy is slow over runs as short as half a head, so the arithmetic is done on whole tensors.
"""

import numpy as np

from gputensor.backends.cpu.arrays import computes, widen
from gputensor.core.dtypes import Array
from gputensor.core.primitives import Rope

_FEW = 2048  # elements, as in decoding, for which arranging long runs costs more than it saves


@computes(Rope)
def rope(primitive: Rope, x: Array, cos: Array, sin: Array, out: Array, direction: float) -> None:
    if x.size <= _FEW:
        _rotate_halves(widen(x), widen(cos), widen(sin) * direction, out)
        return
    order = [*sorted(range(x.ndim - 1), key=lambda dim: -out.strides[dim]), x.ndim - 1]
    x, cos, sin, out = (array.transpose(order) for array in (x, cos, sin, out))
    x, cos, sin = np.ascontiguousarray(widen(x)), _without_repeats(cos), _without_repeats(sin)
    swapped = x.reshape(-1, 2, x.shape[-1] // 2).take([1, 0], axis=1).reshape(x.shape)
    swapped *= np.concatenate([sin * -direction, sin * direction], -1)
    np.add(x * np.concatenate([cos, cos], -1), swapped, out=out, casting="unsafe")


def _rotate_halves(x: Array, cos: Array, sin: Array, out: Array) -> None:
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    out[..., :half], out[..., half:] = first * cos - second * sin, second * cos + first * sin


def _without_repeats(table: Array) -> Array:
    """Widened, and without the outer dims that it is broadcast over. Inner ones lengthen runs."""
    while table.ndim > 1 and (table.strides[0] == 0 or len(table) == 1):
        table = table[0]
    return widen(table)
