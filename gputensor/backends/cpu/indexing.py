"""Gathering and scattering rows."""

from math import prod

import numpy as np

from gputensor.backends.cpu.arrays import computes, is_float, store, widen
from gputensor.core.dtypes import Array
from gputensor.core.errors import bad_index
from gputensor.core.layout import Shape
from gputensor.core.primitives import Gather, Scatter


@computes(Gather)
def gather(primitive: Gather, x: Array, rows: Array, out: Array) -> None:
    lead = x.shape[: primitive.lead_rank]
    out[...] = x[_coordinates(_checked(primitive.op, rows, prod(lead)), lead)]


@computes(Scatter)
def scatter(primitive: Scatter, rows: Array, source: Array, target: Array) -> None:
    lead = target.shape[: primitive.lead_rank]
    rows = _checked(primitive.op, rows, prod(lead))
    if not primitive.unique:
        order = np.argsort(rows, stable=True)
        rows = rows[order]
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        rows = rows[starts]
        if primitive.accumulate:
            dtype = np.float64 if is_float(source) else source.dtype
            source = np.add.reduceat(widen(source[order]), starts, dtype=dtype)
        else:
            source = source[order[np.append(starts[1:], len(order)) - 1]]
    place = _coordinates(rows, lead)
    if primitive.accumulate:
        updated = target[place]
        store(updated, widen(updated) + widen(source))
        source = updated
    target[place] = source


def _checked(op: str, rows: Array, size: int) -> Array:
    rows = rows.astype(np.int64, copy=False)
    least, most = (rows.item(),) * 2 if rows.size == 1 else (int(rows.min()), int(rows.max()))
    if least < -size or most >= size:
        raise bad_index(op, most if most >= size else least, size)
    return np.where(rows < 0, rows + size, rows) if least < 0 else rows


def _coordinates(rows: Array, lead: Shape) -> tuple[Array, ...]:
    return (rows,) if len(lead) == 1 else np.unravel_index(rows, lead)
